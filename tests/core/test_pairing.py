"""Which leaf is which: trees, states and checkpoints go by key."""

import io
from collections import OrderedDict

import pytest
import torch
import torchopt

import gradrail
from gradrail import accumulate, adam, chain, clip_by_leaf_ema, masked, sgd
from tests.support import assert_close, assert_same, copy, tensor

RULES = {
    "param norm": lambda: gradrail.clip_by_param_norm(0.1),
    "leaf ema": lambda: clip_by_leaf_ema(warmup=1, max_norm=99.0),
    "accumulate": lambda: accumulate(sgd(0.1), 2),
    "adamw": lambda: chain(
        gradrail.clip_by_global_norm(9.0), gradrail.adamw(0.1, weight_decay=0.5)
    ),
    "masked": lambda: masked(gradrail.clip_by_value(0.1), lambda path, leaf: bool(leaf[0] > 9)),
    "rates": lambda: adam({"a": 0.1, "b": 0.5}),
    "torchopt": lambda: chain(torchopt.adam(0.1, weight_decay=0.5)),
}
WITH_A_STATE = ["leaf ema", "accumulate", "adamw", "torchopt"]


def params():
    return {"a": tensor([1.0, 2.0]), "b": {"x": tensor([30.0, 40.0]), "y": [tensor([5.0, 6.0])]}}


def grads(step):
    """A leaf sits out one step, so that the leaves' counts differ."""
    late = None if step == 0 else tensor([7.0, -step])
    return {"a": tensor([1.0 + step, 0.5]), "b": {"x": tensor([9.0, 3.0 * step]), "y": [late]}}


def backwards(tree):
    return OrderedDict(b=OrderedDict(y=tree["b"]["y"], x=tree["b"]["x"]), a=tree["a"])


def as_it_is(tree):
    return tree


def plain(tree):
    return {"a": tree["a"], "b": dict(tree["b"])}


def trained(tx, method, inplace=True, orders=(as_it_is,) * 3, steps=range(4), start=None):
    weights, state = start or (params(), tx.init(orders[0](params())))
    weights = orders[1](weights)
    for step in steps:
        given = orders[2](grads(step))
        if method == "step":
            weights, state = tx.step(weights, given, state, inplace=inplace)
        else:
            updates, state = tx.update(given, state, weights, inplace=inplace)
            assert (type(updates), list(updates)) == (type(given), list(given))
            weights = gradrail.apply_updates(weights, updates, inplace=inplace)
    assert type(weights) is type(orders[1](params()))
    return plain(weights), state


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("method", ["update", "step"])
@pytest.mark.parametrize("odd", range(3), ids=["init", "params", "grads"])
def test_the_order_of_the_keys_does_not_matter(name, method, inplace, odd):
    orders = [backwards if index == odd else as_it_is for index in range(3)]
    expected = trained(RULES[name](), method)[0]
    assert_close(trained(RULES[name](), method, inplace, orders)[0], expected)


def test_each_leaf_gets_the_limit_of_its_own_weights():
    weights, tx = {"a": tensor([1.0]), "b": tensor([100.0])}, gradrail.clip_by_param_norm(0.1)
    given = OrderedDict(b=tensor([50.0]), a=tensor([50.0]))
    assert tx.update(given, tx.init(weights), weights)[0] is given
    assert_close(dict(given), {"a": tensor([0.1]), "b": tensor([10.0])})


@pytest.mark.parametrize("name", RULES)
def test_other_keys_are_an_error_before_anything_is_written(name):
    tx, given = chain(gradrail.clip_by_value(0.1), RULES[name]()), grads(1)
    given["b"]["w"] = given["b"].pop("x")
    before = copy(given)
    with pytest.raises(ValueError, match=r"leaf at \['b'\]\['w'\] in updates but not in"):
        tx.update(given, tx.init(params()), params())
    assert_same(given, before)


def test_a_flat_sequence_still_goes_by_position_unless_that_is_in_doubt():
    tx = accumulate(gradrail.clip_by_param_norm(0.1), 2)
    weights, given = {"a": tensor([1.0]), "b": tensor([100.0])}, (tensor([50.0]), tensor([50.0]))
    updates, _ = tx.update(given, tx.init(weights), weights, flush=True)
    assert_close(updates, (tensor([0.1]), tensor([10.0])))
    with pytest.raises(ValueError, match="has no keys to go by"):
        tx.update(given, tx.init(weights), OrderedDict(reversed(weights.items())))


@pytest.mark.parametrize("name", WITH_A_STATE)
def test_a_checkpoint_follows_the_keys(name):
    tx, file = RULES[name](), io.BytesIO()
    weights, state = trained(tx, "step", steps=range(3))
    torch.save(gradrail.state_dict(state), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    state = gradrail.load_state_dict(tx.init(backwards(params())), saved)
    resumed = trained(tx, "step", True, [backwards] * 3, range(3, 6), (weights, state))[0]
    assert_close(resumed, trained(tx, "step", steps=range(6))[0])
    with pytest.raises(ValueError, match=r"leaf at \['a'\] in the checkpoint but not in the"):
        gradrail.load_state_dict(tx.init({"A": params()["a"], "b": params()["b"]}), saved)


@pytest.mark.parametrize(
    "make",
    [
        lambda mask: masked(chain(), mask),
        lambda mask: gradrail.freeze(mask),
        lambda mask: gradrail.adamw(mask=mask),
        lambda mask: gradrail.partition({True: chain(), False: chain()}, mask),
    ],
)
def test_a_function_that_selects_no_leaf_warns_and_shows_the_paths(make):
    tx = make(lambda path, leaf: "head" in path)
    with pytest.warns(UserWarning, match=r"no leaf.*\('a',\), \('b', 'x'\), \('b', 'y', 0\)\.$"):
        tx.init(params())
    with pytest.warns(UserWarning, match=r"no leaf.*\(0,\), \(1,\)\. For names.*by_name=True"):
        tx.init([tensor(1.0), tensor(1.0)])
    tx.init({"head": tensor(1.0), "body": tensor(1.0)})
