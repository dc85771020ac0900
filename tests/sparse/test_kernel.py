"""The CPU kernel indexes the rows itself, in pieces that need not end where a row does."""

import pytest
import torch

import gradrail
from tests.sparse.tables import LazyPeer, listing, mask_of
from tests.support import DTYPES, Operations, assert_close, assert_same

SHAPES = [(70000, 1), (300, 7), (900, 128), (9, 5001), (40, 3, 5), (257,), (5, 0)]


def guarded_adamw():
    clip = gradrail.clip_by_global_norm(1.0)
    return gradrail.chain(gradrail.skip_nonfinite(), clip, gradrail.lazy(gradrail.adamw(0.1)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_steps_in_the_kernel_alone(shape, dtype, taken):
    table = torch.randn(shape).to(dtype)
    tx = gradrail.lazy(gradrail.adamw(0.1))
    state, peer = tx.init(table), LazyPeer(lambda x: torch.optim.AdamW(x, 0.1), [table])
    for count in (3, 0, shape[0]):
        rows = torch.randint(shape[0], (count,)).tolist()
        gradient = listing(rows, shape, values=torch.randint(-9, 9, (count, *shape[1:])).to(dtype))
        peer.step([gradient])
        before = table.clone()
        with Operations() as seen:
            table, state = tx.step(table, gradient, state)
        assert_same(table[~mask_of(gradient)], before[~mask_of(gradient)])
    assert set(seen.names) <= {"_indices", "_values", "detach"}
    assert taken["steps"] == 3
    tolerance = 20 * torch.finfo(dtype).eps
    assert_close([table], peer.weights(dtype), rtol=tolerance, atol=tolerance)


def test_the_result_does_not_depend_on_the_threads():
    first = torch.randn(5000, 64)
    gradient = listing(torch.randint(5000, (5000,)).tolist(), first.shape)
    tx, usual, results = guarded_adamw(), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(tx.step(first.clone(), gradient, tx.init(first)))
    finally:
        torch.set_num_threads(usual)
    assert_same(*results)


ODD = {
    "expanded values": lambda: listing([2, 0, 2], (3, 2), values=torch.ones(1, 1).expand(3, 2)),
    "strided indices": lambda: torch.sparse_coo_tensor(
        torch.tensor([[2, 1, 0, 1, 2]])[:, ::2], torch.ones(3, 2), (3, 2), check_invariants=True
    ),
    "a false claim to be coalesced": lambda: torch.sparse_coo_tensor(
        [[2, 0, 2]], torch.ones(3, 2), (3, 2), is_coalesced=True, check_invariants=False
    ),
}


@pytest.mark.parametrize("kind", ODD)
def test_the_stored_tensors_may_lie_in_any_way(kind):
    tx, table = gradrail.sgd(1.0), torch.zeros(3, 2)
    tx.step(table, ODD[kind](), tx.init(table))
    assert table.tolist() == [[-1, -1], [0, 0], [-2, -2]]


@pytest.mark.parametrize("shape", [(9, 2), (3, 4), (6, 1), (3, 2, 1)])
def test_a_gradient_for_another_table_is_an_error(shape):
    tx, table = gradrail.sgd(1.0), torch.zeros(3, 2)
    state = tx.init(table)
    tx.step(table, listing([], (3, 2)), state)
    with pytest.raises(ValueError, match="its shape is"):
        tx.step(table, listing([shape[0] - 1], shape), state)
    assert not table.any()


def test_a_gradient_may_borrow_the_tables_memory():
    tx, table = gradrail.sgd(1.0), torch.tensor([[1.0], [2.0], [4.0]])
    tx.step(table, listing([1, 2], (3, 1), values=table[:2]), tx.init(table))
    assert table.flatten().tolist() == [1, 1, 2]


def test_autograd_is_told_that_the_table_has_changed():
    table = torch.ones(3, 2, requires_grad=True)
    loss, tx = table.square().sum(), gradrail.sgd(1.0)
    tx.step(table, listing([1], (3, 2)), tx.init(table))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
