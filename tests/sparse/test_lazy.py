"""`lazy` against torch's dense optimizers, whose steps are undone in the unlisted rows."""

from functools import partial

import pytest
import torch
import torchopt
from torch import optim

import gradrail
from gradrail import chain, lazy
from tests.sparse.tables import ROWS, WIDTH, LazyPeer, listing, mask_of
from tests.support import NAN, assert_close, assert_same, copy


@gradrail.factory
def momentum(fuse, backend="auto"):
    """A user's SGD with momentum and decay."""

    def apply(grads, state, params):
        total = state["total"] * 0.9 + grads + params * 0.1
        return total * -0.1, {"total": total}

    return gradrail.Rule(
        lambda params: {"total": params.zeros()},
        apply,
        needs=["params"],
        fuse=fuse,
        backend=backend,
    )


def with_options(name, peer, **options):
    return partial(getattr(gradrail, name), **options), partial(peer, **options)


MOMENTUM = partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)
PAIRS = {
    "adamw": with_options("adamw", optim.AdamW, lr=0.1, weight_decay=0.5, amsgrad=True),
    "adagrad": with_options("adagrad", optim.Adagrad, lr=0.1, lr_decay=0.1, weight_decay=0.1),
    "adadelta": with_options("adadelta", optim.Adadelta, lr=1.0),
    "nadam": with_options("nadam", optim.NAdam, lr=0.1),
    "radam": with_options("radam", optim.RAdam, lr=0.1),
    "rmsprop": with_options("rmsprop", optim.RMSprop, lr=0.01, momentum=0.9, centered=True),
    "a fused rule": (partial(momentum, True), MOMENTUM),
    "an unfused rule": (partial(momentum, False), MOMENTUM),
}
ADAMW, TORCHS_ADAMW = PAIRS["adamw"]


def first_params():
    return [torch.randn(ROWS, WIDTH), torch.randn(4)]


def gradients():
    """Repeated rows, no rows, a dense step, a coalesced gradient, a row of zeros, and None."""
    tables = [
        listing([7, 2, 7, 7, 11]),
        listing([]),
        listing([0, 2]).coalesce(),
        torch.randn(ROWS, WIDTH),
        listing([5, 2], values=torch.zeros(2, WIDTH)),
        None,
        listing([3, 7]),
    ]
    return [[table, torch.randn(4)] for table in tables]


def assert_follows(tx, peer, params, steps, inplace=True, state=None):
    state = tx.init(params) if state is None else state
    for grads in steps:
        before = copy(params)
        peer.step(grads)
        params, state = tx.step(params, copy(grads), state, inplace=inplace)
        assert_close(params, peer.weights(params[0].dtype), rtol=1e-4, atol=1e-5)
        if grads[0] is not None:
            assert_same(params[0][~mask_of(grads[0])], before[0][~mask_of(grads[0])])
    return state


@pytest.mark.parametrize("name", PAIRS)
def test_only_the_listed_rows_step(name, route):
    ours, theirs = PAIRS[name]
    params = first_params()
    assert_follows(lazy(ours(backend=route)), LazyPeer(theirs, params), params, gradients())


def test_it_is_right_without_the_extension(monkeypatch):
    monkeypatch.setattr("gradrail._targets.native.MISSING", "switched off for this test")
    params = first_params()
    assert_follows(lazy(ADAMW()), LazyPeer(TORCHS_ADAMW, params), params, gradients())


ENTRYWISE = ["adam", "adamax", "ademamix", "adopt", "lion", "schedule_free_adamw", "sgd"]


@pytest.mark.parametrize("name", ENTRYWISE)
def test_rows_that_are_always_listed_step_as_a_table_of_their_own(name, route):
    inner = getattr(gradrail, name)(0.1, weight_decay=0.1, backend=route)
    rows = [1, 4, 9]
    table = torch.randn(ROWS, WIDTH)
    expected = table.clone()
    own = table[rows].double()
    tx = lazy(inner)
    state, own_state = tx.init(table), inner.init(own)
    for values in torch.randn(4, len(rows), WIDTH):
        table, state = tx.step(table, listing(rows, values=values.clone()), state)
        own, own_state = inner.step(own, values.double(), own_state)
    expected[rows] = own.float()
    assert_close(table, expected)


def test_a_functional_step_writes_to_nothing(route):
    tx, params = lazy(ADAMW(backend=route)), first_params()
    state = tx.init(params)
    before = copy([params, state])
    assert_follows(tx, LazyPeer(TORCHS_ADAMW, params), params, gradients(), False, state)
    assert_same([params, state], before)


