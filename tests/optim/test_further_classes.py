"""The classes that torch lacks do what their factories do, and keep all that a run needs."""

import inspect

import pytest
import torch

import gradrail
from tests.optim.test_checkpoints import (
    by_copy,
    by_distributed_checkpoint,
    by_pickle,
    by_state_dict,
)
from tests.optim.twins import TORCHS, advance, outcome, parameters, set_gradients
from tests.support import NAN, assert_close, assert_same, copy

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)

NUMBERS = {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1}
CLASSES = {
    "LAMB": (gradrail.lamb, {**NUMBERS, "eps_root": 0.1}),
    "LARS": (gradrail.lars, {"trust_coefficient": 0.1, "momentum": 0.5, "nesterov": True}),
    "Lion": (gradrail.lion, {"lr": 0.1, "betas": (0.5, 0.6), "weight_decay": 0.1}),
    "AdEMAMix": (gradrail.ademamix, {**NUMBERS, "betas": (0.5, 0.6, 0.7), "alpha": 2.0}),
    "ADOPT": (gradrail.adopt, {**NUMBERS, "nesterov": True, "use_clipping": False}),
    "NorMuon": (gradrail.normuon, {"lr": 0.1, "momentum": 0.5, "beta2": 0.6, "row_eps": 0.1}),
    "SOAP": (gradrail.soap, {**NUMBERS, "precondition_frequency": 3, "max_precond_dim": 3}),
    "Prodigy": (gradrail.prodigy, {**NUMBERS, "lr": 2.0, "estim_lr0": 0.01, "beta3": 0.9}),
    "ScheduleFreeAdamW": (gradrail.schedule_free_adamw, {**NUMBERS, "warmup_steps": 3}),
}
every_class = pytest.mark.parametrize("name", CLASSES)


def made(name, params, **more):
    return getattr(gradrail.optim, name)(params, **CLASSES[name][1] | more)


@every_class
def test_each_argument_is_typed_and_documented_and_has_the_factorys_default(name):
    assert {*CLASSES, *TORCHS} == set(gradrail.optim.__all__)
    kind = getattr(gradrail.optim, name)
    ours, theirs = (inspect.signature(x).parameters for x in (kind, CLASSES[name][0]))
    assert all(x.annotation is not x.empty and f"{x.name}: " in kind.__doc__ for x in ours.values())
    assert all(ours[key].default == theirs[key].default for key in ours.keys() & theirs.keys())


@every_class
@pytest.mark.parametrize("holder", ["class", "Optimizer"])
def test_under_a_scheduler_it_is_its_factory_with_that_rate(name, holder):
    factory, options = CLASSES[name]
    params, expected = parameters(), copy(parameters())
    optimizer = made(name, params)
    if holder == "Optimizer":
        optimizer = gradrail.Optimizer(params, factory(**options))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    state = factory(**options).init(expected)
    for step in range(6):
        set_gradients(optimizer, step)
        tx = factory(**options | {"lr": options.get("lr", 1.0) * 0.5**step})
        expected, state = tx.step(expected, copy([x.grad for x in params]), state, inplace=False)
        optimizer.step()
        scheduler.step()
    assert_close(params, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("name", [name for name in CLASSES if name != "Prodigy"])
def test_each_group_steps_as_it_would_alone(name):
    own = {"lr": 0.3, "weight_decay": 0.5, "eps": 0.5}
    others = {"LARS": {"trust_ratio": False}, "NorMuon": {"eps": 1e-7, "beta2": 0.2}}
    own |= others.get(name) or {"betas": CLASSES[name][1]["betas"][::-1]}
    own = {key: x for key, x in own.items() if (name, key) != ("Lion", "eps")}
    params, expected = parameters(), parameters()
    advance(made(name, [{"params": params[:2]}, {"params": params[2:], **own}]), range(6))
    for rows, options in [(slice(2), {}), (slice(2, 4), own)]:
        others = parameters()
        advance(made(name, others, **options), range(6))
        expected[rows] = others[rows]
    assert_close(params, expected, rtol=1e-12, atol=1e-12)


def test_prodigys_groups_share_one_estimate_which_outlives_any_one_entry():
    params, expected = parameters(), parameters()
    optimizer = made("Prodigy", [{"params": params[:2]}, {"params": params[2:], "lr": 0.5}])
    options = CLASSES["Prodigy"][1] | {"lr": [2.0, 2.0, 0.5, 0.5]}
    for each in (optimizer, gradrail.Optimizer(expected, gradrail.prodigy(**options))):
        advance(each, [1] * 6)
    assert_close(params, expected, rtol=1e-12, atol=1e-12)
    found = optimizer.state[params[0]]["estim_lr"].item()
    del optimizer.state[params[0]]
    advance(optimizer, [1])
    assert optimizer.state[params[0]]["estim_lr"] >= found > 0.01


@every_class
@pytest.mark.parametrize("carry", [by_state_dict, by_distributed_checkpoint, by_pickle, by_copy])
def test_a_guarded_run_in_bf16_resumes_bit_for_bit(name, carry, tmp_path):
    options = {"skip_nonfinite": True, "weights": "compensated", "moments": torch.bfloat16}
    unbroken, first = (made(name, parameters(torch.bfloat16), **options) for _ in "ab")
    advance(unbroken, range(8))
    advance(first, [NAN, *range(4), NAN])
    second = made(name, first.param_groups[0]["params"], **options)
    second = carry(first, second, tmp_path) or second
    advance(second, range(4, 8))
    assert_same(outcome(second), outcome(unbroken))


@pytest.mark.parametrize("name", [*CLASSES, "Adamax", "RAdam"])
def test_adams_checkpoint_and_a_negative_rate_are_refused(name):
    kind = getattr(gradrail.optim, name)
    with pytest.raises(ValueError, match=r"Load it into gradrail\.optim\.Adam or"):
        kind(parameters()).load_state_dict(torch.optim.Adam(parameters()).state_dict())
    with pytest.raises(ValueError, match=r"lr|learning rate"):
        kind(parameters(), lr=-1.0)


@every_class
def test_another_class_says_whose_checkpoint_it_is(name):
    saved = made(name, parameters()).state_dict()
    with pytest.raises(ValueError, match=rf"Load it into gradrail\.optim\.{name}\."):
        gradrail.optim.Adafactor(parameters()).load_state_dict(saved)


def test_prodigys_rate_is_its_estimate_times_the_groups():
    params = parameters()
    optimizer = made("Prodigy", params)
    assert optimizer.rates() == pytest.approx([2 * 0.01])
    advance(optimizer, [1] * 6)
    estimate = optimizer.state[params[0]]["estim_lr"].item()
    assert estimate > 0.01
    assert optimizer.rates() == pytest.approx([2 * estimate])
