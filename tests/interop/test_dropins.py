import pytest
import torch

import gradrail
from tests.support import INF, NAN, assert_close, assert_rounds_to, assert_same, copy, tensor


def with_grads(*grads):
    params = [torch.zeros_like(grad).to_dense().requires_grad_() for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


@pytest.fixture(params=[None, True, False])
def foreach(request):
    return request.param


@pytest.mark.parametrize("p", [0.5, 1.5, 2, 4, INF, "inf"])
@pytest.mark.parametrize("limit", [2.0, 1e9, tensor(2.0)])
def test_the_norm_clip_matches_torch(foreach, p, limit):
    grads = [torch.randn(10, 10) * 3, torch.randn(10), torch.randn(())]
    ours, theirs = with_grads(*grads), with_grads(*copy(grads))
    norm = gradrail.clip_grad_norm_(
        iter([*ours, torch.ones(1, requires_grad=True)]), limit, p, foreach=foreach
    )
    assert_close(norm, torch.nn.utils.clip_grad_norm_(theirs, limit, p, foreach=foreach))
    assert_close(grads, [param.grad for param in theirs])


def test_the_value_clip_matches_torch(foreach):
    grads = [torch.randn(10, 10), tensor([NAN, INF], torch.float64)]
    theirs = with_grads(*copy(grads))
    torch.nn.utils.clip_grad_value_(theirs, 0.5, foreach=foreach)
    assert gradrail.clip_grad_value_(with_grads(*grads), 0.5, foreach=foreach) is None
    assert_same(grads, [param.grad for param in theirs])


def test_half_precision_does_not_overflow(foreach):
    grad = tensor([48000, 64000], torch.float16)
    assert_same(
        gradrail.clip_grad_norm_(with_grads(grad)[0], 1.0, foreach=foreach), tensor(80000.0)
    )
    assert_rounds_to(grad, tensor([0.6, 0.8]))


def test_a_parameter_listed_twice_counts_once(foreach):
    grad = tensor([3.0, 4.0])
    assert gradrail.clip_grad_norm_(with_grads(grad) * 2, 1.0, foreach=foreach) == 5
    assert_rounds_to(grad, tensor([0.6, 0.8]))


def test_parameters_that_share_a_gradient_each_get_their_own(foreach):
    params = with_grads(*[tensor([3.0, 4.0])] * 2, tensor(5.0).expand(2))
    assert gradrail.clip_grad_norm_(params, 1.0, foreach=foreach) == 10
    assert_rounds_to([p.grad for p in params], [tensor([0.3, 0.4])] * 2 + [tensor([0.5, 0.5])])


def test_a_gradient_with_history_is_clipped_in_place_as_in_torch(foreach):
    grad = tensor([3.0, 4.0]).requires_grad_() * 1
    (param,) = with_grads(grad)
    assert not gradrail.clip_grad_norm_(param, 1.0, foreach=foreach).requires_grad
    assert param.grad is grad
    assert_rounds_to(grad, tensor([0.6, 0.8]))


def test_a_sparse_embedding_is_clipped():
    table = torch.nn.Embedding(5, 4, sparse=True)
    table(torch.tensor([1, 1])).sum().backward()
    assert gradrail.clip_grad_norm_(table.parameters(), 1.0) == 4
    assert table.weight.grad.to_dense()[1].tolist() == [0.5] * 4


def test_no_gradients_have_norm_zero(foreach):
    for params in (
        [],
        [torch.ones(2, requires_grad=True)],
        torch.nn.Linear(1, 1).requires_grad_(False).parameters(),
    ):
        assert_same(gradrail.clip_grad_norm_(params, 1.0, foreach=foreach), tensor(0.0))


def test_nonfinite_gradients_are_left_alone_or_named(foreach):
    params = with_grads(tensor([30.0]), tensor([INF]))
    assert gradrail.clip_grad_norm_(params, 1.0, foreach=foreach) == INF
    with pytest.raises(RuntimeError, match=r"non-finite.*parameters\[1\]"):
        gradrail.clip_grad_norm_(params, 1.0, error_if_nonfinite=True, foreach=foreach)
    assert params[0].grad == 30


@pytest.mark.parametrize("clip", [gradrail.clip_grad_norm_, gradrail.clip_grad_value_])
class TestMistakes:
    def test_a_spent_generator_is_refused_but_not_a_model_without_parameters(self, clip):
        spent = torch.nn.Linear(1, 1).parameters()
        list(spent)
        for parameters in (spent, iter([])):
            with pytest.raises(ValueError, match="used up"):
                clip(parameters, 1.0)
        assert not clip(torch.nn.ReLU().parameters(), 1.0)

    def test_gradients_in_place_of_parameters_are_refused(self, clip):
        with pytest.raises(ValueError, match="Pass parameters, and not gradients"):
            clip([tensor([3.0, 4.0])], 1.0)

    def test_an_inference_tensor_is_refused_before_any_write(self, clip, foreach):
        with torch.inference_mode():
            frozen = tensor([9.0])
        params = with_grads(tensor([9.0]), frozen)
        with pytest.raises(RuntimeError, match=r"parameters\[1\].grad is an inference tensor"):
            clip(params, 1.0, foreach=foreach)
        assert params[0].grad == 9

    def test_foreach_on_a_device_without_it_is_refused(self, clip):
        with pytest.raises(RuntimeError, match=r"foreach=True.*meta"):
            clip(with_grads(torch.ones(2, device="meta")), 1.0, foreach=True)

    def test_something_other_than_a_tensor_is_named(self, clip):
        with pytest.raises(TypeError, match=r"parameters\[0\] is tuple"):
            clip(torch.nn.Linear(1, 1).named_parameters(), 1.0)
