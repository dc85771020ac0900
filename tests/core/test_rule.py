"""Rules written from the public names. The conformance suite holds three more."""

import inspect

import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import own_rules
from tests.support import (
    NAN,
    Operations,
    assert_close,
    assert_rounds_to,
    assert_same,
    copy,
    once,
    random_like,
    run,
    tensor,
    train,
)


@gradrail.factory
def custom(apply, init=lambda params: {}, **options):
    return gradrail.Rule(init, apply, **options)


def elementwise(formula, **options):
    return custom(
        lambda grads, state, params: (formula(grads, params), {}), needs=["params"], **options
    )


def rmsprop(lr, alpha, **options):
    def apply(grads, state, lr, alpha):
        square = state["square"].lerp(grads * grads, 1 - alpha)
        return -lr * grads / (square.sqrt() + 1e-8), {"square": square}

    given = {"lr": lr, "alpha": alpha}
    return custom(apply, lambda p: {"square": p.zeros()}, hyperparameters=given, **options)


TWO = tensor(2.0, torch.float64)
FORMULAS = {
    "sums": lambda g, p: 1 + g - p + TWO - (3 - g) - TWO - 0.5 + (TWO - p) + (TWO + g),
    "products": lambda g, p: 2 * g * p * TWO + TWO * -g,
    "quotients": lambda g, p: g / p / 2 / TWO + 3 / p + TWO / p,
    "methods": lambda g, p: (g * g).sqrt().lerp(p.sign(), 0.25),
    "the parameters": lambda g, p: p,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_is_torchs_and_is_rounded_once(backend, inplace, name, dtype):
    grads = [tensor([300.0, -0.25], dtype), None, tensor(5.0, dtype)]
    params = [tensor([2.0, -4.0], dtype), tensor([1.0]), tensor(0.25, dtype)]
    before, formula = copy([grads, params]), FORMULAS[name]
    result, _ = once(elementwise(formula, backend=backend), grads, inplace, params)
    for index in (0, 2):
        expected = formula(before[0][index].double(), params[index].double())
        assert_rounds_to(result[index], expected)
        assert (result[index].dtype, result[index] is grads[index]) == (dtype, inplace)
        assert result[index].data_ptr() != params[index].data_ptr()
    assert result[1] is None
    assert_same(params, before[1])


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMULAS)
def test_arithmetic_compiles_as_one_graph(name):
    torch.compiler.reset()
    tx, grad, param = elementwise(FORMULAS[name]), tensor([300.0, -0.25]), tensor([2.0, -4.0])
    update = torch.compile(tx.update, fullgraph=True, backend="aot_eager")
    assert_close(update(grad.clone(), tx.init(param), param)[0], FORMULAS[name](grad, param))


def test_half_precision_stays_wide_from_a_clip_through_several_rules(backend):
    grow = custom(lambda grads, state: (grads * 1e5, {}), backend=backend)
    tx = gradrail.chain(gradrail.clip_by_global_norm(1e-10, backend=backend), grow, grow)
    assert_rounds_to(once(tx, tensor([3.0, 4.0], torch.float16))[0], tensor([0.6, 0.8]))


def test_a_later_clamp_and_guard_see_the_gradients_own_dtype():
    grow, grad = custom(lambda grads, state: (grads * 1e5, {})), tensor([1.0], torch.bfloat16)
    assert once(grow.chain(gradrail.clip_by_value(0.3)), grad)[0].item() <= 0.3
    assert once(grow.chain(gradrail.skip_nonfinite()), tensor([1.0], torch.float16))[0] == 0


def test_an_optimizer_of_ones_own_follows_torchs(way, inplace):
    params = [torch.randn(3, 2), torch.randn(2, dtype=torch.complex64), torch.randn(())]
    steps = [random_like(params) for _ in range(30)]
    for step in steps[::3]:
        step[0] = None
    theirs = copy(params)
    optimizer = torch.optim.RMSprop(theirs, lr=0.01, alpha=0.9)
    for step in steps:
        for param, grad in zip(theirs, step, strict=True):
            param.grad = grad
        optimizer.step()
    tx = rmsprop(0.01, 0.9, backend=way)
    outputs, _ = run(tx, params, steps, inplace)
    moved = [
        p + sum(step[i] for step in outputs if step[i] is not None) for i, p in enumerate(params)
    ]
    assert_close(moved, theirs)


