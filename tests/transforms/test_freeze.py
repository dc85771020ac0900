import optree
import pytest
import torch
import torchopt

import gradrail
from gradrail import chain, freeze
from tests.conformance.subjects import is_matrix, steps, tree
from tests.support import assert_close, assert_same, copy, train

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
RESTS = {
    "ours": lambda: chain(guard(), clip(1.0), gradrail.adamw(0.1)),
    "torchopt's": lambda: chain(guard(), clip(1.0), torchopt.adamw(0.1)),
    "accumulated": lambda: gradrail.accumulate(guard(gradrail.adamw(0.1)), 2),
}


@pytest.mark.parametrize("rest", RESTS)
def test_the_rest_of_the_chain_runs_as_if_the_frozen_leaves_were_not_there(rest, inplace):
    params, state = train(chain(freeze(is_matrix), RESTS[rest]()), tree(0), steps(), inplace)
    alone, other = train(RESTS[rest](), tree(0)["bias"], [x["bias"] for x in steps()], inplace)
    assert_close(params, {**tree(0), "bias": alone})
    assert_close(gradrail.metrics(state), gradrail.metrics(other))
    assert {x.shape for x in optree.tree_leaves(state) if x.dim() > 1} == set()


@pytest.mark.parametrize(
    "tx",
    [
        gradrail.partition({True: freeze(), False: gradrail.adamw(0.1)}, is_matrix),
        gradrail.accumulate(chain(freeze(is_matrix), gradrail.adamw(0.1)), 1),
        chain(gradrail.adamw(0.1), freeze(is_matrix)),
        chain(clip(torch.inf), freeze(is_matrix), gradrail.adamw(0.1)),
    ],
)
def test_it_freezes_from_any_place(tx, inplace):
    params, state, bias = tree(0), tx.init(tree(0)), torch.nn.Parameter(tree(0)["bias"])
    optimizer = torch.optim.AdamW([bias], 0.1)
    for grads in steps(bad=False):
        params, state = tx.step(params, copy(grads), state, inplace=inplace)
        bias.grad = grads["bias"]
        optimizer.step()
    assert_close(params.pop("bias"), bias)
    assert_same(params, {key: tree(0)[key] for key in params})
