import optree
import pytest
import torch
import torchopt

import gradrail
from tests.support import NAN, OPTIMIZERS, assert_close, assert_same, copy, mlp, run, tensor, train

IDENTITY = gradrail.chain()


def values(tx, numbers, dtype=torch.float32):
    steps = [tensor([number], dtype) for number in numbers]
    return [output.item() for output in run(tx, steps[0], steps)[0]]


@pytest.mark.parametrize("name", ["adamw", "radam", "dampened"])
@pytest.mark.parametrize("wrap", [int, torch.tensor])
def test_unequal_micro_batches_equal_one_big_batch(way, inplace, name, wrap):
    model = mlp(torch.float64)
    start = copy(dict(model.named_parameters()))
    gradient = torch.func.grad(lambda w, x: torch.func.functional_call(model, w, x).square().mean())

    def inner():
        return gradrail.chain(gradrail.clip_by_global_norm(0.1), OPTIMIZERS[name]())

    tx = gradrail.chain(gradrail.accumulate(inner(), 3, backend=way))
    whole, params, expected = inner(), copy(start), copy(start)
    state, whole_state = tx.init(params), whole.init(params)
    for sizes in ([5, 1, 2], [3, 0, 3], [4, 1]):
        x = torch.randn(sum(sizes), 4, dtype=torch.float64)
        for index, part in enumerate(x.split(sizes)):
            options = {"weight": wrap(len(part)), "flush": len(sizes) == 2 and index == 1}
            updates, state = tx.update(
                gradient(params, part), state, params=params, inplace=inplace, **options
            )
            params = torchopt.apply_updates(params, updates)
        expected, whole_state = train(whole, expected, [gradient(expected, x)], state=whole_state)
        assert_close(params, expected)


@pytest.mark.parametrize(
    ("every", "expected"),
    [
        (1, [1, 2, 3, 4, 5, 6]),
        (3, [0, 0, 2, 0, 0, 5]),
        ({0: 2, 1: 4}, [0, 1.5, 0, 0, 0, 4.5]),
        ({2: 4}, [1, 2, 0, 0, 0, 4.5]),
        (lambda step: 3 - step, [0, 0, 2, 0, 4.5, 6]),
        (torchopt.schedule.linear_schedule(1, 3, 2), [1, 0, 2.5, 0, 0, 5]),
    ],
)
def test_every_sets_the_size_of_each_group(way, every, expected):
    tx = gradrail.accumulate(IDENTITY, every, backend=way)
    assert values(tx, [1, 2, 3, 4, 5, 6]) == pytest.approx(expected)


def test_a_bad_micro_batch_never_spoils_the_next_group(way):
    guard, steps = gradrail.skip_nonfinite(backend=way), [1, NAN, 3, 5]
    assert values(gradrail.accumulate(IDENTITY, 2, backend=way), steps)[2:] == [0, 4]
    assert values(gradrail.accumulate(guard, 2, backend=way), steps) == [0, 0, 0, 4]
    assert values(guard.chain(gradrail.accumulate(IDENTITY, 2, backend=way)), steps) == [0, 0, 2, 0]


def test_a_micro_batch_without_weight_is_ignored_and_can_flush(way):
    tx = gradrail.accumulate(IDENTITY, 9, backend=way)
    _, state = tx.update(tensor([2.0]), tx.init(tensor([0.0])))
    updates, state = tx.update(tensor([NAN]), state, weight=0, flush=True)
    assert updates == 2
    _, state = tx.update(tensor([NAN]), state, weight=0, flush=True)
    assert gradrail.metrics(state)["accumulate/emitted_steps"] == 1


def test_half_precision_is_summed_in_float32(way):
    tx = gradrail.accumulate(IDENTITY, 512, backend=way)
    assert values(tx, [1] * 256 + [3] * 256, torch.bfloat16)[-1] == 2


def test_there_is_no_buffer_at_every_one():
    state = gradrail.accumulate(IDENTITY, 1).init(torch.zeros(1000))
    assert all(leaf.numel() == 1 for leaf in optree.tree_leaves(state))


def test_on_the_host_a_leaf_without_any_gradient_stays_none():
    two = tensor([2.0], torch.bfloat16)
    outputs, _ = run(gradrail.accumulate(IDENTITY, 2), [two, two], [[two, None], [None, None]])
    assert_same(outputs[1], [two / 2, None])


def test_bad_updates_and_arguments_are_named():
    tx = gradrail.accumulate(IDENTITY, 2)
    state = tx.init([torch.zeros(2)])
    with pytest.raises(ValueError, match=r"updates\[0\] has shape \(3,\) but init saw \(2,\)"):
        tx.update([torch.ones(3)], state)
    for weight in (-1, NAN, torch.inf):
        with pytest.raises(ValueError, match="weight must be"):
            tx.update([torch.ones(2)], state, weight=weight)
    with pytest.raises(TypeError, match="flush must be a bool"):
        tx.update([torch.ones(2)], state, flush="yes")
    with pytest.raises(ValueError, match="every must be between 1"):
        values(gradrail.accumulate(IDENTITY, lambda step: 0), [1])


def test_the_buffer_of_a_0_d_leaf_keeps_its_dtype_and_a_float64_one_loads(backend):
    tx, grads = gradrail.accumulate(gradrail.chain(), 2, backend=backend), [tensor(3.0)]
    saved = gradrail.state_dict(tx.update(grads, tx.init(grads), inplace=False)[1])
    assert saved["state"]["means/0"].dtype == torch.float32
    saved["state"]["means/0"] = saved["state"]["means/0"].double()
    state = gradrail.load_state_dict(tx.init(grads), saved)
    assert tx.update([tensor(5.0)], state)[0] == [4]


def test_nested_groups_weigh_as_much_as_their_micro_batches(way):
    inner = gradrail.accumulate(gradrail.chain(), 2, backend=way)
    tx = gradrail.accumulate(inner, 2, backend=way)
    state = tx.init([tensor(0.0)])
    for grad, weight in [(1, 99), (1, 1), (5, 1), (5, 9)]:
        updates, state = tx.update([tensor(grad)], state, weight=weight)
    assert updates[0].item() == pytest.approx(150 / 110)


def test_a_schedule_may_end_at_the_last_step_that_is_emitted(inplace):
    limits = [1.0, 2.0]
    tx = gradrail.accumulate(gradrail.clip_by_global_norm(lambda step: limits[step]), 2)
    state = tx.init(tensor(0.0))
    for expected in [0.0, 1.0, 0.0, 2.0, 0.0]:
        updates, state = tx.update(tensor(8.0), state, inplace=inplace)
        assert updates == expected
    grad = tensor(8.0)
    with pytest.raises(IndexError):
        tx.update(grad, state, inplace=inplace)
    assert grad == 8


def test_one_transformation_serves_states_with_buffers_for_other_leaves():
    tx = gradrail.accumulate(gradrail.sgd(1.0), 2)
    params = [tensor([0.0]), None]
    tx.step(params, [tensor([1.0]), None], tx.init(params))
    params = [tensor([0.0]), tensor([0.0])]
    state = tx.init(params)
    for grad in (2.0, 4.0):
        params, state = tx.step(params, [tensor([grad]), tensor([grad])], state)
    assert params == [-3, -3]
