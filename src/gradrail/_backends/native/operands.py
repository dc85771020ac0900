"""The start of the words of csrc/program.h, by which the extension checks a step's tensors."""

from __future__ import annotations

from array import array
from typing import Any

import torch

from gradrail._backends import native
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.torch_internals import without_overrides
from gradrail._program.classes import Class, class_numbers
from gradrail._program.program import PARAMS, UPDATES, Program, UnfitError

_IS_WRITTEN, _MAY_REQUIRE_GRAD, _MUST_BE_IN_ORDER = 1, 2, 4
_FORMATS = (*COMMON_DTYPES, torch.uint8, "scales")
_HEADER_WORDS = 20


class Words:
    """An array of words that starts with a header."""

    def __init__(self) -> None:
        self._words = array("q", [0] * _HEADER_WORDS)

    def put(self, words: list[Any]) -> int:
        """Appends some words, and returns where they start."""
        self._words.extend(words)
        return len(self._words) - len(words)

    def put_leaves(self, program: Program, classes: list[Class], are_constant: bool) -> list[int]:
        """Appends the classes, formats, roles and rows, and returns where each starts.

        Args:
            are_constant: Whether parameters that require grad count as constants.
        """
        most_slots = native._kernels.operations()[2]
        if len(program.dtypes) > most_slots:
            raise UnfitError(f"it needs more than {most_slots} tensors for each leaf")
        written = program.written()
        roles = [_IS_WRITTEN * (slot in written) for slot in range(len(program.dtypes))]
        roles[PARAMS] |= _MAY_REQUIRE_GRAD * are_constant
        roles[UPDATES] |= _MUST_BE_IN_ORDER * program.counts_entries
        formats = [
            _FORMATS.index("scales" if slot in program.by_block else dtype) if dtype else -1
            for own in classes
            for slot, dtype in enumerate(own.dtypes)
        ]
        rows = program.rows and [-1 if count is None else count for count in program.rows]
        places = map(self.put, [class_numbers(classes, program.count), formats, roles])
        return [*places, self.put(rows) if rows else -1]

    def with_header(self, header: list[int]) -> bytes:
        self._words[: len(header)] = array("q", header)
        return self._words.tobytes()


class Locator:
    """Has the extension check a step's tensors on a device, for kernels that run there."""

    def __init__(self, program: Program, classes: list[Class], params_are_constant: bool) -> None:
        words = Words()
        leaves = words.put_leaves(program, classes, params_are_constant)
        count = program.count
        self._words = words.with_header(
            [count, len(program.dtypes), len(classes), 2 * count, 0, count, *leaves]
        )
        self._sample = torch.empty(1, device=program.device)

    def locate(self, trees: list[Any]) -> Any:
        """As `locate` in _kernels.pyi."""
        # Under `with torch.device(...)`, each question to a tensor would go through Python.
        with without_overrides():
            return native._kernels.locate(self._words, trees, self._sample)
