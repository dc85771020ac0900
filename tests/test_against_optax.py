"""The rules that optax also has, against optax itself."""

import jax
import numpy as np
import optax
import optree
import pytest
import torch
import torchopt

import gradrail
from tests.support import assert_close, copy, poisoned, random_like, run

jax.config.update("jax_enable_x64", True)
pytestmark = pytest.mark.slow


@pytest.fixture
def params():
    shapes = {"bias": (5,), "conv": (4, 3, 2, 2), "dense": (5, 3), "gain": ()}
    return {name: torch.randn(shape, dtype=torch.float64) for name, shape in shapes.items()}


@pytest.fixture
def steps(params):
    return [random_like(params, scale) for scale in (1, 0.01, 30, 1, 0.1, 1, 5, 1)]


def run_optax(tx, params, steps):
    """Runs optax with the output axis last, as it expects."""

    def to_jax(tree):
        return optree.tree_map(lambda x: x.movedim(0, -1).numpy(), tree)

    def to_torch(tree):
        return optree.tree_map(lambda x: torch.tensor(np.asarray(x)).movedim(-1, 0), tree)

    state, outputs = tx.init(to_jax(params)), []
    update = jax.jit(tx.update)
    for grads in steps:
        updates, state = update(to_jax(grads), state, to_jax(params))
        outputs.append(to_torch(updates))
    return outputs


MASK = {"bias": False, "conv": True, "dense": True, "gain": False}
PAIRS = {
    "global_norm": lambda **k: (
        gradrail.clip_by_global_norm(1.0, **k),
        optax.clip_by_global_norm(1.0),
    ),
    "value": lambda **k: (gradrail.clip_by_value(0.5, **k), optax.clip(0.5)),
    "block_rms": lambda **k: (gradrail.clip_by_leaf_rms(0.5, **k), optax.clip_by_block_rms(0.5)),
    "agc": lambda **k: (gradrail.clip_by_param_norm(0.3, **k), optax.adaptive_grad_clip(0.3)),
    "masked": lambda **k: (
        gradrail.masked(
            gradrail.chain(gradrail.clip_by_global_norm(1.0, **k), torchopt.sgd(0.1, 0.9)), MASK
        ),
        optax.masked(optax.chain(optax.clip_by_global_norm(1.0), optax.sgd(0.1, 0.9)), MASK),
    ),
    "partition": lambda **k: (
        gradrail.partition(
            {True: gradrail.clip_by_value(0.5, **k), False: torchopt.sgd(0.1)}, MASK
        ),
        optax.partition({True: optax.clip(0.5), False: optax.sgd(0.1)}, MASK),
    ),
    "multi_steps": lambda **k: (
        gradrail.accumulate(torchopt.sgd(0.1, 0.9), 3, **k),
        optax.MultiSteps(optax.sgd(0.1, 0.9), 3, accumulator_dtype=np.float64),
    ),
    "scheduled_multi_steps": lambda **k: (
        gradrail.accumulate(torchopt.sgd(0.1, 0.9), lambda step: step + 1, **k),
        optax.MultiSteps(optax.sgd(0.1, 0.9), lambda step: step + 1, accumulator_dtype=np.float64),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_rule_matches_its_namesake(route, params, steps, name):
    ours, theirs = PAIRS[name](backend=route)
    expected = run_optax(theirs, params, steps)
    for inplace in (True, False):
        assert_close(run(ours, params, steps, inplace)[0], expected, rtol=1e-10, atol=1e-14)


def test_the_guard_matches_apply_if_finite(route, inplace, params, steps):
    steps[0], steps[3], steps[4] = (
        poisoned(steps[0]),
        poisoned(steps[3], torch.inf),
        poisoned(steps[4]),
    )
    ours = gradrail.skip_nonfinite(torchopt.sgd(0.1, 0.9), backend=route)
    expected = run_optax(optax.apply_if_finite(optax.sgd(0.1, 0.9), 99), params, steps)
    assert_close(run(ours, params, steps, inplace)[0], expected, rtol=1e-10, atol=1e-14)


def test_per_example_clipping_matches_per_example_global_norm_clip(backend, inplace, params, steps):
    grads = [torch.stack([step[name] for step in steps]) for name in params]
    sums, clipped = optax.per_example_global_norm_clip([grad.numpy() for grad in grads], 2.0)
    tx = gradrail.clip_per_example(2.0, reduce="sum", backend=backend)
    (result,), state = run(tx, list(params.values()), [grads], inplace)
    assert_close(result, [torch.tensor(np.asarray(x)) for x in sums], rtol=1e-10, atol=1e-12)
    assert gradrail.metrics(state)["clip_per_example/clipped_examples"] == int(clipped)


def decays(path, leaf):
    return path[0] != "bias"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gradrail.trace(0.9), optax.trace(0.9)),
        (gradrail.trace(0.5, nesterov=True), optax.trace(0.5, nesterov=True)),
        (gradrail.scale_by_adam(), optax.scale_by_adam()),
        (gradrail.scale_by_adam(0.5, 0.9, 0.1, 0.2), optax.scale_by_adam(0.5, 0.9, 0.1, 0.2)),
        (gradrail.scale_by_rms(), optax.scale_by_rms(eps_in_sqrt=False)),
        (gradrail.scale_by_lion(), optax.scale_by_lion()),
        (gradrail.add_decayed_weights(0.3), optax.add_decayed_weights(0.3)),
        (gradrail.ema(0.9), optax.ema(0.9)),
        (gradrail.ema(0.5, debias=False), optax.ema(0.5, debias=False)),
        (gradrail.identity(), optax.identity()),
        (gradrail.set_to_zero(), optax.set_to_zero()),
        (gradrail.scale_by_trust_ratio(), optax.scale_by_trust_ratio()),
        (gradrail.scale_by_trust_ratio(2.0, 0.5, 0.1), optax.scale_by_trust_ratio(2.0, 0.5, 0.1)),
        (gradrail.scale(-2.5), optax.scale(-2.5)),
        (
            gradrail.scale_by_learning_rate(gradrail.linear_schedule(1.0, 0.0, 128)),
            optax.scale_by_learning_rate(optax.linear_schedule(1.0, 0.0, 128)),
        ),
        (
            gradrail.lion(0.01, weight_decay=0.3, mask=decays),
            optax.lion(0.01, weight_decay=0.3, mask=lambda tree: {k: k != "bias" for k in tree}),
        ),
    ],
    ids=lambda tx: repr(tx).split("(")[0],
)
def test_the_parts_and_lion_equal_optaxs_over_200_steps(ours, theirs, params):
    steps = [random_like(params, 10.0 ** (step % 5 - 2)) for step in range(200)]
    expected = run_optax(theirs, params, steps)
    for inplace in (True, False):
        assert_close(run(ours, params, steps, inplace)[0], expected, rtol=1e-9, atol=1e-12)


