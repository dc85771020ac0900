"""A rule's `apply`, and the ways in which it is called."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base.numbers import wide_dtype
from gradrail._base.torch_internals import is_traced, undisturbed
from gradrail._program.tape import mapped
from gradrail._rule.leaves import Leaves, value_of
from gradrail._tensors.arithmetic import ByLeaf
from gradrail._tensors.operations import Operations
from gradrail._tracing.closures import Bindings
from gradrail._tracing.inputs import LeafValues
from gradrail._tracing.recording import Recording, Sample


class Apply:
    """Calls `apply`, or finds a recording of it.

    Attributes:
        is_recorded: Whether `apply` is to be called only once for each form of its arguments.
    """

    def __init__(self, apply: Callable[..., Any], is_recorded: bool) -> None:
        self.apply = apply
        self.is_recorded = is_recorded
        self._recordings: dict[Any, tuple[Recording, Bindings]] = {}

    def called(self, given: dict[str, Any]) -> tuple[Any, set[str]]:
        """What it returns, and the names of the fields that it has read."""
        state = _Watched(given["state"])
        return self.apply(given["grads"], state, **given["arguments"]), state.read

    def key_for(self, given: dict[str, Any]) -> Any:
        """The form of some arguments, or None if there can be no recording for them just now."""
        if not self.is_recorded or is_compiling() or is_traced():
            return None
        grads, state, arguments = given.values()
        forms = [_form(x, grads.device) for x in [*state.values(), *arguments.values()]]
        return None if None in forms else (len(grads), grads.device, *state, *arguments, *forms)

    def recording(self, key: Any, given: dict[str, Any]) -> Recording:
        """That for some arguments. It is made anew if `apply` now closes over other tensors."""
        if key not in self._recordings or not self._recordings[key][1].are_unchanged():
            with undisturbed():
                recording = Recording(self._applied, _sampled(given), count=key[0], device=key[1])
            self._recordings[key] = recording, Bindings(self.apply, recording.outside)
        return self._recordings[key][0]

    def last_recording(self, key: Any) -> Recording:
        return self._recordings[key][0]

    def _applied(self, grads: Any, state: dict[str, Any], arguments: dict[str, Any]) -> Any:
        return self.apply(grads, state, **arguments)


def _sampled(given: dict[str, Any]) -> dict[str, Any]:
    """With a `Sample` for all `Leaves`. Its leaf is the smallest of those with the most axes."""
    if not isinstance(given["grads"], Leaves):
        return given
    forms = value_of(given["grads"]).forms()
    sizes = {index: (-len(x.shape), math.prod(x.shape)) for index, x in forms.items()}
    index = min(sizes, key=sizes.__getitem__, default=None)
    return mapped(
        lambda x: Sample(value_of(x).forms().get(index)) if isinstance(x, Leaves) else x, given
    )


def signature_of(function: Callable[..., Any] | None, is_static: bool) -> Hashable:
    """As in `Stage`. Unless it is static, what a function closes over shows in its recording."""
    cells = (getattr(function, "__closure__", None) or ()) if is_static else ()
    code = getattr(function, "__code__", function if is_static else None)
    defaults = getattr(function, "__defaults__", None) if is_static else None
    # Equal code in another module, or defined anew, may call other functions.
    return code, id(code), defaults, *(cell.cell_contents for cell in cells)


class _Watched(dict[str, Any]):
    """A state that notes which of its entries are asked for."""

    def __init__(self, state: dict[str, Any]) -> None:
        super().__init__(state)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def values(self) -> Any:
        self.read.update(self)
        return super().values()

    def items(self) -> Any:
        self.read.update(self)
        return super().items()


def _form(given: Any, device: Any) -> Any:
    if isinstance(given, Tensor):
        return given.shape, given.dtype
    if isinstance(given, (ByLeaf, LeafValues)):
        return (), wide_dtype(device)
    if isinstance(given, Operations):
        return "leaves"
    return "inner" if isinstance(given, Inner) else None


class Inner:
    """What a rule with `inner=` is handed: a function from `Leaves` to `inner`'s updates."""

    def __init__(self, run: Callable[[Any], Any]) -> None:
        self._run = run
        self.was_called = False

    def __call__(self, updates: Any) -> Any:
        if self.was_called or not isinstance(updates, Operations):
            raise TypeError("inner takes Leaves, and may be called only once in a step.")
        self.was_called = True
        return self._run(updates)
