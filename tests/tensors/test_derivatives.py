import gc
import weakref

import pytest
import torch
import torchopt
from torch.autograd import gradcheck, gradgradcheck

import gradrail
from tests.support import INF, NAN, assert_close, assert_same, mlp, once, random_like, tensor

ORDERS = [0.5, 1.0, 1.5, 2.0, 4.0, INF]


def double(values):
    return tensor(values, torch.float64).requires_grad_()


def check_to_second_order(function, inputs, forward=True):
    batched = {"check_batched_grad": forward}
    assert gradcheck(function, inputs, check_forward_ad=forward, **batched)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=forward, **batched)


@pytest.mark.parametrize(("p", "limit"), [*((p, 0.7) for p in ORDERS), (2.0, 900.0)])
@pytest.mark.parametrize(
    ("backend", "inplace"),
    [("auto", True), ("auto", False), ("foreach", True), ("per_leaf", False)],
)
@pytest.mark.slow
def test_the_guarded_clip_differentiates_exactly(backend, inplace, p, limit):
    def clip(limit, *grads):
        clip = gradrail.clip_by_global_norm(limit, p, backend=backend)
        return once(gradrail.skip_nonfinite(clip, backend=backend), grads, inplace)[0]

    inputs = double(limit), double([[1.0, -2.0], [0.5, 3.0]]), double(-1.5)
    check_to_second_order(clip, inputs, forward=backend != "foreach")


@pytest.mark.parametrize("p", ORDERS)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_the_norm_differentiates_exactly(p, dtype):
    inputs = torch.randn(3, dtype=dtype, requires_grad=True), double([0.3])
    check_to_second_order(lambda *grads: gradrail.global_norm(grads, p), inputs)


# On each side only the tighter of the two bounds has a derivative.
@pytest.mark.parametrize(("low", "high"), [(-1.0, 3.0), (-3.0, 1.5)])
def test_the_value_clip_differentiates_in_entries_and_bounds(inplace, low, high):
    def clip(low, high, bound, grad):
        tx = gradrail.chain(
            gradrail.clip_by_value(min=low, max=high), gradrail.clip_by_value(bound)
        )
        return once(tx, grad, inplace)[0]

    check_to_second_order(clip, (double(low), double(high), double(2.0), double([-4, 0.5, 2.5, 5])))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_rounded_bound_has_slope_one(dtype):
    bound = tensor(0.3).requires_grad_()
    once(gradrail.clip_by_value(bound), tensor([1.0, 1.0, 0.1], dtype))[0].sum().backward()
    assert bound.grad == 2


def test_the_gradient_includes_the_norms_own(backend):
    grad = tensor([3.0, 4.0]).requires_grad_()
    once(gradrail.clip_by_global_norm(1.0, backend=backend), grad)[0][0].backward()
    assert_close(grad.grad, tensor([0.128, -0.096]))


@pytest.mark.parametrize(("size", "dtype"), [(1e30, torch.float32), (1e150, torch.float64)])
def test_the_gradient_is_right_where_squares_overflow(backend, size, dtype):
    grad = tensor([3 * size, 4 * size], dtype).requires_grad_()
    once(gradrail.clip_by_global_norm(1.0, backend=backend), grad)[0][0].backward()
    assert_close(grad.grad * size, tensor([0.128, -0.096], dtype))


def test_detach_scale_gives_torchopts_gradient(backend):
    def slope(tx):
        grad = tensor([3.0, 4.0]).requires_grad_()
        return torch.autograd.grad(once(tx, grad, inplace=False)[0][0], grad)

    ours = slope(gradrail.clip_by_global_norm(1.0, detach_scale=True, backend=backend))
    assert_close(ours, slope(torchopt.clip_grad_norm(1.0)))


@pytest.mark.parametrize("p", ORDERS)
def test_zero_updates_have_the_derivatives_of_the_identity(way, p):
    def clip(grad):
        return once(gradrail.clip_by_global_norm(1.0, p, backend=way), grad)[0]

    zeros = torch.zeros(3)
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert_same(jacobian(clip)(zeros), torch.eye(3))
        assert_same(jacobian(torch.func.jacrev(clip))(zeros), torch.zeros(3, 3, 3))
    hessian = torch.autograd.functional.hessian(lambda x: clip(x).square().sum(), zeros)
    assert_same(hessian, 2 * torch.eye(3))
    assert_same(torch.func.grad(lambda x: gradrail.global_norm(x, p))(zeros), zeros)


@pytest.mark.parametrize("p", ORDERS)
def test_a_zero_leaf_beside_a_clipped_one_has_finite_derivatives(way, p):
    def loss(zero, other):
        clipped, _ = once(gradrail.clip_by_global_norm(1.0, p, backend=way), [zero, other])
        # A plain sum of squares would be constant in `other` once that is clipped with p = 2.
        return ((clipped[0] + clipped[1]).square() * tensor([1.0, 3.0])).sum()

    inputs = double([0.0, 0.0]), double([3.0, 4.0])
    hessian = torch.autograd.functional.hessian(loss, inputs)
    assert all(block.isfinite().all() for row in hessian for block in row)
    if p in (2, 4, INF):
        check_to_second_order(loss, inputs)


def test_tied_maxima_share_the_derivative_as_in_torch():
    grad = tensor([2.0, -2.0, 1.0])
    expected = torch.func.grad(lambda x: torch.linalg.vector_norm(x, INF))(grad)
    assert_close(
        torch.func.grad(lambda x: gradrail.global_norm([x[:1], x[1:]], INF))(grad), expected
    )


