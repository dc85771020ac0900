"""Derivatives through our optimizers, on a network with dead units."""

import optree
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, vmap

import gradrail
from benchmarks import inner_loops
from gradrail import adam, adamw, chain, lion, rmsprop, sgd
from tests.accelerator import NoWaiting
from tests.support import INF, NAN, assert_close, assert_same, doubles, once, rule_by_rule, tensor

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
GENERATOR = torch.Generator().manual_seed(0)
TASKS = torch.randn(3, 6, 3, generator=GENERATOR).double()
WEIGHTS = {
    "bias": tensor([0.5, -50.0, 0.3, -50.0], torch.float64),  # two units never fire
    "first": torch.randn(3, 4, generator=GENERATOR).double(),
    "second": torch.randn(4, generator=GENERATOR).double(),
}


def loss(weights, x):
    return (
        (torch.relu(x @ weights["first"] + weights["bias"]) @ weights["second"] - x[:, 0])
        .square()
        .mean()
    )


def adapted(tx, weights, x=TASKS[0], method="step", noise=0.0):
    state = tx.init(weights)
    for index in range(3):
        grads = {
            key: own + noise if index == 1 else own for key, own in grad(loss)(weights, x).items()
        }
        if method == "step":
            weights, state = tx.step(weights, grads, state, inplace=False)
        else:
            updates, state = tx.update(grads, state, weights, inplace=False)
            weights = gradrail.apply_updates(weights, updates)
    return loss(weights, TASKS[1].to(x.dtype)), state


def by_entry(x):
    return {
        key: x * torch.linspace(0.5, 1, w.numel()).double().view_as(w) for key, w in WEIGHTS.items()
    }


# Each is a function of one hyperparameter.
CHAINS = {
    "sgd's rate": lambda x: [clip(0.5), sgd(x)],
    "rate with momentum": lambda x: [guard(), sgd(x / 9, 0.9, weight_decay=0.1)],
    "rate with nesterov": lambda x: [guard(), clip(0.5), sgd(x, 0.9, nesterov=True)],
    "momentum": lambda x: [clip(0.5), sgd(0.1, x)],
    "limit": lambda x: [guard(), clip(x), adam(0.1)],
    # Adam undoes a common factor of its gradients, unless eps is of their size.
    "limit with a large eps": lambda x: [guard(), clip(x), adam(0.1, eps=0.1)],
    "idle limit": lambda x: [guard(), clip(x * 1e4), adam(0.1, eps_root=1e-6)],
    "adam's rate": lambda x: [guard(), clip(0.5), adamw(x, weight_decay=0.1)],
    "rate by leaf": lambda x: [clip(0.5), adam({"bias": x, "first": 0.1, "second": x * x})],
    "rate by entry": lambda x: [guard(), clip(0.5), sgd(by_entry(x))],
    "rate by step": lambda x: [
        clip(0.5),
        adam(lambda step: (x * tensor([1, 0.5, 0.2]).double()).gather(0, step[None])[0]),
    ],
    "scheduled limit": lambda x: [guard(), clip(gradrail.linear_schedule(x, 0.1, 4)), sgd(0.1)],
    "coupled decay": lambda x: [clip(0.5), adam(0.1, weight_decay=x / 9)],
    "decoupled decay": lambda x: [guard(), adamw(0.1, weight_decay=x)],
    "masked decay": lambda x: [adamw(0.1, weight_decay=x, mask=lambda path, w: w.dim() > 1)],
    "betas": lambda x: [clip(0.5), adam(0.1, (x, x + 0.5))],
    "eps": lambda x: [adam(0.1, eps=x, eps_root=x * x)],
    "dampening and amsgrad": lambda x: [
        gradrail.trace(0.5, dampening=x),
        adam(0.1, (0.9, x), amsgrad=True, maximize=True),
    ],
    "centered": lambda x: [clip(0.5), rmsprop(0.05, x, centered=True)],
    "rmsprop": lambda x: [guard(), clip(0.5), rmsprop(x / 9, x, momentum=x)],
    "lion": lambda x: [guard(), lion(x / 9, weight_decay=x)],
    "frozen body": lambda x: [
        gradrail.freeze(lambda path, _: path != ("second",)),
        clip(x),
        adam(x, eps=0.1),
    ],
}
X = tensor(0.3, torch.float64)


