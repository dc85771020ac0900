import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import gradrail
from tests.support import (
    DTYPES,
    Operations,
    assert_rounds_to,
    assert_same,
    copy,
    doubles,
    once,
    python,
    reference_clip,
    tensor,
)

CLIP = gradrail.clip_by_global_norm(1.0, backend="native")


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_batch_that_is_read_in_streams_matches_the_reference(dtype):
    sizes = [2**22, 32_767, 32_768, 32_769, 65_537 + 255, 131_071, 131_072 + 40_001]
    grads = [torch.randn(size).to(dtype) for size in sizes]
    for grad in grads:
        grad[-1] = 900  # a part of the norm that would be missed
    for p in (1.0, 2.0):
        clipped, _ = once(gradrail.clip_by_global_norm(50.0, p), copy(grads))
        assert_rounds_to(clipped, reference_clip(grads, 50.0, p))
    assert_same(once(gradrail.clip_by_value(9.0), copy(grads))[0], [x.clamp(-9, 9) for x in grads])


def large(dtype=torch.float64):
    return [torch.randn(size).to(dtype) for size in (300_001, 17, 500_000, 16_385)]


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_the_extension_is_built_and_chosen():
    (choice,) = gradrail.backend_report([torch.ones(2)]).values()
    assert choice.startswith("native")


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_instruction_set_matches_the_reference(simd, dtype):
    grads = large(dtype)
    for p in (1.0, 2.0, 3.0, torch.inf):
        clipped, _ = once(gradrail.clip_by_global_norm(2.0, p), grads, inplace=False)
        assert_rounds_to(clipped, reference_clip(grads, 2.0, p))
    clamped, _ = once(gradrail.clip_by_value(0.5), grads, inplace=False)
    assert_same(clamped, [grad.clamp(-0.5, 0.5) for grad in grads])
    x = grads[0].requires_grad_()
    (slope,) = torch.autograd.grad(once(CLIP, x)[0], x, torch.ones_like(x))
    unit = doubles(x) / doubles(x).norm()
    assert_rounds_to(slope, (1 - unit * unit.sum()) / doubles(x).norm())


@pytest.mark.parametrize(
    "tx", [CLIP, gradrail.clip_by_leaf_norm(1.0), gradrail.clip_by_param_norm()]
)
def test_results_do_not_depend_on_the_thread_count(threads, tx):
    grads, results = [*large(), torch.randn(700, 301, dtype=torch.float64)], []
    for count in (1, 2, 3, 7):
        threads(count)
        results.append(once(tx, copy(grads), params=grads))
    for result in results[1:]:
        assert_same(result, results[0])


@pytest.mark.skipif(not os.path.isdir("/proc/self/task"), reason="counts threads through /proc")
def test_it_starts_no_threads_beside_those_of_torch():
    grads = large()
    torch.randn(1 << 20).sum()
    before = set(os.listdir("/proc/self/task"))
    once(CLIP, grads)
    assert set(os.listdir("/proc/self/task")) <= before


def clip_after_fork():
    grads = [torch.ones(1 << 20), torch.ones(3 << 20)]
    once(CLIP, copy(grads))  # the parent's pool is now running

    def child():
        os._exit(once(CLIP, grads)[0][0][0].item() != 1 / 2048)

    worker = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    worker.start()
    worker.join(60)
    print(worker.exitcode)


def test_it_works_in_a_forked_worker():
    assert python("-c", f"import {__name__} as t; t.clip_after_fork()").strip() == "0"


def test_it_works_from_several_python_threads():
    trees = [large(torch.float32) for _ in range(4)]
    start = threading.Barrier(len(trees))

    def work(grads):
        start.wait()
        return [once(CLIP, copy(grads))[0] for _ in range(5)][-1]

    with ThreadPoolExecutor(len(trees)) as pool:
        for grads, result in zip(trees, pool.map(work, trees), strict=True):
            assert_rounds_to(result, reference_clip(grads, 1.0))


@pytest.mark.parametrize(
    "make", [gradrail.clip_by_global_norm, gradrail.clip_by_value, gradrail.clip_by_leaf_norm]
)
def test_it_writes_only_when_it_clips_and_tells_autograd(make):
    grad, weight = tensor([3.0, 4.0]), torch.ones(2, requires_grad=True)
    loss = (weight * grad).sum()
    once(make(100.0), [grad])
    loss.backward(retain_graph=True)
    once(make(1.0), [grad])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_dense_leaves_are_never_copied_in_place():
    buffer = torch.randn(64)
    image = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    grads = [buffer[:32], buffer[32:].view(4, 8).t(), image, torch.randn(3).bfloat16(), None]
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0))
    expected, state = reference_clip(grads, 1.0), tx.init(grads)
    tx.update(copy(grads), state)  # tracing copies the state
    with Operations() as seen:
        tx.update(grads, state)
    assert_rounds_to(grads, expected)
    assert not {"clone", "copy_", "cat", "mul", "mul_", "_foreach_mul_"} & set(seen.names)


def test_a_lazy_clone_does_not_write_through_to_its_source():
    source = tensor([3.0, 4.0])
    result, _ = once(CLIP, source._lazy_clone())
    assert_rounds_to([source, result], [tensor([3.0, 4.0]), tensor([0.6, 0.8])])


def test_without_the_extension_auto_falls_back_and_says_why():
    program = """
import sys, torch
sys.modules["gradrail._targets.native._kernels"] = None
import gradrail
tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0))
grads = [torch.tensor([3., 4.])]
print(tx.update(grads, tx.init(grads))[0], gradrail.backend_report(grads))
"""
    printed = python("-c", program)
    assert "tensor([0.6000, 0.8000])" in printed
    assert "foreach" in printed
    assert "install a C compiler" in printed
