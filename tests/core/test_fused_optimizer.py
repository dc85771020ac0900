"""The fused step: that it is taken, and that it gives what the rules give one by one."""

import collections
import functools
import re

import optree
import pytest
import torch
import torchopt

import gradrail
from gradrail import adam, adamw, chain, lion, rmsprop, sgd
from tests.conformance.subjects import converted, is_matrix, steps, tree
from tests.core.test_rule import custom
from tests.support import (
    DTYPES,
    INF,
    NAN,
    Operations,
    assert_close,
    assert_same,
    copy,
    rule_by_rule,
    tensor,
)

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
SCHEDULE = gradrail.warmup_cosine_schedule(0.1, 2, 9)
OPTIMIZERS = {
    "sgd": lambda: sgd(0.1),
    "momentum": lambda: sgd(0.1, 0.9, weight_decay=0.1),
    "nesterov": lambda: sgd(0.1, 0.9, nesterov=True),
    "adam": lambda: adam(0.1, weight_decay=0.1, eps_root=1e-4),
    "adamw": lambda: adamw(0.1, weight_decay=0.1),
    "rmsprop": lambda: rmsprop(weight_decay=0.1),
    "rmsprop with momentum": lambda: rmsprop(momentum=0.9),
    "lion": lambda: lion(0.1, weight_decay=0.1),
    "scheduled": lambda: adamw(
        SCHEDULE, (SCHEDULE, tensor(0.9)), weight_decay=lambda n: 1 / (n + 1)
    ),
    "masked": lambda: adamw(0.1, weight_decay=0.5, mask=is_matrix),
    "by leaf": lambda: lion({"bias": 0.5, "conv": SCHEDULE, "weight": tensor(0.1)}),
    "parts": lambda: chain(gradrail.scale_by_adam(), gradrail.scale(-0.1)),
}
BEFORE = {
    "nothing": [],
    "guard": [guard()],
    "clip": [clip(1.0, 1.0)],
    "both": [guard(max_consecutive=3), clip(1.0)],
    "scheduled": [guard(), clip(lambda step: 2.0 / (step + 1))],
    "quantile": [gradrail.skip_outliers(sigmas=INF, window=4), gradrail.clip_by_quantile(0.3)],
    "zscore": [gradrail.clip_by_zscore(warmup=2)],
    "two clips": [clip(2.0, 1.0), clip(1.0)],
    "value": [gradrail.clip_by_value(0.5)],
    "freeze": [clip(1.0), gradrail.freeze({"bias": False, "conv": True, "weight": False})],
}


def trained(tx, params, grads, method="step"):
    params, outputs = copy(params), []
    state = tx.init(params)
    for step in grads:
        if method == "step":
            params, state = tx.step(params, step, state)
        else:
            updates, state = tx.update(copy(step), state, params)
            outputs.append(updates)
    return params, outputs, state


def check(taken, make, params, grads, method="step", fused=None):
    ours = trained(make(), params, copy(grads), method)
    assert taken["steps"] == (len(grads) if fused is None else fused)
    with rule_by_rule():
        theirs = trained(make(), params, copy(grads), method)
    for a, b in zip(*map(optree.tree_leaves, (ours, theirs)), strict=True):
        eps = torch.finfo(a.dtype).eps if a.is_floating_point() else 0
        tolerance = 2 * eps if a.itemsize == 2 else 200 * eps
        assert_close(a, b, rtol=tolerance, atol=min(tolerance, 1e-4))


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_fuses_at_every_step(taken, name, dtype, method):
    grads = steps(dtype)
    grads[0]["weight"] = grads[2]["bias"] = None
    make = lambda: chain(guard(), clip(1.0), OPTIMIZERS[name]())  # noqa: E731
    check(taken, make, tree(0, dtype=dtype), grads, method)


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("name", BEFORE)
def test_it_fuses_behind_any_guard_and_clip(taken, name, method):
    make = lambda: chain(*BEFORE[name], adamw(0.1))  # noqa: E731
    check(taken, make, tree(0), steps(bad=False), method)