def test_hyperparameters_have_exact_derivatives_even_at_zero_entries(inplace):
    def loss(lr, alpha):
        steps = [tensor(x, torch.float64) for x in ([3, 0], [1, 0], [2, 1])]
        return torch.stack(run(rmsprop(lr, alpha), steps[0], steps, inplace)[0])

    inputs = [tensor(value, torch.float64).requires_grad_() for value in (0.1, 0.9)]
    assert torch.autograd.gradcheck(loss, inputs, check_forward_ad=True)


def test_a_schedule_counts_the_steps_that_a_guard_lets_through(way):
    scale = custom(lambda g, s, size: (g * size, {}), hyperparameters={"size": lambda t: t + 1.0})
    steps = [tensor(x) for x in (1.0, NAN, 1.0, 1.0)]
    assert run(gradrail.skip_nonfinite(scale, backend=way), steps[0], steps)[0] == [1, 0, 2, 3]


def test_arithmetic_on_the_foreach_backend_does_not_grow_with_the_leaves():
    counts = []
    for count in (2, 50):
        tx, grads = rmsprop(0.01, 0.9, backend="foreach"), [torch.ones(3) for _ in range(count)]
        state = tx.init(grads)
        with Operations() as seen:
            tx.update(grads, state)
        counts.append(len(seen.names))
    assert counts[0] == counts[1]


def test_a_guard_of_ones_own_holds_back_the_rest_of_the_chain(way, inplace):
    tx = gradrail.chain(own_rules.skip_loss_spikes(backend=way), torchopt.adam(0.1))
    params, steps = [torch.ones(2)], [[torch.randn(2)] for _ in range(3)]
    moved, state = copy(params), tx.init(params)
    for grads, loss in zip(copy(steps), (1.0, tensor(9.0), 1.0), strict=True):
        updates, state = tx.update(grads, state, inplace=inplace, loss=loss)
        moved = torchopt.apply_updates(moved, updates)
    assert_same((moved, state["inner"][1]), train(torchopt.adam(0.1), params, steps[::2], inplace))


def test_in_place_a_loss_leaves_no_graph_in_the_state():
    tx, loss = own_rules.skip_loss_spikes(), tensor(1.0).requires_grad_()
    for inplace in (True, False):
        _, state = tx.update(tensor([1.0]), tx.init(tensor([0.0])), inplace=inplace, loss=loss)
        assert state["skip_loss_spikes"]["_average"].requires_grad != inplace


def test_in_place_a_moment_that_began_as_the_parameters_sheds_their_graph(inplace):
    tx = custom(lambda g, s: (g, {"copy": s["copy"] + g}), lambda params: {"copy": params})
    weight = torch.nn.Parameter(tensor([1.0]))
    _, state = tx.update(tensor([2.0]), tx.init(weight), inplace=inplace)
    assert (weight, state["moments"]["copy"]) == (1, 3)
    assert state["moments"]["copy"].requires_grad != inplace


def test_moments_share_no_memory_with_each_other_or_the_updates(inplace):
    def init(params):
        zeros = params.zeros()
        return {"last": zeros, "older": zeros}

    tx = custom(lambda g, s: (s["older"], {"last": g, "older": s["last"]}), init)
    steps = [tensor([float(x)]) for x in range(1, 6)]
    assert run(tx.chain(gradrail.clip_by_value(2.5)), steps[0], steps, inplace)[0] == [
        0,
        0,
        1,
        2,
        2.5,
    ]
    echo = custom(lambda g, s: (lambda m: (m, {"last": m}))(g * 1), init)
    updates, state = echo.update(tensor([1.0]), echo.init(steps[0]), inplace=inplace)
    updates.zero_()
    assert state["moments"]["last"] == 1


def test_a_guard_after_an_optimizer_of_ones_own_is_refused():
    with pytest.raises(ValueError, match="put the guard first"):
        rmsprop(0.1, 0.9).chain(gradrail.skip_nonfinite()).init(torch.zeros(2))


