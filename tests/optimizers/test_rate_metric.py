"""The rate of the last step is a metric, which a checkpoint need not have."""

import pytest
import torch

import gradrail
from tests.support import NAN, assert_same, run, tensor

KEY = "scale_by_learning_rate/lr"
GRADS = [tensor([1.0]), tensor([1.0])]


def test_it_follows_a_schedule_over_the_applied_steps(route, inplace):
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.sgd(lambda n: 2.0 + n, backend=route))
    state, rates = tx.init(GRADS), []
    for size in (1.0, NAN, 1.0):
        _, state = run(tx, GRADS, [[x * size for x in GRADS]], inplace, state)
        rates.append(gradrail.metrics(state)[KEY])
    assert rates == [2, 2, 3]
    assert_same(gradrail.load_state_dict(tx.init(GRADS), gradrail.state_dict(state)), state)


def test_a_tree_of_rates_has_none():
    assert not gradrail.metrics(run(gradrail.sgd([1.0, 2.0]), GRADS, [GRADS])[1])


def test_an_optimizer_has_it_while_its_groups_agree():
    params = [torch.zeros(1, requires_grad=True) for _ in range(2)]
    optimizer = gradrail.optim.AdamW([{"params": [param]} for param in params])
    for rates, expected in [((0.5, 0.5), {KEY: 0.5}), ((0.5, 0.25), {}), ((2, 2), {KEY: 2})]:
        for param, group, rate in zip(params, optimizer.param_groups, rates, strict=True):
            param.grad = torch.ones(1)
            group["lr"] = rate
        optimizer.step()
        assert optimizer.metrics() == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("strict", [True, False])
def test_a_checkpoint_may_lack_it_and_a_fresh_one_does(strict):
    tx = gradrail.sgd(lambda step: 2.0 + step)
    saved = gradrail.state_dict(run(tx, GRADS, [GRADS])[1])
    del saved["state"][f"inner/1/{KEY}"]
    assert saved["state"].keys() == gradrail.state_dict(tx.init(GRADS))["state"].keys()
    state = gradrail.load_state_dict(tx.init(GRADS), saved, strict=strict)
    assert run(tx, GRADS, [GRADS], state=state)[0] == [[-3, -3]]


@pytest.mark.parametrize("has_its_own", [False, True])
def test_an_optimizer_keeps_it_when_it_is_loaded_or_grows(has_its_own):
    def make():
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        own = {"optimizer": gradrail.adam(0.5)} if has_its_own else {}
        tx = gradrail.chain() if has_its_own else gradrail.adam(0.5)
        return gradrail.Optimizer([{"params": [weight], **own}], tx)

    first, second = make(), make()
    first.step()
    second.load_state_dict(first.state_dict())
    assert not [key for own in second.state.values() for key in own if key.endswith(KEY)]
    second.add_param_group({**make().param_groups[0]})
    second.state_dict()
    assert second.metrics()[KEY] == 0.5
