import math

import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    FLOAT8,
    INF,
    NAN,
    assert_clipped_to,
    assert_rounds_to,
    assert_same,
    by_name_too,
    copy,
    once,
    reference_clip,
    reference_norm,
    run,
    tensor,
)

NORM = "clip_by_global_norm/norm"
HALF = math.sqrt(0.5)
EXTREMES = [
    (torch.float16, [48000, 64000], 1, 2, [0.6, 0.8]),
    (torch.float16, [3e4, 4e4], 1e-3, 2, [6e-4, 8e-4]),
    (torch.float32, [3e20, 4e20], 1, 2, [0.6, 0.8]),
    (torch.float32, [3e38, 3e38], 1, 2, [HALF, HALF]),
    (torch.float32, [3e38, 3e38], 1e-30, 2, [HALF * 1e-30] * 2),
    (torch.float32, [3e38, 3e38], 1, 1, [0.5, 0.5]),
    (torch.bfloat16, [3e38, 3e38], 1e-10, 2, [HALF * 1e-10] * 2),
    (torch.float32, [3e-25, 4e-25], 1e-25, 2, [6e-26, 8e-26]),
    (torch.float32, [3e-6, 4e-6], 1e-6, 2, [6e-7, 8e-7]),
    (torch.float32, [6, 8], 1, 50, [0.75, 1.0]),
    (torch.float32, [6, 8], 1, 5000, [0.75, 1.0]),
    (torch.float32, [6, 8], 1, "inf", [0.75, 1.0]),
    (torch.float32, [0, 0], 0, 2, [0, 0]),
    (torch.float32, [3, 4], 0, 2, [0, 0]),
    (torch.float64, [1.5e308, 1.5e308], 1, 2, [HALF, HALF]),
    (torch.float64, [1.5e308, 1.5e308], 1e-290, 1, [0.5e-290] * 2),
    (torch.float64, [3e-300, 4e-300], 1e-300, 2, [6e-301, 8e-301]),
]


@pytest.mark.parametrize(("dtype", "values", "max_norm", "p", "expected"), EXTREMES)
def test_finite_entries_clip_rightly_and_are_not_skipped(
    backend, inplace, dtype, values, max_norm, p, expected
):
    clip = gradrail.clip_by_global_norm(max_norm, p, error_if_nonfinite=True, backend=backend)
    tx = gradrail.skip_nonfinite(clip, backend=backend)
    result, metrics = once(tx, tensor(values, dtype), inplace)
    assert_clipped_to(result, tensor(expected, torch.float64), 2 * values[0] / (max_norm or INF))
    assert not metrics["skip_nonfinite/skipped"]