RISING = gradrail.linear_schedule(0.25, 1.0, 64), optax.linear_schedule(0.25, 1.0, 64)
NUMBERS = {"betas": (0.5, 0.75), "eps": 0.01, "weight_decay": 0.1}
OPTIMIZERS = [
    ("lamb", {"lr": 0.01}),
    ("lamb", {"lr": 0.3, "eps_root": 0.1, "mask": MASK, **NUMBERS}),
    ("lars", {"lr": 1.0}),
    ("lars", {"lr": RISING, "trust_coefficient": 0.1, "eps": 0.1, "nesterov": True}),
    ("lars", {"lr": 0.1, "weight_decay": 0.1, "weight_decay_mask": MASK, "trust_ratio_mask": MASK}),
    ("ademamix", {"lr": 0.01}),
    ("ademamix", {**NUMBERS, "lr": 0.01, "betas": (0.5, 0.75, RISING), "alpha": RISING}),
    ("ademamix", {"lr": 0.01, "eps_root": 0.1, "weight_decay": 0.1, "mask": MASK}),
    ("adopt", {"lr": 0.01}),
    ("adopt", {"lr": 0.1, "betas": (0.5, 0.75), "eps": 0.5, "nesterov": True}),
    ("adopt", {"lr": 0.01, "use_clipping": False}),
    ("adopt", {"lr": 0.01, "clip_value_fn": lambda count: count / 32}),
    ("prodigy", {}),
    ("prodigy", {"lr": RISING, "beta3": 0.5, "estim_lr0": 0.01, "estim_lr_coef": 0.5, **NUMBERS}),
    ("prodigy", {"lr": 0.5, "safeguard_warmup": True, "weight_decay_mask": MASK, **NUMBERS}),
    ("schedule_free_adamw", {}),
    ("schedule_free_adamw", {"lr": 0.125, "weight_lr_power": 1.0, **NUMBERS}),
]


def both(name, options):
    """Our optimizer and optax's, each with its own schedules and names for the arguments."""
    ours, theirs = (
        optree.tree_map(
            lambda x, i=i: x[i] if x is RISING else x, options, is_leaf=lambda x: x is RISING
        )
        for i in range(2)
    )
    if "lr" in theirs:
        theirs["learning_rate"] = theirs.pop("lr")
    if name != "prodigy":
        theirs |= dict(zip(["b1", "b2", "b3"], theirs.pop("betas", ()), strict=False))
    peer = getattr(optax if name in ("lamb", "lars") else optax.contrib, name)
    return getattr(gradrail, name)(**ours), peer(**theirs)


