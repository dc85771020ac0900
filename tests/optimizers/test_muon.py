"""Muon's iteration, beside its polynomials applied to the singular values in float64."""

import pytest
import torch

import gradrail
from gradrail._tensors import batches
from tests.support import assert_close, once

QUINTIC = 3.4445, -4.7750, 2.0315


def by_singular_values(matrix, polynomials=(QUINTIC,) * 5):
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for a, b, c in polynomials:
        values = a * values + b * values**3 + c * values**5
    rows, columns = matrix.shape[-2:]
    return left @ values.diag_embed() @ right * max(1, rows / columns) ** 0.5


def directions(grads, **options):
    return once(gradrail.scale_by_muon(0.0, **options), grads, inplace=False)[0]


@pytest.mark.parametrize("most", [1, 100, 1 << 22])
def test_leaves_of_one_shape_are_each_their_own_matrix(monkeypatch, most):
    monkeypatch.setattr(batches, "_MOST_ENTRIES", most)
    shapes = [(4, 12), (12, 4), (6, 6), (4, 12), (7, 6), (4, 12), (12, 4), (1, 5)]
    grads = [torch.randn(shape).double() * 10.0**index for index, shape in enumerate(shapes)]
    assert_close(directions(grads), list(map(by_singular_values, grads)), rtol=0, atol=1e-11)


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_steps_on_the_gram_matrix_lose_little_in_float32_at_any_rank(rank):
    grad = torch.randn(64, rank) @ torch.randn(rank, 512)
    expected = by_singular_values(grad)
    assert (directions(grad) - expected).norm() < 1e-3 * expected.norm()


def test_each_step_may_have_its_own_polynomial():
    polynomials = [(4.0, -6.0, 2.5), (3.0, -3.0, 1.0), (2.0, -1.5, 0.5), (1.5, -0.5, 0.0)]
    grad = torch.randn(3, 9).double()
    found = directions(grad, ns_steps=4, ns_coefficients=polynomials)
    assert_close(found, by_singular_values(grad, polynomials), rtol=0, atol=1e-11)


def test_a_leaf_may_be_a_stack_of_experts():
    grad = torch.randn(3, 8, 2).double() * torch.tensor([1.0, 1e3, 1e-3]).view(3, 1, 1)
    assert_close(directions(grad, batch_dims=1), by_singular_values(grad), rtol=0, atol=1e-11)


def test_in_bf16_it_is_as_close_as_torchs():
    grad, weight = torch.randn(16, 48), torch.zeros(16, 48, requires_grad=True)
    weight.grad = -grad
    torch.optim.Muon([weight], 1.0, 0.0).step()
    found = directions(grad, ns_dtype=torch.bfloat16)
    ours, theirs = ((x - by_singular_values(grad)).norm() for x in (found, weight))
    assert found.dtype == torch.float32
    assert 0.1 * theirs < ours < 2 * theirs


def test_a_mask_says_what_decays():
    tx = gradrail.muon(1.0, weight_decay=0.5, mask=[True, False])
    params = [torch.ones(1, 1), torch.ones(1, 1)]
    assert tx.step(params, [torch.zeros(1, 1)] * 2, tx.init(params))[0] == [0.5, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ns_coefficients": (1.0, 2.0)}, "must be three numbers"),
        ({"ns_coefficients": [QUINTIC] * 3}, "pass ns_steps=3"),
        ({"ns_dtype": torch.int8}, "ns_dtype must be"),
        ({"batch_dims": 1}, r"params\[0\] has shape \(2, 2\)"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gradrail.muon(**options).init([torch.zeros(2, 2)])