@pytest.mark.parametrize(
    ("make", "norm"),
    [
        (lambda: tensor([48000, 64000], torch.float16), 80000),
        (lambda: tensor([3e38, 3e38]), INF),
        (lambda: torch.ones(258, dtype=torch.bfloat16), math.sqrt(258)),
        (lambda: [torch.ones(1, dtype=torch.bfloat16) for _ in range(1000)], math.sqrt(1000)),
        (lambda: torch.full((2**24,), 0.1), 409.6),
    ],
)
def test_the_reported_norm_is_the_true_one_in_float32(backend, inplace, make, norm):
    _, metrics = once(gradrail.clip_by_global_norm(1.0, backend=backend), make(), inplace)
    assert metrics[NORM].dtype == torch.float32
    assert metrics[NORM].item() == pytest.approx(norm, rel=1e-7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_the_norm_of_1e8_entries_does_not_drift(backend, dtype):
    block = torch.randn(10**6).to(dtype)
    grad = block.repeat(100)
    for p in (1.0, 2.0):
        _, metrics = once(gradrail.clip_by_global_norm(INF, p, backend=backend), grad)
        expected = reference_norm(block, p) * 100 ** (1 / p)
        assert metrics[NORM].item() == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(("values", "limit"), [([0.3, 0.4], 0.5000005), ([3, 4], 5), ([3, 4], INF)])
def test_at_or_under_the_limit_the_bits_are_unchanged(backend, inplace, values, limit):
    result, metrics = once(
        gradrail.clip_by_global_norm(limit, backend=backend), tensor(values), inplace
    )
    assert_same(result, tensor(values))
    assert not metrics["clip_by_global_norm/clipped"]
    assert metrics["clip_by_global_norm/scale"] == 1


@pytest.mark.parametrize("dtype", [*FLOAT8, torch.complex32, torch.complex64, torch.complex128])
@pytest.mark.parametrize("p", [1.0, 2.0, INF])
@pytest.mark.parametrize("backend", ["auto", "foreach"])
def test_float8_and_complex_leaves_keep_their_dtype(backend, inplace, dtype, p):
    values = torch.randn(5, dtype=torch.complex64 if dtype.is_complex else torch.float32)
    grads = [(8 * values).to(dtype), tensor([3.0])]
    expected = reference_clip(grads, 4.0, p)
    result, _ = once(gradrail.clip_by_global_norm(4.0, p, backend=backend), grads, inplace)
    assert result[0].dtype == dtype
    assert_rounds_to(result, expected)


@pytest.mark.parametrize("p", [1.0, 2.0, INF])
@pytest.mark.parametrize(("dtype", "size"), [(torch.complex64, 3e38), (torch.complex128, 1.5e308)])
def test_a_modulus_beyond_the_range_still_clips(dtype, size, p):
    result, _ = once(gradrail.clip_by_global_norm(1.0, p), tensor([complex(size, size)], dtype))
    assert_rounds_to(result, tensor([complex(HALF, HALF)], torch.complex128))


@pytest.mark.parametrize("bad", [NAN, INF])
@by_name_too
def test_nonfinite_entries_pass_untouched_or_raise_by_name(backend, inplace, bad):
    grads = {"good": tensor([30.0, 40.0]), "bad": [tensor([bad, 9.0])]}
    before = copy(grads)
    result, metrics = once(gradrail.clip_by_global_norm(1.0, backend=backend), grads, inplace)
    assert_same([result, metrics[NORM]], [before, tensor(bad)])
    strict = gradrail.clip_by_global_norm(1.0, error_if_nonfinite=True, backend=backend)
    with pytest.raises(RuntimeError, match=r"non-finite.* in updates\['bad'\]\[0\]\. "):
        once(strict, grads, inplace)
    assert_same(grads, before)


def test_metrics_count_the_clipped_steps(backend, inplace):
    steps = [tensor([3.0, 4.0]), tensor([0.3, 0.4]), tensor([6.0, 8.0])]
    _, state = run(gradrail.clip_by_global_norm(1.0, backend=backend), steps[0], steps, inplace)
    found = {key.split("/")[1]: value.item() for key, value in gradrail.metrics(state).items()}
    assert found == {"norm": 10, "scale": pytest.approx(0.1), "clipped": True, "clipped_steps": 2}


@pytest.mark.parametrize(
    ("schedule", "limits"),
    [
        (torchopt.schedule.linear_schedule(3.0, 1.0, 2), [3, 2, 1]),
        (torchopt.schedule.exponential_decay(4.0, 0.5), [4, 2, 1]),
        (lambda step: 1.0 if step < 2 else 0.5, [1, 1, 0.5]),
    ],
)
def test_a_schedule_counts_applied_steps_from_zero(backend, inplace, schedule, limits):
    steps = [tensor([9.0]), tensor([NAN]), tensor([9.0]), tensor([9.0])]
    tx = gradrail.clip_by_global_norm(schedule, backend=backend)
    outputs, _ = run(tx, steps[0], steps, inplace)
    assert [outputs[i].item() for i in (0, 2, 3)] == pytest.approx(limits)


def test_a_tensor_threshold_is_read_at_each_step(backend, inplace):
    limit = tensor(1.0)
    tx = gradrail.clip_by_global_norm(limit, backend=backend)
    limit.fill_(2.0)
    assert_rounds_to(once(tx, tensor([3.0, 4.0]), inplace)[0], tensor([1.2, 1.6]))


@pytest.mark.parametrize("value", [-1.0, NAN, tensor(-1.0), tensor(NAN)])
@by_name_too
def test_a_bad_scheduled_value_raises_before_any_write(backend, value):
    grad = tensor([3.0, 4.0])
    with pytest.raises(ValueError, match="max_norm must be between 0 and inf"):
        once(gradrail.clip_by_global_norm(lambda step: value, backend=backend), grad)
    assert grad.tolist() == [3, 4]


def test_torchopts_name_gives_torchopts_result():
    grads = [torch.randn(5), torch.randn(2, 3)]
    theirs, _ = once(torchopt.clip_grad_norm(1.0, 3.0), grads, inplace=False)
    torch.testing.assert_close(once(gradrail.clip_grad_norm(1.0, 3.0), grads)[0], theirs)
