"""What a GPU would be asked for, counted on tensors without data."""

import functools

import pytest
import torch

from benchmarks import counts, tables
from tests.support import ROOT

count = functools.cache(counts.count)
SINGLE, BF16 = [torch.float32], [torch.bfloat16]
LEAVES = 148
# The most launches, and the most passes over the gradients' bytes.
BUDGETS = [
    ("`clip_grad_norm_`", [*SINGLE, *BF16, torch.float16], 20, 3),
    ("`clip_grad_value_`", SINGLE + BF16, 4, 4),
    ("`clip_by_global_norm`", SINGLE + BF16, 30, 3),
    ("`clip_by_value`", SINGLE + BF16, 20, 5),
    ("`clip_by_zscore`", SINGLE + BF16, 100, 3),
    ("`clip_by_leaf_norm`", SINGLE + BF16, LEAVES + 50, 3),
    # torch has no multi-tensor operations on units, so it goes leaf by leaf, through float64.
    ("`clip_by_param_norm`", SINGLE, 13 * LEAVES, 17),
    ("`clip_by_param_norm`", BF16, 15 * LEAVES, 35),
    ("guard and clip", [*SINGLE, *BF16, torch.float16], 45, 5),
    ("guard and clip, attached to fused AdamW", SINGLE + BF16, 50, 9),
    ("`tx.step` of guard, clip and `adamw`", SINGLE, 75, 45),
    ("the same as an `Optimizer` with two groups", SINGLE, 105, 50),
    ("`tx.step` of guard, clip and `sgd` with momentum", SINGLE, 55, 15),
    ("`tx.step` of guard, clip and `lion`", SINGLE, 70, 25),
]


@pytest.mark.parametrize(("name", "dtypes", "most_launches", "most_passes"), BUDGETS)
def test_each_call_is_within_its_budget(name, dtypes, most_launches, most_passes):
    for dtype in dtypes:
        launches, passes = count(counts.CASES[name], dtype)
        assert launches <= most_launches
        assert passes <= most_passes + 0.1


def test_the_manual_has_the_present_counts(monkeypatch):
    monkeypatch.setattr(counts, "count", count)
    rows = [f"| {' | '.join(row.values())} |" for row in tables.gpu_counts(["gpt2"])]
    assert "\n".join(rows) in (ROOT / "docs/accelerators.md").read_text(encoding="utf-8")


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


@pytest.mark.parametrize(
    ("partner", "launches"),
    [
        (meta(), 1),
        (meta(dtype=torch.float64), 3),
        ([meta(4, 4)] * 3, 1),
        ([meta(4, 4).T] * 3, 3),
        ([meta(4, 4, dtype=torch.float16)] * 3, 3),
        ([meta()] * 3, 3),
    ],
)
def test_the_count_notices_what_splits_a_launch(partner, launches):
    with counts.Tally() as tally:
        torch._foreach_mul_([meta(4, 4) for _ in range(3)], partner)
    assert tally.launches == launches
    assert tally.bytes >= 2 * 3 * 64
