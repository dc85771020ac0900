"""Loads a checkpoint into a state whose moments are stored in another format.

While entries are matched, a leaf's codes stand in for its moment, whose shape they have.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradrail._rule.narrow import BYTES, CODES, DITHER, MARK, REMAINDERS, SCALES
from gradrail._tensors import stored


def _renamed(key: Any, old: str, new: str) -> Any:
    """A key is a path, or a parameter's index and its key in `optimizer.state`."""
    return (key[0], key[1].replace(old, new)) if isinstance(key, tuple) else key.replace(old, new)


class Recoding:
    """Some stored entries on their way into a state that has the `wanted` ones.

    Attributes:
        stored, wanted: Both without scales, and with any codes under their moment's key.
        is_narrow: Whether either has a narrow moment.
    """

    def __init__(self, stored: Mapping[Any, Any], wanted: Mapping[Any, Any]) -> None:
        self._scales: dict[Tensor, Any] = {}
        self.is_narrow = any(DITHER in str(key) for key in [*stored, *wanted])
        self.stored = self._folded(stored)
        self.wanted = self._folded(wanted)
        self._homes = {x: key for key, x in wanted.items() if _is_for_codes(key, x)}

    def _folded(self, entries: Mapping[Any, Any]) -> dict[Any, Any]:
        found = {}
        for key, entry in entries.items():
            mark = MARK.search(str(key))
            if mark and mark[0] not in (CODES, SCALES, REMAINDERS, DITHER):
                raise ValueError(f"{key!r} has a format that is too new; upgrade gradrail.")
            if mark and mark[0] == REMAINDERS and entry is not None:
                _require_both_bytes(key, entries)
            if _is_for_codes(key, entry):
                self._scales[entry] = entries.get(_renamed(key, CODES, SCALES))
                if entry.dtype != torch.uint8 or not stored.scales_fit(entry, self._scales[entry]):
                    raise ValueError(
                        f"{key!r} must be bytes, with a scale for each of their blocks."
                    )
                # A tensor that a user has put under the moment's own key replaces the codes.
                own = entries.get(_renamed(key, CODES, ""))
                found[_renamed(key, CODES, "")] = entry if own is None else own
            elif not (mark and mark[0] in (CODES, SCALES)):
                found.setdefault(key, entry)
        return found

    def _are_codes(self, entry: Any) -> bool:
        return isinstance(entry, Tensor) and entry in self._scales

    def unfolded(self, matched: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """Stored entries, in the format and under the keys of the wanted ones that they fit.

        Each is converted when its turn comes, so that the caller need hold only one.
        """
        for number, key in enumerate(key for key in self.wanted if key in matched):
            entry, target = matched[key], self.wanted[key]
            if self._are_codes(target):
                home = self._homes[target]
                keys = home, _renamed(home, CODES, SCALES)
                yield from zip(keys, self._as_codes(entry, number), strict=True)
            elif self._are_codes(entry):
                yield key, stored.decoded(entry, self._scales[entry], target.dtype)
            else:
                yield key, entry

    def _as_codes(self, entry: Tensor, number: int) -> list[Tensor]:
        if self._are_codes(entry):
            return [entry, self._scales[entry]]
        return stored.as_codes(entry, number)


def _require_both_bytes(key: Any, entries: Mapping[Any, Any]) -> None:
    high, low = BYTES
    if any(entries.get(_renamed(key, *names)) is None for names in [(high, low), (low, high)]):
        raise ValueError(
            f"{key!r} is only one of a remainder's two bytes; restore the other, or delete both."
        )


def _is_for_codes(key: Any, entry: Any) -> bool:
    return isinstance(entry, Tensor) and CODES in str(key)
