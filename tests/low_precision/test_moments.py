"""Narrow moments: their errors, their bias, hard blocks, and what stays wide."""

import pytest
import torch
import torchopt

import gradrail
from gradrail import adam, low_precision
from tests.low_precision.leaves import (
    a_tree,
    delay,
    entry,
    level,
    some_steps,
    stored_and_loaded,
    train,
)
from tests.support import INF, NAN, assert_close, assert_same, copy

FORMATS = [torch.bfloat16, "8bit"]


def peaks_of(values):
    return torch.cat([x.abs().max().expand(len(x)) for x in values.double().split(128)])


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("is_signed", [True, False])
def test_an_entry_goes_to_a_level_beside_it(is_signed, size, route):
    values = torch.randn(4096 + 77) ** 3 * size
    values = values if is_signed else values.abs()
    found = stored_and_loaded(values, "8bit", route)
    old, new = (x.abs() / peaks_of(values) * 63 / 32 for x in (values, found))
    codes = range(2, 128) if is_signed else range(1, 256)
    levels = torch.tensor([0, *(level(code, is_signed) for code in codes)], dtype=torch.float64)
    above = torch.searchsorted(levels, old).clamp(1, len(codes))
    assert (new[:, None].isclose(levels[torch.stack([above - 1, above], 1)], atol=0)).any(1).all()
    assert (found.sign() * values.sign() >= 0).all()
    assert_same(found == 0, old < levels[1] * is_signed)


@pytest.mark.parametrize("moments", FORMATS)
@pytest.mark.parametrize("sign", [1, -1])
def test_rounding_has_no_bias(moments, sign, route):
    block = torch.logspace(-3.6, 0, 128) * sign
    found = stored_and_loaded(block.repeat(400), moments, route).view(400, 128).double()
    gaps = block.abs().sqrt() / 40  # a bound on those of the coarsest format
    assert ((found.mean(0) - block).abs() < 4 * gaps / 2 / 400**0.5).all()
    assert found.std(0).gt(0).sum() > 100


@pytest.mark.parametrize("moments", FORMATS)
def test_a_second_moment_decays_by_less_than_its_spacing(moments):
    @gradrail.factory
    def decaying():
        def apply(grads, state):
            return state["nu"] * 1, {"nu": state["nu"] * 0.999 + grads * 0.001}

        return gradrail.Rule(lambda params: {"nu": params.zeros() + 1}, apply, fuse=True)

    grads = (torch.arange(4096) % 128 == 0).float()  # so that each scale stays at 1
    tx = low_precision(decaying(), moments=moments)
    state = tx.init(grads)
    for _ in range(1001):
        found, state = tx.update(grads.clone(), state)
    assert found[grads == 0].mean() == pytest.approx(0.999**1000, rel=0.01)


def test_zeros_stay_zeros_and_take_no_step(route):
    values = torch.randn(5000)
    values[100:400] = 0
    assert not stored_and_loaded(values, "8bit", route)[100:400].any()
    tx = low_precision(adam(0.1, backend=route), moments="8bit")
    params, _ = train(tx, [torch.zeros(5000)], [[values]] * 3)
    assert_same(params[0] == 0, values == 0)


@pytest.mark.parametrize("make", [adam, gradrail.adamax, gradrail.rmsprop])
@pytest.mark.parametrize("moments", FORMATS)
def test_beside_a_huge_entry_none_takes_a_huge_step(make, moments, route):
    def largest_step(tx):
        torch.manual_seed(0)
        sizes = torch.logspace(-12, -2, 128).repeat(64)
        state, largest = tx.init(sizes), 0
        for step in range(6):
            grads = sizes * torch.randn(len(sizes))
            grads[::128] = 10.0 * (step == 1)
            updates, state = tx.update(grads, state, sizes)
            largest = max(largest, updates.abs().max())
        return largest

    inner = make(1.0, eps=1e-20, backend=route)
    assert largest_step(low_precision(inner, moments=moments)) < 2.5 * largest_step(inner)


def moved_rows(odd_rows, moments, backend):
    """How far AdamW moves the odd rows of a matrix, whose even rows get gradients of size 1."""
    generator = torch.Generator().manual_seed(0)
    tx = low_precision(gradrail.adamw(1e-3, backend=backend), moments=moments)
    steps = [[torch.randn(128, 64, generator=generator)] for _ in range(300)]
    for step, (grad,) in enumerate(steps):
        grad[1::2] = odd_rows(step, grad[1::2])
    return train(tx, [torch.zeros(128, 64)], steps)[0][0][1::2]


@pytest.mark.parametrize(
    ("size", "backend"), [(1e-3, "auto"), (1e-3, "per_leaf"), (3e-3, "auto"), (1e-2, "auto")]
)
def test_an_idle_row_comes_to_rest(size, backend):
    found = moved_rows(lambda step, noise: noise.sign() * size * (step == 0), "8bit", backend)
    assert found.abs().max() < 3 * 0.006  # which is how far it goes in float32


def test_a_row_with_small_steady_gradients_moves_as_in_float32():
    found, expected = (
        moved_rows(lambda step, noise: 0.01 + 0.01 * noise, x, "auto") for x in ("8bit", None)
    )
    assert 0.95 < found.mean() / expected.mean() < 1.05


