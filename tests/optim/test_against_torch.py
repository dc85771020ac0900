"""Arguments, groups and schedulers do what they do in torch."""

import inspect

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

import gradrail
from tests.accelerator import NoWaiting
from tests.optim.twins import (
    TORCHS,
    advance,
    assert_twins,
    every_class,
    every_configuration,
    outcome,
    parameters,
    set_gradients,
)
from tests.support import NAN, assert_close, assert_same, copy, rule_by_rule

OURS = [
    "max_grad_norm",
    "skip_nonfinite",
    "before",
    "process_group",
    "weights",
    "moments",
    "average",
]


def wide(value):
    """With a float32 rate, torch would round its bias corrections."""
    return torch.tensor(value, dtype=torch.float64)


@pytest.mark.parametrize("name", TORCHS)
def test_the_arguments_are_torchs_and_each_is_typed_and_documented(name):
    kinds = [getattr(module, name) for module in (gradrail.optim, torch.optim)]
    ours, theirs = (inspect.signature(kind).parameters.values() for kind in kinds)
    forms = [[(x.name, x.kind, x.default) for x in own] for own in (ours, theirs)]
    assert forms[0][: len(theirs)] == forms[1]
    assert all(kind == inspect.Parameter.KEYWORD_ONLY for _, kind, _ in forms[0][len(theirs) :])
    assert [x.name for x in ours][-len(OURS) :] == OURS
    assert all(x.annotation is not x.empty and f"{x.name}: " in kinds[0].__doc__ for x in ours)
    groups = [kind(parameters()).state_dict()["param_groups"] for kind in kinds]
    assert groups[0] == groups[1]


@every_configuration
@pytest.mark.parametrize("rate", [float, wide, lambda x: wide([x])])
def test_a_run_ends_with_torchs_parameters_and_state(name, options, rate):
    def program(kind):
        plain = {key: x for key, x in options.items() if key not in ("foreach", "fused")}
        own = options if rate is float else plain | {"lr": rate(0.125)}
        optimizer = kind(parameters(), **own)
        advance(optimizer, range(9))
        return outcome(optimizer)

    assert_twins(program, name)


GROUPS = {
    "SGD": [
        {"momentum": 0.9, "dampening": 0.5, "lr": 0.2},
        {"momentum": 0.5, "dampening": 0.1, "weight_decay": 0.1},
        {"momentum": 0.0, "maximize": True},
        {"momentum": 0.3, "dampening": 0, "nesterov": True},
    ],
    "Adam": [
        {"betas": (0.5, 0.6), "eps": 0.1},
        {"betas": [0.0, 0.9], "weight_decay": 0.0},
        {"amsgrad": False, "lr": wide(0.25)},
        {"decoupled_weight_decay": True, "maximize": True},
    ],
    "AdamW": [
        {"betas": (0.5, 0.6), "eps": 0.1},
        {"betas": (wide(0.25), wide(0.75))},
        {"weight_decay": 0, "lr": 0.0},
        {},
    ],
    "RMSprop": [
        {"alpha": 0.5},
        {"eps": 0.1, "momentum": 0.9},
        {"centered": False},
        {"momentum": 0},
    ],
    "Muon": [{"momentum": 0.5}, {"lr": 0.3}, {"ns_steps": 1, "nesterov": False}, {"eps": 9.0}],
    "Adafactor": [{"lr": 0.1, "d": 1.5}, {"beta2_decay": -0.1}, {"eps": (0.9, 2.0)}, {}],
    "NAdam": [{"momentum_decay": 0.5}, {"betas": (0.5, 0.6)}, {"maximize": True}, {"lr": 0.3}],
}


def in_groups(kind, name, options):
    pairs = zip(parameters(), GROUPS[name], strict=True)
    return kind([{"params": [param], **copy(own)} for param, own in pairs], **options)


@every_class
@pytest.mark.parametrize("way", ["kernel", "rules", "accelerator"])
def test_each_group_has_its_own_options(name, options, way, request):
    def program(kind):
        optimizer = in_groups(kind, name, options)
        advance(optimizer, range(7))
        return outcome(optimizer)

    if way == "accelerator":
        request.getfixturevalue("accelerator")
    with rule_by_rule() if way == "rules" else torch.enable_grad():
        assert_twins(program, name, 1e-7)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "RMSprop"])
