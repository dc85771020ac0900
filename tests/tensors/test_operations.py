"""The operations of `Leaves`, in rules that are fused and in rules that are not."""

import pytest
import torch

import gradrail
from tests.core.test_rule import custom, elementwise
from tests.support import NAN, assert_close, assert_same, copy, once, tensor

FORMULAS = {
    "powers": lambda g, p: g**2 + g**3 + p.abs() ** 0.5 + 2**g + p.abs() ** g + torch.square(p),
    "roots": lambda g, p: torch.rsqrt(torch.abs(g)) + abs(p).rsqrt() + torch.sqrt(g.square()),
    "exponentials": lambda g, p: g.exp() + torch.exp(p) + g.abs().log() + torch.tanh(g) + p.tanh(),
    "near zero": lambda g, p: g.abs().log1p() + torch.expm1(p) + (g * 1e-20).expm1() * 1e20,
    "activations": lambda g, p: (g * 80).sigmoid() + torch.sigmoid(p) + g.relu() + torch.relu(p),
    "inverses": lambda g, p: g.reciprocal() + torch.reciprocal(p) + p.abs().pow(g) + g.pow(2),
    "smallest": lambda g, p: g * p.min() + torch.min(g),
    "comparisons": lambda g, p: (g < p) * 1.0 + (g <= 0.5) * 2.0 + (g > p) * 4.0 + (p <= 1) * 8.0,
    "equality": lambda g, p: g * (p != 2) + (g == 0.5) * 3.0,
    "logic": lambda g, p: ((g > 0) & (p > 0)) * 1.0 + ((g > 0) | (p > 0)) * 2.0 + ~(g > 0) * 4.0,
    "extremes": lambda g, p: torch.maximum(g, p) + 2 * g.minimum(p) + g.maximum(tensor(0.25)),
    "clamps": lambda g, p: g.clamp(-1, 1) + torch.clamp(p, min=g) + torch.clamp(g, max=0.0),
    "where": lambda g, p: torch.where(g * p > 0, g, 0.0) + g.where(p > 1, p),
    "lerp": lambda g, p: torch.lerp(g, p, 0.25) + g.lerp(p, g) + torch.sign(g),
    "angles": lambda g, p: torch.atan2(g, p) + p.atan2(g),
    "finite": lambda g, p: torch.where(torch.isfinite(g / (p - 2)), g, p),
    "a tensor first": lambda g, p: tensor(2.0) ** g + (tensor(1.0) < g) + tensor(3.0) / p,
}


@pytest.fixture(params=[False, True], ids=["as written", "fuse"])
def fuse(request):
    return request.param


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_elementwise_functions_are_torchs(way, inplace, fuse, name, dtype):
    grad = tensor([0.5, -1.5, 2.0, -0.25], dtype)
    param = tensor([2.0, -4.0, 0.5, 1.0], dtype)
    tx = elementwise(FORMULAS[name], fuse=fuse, backend=way)
    result, _ = once(tx, [grad.clone(), None], inplace, [param, param + 1])
    assert_close(result, [FORMULAS[name](grad, param).to(dtype), None])


def test_they_have_their_derivatives(fuse):
    names = ["powers", "roots", "exponentials", "extremes", "clamps", "where", "lerp", "angles"]
    names += ["near zero", "activations", "inverses"]

    def function(grad, param):
        rules = [elementwise(FORMULAS[name], fuse=fuse) for name in names]
        return [once(rule, grad, False, param)[0] for rule in rules]

    inputs = [tensor(x, torch.float64).requires_grad_() for x in ([0.6, -1.5], [2.0, -4.0])]
    assert torch.autograd.gradcheck(lambda *x: tuple(function(*x)), inputs)


GRADS = [tensor([[1.0, 2.0], [3.0, -6.0]]), None, tensor([-4.0, -2.0]), torch.ones(0)]


