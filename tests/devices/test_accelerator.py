"""CUDA's route without Triton, with real values on the CPU. The `backend` fixture runs it too."""

import optree
import pytest
import torch

import gradrail
from gradrail import adamw, chain, sgd
from gradrail._targets.foreach import entries, parts
from tests.accelerator import NoWaiting, pretending
from tests.conformance.subjects import FACTORIES, build, converted, steps, tree
from tests.core.test_fused_optimizer import BEFORE, OPTIMIZERS, trained
from tests.core.test_rule import custom
from tests.support import (
    DTYPES,
    NAN,
    Operations,
    assert_close,
    assert_rounds_to,
    assert_same,
    copy,
    doubles,
    once,
    reference_clip,
    rule_by_rule,
    run,
    tensor,
)

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
OPTIMIZERS = {
    **OPTIMIZERS,
    "coupled": lambda: gradrail.adam(0.1, weight_decay=0.1),
    "both decays": lambda: chain(gradrail.add_decayed_weights(0.2), adamw(0.1, weight_decay=0.1)),
    "scheduled rate": lambda: adamw(gradrail.linear_schedule(0.1, 0.0, 9)),
    "scheduled decay": lambda: adamw(0.1, weight_decay=lambda step: 1 / (step + 1)),
    "scheduled momentum": lambda: sgd(0.1, lambda step: step / 10, nesterov=True),
    "trace of 0": lambda: chain(gradrail.trace(0.0), gradrail.scale(-0.1)),
    "rmsprop without eps": lambda: gradrail.rmsprop(eps=0.0, momentum=0.5),
}


def beside_float64(make, params, grads, method="step"):
    """Checks a run on the accelerator's route against the rules one by one, in float64."""
    with pretending(), NoWaiting():
        ours = trained(make(), params, copy(grads), method)
    with rule_by_rule():
        theirs = trained(make(), *converted(doubles, [params, grads]), method)
    eps = max(torch.finfo(x.dtype).eps for x in optree.tree_leaves(params))
    tolerance = 4 * eps if eps > 1e-4 else 400 * eps
    ours, theirs = converted(doubles, [ours, theirs])
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    if eps > 1e-4:
        # In half precision a whole update can be below that atol, so each is held to its own size.
        for update, wanted in zip(*map(optree.tree_leaves, (ours[1], theirs[1])), strict=True):
            assert (update - wanted).norm() <= tolerance * wanted.norm()


# SOAP waits in the steps that set up or refine its bases.
@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "soap"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_rule_makes_the_host_wait(accelerator, name, inplace, dtype):
    tx, params, grads = build(name), tree(0, dtype=dtype), steps(dtype)[3:5]
    grads[0]["weight"] = None
    with NoWaiting():
        outputs, state = run(tx, params, grads, inplace)
        gradrail.metrics(state)
    assert outputs[0]["bias"].dtype == dtype


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_matches_float64(taken, name, dtype, method):
    grads = steps(dtype)
    grads[0]["weight"] = grads[2]["bias"] = None
    make = lambda: chain(guard(), clip(1.0), OPTIMIZERS[name]())  # noqa: E731
    beside_float64(make, tree(0, dtype=dtype), grads, method)
    assert taken["on a device"] == len(grads)
    with pretending():
        report = gradrail.backend_report(tree(0, dtype=dtype), make())["fusion"]
    assert report.startswith("fused: skip_nonfinite")


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("name", BEFORE)
def test_it_fuses_behind_any_guard_and_clip(taken, name, method):
    beside_float64(lambda: chain(*BEFORE[name], adamw(0.1)), tree(0), steps(bad=False), method)
    assert taken["on a device"] == 8


