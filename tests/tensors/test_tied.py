"""Parameters that are listed twice, or that share memory."""

import pytest
import torch

import gradrail
from gradrail import accumulate, chain, sgd
from tests.support import assert_close, by_name_too, tensor


@pytest.mark.parametrize("make", [torch.nn.Parameter, torch.Tensor.clone])
@pytest.mark.parametrize("cut", [slice(None), slice(1, None)])
@pytest.mark.parametrize("grads", [(1.0, 10.0), (None, 10.0)])
@by_name_too
def test_an_optimizers_parameters_that_share_memory_both_step(backend, make, cut, grads):
    def trained(build):
        params = [make(torch.zeros(2)), make(torch.zeros(2))]
        params[1].data = params[0].data[cut]
        optimizer = build(params)
        for _ in range(2):
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad and torch.full_like(param, grad)
            optimizer.step()
        return params[0]

    ours = trained(lambda params: gradrail.Optimizer(params, sgd(1.0, 0.5, backend=backend)))
    assert_close(ours, trained(lambda params: torch.optim.SGD(params, 1.0, 0.5)))
    assert ours[1] == -2.5 * (10 + (grads[0] or 0))


def test_so_do_those_given_to_step(backend):
    a, b = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))
    b.data = a.data
    tx = sgd(1.0, backend=backend)
    tx.step([a, b], [tensor(1.0), tensor(10.0)], tx.init([a, b]))
    assert a == -11


def trajectory(tx, start, steps, inplace):
    tied = tensor(start)
    params = [tied, tied]
    state = tx.init(params)
    values = []
    for grads in steps:
        grads = [grad and tensor(grad) for grad in grads]
        params, state = tx.step(params, grads, state, inplace=inplace)
        assert params[0] == params[1]
        values.append(params[0].item())
    return values


@pytest.mark.parametrize("wrap", [chain, lambda tx: gradrail.partition({0: tx}, [0, 0])])
def test_a_tied_parameter_is_accumulated_and_decayed_once(backend, inplace, wrap):
    tx = wrap(accumulate(sgd(0.1, weight_decay=1.0, backend=backend), 2, backend=backend))
    assert trajectory(tx, 1.0, [(1.0, 1.0)] * 2, inplace) == pytest.approx([1.0, 0.8])


@pytest.mark.parametrize("before", [chain(), gradrail.clip_by_global_norm(9.0)])
def test_a_tied_parameter_has_one_state_wherever_its_gradient_comes(backend, inplace, before):
    tx = chain(before, sgd(1.0, 0.9, backend=backend))
    found = trajectory(tx, 0.0, [(1.0, 1.0), (None, 1.0), (1.0, 1.0)], inplace)
    assert found == pytest.approx([-1, -2.9, -5.61])
