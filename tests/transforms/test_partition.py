import sys

import optree
import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    NAN,
    OPTIMIZERS,
    assert_close,
    assert_same,
    once,
    random_like,
    tensor,
    train,
)


def grads():
    return {"body": [tensor([3.0]), tensor([[4.0]])], "head": tensor([100.0])}


@pytest.mark.parametrize(
    "mask",
    [
        {"body": True, "head": False},
        {"body": (True, True), "head": False},
        lambda path, leaf: path[0] == "body",
    ],
)
def test_only_masked_leaves_count_in_the_norm(inplace, mask):
    result, metrics = once(
        gradrail.masked(gradrail.clip_by_global_norm(1.0), mask), grads(), inplace
    )
    assert_close(result, {"body": [tensor([0.6]), tensor([[0.8]])], "head": tensor([100.0])})
    assert metrics["clip_by_global_norm/norm"] == 5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_part_trains_as_it_would_alone(name, inplace):
    steps = [random_like(grads()) for _ in range(7)]
    parts = {"body": OPTIMIZERS[name](), "head": torchopt.sgd(0.5)}
    params, _ = train(gradrail.partition(parts, lambda path, _: path[0]), grads(), steps, inplace)
    for key, alone in {"body": OPTIMIZERS[name](), "head": torchopt.sgd(0.5)}.items():
        assert_same(
            params[key], train(alone, grads()[key], [step[key] for step in steps], inplace)[0]
        )


def test_leaves_outside_the_mask_get_no_optimizer_state():
    state = gradrail.masked(torchopt.adam(0.1), [True, False]).init(
        [torch.zeros(2), torch.zeros(99)]
    )
    assert max(leaf.numel() for leaf in optree.tree_leaves(state)) == 2


def test_a_guard_inside_a_mask_skips_only_its_part():
    result, _ = once(
        gradrail.masked(gradrail.skip_nonfinite(), [True, False]), [tensor(NAN), tensor(1.0)]
    )
    assert result == [0, 1]


def test_repeats_are_numbered_in_the_metrics():
    clip = gradrail.clip_by_global_norm(1.0)
    _, metrics = once(
        gradrail.partition({"chain": clip, 2: clip}, {"body": "chain", "head": 2}), grads()
    )
    assert (metrics["clip_by_global_norm/norm"], metrics["clip_by_global_norm_2/norm"]) == (5, 100)


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ({"body": True}, ValueError, r"mask has no entry for the leaf at \['head'\]"),
        ({"body": [True], "head": True}, ValueError, r"no entry for the leaf at \['body'\]\[1\]"),
        ({"body": True, "head": True, "tail": True}, ValueError, r"mask\['tail'\] matches no leaf"),
        ({"body": 1, "head": True}, TypeError, r"mask\['body'\] must be a bool, not int"),
        (lambda path, leaf: None, TypeError, "must be a bool, not NoneType"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(mask, error, message):
    with pytest.raises(error, match=message):
        once(gradrail.masked(gradrail.clip_by_value(1.0), mask), grads())


def test_an_unknown_label_is_named():
    with pytest.raises(
        ValueError, match=r"labels\[1\] is 'b', but transformations has only \['a'\]"
    ):
        gradrail.partition({"a": gradrail.chain()}, ["a", "b"])


def test_each_leaf_is_routed_once_a_step():
    asked = []
    tx = gradrail.masked(gradrail.clip_by_value(1.0), lambda path, _: asked.append(path) is None)
    _, state = tx.update(grads(), tx.init(grads()))  # which traces it
    asked.clear()
    tx.update(grads(), state)
    assert asked == [("body", 0), ("body", 1), ("head",)]


@pytest.mark.parametrize(
    ("inner", "inplace"),
    [(gradrail.clip_by_global_norm, True), (gradrail.clip_by_leaf_norm, False)],
)
def test_with_a_label_for_each_leaf_the_work_is_linear(inner, inplace):
    def lines(count):
        tx = gradrail.partition(dict.fromkeys(range(count), inner(1.0)), list(range(count)))
        leaves, total = [tensor([2.0]) for _ in range(count)], [0]

        def tally(*_):
            total[0] += 1
            return tally

        _, state = tx.update(leaves, tx.init(leaves), leaves, inplace=inplace)
        sys.settrace(tally)
        try:
            result, _ = tx.update(leaves, state, leaves, inplace=inplace)
        finally:
            sys.settrace(None)
        assert result == [1] * count
        return total[0]

    assert lines(200) <= 10.2 * lines(20)


def test_a_leaf_that_an_earlier_stage_brings_in_is_routed():
    tx = gradrail.accumulate(gradrail.masked(gradrail.clip_by_value(1.0), lambda *_: True), 2)
    _, state = tx.update([tensor([8.0])], tx.init([tensor([0.0])]))
    assert tx.update([None], state)[0] == [1]


def test_partitions_nest(inplace):
    inner = gradrail.partition({0: torchopt.sgd(1.0), 1: gradrail.clip_by_value(1.0)}, [0, 1, 0])
    leaves = [tensor([5.0]) for _ in range(3)]
    tx = gradrail.masked(inner, [True, True, False])
    assert once(tx, leaves, inplace, params=random_like(leaves))[0] == [-5, 1, 5]


@pytest.mark.filterwarnings("error")
def test_leaves_that_are_set_to_zero_need_no_optimizer():
    tx = gradrail.partition({0: gradrail.sgd(1.0), 1: gradrail.set_to_zero()}, [0, 1])
    params = [torch.ones(1), torch.ones(1)]
    assert tx.step(params, [torch.ones(1), torch.ones(1) * torch.nan], tx.init(params))[0] == [0, 1]
