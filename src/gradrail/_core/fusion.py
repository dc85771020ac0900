"""The fusion table: the parts of chains that a backend can run in one kernel.

Whatever matches no row, or is declined by the kernel, runs rule by rule.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch.compiler import is_compiling

from gradrail._backends.choice import first_choice
from gradrail._core.foreign import Foreign
from gradrail._core.fused_clip import FusedClip, constant_bound, constant_norm, decided_limit
from gradrail._core.fused_optimizer import FusedOptimizer
from gradrail._core.rule import Rule
from gradrail._core.stage import Stage

MONITOR = {"monitor"}
GUARD = {"skip_nonfinite", "skip_outliers"}
GLOBAL_CLIP = {"clip_by_global_norm", "clip_by_quantile", "clip_by_zscore"}
DECAY = {"add_decayed_weights"}
RATE = {"scale", "scale_by_learning_rate"}
MEASURING = [MONITOR, GUARD, MONITOR, GLOBAL_CLIP]

# Each row lists the factories that may stand in each place. Any place may stay empty.

# Rows for the start of a chain, with what makes the function that runs them (or None, if their
# arguments rule that out).
CLIPS: list[tuple[list[set[str]], Callable[[list[Rule]], FusedClip | None]]] = [
    ([MONITOR, {"skip_nonfinite"}, MONITOR, {"clip_by_global_norm"}], constant_norm),
    ([{"clip_by_value"}], constant_bound),
    (MEASURING, decided_limit),
]

# Rows for its end. The same kernel also runs `MEASURING` if nothing else comes before.
OPTIMIZERS: list[list[set[str]]] = [
    [DECAY, {"scale_by_adam", "scale_by_lion"}, DECAY, RATE, RATE],
    [DECAY, {"scale_by_rms"}, {"trace"}, DECAY, RATE, RATE],
]


class Matches(NamedTuple):
    """The rows that some stages match.

    Attributes:
        covered: How many of the first stages `clip` runs.
        whole: `optimizer`, if it runs all the stages.
    """

    covered: int = 0
    clip: FusedClip | None = None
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
            self._found = Matches(*match_clip(self.stages), last, whole)
        return self._found


def match_clip(stages: list[Stage]) -> tuple[int, FusedClip | None]:
    """The row that covers most of the start of a chain: how many stages, and what runs them."""
    best: tuple[int, FusedClip | None] = 0, None
    for places, bind in CLIPS:
        rules = _fill(places, stages, ("auto",))
        # Before a rule of ours the factor stays pending, which saves a pass and a rounding.
        ends = all(isinstance(stage, Foreign) for stage in stages[len(rules) :][:1])
        fused = bind(rules) if ends and len(rules) > best[0] and _share_a_norm(rules) else None
        if fused:
            best = len(rules), fused
    return best


def match_optimizer(stages: list[Stage]) -> FusedOptimizer | None:
    """What runs the longest end of a chain that matches a row."""
    fastest = "auto", first_choice().name
    for start in range(len(stages)):
        for places in OPTIMIZERS:
            rules = _fill(places, stages[start:], (*fastest, "foreach"))
            if start + len(rules) == len(stages):
                before = _fill(MEASURING, stages[:start], ("auto",))
                count, clip = match_clip([*before])
                is_whole = count == start and all(x.settings.backend in fastest for x in rules)
                return FusedOptimizer(rules, before, clip, is_whole)
    return None


def _fill(places: list[set[str]], stages: list[Stage], backends: tuple[str, ...]) -> list[Rule]:
    """The first few stages, as far as they are built-in rules that fit the places."""
    rules: list[Rule] = []
    for names in places:
        stage = stages[len(rules)] if len(rules) < len(stages) else None
        if not (isinstance(stage, Rule) and stage.is_built_in()):
            break
        if stage.name in names and stage.settings.backend in backends:
            rules.append(stage)
    return rules


def _share_a_norm(rules: list[Rule]) -> bool:
    """Whether one norm of this rank's leaves serves them all."""
    p = rules[0].settings.norm_type if rules else None
    return all(x.settings.norm_type == p and x.settings.process_group is None for x in rules)
