"""The one module that imports Triton, and only once a kernel is wanted."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import linecache
import os
import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from gradrail._program.operations import OPERATIONS

FLUSHES = "enable_reflect_ftz"
WARP_SIZE = 64 if torch.version.hip else 32
_IN_NUMPY = {"pow": "power", "atan2": "arctan2"}


class RequirementError(Exception):
    """An assert of a kernel has failed under the interpreter."""


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def import_error() -> str | None:
    try:
        importlib.import_module("triton")
    except ImportError as error:
        return f"Triton cannot be imported ({error})"
    return None


@functools.cache
def nvidias_options() -> frozenset[str]:
    """The names of the compiler's options, if it is NVIDIA's."""
    if is_interpreting() or torch.version.hip or import_error():
        return frozenset()
    options = importlib.import_module("triton.backends.nvidia.compiler").CUDAOptions
    return frozenset(field.name for field in dataclasses.fields(options))


def must_flush() -> bool:
    """Whether no option keeps NVIDIA's library from flushing subnormals, as in Triton 3.5."""
    return bool(nvidias_options()) and FLUSHES not in nvidias_options()


@functools.cache
def function_of(name: str, text: str) -> Any:
    """A kernel from its text. Triton compiles it at its first launch on each device."""
    triton = importlib.import_module("triton")
    library = importlib.import_module("triton.language.extra.libdevice")
    scope = {"__name__": __name__, "tl": triton.language}
    scope["libdevice"] = _interpreted_library() if is_interpreting() else library
    # Triton reads a function's source as `inspect` does.
    file = f"<gradrail kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), scope)
    return triton.jit(scope[name])


@contextlib.contextmanager
def interpreting() -> Iterator[None]:
    """Around launches on the CPU, where NumPy would warn of each inf and NaN."""
    try:
        with np.errstate(all="ignore"):
            yield
    except importlib.import_module("triton.runtime.errors").InterpreterError as error:
        if isinstance(error.__cause__, AssertionError):
            raise RequirementError from error
        raise


def _interpreted_library() -> Any:
    """The interpreter lacks the device's library of functions, so NumPy's stand in."""

    def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*tensors: Any) -> Any:
            model = max(tensors, key=lambda tensor: len(tensor.shape))
            result = function(*(tensor.handle.data for tensor in tensors))
            return type(model)(type(model.handle)(result, model.handle.dtype), model.type)

        return call

    texts = " ".join(row.triton for row in OPERATIONS.values())
    names = re.findall(r"libdevice\.(\w+)", texts)
    return types.SimpleNamespace(**{x: lifted(getattr(np, _IN_NUMPY.get(x, x))) for x in names})
