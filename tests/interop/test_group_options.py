"""What a parameter group sets is obeyed as its user meant it, or is refused."""

import pytest
import torch
import torchopt
from torch.optim import lr_scheduler

import gradrail
from gradrail import Optimizer, adam, adamw, sgd
from tests.core.test_rule import custom
from tests.interop.either import step, zeros
from tests.interop.test_optimizer import saved_and_loaded


@pytest.mark.parametrize("when", [0, 1])
@pytest.mark.parametrize(
    ("tx", "key", "value"),
    [
        (adam(), "maximize", True),
        (adam(), "amsgrad", True),
        (adam(), "differentiable", True),
        (adam(weight_decay=0.1), "decoupled_weight_decay", True),
        (adamw(), "decoupled_weight_decay", False),
        (adam(), "lr_decay", 0.1),
        (sgd(0.1), "momentum", 0.9),
        (sgd(0.1, 0.9), "dampening", 0.5),
        (sgd(0.1, 0.9, nesterov=True), "nesterov", False),
        (sgd(0.1, lambda step: 0.9), "momentum", 0.0),
        (gradrail.muon(), "nesterov", False),
        (gradrail.muon(), "ns_steps", 3),
        (torchopt.adamw(weight_decay=0.1), "weight_decay", 0.0),
    ],
)
def test_an_option_that_is_not_obeyed_is_refused_whenever_it_is_set(tx, key, value, when):
    weight = zeros(1, 1)
    optimizer = Optimizer([weight], tx)
    for _ in range(when):
        step(optimizer, {weight: [[1.0]]})
    before = weight.item()
    optimizer.param_groups[0][key] = value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"sets '{key}'"):
            step(optimizer, {weight: [[1.0]]})
    assert weight == before


@pytest.mark.parametrize(
    ("theirs", "tx"),
    [
        (torch.optim.AdamW, adamw()),
        (torch.optim.Adam, adam()),
        (lambda params: torch.optim.SGD(params, 1e-3), sgd(1.0)),
    ],
)
def test_the_groups_of_the_same_optimizer_of_torchs_are_accepted(theirs, tx):
    weight = zeros()
    step(Optimizer(theirs([weight]).param_groups, tx), {weight: 1.0})
    assert weight.item() == pytest.approx(-1e-3)


def test_betas_that_are_edited_in_place_are_obeyed():
    def trained(make):
        weight = zeros()
        optimizer = make([{"params": [weight], "betas": [0.9, 0.999]}])
        step(optimizer, {weight: 1.0})
        optimizer.param_groups[0]["betas"][0] = 0.0
        step(optimizer, {weight: -3.0})
        return weight.item()

    assert trained(lambda x: Optimizer(x, adam())) == pytest.approx(trained(torch.optim.Adam))


def halves(first, second):
    return gradrail.partition({0: first, 1: second}, [0, 1])


def decaying(first, second):
    return halves(sgd(1.0, weight_decay=first), sgd(1.0, weight_decay=second))


def start(tx, multipliers=(), **options):
    """Two parameters at 1, in a group each. The options are the second's."""
    params = [torch.ones((), dtype=torch.float64, requires_grad=True) for _ in range(2)]
    groups = [{"params": params[:1]}, {"params": params[1:], **options}]
    return Optimizer(groups, tx, multipliers=multipliers)


