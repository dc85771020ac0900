import numpy as np
import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    assert_rounds_to,
    assert_same,
    by_name_too,
    copy,
    once,
    reference_clip,
    tensor,
)


def twice():
    return [tensor([3.0, 4.0])] * 2


def overlapping():
    buffer = torch.arange(1.0, 9.0)
    return [buffer[:5], buffer[3:], buffer[1:2]]


def strided_over_dense():
    buffer = torch.arange(1.0, 9.0)
    return [buffer[::2], buffer]


def through_numpy():
    array = np.array([3.0, 4.0])
    return [torch.from_numpy(array), torch.from_numpy(array)]


def inference():
    with torch.inference_mode():
        return [tensor([3.0, 4.0])]


UNSAFE = {
    "twice": twice,
    "sparse twice": lambda: [tensor([3.0, 4.0]).to_sparse()] * 2,
    "overlapping": overlapping,
    "strided twice": lambda: [torch.arange(1.0, 9.0)[::2]] * 2,
    "strided over dense": strided_over_dense,
    "through numpy": through_numpy,
    "stride 0": lambda: [tensor(2.0).expand(2, 3)],
    "windows": lambda: [torch.arange(6.0).unfold(0, 3, 1)],
    "inference": inference,
    "symbolic zeros": lambda: [torch._efficientzerotensor(2)],
    "history": lambda: [tensor([3.0, 4.0]).requires_grad_() * 1],
    "parameter": lambda: [torch.nn.Parameter(tensor([3.0, 4.0]))],
}


@pytest.mark.parametrize("kind", UNSAFE)
@pytest.mark.parametrize("limit", [1.0, 99.0])
@pytest.mark.parametrize("grad_mode", [True, False])
@by_name_too
def test_unsafe_leaves_come_back_new_with_the_values_of_their_copies(
    backend, inplace, kind, limit, grad_mode
):
    grads, backend = UNSAFE[kind](), "auto" if "sparse" in kind else backend
    before = copy(grads)
    with torch.set_grad_enabled(grad_mode):
        result, _ = once(gradrail.clip_by_global_norm(limit, backend=backend), grads, inplace)
    assert_rounds_to(result, reference_clip(before, limit))
    assert_same(grads, before)
    assert not {id(leaf) for leaf in result} & {id(leaf) for leaf in grads}


@pytest.mark.parametrize("first", [gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(99.0)])
def test_an_optimizer_after_us_scales_an_alias_once(first):
    result, _ = once(gradrail.chain(first, torchopt.sgd(0.5)), twice())
    assert [leaf.tolist() for leaf in result] == [[-1.5, -2.0]] * 2


def test_an_alias_outside_a_mask_is_not_written_through():
    result, _ = once(gradrail.masked(gradrail.clip_by_value(1.0), [True, False]), twice())
    assert [leaf.tolist() for leaf in result] == [[1, 1], [3, 4]]


@pytest.mark.parametrize(
    "cut", [lambda x: [x[2:], x[:2]], lambda x: [x[:, :1], x[:, 1:]], lambda x: [x[::2], x[1::2]]]
)
@by_name_too
def test_disjoint_views_of_one_buffer_are_overwritten(backend, cut):
    buffer = torch.randn(4, 3)
    expected, grads = reference_clip(buffer, 1.0), cut(buffer)
    result, _ = once(gradrail.clip_by_global_norm(1.0, backend=backend), grads)
    assert all(new is old for new, old in zip(result, grads, strict=True))
    assert_rounds_to(buffer, expected)


@by_name_too
def test_safe_leaves_beside_unsafe_ones_are_still_overwritten(backend):
    grads = [*twice(), tensor([50.0]).sqrt()]
    result, _ = once(gradrail.clip_by_global_norm(1.0, backend=backend), grads)
    assert result[2] is grads[2]
    assert grads[2].item() == pytest.approx(0.5**0.5)


@by_name_too
def test_inside_inference_mode_its_tensors_are_overwritten(backend):
    with torch.inference_mode():
        grad = tensor([3.0, 4.0])
        once(gradrail.clip_by_global_norm(1.0, backend=backend), grad)
    assert_rounds_to(grad, tensor([0.6, 0.8]))
