"""What `fuse=True` promises, and what any rule of a user's can rely on."""

import os
import signal
import textwrap

import pytest
import torch

import gradrail
from gradrail import Optimizer, adam, chain, sgd
from tests.core.test_rule import custom, rmsprop
from tests.support import NAN, Operations, assert_close, assert_same, copy, once, run, tensor


@pytest.fixture(params=[False, True], ids=["as written", "fuse"])
def fuse(request):
    return request.param


def step_with(optimizer, gradient):
    for group in optimizer.param_groups:
        for param in group["params"]:
            param.grad = torch.full_like(param, gradient)
    optimizer.step()


def weights(count):
    return [torch.zeros(1, requires_grad=True) for _ in range(count)]


def test_apply_is_called_once_whatever_the_route(taken):
    calls = []

    def apply(grads, state, lr):
        calls.append(lr)
        return grads * -lr, {}

    rule = custom(apply, hyperparameters={"lr": lambda step: step + 1.0}, fuse=True)
    tx, params = chain(gradrail.skip_nonfinite(), rule), [torch.zeros(2), torch.zeros(1)]
    state = tx.init(params)
    for inplace, last in [
        (True, tensor([1.0])),
        (False, None),
        (True, tensor([NAN])),
        (True, None),
    ]:
        params, state = tx.step(params, [torch.ones(2), last], state, inplace=inplace)
    assert_same(params, [tensor([-6.0, -6.0]), tensor([-1.0])])
    assert (len(calls), taken["steps"], taken["evaluations"]) == (1, 3, 1)


@pytest.mark.parametrize(
    "read", [bool, float, torch.Tensor.item, torch.Tensor.tolist, torch.Tensor.nonzero]
)
def test_reading_a_value_is_refused(way, inplace, read):
    tx = custom(lambda g, s: (g * read(g.norm()), {}), fuse=True, backend=way)
    with pytest.raises(TypeError, match=r"cannot read a value.*torch\.where, or drop fuse=True"):
        once(tx, tensor([1.0]), inplace)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda g, s: (g * torch.rand(()), {}), "cannot draw from torch's generator"),
        (lambda g, s: (g * s["_total"].add_(1), {}), "clone it first"),
    ],
)
def test_what_is_not_pure_is_refused(apply, message):
    with pytest.raises(TypeError, match=message):
        once(custom(apply, lambda params: {"_total": 0.0}, fuse=True), tensor([1.0]))


def test_a_tensor_that_a_rule_closes_over_is_read_at_each_step(way):
    factor = tensor(2.0)
    tx = custom(lambda g, s: (g * (factor + 1), {}), fuse=True, backend=way)
    assert once(tx, tensor(1.0))[0] == 3
    factor.fill_(4)
    assert once(tx, tensor(1.0))[0] == 5


def test_a_program_follows_the_dtypes_and_the_number_of_leaves(taken):
    tx = sgd(0.5, 0.5)
    for dtypes in [[torch.float32], [torch.bfloat16], [torch.float64, torch.float16]] * 2:
        grads = [torch.ones(2, dtype=dtype) for dtype in dtypes]
        assert_same(run(tx, grads, [grads] * 2, inplace=True)[0][1], [x * -0.75 for x in grads])
    assert taken["steps"] == 12


def test_a_count_is_never_given_a_fraction(way, fuse):
    def apply(grads, state):
        return grads, {"mean": 0.5 * state["mean"] + 0.5 * 0.9}

    with pytest.raises(ValueError, match=r"'mean'.*0\.0"):
        once(custom(apply, lambda params: {"mean": 0}, fuse=fuse, backend=way), tensor(1.0))
    tx = custom(apply, lambda params: {"mean": 0.0}, fuse=fuse, backend=way)
    _, state = run(tx, tensor(1.0), [tensor(1.0)] * 3, inplace=True)
    assert_close(gradrail.metrics(state)["custom/mean"], tensor(0.7875))


