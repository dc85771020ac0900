"""The chains that still have formulas of their own, on an accelerator.

On the CPU any chain is a program, and this table plays no part.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from torch.compiler import is_compiling

from gradrail._backends.choice import first_choice
from gradrail._core.fused_optimizer import FusedOptimizer
from gradrail._core.stage import Stage

MONITOR = {"monitor"}
GUARD = {"skip_nonfinite", "skip_outliers"}
GLOBAL_CLIP = {"clip_by_global_norm", "clip_by_quantile", "clip_by_zscore"}
DECAY = {"add_decayed_weights"}
RATE = {"scale", "scale_by_learning_rate"}
MEASURING = [MONITOR, GUARD, MONITOR, GLOBAL_CLIP]

# Each row lists the factories that may stand in each place at the end of a chain. Any place may
# stay empty. `MEASURING` may come before.
OPTIMIZERS: list[list[set[str]]] = [
    [DECAY, {"scale_by_adam", "scale_by_lion"}, DECAY, RATE, RATE],
    [DECAY, {"scale_by_rms"}, {"trace"}, DECAY, RATE, RATE],
]


class Matches(NamedTuple):
    """The rows that some stages match.

    Attributes:
        whole: `optimizer`, if it runs all the stages.
    """

    optimizer: FusedOptimizer | None = None
    whole: FusedOptimizer | None = None


class Matcher:
    """Matches when first asked, since most chains are built only to become part of another."""

    def __init__(self, stages: list[Stage]) -> None:
        self.stages = stages
        self._found: Matches | None = None

    def matches(self) -> Matches:
        if is_compiling():
            return Matches()
        if self._found is None:
            last = match_optimizer(self.stages)
            whole = last if last and last.covers_all else None
            self._found = Matches(last, whole)
        return self._found


def match_optimizer(stages: list[Stage]) -> FusedOptimizer | None:
    """What runs the longest end of a chain that matches a row."""
    fastest = "auto", first_choice().name
    for start in range(len(stages)):
        for places in OPTIMIZERS:
            rules = _fill(places, stages[start:], (*fastest, "foreach"))
            if start + len(rules) == len(stages):
                before = _fill(MEASURING, stages[:start], ("auto",))
                is_whole = len(before) == start and _share_a_norm(before)
                is_whole = is_whole and all(x.settings.backend in fastest for x in rules)
                return FusedOptimizer(rules, before, is_whole)
    return None


def _fill(places: list[set[str]], stages: list[Stage], backends: tuple[str, ...]) -> list[Any]:
    """The first few stages, as far as they are built-in rules that fit the places."""
    rules: list[Any] = []
    for names in places:
        stage = stages[len(rules)] if len(rules) < len(stages) else None
        if stage is None or not stage.is_built_in():
            break
        if stage.name in names and stage.settings.backend in backends and not stage.inners:
            rules.append(stage)
    return rules


def _share_a_norm(rules: list[Any]) -> bool:
    """Whether one norm of this rank's leaves serves them all."""
    p = rules[0].settings.norm_type if rules else None
    return all(x.settings.norm_type == p and x.settings.process_group is None for x in rules)
