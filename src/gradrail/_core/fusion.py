"""The fusion table: the starts of chains that a backend can run in one kernel.

The rules' own `apply` still makes their states, from a stand-in for the leaves that answers with
what the kernel found. Whatever matches no row, or is declined by the kernel, runs rule by rule.
"""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TypeAlias

from gradrail._backends.choice import first_choice
from gradrail._backends.per_leaf import Shrunk
from gradrail._backends.scalars import read_fields
from gradrail._base.numbers import INF, Flag, Number
from gradrail._base.trees import State, Tree
from gradrail._core.foreign import Foreign
from gradrail._core.rule import Rule
from gradrail._core.stage import Stage

# Runs a row in place. It replaces the first few states by the next ones and says whether the step
# is kept. If the kernel declines, it returns None and changes nothing.
Fused: TypeAlias = Callable[[Tree, list[State]], bool | None]


class _Measured:
    """Stands in for leaves whose finite norm a kernel has found, and notes what rules decide."""

    def __init__(self, norm: float) -> None:
        self._norm = norm
        self.keep: Flag = True
        self.limit: Number = INF

    def norm(self, detach: bool = False) -> float:
        return self._norm

    def shrink_to_(self, limit: Number, detach: bool = False) -> Shrunk:
        self.limit, clipped = limit, type(limit) is float and self._norm > limit
        return self._norm, limit / self._norm if clipped else 1.0, clipped, True

    def is_finite(self) -> bool:
        return True

    def keep_if_(self, condition: Flag) -> None:
        self.keep = condition


def _constant_norm(rules: list[Rule]) -> Fused | None:
    """The kernel makes the metrics too: on a small tree, calling `apply` would add half again."""
    guards, clip, backend, otherwise = rules[:-1], rules[-1], first_choice(), _decided_limit(rules)
    if clip.constants is None or "max_norm" not in clip.constants:
        return None
    p, limit = clip.settings.norm_type, clip.constants["max_norm"]

    def run(tree: Tree, states: list[State]) -> bool | None:
        # A finite step changes the guard's state only if the step before was skipped.
        if guards and read_fields(guards[0].fields_of(states[0]))["skipped"] is not False:
            return otherwise(tree, states)
        fields = backend.clip_by_norm(tree, p, limit, clip.fields_of(states[len(guards)]))
        if fields is None:
            return None
        states[len(guards)] = {clip.name: fields}
        return True

    return run


def _constant_bound(rules: list[Rule]) -> Fused | None:
    (rule,), backend = rules, first_choice()
    if rule.constants is None or "bound" not in rule.constants:
        return None
    bound = rule.constants["bound"]

    def run(tree: Tree, states: list[State]) -> bool | None:
        rule.fields_of(states[0])
        clamped = backend.clip_by_value(tree, bound)
        if clamped is None:
            return None
        states[0] = rule.advance(states[0], SimpleNamespace(clamp_=lambda low, high: clamped))
        return True

    return run


def _decided_limit(rules: list[Rule]) -> Fused:
    """The rules run between the kernel's two passes, and give it the limit."""

    def run(tree: Tree, states: list[State]) -> bool | None:
        following, keep = states[: len(rules)], True

        def limit_for(norm: float) -> Number | None:
            nonlocal keep
            grads = _Measured(norm)
            for index, rule in enumerate(rules):
                following[index], keep = rule.advance(states[index], grads), grads.keep is True
                if not keep:
                    return 0.0 if grads.keep is False else None
            return grads.limit

        if first_choice().clip_by_norm(tree, rules[0].settings.norm_type, limit_for) is None:
            return None
        states[: len(rules)] = following
        return keep

    return run


GUARD = {"skip_nonfinite", "skip_outliers"}
GLOBAL_CLIP = {"clip_by_global_norm", "clip_by_quantile", "clip_by_zscore"}

# Each row: the factories that may stand in each place, any of which may stay empty, and what makes
# the function that runs them (or None, if their arguments rule that out).
TABLE: list[tuple[list[set[str]], Callable[[list[Rule]], Fused | None]]] = [
    ([{"skip_nonfinite"}, {"clip_by_global_norm"}], _constant_norm),
    ([{"clip_by_value"}], _constant_bound),
    ([GUARD, GLOBAL_CLIP], _decided_limit),
]


def match(stages: list[Stage]) -> tuple[int, Fused | None]:
    """The row that covers most of the start of a chain: how many stages, and what runs them."""
    best: tuple[int, Fused | None] = 0, None
    for places, bind in TABLE:
        rules: list[Rule] = []
        for names in places:
            stage = stages[len(rules)] if len(rules) < len(stages) else None
            if isinstance(stage, Rule) and stage.name in names and _can_join(stage, rules):
                rules.append(stage)
        # Before a rule of ours the factor stays pending, which saves a pass and a rounding.
        ends = all(isinstance(stage, Foreign) for stage in stages[len(rules) :][:1])
        fused = bind(rules) if ends and len(rules) > best[0] else None
        if fused:
            best = len(rules), fused
    return best


def _can_join(rule: Rule, earlier: list[Rule]) -> bool:
    backend, p, process_group, _ = rule.settings
    built_in = rule.recipe is not None and rule.recipe.is_built_in()
    same_norm = all(other.settings.norm_type == p for other in earlier)
    return built_in and same_norm and backend == "auto" and process_group is None