@pytest.mark.parametrize("is_a_device", [False, True])
def test_groups_that_differ_take_one_program_and_no_wait(name, is_a_device, taken, request):
    if is_a_device:
        request.getfixturevalue("accelerator")
    keywords = {"max_grad_norm": 1.0, "skip_nonfinite": True}
    optimizer = in_groups(getattr(gradrail.optim, name), name, keywords)
    advance(optimizer, range(3))
    taken.clear()
    set_gradients(optimizer, 3)
    with NoWaiting() if is_a_device else torch.enable_grad():
        optimizer.step()
    assert taken == {"on a device" if is_a_device else "steps": 1}


EDITS = [
    ("SGD", {"momentum": 0.9}, [{"momentum": 0}, {"momentum": 0.5}, {"dampening": 0.5}]),
    ("SGD", {}, [{"momentum": 0.9, "dampening": 0.5}, {"dampening": 0, "nesterov": True}]),
    ("Adam", {"amsgrad": True}, [{"amsgrad": False}, {"maximize": True}, {"amsgrad": True}]),
    ("Adam", {}, [{"weight_decay": 0.5}, {"decoupled_weight_decay": True}, {"eps": 0.5}]),
    ("AdamW", {}, [{"betas": (0.1, 0.2)}, {"lr": wide(0.5)}, {"lr": 0}]),
    ("RMSprop", {"momentum": 0.5, "centered": True}, [{"momentum": 0}, {"centered": False}]),
    ("Muon", {}, [{"ns_steps": 2}, {"adjust_lr_fn": "match_rms_adamw"}, {"nesterov": False}]),
]


@pytest.mark.parametrize(("name", "options", "edits"), EDITS)
def test_every_option_is_read_at_every_step(name, options, edits):
    def program(kind):
        params = parameters()
        optimizer = kind([{"params": params[:2]}, {"params": params[2:]}], 0.1, **options)
        advance(optimizer, range(3))
        for edit in edits:
            optimizer.param_groups[0].update(edit)
            advance(optimizer, range(3))
        return outcome(optimizer)

    assert_twins(program, name)


def test_options_may_be_edited_in_place_and_parameters_may_change_groups():
    def program(kind):
        params, rate = parameters(), wide(0.25)
        groups = [{"params": params[:2], "betas": [0.9, 0.9]}, {"params": params[2:], "lr": rate}]
        optimizer = kind(groups)
        first, second = optimizer.param_groups
        advance(optimizer, range(3))
        first["betas"][0] = 0.1
        advance(optimizer, range(3))
        rate.mul_(2)
        advance(optimizer, range(3))
        second["params"].insert(0, first["params"].pop())
        advance(optimizer, range(3))
        return outcome(optimizer)

    assert_twins(program, "AdamW")


SCHEDULERS = {
    "ChainedScheduler": lambda x: [[schedulers.StepLR(x, 2), schedulers.ConstantLR(x)], x],
    "ConstantLR": lambda x: [x],
    "CosineAnnealingLR": lambda x: [x, 6],
    "CosineAnnealingWarmRestarts": lambda x: [x, 3],
    "CyclicLR": lambda x: [x, 0.01, 0.1, 3],
    "ExponentialLR": lambda x: [x, 0.7],
    "LambdaLR": lambda x: [x, lambda step: step / 9],
    "LinearLR": lambda x: [x],
    "MultiStepLR": lambda x: [x, [2, 5]],
    "MultiplicativeLR": lambda x: [x, lambda step: 0.9],
    "OneCycleLR": lambda x: [x, [0.1, 0.3], 10],
    "PolynomialLR": lambda x: [x],
    "ReduceLROnPlateau": lambda x: [x, "min", 0.5, 1],
    "SequentialLR": lambda x: [x, [schedulers.LinearLR(x), schedulers.ExponentialLR(x, 0.5)], [3]],
    "StepLR": lambda x: [x, 2],
}


def test_no_scheduler_is_left_out():
    assert set(SCHEDULERS) == set(schedulers.__all__) - {"LRScheduler"}


