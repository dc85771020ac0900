"""A group's key that another library's class of the same name obeys is obeyed or refused."""

import pytest
import torch

import gradrail
from gradrail import Optimizer, optim
from tests.accelerator import NoWaiting
from tests.interop.either import step
from tests.interop.test_optimizer import saved_and_loaded
from tests.optim.twins import advance, parameters, params_of
from tests.support import assert_same


def a_matrix(value=0.01):
    return torch.full((1, 1), value, requires_grad=True)


FACTORIES = {"ScheduleFreeAdamW": gradrail.schedule_free_adamw}


def as_a_class(name, groups):
    return getattr(optim, name)(groups)


def as_a_chain(name, groups):
    factory = FACTORIES.get(name) or getattr(gradrail, name.lower())
    return Optimizer(groups, gradrail.skip_nonfinite().chain(factory()))


@pytest.mark.parametrize("make", [as_a_class, as_a_chain])
@pytest.mark.parametrize(
    ("name", "key", "harmless", "other", "remedy"),
    [
        ("LAMB", "trust_clip", False, True, "remove it"),
        ("LAMB", "adam", False, True, "trust_ratio=False"),
        ("LAMB", "maximize", False, True, "negate the loss|set it in tx"),
        ("LARS", "dampening", 0, 0.1, "remove it|set it in tx"),
        ("LARS", "always_adapt", True, False, "trust_ratio=False"),
        ("Prodigy", "growth_rate", torch.inf, 1.02, "remove it"),
        ("Prodigy", "use_bias_correction", True, False, "remove it"),
        ("Adafactor", "ams_bound", False, True, "remove it"),
        ("Muon", "use_fallback", False, True, "use_muon=False"),
        ("ScheduleFreeAdamW", "r", 0.0, 0.5, "remove it"),
        ("AdamW", "correct_bias", True, False, "remove it"),
        ("AdamW", "caution", False, True, "gradrail.cautious"),
        ("AdEMAMix", "t_alpha_beta3", None, 100, "schedules"),
        ("ADOPT", "decoupled", True, False, "remove it"),
    ],
)
def test_it_is_refused_unless_it_asks_for_what_happens(make, name, key, harmless, other, remedy):
    with pytest.raises(ValueError, match=f"sets '{key}'.*({remedy})"):
        make(name, [{"params": [a_matrix()], key: other}])
    weight = a_matrix()
    optimizer = make(name, [{"params": [weight], key: harmless, "name": "only a label"}])
    step(optimizer, {weight: [[1.0]]})
    before = weight.item()
    optimizer.param_groups[0][key] = other
    with pytest.raises(ValueError, match=f"sets '{key}'"):
        step(optimizer, {weight: [[1.0]]})
    assert weight == before


@pytest.mark.parametrize(
    ("tx", "key", "value"),
    [
        (gradrail.lamb(), "trust_ratio", False),
        (gradrail.muon(), "use_muon", False),
        (gradrail.muon(), "batch_dims", 1),
        (gradrail.muon(), "ns_dtype", torch.bfloat16),
        (gradrail.muon(), "row_blocks", 2),
        (gradrail.adafactor(), "scale_parameter", False),
        (gradrail.adafactor(), "beta1", 0.9),
        (gradrail.prodigy(), "d_coef", 2.0),
        (gradrail.schedule_free_adamw(), "warmup_steps", 9),
        (gradrail.low_precision(gradrail.sgd(1.0), moments="8bit"), "moments", None),
        (gradrail.sgd(1.0), "max_grad_norm", 1.0),
    ],
)
def test_an_optimizer_refuses_what_only_a_class_obeys(tx, key, value):
    with pytest.raises(ValueError, match=f"sets '{key}'"):
        Optimizer([{"params": [a_matrix()], key: value}], tx)


def test_a_group_of_lamb_may_do_without_the_trust_ratio():
    trusted, plain = a_matrix(), a_matrix()
    groups = [{"params": [trusted]}, {"params": [plain], "trust_ratio": False}]
    step(optim.LAMB(groups, lr=0.01), {trusted: [[1.0]], plain: [[1.0]]})
    assert [0.01 - x.item() for x in (trusted, plain)] == pytest.approx([1e-4, 0.01], rel=1e-3)


def test_prodigy_takes_its_authors_names():
    first = optim.Prodigy(parameters(), estim_lr0=0.01, estim_lr_coef=2.0)
    others = [
        optim.Prodigy(parameters(), d0=0.01, d_coef=2.0),
        optim.Prodigy([{"params": parameters(), "d0": 0.01, "d_coef": 2.0}]),
        optim.Prodigy(parameters(), d0=0.5),
    ]
    others[-1].load_state_dict(first.state_dict())
    for optimizer in (first, *others):
        advance(optimizer, range(9))
    assert_same([params_of(other) for other in others], [params_of(first)] * 3)


@pytest.mark.parametrize(
    "make",
    [lambda x: optim.Prodigy(x, d0=0.25), lambda x: Optimizer(x, gradrail.prodigy(estim_lr0=0.25))],
)
def test_prodigy_shows_its_estimate_in_each_group(make):
    weight, later = a_matrix(0.0), a_matrix(0.0)
    optimizer = make([weight])
    assert optimizer.param_groups[0]["d"] == 0.25
    for _ in range(9):
        step(optimizer, {weight: [[1.0]]})
    estimate = optimizer.metrics()["prodigy/estim_lr"].item()
    assert estimate > 1
    resumed = make([weight])
    resumed.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    optimizer.add_param_group({"params": [later]})
    shown = [group["d"] for group in [*optimizer.param_groups, *resumed.param_groups]]
    assert shown == [pytest.approx(estimate)] * 3
    resumed.param_groups[0]["d"] = 0.5
    with pytest.raises(ValueError, match="only shows the estimate of prodigy"):
        step(resumed, {weight: [[1.0]]})


def test_on_a_device_showing_it_does_not_make_the_host_wait(accelerator):
    optimizer = optim.Prodigy([weight := a_matrix(0.0)], d0=0.25)
    step(optimizer, {weight: [[1.0]]})
    with NoWaiting():
        for _ in range(8):
            optimizer.step()
    assert optimizer.param_groups[0]["d"].float() == optimizer.metrics()["prodigy/estim_lr"] > 1
