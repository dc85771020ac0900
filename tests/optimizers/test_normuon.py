"""NorMuon, beside the paper's Algorithm 1 on singular values in float64."""

import pytest
import torch

import gradrail
from tests.optim.twins import advance, parameters
from tests.optimizers.test_muon import by_singular_values
from tests.support import assert_close, once


def by_the_paper(weight, grads, lr, beta1, beta2, decay, eps):
    rows, columns = weight.shape
    mean, squares = 0.0, 0.0
    for grad in grads:
        mean = beta1 * mean + (1 - beta1) * grad
        orthogonal = by_singular_values(mean) / max(1, rows / columns) ** 0.5
        squares = beta2 * squares + (1 - beta2) * orthogonal.square().mean(1, keepdim=True)
        direction = orthogonal / (squares.sqrt() + eps)
        rate = 0.2 * lr * (rows * columns) ** 0.5 / direction.norm()
        weight = weight - lr * decay * weight - rate * direction
    return weight


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-4)])
@pytest.mark.parametrize(
    ("shape", "options", "matrices"),
    [
        ((9, 4), {}, (1, 9, 4)),
        ((3, 8), {}, (1, 3, 8)),
        ((5, 1), {}, (1, 5, 1)),
        ((6, 2, 2, 1), {}, (1, 6, 4)),
        ((12, 3), {"row_blocks": 3}, (3, 4, 3)),
        ((2, 8, 3), {"batch_dims": 1, "row_blocks": 2}, (4, 4, 3)),
    ],
)
def test_each_matrix_follows_the_paper(shape, options, matrices, dtype, tolerance, inplace):
    start, *grads = torch.randn(6, *matrices).double()
    pairs = zip(start, torch.stack(grads, 1), strict=True)
    expected = torch.stack([by_the_paper(*pair, 0.1, 0.8, 0.7, 0.3, 0.01) for pair in pairs])
    numbers = {"momentum": 0.8, "beta2": 0.7, "weight_decay": 0.3, "row_eps": 0.01}
    tx = gradrail.normuon(0.1, nesterov=False, **numbers, **options)
    weight = start.view(shape).to(dtype)
    state = tx.init(weight)
    for grad in grads:
        weight, state = tx.step(weight, grad.view(shape).to(dtype), state, inplace=inplace)
    assert_close(weight.double(), expected.view(shape), rtol=0, atol=tolerance)


@pytest.mark.parametrize("row_eps", [0.0, 1e-10])
def test_idle_rows_and_matrices_stay_still(row_eps):
    grads = [torch.tensor([[3.0], [0.0], [0.0], [0.0]]), torch.zeros(2, 3)]
    found, _ = once(gradrail.normuon(1.0, weight_decay=0.0, row_eps=row_eps), grads, inplace=False)
    assert_close(found, [torch.tensor([[-0.4], [0.0], [0.0], [0.0]]), torch.zeros(2, 3)])


def test_the_original_size_is_that_of_muons_orthogonal_matrix():
    tx = gradrail.normuon(1.0, weight_decay=0.0, adjust_lr_fn="original")
    found, _ = once(tx, [torch.randn(16, 4), torch.randn(9, 20)])
    assert [x.norm().item() for x in found] == pytest.approx([4.0, 3.0])


def test_it_keeps_one_value_for_each_row():
    entries = gradrail.state_dict(gradrail.normuon().init([torch.zeros(30, 4, 5)]))["state"]
    assert sorted(x.numel() for key, x in entries.items() if "moments/" in key) == [30, 600]


def test_a_group_of_the_class_may_go_to_adamw():
    ours, theirs = parameters(), parameters()
    groups = [{"params": ours[:2]}, {"params": ours[2:], "use_muon": False}]
    advance(gradrail.optim.NorMuon(groups, 0.1), range(5))
    advance(torch.optim.AdamW(theirs, 0.1, weight_decay=0.1), range(5))
    assert_close(ours[2:], theirs[2:], rtol=1e-12, atol=1e-12)


def test_its_checkpoint_and_muons_are_told_apart():
    plain, normed = gradrail.optim.Muon(parameters()), gradrail.optim.NorMuon(parameters())
    with pytest.raises(ValueError, match=r"Load it into gradrail\.optim\.NorMuon"):
        plain.load_state_dict(normed.state_dict())
    with pytest.raises(ValueError, match=r"Load it into gradrail\.optim\.Muon"):
        normed.load_state_dict(plain.state_dict())


@pytest.mark.parametrize(
    ("options", "leaf", "error", "message"),
    [
        ({}, torch.ones(2), ValueError, r"params\['w'\] has shape"),
        ({}, torch.ones(2, 2) * 1j, TypeError, r"params\['w'\] is complex"),
        ({"row_blocks": 3}, torch.ones(2, 2), ValueError, r"the 2 rows of params\['w'\]"),
        ({"beta2": 1.0}, torch.ones(2, 2), ValueError, "beta2 must be"),
        ({"row_eps": -1.0}, torch.ones(2, 2), ValueError, "row_eps must be"),
    ],
)
def test_mistakes_are_named(options, leaf, error, message):
    with pytest.raises(error, match=message):
        gradrail.normuon(**options).init({"w": leaf})
