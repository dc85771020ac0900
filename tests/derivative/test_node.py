"""A functional step as one autograd node."""

import gc
import weakref

import optree
import pytest
import torch
import torchopt
from torch.autograd import forward_ad, gradcheck
from torch.func import grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import gradrail
from benchmarks import inner_loops
from gradrail import adam, chain, sgd
from tests.chains import is_matrix, two_moments
from tests.core.test_rule import custom
from tests.support import NAN, assert_close, assert_same, doubles, once, rule_by_rule, tensor

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
SHAPES = [(2, 3), (3,)]
CHAINS = {
    "adamw": lambda x: chain(guard(), clip(1.0), gradrail.adamw(x, mask=is_matrix)),
    "lion": lambda x: chain(gradrail.clip_by_param_norm(0.3), gradrail.lion(x, weight_decay=0.1)),
    "a user's rule": lambda x: chain(guard(), gradrail.clip_by_value(x * 9), two_moments(True, x)),
    "partition": lambda x: gradrail.partition({True: adam(x), False: sgd([x, x], 0.9)}, is_matrix),
    "accumulate": lambda x: gradrail.accumulate(chain(clip(x, "inf"), gradrail.rmsprop()), 2),
    "adaptive": lambda x: chain(gradrail.clip_by_quantile(), gradrail.clip_by_leaf_ema(), sgd(x)),
    "by entry": lambda x: chain(
        gradrail.clip_by_leaf_norm(1.0, 3), sgd([x * torch.ones(2, 3), 0.1])
    ),
}


def random(*tasks, dtype=torch.float64):
    return [torch.randn(*tasks, *shape).to(dtype).requires_grad_() for shape in SHAPES]


def rate(value=0.1):
    return tensor(value, torch.float64).requires_grad_()


def two_steps(tx, params, grads):
    state = tx.init(params)
    for size in (1.0, -2.0):
        params, state = tx.step(params, [size * x for x in grads], state, inplace=False)
    return params


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("method", ["step", "update"])
def test_a_step_of_any_chain_is_one_node(name, method):
    tx, params, grads = CHAINS[name](rate()), random(), random()
    arguments = (
        (params, grads, tx.init(params)) if method == "step" else (grads, tx.init(params), params)
    )
    results = optree.tree_leaves(getattr(tx, method)(*arguments, inplace=False))
    (node,) = {x.grad_fn for x in results} - {None}
    parents = [getattr(parent, "variable", None) for parent, _ in node.next_functions]
    assert all(any(x is parent for parent in parents) for x in grads)


def test_the_stretch_before_a_foreign_optimizer_is_one_node(in_the_kernel):
    def function(limit, *grads):
        return tuple(
            once(chain(guard(), clip(limit), torchopt.sgd(0.5, 0.9)), list(grads), False)[0]
        )

    assert gradcheck(function, [rate(), *random()], fast_mode=True)


@pytest.mark.parametrize("name", inner_loops.LOOPS)
@pytest.mark.parametrize("batched", [False, True])
def test_the_benchmarks_loops_agree_with_their_plain_twins(in_the_kernel, name, batched):
    pair = inner_loops.LOOPS[name]
    inputs = inner_loops.Inputs(SHAPES, batched, pair.learnt(len(SHAPES)))
    for mode in (inputs.contender, inputs.under_grad):
        assert_close(mode(pair.ours).call(), mode(pair.plain).call(), rtol=2e-3, atol=2e-5)


# Skips