def test_it_fuses_inside_accumulate_and_partition_and_when_forced(taken):
    def make():
        parts = {True: sgd(0.1, 0.9, backend="foreach"), False: adamw(0.1)}
        inner = chain(guard(), clip(1.0), gradrail.partition(parts, [True, False]))
        return gradrail.accumulate(inner, 2)

    params, *grads = ([x["weight"], x["bias"]] for x in (tree(0), *steps()))
    beside_float64(make, params, grads)
    assert taken["on a device"] == 8


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_run_with_bad_steps_has_the_bits_of_the_clean_one(accelerator, name, dtype):
    def result(grads):
        tx = chain(guard(), clip(1.0), OPTIMIZERS[name]())
        params, _, state = trained(tx, tree(0, dtype=dtype), copy(grads))
        return params, state["inner"][0]["inner"]

    dirty = steps(dtype)
    assert_same(result([dirty[4], *dirty]), result(dirty[:4] + dirty[5:]))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: [a.double(), b.bfloat16(), torch.ones(0, 2), torch.ones(())],
        lambda a, b: [a.T, b.reshape(1, 3, 2, 2).to(memory_format=torch.channels_last)],
        lambda a, b: [a, b.cfloat()],
    ],
    ids=["mixed", "permuted", "complex"],
)
def test_any_dtypes_and_dense_layouts_step_rightly(taken, arrange):
    params, *grads = (arrange(torch.randn(3, 4), torch.randn(12)) for _ in range(3))
    beside_float64(lambda: chain(guard(), clip(1.0), adamw(0.1)), params, grads)
    assert taken["on a device"] == 2


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize(
    "disguise",
    [
        lambda x: [x.T.contiguous().T, x.clone()],
        lambda x: [x.clone()] * 2,
        lambda x: [x.repeat(1, 2)[:, :3], x.clone()],
        lambda x: [torch._neg_view(-x), x.clone()],
    ],
    ids=["transposed", "shared", "sliced", "negative view"],
)
def test_entries_are_paired_by_index_and_not_by_address(accelerator, disguise, method):
    grad, tx, params = torch.randn(3, 3), sgd(1.0, 0.5), [torch.zeros(3, 3), torch.zeros(3, 3)]
    arguments = (params, disguise(grad)) if method == "step" else (disguise(grad),)
    with NoWaiting():
        results, _ = getattr(tx, method)(*arguments, tx.init(params))
    assert_same(results, [-grad, -grad])


def test_a_tied_parameter_steps_once_and_a_gradient_may_be_the_parameter(accelerator):
    tied, own, tx = tensor([1.0]), tensor([4.0]), chain(clip(2.5), sgd(1.0))
    params = [tied, tied, own]
    tx.step(params, [tensor([3.0]), tensor([3.0]), own], tx.init(params))
    assert_close(params, [tensor([-0.5]), tensor([-0.5]), tensor([2.0])])


def test_a_skip_reaches_the_programs_after_a_barrier(taken):
    def make():
        watch = custom(lambda grads, state: (grads, {}))
        return chain(guard(), clip(1.0), watch, adamw(0.1), watch, gradrail.trace(0.5))

    beside_float64(make, tree(0), steps())
    assert taken["on a device"] == 3 * len(steps())


def test_half_precision_is_widened_in_bounded_parts(monkeypatch):
    monkeypatch.setattr(parts, "MOST_WIDENED", 7)
    copies, sizes = entries.copies, []

    def watched(tensors, dtype):
        sizes.append(sum(x.numel() for x in tensors))
        return copies(tensors, dtype)

    monkeypatch.setattr(entries, "copies", watched)
    grads = steps(torch.float16)
    grads[0]["weight"] = None
    make = lambda: chain(guard(), clip(1.0), adamw(0.1))  # noqa: E731
    beside_float64(make, tree(0, dtype=torch.float16), grads)
    assert 0 < max(sizes) <= 7


