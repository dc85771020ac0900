"""A guard, a clip and an optimizer that write to nothing, as one autograd node."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._backends import bulk
from gradrail._backends.formula import Formula
from gradrail._backends.per_leaf import Shrunk
from gradrail._backends.scalars import Fields, read_fields, write_fields
from gradrail._base import trees
from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.devices import is_host, may_wait_for
from gradrail._base.numbers import INF, Flag, Number, as_tensor, move
from gradrail._base.torch_internals import has_history, is_eager
from gradrail._base.trees import State, Tree
from gradrail._core.rule import Rule
from gradrail._core.stage import unless_skipped
from gradrail._tensors.aliasing import repeats
from gradrail._tensors.arithmetic import working_dtype
from gradrail._tensors.step_node import MOMENTS, Operands, Step


def takes(before: list[Rule]) -> bool:
    """Whether the node can stand for the guard and the clip before an optimizer."""
    return all(
        rule.name in ("skip_nonfinite", "clip_by_global_norm")
        and rule.settings.norm_type == 2
        and not (rule.check or (rule.recipe and rule.recipe.kwargs.get("detach_scale")))
        for rule in before
    )


class Lists:
    """The leaves of the gradients, the parameters and the moments.

    Attributes:
        indices: Those of the leaves that have a gradient, or none if the node cannot take them.
    """

    def __init__(self, given: list[Tree], apply: bool) -> None:
        self.trees, self.apply = given, apply
        self.flat = trees.flatten_alike(given[0], given[1:]) or [[]]
        self.indices = [index for index, grad in enumerate(self.flat[0]) if grad is not None]
        self.grads, *self.partners = (x and [x[i] for i in self.indices] for x in self.flat)
        if not (self.indices and self._fit()):
            self.indices = []

    def _fit(self) -> bool:
        dtype, device = (getattr(self.grads[0], name, None) for name in ("dtype", "device"))
        if dtype not in COMMON_DTYPES or device is None:
            return False
        params, *moments = (x or [] for x in self.partners)
        return (
            bulk.are_plain([*self.grads, *params], dtype, device)
            and bulk.are_plain([*moments[0], *moments[1]], working_dtype(self.grads[0]), device)
            and bulk.have_shapes_of(self.grads, [x for x in self.partners if x])
            and all(map(Tensor.is_contiguous, moments[0]))  # as the new ones will be
            and not (self.apply and repeats(self.flat[1] or [], by_memory=False))
        )

    def rebuilt(self, role: int, tensors: Any) -> Tree:
        flat = list(self.flat[role])
        for index, tensor in zip(self.indices, tensors, strict=True):
            flat[index] = tensor
        return trees.rebuild(self.trees[role], flat)


class _Decided:
    """Stands in for leaves that the node has already judged and clipped."""

    def __init__(self, shrunk: Shrunk) -> None:
        self._shrunk = shrunk

    def is_finite(self) -> Flag:
        return self._shrunk[3]

    def keep_if_(self, condition: Flag) -> None:
        pass

    def shrink_to_(self, limit: Number, detach: bool) -> Shrunk:
        return self._shrunk


def run(
    lists: Lists, before: list[Rule], states: list[State], fields: list[Fields], formula: Formula
) -> tuple[list[Tree], list[State], Flag] | None:
    """Takes the step, unless it is skipped where the host can see, or is too unusual.

    Args:
        states: Those of the rules `before` the optimizer.
        fields: Those of its parts.

    Returns:
        The parameters or else the updates, and each moment; the next `states`; whether it is kept.
    """
    names, device = [rule.name for rule in before], lists.grads[0].device
    on_host, guards = is_host(device) and is_eager(), "skip_nonfinite" in names
    arguments: dict[str, Any] = {}
    if "clip_by_global_norm" in names:
        clip, own = before[-1], before[-1].fields_of(states[-1])
        values = read_fields(own) if on_host and not clip.arguments.constants else own
        arguments = clip.arguments.at(values["_step"], device, on_host, None, None)
    operands = _operands(lists, fields, formula, arguments.get("max_norm", INF))
    if operands is None:
        return None

    params, *moments = lists.partners
    needs_params = lists.apply or operands.decays
    if needs_params and not params:
        return None
    tensors = [x for own in (lists.grads, *moments, needs_params and params) for x in own or ()]
    step = Step(lists.grads, formula, bool(before), guards, lists.apply)
    (results, *news), shrunk = step.run(operands, tensors)
    keep = shrunk[3] if guards else True
    if isinstance(keep, Tensor) and may_wait_for(keep) and any(map(has_history, lists.grads)):
        keep = bool(keep)
    if keep is False:  # rule by rule, nothing will depend on the gradients
        return None

    following = []
    for rule, state in zip(before, states, strict=True):
        is_guard = rule.name == "skip_nonfinite"
        own = rule.fields_of(state)
        values = read_fields(own) if on_host else own
        changed = rule.apply.run(_Decided(shrunk), values, {} if is_guard else arguments)[1]
        new = {rule.name: write_fields(own, changed, on_host)}
        following.append(new if is_guard else unless_skipped(keep, new, state))
    rebuilt = [lists.rebuilt(2 + slot, new) for slot, new in enumerate(news)]
    return [lists.rebuilt(int(lists.apply), results), *rebuilt], following, keep


def _operands(
    lists: Lists, fields: list[Fields], formula: Formula, limit: Number
) -> Operands | None:
    if formula.kind not in MOMENTS or any(type(x) is not float for x in formula[1:6]):
        return None
    if dict in (type(formula.coupled), type(formula.decoupled)):
        return None
    first, counts = lists.grads[0], next((x["_counts"] for x in fields if "_counts" in x), None)
    if counts is not None and counts.shape != (len(lists.flat[0]),):
        return None
    if counts is not None and len(lists.indices) != len(counts):
        counts = torch.stack([counts[index] for index in lists.indices])
    wide, rate = working_dtype(first), formula.rate

    def vector(value: Number, like: Tensor) -> Tensor:
        if not isinstance(value, Tensor):
            return torch.full((like.numel(),), value, dtype=wide, device=like.device)
        return move(value, like.device).to(wide).expand(like.shape).reshape(-1)

    if type(rate) is dict:
        rate = torch.cat(list(map(vector, [rate[i] for i in lists.indices], lists.grads)))
    singles = [
        as_tensor(x, first.device).reshape(1) if isinstance(x, Tensor) and not x.dim() else x
        for x in (limit, rate, formula.coupled, formula.decoupled)
    ]
    return Operands._make([*singles, counts])
