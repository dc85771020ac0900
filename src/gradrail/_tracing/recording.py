"""One call of a rule's `apply` on stand-ins, which can be played again on anything.

Played on real tensors, it is the rule as torch operations. Played on traced ones, it becomes part
of a chain's program. So `apply` runs once, however many programs its chain needs.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gradrail._base.devices import CPU
from gradrail._base.numbers import wide_dtype
from gradrail._base.torch_internals import first_task, without_overrides
from gradrail._program.axes import reduced_shape
from gradrail._program.program import UnfitError
from gradrail._program.tape import READS_A_VALUE, Ref, Tape, Value, mapped, parts_of
from gradrail._tensors.arithmetic import ByLeaf, ByUnit
from gradrail._tensors.operations import Operations, Scope, checked_scope
from gradrail._tensors.value import Form
from gradrail._tensors.wholes import Job, NoLeavesError, checked_job
from gradrail._tracing import probe
from gradrail._tracing.inputs import LeafValues

# An example of a vector for the units is longer than one for the leaves by this, and so known.
_MORE_UNITS = 101
# The arguments that their repr describes in full.
_PLAIN = int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format


@dataclasses.dataclass
class Sample:
    """Stands for `Leaves` among the arguments. It has the form of one leaf, if there is any."""

    form: Form | None


class Recording:
    """What a function did with its keyword arguments.

    Among those, tensors, `Sample`s and functions of `Leaves` are replaced by stand-ins, also in a
    dict.

    Attributes:
        samples: Arguments of the same forms, which hold on to nothing.
        outside: The tensors that the function has closed over.
        read: The names of the entries of the state that it has used.
        barrier: If the function needs real tensors, what for. There is then nothing to play.
    """

    def __init__(
        self, function: Callable[..., Any], given: dict[str, Any], count: int, device: torch.device
    ) -> None:
        self.tape = Tape(is_on_the_cpu=device == CPU)
        self.count = count
        self.device = device
        self.recorder = _Recorder(self.tape)
        self.samples = mapped(_sample, given)
        stand_ins = mapped(self._stand_in, self.samples)
        self._inputs = [x.index for x in parts_of(stand_ins)]
        self.barrier: str | None = None
        result = None
        try:
            with torch.enable_grad(), self.recorder:
                result = function(**stand_ins)
        except UnfitError as error:
            self.barrier = str(error)
            self.tape.calls = []
        self._result = self.tape.encoded(result)
        used = [self._result, *((call.args, call.kwargs) for call in self.tape.calls)]
        self.outside = list({id(x): x for x in parts_of(used) if isinstance(x, Tensor)}.values())
        indices = {x.index for x in parts_of(used) if isinstance(x, Ref)}
        self.read = {name for name, x in stand_ins["state"].items() if x.index in indices}

    def place_of(self, tensor: Tensor) -> int:
        return next(place for place, x in enumerate(self.outside) if x is tensor)

    @functools.cached_property
    def outline(self) -> list[Any]:
        """Equal to another recording's if the two differ only in the tensors from `outside`."""

        def outlined(part: Any) -> Any:
            if isinstance(part, Ref):
                return "value", part.index
            if isinstance(part, Tensor):
                return "outside", self.place_of(part)
            return repr(part) if isinstance(part, _PLAIN) else object()

        calls = [
            (x.function, x.has_grad, mapped(outlined, (x.args, x.kwargs))) for x in self.tape.calls
        ]
        return [*calls, mapped(outlined, self._result)]

    def _stand_in(self, given: Any) -> Any:
        if isinstance(given, Tensor):
            return self.tape.new_value(given)
        if isinstance(given, LeafValues):
            return self.example("tree")
        return _Function(self) if callable(given) else _StandIn(self, given.form)

    def example(self, per: str, dtype: torch.dtype | None = None) -> Any:
        """A new value for the tree, for each leaf or for each unit."""
        shape = {"tree": (), "leaf": (self.count,), "unit": (self.count + _MORE_UNITS,)}[per]
        with without_overrides():
            ones = torch.ones(shape, dtype=dtype or wide_dtype(self.device), device=self.device)
        return self.tape.new_value(ones)

    def play(self, given: dict[str, Any], outside: Callable[[Tensor], Tensor] | None = None) -> Any:
        """What the function would return for other arguments of the same forms.

        Args:
            outside: What to use in place of a tensor that the function has closed over.
        """
        known = dict(zip(self._inputs, parts_of(given), strict=True))

        def resolved(part: Any) -> Any:
            if isinstance(part, Ref):
                return known[part.index]
            return outside(part) if outside and isinstance(part, Tensor) else part

        for call in self.tape.calls:
            args, kwargs = mapped(resolved, (call.args, call.kwargs))
            with contextlib.nullcontext() if call.has_grad else torch.no_grad():
                results = parts_of(call.function(*args, **kwargs))
            kept = [
                x for x in results if isinstance(x, (Tensor, Operations)) or len(call.results) == 1
            ]
            known.update(zip(call.results, kept, strict=False))
        return mapped(resolved, self._result)


