import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    DTYPES,
    FLOAT8,
    INF,
    NAN,
    assert_close,
    assert_same,
    mlp,
    once,
    reference_norm,
    tensor,
)


@pytest.mark.parametrize("dtype", [*DTYPES, *FLOAT8, torch.complex64])
@pytest.mark.parametrize("limit", [1.0, 0.3, 1e-2, 3e-6, 1e-40])
@pytest.mark.parametrize("backend", ["auto", "foreach", "per_leaf"])
def test_no_example_exceeds_the_limit_after_rounding(backend, inplace, dtype, limit):
    grads = [(torch.randn(64, *shape) * 9).to(dtype) for shape in [(), (3, 2), (40,)]]
    tx = gradrail.clip_per_example(limit, reduce=None, backend=backend)
    result, _ = once(tx, grads, inplace)
    norms = [reference_norm([leaf[i] for leaf in result]) for i in range(64)]
    assert max(norms) <= limit
    if limit == 1:
        assert min(norms) > 1 - 3 * max(torch.finfo(dtype).eps, 1e-13)


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("sum", [0.7, 0.8]), ("mean", [0.175, 0.2]), (None, [[0.6, 0.8], [0, 0], [0.1, 0], [0, 0]])],
)
def test_a_nonfinite_example_counts_as_zero(backend, inplace, reduce, expected):
    grad = tensor([[3, 4], [NAN, 1], [0.1, 0], [1, INF]])
    result, metrics = once(
        gradrail.clip_per_example(1.0, reduce=reduce, backend=backend), grad, inplace
    )
    assert_close(result, tensor(expected))
    assert metrics["clip_per_example/clipped_examples"] == 1
    assert metrics["clip_per_example/nonfinite_examples"] == 2


def test_an_empty_batch_reduces_to_zero(backend):
    result, _ = once(gradrail.clip_per_example(1.0, backend=backend), torch.zeros(0, 2))
    assert_same(result, torch.zeros(2))


def test_it_clips_vmapped_gradients_like_a_loop_over_examples():
    model, inputs = mlp(), 5 * torch.randn(6, 4)
    params = dict(model.named_parameters())
    loss = lambda weights, x: torch.func.functional_call(model, weights, x).square().sum()  # noqa: E731
    grads = torch.vmap(torch.func.grad(loss), (None, 0))(params, inputs)
    result, _ = once(gradrail.clip_per_example(0.5), grads, params=params)
    expected = dict.fromkeys(params, 0)
    for x in inputs:
        model.zero_grad()
        loss(params, x).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        expected = {name: expected[name] + params[name].grad / 6 for name in params}
    assert_close(result, expected)


def test_a_skipped_step_has_the_reduced_shapes(way, inplace):
    params = [torch.ones(2)]
    tx = gradrail.chain(
        gradrail.skip_nonfinite(backend=way),
        gradrail.masked(gradrail.clip_per_example(1.0), True),
        gradrail.clip_by_param_norm(),
        torchopt.adam(0.1),
    )
    assert_same(once(tx, [torch.full((3, 2), NAN)], inplace, params)[0], [torch.zeros(2)])


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (torch.ones(2, 2), r"updates\[1\] has 2 examples but updates\[0\] has 3"),
        (tensor(1.0), "no batch axis"),
    ],
)
def test_unequal_batch_axes_are_refused(second, message):
    with pytest.raises(ValueError, match=message):
        once(gradrail.clip_per_example(1.0), [torch.ones(3, 2), second])
