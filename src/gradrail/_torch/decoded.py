"""An 8-bit moment under its own key in `optimizer.state`, where it can be read and edited."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor

from gradrail._rule.narrow import CODES, SCALES
from gradrail._tensors import shards, stored


class Decoded:
    """The float32 copies of coded moments that a user has been given."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, str], tuple[Mapping[str, Any], Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._copies)

    def copy_of(self, entries: Mapping[str, Any], key: str) -> Tensor:
        if (id(entries), key) not in self._copies:
            self._copies[id(entries), key] = entries, _decoded(entries, key)
        return self._copies[id(entries), key][1]

    @torch.no_grad()
    def write_back(self) -> None:
        """Encodes each copy that has been edited. One that was only read changes no bit."""
        for (_, key), (entries, copy) in self._copies.items():
            if key + CODES in entries:
                is_edited = (shards.local(copy) != shards.local(_decoded(entries, key))).any()
                for mark, new in zip((CODES, SCALES), stored.as_codes(copy, 0), strict=True):
                    old = shards.local(entries[key + mark])
                    old.copy_(torch.where(is_edited, shards.local(new), old))

    @torch.no_grad()
    def follow_a_step(self) -> None:
        """Lets go of the copies, and brings those that the user still holds up to date."""
        held = [(place, own, weakref.ref(copy)) for place, (own, copy) in self._copies.items()]
        self._copies = {}
        for place, entries, reference in held:
            copy = reference()
            if copy is not None and place[1] + CODES in entries:
                self._copies[place] = entries, copy.copy_(_decoded(entries, place[1]))


class EntriesWithCodes(dict[Any, Any]):
    """One parameter's entries. A moment that has codes is not listed, but can be asked for."""

    get = Mapping.get  # type: ignore[assignment]
    setdefault = MutableMapping.setdefault

    def __init__(self, entries: Mapping[Any, Any], decoded: Decoded) -> None:
        super().__init__(entries)
        self._decoded = decoded

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or super().__contains__(f"{key}{CODES}")

    def __missing__(self, key: Any) -> Tensor:
        if key not in self:
            raise KeyError(key)
        return self._decoded.copy_of(self, key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _decoded(entries: Mapping[str, Any], key: str) -> Tensor:
    with torch.inference_mode(False):
        return stored.decoded(entries[key + CODES], entries[key + SCALES])
