"""One transformation after another."""

from __future__ import annotations

import warnings
from typing import Any

from torchopt.base import ChainedGradientTransformation

from gradrail._base.protocol import GradientTransformation, Pair, State, Tree
from gradrail._core.foreign import Foreign, as_rule
from gradrail._core.rule import Rule, factory
from gradrail._tensors.leaves import Leaves


class Chain(Rule):
    """Rules in a row.

    Attributes:
        members: The rules as given. In `inners`, a bare guard has swallowed those after it.
    """

    name = "chain"

    def __init__(self, members: list[Rule]) -> None:
        self.members, stages = members, members
        for index, member in enumerate(members[:-1]):
            if member.is_bare_guard:
                stages = [*members[:index], member.guarding(members[index + 1 :])]
                break
        self.wrap(*stages)
        self.norm_type = stages[0].norm_type if stages else None
        # An error must leave everything unwritten, even when it comes from a later stage.
        self._drafts = any(stage.may_fail for stage in stages[1:])

    def init(self, params: Tree) -> State:
        self._warn_of_late_guard(params)
        return {"chain": {}, "inner": tuple(stage.init(params) for stage in self.inners)}

    def _warn_of_late_guard(self, params: Tree) -> None:
        if not (self.inners and self.members[len(self.inners) - 1].is_bare_guard):
            return
        earlier = [rule for stage in self.inners[:-1] for rule in stage.walk()]
        if any(isinstance(rule, Foreign) and rule.is_optimizer(params) for rule in earlier):
            warnings.warn(
                f"{self.inners[-1].name}() comes after an optimizer, whose state a bad step has "
                f"spoiled by then; put the guard first in the chain.",
                stacklevel=3,
            )

    def check(self, leaves: Leaves, state: State) -> None:
        super().check(leaves, state)
        if len(state["inner"]) != len(self.inners):
            raise TypeError(
                f"this chain has {len(self.inners)} stages, but got the state of one with "
                f"{len(state['inner'])}; use the state that its own init returned."
            )
        for stage, inner in zip(self.inners, state["inner"], strict=True):
            stage.check(leaves, inner)
            if stage.reshapes and stage is not self.inners[-1]:
                leaves = leaves.draft()
                stage.reshape(leaves)

    def reshape(self, leaves: Leaves) -> None:
        for stage in self.inners:
            stage.reshape(leaves)

    def shortcut(self, updates: Tree, state: State) -> State | None:
        if len(self.inners) != 1 or not self.owns(state) or len(state["inner"]) != 1:
            return None
        inner = self.inners[0].shortcut(updates, state["inner"][0])
        return None if inner is None else {"chain": {}, "inner": (inner,)}

    def apply(self, leaves: Leaves, state: State) -> State:
        work = leaves.draft() if self._drafts and leaves.inplace else leaves
        states = []
        for stage, inner in zip(self.inners, state["inner"], strict=True):
            states.append(stage.apply(work, inner))
        if work is not leaves:
            leaves.commit(work)
        return {"chain": {}, "inner": tuple(states)}

    def __repr__(self) -> str:
        return f"chain({', '.join(map(repr, self.members))})"


def _members_of(given: Any, name: str) -> list[Rule]:
    if isinstance(given, ChainedGradientTransformation):
        return [rule for member in given.transformations for rule in _members_of(member, name)]
    rule = as_rule(given, name)
    return rule.members if isinstance(rule, Chain) else [rule]


def inner_rule(given: Any, name: str) -> Rule:
    """The rule for a transformation to be wrapped. torchopt's chains are opened up like ours."""
    if isinstance(given, ChainedGradientTransformation):
        return Chain(_members_of(given, name))
    return as_rule(given, name)


@factory
def chain(*transformations: Pair) -> GradientTransformation:
    """Composes gradrail's transformations, torchopt's and any `(init, update)` pair, in order.

    Nested chains are flattened, so grouping does not matter. A guard without `inner` guards
    everything after it, and shares its pass over the gradients with a clip that follows.

    Examples:
        >>> tx = gradrail.chain(
        ...     gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), torchopt.sgd(0.1)
        ... )
        >>> grads = [torch.tensor([3.0, 4.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([-0.0600, -0.0800])]
    """
    members = [
        rule
        for index, given in enumerate(transformations)
        for rule in _members_of(given, f"argument {index + 1} of chain")
    ]
    return Chain(members).transformation()
