"""Says how a tree and a transformation will be run."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from gradrail._backends import native
from gradrail._backends.choice import choose, first_choice
from gradrail._backends.formula import ADAM, Formula
from gradrail._backends.native.assembler import Kernel
from gradrail._backends.native.staging import dtype_in_kernel
from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.torch_internals import needs_grad
from gradrail._base.trees import Tree
from gradrail._core.fused import Mode, traced
from gradrail._core.fusion import match_optimizer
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
    On the CPU it makes a state to find that out, and a fused step also has its number of passes
    over memory.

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
        kind, why = choose(shards.local(leaf))
        choices.setdefault((leaf.device, leaf.dtype), {})[f"{kind.name} ({why})"] = None
    report = {group: " and ".join(found) for group, found in choices.items()}
    return report if tx is None else {**report, "fusion": _fusion(leaves, stage_of(tx, "tx"))}


def _fusion(leaves: Leaves, top: Stage) -> str:
    refusal = _leaves_refusal(leaves) or _derivative_wanted(top)
    if refusal:
        return f"not fused: {refusal}"
    stages = [stage for stage in top.walk() if not isinstance(stage, Series)]
    try:
        barriers, passes = (
            _on_host(leaves, top) if is_host(leaves.device) else _on_device(leaves, top)
        )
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


def _on_host(leaves: Leaves, top: Stage) -> tuple[dict[Stage, str], int]:
    """Why each stage that breaks the chain does, and the passes if none does."""
    runner = Runner(top)
    params = leaves._as_tree()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        state = runner.init(params)
    grads = trees.rebuild(params, [x if x is None else x.detach() for x in trees.flatten(params)])
    extras = dict.fromkeys(runner.extras, 1.0) | {"flush": False}
    given = Given(grads, params, state, extras, None, {}, stages=list(top.walk()))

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
    return {}, Kernel(link.program, (1 << len(leaves)) - 1, True).passes


def _on_device(leaves: Leaves, top: Stage) -> tuple[dict[Stage, str], int]:
    reasons: dict[Stage, str | None] = {}
    is_narrow = any(leaf.itemsize < 4 for _, leaf in leaves.items())
    for series in [top, *(x for x in top.walk() if isinstance(x, Series))]:
        optimizer = match_optimizer(series.flatten())
        if optimizer is None or optimizer.rules[-1] in reasons:
            continue
        rules = top.flatten() if series is top and optimizer.covers_all else optimizer.rules
        refusal = next(filter(None, (_device_refusal(x, leaves) for x in rules)), None)
        if series is not top and is_narrow:
            refusal = "inside another transformation, half precision would be rounded twice"
        reasons |= dict.fromkeys(rules, refusal)
    found = {x: reasons.get(x, "no kernel runs it at this place in a chain") for x in top.walk()}
    return {stage: reason for stage, reason in found.items() if reason}, 0


def _leaves_refusal(leaves: Leaves) -> str | None:
    for index, whole in leaves.items():
        leaf = shards.local(whole)
        if is_host(leaf.device):
            refusal = native.MISSING or (None if dtype_in_kernel(leaf) else choose(leaf)[1])
        else:
            refusal = first_choice("foreach").kernel_refusal(leaf, Formula(0))
            if refusal is None and first_choice("foreach").prepare(leaf) is not leaf:
                refusal = "its entries are not adjacent in memory"
        if refusal is None and aliasing.is_unwritable(leaf):
            refusal = "it cannot be overwritten"
        if refusal is None and not whole.is_leaf:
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


def _device_refusal(rule: Any, leaves: Leaves) -> str | None:
    backend = first_choice("foreach")
    if rule.settings.backend not in ("auto", backend.name):
        return f"backend={rule.settings.backend!r}"
    for name, tensors in rule.arguments.tensors().items():
        if any(tensor.dim() for tensor in tensors):
            return f"{name} differs by entry"
    given = {name: own.given for name, own in rule.hyperparameters.items()}
    formula = Formula(ADAM, **given) if rule.name == "scale_by_adam" else Formula(0)
    refusals = (backend.kernel_refusal(shards.local(x), formula) for _, x in leaves.items())
    return next(refusals, None)


def _names(stages: list[Stage]) -> str:
    return ", ".join(stage.name or repr(stage) for stage in stages)
