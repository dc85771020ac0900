"""Reductions along an axis, and state for each row or column, in fused rules."""

import contextlib

import optree
import pytest
import torch

import gradrail
from tests.accelerator import pretending
from tests.core.test_random_chains import tensors_of
from tests.core.test_rule import custom, elementwise
from tests.support import NAN, assert_close, assert_same, copy, once, rule_by_rule

SHAPES = [(5, 7), (3, 131), (2, 3, 4), (6,), (), (1, 9), (260, 1), (33, 2)]


def leaves(shapes=SHAPES, dtype=torch.float64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


class Plain:
    """One tensor with the reductions of `Leaves`, as torch states them."""

    @staticmethod
    def along(name, x, axis):
        function = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
        return function(x, axis, True) if axis >= -x.dim() else x


class Fused:
    @staticmethod
    def along(name, x, axis):
        return getattr(x, name)(axis=axis)


def factored(on, g, p):
    rows, columns = (on.along("mean", g * g, axis) for axis in (-1, -2))
    return g / (rows / on.along("mean", rows, -2) * columns + 0.5).sqrt()


FORMULAS = {
    "rows": lambda on, g, p: g - on.along("mean", g, -1) + on.along("sum", g * p, -1).tanh(),
    "columns": lambda on, g, p: g * on.along("sum", g, -2) + on.along("mean", p, -3),
    "extremes": lambda on, g, p: g + on.along("max", g, -1) * on.along("min", g * p, -2),
    "factored": factored,
    "twice": lambda on, g, p: g * on.along("sum", on.along("max", g, -2).square(), -1),
    "in turn": lambda on, g, p: g * on.along("mean", (g - on.along("mean", g, -1)).square(), -2),
    "a choice": lambda on, g, p: torch.where(on.along("sum", g, -1) > 0, on.along("max", p, -1), g),
}


def expected_of(name, grads, params):
    pairs = zip(grads, params, strict=True)
    return [g if g is None else FORMULAS[name](Plain, g.double(), p.double()) for g, p in pairs]


def rule_for(name, **options):
    return elementwise(lambda g, p: FORMULAS[name](Fused, g, p), fuse=True, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_are_torchs(backend, inplace, name, dtype):
    grads, params = leaves(dtype=dtype), leaves(dtype=dtype, seed=1)
    tx = rule_for(name, backend=backend)
    for absent in (None, 1):
        given = [None if index == absent else x for index, x in enumerate(grads)]
        expected = [x if x is None else x.to(dtype) for x in expected_of(name, given, params)]
        found, _ = once(tx, copy(given), inplace, params)
        assert_close(found, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize("name", FORMULAS)
def test_they_are_fused(name):
    assert gradrail.backend_report(leaves(), rule_for(name))["fusion"].startswith("fused")


@pytest.mark.parametrize("name", ["rows", "columns", "extremes", "factored"])
def test_leaves_of_many_pieces_give_the_same_bits_on_any_number_of_threads(name):
    shapes = [(1500, 70), (3, 700, 45), (2, 40_000), (30_000, 3)]
    grads, params = leaves(shapes, torch.float32), leaves(shapes, torch.float32, seed=1)
    threads = torch.get_num_threads()
    found = []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            found.append(once(rule_for(name), copy(grads), True, params)[0])
    finally:
        torch.set_num_threads(threads)
    assert_same(*found)
    expected = [x.float() for x in expected_of(name, grads, params)]
    assert_close(found[0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("size", [1.0, 1e30])
def test_sums_after_a_clip_stay_in_range(backend, size):
    def formula(on, g, p):
        return g.tanh() + on.along("sum", g, -2) + on.along("sum", g * g, -1)

    grads = [x * size for x in leaves(dtype=torch.float32)]
    norm = torch.cat([x.flatten() for x in grads]).double().norm()
    expected = [formula(Plain, x.double() / norm, None).float() for x in grads]
    rule = elementwise(lambda g, p: formula(Fused, g, p), fuse=True, backend=backend)
    tx = gradrail.chain(gradrail.clip_by_global_norm(1.0, backend=backend), rule)
    assert_close(once(tx, copy(grads), params=grads)[0], expected)


def test_sums_after_a_clip_share_its_pass():
    tx = gradrail.chain(gradrail.clip_by_global_norm(1.0), rule_for("columns"))
    assert gradrail.backend_report(leaves(dtype=torch.float32), tx)["fusion"].endswith("2 passes")


def test_a_nan_spreads_to_its_own_row_alone(backend):
    grad = torch.tensor([[1.0, NAN, 0.0], [-3.0, -2.0, -4.0]])
    tx = elementwise(lambda g, p: g.zeros() + g.max(axis=-1), fuse=True, backend=backend)
    assert_same(once(tx, grad, params=grad.clone())[0], torch.tensor([[NAN] * 3, [-2.0] * 3]))


def test_leaves_that_lie_transposed_have_the_same_rows(inplace):
    params = [x.mT.contiguous().mT for x in leaves(SHAPES[:3], seed=1)]
    grads = [x.mT.contiguous().mT for x in leaves(SHAPES[:3])]
    expected = expected_of("factored", grads, params)
    assert_close(once(rule_for("factored"), grads, inplace, params)[0], expected)


def test_one_rule_serves_trees_of_other_shapes(backend):
    tx = rule_for("factored", backend=backend)
    for shapes in [[(4, 6)], [(6, 4)], [(4, 60)], [(4, 6)]]:
        grads = leaves(shapes)
        assert_close(once(tx, copy(grads), params=grads)[0], expected_of("factored", grads, grads))


@pytest.mark.parametrize("operation", ["sum", "mean", "max"])
@pytest.mark.parametrize("per", ["tree", "leaf"])
def test_values_for_rows_count_once_in_a_reduction(backend, operation, per):
    def formula(g, p):
        return g * getattr(g.sum(axis=-1), operation)(per)

    grads = leaves()
    rows = [Plain.along("sum", x, -1).flatten() for x in grads]
    pools = rows if per == "leaf" else [torch.cat(rows)] * len(rows)
    expected = [x * getattr(pool, operation)() for x, pool in zip(grads, pools, strict=True)]
    tx = elementwise(formula, fuse=True, backend=backend)
    assert_close(once(tx, copy(grads), params=grads)[0], expected)


@pytest.mark.parametrize("name", FORMULAS)
def test_first_and_second_derivatives(name):
    tx = rule_for(name)

    def function(*given):
        return tuple(once(tx, [*given[:2], None], False, [*given[2:], torch.ones(2, 2)])[0][:2])

    inputs = [x.requires_grad_() for x in leaves([(2, 3), (2, 2, 2)] * 2)]
    assert type(function(*inputs)[0].grad_fn).__name__ == "_StepBackward"
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@gradrail.factory
def by_rows(decay=0.5, *, fuse=True, backend="auto"):
    def init(params):
        return {"rows": params.sum(axis=-1).zeros(), "columns": params.sum(axis=-2).zeros() + 1.0}

    def apply(grads, state, decay):
        rows = state["rows"].lerp(grads.square().mean(axis=-1), 1 - decay)
        columns = state["columns"].maximum(grads.abs().max(axis=-2))
        return grads / (rows.sqrt() + columns) * -0.1, {"rows": rows, "columns": columns}

    return gradrail.Rule(init, apply, fuse=fuse, hyperparameters={"decay": decay}, backend=backend)


NESTINGS = {
    "guarded": lambda rule: gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), rule
    ),
    "accumulated": lambda rule: gradrail.accumulate(gradrail.skip_nonfinite(rule), 2),
    "guarded in part": lambda rule: gradrail.masked(
        gradrail.skip_nonfinite(), lambda path, leaf: leaf.dim() == 2
    ).chain(rule),
    "before a rule that is not fused": lambda rule: gradrail.chain(
        gradrail.skip_nonfinite(), rule, custom(lambda g, s: (g * 2.0, {}))
    ),
}


def trained(tx, inplace, send=lambda tree: tree):
    params = send(leaves(seed=9))
    state = tx.init(params)
    for step in range(6):
        grads = send(leaves(seed=step))
        grads[0][0, 0] = NAN if step == 2 else 0.5
        grads[1] = None if step in (0, 4) else grads[1]
        params, state = tx.step(params, grads, state, inplace=inplace)
    return params, tensors_of(state)


@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_state_by_rows_is_that_of_torch_operations(backend, inplace, nesting):
    with rule_by_rule():
        expected = trained(NESTINGS[nesting](by_rows(fuse=False, backend="per_leaf")), False)
    assert_close(trained(NESTINGS[nesting](by_rows(backend=backend)), inplace), expected)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, pretending])
def test_in_place_it_keeps_its_tensors_and_a_skip_keeps_their_bits(mode):
    tx, params = NESTINGS["guarded"](by_rows()), leaves(dtype=torch.float32)
    state = tx.init(params)
    first = state["inner"][0]["inner"]["inner"][1]["moments"]
    with mode():
        _, state = tx.step(params, leaves(dtype=torch.float32, seed=1), state)
        before = copy([params, first])
        _, state = tx.step(params, [x * NAN for x in params], state)
    last = state["inner"][0]["inner"]["inner"][1]["moments"]
    assert all(map(torch.Tensor.is_set_to, *map(optree.tree_leaves, (first, last))))
    assert_same([params, last], before)
    assert all(x.all() for x in last["rows"])


def test_derivatives_pass_through_the_state_under_vmap():
    first = leaves(SHAPES[:3])

    def loss(decay, grads, fuse):
        tx, params = by_rows(decay, fuse=fuse), first
        state = tx.init(params)
        for given in (grads, [None, *grads[1:]], [x.flip(-1) for x in grads]):
            params, state = tx.step(params, given, state, inplace=False)
        return sum(x.sin().sum() for x in params)

    slopes = torch.func.vmap(torch.func.grad(loss, (0, 1)), (0, 0, None))
    inputs = torch.tensor([0.3, 0.8]).double(), leaves([(2, *shape) for shape in SHAPES[:3]])
    assert_close(slopes(*inputs, True), slopes(*inputs, False))


def test_a_state_of_the_wrong_shape_is_refused(backend):
    def init(params):
        return {"rows": params.sum(axis=-1)}

    tx = custom(lambda g, s: (g, {"rows": g.sum(axis=-2)}), init, fuse=True, backend=backend)
    with pytest.raises(ValueError, match=r"'rows' for updates\[0\] with shape \(1, 3\)"):
        once(tx, [torch.ones(2, 3)])


@pytest.mark.parametrize(
    ("formula", "shape", "reason"),
    [
        (lambda g, p: g * g.sum(axis=0).sum(axis=2), (2, 3, 4), "keeps an axis between"),
        (lambda g, p: g * g.sum(axis=-1).norm(), (2, 3), "takes a norm"),
        (lambda g, p: g * g.sum(axis=-1), (300_000, 2), "too short"),
        (lambda g, p: g * g.sum(axis=-1), (3, 0), "a leaf is empty"),
    ],
)
def test_what_is_not_fused_is_reported_and_right(formula, shape, reason):
    grads = leaves([shape])
    tx = elementwise(formula, fuse=True)
    assert reason in gradrail.backend_report(grads, tx)["fusion"]
    expected, _ = once(elementwise(formula, backend="per_leaf"), copy(grads), params=grads)
    assert_close(once(tx, copy(grads), params=grads)[0], expected)