@every_class
@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_every_scheduler_drives_it(name, options, scheduler):
    def program(kind):
        params = parameters()
        rate = wide(0.05)
        optimizer = kind([{"params": params[:2]}, {"params": params[2:], "lr": rate}], **options)
        is_plain = name == "Adafactor" and "Cycl" in scheduler
        more = {"cycle_momentum": False} if is_plain else {}
        driver = getattr(schedulers, scheduler)(*SCHEDULERS[scheduler](optimizer), **more)
        for step in range(8):
            advance(optimizer, [step])
            driver.step(*[1.0] * (scheduler == "ReduceLROnPlateau"))
        return outcome(optimizer), driver.get_last_lr()

    assert_twins(program, name)


def clipped_and_guarded(kind, params, **options):
    """An optimizer, and what to do to the gradients first, which says whether to step."""
    if kind.__module__.startswith("gradrail"):
        return kind(params, max_grad_norm=0.5, skip_nonfinite=True, **options), lambda: True
    return kind(params, **options), lambda: torch.nn.utils.clip_grad_norm_(params, 0.5).isfinite()


@every_class
def test_the_keywords_are_torchs_clip_and_a_step_that_is_left_out(name, options):
    def program(kind):
        params, found = parameters(), []
        optimizer, prepare = clipped_and_guarded(kind, params, **options)
        for step in range(7):
            set_gradients(optimizer, step)
            params[2].grad *= NAN if step in (0, 4) else 1
            if prepare():
                optimizer.step()
            found.append(copy(outcome(optimizer)))
        return found

    assert_twins(program, name, 1e-5)


@every_class
def test_under_a_grad_scaler(name, options):
    def program(kind):
        params, scaler = parameters(torch.float32), torch.amp.GradScaler("cpu")
        optimizer = kind(params, **options)
        for step in range(6):
            optimizer.zero_grad()
            loss = sum((param + step).sin().sum() for param in params)
            scaler.scale(loss * (3e38 if step in (0, 3) else 1)).backward()
            if step > 3:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return outcome(optimizer), scaler.get_scale()

    assert_twins(program, name, 1e-4)


@pytest.mark.slow
@every_class
def test_a_compiled_step_follows_a_scheduler_without_compiling_again(name, options):
    def program(kind):
        torch.compiler.reset()
        optimizer = kind(parameters(), **options)
        scheduler = schedulers.ExponentialLR(optimizer, 0.9)
        is_ours = isinstance(optimizer, gradrail.Optimizer)
        step = torch.compile(lambda: optimizer.step(), backend="aot_eager", disable=not is_ours)
        for count in range(6):
            set_gradients(optimizer, count)
            with torch._dynamo.config.patch(error_on_recompile=count > 2):
                step()
            scheduler.step()
        return outcome(optimizer)

    assert_twins(program, name)


BAD = [
    ("SGD", {"lr": -1.0}),
    ("SGD", {"momentum": -1}),
    ("SGD", {"nesterov": True}),
    ("SGD", {"nesterov": True, "momentum": 0.9, "dampening": 0.1}),
    ("SGD", {"fused": True, "foreach": True}),
    ("Adam", {"lr": NAN}),
    ("Adam", {"lr": torch.ones(2)}),
    ("Adam", {"lr": "1e-3"}),
    ("Adam", {"betas": (1.0, 0.5)}),
    ("AdamW", {"betas": (0.5, wide(0.5))}),
    ("AdamW", {"eps": -1.0}),
    ("AdamW", {"weight_decay": -1}),
    ("AdamW", {"params": []}),
    ("AdamW", {"params": torch.ones(2)}),
    ("AdamW", {"params": [torch.ones(2, requires_grad=True) * 2]}),
    ("RMSprop", {"alpha": -0.1}),
    ("Muon", {"adjust_lr_fn": "other"}),
    ("Adafactor", {"d": 0.5}),
    ("Adadelta", {"rho": 2.0}),
]


