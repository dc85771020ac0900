"""The classes beside torch's, on the gradients of real embedding layers."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import gradrail
from tests.sparse.tables import listing
from tests.support import assert_close

OPTIONS = {
    "SparseAdam": {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "maximize": True},
    "SGD": {"lr": 0.1},
    "SGD with momentum": {"lr": 0.1, "momentum": 0.9},
    "Adagrad": {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.1},
    "Adagrad without eps": {"lr": 0.1, "eps": 0.0},
}
LAYERS = {
    "Embedding": partial(nn.Embedding, padding_idx=0),
    "EmbeddingBag": partial(nn.EmbeddingBag, mode="mean", padding_idx=0),
}
BATCHES = [[[1, 4], [4, 0]], [[0, 0]], [[2, 4], [7, 2]], [[1, 9]]]


def made(library, name, layer):
    return getattr(library, name.split()[0])(layer.parameters(), **OPTIONS[name])


def train(layer, optimizer, batches):
    for batch in batches:
        optimizer.zero_grad()
        (layer(torch.tensor(batch)) - 0.5).square().sum().backward()
        optimizer.step()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("name", OPTIONS)
def test_a_class_gives_torchs_numbers(name, kind):
    ours = LAYERS[kind](10, 3, sparse=True).double()
    theirs = copy.deepcopy(ours)
    train(ours, made(gradrail.optim, name, ours), BATCHES)
    train(theirs, made(torch.optim, name, theirs), BATCHES)
    assert_close(ours.weight, theirs.weight, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("first", [gradrail.optim, torch.optim], ids=["ours", "torchs"])
@pytest.mark.parametrize("name", ["SparseAdam", "SGD with momentum", "Adagrad"])
def test_a_checkpoint_goes_on_in_the_other_library(name, first):
    layer = LAYERS["Embedding"](10, 3, sparse=True).double()
    unbroken = copy.deepcopy(layer)
    train(unbroken, made(torch.optim, name, unbroken), BATCHES)
    before = made(first, name, layer)
    after = made(torch.optim if first is gradrail.optim else gradrail.optim, name, layer)
    train(layer, before, BATCHES[:2])
    after.load_state_dict(before.state_dict())
    train(layer, after, BATCHES[2:])
    assert_close(layer.weight, unbroken.weight, rtol=1e-12, atol=1e-12)


def test_the_checkpoint_of_sparse_adam_is_torchs():
    layers = [nn.Embedding(10, 3, sparse=True, _weight=torch.ones(10, 3)) for _ in range(2)]
    saved = []
    for library, layer in zip([gradrail.optim, torch.optim], layers, strict=True):
        optimizer = made(library, "SparseAdam", layer)
        train(layer, optimizer, BATCHES)
        saved.append(optimizer.state_dict())
    assert type(saved[0]["state"][0]["step"]) is int
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    assert_close(saved[0]["state"], saved[1]["state"])


def test_sparse_adam_refuses_the_checkpoint_of_adam():
    params = [torch.ones(2, requires_grad=True)]
    with pytest.raises(ValueError, match="weight_decay"):
        gradrail.optim.SparseAdam(params).load_state_dict(torch.optim.Adam(params).state_dict())


def test_a_scaler_leaves_an_fp16_table_lazy():
    table = torch.ones(3, 1, dtype=torch.float16, requires_grad=True)
    optimizer = gradrail.Optimizer([table], gradrail.lazy(gradrail.sgd(0.5, weight_decay=0.5)))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    scaler.scale(torch.ones(()))
    table.grad = listing([1], (3, 1), values=torch.full((1, 1), 4.0, dtype=torch.float16))
    scaler.step(optimizer)
    assert table.flatten().tolist() == [1, 0.25, 1]


def test_sparse_adam_may_accumulate():
    ours = LAYERS["Embedding"](10, 3, sparse=True).double()
    theirs = copy.deepcopy(ours)
    before = gradrail.accumulate(gradrail.identity(), 2)
    train(ours, gradrail.optim.SparseAdam(ours.parameters(), before=before), BATCHES * 2)
    peer = torch.optim.SparseAdam(theirs.parameters())
    for group in [BATCHES[:2], BATCHES[2:]] * 2:
        peer.zero_grad()
        for batch in group:
            ((theirs(torch.tensor(batch)) - 0.5).square().sum() / 2).backward()
        peer.step()
    assert_close(ours.weight, theirs.weight, rtol=1e-12, atol=1e-12)
