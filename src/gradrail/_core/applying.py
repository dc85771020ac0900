"""A rule's `apply`, and the ways in which it is called."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from types import CodeType
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base.numbers import wide_dtype
from gradrail._base.torch_internals import is_eager, undisturbed
from gradrail._program.program import UnfitError
from gradrail._tensors.arithmetic import ByLeaf
from gradrail._tensors.operations import Operations
from gradrail._tracing.inputs import Given, LeafValues
from gradrail._tracing.recording import Recording


class Apply:
    """Calls `apply`, or plays a recording of it.

    Attributes:
        is_recorded: Whether `apply` is to be called only once for each form of its arguments.
    """

    def __init__(self, apply: Callable[..., Any], is_recorded: bool) -> None:
        self.apply = apply
        self.is_recorded = is_recorded
        self._recordings: dict[Any, Recording | str] = {}

    def run(self, grads: Any, state: dict[str, Any], arguments: dict[str, Any]) -> Any:
        """As torch operations."""
        if not self.is_recorded or is_compiling():
            return self.apply(grads, state, **arguments)
        given = {"grads": grads, "state": state, "arguments": arguments}
        recording = self._recording(given, may_record=is_eager())
        if isinstance(recording, str):
            return self._applied(**given)
        grads._call.scopes.add("marked")
        return recording.play(given)

    def trace(
        self, grads: Any, state: dict[str, Any], arguments: dict[str, Any], place: int
    ) -> Any:
        """As part of a program, in which its rule is the stage at `place`."""
        if not self.is_recorded:
            return self.apply(grads, state, **arguments)
        given = {"grads": grads, "state": state, "arguments": arguments}
        recording = self._recording(given, may_record=True)
        if isinstance(recording, str):
            raise UnfitError(recording)
        key = next(key for key, own in self._recordings.items() if own is recording)
        traced = _Traced(place, key, recording)
        if grads.link.is_pure:
            grads.link.reader.checks.append(traced)
        return recording.play(
            given, lambda x: grads.link.feed(partial(traced.outside, recording.place_of(x)))[0]
        )

    def signature(self) -> Hashable:
        """As in `Stage`. What a user's function closes over shows only in its recording."""
        cells = () if self.is_recorded else getattr(self.apply, "__closure__", None) or ()
        return getattr(self.apply, "__code__", None), *(cell.cell_contents for cell in cells)

    def _applied(self, grads: Any, state: dict[str, Any], arguments: dict[str, Any]) -> Any:
        return self.apply(grads, state, **arguments)

    def _recording(self, given: dict[str, Any], may_record: bool) -> Recording | str:
        """The recording for arguments of these forms, or why there is none."""
        grads, state, arguments = given.values()
        forms = [_form(x, grads.device) for x in [*state.values(), *arguments.values()]]
        key = len(grads), grads.device, *state, *arguments, *forms
        if None in forms or not (may_record or key in self._recordings):
            return "one of its arguments is no number or tensor"
        return self.recorded(key, given, len(grads), grads.device)

    def recorded(self, key: Any, given: dict[str, Any], count: int, device: Any) -> Recording | str:
        if key not in self._recordings:
            try:
                with undisturbed():
                    self._recordings[key] = Recording(self._applied, given, count, device)
            except UnfitError as error:
                self._recordings[key] = str(error)
        return self._recordings[key]

    def may_skip(self) -> bool:
        """Whether its code calls `keep_if_`. It cannot be run before there are gradients."""
        return _names_keep_if(getattr(self.apply, "__code__", None))


class _Traced:
    """What a program keeps of a recording, so that it can serve a later rule of the same code."""

    def __init__(self, place: int, key: Any, recording: Recording) -> None:
        self._place = place
        self._arguments = key, recording.samples, recording.count, recording.device
        self._outline = recording.outline

    def holds(self, given: Given) -> bool:
        recording = given.stages[self._place].apply.recorded(*self._arguments)
        if isinstance(recording, str):
            return False
        if recording.outline is not self._outline and recording.outline == self._outline:
            recording.outline = self._outline  # so that the next step compares nothing
        return recording.outline is self._outline

    def outside(self, position: int, given: Given) -> list[Tensor]:
        """A tensor that the rule has closed over, and that its owner may have changed."""
        return [given.stages[self._place].apply.recorded(*self._arguments).outside[position]]


def _form(given: Any, device: Any) -> Any:
    if isinstance(given, Tensor):
        return given.shape, given.dtype
    if isinstance(given, (ByLeaf, LeafValues)):
        return (), wide_dtype(device)
    return (
        "leaves" if isinstance(given, Operations) else "inner" if isinstance(given, Inner) else None
    )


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


def _names_keep_if(code: Any) -> bool:
    return isinstance(code, CodeType) and (
        "keep_if_" in code.co_names or any(map(_names_keep_if, code.co_consts))
    )
