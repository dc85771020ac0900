"""Every way to run a step gives the same bits, but for the rare entry on a threshold."""

import pytest
import torch

import gradrail
from gradrail import adamw, chain, low_precision
from gradrail._targets.foreach import parts
from gradrail._tensors import stored
from tests.conformance import subjects
from tests.low_precision.leaves import (
    HALVES,
    SETTINGS,
    a_tree,
    guarded,
    some_steps,
    tensors_in,
    train,
)
from tests.support import assert_same, copy, poisoned, rule_by_rule


def assert_agree(found, expected):
    """Routes round float32 differently, which now and then tips a random rounding."""
    found, expected = tensors_in(found), tensors_in(expected)
    assert found.keys() == expected.keys()
    # A remainder has the last bits of a float32.
    for one, other in [(x, expected[path]) for path, x in found.items() if "@rem" not in path]:
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        close = torch.isclose(one.double(), other.double(), rtol=1e-4, atol=1e-6, equal_nan=True)
        assert (~close).sum() <= 0.005 * one.numel()


def beside_torch_operations(make, params, backend, inplace=True):
    steps = some_steps(params)
    with rule_by_rule():
        expected = train(make("per_leaf"), copy(params), steps)
    assert_agree(train(make(backend), params, steps, inplace), expected)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("dtype", HALVES)
def test_the_backends_agree(dtype, setting, backend, inplace):
    def make(backend):
        return low_precision(guarded(adamw(0.01, backend=backend), backend), **SETTINGS[setting])

    beside_torch_operations(make, a_tree(dtype), backend, inplace)


@pytest.mark.parametrize("weights", ["compensated", "stochastic"])
@pytest.mark.parametrize("dtype", HALVES)
def test_each_instruction_set_agrees_wherever_a_leaf_ends(dtype, weights, simd):
    def make(backend):
        return low_precision(adamw(0.01, backend=backend), weights=weights, moments="8bit")

    params = [torch.randn(4096 + rest).to(dtype) for rest in (0, 1, 31, 32, 33, 127)]
    beside_torch_operations(make, params, "auto")


@pytest.mark.parametrize("name", [*subjects.OPTIMIZERS, "clip_by_param_norm"])
def test_any_rule_may_be_inside(name):
    def make(backend):
        inner = subjects.build(name, backend)
        inner = inner if inner_is_last else chain(inner, gradrail.trace(0.5), gradrail.scale(-0.01))
        return low_precision(inner, **SETTINGS["both"])

    inner_is_last = name in subjects.COME_LAST
    beside_torch_operations(make, a_tree(), "auto")


def test_random_bits_and_blocks_do_not_depend_on_the_pieces(route, monkeypatch):
    monkeypatch.setattr(parts, "MOST_NARROWED", 1024)
    monkeypatch.setattr(stored, "_STRETCH", 2048)
    params = [torch.randn(2 * 8192 + 131).bfloat16()]
    beside_torch_operations(
        lambda x: low_precision(adamw(0.01, backend=x), **SETTINGS["both"]), params, route
    )


def test_nor_on_the_threads():
    tx, params = low_precision(adamw(0.01), **SETTINGS["both"]), [torch.randn(1 << 18).bfloat16()]
    steps, threads, results = some_steps(params, 2), torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        results.append(train(tx, copy(params), steps))
    torch.set_num_threads(threads)
    assert_same(*results)


@pytest.mark.parametrize("setting", SETTINGS)
def test_nor_on_the_order_in_memory(setting, route):
    tx = low_precision(adamw(0.01, backend=route), **SETTINGS[setting])
    params = [torch.randn(16, 32, 3, 3).bfloat16(), torch.randn(5).bfloat16()]
    steps = some_steps(params)
    expected = train(tx, copy(params), steps)
    for tree in [params, *steps]:
        tree[0] = tree[0].to(memory_format=torch.channels_last)
    assert_agree(train(tx, params, steps), expected)


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("guard_is_inside", [False, True])
def test_a_skipped_step_leaves_every_bit(setting, guard_is_inside, route, inplace):
    inner, options = adamw(0.01, backend=route), SETTINGS[setting]
    if guard_is_inside:
        tx = low_precision(gradrail.skip_nonfinite(inner, backend=route), **options)
    else:
        tx = gradrail.skip_nonfinite(low_precision(inner, **options), backend=route)
    first, second = some_steps(a_tree(), 2)
    runs = [[first, second], [first, poisoned(second), second]]
    results = [train(tx, a_tree(), steps, inplace) for steps in runs]
    saved = [tensors_in(state) for _, state in results]
    assert_same(results[0][0], results[1][0])
    assert_same(*({k: x for k, x in own.items() if "moments" in k or "@" in k} for own in saved))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_leaf_without_a_gradient_and_a_functional_step_write_nothing(setting, route):
    tx = low_precision(adamw(0.01, backend=route), **SETTINGS[setting])
    first, second = some_steps(a_tree(), 2)
    params, state = train(tx, a_tree(), [first])
    before = copy((params, state))
    moved, following = tx.step(params, {**second, "whole": None}, state, inplace=False)
    assert_same((params, state), before)
    assert_same(moved["whole"], params["whole"])
    old, new = tensors_in(state), tensors_in(following)
    assert_same(*({k: x for k, x in own.items() if k.endswith("whole")} for own in (old, new)))


@pytest.mark.parametrize("setting", SETTINGS)
def test_it_adds_no_pass_and_no_program(setting, taken):
    tx = guarded(low_precision(adamw(0.01), **SETTINGS[setting]))
    train(tx, a_tree(), some_steps(a_tree()))
    assert (taken["steps"], taken["programs"]) == (3, 1)
    assert gradrail.backend_report(a_tree(), tx)["fusion"].endswith("; 2 passes")


def test_sparse_gradients_count_as_dense(route):
    tx = low_precision(adamw(0.01, backend=route), **SETTINGS["both"])
    weight = a_tree()["whole"]
    steps = [[x * (torch.rand(33, 1) > 0.5)] for (x,) in some_steps([weight])]
    expected = train(tx, [weight.clone()], steps)
    assert_agree(train(tx, [weight], [[x.to_sparse(1)] for (x,) in steps]), expected)


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_derivative_is_refused(setting):
    def step(lr=0.1, grad=None, param=None):
        tx = low_precision(adamw(lr), **SETTINGS[setting])
        grad, param = (torch.ones(3) if x is None else x for x in (grad, param))
        return tx.step(param, grad, tx.init(torch.ones(3)), inplace=False)[0].sum()

    followed = torch.ones(3, requires_grad=True)
    attempts = [
        lambda: step(lr=followed[0]),
        lambda: step(grad=followed * 2),
        lambda: step(param=followed),
        lambda: torch.func.grad(lambda x: step(grad=x))(torch.ones(3)),
        lambda: torch.vmap(lambda x: step(grad=x))(torch.ones(2, 3)),
    ]
    for attempt in attempts:
        with pytest.raises(RuntimeError, match="cannot be differentiated"):
            attempt()
    with torch.no_grad():
        assert step(param=followed) < 3