def test_the_eager_clip_is_one_autograd_node():
    grads = [torch.randn(4, requires_grad=True) for _ in range(5)]
    result, _ = once(gradrail.clip_by_global_norm(1.0), grads)
    (node,) = {leaf.grad_fn for leaf in result}
    assert {type(parent).__name__ for parent, _ in node.next_functions if parent} == {
        "AccumulateGrad"
    }


def test_a_thousand_functional_steps_keep_no_graph_alive(way):
    clip = gradrail.clip_by_global_norm(torch.tensor(1.0, requires_grad=True), backend=way)
    tx = gradrail.chain(gradrail.skip_nonfinite(backend=way), clip)
    state, inputs = tx.init(torch.zeros(4)), []
    for _ in range(1000):
        grad = torch.randn(4, requires_grad=True)
        inputs.append(weakref.ref(grad))
        state = tx.update(grad * 3, state, inplace=False)[1]
    del grad
    gc.collect()
    assert not any(reference() is not None for reference in inputs)
    assert gradrail.metrics(state)["clip_by_global_norm/clipped_steps"] > 900


# Meta-learning

MODEL = mlp(torch.float64)
INPUTS = 2 * torch.randn(4, 6, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
WEIGHTS = {name: param.detach() for name, param in MODEL.named_parameters()}
INNER = {"sgd": lambda: torchopt.sgd(0.5), "adam": lambda: torchopt.adam(0.1, eps_root=1e-8)}


def task_loss(weights, x):
    return (torch.func.functional_call(MODEL, weights, x) - x[:, :2]).square().mean()


def guarded(limit, inner):
    return gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(limit), INNER[inner]()
    )


def maml_with_func(weights, limit, inner, x=INPUTS[0], noise=0.0):
    tx = guarded(limit, inner)
    # Adam's state must be batched under vmap, which it is if its template is.
    state = tx.init({name: weight + 0 * x.sum() for name, weight in weights.items()})
    for step in range(3):
        grads = torch.func.grad(task_loss)(weights, x)
        if step == 1:
            grads = {name: grad + noise for name, grad in grads.items()}
        updates, state = tx.update(grads, state, inplace=False)
        weights = torchopt.apply_updates(weights, updates, inplace=False)
    return task_loss(weights, INPUTS[1])


def maml_with_func_optimizer(weights, limit, inner):
    optimizer, params = torchopt.FuncOptimizer(guarded(limit, inner)), tuple(weights.values())
    for _ in range(3):
        params = optimizer.step(
            task_loss(dict(zip(weights, params, strict=True)), INPUTS[0]), params
        )
    return task_loss(dict(zip(weights, params, strict=True)), INPUTS[1])


def maml_with_meta_optimizer(weights, limit, inner):
    model = mlp(torch.float64)
    for name, weight in weights.items():
        layer, kind = name.split(".")
        model[int(layer)]._parameters[kind] = weight
    optimizer = torchopt.MetaOptimizer(model, guarded(limit, inner))
    for _ in range(3):
        optimizer.step((model(INPUTS[0]) - INPUTS[0][:, :2]).square().mean())
    return (model(INPUTS[1]) - INPUTS[1][:, :2]).square().mean()


@pytest.mark.parametrize("inner", INNER)
@pytest.mark.parametrize(
    "maml", [maml_with_func, maml_with_func_optimizer, maml_with_meta_optimizer]
)
def test_the_meta_gradient_is_that_of_finite_differences(maml, inner):
    def loss(limit, *weights):
        return maml(dict(zip(WEIGHTS, weights, strict=True)), limit, inner)

    inputs = double(0.2), *(w.clone().requires_grad_() for w in WEIGHTS.values())
    assert gradcheck(loss, inputs, fast_mode=True)


@pytest.mark.filterwarnings("ignore:.*batching rule for aten..addcmul_")  # in torchopt's adam
@pytest.mark.parametrize("inner", INNER)
def test_vmap_over_tasks_equals_a_loop_and_contains_a_bad_task(inner):
    noise, limit = tensor([0, NAN, 0, INF], torch.float64), tensor(0.2, torch.float64)
    tasks, tangent = list(zip(INPUTS, noise, strict=True)), (random_like(WEIGHTS), limit)

    def batched(weights, limit):
        return torch.vmap(lambda x, n: maml_with_func(weights, limit, inner, x, n))(INPUTS, noise)

    def looped(weights, limit):
        return torch.stack([maml_with_func(weights, limit, inner, *task) for task in tasks])

    for transform in (
        lambda f: f(WEIGHTS, limit),
        lambda f: torch.func.grad(lambda *args: f(*args).sum(), (0, 1))(WEIGHTS, limit),
        lambda f: torch.func.jacrev(f, (0, 1))(WEIGHTS, limit),
        lambda f: torch.func.jvp(f, (WEIGHTS, limit), tangent),
    ):
        torch.testing.assert_close(transform(batched), transform(looped))  # NaN is unequal here


def test_vmap_of_the_meta_gradient_equals_eager_autograd():
    def slope(x):
        return torch.func.grad(maml_with_func)(WEIGHTS, 0.2, "sgd", x)

    weights = {name: weight.clone().requires_grad_() for name, weight in WEIGHTS.items()}
    maml_with_func_optimizer(weights, 0.2, "sgd").backward()
    for name, slopes in torch.vmap(slope)(INPUTS).items():
        assert_close(slopes[0], weights[name].grad)


def test_each_task_may_have_its_own_threshold():
    def clip(limit):
        return once(gradrail.clip_by_global_norm(limit), tensor([3.0, 4.0]))[0]

    assert_close(torch.vmap(clip)(tensor([1.0, 10.0])), tensor([[0.6, 0.8], [3, 4]]))