def _sample(given: Any) -> Any:
    if isinstance(given, Tensor):
        example = given.tape.examples[given.index] if isinstance(given, Value) else given
        return first_task(example).clone()
    if isinstance(given, (ByLeaf, LeafValues)):
        return LeafValues(None, 0)
    return callable if callable(given) else given


class _Recorder(TorchFunctionMode):
    """Also records the operations that involve no stand-in, or their results would go stale."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape
        self.is_paused = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.is_paused:
            return function(*args, **(kwargs or {}))
        if any(issubclass(kind, Operations) for kind in types):
            return Operations.__torch_function__(function, types, args, kwargs)
        if "rand" in function.__name__ or function.__name__.strip("_") in _RANDOM:
            raise TypeError(
                "a rule with fuse=True must be pure, so it cannot draw from torch's generator; use "
                "uniform(seed, step) or normal(seed, step) of Leaves, or drop fuse=True."
            )
        return self._tape.call(function, args, kwargs or {})


_RANDOM = "bernoulli", "dropout", "multinomial", "normal", "poisson", "uniform"


def _method(leaves: Any, name: str, *args: Any, **kwargs: Any) -> Any:
    return getattr(leaves, name)(*args, **kwargs)


def _elementwise(leaves: Any, operation: str, by_unit: list[bool], *operands: Any) -> Any:
    pairs = zip(operands, by_unit, strict=True)
    return leaves._elementwise(
        operation, *(ByUnit(x) if is_marked else x for x, is_marked in pairs)
    )


def _map_whole(count: int, function: Any, leaves: Any, *others: Any, **options: Any) -> Any:
    """Without any leaf, `map_whole` cannot know that it has several results."""
    found = leaves.map_whole(function, *others, **options)
    return found if isinstance(found, tuple) else (found,) * count


def _widest(forms: list[Form]) -> Form:
    """That to which some others broadcast, if they do."""
    lengths = itertools.zip_longest(*(form.shape[::-1] for form in forms), fillvalue=1)
    return forms[0]._replace(shape=tuple(map(max, lengths))[::-1])


class _Function:
    """Stands in for the function that runs a rule's `inner`."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self.tape = recording.tape
        self.index = self.tape.new_index()

    def __call__(self, leaves: _StandIn) -> _StandIn:
        result = _StandIn(self._recording, leaves.form)
        self.tape.record(_method, (self, "__call__", leaves), {}, [result])
        return result


