"""The kernels beside float64: at the edges of pieces, of the range and of rounding."""

import math

import pytest
import torch

import gradrail
from gradrail import adamw, chain, sgd
from gradrail._targets.triton import compiler, plan
from tests.core.test_fused_optimizer import trained
from tests.core.test_rule import custom
from tests.devices.test_accelerator import ON_REAL_VALUES, on_real_values
from tests.support import (
    DTYPES,
    INF,
    NAN,
    assert_close,
    assert_rounds_to,
    assert_same,
    doubles,
    once,
    reference_clip,
    reference_norm,
    tensor,
)
from tests.triton.device import DEVICE, fetched, in_triton, sent

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
SIZES = [0, 1, 7, 8, plan.TILE + 1, plan.PIECE, plan.PIECE + 8, 2 * plan.PIECE + 3]


@pytest.mark.parametrize("dtype", DTYPES)
def test_views_of_any_size_and_alignment_step_and_their_neighbours_stay(dtype):
    def views(buffer):
        starts = [64 * k + k % 2 + sum(SIZES[:k]) // 8 * 8 for k in range(len(SIZES))]
        return [buffer[start : start + size] for start, size in zip(starts, SIZES, strict=True)]

    weights, grads = torch.randn(2, sum(SIZES) + 64 * len(SIZES)).to(dtype)
    expected = doubles(weights).clone()
    for view, update in zip(views(expected), reference_clip(views(grads), 90.0), strict=True):
        view -= update
    weights, grads = sent([weights, grads])
    with in_triton():
        tx = chain(guard(), clip(90.0), sgd(1.0))
        tx.step(views(weights), views(grads), tx.init(views(weights)))
    tolerance = max(torch.finfo(dtype).eps, 1e-6 if dtype != torch.float64 else 1e-12)
    assert_close(doubles(weights), expected, rtol=tolerance, atol=tolerance)


def test_a_row_of_very_many_pieces_is_cut_into_longer_ones(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_PIECES_OF_A_ROW", 2)
    grads = [torch.randn(3 * plan.PIECE + 5), torch.randn(3)]
    with in_triton():
        result, _ = once(clip(1.0), sent(grads))
    assert_rounds_to(result, reference_clip(grads, 1.0))


@pytest.mark.parametrize("per", ["tree", "leaf", "unit"])
def test_more_pieces_and_results_than_one_turn_of_a_loop_takes(per, monkeypatch):
    monkeypatch.setattr("gradrail._targets.triton.values._JOINED", {per: (2, 2)})
    monkeypatch.setattr("gradrail._targets.triton.values._LANES", 2)
    grads = [
        torch.randn(3, 2),
        torch.randn(2 * plan.PIECE + 1),
        torch.randn(0, 2),
        torch.randn(2, 1),
    ]

    def scaled(x):
        axis = 1 if per == "unit" and x.dim() > 1 else None
        return x / (reference_norm(grads) if per == "tree" else x.norm(dim=axis, keepdim=True))

    with in_triton():
        result, _ = once(custom(lambda x, state: (x / x.norm(per), {}), fuse=True), sent(grads))
    assert_rounds_to(result, [scaled(doubles(x)) for x in grads], ulps=4)


@pytest.mark.parametrize(
    "grad",
    [
        tensor([48000, 64000], torch.float16),
        tensor([3e38, 3e38]),
        tensor([3e38, 3e38], torch.bfloat16),
        tensor([3e-30, 4e-30]),
        tensor([1.7e308, 1.7e308], torch.float64),
        tensor([3e-300, 4e-300], torch.float64),
    ],
)
@pytest.mark.parametrize("p", [2.0, 1.0, 3.0, INF])
def test_the_ends_of_the_range_get_the_exact_factor(grad, p):
    size = doubles(grad).max().item()
    limit = min(1e-3, size / 10)
    expected = doubles(grad) / size * (limit / reference_norm(doubles(grad) / size, p))
    with in_triton():
        result, _ = once(clip(limit, p), sent(grad))
    assert_rounds_to(result, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_rounded_to_nearest_and_ties_to_even(dtype):
    info = torch.finfo(dtype)
    weights = tensor([1, 1 + info.eps, -1, -1 - info.eps, 1, 1, info.max, 0, 0, 0], dtype)
    shares = [0.5, 0.5, -0.5, -0.5, 0.75, 0.25, info.max, NAN, INF, info.tiny]
    steps = (tensor(shares) * info.eps).to(dtype)
    with in_triton():
        moved, _, _ = trained(gradrail.scale(1.0), sent(weights), sent([steps]))
    assert_same(fetched(moved), (weights.float() + steps.float()).to(dtype))


@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_skipped_step_leaves_every_bit(bad):
    params = sent([tensor([-0.0, 1.0]), torch.ones(9, dtype=torch.bfloat16)])
    grads = sent([tensor([0.0, 1.0]), torch.ones(9, dtype=torch.bfloat16)])
    grads[1][8] = bad
    with in_triton():
        tx = chain(guard(), clip(1.0), adamw(0.1))
        _, state = tx.step(params, grads, tx.init(params))
    assert_same(fetched(state["inner"][0]["inner"]), tx.init(fetched(params))["inner"][0]["inner"])
    assert_same(fetched(params), [tensor([0.0, 1.0]), torch.ones(9, dtype=torch.bfloat16)])
    assert params[0].signbit()[0]
    assert gradrail.metrics(state)["skip_nonfinite/skipped_steps"] == 1


def test_single_values_equal_torchs():
    def formulas(x, k):
        return [
            *(x.abs().sqrt(), x.exp(), x.abs().log2(), x.cos(), x.tanh(), x.floor(), x.ceil()),
            *(x.trunc(), -x, x.sign(), x % 2, x % -2, k % 3, 2**x, x.clamp(-1, 1), x.float() / 3),
            *(
                x.isnan() | ~x.isfinite(),
                (x >= 0) & (k != 2),
                torch.maximum(x, x[0]),
                (x / 2)[1:3].sum(),
            ),
            *(
                x[:4].mean(),
                (x + 1).amax(),
                (x[:4] + 1).amin(),
                (k > 9).any(),
                (k > 0).all(),
                (k * 2)[3],
            ),
            *((x + 1).gather(0, k - 1), (k * 1.5).long(), torch.where(k > 2, x, k.sum())),
        ]

    def apply(grads, state):
        return grads, {f"_{i}": x for i, x in enumerate(formulas(state["_x"], state["_k"]))}

    x, k = tensor([-2.5, 0.0, 0.75, 3.0, NAN], torch.float64), torch.tensor([5, 2, 3, 1, 4])
    expected = formulas(x, k)
    first = {"_x": x, "_k": k} | {f"_{i}": torch.zeros_like(y) for i, y in enumerate(expected)}
    with in_triton():
        tx, grads = custom(apply, lambda params: first, fuse=True), [torch.ones(1, device=DEVICE)]
        _, state = tx.update(grads, tx.init(grads))
    found = [state["custom"][f"_{i}"].cpu().to(y.dtype) for i, y in enumerate(expected)]
    assert_close(found, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_entries_equal_torchs(dtype):
    def formulas(x, y):
        return [
            *(x.abs().sqrt(), x.exp(), y.log(), x.tanh(), x.sign(), y**x, x / y, 1 - x),
            *(torch.atan2(x, y), torch.maximum(x, y), torch.minimum(x, y), x.clamp(-1, 1)),
            *(y.log1p(), x.expm1(), x.sigmoid(), x.relu(), y.reciprocal(), x.detach()),
            *((x < y) | (x == 0), (x >= y) & x.isfinite(), torch.where(x != y, x, 2.0)),
        ]

    def apply(grads, state, params):
        return grads, {f"m{i}": x for i, x in enumerate(formulas(grads, params))}

    x, y = tensor([-2.5, 0.0, 0.5, 3.0, INF, NAN], dtype), tensor([1, 2, 0.5, 0.25, 3, 1], dtype)
    expected = [own.to(dtype) for own in formulas(x, y)]
    with in_triton():
        init = lambda params: {f"m{i}": params.zeros() for i in range(len(expected))}  # noqa: E731
        tx = custom(apply, init, needs=["params"], fuse=True)
        _, state = tx.update(sent(x), tx.init(sent(y)), sent(y))
    assert_close(fetched(list(state["moments"].values())), expected)


@pytest.mark.parametrize("must_flush", [False, True])
def test_subnormals_count(must_flush, monkeypatch):
    if must_flush:
        monkeypatch.setattr(compiler, "must_flush", lambda: True)
    with in_triton():
        weights, grads = sent([tensor([1.0]), [tensor([1e-19])]])
        moved, _, _ = trained(gradrail.adam(1e-3, eps=0.0), weights, grads)
        logs, _ = once(custom(lambda x, state: (x.log(), {}), fuse=True), sent(tensor([2.0**-140])))
    assert_close(fetched([moved, logs]), [tensor([0.999]), tensor([-140 * math.log(2)])])


@pytest.mark.parametrize("place", range(3))
def test_any_operand_may_be_one_value_for_the_whole_tree(place):
    def formulas(x, y, z):
        return [
            *(torch.maximum(x, y), torch.minimum(x, y), torch.atan2(x, y), x / y, y**x),
            *(torch.where(x < y, y, z), (x < 2) & (y > 2), (x < 2) | (y == z)),
            *(torch.maximum(x, z).clamp(1, 4), torch.minimum(z, y)),
        ]

    def with_a_single(entries, single):
        return formulas(*(single if k == place else entries + k for k in range(3)))

    def apply(grads, state):
        found = with_a_single(grads, grads.norm())
        return grads, {f"m{i}": grads * 0 + x for i, x in enumerate(found)}

    x = tensor([0.0, 3.0, 4.0])
    expected = [x * 0 + own for own in with_a_single(x, tensor(5.0))]
    with in_triton():
        init = lambda params: {f"m{i}": params.zeros() for i in range(len(expected))}  # noqa: E731
        tx = custom(apply, init, fuse=True)
        _, state = tx.update(sent(x), tx.init(sent(x)))
    assert_close(fetched(list(state["moments"].values())), expected)


@pytest.mark.parametrize("name", ON_REAL_VALUES)
def test_a_formula_that_only_the_real_state_can_take(name):
    tx, factor = on_real_values(name)
    with in_triton():
        result, _ = once(tx, sent([torch.ones(2)]))
    assert_close(fetched(result), [torch.full((2,), factor)])
