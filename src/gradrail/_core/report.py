"""Says how a tree and a transformation will be run."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from gradrail._backends import native
from gradrail._backends.choice import choose
from gradrail._backends.staging import dtype_in_kernel
from gradrail._backends.targets import NATIVE, Target, described, target_for
from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.torch_internals import needs_grad
from gradrail._base.trees import Tree
from gradrail._core.fused import Mode, traced
from gradrail._core.rule import Rule
from gradrail._core.runner import Runner
from gradrail._core.series import Series
from gradrail._core.stage import Stage
from gradrail._core.transformation import Pair, stage_of
from gradrail._program.program import UnfitError
from gradrail._tensors import aliasing, shards
from gradrail._tensors.call import Call
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.inputs import DeclinedError, Given
from gradrail._tracing.link import Link


def backend_report(tree: Tree, tx: Pair | None = None) -> dict[Any, str]:
    """For each (device, dtype) group of a tree, the backend that `"auto"` picks and why.

    Given `tx` too, the key `"fusion"` says how much of an in-place step on these parameters runs in
    one kernel, and why the rest does not. It starts with "fused", "partly fused" or "not fused".
    It makes a state to find that out. Unless `"foreach"` runs it, a fused step also has its number
    of passes over memory.

    Examples:
        >>> report = gradrail.backend_report([torch.ones(2)], gradrail.sgd(0.1))
        >>> for group, choice in report.items():
        ...     print(group, choice)
        (device(type='cpu'), torch.float32) native (dense CPU tensors in eager mode, ...)
        fusion fused: add_decayed_weights, scale_by_learning_rate; 1 pass
    """
    choices: dict[tuple[torch.device, torch.dtype], dict[str, None]] = {}
    leaves = Leaves(tree, Call(root="tree"))
    leaves._check_leaves()
    for _, leaf in leaves.items():
        choices.setdefault((leaf.device, leaf.dtype), {})[described(shards.local(leaf))] = None
    report = {group: " and ".join(found) for group, found in choices.items()}
    return report if tx is None else {**report, "fusion": _fusion(leaves, stage_of(tx, "tx"))}


def _fusion(leaves: Leaves, top: Stage) -> str:
    runner = Runner(top)
    # A stage that names another backend is reported as a barrier.
    target = target_for(leaves.device, runner.backend) or target_for(leaves.device, "auto")
    refusal = _leaves_refusal(leaves, target) or _derivative_wanted(top)
    if refusal:
        return f"not fused: {refusal}"
    stages = [stage for stage in dict.fromkeys(top.walk()) if not isinstance(stage, Series)]
    try:
        barriers, passes = _surveyed(leaves, runner, target or NATIVE)
    except UnfitError as error:
        return f"not fused: {error}"
    except DeclinedError:
        return "not fused: the kernel does not take its state or its arguments"
    fused = [stage for stage in stages if stage not in barriers]
    apart: dict[str, list[Stage]] = {}
    for stage in [stage for stage in stages if stage in barriers]:
        apart.setdefault(barriers[stage], []).append(stage)
    rest = "; ".join(f"{_names(own)} ({reason})" for reason, own in apart.items())
    if not fused:
        return f"not fused: {rest or 'the chain is empty'}"
    if rest:
        return f"partly fused: {_names(fused)}; but not {rest}"
    return f"fused: {_names(fused)}" + (f"; {passes} pass{'es' * (passes != 1)}" if passes else "")


def _surveyed(leaves: Leaves, runner: Runner, target: Target) -> tuple[dict[Stage, str], int]:
    """Why each stage that breaks the chain does, and the passes if none does."""
    top = runner.stage
    params = leaves._as_tree()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        state = runner.init(params)
    grads = trees.rebuild(params, [x if x is None else x.detach() for x in trees.flatten(params)])
    extras = dict.fromkeys(runner.extras, 1.0) | {"flush": False}
    given = Given(grads, params, state, extras, None, {}, stages=list(top.walk()), target=target)

    def survey(across_ranks: bool) -> Link:
        link = Link(given, True, across_ranks)
        link.barriers = {}
        traced(top.flatten(), top.paths(), link, Mode("params"))
        return link

    link = survey(across_ranks=False)
    if runner.process_group is not None or shards.any_in(params):
        # Rules that only measure and leave a factor pending lose nothing by a collective.
        sharded = survey(across_ranks=True)
        link.barriers = {
            x: why for x, why in (sharded.barriers or {}).items() if x not in link.watchers
        }
    if link.barriers:
        return link.barriers, 0
    kernel = target.kernel(link.program, (1 << len(leaves)) - 1, True)
    return {}, 0 if target.is_stepwise else kernel.passes


def _leaves_refusal(leaves: Leaves, target: Target | None) -> str | None:
    for index, whole in leaves.items():
        leaf = shards.local(whole)
        refusal = None
        if target is None:
            refusal = (is_host(leaf.device) and native.MISSING) or choose(leaf)[1]
        elif leaf.device != target.device:
            refusal = f"it is not on {target.device}, as others are"
        elif dtype_in_kernel(leaf, target.device) is None:
            refusal = choose(leaf)[1]
        elif aliasing.is_unwritable(leaf):
            refusal = "it cannot be overwritten"
        elif not whole.is_leaf:
            refusal = "it has autograd history"
        if refusal:
            return f"no kernel takes {leaves.name(index)}, since {refusal}"
    return None


def _derivative_wanted(top: Stage) -> str | None:
    for rule in [stage for stage in top.walk() if isinstance(stage, Rule)]:
        for name, tensors in rule.arguments.tensors().items():
            if any(map(needs_grad, tensors)):
                return f"{name} needs its derivative"
    return None


def _names(stages: list[Stage]) -> str:
    return ", ".join(stage.name or repr(stage) for stage in stages)