@pytest.mark.parametrize(("name", "options"), BAD)
def test_a_bad_argument_raises_what_torch_raises(name, options):
    errors = []
    for module in (gradrail.optim, torch.optim):
        with pytest.raises((ValueError, TypeError, RuntimeError)) as caught:
            getattr(module, name)(**{"params": parameters(), **options})
        errors.append((caught.type, str(caught.value)))
    assert errors[0] == errors[1]


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("Adam", {"differentiable": True}, ValueError, r"tx\.step"),
        ("Adam", {"max_grad_norm": 0}, ValueError, "for no clip, pass None"),
        ("Adam", {"max_grad_norm": -1.0}, ValueError, "max_grad_norm must be"),
        ("Adam", {"skip_nonfinite": 1.0}, TypeError, "skip_nonfinite must be a bool"),
        ("Adam", {"before": gradrail.monitor}, TypeError, "before is the function monitor"),
        ("Adam", {"process_group": 0}, TypeError, "process_group must be"),
        ("Muon", {"params": [torch.ones(2)]}, ValueError, "is for matrices.*'use_muon': False"),
    ],
)
def test_what_it_cannot_do_is_refused(name, options, error, message):
    with pytest.raises(error, match=message):
        getattr(gradrail.optim, name)(**{"params": parameters(), **options})


@pytest.mark.parametrize(
    "option",
    [
        {"max_grad_norm": 2.0},
        {"skip_nonfinite": True},
        {"before": gradrail.monitor()},
        {"optimizer": gradrail.lion()},
        {"lr": -1.0},
        {"betas": (0.9,)},
        {"lr": lambda step: 0.1},
    ],
)
def test_a_group_that_would_not_be_obeyed_is_not_added(option):
    first, second, *_ = parameters()
    optimizer = gradrail.optim.AdamW([first], max_grad_norm=1.0)
    with pytest.raises((ValueError, TypeError), match=next(iter(option))):
        optimizer.add_param_group({"params": [second], **option})
    assert len(optimizer.param_groups) == 1


def test_muon_refuses_complex_parameters_when_torch_does():
    for module in (gradrail.optim, torch.optim):
        optimizer = module.Muon(parameters(torch.complex64))
        with pytest.raises(RuntimeError, match="Muon does not support complex parameters"):
            advance(optimizer, [0])


def test_before_runs_after_the_clip_and_sees_the_names():
    weight, bias = (torch.zeros(1, requires_grad=True) for _ in range(2))
    before = gradrail.masked(gradrail.clip_by_value(0.7), lambda path, leaf: path == ("bias",))
    named = [("weight", weight), ("bias", bias)]
    optimizer = gradrail.optim.SGD(named, 1.0, max_grad_norm=1.0, before=before)
    weight.grad, bias.grad = torch.tensor([3.0]), torch.tensor([4.0])
    optimizer.step()
    assert_close([weight, bias], [torch.tensor([-0.6]), torch.tensor([-0.7])])
    assert optimizer.metrics()["clip_by_global_norm/norm"] == 5


def test_muon_gives_a_group_to_adamw_behind_the_same_clip_and_skip(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    ours, theirs = ([*parameters(), torch.ones(3).double().requires_grad_()] for _ in range(2))
    options = {"lr": 0.01, "betas": (0.5, 0.9)}
    groups = [{"params": ours[:3]}, {"params": ours[3:], "use_muon": False, **options}]
    optimizer = gradrail.optim.Muon(groups, 0.1, 0.2, max_grad_norm=0.5, skip_nonfinite=True)
    peers = [
        torch.optim.Muon(theirs[:3], 0.1, 0.2),
        torch.optim.AdamW(theirs[3:], weight_decay=0.2, **options),
    ]
    for step in range(6):
        set_gradients(optimizer, step)
        for param, twin in zip(ours, theirs, strict=True):
            twin.grad = copy(param.grad)
        if step == 3:
            before = copy(outcome(optimizer))
            ours[-1].grad[0] = NAN
            optimizer.step()
            assert_same(outcome(optimizer), before)
            continue
        torch.nn.utils.clip_grad_norm_(theirs, 0.5)
        for each in (optimizer, *peers):
            each.step()
    states = [*outcome(peers[0])[1], *outcome(peers[1])[1]]
    assert_close(outcome(optimizer), (theirs, states), rtol=1e-5, atol=1e-6)
