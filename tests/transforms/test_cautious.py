"""`cautious`, beside the paper's two lines in float64."""

import pytest
import torch

import gradrail
from tests.support import assert_close, random_like, run, tensor


def test_it_masks_and_rescales_each_leaf_of_the_inner_update(route, inplace):
    params = [torch.randn(shape, dtype=torch.float64) for shape in [(7, 3), (2,), ()]]
    steps = [random_like(params) for _ in range(20)]
    plain = run(gradrail.adamw(0.1), params, steps)[0]
    found = run(gradrail.cautious(gradrail.adamw(0.1), backend=route), params, steps, inplace)[0]
    for grads, updates, results in zip(steps, plain, found, strict=True):
        masks = [(u * g < 0).double() for u, g in zip(updates, grads, strict=True)]
        pairs = zip(updates, masks, strict=True)
        assert_close(results, [u * mask / mask.mean().clamp(min=1e-3) for u, mask in pairs])


def test_the_gain_is_at_most_a_thousand_and_a_tiny_entry_counts(route):
    grads = torch.zeros(5000)
    grads[0] = 1e-30
    (found,), _ = run(gradrail.cautious(gradrail.sgd(1.0), backend=route), grads, [grads])
    assert found[0].item() == pytest.approx(-1e-27, rel=1e-5, abs=0)


def test_a_nan_is_not_hidden():
    grads = tensor([torch.nan, 1.0])
    assert run(gradrail.cautious(gradrail.sgd(1.0)), grads, [grads])[0][0][0].isnan()