def test_it_fuses_where_native_is_asked_for_by_name(taken):
    make = lambda: chain(clip(1.0, backend="native"), adam(0.1, backend="native"))  # noqa: E731
    check(taken, make, tree(0), steps(bad=False))


def test_it_fuses_inside_accumulate_and_partition(taken):
    def make():
        parts = gradrail.partition({True: gradrail.muon(), False: adamw(0.1)}, is_matrix)
        return gradrail.accumulate(chain(guard(), clip(1.0), parts), 2)

    # Each of 8 calls adds to the mean. Each of 4 groups then runs the guard and the clip, AdamW,
    # and Muon as a stream of five kernels.
    check(taken, make, tree(0), steps(bad=False), fused=36)


@pytest.mark.parametrize("method", ["step", "update"])
def test_an_outlier_is_skipped_and_recorded_once(taken, method):
    make = lambda: chain(gradrail.skip_outliers(window=6), adamw(0.1))  # noqa: E731
    check(taken, make, tree(0), steps(bad=False), method)


Pair = collections.namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    "arrange",
    [
        lambda a, b: Pair(a, [b]),
        lambda a, b: collections.OrderedDict(z=a, a=(b, None)),
        lambda a, b: [a.double(), b.bfloat16(), torch.ones(0, 2), torch.ones(())],
        lambda a, b: [a.T, b.reshape(1, 3, 2, 2).to(memory_format=torch.channels_last)],
    ],
    ids=["named tuple", "ordered", "mixed", "permuted"],
)
def test_any_containers_dtypes_and_dense_layouts_fuse(taken, arrange):
    params, *grads = (arrange(torch.randn(3, 4), torch.randn(12)) for _ in range(4))
    check(taken, lambda: adamw(0.1), params, grads)


@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize(
    ("disguise", "fused"),
    [
        (lambda x: [x.T.contiguous().T, x.clone()], 1),
        (lambda x: [x.clone()] * 2, 1),
        (lambda x: [x.repeat(1, 2)[:, :3], x.clone()], 1),
        (lambda x: [torch._neg_view(-x), x.clone()], 1),
    ],
    ids=["transposed", "shared", "sliced", "negative view"],
)
def test_entries_are_paired_by_index_and_not_by_address(taken, disguise, fused, method):
    grad, tx, params = torch.randn(3, 3), sgd(1.0, 0.5), [torch.zeros(3, 3), torch.zeros(3, 3)]
    arguments = (params, disguise(grad)) if method == "step" else (disguise(grad),)
    assert_same(getattr(tx, method)(*arguments, tx.init(params))[0], [-grad, -grad])
    assert taken["steps"] == fused


def test_each_instruction_set_at_every_length(taken, simd):
    sizes = [*range(1, 35), 63, 64, 65, 8191, 8193]
    params, grads = ([torch.randn(n).to(x) for n in sizes for x in DTYPES] for _ in range(2))
    for name in ("sgd", "nesterov", "adamw", "rmsprop", "rmsprop with momentum", "lion"):
        taken.clear()
        check(taken, OPTIMIZERS[name], params, [grads])


@pytest.mark.parametrize("size", [300_001, 4_300_001])
def test_the_thread_count_changes_no_bit(request, size):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    params, *grads = ([torch.randn(size), torch.randn(999).bfloat16()] for _ in range(3))
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append(trained(chain(guard(), clip(1.0), adamw(0.1)), params, grads))
    assert_same(*results)
    wide = converted(torch.Tensor.double, [params, grads])
    expected = trained(chain(torchopt.clip_grad_norm(1.0), torchopt.adamw(0.1)), *wide)
    assert_close(results[0][0][0], expected[0][0].float(), rtol=0, atol=1e-3)