class _StandIn(Operations):
    """Has the methods of `Leaves`, and only notes that they were called.

    Attributes:
        form: That of one leaf, on which `map_whole` can try its function.
    """

    def __init__(self, recording: Recording, form: Form | None) -> None:
        self.form = form
        self._recording = recording
        self.tape = recording.tape
        self.index = self.tape.new_index()
        self.device = recording.device

    def __len__(self) -> int:
        return self._recording.count

    def __repr__(self) -> str:
        return f"<a stand-in for {len(self)} Leaves>"

    def __bool__(self) -> bool:
        raise TypeError(READS_A_VALUE.format("an if"))

    def _called(self, result: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        results = [] if result is None else parts_of(result)
        self.tape.record(_method, (self, name, *args), kwargs, results)
        return result

    def _another(self, name: str, *args: Any) -> Any:
        return self._called(_StandIn(self._recording, self.form), name, *args)

    def _flag(self, per: str = "tree") -> Any:
        return self._recording.example(per, torch.bool)

    def _elementwise(self, operation: str, *operands: Any) -> _StandIn:
        units = (len(self) + _MORE_UNITS,)
        by_unit = [isinstance(x, Tensor) and x.shape == units for x in operands]
        forms = [x.form for x in operands if isinstance(x, _StandIn) and x.form]
        result = _StandIn(self._recording, _widest(forms) if forms else self.form)
        self.tape.record(_elementwise, (self, operation, by_unit, *operands), {}, [result])
        return result

    def _reduced(self, operation: str, per: Scope) -> Any:
        return self._called(self._recording.example(per), "_reduced", operation, per)

    def _along(self, operation: str, axis: int) -> _StandIn:
        form = self.form and self.form._replace(shape=reduced_shape(self.form.shape, axis))
        return self._called(_StandIn(self._recording, form), "_along", operation, axis)

    def _random(self, distribution: str, seed: Any, step: Any) -> _StandIn:
        return self._another("_random", distribution, seed, step)

    def zeros(self) -> Any:
        return self._another("zeros")

    def full(self, value: float) -> Any:
        dtype = {bool: torch.bool, int: torch.int64}.get(type(value))
        return self._called(self._recording.example("leaf", dtype), "full", value)

    def present(self) -> Any:
        return self._called(self._flag("leaf"), "present")

    def sizes(self) -> Any:
        return self._called(self._recording.example("leaf"), "sizes")

    def norm(self, per: Scope = "tree", *, detach: bool = False) -> Any:
        return self._called(self._recording.example(checked_scope(per)), "norm", per, detach=detach)

    def is_finite(self, per: Scope = "tree") -> Any:
        return self._called(self._flag(checked_scope(per)), "is_finite", per)

    def shrink_to_(self, limit: Any, per: Scope = "tree", *, detach: bool = False) -> Any:
        example = self._recording.example
        result = example(checked_scope(per)), example("tree"), self._flag(), self._flag()
        return self._called(result, "shrink_to_", limit, per, detach=detach)

    def keep_if_(self, condition: Any) -> None:
        self._called(None, "keep_if_", condition)

    def clamp_(self, low: Any, high: Any) -> Any:
        return self._called(self._flag(), "clamp_", low, high)

    def map_whole(self, function: Callable[..., Any], *others: Any, **options: Any) -> Any:
        job, given = checked_job(self, function, others, **options)
        probe.require_traceable(job)
        forms = [x.form for x in job.otherwise]
        is_a_tuple = not isinstance(options.get("otherwise"), _StandIn)
        if not forms:
            forms, is_a_tuple = self._forms_of_results(job, given)
        results = [_StandIn(self._recording, form) for form in forms]
        self.tape.record(_map_whole, (len(results), function, *given), options, results)
        return tuple(results) if is_a_tuple else results[0]

    def _forms_of_results(self, job: Job, given: list[Any]) -> tuple[list[Form], bool]:
        own = self.form
        if own is None:
            raise NoLeavesError
        forms = [
            x.form if isinstance(x, _StandIn) else Form((), x.dtype, own.device) for x in given
        ]
        self._recording.recorder.is_paused = True
        shapes, is_a_tuple = probe.results_for(job, forms)  # type: ignore[arg-type]
        self._recording.recorder.is_paused = False
        return [own._replace(shape=shape) for shape in shapes], is_a_tuple

    def map_(self, *args: Any) -> NoReturn:
        raise UnfitError("it uses map_")

    def shrink_examples_to_(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnfitError("it goes by example")

    def items(self) -> NoReturn:
        raise UnfitError("it uses items")

    def name(self, index: int) -> NoReturn:
        raise UnfitError("it uses name")