def moves(optimizer, grad=1.0):
    """How far each parameter falls in one step."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    before = [param.item() for param in params]
    step(optimizer, dict.fromkeys(params, grad))
    return [old - param.item() for old, param in zip(before, params, strict=True)]


def checkpoint(optimizer, recorded=True):
    saved = saved_and_loaded(optimizer.state_dict())
    if not recorded:
        saved["state"][0]["shared/version"] = 1
    return saved


SCHEDULED, CONSTANT = sgd(lambda step: 1e-3), sgd(1e-3)


@pytest.mark.parametrize(
    ("old", "new", "grad", "expected"),
    [
        (SCHEDULED, CONSTANT, 1.0, [1e-3, 1e-3]),
        (sgd(torch.tensor(0.25)), CONSTANT, 1.0, [1e-3, 1e-3]),
        (sgd([0.25, 0.5]), CONSTANT, 1.0, [1e-3, 1e-3]),
        (decaying(0.01, 0.01), decaying(0.01, 0.0), 0.0, [0.01, 0]),
    ],
)
def test_a_multiplier_of_1_is_not_loaded_as_a_value(old, new, grad, expected):
    optimizer = start(new)
    optimizer.load_state_dict(checkpoint(start(old)))
    assert moves(optimizer, grad) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (CONSTANT, SCHEDULED),
        (decaying(0.01, 0.0), decaying(0.01, 0.01)),
        (decaying(0.01, 0.0), decaying(0.0, 0.0)),
    ],
)
def test_a_value_is_not_loaded_as_anything_else(old, new):
    with pytest.raises(ValueError, match="is a value, but for this tx"):
        start(new).load_state_dict(checkpoint(start(old)))


def settable(tx, **options):
    return start(tx, ["lr"] * (tx is SCHEDULED), **options)


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize(("old", "new"), [(SCHEDULED, CONSTANT), (CONSTANT, SCHEDULED)])
def test_a_number_that_was_set_is_refused_until_it_is_deleted(old, new, scheduled):
    first = settable(old, **({} if scheduled else {"lr": 0.5}))
    if scheduled:
        lr_scheduler.StepLR(first, 1)
    saved = checkpoint(first)
    optimizer = settable(new)
    with pytest.raises(ValueError, match=r"lr is a (multiplier|value), but.*delete 'lr'"):
        optimizer.load_state_dict(saved)
    assert moves(optimizer) == pytest.approx([1e-3, 1e-3])
    for group in saved["param_groups"]:
        del group["lr"]
    optimizer.load_state_dict(saved)
    lr_scheduler.StepLR(optimizer, 1)
    assert moves(optimizer) == pytest.approx([1e-3, 1e-3])


@pytest.mark.parametrize(
    ("old", "new"), [(SCHEDULED, CONSTANT), (decaying(0.01, 0.01), decaying(0.01, 0.0))]
)
def test_without_a_record_a_1_is_not_loaded_in_place_of_another_value(old, new):
    with pytest.raises(ValueError, match=r"whether its .* of 1 is a value or a multiplier"):
        start(new).load_state_dict(checkpoint(start(old), recorded=False))


@pytest.mark.parametrize("recorded", [False, True])
def test_a_checkpoint_with_a_multiplier_that_was_set_needs_multipliers(recorded):
    saved = checkpoint(start(SCHEDULED, ["lr"], lr=0.5), recorded)
    with pytest.raises(ValueError, match=r"Pass multipliers=\['lr'\]"):
        start(SCHEDULED).load_state_dict(saved)
    optimizer = start(SCHEDULED, ["lr"])
    optimizer.load_state_dict(saved)
    assert moves(optimizer) == pytest.approx([1e-3, 5e-4])


def test_a_checkpoint_whose_scheduler_left_the_multipliers_at_1_loads_as_it_is():
    first, optimizer = start(SCHEDULED, ["lr"]), start(SCHEDULED)
    lr_scheduler.StepLR(first, 9)
    optimizer.load_state_dict(checkpoint(first))
    assert moves(optimizer) == pytest.approx([1e-3, 1e-3])


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("tx", [SCHEDULED, CONSTANT, halves(CONSTANT, CONSTANT)])
def test_the_same_tx_resumes_its_scheduled_numbers_without_a_word(tx, recorded):
    first = settable(tx)
    scheduler = lr_scheduler.StepLR(first, 1, 0.1)
    for _ in range(3):
        moves(first)
        scheduler.step()
    optimizer = settable(tx)
    optimizer.load_state_dict(checkpoint(first, recorded))
    assert moves(optimizer) == pytest.approx([1e-6, 1e-6])


def test_a_state_that_is_assigned_is_not_misread_either():
    first = start(SCHEDULED)
    optimizer = start(CONSTANT)
    for old, new in zip(first.param_groups, optimizer.param_groups, strict=True):
        optimizer.state[new["params"][0]] = first.state[old["params"][0]]
        new["lr"] = old["lr"]
    with pytest.raises(ValueError, match="lr is a multiplier, but"):
        moves(optimizer)


def lowered_by_hand(optimizer):
    optimizer.param_groups[0]["lr"] = 3e-4


NO_SINGLE_RATE = [
    sgd(gradrail.constant_schedule(0.1)),
    sgd(torch.tensor(0.1)),
    halves(sgd(0.1), sgd(0.1)),
    torchopt.sgd(0.1),
]


@pytest.mark.parametrize("lr", [0.05, 1.0])
@pytest.mark.parametrize("tx", NO_SINGLE_RATE)
def test_a_rate_with_no_number_to_replace_is_refused(tx, lr):
    with pytest.raises(ValueError, match=r"multipliers=\['lr'\]"):
        start(tx, lr=lr)
    with pytest.raises(ValueError, match=r"multipliers=\['lr'\]"):
        start(sgd(1.0), optimizer=tx, lr=lr)


@pytest.mark.parametrize(
    "change",
    [
        lowered_by_hand,
        lambda x: lr_scheduler.CosineAnnealingLR(x, 9, eta_min=0.02),
        lambda x: lr_scheduler.StepLR(x, 1000),
        lambda x: lr_scheduler.OneCycleLR(x, 0.1, 9, cycle_momentum=False),
    ],
)
@pytest.mark.parametrize("tx", NO_SINGLE_RATE)
def test_so_is_a_scheduler_at_its_first_step(tx, change):
    optimizer = start(tx)
    assert moves(optimizer) == pytest.approx([0.1, 0.1])
    change(optimizer)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"multipliers=\['lr'\]"):
            moves(optimizer)
    assert optimizer.param_groups[0]["params"][0].item() == pytest.approx(0.9)


def test_a_decay_with_no_number_to_replace_can_only_be_turned_off():
    assert moves(start(decaying(0.5, 0.25), weight_decay=0), 0.0) == [0.5, 0]
    for decay in (0.1, 1.0):
        with pytest.raises(ValueError, match=r"multipliers=\['weight_decay'\]"):
            start(decaying(0.5, 0.25), weight_decay=decay)


def test_a_group_with_an_optimizer_may_have_multipliers_of_its_own():
    first, second = zeros(), zeros()
    groups = [
        {"params": [first], "optimizer": sgd(0.25), "lr": 0.5},
        {"params": [second], "optimizer": sgd(0.25), "lr": 0.5, "multipliers": ["lr"]},
    ]
    assert moves(Optimizer(groups, gradrail.chain())) == [0.5, 0.125]
    with pytest.raises(ValueError, match="sets 'multipliers', but has no 'optimizer'"):
        Optimizer([{"params": [first], "multipliers": ["lr"]}], sgd(0.25))


@pytest.mark.parametrize(
    ("multipliers", "error", "message"),
    [("lr", TypeError, "must be a list"), (["eps"], ValueError, "only 'lr' and 'weight_decay'")],
)
def test_wrong_multipliers_are_named(multipliers, error, message):
    with pytest.raises(error, match=message):
        start(adam(), multipliers)


def named(layout, rates, by):
    """An optimizer whose groups hold the parameters with the letters of each word."""
    params = {letter: zeros() for word in layout for letter in word}
    groups = [
        {"name": word, "params": [params[x] for x in word]}
        if by == "group"
        else {"params": [(x, params[x]) for x in word]}
        for word in layout
    ]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    return Optimizer(groups, sgd(1.0, 0.5)), params


@pytest.mark.parametrize("by", ["group", "parameter"])
def test_named_groups_keep_their_rates_and_states_in_another_order(by):
    first, params = named(["a", "bc"], [1.0, 2.0], by)
    step(first, {params["a"]: 2.0, params["b"]: 4.0, params["c"]: 6.0})
    optimizer, _ = named(["bc", "a"], [9.0, 9.0], by)
    optimizer.load_state_dict(checkpoint(first))
    assert moves(optimizer) == [2 * 3, 2 * 4, 2]


def test_parameters_may_change_groups_only_if_those_had_the_same_options():
    optimizer, _ = named(["ac", "b"], [9.0, 9.0], "parameter")
    with pytest.raises(ValueError, match="'c' was in a group with other options than 'a'"):
        optimizer.load_state_dict(checkpoint(named(["ab", "c"], [1.0, 2.0], "parameter")[0]))
    optimizer.load_state_dict(checkpoint(named(["ab", "c"], [2.0, 2.0], "parameter")[0]))
    assert moves(optimizer) == [2, 2, 2]


def test_a_users_rule_says_which_keys_of_the_groups_it_takes():
    def apply(grads, state, gain, low, high):
        return (grads * gain).clamp(low, high), {}

    given = {"hyperparameters": {"gain": 1.0, "low": -9.0, "high": 9.0}, "ranges": {"low": (-9, 0)}}
    tx = custom(apply, options={"boost": "gain", "bounds": ["low", "high"]}, fuse=True, **given)
    params = [torch.zeros(2, requires_grad=True) for _ in range(2)]
    groups = [{"params": params[0], "bounds": (-0.5, 2.0)}, {"params": params[1]}]
    optimizer = gradrail.Optimizer(groups, tx)
    for boost in (1.0, 3.0):
        optimizer.param_groups[1]["boost"] = boost
        for param in params:
            param.grad = torch.tensor([-1.0, 1.0])
        optimizer.step()
    assert [param.tolist() for param in params] == [[-1, 2], [-4, 4]]
    with pytest.raises(ValueError, match=r"options\['boost'\] is \['gian'\]"):
        custom(apply, options={"boost": "gian"}, **given)
