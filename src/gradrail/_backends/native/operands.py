"""The start of the words of csrc/program.h, by which the extension checks a step's tensors."""

from __future__ import annotations

from array import array
from typing import Any

from gradrail._backends import native
from gradrail._base.checks import COMMON_DTYPES
from gradrail._program.classes import Class, class_numbers
from gradrail._program.program import PARAMS, Program, UnfitError

_IS_WRITTEN, _MAY_REQUIRE_GRAD = 1, 2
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
        formats = [COMMON_DTYPES.index(x) if x else -1 for own in classes for x in own.dtypes]
        rows = program.rows and [-1 if count is None else count for count in program.rows]
        places = map(self.put, [class_numbers(classes, program.count), formats, roles])
        return [*places, self.put(rows) if rows else -1]

    def with_header(self, header: list[int]) -> bytes:
        self._words[: len(header)] = array("q", header)
        return self._words.tobytes()