@pytest.mark.parametrize(
    ("operation", "per", "expected"),
    [
        ("sum", "tree", [[[-6, -6], [-6, -6]], [-6, -6]]),
        ("mean", "tree", [[[-1, -1], [-1, -1]], [-1, -1]]),
        ("max", "tree", [[[3, 3], [3, 3]], [3, 3]]),
        ("sum", "leaf", [[[0, 0], [0, 0]], [-6, -6]]),
        ("mean", "leaf", [[[0, 0], [0, 0]], [-3, -3]]),
        ("max", "leaf", [[[3, 3], [3, 3]], [-2, -2]]),
        ("sum", "unit", [[[3, 3], [-3, -3]], [-6, -6]]),
        ("mean", "unit", [[[1.5, 1.5], [-1.5, -1.5]], [-3, -3]]),
        ("max", "unit", [[[2, 2], [3, 3]], [-2, -2]]),
    ],
)
def test_a_reduction_is_an_operand_again(backend, inplace, fuse, operation, per, expected):
    """There are four leaves and four units."""

    def apply(grads, state):
        return grads.zeros() + getattr(grads, operation)(per), {}

    result, _ = once(custom(apply, fuse=fuse, backend=backend), copy(GRADS), inplace)
    assert_same(result, [tensor(expected[0]), None, tensor(expected[1]), torch.ones(0)])


def test_a_dot_product_and_a_maximum_with_nan(way, fuse):
    def apply(grads, state, params):
        return grads, {"dot": (grads * params).sum(), "top": (grads * grads / grads).max()}

    first = {"dot": 0.0, "top": 0.0}
    tx = custom(apply, lambda params: first, needs=["params"], fuse=fuse, backend=way)
    _, metrics = once(tx, [tensor([1.0, 0.0]), tensor(2.0)], params=[tensor([3, 4]), tensor(5)])
    assert_same(metrics, {"custom/dot": tensor(13), "custom/top": tensor(NAN)})


@pytest.mark.parametrize("rest", [[], [None], [tensor([0.0, 2.0])]])
def test_each_unit_is_divided_by_its_own_norm(backend, fuse, rest):
    tx = custom(lambda g, s: (g / g.norm("unit"), {}), fuse=fuse, backend=backend)
    result, _ = once(tx, copy([tensor([[3.0, 4.0], [0.0, 10.0]]), *rest]))
    assert_close(result, [tensor([[0.6, 0.8], [0, 1]]), *[x if x is None else x / 2 for x in rest]])


def test_a_vector_that_could_be_for_leaves_or_units_needs_a_fused_rule(way):
    def apply(grads, state):
        return grads / grads.norm("unit") * grads.norm("leaf"), {}

    grads = [tensor([[3.0, 0.0], [0.0, 4.0]]), None]
    with pytest.raises(ValueError, match="as many units"):
        once(custom(apply, backend=way), copy(grads))
    assert_close(once(custom(apply, fuse=True, backend=way), grads)[0][0], 5 * torch.eye(2))


@pytest.mark.parametrize("operation", ["sum", "mean", "max"])
@pytest.mark.parametrize("axis", [-1, -2, 0])
def test_a_reduction_along_an_axis_broadcasts_back(way, fuse, operation, axis):
    grads = [torch.randn(3, 4), torch.randn(2, 3, 4), torch.randn(4)]
    tx = elementwise(lambda g, p: getattr(g, operation)(axis=axis) - g, fuse=fuse, backend=way)
    reduce = getattr(torch, {"max": "amax"}.get(operation, operation))
    expected = [(reduce(x, axis, True) if axis >= -x.dim() else x) - x for x in grads]
    assert_close(once(tx, copy(grads), params=grads)[0], expected)


def noise(distribution, fuse):
    def apply(grads, state, seed):
        return getattr(grads, distribution)(seed, state["_step"]), {}

    return lambda seed: custom(apply, hyperparameters={"seed": seed}, fuse=fuse)


@pytest.mark.parametrize(("name", "mean", "variance"), [("uniform", 0.5, 1 / 12), ("normal", 0, 1)])
def test_random_entries_depend_on_the_seed_the_step_and_the_leaf(fuse, name, mean, variance):
    def draws(seed):
        tx = noise(name, fuse)(seed)
        grads = [torch.zeros(100_000) for _ in range(2)]
        first, state = tx.update(copy(grads), tx.init(grads))
        return first + tx.update(grads, state)[0]

    generator = torch.get_rng_state()
    samples = torch.stack(draws(1) + draws(2))
    assert_same([samples[:4], generator], [torch.stack(draws(1)), torch.get_rng_state()])
    assert_close(samples.mean(1), torch.full((8,), float(mean)), rtol=0, atol=0.015)
    assert_close(samples.var(1), torch.full((8,), float(variance)), rtol=0.02, atol=0)
    neighbours = torch.cat([samples[:, 1:], samples[:1, :-1]])
    assert_close(torch.corrcoef(neighbours), torch.eye(9), rtol=0, atol=0.015)


