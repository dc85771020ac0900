"""Half-precision weights beside a float32 run, and at the edges of their range."""

import pytest
import torch

import gradrail
from gradrail import adamw, chain, low_precision, sgd
from tests.low_precision.leaves import HALVES, a_tree, entry, guarded, some_steps, train
from tests.support import INF, NAN, assert_same, copy, tensor

WAYS = ["compensated", "stochastic"]


def moved(weights, updates, way, backend="auto"):
    tx = low_precision(gradrail.scale(1.0, backend=backend), weights=way)
    steps = [[torch.zeros(weights.shape) + update] for update in updates]
    params, state = train(tx, [weights], steps)
    return params[0], state


def whole(weight, state, key):
    """The format's definition: a remainder counts 65536ths of the way to the next weight."""
    high, low = (entry(state, f"weight_{name}@remainders1/{key}") for name in ("high", "low"))
    remainder = high.view(torch.int8).int() * 256 + low
    side = torch.where(remainder > 0, INF, -INF).to(weight.dtype)
    gap = (weight.nextafter(side).double() - weight.double()).abs()
    return weight.double() + gap * remainder / 65536


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_and_its_remainder_are_the_float32_runs_weight(dtype, route):
    start = (torch.randn(1000) * torch.logspace(-3, 3, 1000)).to(dtype)
    updates = [start.float() * torch.randn(1000) * 1e-4 for _ in range(4)]
    expected = sum(updates, start.float())
    weight, state = moved(start, updates, "compensated", route)
    found = whole(weight, state, 0)
    # Among the subnormals of fp16, 16 more bits are not quite those of float32.
    assert (found - expected).abs().max() <= (0 if dtype == torch.bfloat16 else 2**-38)
    assert ((weight.double() - found).abs() <= (found.to(dtype).double() - found).abs()).all()


@pytest.mark.parametrize("make", [adamw, gradrail.prodigy, gradrail.schedule_free_adamw])
def test_rules_that_read_the_weights_get_their_remainders(make, route):
    params = {"w": torch.randn(300).bfloat16()}
    steps = [{"w": torch.randn(300) + 2} for _ in range(6)]
    inner = make(weight_decay=0.5, backend=route)
    expected = train(inner, {"w": params["w"].float()}, steps)[0]["w"]
    params, state = train(low_precision(inner, weights="compensated"), params, steps)
    found = whole(params["w"], state, "w")
    torch.testing.assert_close(found.float(), expected, rtol=3e-7, atol=1e-8)


def test_a_thousand_small_steps_add_up():
    found = {
        way: moved(torch.ones(1000).bfloat16(), [-1e-5] * 1000, way)[0].double()
        for way in [*WAYS, "nearest"]
    }
    assert (found["nearest"] == 1).all()
    assert (found["compensated"] == tensor(0.99, torch.bfloat16)).all()
    assert found["stochastic"].mean() == pytest.approx(0.99, abs=4 * 0.0063 / 1000**0.5)


@pytest.mark.parametrize(
    ("dtype", "start", "gap"),
    [
        (torch.bfloat16, 1.0, 2**-7),
        (torch.bfloat16, -3.0, -(2**-6)),
        (torch.float16, 1.0, -(2**-11)),
        (torch.float16, 0.0, -(2**-24)),
    ],
)
def test_random_rounding_has_no_bias(dtype, start, gap, route):
    shares, count = tensor([0, 1 / 64, 0.25, 0.5, 63 / 64])[:, None], 8000
    weights = torch.full((5, count), start, dtype=dtype)
    rose = (moved(weights, [shares * gap], "stochastic", route)[0].double() - start) / gap
    assert set(rose.unique().tolist()) == {0, 1}
    error = (shares * (1 - shares) / count).sqrt()
    assert ((rose.mean(1, keepdim=True) - shares).abs() <= 4 * error).all()


def test_the_random_bits_differ_by_seed_step_leaf_and_entry():
    def rises(seed):
        tx = low_precision(gradrail.scale(1.0), weights="stochastic", seed=seed)
        params = [torch.ones(20000).bfloat16() for _ in range(2)]
        state = tx.init(params)
        for _ in range(2):
            _, state = tx.step(params, [torch.full((20000,), 2.0**-8) for _ in params], state)
            yield from ((x > 1).double() for x in params)
            for param in params:
                param.fill_(1)

    generator = torch.get_rng_state()
    rows = [*rises(0), *rises(1)]
    rows += [rows[0].roll(shift) for shift in (1, 2, 128, 8192)]
    assert (torch.stack(rows).corrcoef() - torch.eye(len(rows))).abs().max() < 4 / 20000**0.5
    assert_same(list(rises(0)), rows[:4])
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", HALVES)
def test_the_largest_weight_never_rounds_to_inf(dtype, way, route):
    largest = torch.finfo(dtype).max
    weights = tensor([largest, -largest] * 100, dtype)
    nearly_a_gap = weights.float() * torch.finfo(dtype).eps * 0.2
    assert_same(moved(weights.clone(), [nearly_a_gap] * 4, way, route)[0], weights)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", HALVES)
