"""`lookahead`, `scale_by_schedule` and Nesterov's RMSprop, beside peers and closed forms."""

import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import steps, tree
from tests.support import assert_close, train


def test_rmsprop_with_nesterovs_momentum_is_torchopts(route):
    options = {"lr": 0.1, "alpha": 0.9, "momentum": 0.8, "nesterov": True}
    ours, theirs = gradrail.rmsprop(**options, backend=route), torchopt.rmsprop(**options)
    assert_close(*(train(tx, tree(0), steps(bad=False))[0] for tx in (ours, theirs)))
    with pytest.raises(ValueError, match="nesterov=True needs a momentum"):
        gradrail.rmsprop(nesterov=True)


def test_scale_by_schedule_counts_the_steps_from_zero(route):
    tx = gradrail.scale_by_schedule(lambda step: -(step + 1.0), backend=route)
    assert train(tx, torch.zeros(()), [torch.ones(())] * 3)[0] == -6


def test_lookahead_follows_the_papers_loop(route, inplace):
    grads = torch.randn(7, 5)
    fast = torch.ones(5, dtype=torch.float64, requires_grad=True)
    slow, inner = fast.detach().clone(), torch.optim.Adam([fast], 0.1)
    tx = gradrail.lookahead(gradrail.adam(0.1, backend=route), 3, 0.4, backend=route)
    state = tx.init(torch.zeros(5))  # the weights are loaded after this
    params = torch.ones(5)
    for count, gradient in enumerate(grads, start=1):
        fast.grad = gradient.double()
        inner.step()
        if count % 3 == 0:
            fast.detach().copy_(slow.lerp_(fast.detach(), 0.4))
        params, state = tx.step(params, gradient.clone(), state, inplace=inplace)
        assert_close(params, fast.detach().float())


def test_lookahead_must_give_the_updates_that_the_weights_get():
    params = [torch.ones(2).bfloat16()]
    with pytest.raises(ValueError, match="lookahead must see the updates"):
        gradrail.chain(gradrail.lookahead(gradrail.identity(), 2, 0.5), gradrail.sgd(0.1)).init(
            params
        )
    rounding = gradrail.low_precision(gradrail.sgd(0.1), weights="compensated")
    with pytest.raises(ValueError, match="lookahead comes after it; put that inside"):
        gradrail.lookahead(rounding, 2, 0.5).init(params)
