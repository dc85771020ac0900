"""What gradrail's own rules are written with, and so all that a copy of one needs to import.

The functions on numbers take Python's and tensors alike, so that one formula serves both.
"""

from gradrail._base.checks import BELOW_ONE, LARGEST, flag, integer, known_now, leaf_count, real
from gradrail._base.devices import may_wait_for
from gradrail._base.numbers import (
    INF,
    Flag,
    Number,
    is_zero,
    maximum,
    minimum,
    negate,
    root,
    times,
    where,
    widen,
)
from gradrail._base.torch_internals import require
from gradrail._base.trees import Path, Tree
from gradrail._combinators.partition import masked, partition
from gradrail._rule.hyperparameters import Schedulable, checked, is_tree
from gradrail._rule.labels import Mask
from gradrail._rule.leaves import Leaves, Shrunk
from gradrail._rule.rule import Rule, Values
from gradrail._rule.series import Guarded
from gradrail._rule.transformation import GradientTransformation, Pair, chain, factory, guarding
from gradrail._tensors.inspection import describe_nonfinite

__all__ = [
    "BELOW_ONE",
    "INF",
    "LARGEST",
    "Flag",
    "GradientTransformation",
    "Guarded",
    "Leaves",
    "Mask",
    "Number",
    "Pair",
    "Path",
    "Rule",
    "Schedulable",
    "Shrunk",
    "Tree",
    "Values",
    "chain",
    "checked",
    "describe_nonfinite",
    "factory",
    "flag",
    "guarding",
    "integer",
    "is_tree",
    "is_zero",
    "known_now",
    "leaf_count",
    "masked",
    "maximum",
    "may_wait_for",
    "minimum",
    "negate",
    "partition",
    "real",
    "require",
    "root",
    "times",
    "where",
    "widen",
]