def test_a_factor_too_small_for_float32_is_applied_in_two_halves(taken):
    params, _, _ = trained(chain(clip(1e-10), sgd(1e10)), torch.zeros(2), [tensor([3e37, 4e37])])
    assert_close(params, tensor([-0.6, -0.8]))
    assert taken["steps"] == 1


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_a_guard_nan_and_inf_reach_the_parameters(dtype):
    tx, params = sgd(1.0, 0.5), torch.zeros(3, dtype=dtype)
    state = tx.init(params)
    trace = state["inner"][1]["moments"]["trace"]
    trace[2] = torch.tensor(2**31 - 1, dtype=torch.int32).view(torch.float32)  # CUDA's NaN
    tx.step(params, tensor([NAN, INF, 0], dtype), state)
    assert_same(params, tensor([NAN, -INF, NAN], dtype))


@pytest.mark.parametrize("method", ["step", "update"])
def test_it_runs_no_torch_operation_and_bumps_the_versions_of_what_it_writes(method):
    tx = chain(guard(), clip(1.0), adamw())
    params = [torch.nn.Parameter(torch.ones(2)) for _ in range(70)]
    grads, state = [torch.ones(2) for _ in params], tx.init(params)
    moments = optree.tree_leaves(state["inner"][0]["inner"]["inner"][1]["moments"])
    arguments = (params, grads, state) if method == "step" else (grads, state, params)
    getattr(tx, method)(*arguments)  # which traces it
    with Operations() as seen:
        getattr(tx, method)(*arguments)
    assert seen.names == []
    versions = [{x._version for x in tensors} for tensors in (params, grads, moments)]
    assert versions == ([{2}, {0}, {2}] if method == "step" else [{0}, {2}, {2}])


def test_moments_that_hold_a_graph_are_not_overwritten(taken):
    first, tx = tensor(1.0).requires_grad_(), gradrail.scale_by_rms(0.0, 0.0)
    _, state = tx.update(first, tx.init(first), inplace=False)
    assert tx.update(tensor(2.0), state)[0] == 1
    assert (state["moments"]["nu"], taken["steps"]) == (1, 0)


ONES = [torch.ones(2, 2)]


@pytest.mark.parametrize(
    ("params", "tx", "report"),
    [
        (ONES, chain(guard(), clip(1.0), adam(SCHEDULE)), "^fused: skip_nonfinite, .*; 2 passes$"),
        (ONES, chain(gradrail.clip_by_value(1.0), sgd(1.0)), "^fused: clip_by_value.*; 1 pass$"),
        (ONES * 2, gradrail.partition({0: adam(), 1: lion()}, [0, 1]), "^fused.*; 1 pass$"),
        (ONES, gradrail.muon(), "^fused: scale_by_muon, "),
        (ONES, chain(custom(lambda g, s: (g, {})), adam()), r"^partly.*custom \(.*fuse=True"),
        ([ONES[0].half()], gradrail.accumulate(adam(), 1), "^fused: accumulate, "),
        (ONES, torchopt.adam(), "^not fused.*not one of gradrail's"),
        (ONES, adam(backend="foreach"), "^fused: .*scale_by_learning_rate$"),
        (ONES, adam(backend="per_leaf"), "^not fused.*backend='per_leaf'"),
        (ONES, adam(tensor(1.0).requires_grad_()), "^not fused.*lr needs its derivative"),
        (ONES, adam(ONES), "^partly fused.*lr differs by element"),
        ([ONES[0].cfloat()], adam(), "^fused"),
        ([torch.ones(4)[::2]], adam(), "^fused"),
        ([ONES[0].to("meta")], adam(), r"^not fused.*tree\[0\].*meta has no such kernels"),
    ],
)
def test_the_report_says_whether_it_fuses_and_why_not(taken, params, tx, report):
    found = gradrail.backend_report(params, tx)["fusion"]
    assert re.search(report, found)
    params, tx = [x if x.dim() == 1 else x.clone() for x in params], chain(tx)
    tx.step(params, converted(torch.ones_like, params), tx.init(params))
    only_adds = "not one of" in found  # its updates are added to the parameters by a program
    assert bool(taken["steps"] + taken["on a device"] - only_adds) != found.startswith("not")
