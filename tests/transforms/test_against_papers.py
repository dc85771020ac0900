"""The adaptive rules against plain NumPy statements of their formulas, over a long rough run."""

import numpy as np
import pytest
import torch

import gradrail
from tests.support import INF, NAN, assert_close, run, tensor


def rough_run(steps=250):
    generator = np.random.default_rng(0)
    for step in range(steps):
        size = 0.15 * (1 + np.sin(step / 40) / 2) * (50 if generator.random() < 0.04 else 1)
        grads = [size * generator.normal(size=shape) for shape in [(3, 4), (5,), (2, 2, 2)]]
        if step in (0, 7) or generator.random() < 0.04:
            grads[1][2] = NAN if step % 2 else INF
        yield grads


def norm_of(grads):
    return np.sqrt(sum((grad**2).sum() for grad in grads))


def shrunk(grads, limit):
    return [grad * min(1, limit / norm_of(grads)) for grad in grads]


def autoclip(quantile, window):
    history = []

    def step(grads):
        history.append(norm_of(grads))
        return shrunk(grads, np.quantile(history[-window:], quantile))

    return step


def zclip(threshold, decay, warmup, max_norm):
    seen, mean, variance = [], 0.0, 0.0

    def step(grads):
        nonlocal mean, variance
        target = norm_of(grads)
        if len(seen) < warmup:
            seen.append(target)
            mean, variance = np.mean(seen), np.var(seen)
        else:
            z = (target - mean) / (np.sqrt(variance) + 1e-6)
            if z > threshold:
                target = mean + threshold**2 * np.sqrt(variance) / z
            mean = decay * mean + (1 - decay) * target
            variance = decay * variance + (1 - decay) * (target - mean) ** 2
        return shrunk(grads, min(target, max_norm))

    return step


def adagc(ratio, decay, warmup, max_norm):
    count, gamma = 0, np.inf

    def step(grads):
        nonlocal count, gamma
        count += 1
        if count <= warmup:
            grads = shrunk(grads, max_norm)
            gamma = np.minimum(gamma, [norm_of([grad]) for grad in grads])
        else:
            grads = [shrunk([g], ratio * limit)[0] for g, limit in zip(grads, gamma, strict=True)]
            gamma = decay * gamma + (1 - decay) * np.array([norm_of([grad]) for grad in grads])
        return grads

    return step


def olmo_skip(sigmas, window):
    history = []

    def step(grads):
        recent = history[-window:]
        history.append(norm_of(grads))
        ready = len(recent) >= window // 2
        spike = ready and history[-1] - np.mean(recent) > sigmas * np.std(recent, ddof=1)
        return [np.zeros_like(grad) for grad in grads] if spike else grads

    return step


@pytest.mark.parametrize(
    ("factory", "formula", "arguments"),
    [
        (gradrail.clip_by_quantile, autoclip, {"quantile": 0.1, "window": 1000}),
        (gradrail.clip_by_quantile, autoclip, {"quantile": 0.75, "window": 30}),
        (gradrail.clip_by_quantile, autoclip, {"quantile": 0.0, "window": 5}),
        (
            gradrail.clip_by_zscore,
            zclip,
            {"threshold": 2.5, "decay": 0.97, "warmup": 25, "max_norm": 1},
        ),
        (
            gradrail.clip_by_zscore,
            zclip,
            {"threshold": 1, "decay": 0.9, "warmup": 3, "max_norm": INF},
        ),
        (
            gradrail.clip_by_leaf_ema,
            adagc,
            {"ratio": 1.04, "decay": 0.99, "warmup": 100, "max_norm": 1},
        ),
        (
            gradrail.clip_by_leaf_ema,
            adagc,
            {"ratio": 2, "decay": 0.5, "warmup": 2, "max_norm": 0.3},
        ),
        (gradrail.skip_outliers, olmo_skip, {"sigmas": 2, "window": 128}),
        (gradrail.skip_outliers, olmo_skip, {"sigmas": 6, "window": 11}),
    ],
)
@pytest.mark.parametrize(
    ("route", "inplace"),
    [("auto", True), ("auto", False), ("per_leaf", False), ("accelerator", True)],
    indirect=["route"],
)
def test_a_rule_follows_its_formula(route, inplace, factory, formula, arguments):
    step, steps, expected, changed = formula(**arguments), [], [], 0
    for grads in rough_run():
        if np.isfinite(norm_of(grads)):
            wanted = step(grads)
            changed += norm_of(wanted) < norm_of(grads)
        else:
            skips = factory is gradrail.skip_outliers
            wanted = [np.zeros_like(grad) for grad in grads] if skips else grads
        steps.append([torch.from_numpy(grad) for grad in grads])
        expected.append([torch.from_numpy(grad) for grad in wanted])
    assert changed > 5
    outputs, _ = run(factory(**arguments, backend=route), steps[0], steps, inplace)
    assert_close(outputs, expected, rtol=1e-9, atol=0)