def test_the_update_is_sparse_and_can_be_applied(route, inplace):
    tx, params = lazy(ADAMW(backend=route)), first_params()
    state, peer = tx.init(params), LazyPeer(TORCHS_ADAMW, params)
    for grads in gradients()[:3]:
        peer.step(grads)
        updates, state = tx.update(copy(grads), state, params, inplace=inplace)
        assert updates[0].is_sparse
        assert_same(mask_of(updates[0]), mask_of(grads[0]))
        assert_close(gradrail.apply_updates(params, updates), peer.weights())


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("name", ["adamw", "an unfused rule"])
def test_sparse_and_dense_leaves_share_one_norm_and_one_skip(name, is_inside, route):
    ours, theirs = PAIRS[name]
    guards = (
        gradrail.skip_nonfinite(backend=route),
        gradrail.clip_by_global_norm(6.5, backend=route),
    )
    inner = ours(backend=route)
    tx = lazy(chain(*guards, inner)) if is_inside else chain(*guards, lazy(inner))
    params = [torch.ones(ROWS, 1), torch.ones(1)]
    state, peer = tx.init(params), LazyPeer(theirs, params)
    table = listing([4, 1, 4], (ROWS, 1), values=torch.tensor([[1.0], [4.0], [2.0]]))
    params, state = tx.step(params, [table.clone(), torch.tensor([12.0])], state)
    peer.step([table / 2, torch.tensor([6.0])])
    assert_close(params, peer.weights())
    assert gradrail.metrics(state)["clip_by_global_norm/norm"] == 13

    def learnt():
        entries = gradrail.state_dict(state)["state"].items()
        kept = {k: x for k, x in entries if torch.is_tensor(x) and "skip_nonfinite" not in k}
        return copy([params, kept])

    before = learnt()
    for grads in [[table * NAN, torch.ones(1)], [table.clone(), torch.tensor([NAN])]]:
        params, state = tx.step(params, grads, state)
        assert_same(learnt(), before)


def test_a_rule_that_skips_after_its_inner_leaves_the_rows_as_they_were(way):
    @gradrail.factory
    def undecided(inner):
        def apply(grads, state, inner):
            updates = inner(grads)
            updates.keep_if_(updates.norm() < 0)
            return updates, {}

        return gradrail.Rule(lambda params: {}, apply, inner=inner, backend=way)

    tx, table = undecided(lazy(gradrail.adam(0.1, backend=way))), torch.ones(ROWS, WIDTH)
    state = tx.init(table)
    before = copy([table, state])
    assert_same(list(tx.step(table, listing([1, 2]), state)), before)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_stage_before_it_may_fill_every_row(fuse, route):
    @gradrail.factory
    def shifted():
        def apply(grads, state):
            return grads + 1, {}

        return gradrail.Rule(lambda params: {}, apply, fuse=fuse, backend=route)

    tx = chain(shifted(), gradrail.clip_by_value(9.0), lazy(gradrail.sgd(1.0, backend=route)))
    table = torch.zeros(3, 1)
    tx.step(table, listing([1], (3, 1), values=torch.ones(1, 1)), tx.init(table))
    assert table.flatten().tolist() == [0, -2, 0]


def test_a_stage_after_it_still_sees_every_row(route):
    tx = chain(lazy(gradrail.sgd(1.0, 0.5, backend=route)), gradrail.average_params(0.5))
    table = torch.zeros(2, 1)
    state = tx.init(table)
    for row in (0, 1):
        table, state = tx.step(table, listing([row], (2, 1), values=torch.ones(1, 1)), state)
    assert table.flatten().tolist() == [-1, -1]
    assert gradrail.eval_params(state, table).flatten().tolist() == [-0.75, -0.5]


@pytest.mark.parametrize("other", ["adamw", "adafactor", "muon"])
def test_a_partition_may_give_other_leaves_any_optimizer(other, route):
    rest = getattr(gradrail, other)(0.1, backend=route)
    tx = gradrail.partition({"table": lazy(ADAMW(backend=route)), "rest": rest}, ["table", "rest"])
    params = [torch.randn(ROWS, WIDTH), torch.randn(8, 8)]
    state, peer = tx.init(params), LazyPeer(TORCHS_ADAMW, params[:1])
    matrix = params[1].clone()
    own_state = rest.init(matrix)
    for table, _ in gradients():
        gradient = torch.randn(8, 8)
        peer.step([table])
        matrix, own_state = rest.step(matrix, gradient.clone(), own_state)
        params, state = tx.step(params, [copy(table), gradient], state)
    assert_close(params, [*peer.weights(), matrix])


