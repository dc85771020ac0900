"""A listed optimizer's parts as an accelerator's kernel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from gradrail._backends.formula import ADAM, LION, RMS, TRACE, Formula
from gradrail._backends.scalars import Fields, read_fields
from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.numbers import Flag
from gradrail._base.torch_internals import is_eager
from gradrail._base.trees import State, Tree
from gradrail._core import device_step
from gradrail._core.rule import Rule, Values
from gradrail._core.stage import plan_each
from gradrail._tensors import aliasing
from gradrail._tensors.arithmetic import ByLeaf, Operand, product
from gradrail._tensors.call import Call, Overrides
from gradrail._tensors.leaves import Leaves

# For each part with moments: its `Formula.kind`, and the kernel's names for its hyperparameters
# and moments.
_PARTS: dict[str, tuple[int, dict[str, str], dict[str, int]]] = {
    "trace": (TRACE, {"decay": "b1"}, {"trace": 0}),
    "scale_by_rms": (RMS, {"decay": "b2"}, {"nu": 1}),
    "scale_by_adam": (ADAM, {}, {"mu": 0, "nu": 1}),
    "scale_by_lion": (LION, {}, {"mu": 0}),
}


class FusedOptimizer:
    """Runs some rules in place. Where the kernel declines, nothing has been changed.

    Args:
        rules: Those at the end of a chain that match a row of the fusion table.
        before: The guard and the clip that the chain starts with, if it does.
        covers_all: Whether that is the whole chain.
    """

    def __init__(self, rules: list[Rule], before: list[Rule], covers_all: bool) -> None:
        self.rules = rules
        self._before = before
        self.covers_all = covers_all
        self._moments = [
            (position, name, slot)
            for position, rule in enumerate(rules)
            if rule.name in _PARTS
            for name, slot in _PARTS[rule.name][2].items()
        ]
        constants = [x.arguments.constants for x in rules if x.arguments.constants is not None]
        self._constant = self._formula(constants) if len(constants) == len(rules) else None

    def on_trees(
        self,
        grads: Tree,
        params: Tree,
        states: list[State],
        apply: bool,
        overrides: Overrides | None,
    ) -> Flag | None:
        """Runs a whole chain on unchecked trees, replaces the states, and says if it stepped.

        It returns None if it declines.
        """
        if not is_eager():
            return None
        if is_host(self.rules[0].fields_of(states[-len(self.rules)])["_step"].device):
            return None
        call = Call(params, True, root="grads" if apply else "updates", overrides=overrides)
        return self._all_on_device(Leaves(grads, call), states, apply)

    def on_device(self, leaves: Leaves, states: list[State], ending: str) -> list[State] | None:
        """Runs `rules` on leaves that earlier stages have seen, and returns their next states."""
        call, apply = leaves._call, ending == "step"
        if not call.inplace or call.holds or leaves._keep is False or not is_eager():
            return None
        leaves._use(self.rules[0].settings)
        grouping = leaves._grouped()
        if is_host(grouping.device) or grouping.differentiable:
            return None
        if not (grouping.groups and (apply or leaves._is_writable)):
            return None
        # What comes after an inner chain would get the results rounded, and so round them twice.
        if ending == "inner" and any(x.itemsize < 4 for x in leaves._present.values()):
            return None
        if not apply:
            leaves._spare()
        self._lay_out(leaves, states)
        run = self._plan_on_device(leaves, states, apply)
        following = run() if run else None
        if following:
            leaves._factor, leaves._must_be_new = None, False
            leaves._swap({} if apply else leaves._present)
        return following

    def _all_on_device(self, leaves: Leaves, states: list[State], apply: bool) -> Flag | None:
        """The kernel checks the trees in bulk, so only the rules before it are planned."""
        first = len(self._before)
        if apply and len(leaves._present) < len(leaves):
            # A tied parameter's gradient belongs at its first place, which may now have none.
            tied = aliasing.repeats(trees.flatten(leaves._call.params), by_memory=True)
            if any(index in leaves._present for index in tied):
                return None
        leaves._use(self.rules[0].settings)
        runs = plan_each(self._before, leaves, states[:first])
        grouping = leaves._grouped()
        last = None if leaves._is_edited else self._plan_on_device(leaves, states[first:], apply)
        if last is None:
            return None
        following = [each.run(leaves) for each in runs]
        if leaves._grouping is not grouping:  # a limit needs its derivative
            return None
        states[:] = *following, *last()
        return leaves._keep

    def _plan_on_device(
        self, leaves: Leaves, states: list[State], apply: bool
    ) -> Callable[[], list[State]] | None:
        call, fields = leaves._call, list(map(Rule.fields_of, self.rules, states))
        formula = self._formula_at(fields, leaves._grouped().device, leaves)
        partners = self._trees(None, call.params, states)[1:]
        step = device_step.plan(leaves, partners, fields, formula, apply)
        return step and (lambda: list(map(_with_fields, self.rules, states, step())))

    def _lay_out(self, leaves: Leaves, states: list[State]) -> None:
        """Copies the gradients that lie in memory differently from their partners."""
        moments = [states[position]["moments"][name] for position, name, _ in self._moments]
        partners, copies = trees.flatten(moments[0] if moments else leaves._call.params), {}
        for index, leaf in leaves._present.items() if len(partners) == len(leaves) else ():
            partner = partners[index]
            is_dense = getattr(partner, "layout", None) == torch.strided
            if is_dense and partner.shape == leaf.shape and partner.stride() != leaf.stride():
                copy = torch.empty_like(partner, dtype=leaf.dtype, device=leaf.device)
                copies[index] = copy.copy_(leaf)
        leaves._convert(copies)

    def _trees(self, grads: Tree, params: Tree, states: list[State]) -> list[Tree]:
        given = [grads, params, None, None]
        for position, name, slot in self._moments:
            given[2 + slot] = states[position]["moments"][name]
        return given

    def _formula_at(self, fields: list[Fields], device: torch.device, leaves: Leaves) -> Formula:
        if self._constant is not None and not leaves._call.overrides:
            return self._constant
        on_host, arguments = is_host(device) and is_eager(), []
        for rule, own in zip(self.rules, fields, strict=True):
            values = read_fields(own) if on_host and not rule.arguments.constants else own
            arguments.append(rule.arguments_at(values, device, on_host, leaves))
        return self._formula(arguments)

    def _formula(self, arguments: list[Values]) -> Formula:
        found: dict[str, Any] = {"kind": 0}
        rate: Operand = 1.0
        for position, (rule, own) in enumerate(zip(self.rules, arguments, strict=True)):
            if rule.name in _PARTS:
                bit, names, _ = _PARTS[rule.name]
                found |= {names.get(name, name): value for name, value in own.items()}
                found["kind"] |= bit
            elif rule.name == "add_decayed_weights":
                found["decoupled" if position else "coupled"] = _plain(own["weight_decay"])
            else:
                rate = product(rate, -own["lr"] if "lr" in own else own["step_size"])
        return Formula(**found, rate=_plain(rate))


def _with_fields(rule: Rule, state: State, fields: Fields) -> State:
    return {**state, rule.name: fields}


def _plain(value: Operand) -> Any:
    return value.values if isinstance(value, ByLeaf) else value