@pytest.mark.parametrize(
    ("rule", "params", "error", "message"),
    [
        (own_rules.skip_loss_spikes(), None, TypeError, r"needs loss; call update\(..., loss="),
        (own_rules.normalized_momentum(), None, ValueError, "needs params"),
        (rmsprop(0.1, 0.9), None, ValueError, r"updates\[0\] has shape \(1,\) but init saw \(2,\)"),
        (own_rules.normalized_momentum(decay=lambda t: 2), [], ValueError, "decay must be between"),
    ],
)
def test_what_a_rule_needs_is_checked_before_anything_is_written(rule, params, error, message):
    tx, grads = gradrail.chain(gradrail.clip_by_value(1.0), rule), [tensor([9.0])]
    with pytest.raises(error, match=message):
        tx.update(grads, tx.init([torch.zeros(2)]), params)
    assert grads[0] == 9


def test_a_rule_that_says_it_may_raise_finds_nothing_overwritten():
    def apply(grads, state):
        raise OverflowError(float(grads.norm()))

    tx = gradrail.chain(gradrail.clip_by_value(1.0), custom(apply, check=lambda grads, state: True))
    grad = tensor([9.0])
    with pytest.raises(OverflowError, match=r"1\.0"):
        once(tx, grad)
    assert grad == 9


@pytest.mark.parametrize(
    ("first", "apply", "error", "message"),
    [
        ({"x": torch.zeros(2)}, None, ValueError, "must be a scalar; or call it '_x'"),
        ({"x": "text"}, None, TypeError, "init gave 'x' a str"),
        ({}, lambda g, s: g, TypeError, "must return the updates as Leaves"),
        ({}, lambda g, s: (g, {"x": 1}), KeyError, "give it a value in init"),
        ({"x": 0.0}, lambda g, s: (g, {"x": g}), TypeError, "'x' as Leaves"),
        ({"x": 0.0}, lambda g, s: (g, {"x": g.norm("leaf")}), ValueError, "keeps its shapes"),
        ({}, lambda g, s: (g * torch.ones(2), {}), ValueError, "only a 0-d tensor"),
        ({}, lambda g, s: g.norm("row"), ValueError, "per must be"),
        ({}, lambda g, s: g.keep_if_(g.norm()), TypeError, "condition must be a bool"),
        ({}, lambda g, s: g.shrink_to_(-1.0), ValueError, "limit must be between 0"),
    ],
)
def test_a_mistake_in_a_rule_is_named(way, first, apply, error, message):
    with pytest.raises(error, match=message):
        once(custom(apply, lambda params: first, backend=way), [tensor([1.0, 2.0])])


def test_a_mistake_in_the_options_is_named():
    with pytest.raises(ValueError, match=r"ranges has \['beta'\]"):
        rmsprop(0.1, 0.9, ranges={"beta": (0, 1)})
    with pytest.raises(TypeError, match=r"needs must be a list of names, such as \['loss'\]"):
        custom(print, needs="loss")


def test_a_factory_must_return_a_rule():
    with pytest.raises(TypeError, match=r"must return a gradrail\.Rule, not tuple"):
        gradrail.factory(lambda: (print, print))()


def test_the_public_parts_of_leaves_are_few():
    public = {name for name, _ in inspect.getmembers(gradrail.Leaves) if name[0] != "_"}
    looking = {"device", "is_finite", "items", "name", "norm", "present", "sizes"}
    changing = {"clamp_", "keep_if_", "map_", "shrink_examples_to_", "shrink_to_"}
    elementwise = {"abs", "exp", "isfinite", "log", "rsqrt", "sign", "sqrt", "square", "tanh"}
    elementwise |= {"atan2", "clamp", "lerp", "maximum", "minimum", "where"}
    elementwise |= {"detach", "expm1", "log1p", "pow", "reciprocal", "relu", "sigmoid"}
    others = {"full", "map_whole", "max", "mean", "min", "normal", "sum", "uniform", "zeros"}
    assert public == looking | changing | elementwise | others