@pytest.mark.parametrize("count", [2, 3])
def test_a_fused_rules_history_is_not_taken_for_a_value_for_each_leaf(count):
    def apply(grads, state):
        history = torch.cat([state["_history"][1:], grads.max()[None]])
        return grads, {"_history": history, "mean": history.mean()}

    tx = custom(apply, lambda params: {"_history": torch.zeros(3), "mean": 0.0}, fuse=True)
    optimizer = Optimizer(weights(count), tx)
    for gradient in (1.0, 2.0, 3.0):
        step_with(optimizer, gradient)
    optimizer.add_param_group({"params": weights(1)})
    step_with(optimizer, 4.0)
    assert optimizer.metrics()["custom/mean"] == 3


@pytest.mark.parametrize("name", ["_norms", "_sizes"])
def test_a_value_for_each_leaf_follows_its_parameter_under_any_name(fuse, name):
    def apply(grads, state):
        return grads * state[name], {name: grads.norm("leaf")}

    first, second = weights(2)
    optimizer = Optimizer([first, second], custom(apply, lambda p: {name: p.full(0.0)}, fuse=fuse))
    first.grad, second.grad = tensor([2.0]), tensor([5.0])
    optimizer.step()
    optimizer.param_groups[0]["params"].reverse()
    step_with(optimizer, 1.0)
    assert (first.item(), second.item()) == (2, 5)


@pytest.mark.parametrize("name", ["scale", "trace"])
def test_a_factory_keeps_its_metrics_under_a_built_in_name(fuse, name):
    def make():
        return gradrail.Rule(lambda p: {"n": 0.0}, lambda g, s: (g, {"n": g.norm()}), fuse=fuse)

    make.__name__ = name
    assert once(chain(gradrail.factory(make)()), tensor([3.0, 4.0]))[1] == {f"{name}/n": 5}


def test_a_users_guard_after_an_optimizer_is_refused(fuse):
    def apply(grads, state):
        grads.keep_if_(grads.is_finite())
        return grads, {}

    with pytest.raises(ValueError, match=r"custom\(\) comes after scale_by_adam"):
        chain(adam(), custom(apply, fuse=fuse, skips=True)).init(tensor(1.0))
    tx, weight = chain(adam(), custom(apply, fuse=fuse)), tensor(1.0)
    state, fresh = tx.init(weight), tx.init(weight)
    with pytest.raises(ValueError, match=r"custom\(\) comes after scale_by_adam"):
        tx.step(weight, tensor(1.0), state)
    assert_same([weight, state], [tensor(1.0), fresh])


@pytest.mark.parametrize("per_leaf", [{}, {"lr": None}], ids=["one rate", "a rate for each leaf"])
def test_a_groups_rate_replaces_that_of_a_users_rule(fuse, per_leaf):
    def apply(grads, state, lr):
        return grads * -lr, {}

    tx = custom(apply, hyperparameters={"lr": 0.1}, per_leaf=per_leaf, fuse=fuse)
    first, second = weights(2)
    optimizer = Optimizer([{"params": [first], "lr": 0.01}, {"params": [second]}], tx)
    assert [group["lr"] for group in optimizer.param_groups] == [0.01, 0.1]
    step_with(optimizer, 1.0)
    assert_close([first, second], [tensor([-0.01]), tensor([-0.1])])
    resumed = Optimizer([{"params": [first]}, {"params": [second]}], tx)
    resumed.load_state_dict(optimizer.state_dict())
    resumed.param_groups[1]["lr"] = 0.01
    step_with(resumed, 1.0)
    assert_close([first, second], [tensor([-0.02]), tensor([-0.11])])


