"""Which of an optimizer's weights are rounded at random, and by what counts."""

from __future__ import annotations

from gradrail._base.trees import Path
from gradrail._combinators.low_precision import LowPrecision
from gradrail._program.entries import LeafSet, leaf_set
from gradrail._rule.rule import Rule
from gradrail._rule.stage import Stage
from gradrail._tensors.tensors import Tensors
from gradrail._torch.options import has_a_rate


def with_a_setting(stage: Stage, params: Tensors) -> LeafSet:
    """The leaves for which a `low_precision` says how the weights are rounded."""
    if not any(isinstance(inner, LowPrecision) for inner in stage.walk()):
        return 0
    found = 0
    for inner, leaves, _ in stage.reach(params):
        if isinstance(inner, LowPrecision):
            found |= inner.chosen & leaf_set(leaves.tensors)
    return found


def counts_of_rates(stage: Stage) -> list[Path]:
    """Where a state has the number of steps of each rule with a rate."""
    rules = [(path, x) for path, x in stage.located() if isinstance(x, Rule) and has_a_rate(x)]
    return [(*path, rule.name, "_step") for path, rule in rules]
