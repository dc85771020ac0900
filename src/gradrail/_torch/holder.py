"""What `attach` and `Optimizer` share: a state that follows an optimizer's parameters."""

from __future__ import annotations

import contextlib
import itertools
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradrail._base import checks, trees
from gradrail._base.numbers import Flag, negate
from gradrail._base.trees import State
from gradrail._rule.context import Output
from gradrail._rule.foreign import Foreign
from gradrail._rule.outcome import Outcome
from gradrail._rule.runner import Runner
from gradrail._rule.series import Chain
from gradrail._rule.stage import Stage
from gradrail._state.culprits import culprits
from gradrail._tensors import flat_shards
from gradrail._tensors.call import Call
from gradrail._tensors.inspection import global_norm
from gradrail._torch import by_parameter
from gradrail._torch.amp import Scaling, Unscale, Withhold
from gradrail._torch.by_parameter import Filling
from gradrail._torch.dropins import gradients_of, put_back
from gradrail._torch.fixed_state import FixedState
from gradrail._torch.groups import Groups, are_same, as_tree
from gradrail._torch.layout import GROUP, SHARED, ByParameter, Layout, starting_with
from gradrail._torch.overflows import Overflows

_CARRYING_ON = Filling()


class Holder:
    """Holds a stage's state. Each parameter keeps its own part, whatever happens to the others.

    Attributes:
        keys: The names that the stage sees, if it sees a dict.
        names: The names for messages, if there are any.
        active: The parameters, with None for those that have no state.
        applied: Whether the last step was applied.
        share: How the parameters were dealt out, if other ranks have the rest of them.
    """

    layout = Layout()
    share: flat_shards.FlatShards | None = None

    def __init__(self, stage: Stage) -> None:
        self._use(Runner(stage))
        self.fixed: Any = None
        self.params: list[Tensor] = []
        self._forms: list[Any] = []
        self.applied: Flag = False
        self._has_stepped = False

    def _use(self, runner: Runner) -> None:
        self.runner = runner
        self.overflows = Overflows(runner.stage)
        self._scaled: dict[Any, Runner] = {}
        self._undoing = Runner(Chain([]), [(Unscale(stays_wide=False), ())])

    @property
    def state(self) -> State:
        return self.fixed and self.fixed.state

    def is_for(self, params: list[Tensor]) -> bool:
        """Whether the state was made for these parameters, as they are now."""
        return are_same(params, self.params) and _forms(params) == self._forms

    def split(self) -> ByParameter:
        return by_parameter.split(self.state, self.active, self.keys, self.layout)

    def adopt(
        self,
        params: list[Tensor],
        active: list[Any],
        keys: list[str] | None,
        given: ByParameter,
        how: Filling = _CARRYING_ON,
        *,
        names: list[str] | None = None,
        model: Any = None,
        staged: tuple[Stage, Layout] | None = None,
    ) -> None:
        """Starts a state for some parameters, and fills it from another.

        A lazy layer's parameters have none until the layer has given them their shapes.

        Args:
            staged: The stage from now on, and its layout.
        """
        lazy = [param for param in params if is_lazy(param)]
        if how.is_loaded and any(by_parameter.has_own_entries(given.get(x, {})) for x in lazy):
            raise ValueError(
                "the checkpoint has a state for a lazy layer that has no shape yet; load the "
                "model's state_dict first."
            )
        stage, layout = staged or (self.runner.stage, self.layout)
        runner = self.runner if stage is self.runner.stage else Runner(stage)
        active = [None if is_lazy(param) else param for param in active]
        fresh = layout.first_state(first_state(runner, active, keys, names, is_early=bool(lazy)))
        if given and any(isinstance(inner, Foreign) for inner in stage.walk()):
            # Its first state may hold the caller's own tensors.
            entries = [x.clone() if isinstance(x, Tensor) else x for x in trees.flatten(fresh)]
            fresh = trees.rebuild(fresh, entries)
        if given or how.is_loaded:
            given = given if how.is_loaded else self._still_valid(given, how.edited)
            given = layout.taken(given, params, how.is_loaded)
            fresh = by_parameter.fill(fresh, given, active, keys, layout, how)
        if runner is not self.runner:
            self._use(runner)
        self.layout = layout
        self.fixed = FixedState(fresh)
        self.params, self.active, self._forms = params, active, _forms(params)
        self.keys, self.names, self.tree = keys, names or keys, as_tree(active, keys)
        self.flat_shards = flat_shards.find(params, model) or self.share
        if self.flat_shards and self.flat_shards.is_split:
            _refuse_foreign_clips(stage)

    def _still_valid(self, given: ByParameter, edited: Collection[Tensor]) -> ByParameter:
        """Without what was learnt for another shape, or on the meta device, which has no values."""
        forms = dict(zip(self.params, self._forms, strict=True))
        if any(form[2].type == "meta" and not param.is_meta for param, form in forms.items()):
            return {}
        reshaped = {p for p, form in forms.items() if form[0] != _shape(p) and p not in edited}
        return {
            param: starting_with((SHARED, GROUP), own) if param in reshaped else own
            for param, own in given.items()
        }

    def call(self, grads: list[Any], extras: dict[str, Any], inplace: bool = True) -> Call:
        call = Call(as_tree(grads, self.keys), self.tree, self.state, extras, inplace, "grads")
        call.names = self.names
        call.owns_state = inplace
        call.has_group = self.runner.process_group is not None
        if self.flat_shards:
            call.flat_shards = self.flat_shards
            # A rule refuses flat shards only when it runs, so nothing is written until all have.
            self._has_stepped = self._has_stepped or self.stepped()
            call.is_wary = not self._has_stepped
        return call

    def scaled_runner(
        self, call: Call, inverse: Tensor | None, overflowed: Flag, stays_wide: bool = False
    ) -> Runner:
        """What takes a step under a `GradScaler`. Rules that only watch also see an overflow."""
        call.given = {Unscale.name: inverse, Withhold.name: negate(overflowed)}
        key = inverse is not None, overflowed if isinstance(overflowed, bool) else None, stays_wide
        if key not in self._scaled:
            row = self.runner.row()
            watchers = list(itertools.takewhile(lambda own: own[0].watches, row))
            first = [(Unscale(stays_wide), ())] * (inverse is not None)
            middle = [(Withhold(), ())] * (overflowed is not False)
            rest = [] if overflowed is True else row[len(watchers) :]
            self._scaled[key] = Runner(self.runner.stage, [*first, *watchers, *middle, *rest])
        return self._scaled[key]

    def run(self, call: Call, output: Output, scaling: Scaling | None, overflowed: Flag) -> Outcome:
        """Takes a step on the gradients alone, and keeps the next state."""
        runner = self.runner
        counts = overflowed
        if scaling:
            counts = self.overflows.judge(overflowed, scaling, call.tensors(), self.state)
            runner = self.scaled_runner(call, scaling.inverse(call.tensors().device), overflowed)
        outcome = runner.take(call, output)
        self.become(outcome, keeps_graph=not call.inplace)
        self.overflows.record(overflowed, counts, self.state)
        return outcome

    def become(self, outcome: Outcome, keeps_graph: bool = False) -> None:
        if keeps_graph:
            self.fixed = FixedState(outcome.state)
        elif outcome.state is not self.state:
            self.fixed.become(outcome.state)
        self.applied = outcome.applied

    @torch.no_grad()
    def undo(self, scaling: Scaling) -> None:
        """Undoes a scale in the gradients themselves."""
        grads = gradients_of(self.params)
        call = Call(grads, None, {"chain": {}, "inner": ()}, {}, root="grads")
        inverse = scaling.inverse(call.tensors().device)
        if inverse is not None:
            call.given = {Unscale.name: inverse}
            outcome = self._undoing.take(call, "gradients")
            put_back(self.params, grads, Runner.tree_of(outcome, call, "gradients"))

    def overflowed(self, call: Call, scaling: Scaling, sees_all: bool = True) -> Flag:
        group = self._group()
        return scaling.overflowed(call.tensors(), sees_all and group is None, group)

    def _group(self) -> Any:
        own = self.runner.process_group
        return self.flat_shards.group if own is None and self.flat_shards else own

    def largest(self, params: list[Tensor]) -> Tensor:
        """The largest entry of their gradients, on any rank."""
        return global_norm(gradients_of(params), torch.inf, process_group=self._group())

    def stepped(self) -> bool:
        return bool(self.applied)

    def culprits(self) -> list[tuple[str, float]]:
        return culprits(self.state, as_tree(self.params, self.names))


