"""`lazy` with `accumulate`, `low_precision` and checkpoints."""

import io

import pytest
import torch

import gradrail
from gradrail import accumulate, chain, lazy, low_precision
from tests.sparse.tables import ROWS, WIDTH, LazyPeer, listing, mask_of
from tests.sparse.test_lazy import ADAMW, TORCHS_ADAMW, first_params
from tests.support import NAN, assert_close, assert_same, copy


def groups():
    dense = torch.randn(ROWS, WIDTH)
    return [
        [listing([1, 3, 1]), listing([3, 8]), listing([0])],
        [listing([4]), None, None],
        [listing([1], values=torch.zeros(1, WIDTH)), listing([]), listing([9])],
        [listing([2]), dense, listing([5])],
        [None, None, None],
        [None, listing([6]), listing([7, 6])],
        [listing([2]), listing([3]), dense],
        [listing([10]), listing([10]), listing([10])],
    ]


ACCUMULATING = {
    "around": lambda tx: accumulate(tx, 3),
    "before": lambda tx: chain(accumulate(gradrail.identity(), 3), tx),
}


@pytest.mark.parametrize("place", ACCUMULATING)
def test_a_group_steps_the_rows_that_any_of_its_micro_batches_lists(place, route, inplace):
    tx, params = ACCUMULATING[place](lazy(ADAMW(backend=route))), first_params()
    state, peer = tx.init(params), LazyPeer(TORCHS_ADAMW, params)
    for group in groups():
        biases = torch.randn(3, 4)
        given = [x for x in group if x is not None]
        mean = sum(x.to_dense() for x in given) / 3 if given else None
        mask = torch.stack(list(map(mask_of, given))).any(0) if given else None
        peer.step([mean, biases.mean(0)], [mask, None])
        for table, bias in zip(group, biases, strict=True):
            params, state = tx.step(params, copy([table, bias]), state, inplace=inplace)
        assert_close(params, peer.weights())


def test_a_micro_batch_that_is_skipped_or_has_no_weight_lists_no_rows(route):
    inner = lazy(gradrail.sgd(1.0, weight_decay=1.0, backend=route))
    tx = chain(gradrail.skip_nonfinite(backend=route), accumulate(inner, 3, backend=route))
    table = torch.ones(4, 1)
    state = tx.init(table)
    for row, value, weight in [(0, 2.0, 1), (1, NAN, 1), (2, 2.0, 0), (3, 4.0, 1)]:
        gradient = listing([row], (4, 1), values=torch.full((1, 1), value))
        table, state = tx.step(table, gradient, state, weight=weight)
    assert table.flatten().tolist() == [-1, 1, 1, -2]


def test_accumulate_within_lazy_is_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"write accumulate\(lazy\(inner\), every\)"):
        lazy(accumulate(gradrail.adam(), 2))


def test_accumulate_refuses_a_gradient_that_lists_single_entries():
    tx, table = accumulate(lazy(gradrail.adam()), 2), torch.ones(2, 2)
    with pytest.raises(ValueError, match="grads has 2 sparse axes"):
        tx.step(table, torch.ones(2, 2).to_sparse(), tx.init(table))


NESTINGS = {
    "around": lambda tx, **options: low_precision(lazy(tx), **options),
    "within": lambda tx, **options: lazy(low_precision(tx, **options)),
}


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_narrow_moments_of_other_rows_keep_their_bits(nesting, width, route):
    shape = 64, width
    tx = NESTINGS[nesting](gradrail.adamw(0.01, backend=route), moments="8bit")
    table = torch.randn(shape)
    state, peer = tx.init(table), LazyPeer(lambda x: torch.optim.AdamW(x, 0.01), [table])

    def even_rows():
        entries = gradrail.state_dict(state)["state"].values()
        return [x[::2].clone() for x in [table, *entries] if getattr(x, "ndim", 0) == 2]

    for step, rows in enumerate([range(64), range(1, 64, 2), range(1, 64, 4)]):
        before = even_rows()
        gradient = listing(list(rows), shape) * 10**step
        peer.step([gradient])
        table, state = tx.step(table, gradient, state)
    assert_same(even_rows(), before)
    assert {x.dtype for x in before[1:]} & {torch.uint8, torch.bfloat16} == {
        torch.uint8 if width == 128 else torch.bfloat16
    }
    assert (table - peer.weights()[0]).abs().mean() < 2e-4