def meta_loss(name, method="step"):
    def function(x, *weights):
        return adapted(
            chain(*CHAINS[name](x)), dict(zip(WEIGHTS, weights, strict=True)), method=method
        )[0]

    return function


@pytest.mark.parametrize("name", [name for name in CHAINS if name not in ("limit", "idle limit")])
def test_the_hyperparameter_matters_enough_for_a_wrong_derivative_to_show(name):
    below, above = (meta_loss(name)(X + step, *WEIGHTS.values()) for step in (-1e-6, 1e-6))
    assert (above - below).abs() / 2e-6 > 1e-2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [*((name, "step") for name in CHAINS), ("limit", "update"), ("adam's rate", "update")],
)
def test_reverse_forward_and_second_order_are_those_of_finite_differences(name, method):
    assert not grad(loss)(WEIGHTS, TASKS[0])["second"][1]
    inputs = [x.clone().requires_grad_() for x in (X, *WEIGHTS.values())]
    assert gradcheck(meta_loss(name, method), inputs, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(meta_loss(name, method), inputs, fast_mode=True)


def stacked(values):
    return optree.tree_map(lambda *leaves: torch.stack(leaves), *values)


@pytest.mark.parametrize("name", CHAINS)
def test_a_sweep_by_vmap_equals_a_loop(name):
    sweep, slope = X * tensor([0.0, 0.5, 1.0]), grad(meta_loss(name), (0, 1, 2, 3))
    sweep = sweep[name in ("eps", "coupled decay") :]  # which at 0 make 0 / 0, and a kink
    weights, axes = WEIGHTS.values(), (0, None, None, None)
    expected = stacked([slope(x, *weights) for x in sweep])
    assert_close(vmap(slope, axes)(sweep, *weights), expected)
    together = grad(lambda x: vmap(meta_loss(name), axes)(x, *weights).sum())(sweep)
    assert_close(together, expected[0])


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("bad", "dtype"), [(0.0, torch.float32), (NAN, torch.float64)])
def test_over_tasks_the_node_gives_what_the_rules_give(taken, name, bad, dtype):
    def result(dtype):
        x, weights = optree.tree_map(
            lambda x: x.to(dtype, copy=True).requires_grad_(), (X, WEIGHTS)
        )

        def task(data, noise):
            value, state = adapted(chain(guard(), *CHAINS[name](x)), weights, data, noise=noise)
            return value, optree.tree_leaves(state)

        losses, state = vmap(task)(TASKS.to(dtype), tensor([0.0, bad, 0.0], dtype))
        slopes = torch.autograd.grad(losses.sum(), [x, *weights.values()])
        return optree.tree_map(doubles, [losses, state, slopes])

    ours = result(dtype)
    assert taken["evaluations"] == 6
    with rule_by_rule():
        expected = result(torch.float64)
    tolerance = 2e-4 if dtype == torch.float32 else 1e-10
    assert all(x.isfinite().all() for x in expected[2])
    assert_close(ours, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("tasks", [(), (3,), (2, 2)])
def test_the_kernel_agrees_with_torchs_operations_on_long_and_empty_leaves(taken, tasks):
    shapes = [(40_001,), (0, 2), (), (3, 5)]
    inputs = [[torch.randn((*tasks, *x)).requires_grad_() for x in shapes] for _ in range(3)]
    limit = tensor(3.0).requires_grad_()

    def function(params, *steps):
        tx = chain(guard(), clip(limit), adam(0.1, eps=1e-3))
        state = tx.init(params)
        for grads in steps:
            params, state = tx.step(params, grads, state, inplace=False)
        return params

    def result():
        mapped = function
        for _ in tasks:
            mapped = vmap(mapped)
        outputs = mapped(*inputs)
        return outputs, torch.autograd.grad(
            sum(x.sin().sum() for x in outputs), [limit, *optree.tree_leaves(inputs)]
        )

    ours = result()
    assert taken["evaluations"] == 4
    with rule_by_rule():
        assert_close(ours, result(), rtol=1e-3, atol=1e-5)


def test_leaves_that_come_and_go_keep_their_own_counts(backend):
    def function(*flat):
        tx, params = chain(guard(), clip(1.0), adam(0.1)), list(torch.eye(2).double())
        state = tx.init(params)
        for step in ([flat[0], None], [flat[1], flat[2]], [None, flat[3]]):
            params, state = tx.step(params, step, state, inplace=False)
        return torch.cat(params)

    assert gradcheck(function, [torch.randn(2).double().requires_grad_() for _ in range(4)])


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e36, torch.float32), (1e-30, torch.float32), (1e300, torch.float64)]
)
@pytest.mark.parametrize("method", ["clip", "step"])
def test_under_vmap_the_derivative_is_right_at_the_ends_of_the_range(size, dtype, method):
    limit = min(size, 1.0)

    def first(x):
        if method == "clip":
            return once(clip(limit), x)[0][0]
        tx = chain(guard(), clip(limit), sgd(1.0))
        return -tx.step(torch.zeros_like(x), x, tx.init(x))[0][0]

    tasks = (
        tensor([[3.0, 4.0], [0.3, 0.4]], torch.float64) * tensor([[size], [limit]], torch.float64)
    ).to(dtype)
    expected = tensor([[0.128 * limit / size, -0.096 * limit / size], [1, 0]], dtype)
    assert_close(vmap(grad(first))(tasks), expected, rtol=1e-5, atol=0)
    assert_close(grad(lambda x: vmap(first)(x).sum())(tasks), expected, rtol=1e-5, atol=0)


