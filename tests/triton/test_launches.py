"""What the host asks of the device, and what it does when the kernels let it down."""

import functools
from unittest import mock

import pytest
import torch

import gradrail
from benchmarks import kernels, tables
from gradrail import adamw, chain, sgd
from gradrail._program.operations import OPERATIONS
from gradrail._targets.triton import kernel, trial
from tests.accelerator import NoWaiting
from tests.support import NAN, ROOT, Operations, assert_close, assert_same, once, tensor
from tests.triton.device import in_triton

guard, clip = gradrail.skip_nonfinite, gradrail.clip_by_global_norm
count = functools.cache(kernels.count)
# The passes at the leaves' own width, and those over float32 moments.
PASSES = {
    "`clip_grad_norm_`": (3, 0),
    "the same, when nothing is clipped": (1, 0),
    "guard and clip": (3, 0),
    "`clip_by_value`": (2, 0),
    "`clip_by_zscore`": (3, 0),
    "`clip_by_leaf_norm`": (3, 0),
    "`clip_by_param_norm`": (4, 0),
    "guard, clip and `sgd` with momentum": (4, 2),
    "guard, clip and `lion`": (4, 2),
}


@pytest.mark.parametrize("name", kernels.CASES)
def test_a_step_is_four_launches_and_the_least_traffic(name):
    own, wide = PASSES.get(name, (4, 4))
    for dtype in tables.GPU_DTYPES.values():
        launches, moved = count(kernels.CASES[name], dtype)
        assert launches <= 4
        assert moved == own * dtype.itemsize + wide * 4


def test_the_manual_has_the_present_counts(monkeypatch):
    monkeypatch.setattr(kernels, "count", count)
    rows = [f"| {' | '.join(row.values())} |" for row in tables.triton_counts([])]
    assert "\n".join(rows) in (ROOT / "docs/accelerators.md").read_text(encoding="utf-8")


def test_the_launches_do_not_grow_with_the_leaves():
    prepare = kernels.CASES["`Optimizer` with groups, a mask and a schedule"]
    assert kernels.count(prepare, torch.float32, kernels.SHAPES * 8) == (4, 32)


def test_low_precision_adds_no_launch_and_moves_only_its_narrow_bytes():
    def count_with(**options):
        def prepare(params):
            return gradrail.optim.AdamW(params, max_grad_norm=1.0, **options).step

        return kernels.count(prepare, torch.bfloat16, [(32, 128)])

    launches, moved = count_with(weights="nearest")
    assert count_with() == (launches, moved)
    assert count_with(weights="compensated", moments=torch.bfloat16) == (launches, moved + 4 - 8)
    narrowest = count_with(weights="stochastic", moments="8bit")
    # Each entry's thread asks for its block's scale, although the cache serves most of them.
    assert narrowest == (launches, moved - 12 + 2 * (4 + 4 / 128))


def test_the_host_does_not_wait_and_autograd_hears_of_the_writes():
    params = [torch.ones(2, requires_grad=True)]
    with in_triton(), NoWaiting():
        tx = chain(guard(max_consecutive=5), clip(tensor(1.0)), adamw(lambda step: 1 / (step + 1)))
        state = tx.init(params)
        loss = params[0].square().sum()
        tx.step(params, [torch.ones(2)], state)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_table_is_sent_only_when_it_has_changed():
    weight, copies = torch.zeros(2), []
    weight.grad = torch.ones(2)
    with in_triton():
        for limit in (1.0, 1.0, 1.0, 2.0):
            with Operations() as seen:
                gradrail.clip_grad_value_([weight], limit)
            copies.append(seen.names.count("_to_copy"))
    assert copies[1:] == [0, 0, 1]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda b: guard(sgd(1.0), max_consecutive=0, backend=b),
            RuntimeError,
            "max_consecutive=0",
        ),
        (lambda b: clip(1.0, error_if_nonfinite=True, backend=b), RuntimeError, r"grads\[1\]"),
        (lambda b: sgd(lambda step: step - 1.0, backend=b), ValueError, "lr must be"),
    ],
)
@pytest.mark.parametrize("backend", ["triton", "foreach"])
def test_on_the_cpu_an_assert_is_the_usual_error_and_writes_nothing(make, error, message, backend):
    params, tx = [torch.zeros(1), torch.zeros(1)], make(backend)
    with pytest.raises(error, match=message):
        tx.step(params, [tensor([1.0]), tensor([NAN])], tx.init(params))
    assert_same(params, [torch.zeros(1), torch.zeros(1)])


