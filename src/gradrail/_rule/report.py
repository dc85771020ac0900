"""Says how a tree and a transformation will be run."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.torch_internals import needs_grad
from gradrail._base.trees import Tree
from gradrail._rule.context import Flow, Output, Row
from gradrail._rule.rule import Rule
from gradrail._rule.runner import Runner
from gradrail._rule.segments import Segments
from gradrail._rule.series import Series
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import Pair, stage_of
from gradrail._targets.choice import described, refusal, target_for
from gradrail._targets.staging import dtype_in_kernel
from gradrail._tensors import aliasing, shards
from gradrail._tensors.call import Call
from gradrail._tensors.tensors import Tensors


def backend_report(tree: Tree, tx: Pair | None = None) -> dict[Any, str]:
    """For each (device, dtype) group of a tree, the backend that `"auto"` picks and why.

    Given `tx` too, the key `"fusion"` says how much of an in-place step on these parameters runs in
    one kernel, and why the rest does not. It starts with "fused", "partly fused" or "not fused".
    It makes a state to find that out. Unless `"foreach"` runs it, a fused step also has its number
    of passes over memory. The key `"program"` has the text of each fused part, pass by pass.

    Examples:
        >>> report = gradrail.backend_report([torch.ones(2)], gradrail.sgd(0.1))
        >>> print(report[torch.device("cpu"), torch.float32])
        native (dense CPU tensors in eager mode, ...)
        >>> report["fusion"]
        'fused: add_decayed_weights, scale_by_learning_rate; 1 pass'
    """
    choices: dict[tuple[torch.device, torch.dtype], dict[str, None]] = {}
    leaves = Tensors.of(tree, "tree")
    leaves.check()
    for leaf in leaves.tensors.values():
        choices.setdefault((leaf.device, leaf.dtype), {})[described(shards.local(leaf))] = None
    report = {group: " and ".join(found) for group, found in choices.items()}
    if tx is None:
        return report
    runner = Runner(stage_of(tx, "tx"))
    reason = _leaves_refusal(leaves, runner.backend) or _derivative_wanted(runner.stage)
    if reason:
        return {**report, "fusion": f"not fused: {reason}", "program": ""}
    survey = _surveyed(tree, runner)
    text = "\n\n".join(planned.text() for planned in survey.programs)
    return {**report, "fusion": _fusion(survey), "program": text}


class _Survey(Segments):
    """Asks the planner as a step would, but only traces its programs and only checks its stages.

    Attributes:
        programs: Those of the plan.
        fused: The stages in them.
        apart: Each other stage that does work of its own, and why it runs on tensors.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.programs: list[Any] = []
        self.fused: list[Stage] = []
        self.apart: dict[Stage, str] = {}
        self._is_planning = False

    def survey(self, row: Row, flow: Flow) -> None:
        self.checked(row, flow)
        self.is_checking = self._is_planning = True
        self.run(row, flow, "params")

    def run(self, row: Row, flow: Flow, output: Output | None = None) -> Flow:
        if not self._is_planning:
            return super().run(row, flow)
        start = 0
        while start < len(row):
            segment = self._planner.segment(row, start, lambda *x: self._traced(flow, output, *x))  # noqa: B023
            stop = max(segment.stop, start + 1)
            stages = [inner for stage, _ in row[start:stop] for inner in stage.walk()]
            if segment.found:
                self.programs.append(segment.found)
                self.fused += stages
            elif flow.updates.tensors and (isinstance(stages[0], Rule) or not stages[1:]):
                self.apart[stages[0]] = segment.reason
            self._is_planning = not segment.found
            for stage, path in row[start:stop]:
                flow = self.run_one(stage, path, flow)
            self._is_planning = True
            start = stop
        return flow

    def _traced(
        self, flow: Flow, output: Output | None, row: Row, backend: str, is_last: bool
    ) -> Any:
        stages = [inner for stage, _ in row for inner in stage.walk()]
        found = self._mode_for(flow, stages, backend, output if is_last else None, None)
        return found and self._planner.programs(row).planned(*found)

    def may_write_early(self, stages: Any) -> bool:
        return True


def _surveyed(params: Tree, runner: Runner) -> _Survey:
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        state = runner.init(params)
        grads = trees.rebuild(
            params, [x if x is None else x.detach() for x in trees.flatten(params)]
        )
        extras = {name: False if name == "flush" else 1.0 for name in runner.extras}
        call = Call(grads, params, state, extras)
        call.runner = runner
        call.has_group = runner.process_group is not None
        call.is_a_survey = True
        survey = _Survey(call, call.tensors(), runner.backend, runner.planner)
        survey.survey(runner.row(), Flow(call.tensors()))
    return survey


def _fusion(survey: _Survey) -> str:
    fused = [stage for stage in dict.fromkeys(survey.fused) if not isinstance(stage, Series)]
    apart: dict[str, list[Stage]] = {}
    for stage, reason in survey.apart.items():
        apart.setdefault(reason, []).append(stage)
    rest = "; ".join(f"{_names(own)} ({reason})" for reason, own in apart.items())
    if not fused:
        return f"not fused: {rest or 'the chain is empty'}"
    if rest:
        return f"partly fused: {_names(fused)}; but not {rest}"
    programs = survey.programs
    passes = 0 if any(x.is_stepwise for x in programs) else sum(x.kernel.passes for x in programs)
    return f"fused: {_names(fused)}" + (f"; {passes} pass{'es' * (passes != 1)}" if passes else "")


def _leaves_refusal(leaves: Tensors, backend: str) -> str | None:
    # A stage that names another backend is reported by itself.
    target = target_for(leaves.device, backend) or target_for(leaves.device, "auto")
    for index, whole in leaves.tensors.items():
        leaf = shards.local(whole)
        reason = None
        if target is not None and leaf.device != target.device:
            reason = f"it is not on {target.device}, as others are"
        elif target is None or dtype_in_kernel(leaf, target.device) is None:
            reason = refusal("native" if is_host(leaf.device) else "foreach", leaf)
        elif aliasing.is_unwritable(leaf):
            reason = "it cannot be overwritten"
        elif not whole.is_leaf:
            reason = "it has autograd history"
        if reason:
            return f"no kernel takes {leaves.name(index)}, since {reason}"
    return None


def _derivative_wanted(top: Stage) -> str | None:
    for rule in [stage for stage in top.walk() if isinstance(stage, Rule)]:
        for name, tensors in rule.arguments.tensors().items():
            if any(map(needs_grad, tensors)):
                return f"{name} needs its derivative"
    return None


def _names(stages: list[Stage]) -> str:
    return ", ".join(stage.name or repr(stage) for stage in stages)
