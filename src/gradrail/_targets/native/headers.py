"""Finds where torch keeps a few facts in a tensor's header, so that the extension can read them.

Asking torch for them takes longer than a small leaf's arithmetic. No position is assumed: each is
the one word that tells some sample tensors apart as that fact does.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gradrail._base.torch_internals import header_of, negative_view

# Those of torch on which tests/backends/test_headers.py has passed. Any other is asked instead.
TESTED_VERSIONS = ("2.9", "2.13", "2.14")
_OBJECT_WORDS, _HEADER_WORDS = 4, 26


class Layout(NamedTuple):
    """Positions, in words. With all at 0 the extension asks torch instead.

    Attributes:
        header: In the Python object, the address of the header. The rest are in that.
        storage: The address of the storage, which a sparse tensor lacks.
        autograd: The address of autograd's data, which a tensor needs to require grad.
        version: The address of the version counter, which an inference tensor lacks.
        keys: The dispatch keys. On any device, a negative view has the bits of `negative_keys`.
    """

    header: int = 0
    storage: int = 0
    autograd: int = 0
    version: int = 0
    keys: int = 0
    negative_keys: int = 0


def find_layout() -> Layout:
    if ".".join(torch.__version__.split(".")[:2]) not in TESTED_VERSIONS:
        return Layout()
    with torch.inference_mode():
        inference = torch.ones(1, device="cpu")
    with torch.inference_mode(False), torch.enable_grad():
        plain, leaf = (torch.ones(1, device="cpu", requires_grad=x) for x in (False, True))
        samples = [plain, plain.detach(), plain.data, inference, leaf, -leaf, negative_view(plain)]
    headers, storages, keys = zip(*map(header_of, samples), strict=True)
    negative = keys[-1] & ~keys[0]

    def is_autograd(plain: int, _: int, __: int, inference: int, leaf: int, computed: int) -> bool:
        return not (plain or inference) and 0 != leaf != computed != 0

    found = [
        _position([id(x) for x in samples], _OBJECT_WORDS, lambda words: words == headers),
        _position(headers, _HEADER_WORDS, lambda words: words == storages),
        _position(headers, _HEADER_WORDS, lambda words: is_autograd(*words[:6])),
        # A detached tensor shares its version counter, and `.data` has one of its own.
        _position(headers, _HEADER_WORDS, lambda w: 0 != w[0] == w[1] != w[2] != w[3] == 0),
        _position(headers, _HEADER_WORDS, lambda words: words == keys and negative != 0),
    ]
    return Layout._make([*found, negative]) if all(found) else Layout()


def _position(addresses: Sequence[int], size: int, fits: Callable[[tuple[int, ...]], bool]) -> int:
    """The first position at which the words of some objects fit, or 0."""
    for position in range(1, size):
        offset = position * ctypes.sizeof(ctypes.c_size_t)
        if fits(tuple(ctypes.c_size_t.from_address(x + offset).value for x in addresses)):
            return position
    return 0