@pytest.mark.parametrize("name", ["adamw", "a user's rule"])
def test_a_skipped_task_passes_its_derivatives_through_unchanged(in_the_kernel, name):
    lr = rate()
    tx, params, grads = CHAINS[name](lr), random(3), random(3)
    first = vmap(lambda p, g: tx.step(p, g, tx.init(p), inplace=False)[1])(params, grads)
    state = optree.tree_map(lambda x: x.detach().requires_grad_(x.requires_grad), first)
    bad = [grads[0], grads[1] + tensor([[0.0], [NAN], [0.0]])]
    after = vmap(lambda *args: tx.step(*args, inplace=False))(params, bad, state)
    pairs = zip(*map(optree.tree_leaves, ((params, state), after)), strict=True)
    olds, news = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
    ons = [torch.randn_like(x) for x in news]

    slopes = torch.autograd.grad(news, [*olds, *grads, lr], ons, create_graph=True)
    assert len(olds) == 6
    assert_same([x[1] for x in slopes[:6]], [x[1] for x in ons])
    assert all(x[0].any() and not x[1].any() for x in slopes[6:8])
    second = torch.autograd.grad(sum(x.square().sum() for x in slopes), [*grads, lr])
    assert all(x.isfinite().all() for x in (*slopes, *second))


def test_what_no_task_changes_stays_a_number_that_a_schedule_can_read():
    tx = sgd(lambda step: 1.0 if step < 1 else 0.25)
    params, grads = [torch.zeros(1)], [tensor([[1.0], [2.0]])]
    assert_same(vmap(two_steps, (None, None, 0))(tx, params, grads), [tensor([[-0.5], [-1.0]])])


def test_a_micro_batch_without_weight_is_cut_out_of_the_graph():
    tx, x = gradrail.accumulate(sgd(1.0), 2), torch.ones(1, requires_grad=True)
    _, state = tx.update(x * NAN, tx.init(x), inplace=False, weight=0)
    updates, _ = tx.update(x * 3, state, inplace=False)
    assert_same(torch.autograd.grad(updates, x)[0], tensor([-3.0]))


# Backward passes that the kernel cannot take


def batched(results, inputs, ons):
    slopes = torch.autograd.grad(results, inputs, [x[None] for x in ons], is_grads_batched=True)
    return [x[0] for x in slopes]


def in_forward_mode(results, inputs, ons):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(torch.ones_like(x), x) for x in ons]
        slopes = torch.autograd.grad(results, inputs, duals)
        pairs = map(forward_ad.unpack_dual, slopes)
        return [torch.zeros_like(x) if tangent is None else tangent for x, tangent in pairs]


def sparse(results, inputs, ons):
    return torch.autograd.grad(results, inputs, [x.to_sparse() for x in ons])


def traced(results, inputs, ons):
    graph = make_fx(lambda *ons: torch.autograd.grad(results, inputs, ons))
    return graph(*map(torch.ones_like, ons))(*ons)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize("way", [batched, in_forward_mode, sparse, traced])
@pytest.mark.parametrize("tasks", [(), pytest.param((2,), marks=pytest.mark.slow)])
def test_as_torch_operations_the_backward_pass_is_the_same(name, way, tasks):
    lr, params, grads, ons = rate(), random(*tasks), random(*tasks), random(*tasks)
    ons = [x.detach() for x in ons]
    loop = vmap(two_steps, (None, 0, 0)) if tasks else two_steps
    inputs = [lr, *grads]
    found = way(loop(CHAINS[name](lr), params, grads), inputs, ons)
    with rule_by_rule():
        expected = torch.autograd.grad(loop(CHAINS[name](lr), params, grads), inputs, ons)
    assert_close(list(found), list(expected))


def test_a_backward_pass_that_is_too_long_for_the_kernel_is_still_right(taken):
    def apply(grads, state):
        for _ in range(40):
            grads = (grads * 1.1).tanh()
        return grads, {}

    tx = custom(apply, fuse=True)
    assert gradcheck(lambda x: once(tx, x, False)[0], random()[:1], fast_mode=True)
    assert taken["evaluations"]


# Tensors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_narrow_leaves_have_the_float64_derivative_rounded(in_the_kernel, dtype):
    def slopes(params, grads):
        tx = chain(guard(), clip(1.0), adam(0.1, eps=0.1, weight_decay=0.1))
        loss = sum(x.sum() for x in tx.step(params, grads, tx.init(params), inplace=False)[0])
        return torch.autograd.grad(loss, params + grads)

    trees = random(dtype=dtype), random(dtype=dtype)
    found = slopes(*trees)
    with rule_by_rule():
        expected = slopes(*optree.tree_map(lambda x: doubles(x).requires_grad_(), trees))
    eps = torch.finfo(dtype).eps
    assert_close(found, tuple(x.to(dtype) for x in expected), rtol=4 * eps, atol=eps)


