import pytest
import torch

import gradrail
from gradrail import apply_updates
from tests.support import FLOAT8, assert_close, assert_same, tensor


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, FLOAT8[0]])
def test_the_sum_keeps_the_parameters_dtype_and_none_adds_nothing(inplace, dtype):
    params = {"a": torch.nn.Parameter(tensor([1.0, 2.0]).to(dtype)), "b": torch.ones(1)}
    version, updates = params["a"]._version, {"a": tensor([1.0, 0.0]).to_sparse(), "b": None}
    moved = apply_updates(params, updates, inplace=inplace)
    assert moved["a"].dtype == dtype
    assert moved["a"].tolist() == [2, 2]
    assert (moved["a"] is params["a"]) == (params["a"]._version > version) == inplace
    assert moved["b"] is params["b"]


def test_an_inner_loop_gets_the_exact_meta_gradient_and_keeps_its_meta_parameters():
    meta = [tensor([1.0, 2.0]).requires_grad_(), tensor(5.0).requires_grad_()]
    params = meta
    for _ in range(2):
        # The second gradient is a constant, with no history of its own.
        grads = torch.autograd.grad(params[0].square().sum() + params[1], params, create_graph=True)
        params = apply_updates(params, [-0.25 * grad for grad in grads])
    slopes = torch.autograd.grad(params[0].sum() + params[1].square(), meta)
    assert_same(
        [list(slopes), meta],
        [[tensor([0.25, 0.25]), tensor(9.0)], [tensor([1.0, 2.0]), tensor(5.0)]],
    )


def test_a_parameter_with_history_or_that_cannot_be_written_comes_back_new():
    with torch.inference_mode():
        inferred = torch.ones(2)
    for param in (torch.zeros(2, requires_grad=True).exp(), inferred, torch.ones(1).expand(2)):
        for moved in (apply_updates(param, torch.ones(2)), step_down(param, -torch.ones(2))):
            assert_same([moved, param], [torch.full((2,), 2.0), torch.ones(2)])
            assert moved.requires_grad == param.requires_grad


def step_down(params, grads, inplace=True, limit=torch.inf):
    tx = gradrail.chain(gradrail.clip_by_global_norm(limit), gradrail.sgd(1.0))
    return tx.step(params, grads, tx.init(params), inplace=inplace)[0]


@pytest.mark.parametrize("grads", [[0, 0], [0, 1], [None, 0]], ids=["shared", "copied", "second"])
def test_a_parameter_listed_twice_counts_and_steps_once(inplace, grads):
    def given():
        tied, both = torch.zeros(2), [tensor([3.0, 4.0]), tensor([3.0, 4.0])]
        return [tied, tied], [None if index is None else both[index] for index in grads]

    assert_close(step_down(*given(), inplace, limit=1.0), [tensor([-0.6, -0.8])] * 2)
    assert_same(apply_updates(*given(), inplace=inplace), [tensor([3.0, 4.0])] * 2)


@pytest.mark.parametrize("clip", [gradrail.clip_by_global_norm(2.5), gradrail.clip_by_value(1.5)])
def test_a_gradient_may_be_its_own_parameter(clip, inplace):
    params, tx = [tensor([3.0, 4.0])], gradrail.chain(clip, gradrail.sgd(1.0))
    moved, _ = tx.step(params, params, tx.init(params), inplace=inplace)
    assert_close(moved, [tensor([1.5, 2.0 if "norm" in repr(clip) else 2.5])])


def test_tied_weights_from_a_state_dict_step_once():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, False), torch.nn.Linear(1, 1, False))
    model[0].weight = model[1].weight = torch.nn.Parameter(torch.zeros(1, 1))
    step_down(dict(model.state_dict()), {key: torch.ones(1, 1) for key in model.state_dict()})
    assert model[0].weight == -1


@pytest.mark.parametrize("apply", [apply_updates, step_down])
@pytest.mark.parametrize(
    ("param", "update", "message"),
    [
        (torch.zeros(2), torch.ones(1), r"\[1\] does not fit params\[1\]: its shape is"),
        (torch.zeros(2), torch.ones(2, device="meta"), "on meta"),
        (torch.zeros(2), torch.ones(2, dtype=torch.complex64), "complex"),
        (torch.zeros(2, dtype=torch.int64), torch.ones(2), "not a dense floating-point tensor"),
        (torch.zeros(2), [torch.ones(2)], r"a leaf at \[1\]\[0\]"),
    ],
)
def test_a_misfit_is_named_before_anything_is_written(apply, param, update, message):
    first, grad = torch.zeros(1), torch.ones(1)
    with pytest.raises(ValueError, match=message):
        apply([first, param], [grad, update])
    assert (first, grad) == (0, 1)
