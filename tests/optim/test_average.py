"""`average=` on the classes, and the float32 weights for an export."""

import pytest
import torch

import gradrail
from tests.optim.test_checkpoints import (
    by_copy,
    by_distributed_checkpoint,
    by_pickle,
    by_state_dict,
)
from tests.optim.twins import advance, outcome, parameters
from tests.support import NAN, assert_close, assert_same, copy

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)


@pytest.mark.parametrize("name", gradrail.optim.__all__)
def test_every_class_keeps_a_moving_average_and_trains_as_without(name):
    weights = [torch.ones(3, 4, requires_grad=True) for _ in range(2)]
    kind = getattr(gradrail.optim, name)
    ours, plain = (
        kind(weights[:1], lr=0.1, average=0.75, skip_nonfinite=True),
        kind(weights[1:], lr=0.1),
    )
    expected = torch.ones(3, 4, dtype=torch.float64)
    for gradient in torch.randn(4, 3, 4):
        for optimizer, weight, own in [
            (ours, 0, gradient * NAN),
            (ours, 0, gradient),
            (plain, 1, gradient),
        ]:
            weights[weight].grad = own.clone()
            optimizer.step()
        expected = expected * 0.75 + weights[1].detach() * 0.25
    with ours.evaluating():
        assert_close(weights[0].detach(), expected.float())
    assert_close(*weights)


def averaging(params, is_split):
    groups = [{"params": params[:1], "amsgrad": True}, {"params": params[1:]}]
    groups = groups if is_split else params
    return gradrail.optim.AdamW(groups, average=0.5, before=gradrail.clip_by_zscore(warmup=2))


@pytest.mark.parametrize("carry", [by_state_dict, by_copy, by_pickle, by_distributed_checkpoint])
def test_the_average_resumes_exactly(carry, tmp_path):
    is_split = carry is not by_distributed_checkpoint
    params = parameters()
    whole, broken, resumed = (averaging(x, is_split) for x in (parameters(), params, params))
    advance(whole, range(6))
    advance(broken, range(3))
    resumed = carry(broken, resumed, tmp_path) or resumed
    advance(resumed, range(3, 6))
    for optimizer in (whole, resumed):
        optimizer.eval()
    assert_same(outcome(resumed), outcome(whole))


def test_after_torchs_checkpoint_the_average_starts_from_the_weights():
    weight = torch.zeros(1, requires_grad=True)
    weight.grad = torch.ones(1)
    theirs, ours = torch.optim.SGD([weight], 1.0, 0.5), gradrail.optim.SGD([weight], average=0.5)
    theirs.step()
    ours.load_state_dict(theirs.state_dict())
    ours.step()
    ours.eval()
    assert weight.item() == (-1 - 2.5) / 2


@pytest.mark.parametrize(
    ("group", "average", "message"),
    [({}, 1.5, "average must be"), ({"average": 0.5}, 0.9, "holds for all the groups")],
)
def test_a_wrong_average_is_refused(group, average, message):
    with pytest.raises(ValueError, match=message):
        gradrail.optim.AdamW([{"params": parameters(), **group}], average=average)


def as_an_optimizer(params, lr, weights):
    return gradrail.Optimizer(params, gradrail.low_precision(gradrail.sgd(lr), weights=weights))


@pytest.mark.parametrize("make", [gradrail.optim.SGD, as_an_optimizer])
def test_master_weights_have_the_steps_that_half_precision_lacks(make):
    dtypes = torch.bfloat16, torch.float16, torch.float32
    params = [torch.ones(2, 3, dtype=x, requires_grad=True) for x in dtypes]
    optimizer = make(params, lr=2.0**-20, weights="compensated")
    assert_same(list(optimizer.master_weights()), [torch.ones(2, 3)] * 3)
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer.step()
    before = copy(params)
    for weights in optimizer.master_weights():
        assert_same(weights, torch.full((2, 3), 1 - 2.0**-20))
        weights.zero_()
    assert_same(copy(params), before)