def test_results_keep_their_order_in_memory_beside_a_transposed_gradient(in_the_kernel):
    param = torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last)
    tx, slope = sgd(0.5, 0.9), torch.randn(2, 2, 3, 2).permute(3, 2, 1, 0).requires_grad_()
    moved, _ = tx.step(param, slope, tx.init(param), inplace=False)
    assert moved.stride() == param.stride()
    assert_close(moved, param - 0.5 * slope)
    assert_same(torch.autograd.grad(moved.sum(), slope)[0], torch.full_like(slope, -0.5))


def test_what_has_no_history_may_be_overwritten_before_the_backward_pass():
    lr, slope = rate(), tensor([3.0], torch.float64)
    tx = gradrail.rmsprop(lr, 0.75, 0.0)
    state = tx.init(slope)
    updates, _ = tx.update(slope, state, inplace=False)
    with torch.no_grad():
        tx.update(slope, state)
    assert torch.autograd.grad(updates, lr)[0] == -2


def test_a_program_from_inference_mode_has_a_derivative_later(taken):
    tx, x = gradrail.clip_by_quantile(window=3), tensor([3.0, 4.0]).requires_grad_()
    with torch.inference_mode():
        once(tx, x, False)
    assert_close(torch.autograd.grad(once(tx, x, False)[0].sum(), x)[0], torch.ones(2))
    assert taken["programs"] == 2


@pytest.mark.parametrize("name", CHAINS)
def test_a_first_step_can_be_run_again_by_torchs_checkpoint(taken, name):
    lr, params, grads = rate(), random(), random()
    loss = lambda: sum(x.sin().sum() for x in two_steps(CHAINS[name](lr), params, grads))  # noqa: E731
    found = torch.autograd.grad(checkpoint(loss, use_reentrant=False), [lr, *grads])
    with rule_by_rule():
        assert_close(found, torch.autograd.grad(loss(), [lr, *grads]))


@pytest.mark.parametrize("name", CHAINS)
def test_the_backward_pass_may_run_while_tensors_are_saved_elsewhere(name):
    lr, params, grads = rate(), random(), random()

    def slopes():
        loss = sum(x.sin().sum() for x in two_steps(CHAINS[name](lr), params, grads))
        return torch.autograd.grad(loss, [lr, *grads])

    with torch.autograd.graph.save_on_cpu():
        found = slopes()
    with rule_by_rule():
        assert_close(found, slopes())


def test_an_update_that_no_rule_sees_is_passed_on_as_it_is(in_the_kernel):
    grads = random()
    updates, _ = once(gradrail.masked(sgd(0.5, 0.9), is_matrix), grads, False)
    assert updates[1] is grads[1]
    slopes = torch.autograd.grad(sum(x.sum() for x in updates), grads)
    assert [x.unique().tolist() for x in slopes] == [[-0.5], [1]]


def test_a_linear_step_saves_nothing():
    inputs = inner_loops.Inputs(SHAPES, batched=False)
    tx = sgd(0.1, 0.9, weight_decay=0.1)
    assert inputs.saved(lambda params, steps, _: two_steps(tx, params, steps[0])) == 0


def test_a_result_that_is_not_used_counts_as_having_a_zero_derivative(in_the_kernel):
    grads = [tensor([3.0]).requires_grad_(), tensor([4.0]).requires_grad_()]
    slopes = torch.autograd.grad(once(clip(1.0), grads, False)[0][0], grads)
    assert_close(slopes, (tensor([0.128]), tensor([-0.096])))