LAYOUTS = {
    "entries": lambda x: x.to_sparse(),
    "compressed rows": lambda x: x.to_sparse_csr(),
    "transposed": lambda x: x.to_sparse(1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_other_layouts_list_what_they_store(layout, route):
    table = torch.randn(WIDTH, ROWS).T if layout == "transposed" else torch.randn(ROWS, WIDTH)
    tx, peer = lazy(ADAMW(backend=route)), LazyPeer(TORCHS_ADAMW, [table])
    state = tx.init(table)
    for dense in torch.randn(3, ROWS, WIDTH).sub(0.5).relu():
        gradient = LAYOUTS[layout](dense)
        peer.step([gradient.to_sparse_coo()])
        tx_table, state = tx.step(table, gradient, state)
        assert tx_table is table
    assert_close([table], peer.weights())


def test_a_complex_table_counts_as_pairs_of_reals(route):
    table = torch.randn(ROWS, WIDTH, dtype=torch.complex64)
    tx, peer = lazy(ADAMW(backend=route)), LazyPeer(TORCHS_ADAMW, [torch.view_as_real(table)])
    values = torch.randn(3, WIDTH, 2)
    peer.step([listing([4, 1, 4], (ROWS, WIDTH, 2), values=values)])
    tx.step(table, listing([4, 1, 4], values=torch.view_as_complex(values)), tx.init(table))
    assert_close([torch.view_as_real(table)], peer.weights())


def test_a_rate_for_each_entry_goes_with_its_row():
    tx = lazy(gradrail.sgd([torch.tensor([[1.0], [2.0], [3.0]])]))
    params = [torch.zeros(3, 1)]
    tx.step(params, [listing([2], (3, 1), values=torch.ones(1, 1))], tx.init(params))
    assert params[0].flatten().tolist() == [0, 0, -3]


def test_the_step_can_be_differentiated():
    def stepped(table, values, lr):
        tx = lazy(gradrail.adamw(lr, weight_decay=0.5, eps=0.1))
        state = tx.init(table)
        for rows in ([0, 2, 0], [2, 3, 1]):
            table, state = tx.step(
                table, listing(rows, (5, 2), values=values), state, inplace=False
            )
        return table

    inputs = [torch.randn(5, 2), torch.randn(3, 2), torch.tensor(0.1)]
    assert torch.autograd.gradcheck(stepped, [x.double().requires_grad_() for x in inputs])


@pytest.mark.parametrize(
    "name", ["adafactor", "lamb", "lars", "muon", "normuon", "prodigy", "soap"]
)
def test_an_optimizer_that_needs_all_the_rows_is_refused_by_name(name):
    rule = "trust_ratio" if name in ("lamb", "lars") else name
    with pytest.raises(ValueError, match=f"{rule} cannot be lazy"):
        lazy(getattr(gradrail, name)(0.1))


def test_another_librarys_optimizer_is_refused():
    with pytest.raises(ValueError, match="cannot be lazy"):
        lazy(torchopt.adam(0.1))


@pytest.mark.parametrize("fuse", [False, True, "static"])
@pytest.mark.parametrize(
    "formula",
    [lambda x: x - x.mean(axis=0), lambda x: x.map_whole(lambda m: m.flip(0), may_raise=False)],
)
def test_a_rule_that_turns_out_to_need_all_the_rows_is_refused_with_nothing_written(formula, fuse):
    @gradrail.factory
    def across_rows():
        return gradrail.Rule(
            lambda params: {}, lambda grads, state: (formula(grads), {}), fuse=fuse
        )

    tx, table = lazy(chain(gradrail.adam(0.1), across_rows())), torch.ones(ROWS, WIDTH)
    state = tx.init(table)
    before = copy([table, state])
    with pytest.raises(ValueError, match="across_rows cannot be lazy"):
        tx.step(table, listing([1, 2]), state)
    assert_same([table, state], before)


@pytest.mark.parametrize("row", [-1, ROWS, 1 << 40])
@pytest.mark.parametrize("make", [lambda x: lazy(x(0.1)), lambda x: x(0.1)], ids=["lazy", "dense"])
def test_a_row_out_of_range_is_an_error_with_nothing_written(make, row, route):
    tx = make(partial(gradrail.adam, backend=route))
    params = {"bias": torch.ones(2), "table": torch.ones(ROWS, WIDTH)}
    state = tx.init(params)
    params, state = tx.step(params, {"bias": torch.ones(2), "table": listing([0])}, state)
    before = copy([params, state])
    with pytest.raises(IndexError, match=rf"grads\['table'\] lists the index {row} along axis 0"):
        tx.step(params, {"bias": torch.ones(2), "table": listing([1, row])}, state)
    assert_same([params, state], before)


def test_a_frequent_row_in_half_precision_is_summed_in_float32(route):
    tx, table = lazy(gradrail.sgd(1.0, backend=route)), torch.zeros(2, 1, dtype=torch.bfloat16)
    values = torch.ones(1024, 1, dtype=torch.bfloat16)
    tx.step(table, listing([1] * 1024, (2, 1), values=values), tx.init(table))
    assert table.flatten().tolist() == [0, -1024]