def test_a_tree_is_paired_by_key(way, fuse):
    tx = custom(lambda g, s, mask: (g * mask, {}), needs=["mask"], fuse=fuse, backend=way)
    grads = {"a": tensor([1.0, 2.0]), "b": tensor(3.0)}
    mask = {"b": 2.0, "a": torch.tensor([False, True])}
    result, _ = tx.update(copy(grads), tx.init(grads), mask=mask)
    assert_same(result, {"a": tensor([0.0, 2.0]), "b": tensor(6.0)})
    with pytest.raises(ValueError, match=r"a leaf at \['a'\]"):
        tx.update(grads, tx.init(grads), mask={"b": 2.0, "c": 1.0})


@pytest.mark.parametrize(
    ("formula", "error", "message"),
    [
        (lambda g, p: torch.sin(g), TypeError, "support torch.sin.*tanh.*map_whole"),
        (lambda g, p: g.sin(), TypeError, "support sin.*tanh.*map_whole"),
        (lambda g, p: g * "2", TypeError, "an operand of Leaves must be"),
        (lambda g, p: g if g > 0 else p, TypeError, "torch.where"),
        (lambda g, p: g.mean(axis=2), ValueError, r"updates\[0\] has no axis 2"),
        (lambda g, p: g.mean(axis=0), ValueError, r"update of shape \(1, 2\) for updates\[0\]"),
        (lambda g, p: g.map_whole(lambda x: x.sum(0)), ValueError, r"update of shape \(2,\)"),
        (lambda g, p: g.map_whole(torch.sum, stacked=True), ValueError, r"got, \(1, 2, 2\)"),
        (lambda g, p: g.map_whole(torch.add, torch.ones(9), stacked=True), TypeError, "be Leaves"),
        (lambda g, p: g.map_(lambda x: x.sum(0)), ValueError, "must work element by element"),
    ],
)
def test_what_cannot_be_done_is_named(way, inplace, fuse, formula, error, message):
    grads = [torch.ones(2, 2)]
    with pytest.raises(error, match=message):
        once(elementwise(formula, fuse=fuse, backend=way), grads, inplace, copy(grads))
    assert_same(grads, [torch.ones(2, 2)])


@gradrail.factory
def shampoo():
    def start(param):
        return torch.eye(len(param))

    def precondition(grad, left):
        left = left + grad @ grad.T
        return torch.linalg.solve(left, grad), left

    def apply(grads, state):
        updates, left = grads.map_whole(precondition, state["left"])
        return updates, {"left": left}

    return gradrail.Rule(lambda params: {"left": params.map_whole(start)}, apply, fuse=True)


def test_a_state_of_any_shape_goes_through_map_whole_and_checkpoints(inplace):
    tx = gradrail.chain(gradrail.skip_nonfinite(), shampoo(), gradrail.scale(2.0))
    params = {"a": torch.zeros(2, 3), "b": torch.zeros(1, 2)}
    state = tx.init(params)
    left = torch.eye(2)
    for grad in [None, *torch.randn(3, 2, 3)]:
        updates, state = tx.update({"a": copy(grad), "b": None}, state, inplace=inplace)
        state = gradrail.load_state_dict(tx.init(params), gradrail.state_dict(state))
        if grad is not None:
            left = left + grad @ grad.T
            assert_close(updates["a"], 2 * left.inverse() @ grad)


def test_rows_and_columns_can_be_kept_as_state(way, fuse):
    def init(params):
        return {"rows": params.zeros().mean(axis=-1), "columns": params.zeros().mean(axis=-2)}

    def apply(grads, state):
        rows = state["rows"] + grads.square().mean(axis=-1)
        columns = state["columns"] + grads.square().mean(axis=-2)
        return grads * (rows * columns).rsqrt(), {"rows": rows, "columns": columns}

    tx = custom(apply, init, fuse=fuse, backend=way)
    grad = torch.randn(3, 4)
    _, state = tx.update(grad.clone(), tx.init(grad))
    result, state = tx.update(grad.clone(), state)
    assert [x.shape for x in state["moments"].values()] == [(3, 1), (1, 4)]
    squares = 2 * grad.square()
    assert_close(result, grad / torch.outer(squares.mean(1), squares.mean(0)).sqrt())