def test_what_is_not_finite_behaves_as_in_a_sum(dtype, way, route):
    weights, update = tensor([INF, -INF, NAN, 1, 1, INF], dtype), tensor([1, 1, 1, INF, NAN, -INF])
    expected = (weights + update).to(dtype)
    found = moved(weights, [update, 0.0], way, route)[0]
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


def test_steps_from_zero_keep_their_sign_below_the_smallest_weight(route):
    weight, _ = moved(torch.zeros(2).half(), [tensor([2.0**-26, -(2.0**-26)])] * 8, WAYS[0], route)
    assert weight.tolist() == [2**-23, -(2**-23)]


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_that_someone_overwrites_is_believed(dtype, route):
    tx = low_precision(sgd(1e-3, backend=route), weights="compensated")
    params, state = train(tx, [torch.randn(90).to(dtype)], [[torch.randn(90).to(dtype)]])
    mine = tensor([0, 1e-3, -50] * 30, dtype)
    params[0].copy_(mine)
    tx.step(params, [torch.zeros_like(mine)], state)
    assert_same(params[0], mine)


@pytest.mark.parametrize("way", WAYS)
def test_wider_leaves_step_as_they_would_without_it(way, route):
    dtypes = [torch.float32, torch.float64, torch.complex64]
    params = [torch.randn(9, dtype=dtype) for dtype in [*dtypes, *HALVES]]
    steps, inner = some_steps(params), sgd(0.25, backend=route)
    found, state = train(low_precision(inner, weights=way), copy(params), steps)
    assert_same(found[:3], train(inner, params, steps)[0][:3])
    sizes = [
        x.nbytes for x in gradrail.state_dict(state)["state"].values() if getattr(x, "ndim", 0)
    ]
    assert sizes == ([9] * 4 if way == "compensated" else [])


@pytest.mark.parametrize("way", WAYS)
def test_a_tied_weight_steps_once(way, route):
    tx = low_precision(adamw(0.01, backend=route), weights=way, moments="8bit")
    weight = a_tree()["whole"]
    steps = some_steps([weight])
    expected = train(tx, [weight.clone()], steps)[0]
    params = [weight, weight]
    state = tx.init(params)
    for (grad,) in steps:
        _, state = tx.step(params, [grad, grad], state)
    assert (weight != expected[0]).double().mean() < 1e-3


@pytest.mark.parametrize("way", WAYS)
def test_it_may_stand_in_a_part_or_under_accumulate(way, route):
    inner = low_precision(sgd(2.0**-10, backend=route), weights=way)
    parts = gradrail.partition({"a": inner, "b": gradrail.freeze()}, ["a", "b"])
    tx = gradrail.accumulate(parts, 2, backend=route)
    ones = [torch.ones(4000).bfloat16(), torch.ones(2).bfloat16()]
    params, _ = train(tx, copy(ones), [ones] * 8)
    assert params[0].double().mean() == pytest.approx(1 - 2**-8, abs=3e-4)


def test_a_frozen_leaf_has_no_remainder():
    tx = low_precision(chain(gradrail.freeze([True, False]), sgd(1.0)), weights="compensated")
    ones = [torch.ones(2).bfloat16(), torch.ones(2).bfloat16()]
    params, state = train(tx, copy(ones), [ones])
    assert [x.tolist() for x in params] == [[1, 1], [0, 0]]
    assert entry(state, "low@remainders1/0") is None


def test_weights_follow_their_keys():
    tx, params = low_precision(sgd(1e-3), weights="compensated"), a_tree()
    first, second = some_steps(params, 2)
    expected = train(tx, copy(params), [first, second])[0]
    params, state = train(tx, params, [first])
    backwards = [dict(reversed(tree.items())) for tree in (params, second)]
    tx.step(*backwards, state)
    assert_same(params, expected)


def test_update_says_that_it_needs_a_step():
    tx, params = guarded(low_precision(sgd(1.0), weights="stochastic")), a_tree()
    with pytest.raises(TypeError, match=r"tx\.step"):
        tx.update(copy(params), tx.init(params), params)
    with pytest.raises(ValueError, match="low_precision must follow the optimizer"):
        gradrail.attach(torch.optim.SGD(params.values()), tx)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: chain(tx, gradrail.clip_by_value(1.0)),
        lambda tx: chain(tx, gradrail.scale(2.0)),
        lambda tx: chain(tx, (lambda params: (), lambda updates, state, params: (updates, state))),
        gradrail.cautious,
        lambda tx: low_precision(tx, weights="stochastic"),
    ],
)
def test_nothing_may_change_the_updates_after_it(wrap):
    with pytest.raises(ValueError, match="put that inside low_precision"):
        wrap(low_precision(sgd(1.0), weights="compensated")).init(a_tree())


def test_a_state_for_float32_weights_is_refused_before_a_write():
    tx, params = low_precision(sgd(1.0), weights="compensated"), a_tree()
    with pytest.raises(ValueError, match=r"\['bias'\] is torch.bfloat16 .* call init again"):
        tx.step(params, copy(params), tx.init(a_tree(torch.float32)))
    assert_same(params, a_tree())


def test_float8_weights_are_refused():
    with pytest.raises(TypeError, match=r"params\[0\] is torch.float8_e4m3fn"):
        low_precision(sgd(1.0), weights="stochastic").init([torch.ones(2).to(torch.float8_e4m3fn)])