@pytest.mark.parametrize(
    "inner", [adam(1e-3, amsgrad=True), gradrail.adamax(1e-3)], ids=["amsgrad", "adamax"]
)
@pytest.mark.parametrize("moments", FORMATS)
def test_a_maximum_does_not_creep_up_on_rounding_noise(inner, moments):
    sizes = torch.logspace(-1, 0, 128).repeat(32)
    steps = [[(torch.randn(4096) + 0.3) * sizes] for _ in range(3000)]
    found, expected = (
        train(tx, [torch.zeros(4096)], steps)[0][0].mean()
        for tx in (low_precision(inner, moments=moments), inner)
    )
    assert abs(found / expected - 1) < 0.002


def test_what_is_not_finite_stays_within_its_block(route):
    values = torch.ones(4096)
    values[[0, 128, 256]] = torch.tensor([NAN, INF, -3e38])
    found = stored_and_loaded(values, "8bit", route)
    assert found[0].isnan()
    assert found[[128, 256]].tolist() == pytest.approx([63 * 2**121, -63 * 2**121])
    assert found[128:].isfinite().all()
    assert_close(found[384:], values[384:])


def test_adamws_state_is_under_two_and_a_tenth_bytes_for_each_parameter():
    params = [torch.zeros(shape).bfloat16() for shape in [(768, 768), (768,), (3072, 768), (3072,)]]
    state = low_precision(gradrail.adamw(), moments="8bit").init(params)
    entries = gradrail.state_dict(state)["state"].values()
    size = sum(x.nbytes for x in entries if torch.is_tensor(x)) / sum(x.numel() for x in params)
    assert 2.06 < size < 2.1


def test_small_double_and_complex_leaves_keep_their_moments():
    params = [torch.zeros(4095), torch.zeros(4096).double(), torch.zeros(4096).cfloat()]
    steps = some_steps(params)
    found = train(low_precision(adam(), moments="8bit"), copy(params), steps)[0]
    assert_same(found, train(adam(), params, steps)[0])


@gradrail.factory
def lookahead():
    def init(params):
        return {"slow": params * 1, "sum": params.zeros(), "mu": params.zeros() * 2 + 0.5}

    return gradrail.Rule(init, lambda grads, state: (state["mu"] * 1, {}), precise=["sum"])


@pytest.mark.parametrize(
    ("inner", "wide", "narrow"),
    [
        (gradrail.schedule_free_adamw(), ["latest"], "nu"),
        (gradrail.prodigy(), ["start"], "mu"),
        (gradrail.chain(adam(), gradrail.average_params()), ["average"], "mu"),
        (gradrail.rmsprop(momentum=0.9, centered=True), ["mu", "nu"], "trace"),
        (adam(amsgrad=True), ["nu", "nu_max"], "mu"),
        (lookahead(), ["slow", "sum"], "mu"),
    ],
)
def test_what_needs_its_precision_keeps_it(inner, wide, narrow):
    state = low_precision(inner, moments=torch.bfloat16).init(a_tree())
    assert {entry(state, f"{name}/whole").dtype for name in wide} == {torch.float32}
    assert entry(state, f"{narrow}/whole").dtype == torch.bfloat16


def test_so_do_the_sums_of_accumulate():
    grads = [[torch.rand(4096)], [torch.rand(4096)]]
    inner = gradrail.accumulate(gradrail.sgd(1.0), 2)
    found, _ = train(low_precision(inner, moments="8bit"), [torch.zeros(4096)], grads)
    assert_close(found[0], -(grads[0][0] + grads[1][0]) / 2)


@pytest.mark.parametrize("moments", FORMATS)
def test_a_moment_may_start_at_any_constant(moments):
    tx, grads = low_precision(lookahead(), moments=moments), a_tree(torch.float32)
    for update in tx.update(grads, tx.init(grads))[0].values():
        assert_close(update, torch.full_like(update, 0.5))


def test_the_innermost_setting_counts():
    inner = low_precision(delay(), moments=torch.bfloat16)
    state = low_precision(gradrail.chain(inner, adam()), moments="8bit").init(a_tree())
    assert entry(state, "last/whole").dtype == torch.bfloat16
    assert entry(state, "mu@codes1/whole").dtype == torch.uint8


def test_what_cannot_be_narrowed_is_refused():
    with pytest.raises(TypeError, match="another library's"):
        low_precision(torchopt.adam(), moments="8bit").init(a_tree())
    for options in [{"moments": torch.float16}, {"moments": 8}, {"weights": "kahan"}]:
        with pytest.raises(ValueError, match=f"{next(iter(options))} must be one of"):
            low_precision(adam(), **options)
    misspelt = gradrail.factory(lambda: gradrail.Rule(lambda params: {}, len, precise=["avg"]))
    with pytest.raises(ValueError, match="precise names 'avg'"):
        misspelt().init(a_tree())


def test_scales_that_do_not_fit_are_refused_before_a_write(route):
    tx, params = low_precision(adam(backend=route), moments="8bit"), a_tree()
    params, state = train(tx, params, some_steps(params, 1))
    before = copy(params)
    entry(state, "nu@scales1/ragged").resize_(3)
    with pytest.raises(ValueError, match=r"scales of 'nu' for grads\['ragged'\]"):
        tx.step(params, copy(params), state)
    assert_same(params, before)
