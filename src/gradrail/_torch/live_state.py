"""`optimizer.state`: plain dicts that hold the state's own tensors, and that a user may edit."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from torch import Tensor

from gradrail._base.torch_internals import base_of
from gradrail._rule.narrow import CODES, MARK
from gradrail._torch.decoded import Decoded, EntriesWithCodes
from gradrail._torch.groups import are_same
from gradrail._torch.layout import ByParameter, is_a_path


class _Entries(defaultdict[Any, Any]):
    was_cleared = False

    def clear(self) -> None:
        super().clear()
        self.was_cleared = True


class LiveState:
    """A change within a tensor needs no notice. Any other is found by comparing identities.

    Attributes:
        entries: What `optimizer.state` returns.
        is_out: Whether anyone has asked for it. Until then a step spends no time on it.
        decoded: The copies of 8-bit moments that have been asked for.
    """

    def __init__(self) -> None:
        self.entries: dict[Any, Any] = _Entries(dict)
        self.is_out = False
        self.decoded = Decoded()
        self._was_emptied = False
        self._keys: Collection[str] = ()
        self._settle()

    def replace(self, entries: dict[Any, Any]) -> None:
        self.entries = entries
        self.is_out = True
        self._was_emptied |= not entries

    def was_reset(self) -> bool:
        """Whether it has been emptied as a whole, and not parameter by parameter."""
        return self._was_emptied or getattr(self.entries, "was_cleared", False)

    def by_parameter(self) -> dict[Tensor, dict[str, Any]]:
        return {key: own for key, own in self.entries.items() if isinstance(key, Tensor)}

    def has_edits(self) -> bool:
        if not self.is_out:
            return False
        if self.was_reset():
            return True
        if are_same(self._contents(), self._seen):
            return False
        if self.edited():
            return True
        self._settle()
        return False

    def edited(self) -> set[Tensor]:
        """The parameters with an entry that has been set or deleted. A user's keys do not count."""
        found = set()
        now = self.by_parameter()
        for param in now.keys() | self._shown.keys():
            new, old = now.get(param, {}), self._shown.get(param, {})
            ours = [key for key in new.keys() | old.keys() if key in self._keys or is_a_path(key)]
            if any(new.get(key) is not old.get(key) for key in ours):
                found.add(param)
        return found

    def show(self, found: ByParameter, keys: Collection[str], kept: Collection[Tensor]) -> None:
        """Brings the dicts up to date, in place.

        Args:
            keys: All that the state may have for a parameter.
            kept: Parameters whose entries stay, although the state has nothing for them.
        """
        for param in self.by_parameter().keys() - found.keys():
            if param in kept:
                self._update(param, {})
            else:
                del self.entries[param]
        for param, own in found.items():
            self._update(param, own)
        self._keys = {*keys, *(key.removesuffix(CODES) for key in keys)}
        self._was_emptied = False
        if isinstance(self.entries, _Entries):
            self.entries.was_cleared = False
        self._settle()

    def _update(self, param: Tensor, own: dict[str, Any]) -> None:
        held = self.entries.setdefault(param, {})
        if type(held) is dict and any(key.endswith(CODES) for key in own):
            held = self.entries[param] = EntriesWithCodes(held, self.decoded)
        shown = self._shown.get(param, {})
        for key in [key for key in held if key not in own and _is_outdated(key, own)]:
            del held[key]
        for key, entry in own.items():
            if key in shown and held.get(key) is shown[key] and _is_moved(shown[key], entry):
                shown[key].data = entry  # so that a reference to it goes on counting
            else:
                held[key] = entry

    def _settle(self) -> None:
        own = self.by_parameter()
        self._dicts = list(own.values())
        self._shown = {param: dict(entries) for param, entries in own.items()}
        self._seen = self._contents()

    def _contents(self) -> list[Any]:
        values = itertools.chain.from_iterable(map(dict.values, self._dicts))
        return [*self.entries, *self.entries.values(), *values]


def _is_outdated(key: Any, own: dict[str, Any]) -> bool:
    """Whether a key that a parameter's state lacks is one of ours, or one for another format."""
    return is_a_path(key) or f"{key}{CODES}" in own or bool(own and MARK.search(str(key)))


def _is_moved(old: Any, new: Any) -> bool:
    """Whether `new` is a leaf's value in a vector, which `old` can be made to point to."""
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)) or old is new:
        return False
    is_alike = (old.dtype, old.device, old.shape) == (new.dtype, new.device, ())
    return is_alike and base_of(new) is not new and not (old.is_inference() or new.is_inference())