def test_a_detached_clip_keeps_the_derivative_of_a_clip_before_it(in_the_kernel):
    x = tensor([3.0, 4.0]).requires_grad_()
    clipped = once(chain(clip(1.0), clip(0.5, detach_scale=True)), x, False)[0]
    assert_close(torch.autograd.grad(clipped[0], x)[0], tensor([0.064, -0.048]))


@pytest.mark.parametrize("outer", ["func.grad", "autograd"])
@pytest.mark.parametrize("first", [0, 1, 2])
def test_an_outer_derivative_reaches_what_the_inner_one_does_not_follow(outer, first):
    def loss(lr, params, grads):
        return sum(x.sin().sum() for x in two_steps(CHAINS["adamw"](lr), params, grads))

    def total(*inputs):
        return sum(x.square().sum() for x in optree.tree_leaves(grad(loss, first)(*inputs)))

    def slopes():
        if outer == "autograd":
            return list(torch.autograd.grad(total(*inputs), optree.tree_leaves(inputs)))
        return optree.tree_leaves(grad(total, (0, 1, 2))(*inputs))

    inputs = rate(), random(), random()
    found = slopes()
    with rule_by_rule():
        assert_close(found, slopes())


def test_no_grad_around_torch_func_is_respected():
    lr = rate()
    slope = grad(lambda x: once(sgd(lr), x * x, False)[0].sum())
    assert torch.autograd.grad(slope(tensor(3.0)), lr)[0] == -6
    with torch.no_grad():
        assert not slope(tensor(3.0)).requires_grad


# Chains that are built anew


def test_chains_of_one_form_share_their_programs(taken):
    for value in (0.1, 0.2, 0.3):
        lr, x = rate(value), tensor([4.0], torch.float64).requires_grad_()
        closing_over = custom(lambda g, s, lr=lr: (g * lr, {}), fuse=True)
        updates, _ = once(chain(clip(value), closing_over, sgd(lr)), x, False)
        assert_close(torch.autograd.grad(updates, lr)[0], tensor(-2 * value**2, torch.float64))
    assert taken["programs"] == 2


@pytest.mark.parametrize("tx", [gradrail.accumulate(sgd(0.1), 2), sgd(lambda step: 0.1)])
def test_a_program_from_the_cpu_reads_no_state_on_another_device(taken, tx):
    for device in ("cpu", "meta"):
        assert once(tx, torch.ones(2, device=device), False)[0].device.type == device
    assert taken["evaluations"] == 1


SETTING = 1.0


def test_a_rule_that_differs_only_in_what_it_closes_over_gets_its_own_program(monkeypatch):
    for setting, factor in [(2.0, 1.0), (3.0, 1.0), (3.0, 5.0)]:
        monkeypatch.setitem(globals(), "SETTING", setting)
        tx = custom(lambda g, s, factor=factor: (g * SETTING * factor, {}), fuse=True)
        assert once(tx, tensor(1.0), False)[0] == setting * factor


@pytest.mark.parametrize(
    "masks", [([True, False], [False, True]), (is_matrix, lambda _, x: x.dim() < 2)]
)
def test_another_mask_or_option_is_never_served_by_the_same_program(masks):
    grads = [torch.ones(1, 1), torch.ones(1)]
    found = [once(gradrail.masked(gradrail.scale(2.0), mask), grads, False)[0] for mask in masks]
    assert [[x.item() for x in own] for own in found] == [[2, 1], [1, 2]]
    found = [once(gradrail.trace(0.5, ahead), tensor(1.0), False)[0] for ahead in (True, False)]
    assert found == [1.5, 1]


def test_a_shared_program_keeps_no_chain_and_no_graph_alive(taken):
    lr = rate() * 2
    for name in CHAINS:
        sum(x.sum() for x in two_steps(CHAINS[name](lr), random(), random())).backward(
            retain_graph=True
        )
    once(custom(lambda g, s, lr=lr: (g * lr, {}), fuse=True), random(), False)
    reference = weakref.ref(lr)
    del lr
    gc.collect()
    assert taken["programs"] > len(CHAINS)
    assert reference() is None