def test_an_error_in_a_users_rule_leaves_everything_unwritten(way, fuse):
    def apply(grads, state):
        raise ZeroDivisionError

    tx = chain(gradrail.scale_by_adam(backend=way), custom(apply, fuse=fuse, backend=way))
    params, grads = [torch.ones(2)], [torch.ones(2)]
    state = tx.init(params)
    before = copy([params, grads, state])
    for call in (lambda: tx.step(params, grads, state), lambda: tx.update(grads, state)):
        with pytest.raises(ZeroDivisionError):
            call()
        assert_same([params, grads, state], before)


def test_an_interrupted_step_is_taken_whole(request):
    # A shell starts its background jobs with the signal ignored.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))

    def apply(grads, state):
        os.kill(os.getpid(), signal.SIGINT)
        return grads, {}

    (weight,) = weights(1)
    rate = gradrail.linear_schedule(1.0, 0.0, 4)
    optimizer = Optimizer([weight], chain(sgd(rate, 0.5), custom(apply)))
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            step_with(optimizer, 1.0)
    assert weight.item() == -1 - 0.75 * 1.5


@pytest.mark.parametrize("odd", [torch.ones(16)[::2], torch.ones(8, dtype=torch.complex64)])
def test_one_odd_leaf_leaves_the_others_in_the_kernel(taken, odd):
    params, grads = [torch.zeros(1000), torch.zeros_like(odd)], [torch.ones(1000), odd]
    tx = chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1e3), sgd(1.0, 0.5))
    _, state = tx.step(params, grads, tx.init(params))
    with Operations() as seen:
        tx.step(params, grads, state)
    assert_same(params, [-2.5 * x for x in grads])
    assert taken["steps"] == 2
    assert not [name for name in seen.names if "mul" in name or "add" in name]


def test_a_factory_can_be_defined_without_a_module(fuse):
    code = f"""
        import gradrail

        @gradrail.factory
        def double():
            return gradrail.Rule(lambda p: {{}}, lambda g, s: (g * 2, {{}}), fuse={fuse})
    """
    names = {}
    exec(textwrap.dedent(code), names)
    assert once(names["double"](), tensor(1.0))[0] == 2


def test_a_chain_of_very_many_guards_works_or_is_refused(inplace):
    guard = gradrail.skip_nonfinite()
    assert once(chain(*[guard] * 100, sgd(1.0)), tensor(1.0), inplace)[0] == -1
    with pytest.raises(ValueError, match="up to 100 guards"):
        chain(*[guard] * 500)


def cautious(inner, **options):
    def apply(grads, state, inner):
        updates = inner(grads)
        updates *= updates * grads < 0
        updates.keep_if_(grads.norm() < 100)
        return updates, {}

    return custom(apply, inner=inner, **options)


def test_a_rule_wraps_another_whose_state_a_skip_leaves_alone(way, inplace, fuse):
    tx = cautious(sgd(1.0, 0.5, backend=way), fuse=fuse, backend=way)
    grads = [tensor([4.0, 4.0]), tensor([1e3, 1e3]), tensor([-1.0, 1.0])]
    expected = [tensor([-4.0, -4.0]), tensor([0.0, 0.0]), tensor([0.0, -3.0])]
    assert_same(run(tx, grads[0], grads, inplace)[0], expected)


def test_inner_may_be_called_only_once(fuse):
    tx = custom(lambda g, s, inner: (inner(inner(g)), {}), inner=sgd(1.0), fuse=fuse)
    with pytest.raises(TypeError, match="only once"):
        once(tx, tensor(1.0))


@pytest.mark.parametrize(
    ("tx", "passes"),
    [
        (rmsprop(0.1, 0.9, fuse=True), "1 pass"),
        (chain(gradrail.skip_nonfinite(), gradrail.clip_by_zscore(), adam()), "2 passes"),
        (chain(gradrail.skip_nonfinite(), adam(), gradrail.clip_by_leaf_rms(1.0)), "3 passes"),
    ],
)
def test_a_step_makes_no_more_passes_than_its_reductions_need(tx, passes):
    assert gradrail.backend_report([torch.ones(2)], tx)["fusion"].endswith(f"; {passes}")
