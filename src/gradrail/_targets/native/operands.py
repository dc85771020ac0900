"""The start of the words of csrc/program.h, by which the extension checks a step's tensors."""

from __future__ import annotations

from array import array
from typing import Any

import torch

from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import without_overrides
from gradrail._program.classes import Class, class_numbers
from gradrail._program.program import PARAMS, UPDATES, Program, UnfitError
from gradrail._targets import native

_IS_WRITTEN, _MAY_REQUIRE_GRAD, _MUST_BE_IN_ORDER = 1, 2, 4
_FORMATS = (*COMMON_DTYPES, torch.uint8, "scales")
_HEADER_WORDS = 22


def sources_of(own: Class) -> list[int]:
    """The slots of a program that a class uses, as the extension numbers them."""
    return [slot for slot, dtype in enumerate(own.dtypes) if dtype or slot in (UPDATES, PARAMS)]


class Words:
    """An array of words that starts with a header."""

    def __init__(self) -> None:
        self._words = array("q", [0] * _HEADER_WORDS)

    def put(self, words: list[Any]) -> int:
        """Appends some words, and returns where they start."""
        self._words.extend(words)
        return len(self._words) - len(words)

    def put_leaves(
        self, program: Program, classes: list[Class], are_constant: bool, arena: list[int]
    ) -> list[int]:
        """Appends the classes and what they use, and returns the start of the header.

        Args:
            are_constant: Whether parameters that require grad count as constants.
            arena: Its size, and where in it the vectors `present` and `sizes` are.
        """
        sources = list(map(sources_of, classes))
        width = max(map(len, sources), default=2)
        most_slots = native._kernels.operations()[2]
        if width > most_slots:
            raise UnfitError(f"it needs more than {most_slots} tensors for one leaf")
        written = program.written()
        roles = [_IS_WRITTEN * (slot in written) for slot in range(len(program.dtypes))]
        roles[PARAMS] |= _MAY_REQUIRE_GRAD * are_constant
        roles[UPDATES] |= _MUST_BE_IN_ORDER * program.counts_entries
        formats = []
        for own, slots in zip(classes, sources, strict=True):
            kinds = ["scales" if x in program.by_block else own.dtypes[x] for x in slots]
            formats += [_FORMATS.index(kind) if kind else -1 for kind in kinds]
            formats += [-1] * (width - len(slots))
        padded = [slot for own in sources for slot in own + [UPDATES] * (width - len(own))]
        rows = program.rows and [-1 if count is None else count for count in program.rows]
        places = map(self.put, [class_numbers(classes, program.count), formats, padded, roles])
        counts = [program.count, len(program.dtypes), width, len(classes)]
        return [*counts, *arena, *places, self.put(rows) if rows else -1]

    def with_header(self, header: list[int]) -> bytes:
        self._words[: len(header)] = array("q", header)
        return self._words.tobytes()


class Locator:
    """Has the extension check a step's tensors on a device, for kernels that run there."""

    def __init__(self, program: Program, classes: list[Class], params_are_constant: bool) -> None:
        words = Words()
        arena = [2 * program.count, 0, program.count]
        header = words.put_leaves(program, classes, params_are_constant, arena)
        self._words = words.with_header(header)
        self._sample = torch.empty(1, device=program.device)

    def locate(self, trees: list[Any]) -> Any:
        """As `locate` in _kernels.pyi."""
        # Under `with torch.device(...)`, each question to a tensor would go through Python.
        with without_overrides():
            return native._kernels.locate(self._words, trees, self._sample)
