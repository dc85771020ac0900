"""Narrow weights and moments get the CPU's bits."""

import pytest
import torch

import gradrail
from gradrail import adamw, low_precision
from gradrail._targets.triton import plan
from tests.low_precision.leaves import HALVES, a_tree, delay, guarded, some_steps, tensors_in, train
from tests.low_precision.test_routes import assert_agree
from tests.support import INF, NAN, assert_same, copy, poisoned
from tests.triton.device import fetched, in_triton, sent


def on_both(make, params, steps):
    expected = train(make(), copy(params), steps)
    with in_triton():
        found = train(make(), sent(params), sent(steps))
    return [fetched((params, tensors_in(state))) for params, state in (found, expected)]


def hard_entries(size):
    """Blocks of every size, of one sign or both, of zeros, and with entries that are not finite."""
    sizes = torch.logspace(-44, 38, size // 128 + 1).repeat_interleave(128)[:size]
    entries = torch.randn(size) * sizes * torch.rand(size) ** 8
    entries[size // 2 :: 256] = 0
    entries[2048:4096] = entries[2048:4096].abs()
    entries[4096:4300] = 0
    entries[[4500, 4700, 4900, 5100]] = torch.tensor([INF, -INF, 3.4e38, 65519])
    return entries


@pytest.mark.parametrize("way", ["compensated", "stochastic"])
def test_weights_are_rounded_alike(way):
    params = [hard_entries(plan.PIECE + 131).to(dtype) for dtype in HALVES]
    steps = [[x.float().nan_to_num(0, 0, 0) * torch.randn(len(x)) / 99 for x in params]] * 2
    steps[0][0][7] = NAN
    assert_same(*on_both(lambda: low_precision(gradrail.scale(1.0), weights=way), params, steps))


@pytest.mark.parametrize(("name", "options"), [("SGD", {}), ("Adagrad", {"eps": 0.0})])
def test_so_are_those_of_an_optimizer_by_default(name, options):
    def trained(params):
        optimizer = getattr(gradrail.optim, name)(params, 2.0**-12, **options)
        for absent in (0, 1):
            for index, param in enumerate(params):
                param.grad = None if index == absent else torch.ones_like(param)
            optimizer.step()
        return params

    params = [hard_entries(5200).to(dtype) for dtype in [*HALVES, torch.bfloat16]]
    with in_triton():
        found = trained(sent(params))
    assert_agree(fetched(found), trained(params))


@pytest.mark.parametrize("moments", [torch.bfloat16, "8bit"])
def test_moments_are_stored_alike(moments):
    steps = [[hard_entries(plan.PIECE + 131)] for _ in range(2)]
    params = [torch.zeros_like(steps[0][0])]
    assert_agree(*on_both(lambda: low_precision(delay(), moments=moments), params, steps))


def test_a_guarded_optimizer_agrees():
    def make():
        return guarded(low_precision(adamw(0.01), weights="stochastic", moments="8bit"))

    first, second = some_steps(a_tree(), 2)
    assert_agree(*on_both(make, a_tree(), [first, poisoned(second), second]))