@pytest.mark.parametrize("name", ["adamw", "momentum", "lion"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_step_bumps_the_versions_of_what_it_writes(accelerator, name, dtype):
    tx, params = chain(clip(1.0), OPTIMIZERS[name]()), [torch.ones(2, dtype=dtype).requires_grad_()]
    state = tx.init(params)
    written = [*params, *(x for x in optree.tree_leaves(state) if x.shape == (2,))]
    tx.step(params, [torch.ones(2, dtype=dtype)], state)
    assert all(x._version for x in written)


@pytest.mark.parametrize("rule", ["limit", "rate"])
def test_a_hyperparameter_keeps_its_derivative_in_place(accelerator, rule):
    given = {"limit": 1.0, "rate": 1.0, rule: tensor(2.0).requires_grad_()}
    tx, params = chain(clip(given["limit"]), sgd(given["rate"])), [torch.zeros(2)]
    moved, _ = tx.step(params, [tensor([3.0, 4.0])], tx.init(params))
    assert_close(torch.autograd.grad(moved[0].sum(), given[rule])[0], tensor(-1.4))


# What is traded


@pytest.mark.parametrize("limit", [0.999, 0.7, 1e-3, 1e-20])
def test_a_bf16_factor_is_rounded_toward_zero(accelerator, limit):
    result, _ = once(clip(limit), tensor([1.0], torch.bfloat16))
    assert limit * (1 - 2**-7) < result.item() <= limit


def test_an_fp16_factor_keeps_its_range(accelerator, inplace):
    grad = torch.full((10_000,), 6e4, dtype=torch.float16)
    assert_rounds_to(once(clip(0.01), grad.clone(), inplace)[0], reference_clip(grad, 0.01), ulps=1)


@pytest.mark.parametrize(
    "make", [clip, gradrail.clip_by_leaf_norm, lambda x: chain(clip(x), sgd(1.0))]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_beyond_a_ratio_of_1e38_a_clip_may_fall_short_but_never_exceeds(accelerator, make, dtype):
    for limit in torch.logspace(-9, 0, 60).tolist():
        tx, params = make(limit), torch.zeros(1, dtype=dtype)
        moved, _ = tx.step(params, tensor([3e38], dtype), tx.init(params))
        assert abs(moved.item()) <= limit * (1 + torch.finfo(dtype).eps)


def test_a_value_clip_reports_only_on_leaves_without_nan(accelerator):
    flags = [
        once(gradrail.clip_by_value(1.0), grads)[1]["clip_by_value/clipped"].item()
        for grads in ([tensor([NAN, 5.0])], [tensor([NAN]), tensor([5.0])])
    ]
    assert flags == [False, True]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_leaf_with_gaps_is_copied_so_that_the_others_keep_their_one_launch(accelerator, dtype):
    grads = [torch.randn(4, 6).to(dtype)[:, ::2], torch.randn(3).to(dtype)]
    expected = reference_clip(grads, 0.1)
    with Operations() as seen:
        result, _ = once(clip(0.1), grads)
    assert result[0] is grads[0]
    assert_rounds_to(result, expected)
    assert "clone" in seen.names


@pytest.mark.parametrize("make", [gradrail.adamw, lambda lr: gradrail.sgd(lr, 0.9)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 2])
def test_an_empty_leaf_with_other_strides_is_left_alone(accelerator, make, dtype, count):
    params = [torch.zeros(3, 0, dtype=dtype), torch.zeros(1, dtype=dtype)][:count]
    grads = [torch.empty_strided((3, 0), (1, 3), dtype=dtype), torch.ones(1, dtype=dtype)][:count]
    tx = make(0.5)
    state = tx.init(params)
    with NoWaiting():
        tx.step(params, grads, state)
    assert_close(params, [torch.zeros(3, 0).to(dtype), tensor([-0.5], dtype)][:count])


# Each fails on a state of ones. With it are its state and its value.
ON_REAL_VALUES = {
    "inverse": (lambda x: torch.linalg.inv(x).sum(), torch.eye(2) * 4, 0.5),
    "factor": (lambda x: torch.linalg.cholesky(x).trace(), torch.eye(2) * 4, 4.0),
    "gather": (lambda k: (k + 3.0).gather(0, k).sum(), torch.tensor([0]), 3.0),
    "index": (lambda k: (k + 3.0)[k * 2].sum(), torch.tensor([0, 0]), 6.0),
    "remainder": (lambda k: 7 % (k - 1), torch.tensor(5), 3.0),
}


def on_real_values(name):
    function, first, value = ON_REAL_VALUES[name]

    def apply(grads, state):
        return grads * function(state["_x"]), {}

    return custom(apply, lambda params: {"_x": first}, fuse=True), value


@pytest.mark.parametrize("name", ON_REAL_VALUES)
def test_a_fused_formula_may_need_the_real_values_of_its_state(accelerator, taken, name):
    tx, factor = on_real_values(name)
    assert_close(once(tx, [torch.ones(2)])[0], [torch.full((2,), factor)])
    assert taken["on a device"] == 1