@pytest.mark.parametrize("factory", [gradrail.clip_by_leaf_ema, gradrail.clip_by_zscore])
def test_zeros_throughout_the_warmup_do_not_freeze_the_updates(backend, factory):
    steps = [tensor([0.0])] * 3 + [tensor([0.5])] * 200
    outputs, _ = run(factory(warmup=3, backend=backend), steps[0], steps)
    assert outputs[3] > 0
    assert outputs[-1] > 0.01


def test_a_leaf_keeps_its_average_while_it_is_none(backend):
    half, spike = tensor([0.5]), tensor([9.0])
    steps = [[half, half], *[[half, None]] * 5, [half, spike]]
    outputs, _ = run(
        gradrail.clip_by_leaf_ema(2.0, decay=0.5, warmup=1, backend=backend), steps[0], steps
    )
    assert outputs[-1][1].item() == pytest.approx(1.0)


def test_a_leaf_clipped_for_long_enough_starts_its_average_again(backend):
    sizes = [1, 50, 50, 1, 50, 50, NAN, 0, 50, 50, 60, 900]
    steps = [[tensor([size]), tensor([1.0])] for size in sizes]
    options = {"decay": 1.0, "warmup": 0, "max_norm": 100.0, "backend": backend}
    outputs, _ = run(gradrail.clip_by_leaf_ema(2.0, restart_after=3, **options), steps[0], steps)
    wanted = tensor([1, 2, 2, 1, 2, 2, NAN, 0, 2, 50, 60, 100])
    assert_close(torch.cat([first for first, _ in outputs]), wanted)


def test_restarting_frees_the_factor_of_lora_that_starts_without_a_gradient():
    def share_kept(**options):
        torch.manual_seed(0)
        a, b = (0.1 * torch.randn(2, 8)).requires_grad_(), torch.zeros(8, 2, requires_grad=True)
        target, optimizer = torch.randn(8, 8), torch.optim.Adam([a, b], 1e-3)
        gradrail.attach(optimizer, gradrail.clip_by_leaf_ema(**options))
        for _ in range(150):
            optimizer.zero_grad()
            (b @ a - target).square().mean().backward()
            before = a.grad.norm()
            optimizer.step()
        return a.grad.norm() / before

    assert share_kept() < 0.01
    assert share_kept(restart_after=10) > 0.8


def test_a_lasting_rise_is_not_skipped_for_ever(way):
    steps = [tensor([1.0])] * 128 + [tensor([100.0])] * 30
    outputs, state = run(gradrail.skip_outliers(backend=way), steps[0], steps)
    assert (outputs[127], outputs[128], outputs[-1]) == (1, 0, 100)
    assert 0 < gradrail.metrics(state)["skip_outliers/skipped_steps"] < 10


@pytest.mark.parametrize(
    "factory",
    [
        gradrail.clip_by_quantile,
        gradrail.clip_by_zscore,
        gradrail.clip_by_leaf_ema,
        gradrail.skip_outliers,
    ],
)
def test_norms_at_the_end_of_the_range_leave_the_statistics_finite(backend, factory):
    steps = [tensor([size, size], torch.float64) for size in (1, 1e200, 1.5e308, NAN, 1)]
    outputs, state = run(factory(backend=backend), steps[0], steps)
    memory = [x for key, x in state[factory.__name__].items() if key.startswith("_")]
    assert all(x.isfinite().all() for x in memory)
    assert outputs[-1].gt(0).all()
