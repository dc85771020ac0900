"""`Optimizer.state` is the state itself, but what belongs to the whole chain outlives an entry."""

import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchopt
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradrail
from gradrail import Optimizer, adamw, chain, sgd
from gradrail._torch.holder import Holder
from tests.interop.either import step, zeros
from tests.interop.test_optimizer import BATCHES, SCHEDULE, fit, guarded, saved_and_loaded
from tests.support import assert_same, mlp, tensor

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)

TRACE = "inner/1/moments/trace"


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    ("edit", "rate"),
    [
        (lambda optimizer, first: optimizer.state.pop(first), 3),
        (lambda optimizer, first: optimizer.state[first].clear(), 3),
        (lambda optimizer, first: optimizer.state.clear(), 1),
        (lambda optimizer, first: setattr(optimizer, "state", {}), 1),
    ],
)
@pytest.mark.parametrize("is_the_groups", [False, True])
def test_a_schedule_outlives_an_entry_but_not_the_whole_state(count, edit, rate, is_the_groups):
    params, tx = [zeros() for _ in range(count)], sgd(lambda step: 1 + step, 0.5)
    group = {"params": params, "optimizer": tx} if is_the_groups else {"params": params}
    optimizer = Optimizer([group], chain() if is_the_groups else tx)
    for _ in range(2):
        step(optimizer, dict.fromkeys(params, 1.0))
    before = params[0].item()
    edit(optimizer, params[0])
    step(optimizer, dict.fromkeys(params, 1.0))
    assert before - params[0] == rate


@pytest.mark.parametrize(
    ("tx", "key"),
    [(sgd(1.0, 0.5), TRACE), (torchopt.sgd(1.0, 0.5), "inner/0/0/TraceState.trace")],
)
def test_references_stay_good_across_steps(tx, key):
    weight, other = zeros(1), zeros(1)
    optimizer = Optimizer([weight], tx)
    entries = optimizer.state[weight]
    step(optimizer, {weight: [1.0]})
    entries[key].fill_(4.0)
    step(optimizer, {weight: [1.0]})
    optimizer.add_param_group({"params": [other]})
    step(optimizer, {weight: [1.0]})
    entries[key] = own = tensor([8.0])
    step(optimizer, {weight: [1.0]})
    assert (weight, own) == (-1 - 3 - 2.5 - 5, 5)


def test_rows_may_be_cut_from_a_parameter_and_its_state_but_not_from_the_state_alone():
    weight = zeros(3)
    optimizer = Optimizer([weight], sgd(1.0, 0.5))
    step(optimizer, {weight: [2.0, 4.0, 6.0]})
    optimizer.state[weight][TRACE] = optimizer.state[weight][TRACE][1:]
    with pytest.raises(ValueError, match=r"trace' of parameter 0 is .*\(2,\), not .*\(3,\)"):
        step(optimizer, {weight: [0.0] * 3})
    weight.grad, weight.data = None, weight.data[1:].clone()
    step(optimizer, {weight: [0.0, 0.0]})
    assert weight.tolist() == [-6, -9]


def test_a_state_that_nobody_has_asked_for_keeps_no_old_tensor_alive():
    def update(updates, state, params=None):
        return updates, [state[0] + 1]

    first = [torch.zeros(2)]
    alive, weight = weakref.ref(first[0]), zeros(2)
    optimizer = Optimizer([weight], chain((lambda params: [first.pop()], update), sgd(1.0)))
    step(optimizer, {weight: [1.0, 1.0]})
    assert alive() is None
    assert optimizer.state[weight]["inner/0"].tolist() == [1, 1]


def test_one_tensor_given_to_two_parameters_is_not_stepped_twice():
    params, start = [zeros(1), zeros(1)], tensor([2.0])
    optimizer = Optimizer(params, sgd(1.0, 0.5))
    for param in params:
        optimizer.state[param][TRACE] = start
    step(optimizer, dict.fromkeys(params, (1.0,)))
    assert params == [-2, -2]


@pytest.mark.parametrize("make", [lambda x: Optimizer(x, adamw()), gradrail.optim.AdamW])
def test_reading_the_state_and_adding_groups_make_it_once(monkeypatch, make):
    starts, adopt = [], Holder.adopt
    params = [zeros(2) for _ in range(30)]
    optimizer = make(params[:1])
    monkeypatch.setattr(Holder, "adopt", lambda *x, **y: starts.append(1) or adopt(*x, **y))
    for param in params[1:]:
        optimizer.add_param_group({"params": [param]})
    for _ in range(3):
        step(optimizer, dict.fromkeys(params, (1.0, 1.0)))
        for param in params:
            optimizer.state[param]["note"] = param.sum()
    assert len(starts) == 1


@pytest.mark.parametrize("frozen", ["before", "after", "in mid-run"])
def test_a_distributed_checkpoint_resumes_with_the_first_layer_frozen(tmp_path, frozen):
    def start(is_frozen):
        model = mlp()
        model[0].requires_grad_(not is_frozen)
        return model, Optimizer(model.parameters(), guarded(adamw(SCHEDULE)))

    model, optimizer = start(False)
    fit(model, optimizer, BATCHES[:4])
    model[0].requires_grad_(frozen != "in mid-run")
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    other, resumed = start(frozen == "before")
    other[0].requires_grad_(frozen == "in mid-run")
    other.load_state_dict(model.state_dict())
    loaded = get_optimizer_state_dict(other, resumed)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(other, resumed, loaded)
    for each in (model, other):
        each[0].requires_grad_(False)
    assert_same(fit(other, resumed, BATCHES[4:]), fit(model, optimizer, BATCHES[4:]))


@pytest.mark.parametrize("start", [0, 2])
def test_a_run_rolls_back_to_a_distributed_checkpoint(tmp_path, start):
    model = mlp()
    optimizer = Optimizer(model.parameters(), guarded(adamw(SCHEDULE)))
    fit(model, optimizer, BATCHES[:start])
    expected = saved_and_loaded(optimizer.state_dict())
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    for _ in range(2):
        fit(model, optimizer, BATCHES[:2])
        loaded = get_optimizer_state_dict(model, optimizer)
        dcp.load(loaded, checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, optimizer, loaded)
        assert_same(optimizer.state_dict()["state"], expected["state"])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (adamw(SCHEDULE), guarded(adamw(SCHEDULE)), "skip_nonfinite starts afresh"),
        (chain(gradrail.monitor(), adamw(SCHEDULE)), adamw(SCHEDULE), "monitor in the checkpoint"),
        (sgd(0.1, 0.5), chain(gradrail.monitor(), sgd(0.1, 0.5)), "monitor starts afresh"),
    ],
)
def test_without_strict_the_rules_that_are_left_keep_their_state(old, new, message):
    model, other = mlp(), mlp()
    first, second = Optimizer(model.parameters(), old), Optimizer(other.parameters(), new)
    batches = [batch * 1e-3 for batch in BATCHES]  # which no clip touches
    fit(model, first, batches[:4])
    other.load_state_dict(model.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match=message):
        second.load_state_dict(first.state_dict(), strict=False)
    torch.testing.assert_close(fit(other, second, batches[4:]), fit(model, first, batches[4:]))


def test_without_strict_the_options_of_a_rule_that_has_gone_go_too():
    weight = zeros()
    optimizer = Optimizer([weight], sgd(1.0))
    with pytest.warns(UserWarning, match="scale_by_adam in the checkpoint has no place"):
        optimizer.load_state_dict(Optimizer([weight], adamw(2.0)).state_dict(), strict=False)
    step(optimizer, {weight: 1.0})
    assert weight == -2
