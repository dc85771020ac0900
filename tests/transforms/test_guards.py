import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    INF,
    NAN,
    OPTIMIZERS,
    assert_same,
    once,
    poisoned,
    random_like,
    run,
    tensor,
    train,
)

PARAMS = {"w": tensor([[1.0, 2.0], [3.0, 4.0]]), "b": tensor([0.5])}
PYTHON_VALUED = ["radam", "adamax", "dampened"]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("guard", [gradrail.skip_nonfinite, gradrail.skip_outliers])
def test_a_run_with_bad_steps_equals_the_clean_run(route, inplace, guard, name):
    def clipped():
        return gradrail.clip_by_global_norm(lambda step: 2.0 - step / 8, backend=route), OPTIMIZERS[
            name
        ]()

    clean = [random_like(PARAMS) for _ in range(8)]
    dirty = [poisoned(PARAMS), *clean[:2], poisoned(PARAMS, INF), poisoned(PARAMS), *clean[2:]]
    params, state = train(gradrail.chain(guard(backend=route), *clipped()), PARAMS, dirty, inplace)
    expected, expected_state = train(gradrail.chain(*clipped()), PARAMS, clean, inplace)
    assert_same([params, state["inner"][0]["inner"]], [expected, expected_state])
    assert gradrail.metrics(state)[f"{guard.__name__}/skipped_steps"] == 3


def test_inside_torchopts_chain_a_bare_guard_gives_zeros_and_a_wrapping_one_skips(way):
    steps = [random_like(PARAMS), poisoned(PARAMS)]
    after_one, _ = train(torchopt.adam(0.1), PARAMS, steps[:1])
    after_zeros, _ = train(torchopt.adam(0.1), PARAMS, [steps[0], random_like(PARAMS, 0)])
    bare = torchopt.chain(gradrail.skip_nonfinite(backend=way), torchopt.adam(0.1))
    wrapping = torchopt.chain(
        torchopt.base.identity(), gradrail.skip_nonfinite(torchopt.adam(0.1), backend=way)
    )
    assert_same(train(bare, PARAMS, steps)[0], after_zeros)
    assert_same(train(wrapping, PARAMS, steps)[0], after_one)


def test_consecutive_skips_are_counted_and_limited(backend, inplace):
    tx, bad = gradrail.skip_nonfinite(max_consecutive=2, backend=backend), poisoned(PARAMS)
    _, state = run(tx, PARAMS, [bad, bad, PARAMS, bad, bad], inplace)
    assert [value.item() for value in gradrail.metrics(state).values()] == [True, 4, 2]
    with pytest.raises(RuntimeError, match=r"max_consecutive=2 .*NaN or inf in updates\['w'\]\. "):
        tx.update(bad, state, inplace=inplace)
    assert_same(bad, poisoned(PARAMS))


@pytest.mark.parametrize(
    "tx",
    [
        gradrail.skip_nonfinite(max_consecutive=0),
        gradrail.clip_by_global_norm(9.0, error_if_nonfinite=True),
    ],
)
@pytest.mark.parametrize(
    "transform",
    [torch.vmap, pytest.param(lambda f: torch.compile(f, fullgraph=True), marks=pytest.mark.slow)],
)
def test_where_the_host_may_not_look_an_assert_stands_for_the_error(tx, transform):
    torch.compiler.reset()
    state = tx.init(torch.zeros(2))
    update = transform(lambda grad: tx.update(grad, state)[0])
    assert_same(update(tensor([1.0, 2.0])), tensor([1.0, 2.0]))
    with pytest.raises(RuntimeError, match=r"max_consecutive=0|non-finite"):
        update(tensor([1.0, NAN]))


@pytest.mark.parametrize("name", PYTHON_VALUED)
def test_python_values_are_refused_where_no_branch_is_possible(name):
    tx, grad = gradrail.skip_nonfinite(OPTIMIZERS[name]()), torch.ones(2, 2)
    with pytest.raises(RuntimeError, match="cannot skip exactly"):
        torch.vmap(lambda x: once(tx, x, params=x)[0])(grad)
    with pytest.raises(RuntimeError, match="cannot skip exactly"):
        once(tx, grad.to("meta"), params=grad.to("meta"))
    torch.compiler.reset()
    with pytest.raises(Exception, match="cannot skip exactly"):
        torch.compile(tx.update, fullgraph=True)(grad, tx.init(grad), params=grad)


@pytest.mark.parametrize("name", PYTHON_VALUED)
def test_python_values_are_branched_on_under_grad(name):
    def slope(bad_first):
        def loss(grad):
            tx, params = gradrail.skip_nonfinite(OPTIMIZERS[name]()), torch.ones(2)
            state = tx.init(params)
            # Adamax's first update is only a sign, which has no derivative to compare.
            for step in [grad + NAN] * bad_first + [grad, torch.ones(2)]:
                updates, state = tx.update(step, state, params=params, inplace=False)
            return updates.sum()

        return torch.func.grad_and_value(loss)(tensor([1.0, 2.0]))

    expected = slope(False)
    assert expected[0].abs().max() > 1e-3
    assert_same(slope(True), expected)


def test_selecting_in_place_gathers_no_graph_from_the_parameters():
    weight = torch.nn.Parameter(torch.ones(2))
    tx, grad = gradrail.skip_nonfinite(OPTIMIZERS["adam"](), backend="per_leaf"), torch.ones(2)
    updates, _ = once(tx, grad, params=weight)
    assert updates is grad
    assert not updates.requires_grad


def test_only_the_bad_task_skips():
    tx = gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), torchopt.sgd(1.0)
    )
    updates, metrics = torch.vmap(lambda grad: once(tx, grad))(tensor([[0, 4], [NAN, 1], [0.5, 0]]))
    assert updates.tolist() == [[0, -1], [0, 0], [-0.5, 0]]
    assert metrics["skip_nonfinite/skipped"].tolist() == [False, True, False]
    assert metrics["clip_by_global_norm/norm"].tolist() == [4, 0, 0.5]
