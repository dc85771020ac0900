"""A step that would certainly move some leaves uphill is refused."""

import pytest
import torch
import torchopt

import gradrail
from gradrail import Optimizer, adam, chain, masked, sgd
from tests.core.test_rule import custom
from tests.interop.either import zeros

FIRST, SECOND = [True, False], [False, True]


def by_step(tx, grads=(1.0, 1.0), inplace=True):
    params = [torch.zeros(()), torch.zeros(())]
    grads = [x if x is None else torch.tensor(x) for x in grads]
    return tx.step(params, grads, tx.init(params), inplace=inplace)[0]


def by_a_functional_step(tx):
    return by_step(tx, inplace=False)


def by_optimizer(tx):
    params = [zeros(), zeros()]
    optimizer = Optimizer(params, tx)
    sum(params).backward()
    optimizer.step()
    return params


either_way = pytest.mark.parametrize("stepped", [by_step, by_a_functional_step, by_optimizer])


@either_way
@pytest.mark.parametrize(
    "tx",
    [
        masked(sgd(0.5), SECOND),
        masked(torchopt.sgd(0.5), SECOND),
        gradrail.partition({False: gradrail.identity(), True: adam()}, SECOND),
        gradrail.skip_nonfinite(gradrail.accumulate(masked(sgd(0.5), SECOND), 1)),
    ],
)
def test_a_rate_that_leaves_some_leaves_out_is_refused(stepped, tx):
    with pytest.raises(ValueError, match=r"params\[0\].*gradrail.freeze.*gradrail.partition"):
        stepped(tx)


@either_way
@pytest.mark.parametrize(
    ("other", "expected"),
    [
        (gradrail.freeze(FIRST), 0),
        (masked(gradrail.set_to_zero(), FIRST), 0),
        (masked(sgd(0.25), FIRST), -0.25),
        (masked(gradrail.scale(-1.0), FIRST), -1),
        (masked(custom(lambda grads, state: (-grads, {})), FIRST), -1),
    ],
)
def test_the_others_may_be_stopped_or_turned_by_anything(stepped, other, expected):
    assert stepped(chain(other, masked(sgd(0.5), SECOND))) == [expected, -0.5]
    assert stepped(chain(masked(sgd(0.5), SECOND), other)) == [expected, -0.5]


def test_a_leaf_that_is_left_out_is_harmless_until_it_has_a_gradient():
    tx = masked(sgd(0.5), SECOND)
    assert by_step(tx, [None, 1.0]) == [0, -0.5]
    with pytest.raises(ValueError, match="pass no optimizer"):
        by_step(tx)


def test_update_leaves_that_to_its_caller():
    tx, grads = masked(sgd(0.5), SECOND), [torch.ones(()), torch.ones(())]
    assert tx.update(grads, tx.init(grads))[0] == [1, -0.5]


@pytest.mark.parametrize(
    "tx",
    [
        chain(),
        chain(gradrail.clip_by_global_norm(9), gradrail.scale_by_adam()),
        chain(gradrail.scale_by_adam(), gradrail.scale(0.1)),
        gradrail.cautious(gradrail.trace(0.9)),
        masked(gradrail.scale(-0.1), SECOND),
    ],
)
def test_an_optimizer_that_never_turns_downhill_is_refused(tx):
    with pytest.raises(ValueError, match="Add a rate"):
        by_optimizer(tx)


def test_so_is_such_a_groups_own():
    optimizer = Optimizer([{"params": [zeros()], "optimizer": adam()}], chain())
    with pytest.raises(ValueError, match="pass no optimizer"):
        optimizer.add_param_group({"params": [zeros()], "optimizer": gradrail.scale_by_adam()})
    assert len(optimizer.param_groups) == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo cannot trace optree")  # in torch 2.9, after the error
def test_a_compiled_step_is_checked_too():
    params = [torch.zeros(()), torch.zeros(())]
    right, wrong = (
        chain(masked(sgd(0.5), SECOND), masked(sgd(1.0), FIRST)),
        masked(sgd(0.5), SECOND),
    )
    compiled = torch.compile(right.step, backend="aot_eager", fullgraph=True)
    assert compiled(params, [torch.ones(()), torch.ones(())], right.init(params))[0] == [-1, -0.5]
    compiled = torch.compile(wrong.step, backend="aot_eager")
    with pytest.raises(ValueError, match="pass no optimizer"):
        compiled(params, [torch.ones(()), torch.ones(())], wrong.init(params))
