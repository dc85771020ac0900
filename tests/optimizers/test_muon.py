"""Muon's iteration, beside its polynomials applied to the singular values in float64."""

import pytest
import torch

import gradrail
from gradrail._tensors import wholes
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
    monkeypatch.setattr(wholes, "_MOST_ENTRIES", most)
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


@pytest.mark.parametrize(("shape", "batch_dims"), [((12, 2), 0), ((6, 8), 0), ((2, 9, 2), 1)])
def test_each_block_of_rows_is_a_matrix_with_its_own_scale(shape, batch_dims):
    blocks = [x * 100.0**i for i, x in enumerate(torch.randn(shape).double().chunk(3, -2))]
    found = directions(torch.cat(blocks, -2), row_blocks=3, batch_dims=batch_dims)
    assert_close(found, torch.cat([*map(by_singular_values, blocks)], -2), rtol=0, atol=1e-11)


@pytest.mark.parametrize(("steps", "error"), [(5, 0.16), (7, 1e-3), (9, 1e-12)])
def test_polar_express_reaches_the_polar_factor_from_singular_values_of_a_thousandth(steps, error):
    left, _, right = torch.linalg.svd(torch.randn(40, 90).double(), full_matrices=False)
    grad = left * torch.logspace(0, -2.6, 40).double() @ right
    found = directions(grad, ns_steps=steps, ns_coefficients="polar_express")
    assert torch.linalg.matrix_norm(found - left @ right, 2) < error


def test_polar_express_has_the_papers_margins():
    x = 1 / 1.01 / 1.01
    x = (8.28721201814563 * x - 23.595886519098837 * x**3 + 17.300387312530933 * x**5) / 1.01
    x = 4.107059111542203 * x - 2.9478499167379106 * x**3 + 0.5448431082926601 * x**5
    found = directions(torch.ones(1, 1).double(), ns_steps=2, ns_coefficients="polar_express")
    assert found.item() == pytest.approx(x, rel=1e-12)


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
        ({"ns_coefficients": "polar"}, "numbers or 'polar_express', not 'polar'"),
        ({"row_blocks": 0}, "row_blocks must be"),
        ({"row_blocks": 3}, r"does not divide the 2 rows of params\[0\]"),
        ({"ns_dtype": torch.int8}, "ns_dtype must be"),
        ({"batch_dims": 1}, r"params\[0\] has shape \(2, 2\)"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        gradrail.muon(**options).init([torch.zeros(2, 2)])