@torch.no_grad()
def first_state(
    runner: Runner,
    active: list[Any],
    keys: list[str] | None,
    names: list[str] | None,
    is_early: bool = False,
) -> State:
    """If it `is_early`, a mask may select only layers that have yet to start."""
    like_grads = [param if param is None else _like_its_gradient(param) for param in active]
    with warnings.catch_warnings() if is_early else contextlib.nullcontext():
        if is_early:
            warnings.filterwarnings("ignore", "the function given as")
        return runner.bare_init(as_tree(like_grads, keys), names, active)[0]


def has_no_rate(groups: Groups) -> bool:
    """Whether every `lr` is known to be 0, as in the step that `get_state_dict` primes with."""
    return all(checks.known_now(group.get("lr")) == 0 for group in groups)


def _refuse_foreign_clips(stage: Stage) -> None:
    if any(isinstance(x, Foreign) and x.torchopt_arguments("max_norm") for x in stage.walk()):
        raise ValueError(
            "with torchopt's clip_grad_norm each rank would clip alone; use "
            "gradrail.clip_by_global_norm, which takes a process_group."
        )


def _forms(params: list[Tensor]) -> list[Any]:
    return [(_shape(param), param.dtype, param.device) for param in params]


def _shape(param: Tensor) -> torch.Size | None:
    return None if is_lazy(param) else param.shape


def _like_its_gradient(param: Tensor) -> Tensor:
    dtype = getattr(param, "grad_dtype", None) if param.is_leaf else None
    return param if dtype in (None, param.dtype) else param.detach().to(dtype)
