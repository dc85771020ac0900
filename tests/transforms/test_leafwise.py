import pytest
import torch

import gradrail
from tests.support import NAN, assert_close, assert_rounds_to, once, tensor


def test_a_bad_leaf_passes_while_the_others_are_clipped(backend, inplace):
    grads = [tensor([NAN, 9.0]), None, tensor([3.0, 4.0])]
    result, metrics = once(gradrail.clip_by_leaf_norm(1.0, backend=backend), grads, inplace)
    assert_close(result, [tensor([NAN, 9.0]), None, tensor([0.6, 0.8])])
    assert metrics["clip_by_leaf_norm/scale"].item() == pytest.approx(0.2)


def test_agc_gives_zero_weights_the_floor(backend):
    tx = gradrail.clip_by_param_norm(0.5, eps=0.1, backend=backend)
    result, _ = once(tx, [tensor([3.0, 4.0]), tensor(2.0)], params=[torch.zeros(2), tensor(1.0)])
    assert_rounds_to(result, [tensor([0.03, 0.04]), tensor(0.5)])


def test_agc_in_place_treats_parameters_as_constants():
    grad, weight = tensor([[3.0, 4.0]]), torch.nn.Parameter(tensor([[0.0, 100.0]]))
    result, _ = once(gradrail.clip_by_param_norm(), grad, params=weight)
    assert result is grad
    assert_rounds_to(grad, tensor([[0.6, 0.8]]))


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (None, "needs params"),
        ([torch.ones(2)] * 2, "params has 2 leaves but updates has 1"),
        ([torch.ones(3)], r"updates\[0\] has shape \(2,\) but its parameter is \(3,\)"),
    ],
)
def test_agc_refuses_params_that_do_not_fit_before_anything_is_written(params, message):
    grads = [tensor([3.0, 4.0])]
    tx = gradrail.chain(gradrail.clip_by_value(1.0), gradrail.clip_by_param_norm())
    with pytest.raises(ValueError, match=message):
        tx.update(grads, tx.init(grads), params=params)
    assert grads[0].tolist() == [3, 4]