@pytest.mark.parametrize("weights", ["compensated", "stochastic"])
@pytest.mark.parametrize("nesting", NESTINGS)
def test_half_precision_rows_lose_no_step(nesting, weights, route):
    tx = NESTINGS[nesting](gradrail.sgd(2.0**-10, backend=route), weights=weights)
    table = torch.ones(3, 1024, dtype=torch.bfloat16)
    state = tx.init(table)
    for _ in range(32):
        gradient = listing([1], (3, 1024), values=torch.ones_like(table[:1]))
        table, state = tx.step(table, gradient, state)
    assert (table[[0, 2]] == 1).all()
    assert table[1].float().mean().item() == pytest.approx(1 - 2**-5, abs=1e-3)


def test_every_route_rounds_with_the_same_random_bits(route):
    def trained(backend):
        torch.manual_seed(0)
        inner = lazy(gradrail.sgd(2.0**-10, 0.5, backend=backend))
        tx = low_precision(inner, weights="stochastic", moments=torch.bfloat16)
        table = torch.ones(ROWS, 33, dtype=torch.bfloat16)
        state = tx.init(table)
        for rows in ([3, 1], [5, 3, 9]):
            table, state = tx.step(table, listing(rows, table.shape, table.dtype), state)
        return table

    assert_same(trained(route), trained("per_leaf"))


def reloaded(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def everything():
    inner = low_precision(lazy(gradrail.adamw(0.01)), weights="compensated", moments="8bit")
    return accumulate(chain(gradrail.clip_by_global_norm(1.0), inner), 3)


def micro_batches():
    lists = [[1, 3], [3, 8], [0], [4], [5, 1], [2], [7]]
    return [listing(rows, (64, 128), torch.bfloat16) for rows in lists]


def test_a_run_resumes_exactly_in_the_middle_of_a_group():
    tx, steps = everything(), micro_batches()
    table = torch.randn(64, 128, dtype=torch.bfloat16)
    state = tx.init(table)
    for gradient in steps[:5]:
        table, state = tx.step(table, gradient, state)
    other = table.clone()
    other_state = gradrail.load_state_dict(tx.init(other), reloaded(gradrail.state_dict(state)))
    for gradient in steps[5:]:
        table, state = tx.step(table, gradient.clone(), state)
        other, other_state = tx.step(other, gradient, other_state)
    assert_same([other, other_state], [table, state])


def test_an_optimizer_resumes_exactly_in_the_middle_of_a_group():
    def run(table, steps, saved=None):
        table = table.detach().clone().requires_grad_()
        optimizer = gradrail.Optimizer([table, torch.zeros(2, requires_grad=True)], everything())
        if saved:
            optimizer.load_state_dict(saved)
        for gradient in steps:
            table.grad = gradient.clone()
            optimizer.step()
        return table, reloaded(optimizer.state_dict())

    first, steps = torch.randn(64, 128, dtype=torch.bfloat16), micro_batches()
    table, saved = run(first, steps[:5])
    whole, _ = run(first, steps)
    assert_same(run(table, steps[5:], saved)[0], whole)
    assert (whole != first).any(1).nonzero().flatten().tolist() == [0, 1, 2, 3, 4, 5, 8]


def test_on_dense_gradients_it_changes_nothing_even_under_vmap_and_grad():
    def slopes(tx):
        def loss(table):
            state = tx.init(table)
            for _ in range(4):
                table, state = tx.step(table, table.sin(), state, inplace=False)
            return table.square().sum()

        return torch.func.vmap(torch.func.grad(loss))(torch.linspace(1, 2, 12).view(2, 3, 2))

    inner = gradrail.sgd(0.1, 0.9)
    assert_close(slopes(accumulate(lazy(inner), 2)), slopes(accumulate(inner, 2)))