@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
def test_an_optimizer_follows_optaxs_down_a_noisy_bowl(name, options, params):
    ours, theirs = both(name, options)
    params["gain"].zero_()
    noises = [random_like(params) for _ in range(80)]
    weights = optree.tree_map(lambda x: jax.numpy.array(x.numpy()), params)

    @jax.jit
    def step(weights, state, noise):
        updates, state = theirs.update(optax.tree.add(weights, noise), state, weights)
        return optax.apply_updates(weights, updates), state

    other = theirs.init(weights)
    for noise in noises:
        weights, other = step(weights, other, optree.tree_map(torch.Tensor.numpy, noise))
    expected = [weights]
    if name == "schedule_free_adamw":
        expected.append(optax.contrib.schedule_free_eval_params(other, weights))
    expected = optree.tree_map(lambda x: torch.tensor(np.asarray(x)), expected)
    for inplace in (True, False):
        found, state = copy(params), ours.init(params)
        for noise in noises:
            grads = {key: x + noise[key] for key, x in found.items()}
            found, state = ours.step(found, grads, state, inplace=inplace)
        found = [found, *(gradrail.eval_params(state, found) for _ in expected[1:])]
        assert_close(found, expected, rtol=1e-8, atol=1e-10)
    if name == "prodigy":
        assert gradrail.metrics(state)["prodigy/estim_lr"] == pytest.approx(float(other.estim_lr))


def test_the_noise_has_optaxs_spread_at_each_step():
    zeros = {"w": torch.zeros(200, 200, dtype=torch.float64)}
    ours = run(gradrail.add_noise(4.0, 0.55, 1), zeros, [zeros] * 5)[0]
    theirs = run_optax(optax.add_noise(4.0, 0.55, 1), zeros, [zeros] * 5)
    spreads = [[step["w"].std() for step in own] for own in (ours, theirs)]
    assert_close(*spreads, rtol=0.02, atol=0)
    other = run(gradrail.add_noise(4.0, 0.55, 2), zeros, [zeros])[0]
    samples = torch.stack([step["w"].flatten() for step in ours + other])
    assert (samples.corrcoef() - torch.eye(6)).abs().max() < 0.02


NAMESAKES = [
    ("constant_schedule", 0.3),
    ("cosine_decay_schedule", 0.7, 30),
    ("cosine_decay_schedule", 0.7, 30, 0.1, 2.5),
    ("exponential_decay", 0.7, 7, 0.5),
    ("exponential_decay", 0.7, 7, 0.5, 4, True, 0.1),
    ("exponential_decay", 0.7, 7, 1.5, 4, False, 2.0),
    ("exponential_decay", 0.7, 0, 0.5),
    ("piecewise_constant_schedule", 0.7),
    ("piecewise_constant_schedule", 0.7, {20: 3.0, 0: 0.5, 9: 0.1}),
    ("polynomial_schedule", 0.7, 0.1, 0.5, 20, 5),
    ("polynomial_schedule", 0.7, 0.1, 2, 0),
]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (gradrail.linear_schedule(0.3, 1.7, 20), optax.linear_schedule(0.3, 1.7, 20)),
        (gradrail.linear_schedule(0.3, 1.7, 0), optax.linear_schedule(0.3, 1.7, 0)),
        (
            gradrail.warmup_cosine_schedule(0.7, 5, 30, end=0.1),
            optax.warmup_cosine_decay_schedule(0.0, 0.7, 5, 30, 0.1),
        ),
        (gradrail.warmup_cosine_schedule(0.7, 0, 30), optax.cosine_decay_schedule(0.7, 30)),
        *[(getattr(gradrail, name)(*x), getattr(optax, name)(*x)) for name, *x in NAMESAKES],
        (
            gradrail.warmup_stable_decay_schedule(0.7, 5, 10, 8, end=0.1),
            optax.join_schedules(
                [optax.linear_schedule(0, 0.7, 5), optax.linear_schedule(0.7, 0.1, 8)], [15]
            ),
        ),
        (
            gradrail.join_schedules([0.1, gradrail.linear_schedule(1.0, 2.0, 9), abs], [3, 20]),
            optax.join_schedules([lambda _: 0.1, optax.linear_schedule(1.0, 2.0, 9), abs], [3, 20]),
        ),
    ],
)
def test_the_schedules_equal_optaxs_on_ints_and_under_vmap(ours, theirs):
    expected = torch.tensor([float(theirs(step)) for step in range(40)], dtype=torch.float64)
    assert_close(torch.tensor([ours(step) for step in range(40)], dtype=torch.float64), expected)
    assert_close(
        torch.vmap(lambda step: ours(step) + 0 * step.double())(torch.arange(40)), expected
    )


def test_a_growing_schedule_stays_at_its_bound_for_ever():
    assert gradrail.exponential_decay(0.5, 1, 2.0, end_value=8.0)(10**6) == 8


@pytest.mark.parametrize("arguments", [(20, 0.5), (7, 2.0, 0.5, 3.0, 10.0)])
def test_the_one_cycle_schedule_is_optaxs(arguments):
    ours, theirs = (x.cosine_onecycle_schedule(*arguments) for x in (gradrail, optax))
    expected = [float(theirs(step)) for step in range(25)]
    assert [ours(step) for step in range(25)] == pytest.approx(expected, rel=1e-4, abs=1e-7)
    assert torch.vmap(ours)(torch.arange(25)).tolist() == pytest.approx(
        expected, rel=1e-4, abs=1e-7
    )