def test_without_a_guard_a_bad_task_passes_and_the_others_are_clipped():
    tasks = tensor([[3.0, 4.0], [INF, 1.0]])
    assert_close(vmap(lambda x: once(clip(1.0), x)[0])(tasks), tensor([[0.6, 0.8], [INF, 1.0]]))
    slopes = vmap(grad(lambda x: once(clip(1.0), x)[0][1]))(tasks)
    assert_close(slopes, tensor([[-0.096, 0.072], [0.0, 1.0]]))


def test_first_order_maml_leaves_the_moments_without_a_history():
    tx, params = chain(guard(), clip(1.0), adam(0.1)), torch.ones(2, requires_grad=True)
    moved, state = tx.step(params, torch.ones(2), tx.init(params), inplace=False)
    assert not any(x.requires_grad for x in optree.tree_leaves(state))
    assert_same(torch.autograd.grad(moved.sum(), params)[0], torch.ones(2))


@pytest.mark.parametrize("batched", [False, True])
def test_the_clip_saves_the_gradient_once_and_the_chain_three_times(batched):
    inputs = inner_loops.Inputs([(64, 64), (64,)], batched)
    assert 1 <= inputs.saved(inner_loops.our_clip) < 1.01
    assert 3 <= inputs.saved(inner_loops.LOOPS["step"].ours) < 3.01


def test_over_tasks_an_accelerator_is_never_waited_for(accelerator):
    tx = chain(guard(), clip(0.5), adam(0.1))
    with NoWaiting():
        slopes = grad(lambda w: vmap(lambda x: adapted(tx, w, x)[0])(TASKS).sum())(WEIGHTS)
    assert all(slope.isfinite().all() for slope in slopes.values())


# A gradient that is NaN although its loss is finite


def after_a_bad_step(weights, x, optimizer):
    tx = chain(guard(), optimizer)
    inner = grad(lambda w: (w * x).square().sum().sqrt())(weights)
    return tx.step(weights, inner, tx.init(weights), inplace=False)[0].square().sum()


@pytest.mark.parametrize(
    "optimizer", [sgd(0.1), adam(0.1), lion(0.1), chain(gradrail.clip_by_value(1.0), sgd(0.1))]
)
@pytest.mark.parametrize("backend", ["auto", "fallback", "accelerator"], indirect=True)
def test_where_the_host_sees_the_skip_a_bad_gradient_spoils_no_meta_gradient(backend, optimizer):
    weights, x, expected = torch.ones(2, requires_grad=True), torch.zeros(2), tensor([2.0, 2.0])
    assert_same(torch.autograd.grad(after_a_bad_step(weights, x, optimizer), weights)[0], expected)
    assert_same(grad(after_a_bad_step)(weights, x, optimizer), expected)
    assert_same(torch.func.hessian(after_a_bad_step)(weights, x, optimizer), 2 * torch.eye(2))


def test_under_vmap_it_spoils_only_its_own_tasks_meta_gradient():
    tasks = tensor([[0.0, 0.0], [3.0, 4.0]])
    each = vmap(grad(after_a_bad_step), (None, 0, None))(torch.ones(2), tasks, sgd(0.1))
    assert each[0].isnan().all()
    assert_close(each[1], grad(after_a_bad_step)(torch.ones(2), tasks[1], sgd(0.1)))