@pytest.fixture(params=["{a} + {b}", "no_such_function({a})"], ids=["disagree", "failed"])
def broken(request, monkeypatch):
    monkeypatch.setitem(OPERATIONS, "mul", OPERATIONS["mul"]._replace(triton=request.param))
    monkeypatch.setattr(kernel, "_FAULTS", {})
    return "disagree" if "+" in request.param else "failed"


def test_broken_kernels_give_one_warning_and_foreach_takes_over_their_chain_alone(broken, taken):
    params = [torch.zeros(2)]
    with in_triton() as launched:
        with pytest.warns(UserWarning, match=f"{broken}.*'foreach' takes over") as caught:  # noqa: PT031
            for tx in [chain(clip(1.0), sgd(0.5))] * 2 + [chain(clip(1.0), sgd(0.5))]:
                tx.step(params, [tensor([3.0, 4.0])], tx.init(params))
        assert (len(caught), taken["on a device"]) == (1, 3)
        assert_close(params, [tensor([-0.9, -1.2])])
        launched.reset_mock()
        assert_close(once(gradrail.clip_by_value(1.0), params)[0], [tensor([-0.9, -1.0])])


@pytest.mark.filterwarnings("ignore:the Triton kernels")
@pytest.mark.parametrize("first", [gradrail.clip_by_param_norm, lambda: guard(clip(1.0))])
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_any_optimizer_with_broken_kernels_takes_the_cpus_steps(broken, first, name):
    def moved():
        weight = torch.eye(2, 3, requires_grad=True)
        optimizer = gradrail.Optimizer([weight], chain(first(), getattr(gradrail, name)(0.1)))
        for size in (1.0, 2.0):
            weight.grad = torch.arange(6.0).view(2, 3) - size
            optimizer.step()
        return weight

    with in_triton(is_certain=False):
        found = moved()
    assert_close(found, moved(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_lack_of_memory_in_a_trial_is_no_verdict(error, monkeypatch):
    monkeypatch.setattr(kernel, "_FAULTS", {})
    params, tx = [torch.zeros(2)], sgd(0.5)
    with in_triton() as launched:
        with mock.patch.object(trial, "agrees", side_effect=error):
            _, state = tx.step(params, [torch.ones(2)], tx.init(params))
        assert not launched.called
        tx.step(params, [torch.ones(2)], state)
    assert_same(params, [-torch.ones(2)])


def test_broken_kernels_that_were_asked_for_are_an_error_and_write_nothing(broken):
    params, tx = [torch.zeros(2)], sgd(0.5, backend="triton")
    with pytest.raises(RuntimeError, match=f"{broken}.*backend='auto'"):
        tx.step(params, [torch.ones(2)], tx.init(params))
    assert_same(params, [torch.zeros(2)])


def test_the_report_names_it_and_its_passes():
    with in_triton(is_certain=False):
        choice, fusion, _ = gradrail.backend_report(
            [torch.ones(2)], chain(clip(1.0), adamw())
        ).values()
    assert choice.startswith("triton")
    assert fusion.startswith("fused")
    assert fusion.endswith("2 passes")


@pytest.mark.parametrize("odd", [torch.ones(2).to_sparse(), torch.ones(2).cfloat()])
def test_by_name_it_refuses_a_leaf_that_it_cannot_serve(odd):
    with pytest.raises(RuntimeError, match=r"'triton' cannot serve updates\[1\].*'auto'"):
        once(sgd(1.0, backend="triton"), [torch.ones(2), odd])


def test_a_clip_by_unit_takes_a_few_words_of_scratch_for_each_unit():
    params = [torch.ones(300, 1)]
    with in_triton() as launched:
        tx = gradrail.clip_by_param_norm()
        tx.update([torch.ones(300, 1)], tx.init(params), params)
    runner, _, plan = launched.call_args.args
    # Two norms, their terms, and the two halves of a factor.
    assert runner.memory.arena.size + runner.memory.partials.size * plan.pieces <= 6 * 300 + 50
