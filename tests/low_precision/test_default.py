"""An optimizer rounds half-precision weights at random, unless it is told otherwise."""

import copy as copying

import pytest
import torch
import torchopt

import gradrail
from gradrail import Optimizer, adamw, chain, low_precision, optim, sgd
from tests.interop.test_optimizer import saved_and_loaded
from tests.low_precision.leaves import HALVES, guarded
from tests.optim.test_checkpoints import by_distributed_checkpoint, by_pickle, by_state_dict
from tests.optim.twins import advance, parameters, params_of
from tests.support import NAN, assert_same, by_name_too, copy, rule_by_rule

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)


def ones(dtype=torch.bfloat16):
    return torch.ones(16, 64, dtype=dtype, requires_grad=True)


def fallen(optimizer, steps=100):
    """How far each parameter falls on average, on gradients of 1."""
    for _ in range(steps):
        for param in params_of(optimizer):
            param.grad = torch.ones_like(param)
        optimizer.step()
    return [1 - param.double().mean().item() for param in params_of(optimizer)]


@pytest.mark.parametrize("make", [lambda x: optim.SGD(x, 1e-4), lambda x: Optimizer(x, sgd(1e-4))])
@pytest.mark.parametrize("dtype", HALVES)
def test_a_thousand_steps_far_below_the_spacing_add_up(make, dtype):
    assert fallen(make([ones(dtype)]), 1000) == pytest.approx([0.1], rel=0.03)


@pytest.mark.parametrize("dtype", HALVES)
@by_name_too
def test_they_do_on_every_backend_and_with_the_same_bits(backend, dtype):
    found, expected = (Optimizer([ones(dtype)], sgd(2.0**-13, backend=backend)) for _ in range(2))
    assert fallen(found, 40) == pytest.approx([40 * 2.0**-13], rel=0.1)
    with rule_by_rule():
        fallen(expected, 40)
    assert_same(params_of(found), params_of(expected))


@pytest.mark.parametrize("name", optim.__all__)
def test_every_class_moves_as_in_float32(name):
    options = {"Adadelta": {"lr": 0.1}, "LARS": {"lr": 0.03}, "Muon": {"lr": 3e-3}}.get(name)
    # All the gradients are alike, so rounding would decide all but one vector of a basis.
    options = {"lr": 5e-4, "max_precond_dim": 0} if name == "SOAP" else options
    options = {"estim_lr0": 1e-4, "estim_lr_coef": 1e-3} if name == "Prodigy" else options
    found, expected = (
        fallen(getattr(optim, name)([ones(dtype)], **options or {"lr": 5e-4}), 60)
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert 0.003 < expected[0] < 60 * 2.0**-9
    assert found == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    "tx",
    [
        torchopt.sgd(5e-4),
        gradrail.accumulate(sgd(1e-3), 2),
        chain(gradrail.add_noise(0.0, 0.0), sgd(5e-4), gradrail.average_params()),
        gradrail.partition({0: sgd(5e-4), 1: gradrail.accumulate(sgd(1.0), 999)}, [0, 1]),
        low_precision(sgd(5e-4), moments="8bit"),
    ],
)
def test_so_does_any_chain(tx):
    assert fallen(Optimizer([ones(), ones()], tx), 60)[0] == pytest.approx(0.03, rel=0.1)


def test_and_a_model_that_is_cast_later():
    weight = ones(torch.float32)
    optimizer = optim.SGD([weight], 5e-4)
    fallen(optimizer, 1)
    weight.data = weight.data.bfloat16()
    assert fallen(optimizer, 60) == pytest.approx([0.03], rel=0.1)


def test_nearest_loses_them_as_torch_and_a_bare_step_do():
    assert fallen(optim.SGD([ones()], 1e-4, weights="nearest")) == [0]
    parts = {0: low_precision(sgd(1e-3), weights="nearest"), 1: sgd(1e-3)}
    optimizer = Optimizer([ones(), ones()], gradrail.partition(parts, [0, 1]))
    assert fallen(optimizer) == [0, pytest.approx(0.1, rel=0.05)]
    tx, params = sgd(1e-3), [ones().detach()]
    assert_same(tx.step(params, copy(params), tx.init(params))[0], [ones()])


@pytest.mark.parametrize("dtype", HALVES)
def test_a_weight_goes_to_a_neighbour_and_a_finite_one_stays_finite(route, dtype):
    info = torch.finfo(dtype)
    starts = [1.0, -3.0, 0.0, info.tiny / 4, info.max, -torch.inf, NAN]
    steps = [info.eps / 2, info.eps, info.tiny * info.eps / 2, 0.0, info.max * info.eps / 4, 1, 1]
    weight = torch.tensor(starts, dtype=dtype).repeat(200, 1).requires_grad_()
    weight.grad = -torch.tensor(steps, dtype=dtype).repeat(200, 1)
    weight.grad[:, 2] = -info.tiny
    rate = torch.tensor([1.0, 1.0, info.eps / 2, 1.0, 1.0, 1.0, 1.0]).repeat(200, 1)
    Optimizer([weight], sgd([rate], backend=route)).step()
    found = [sorted(set(column.tolist())) for column in weight.T[:-1]]
    above = [1 + info.eps, -3 + 2 * info.eps, info.tiny * info.eps]
    assert found == [*map(list, zip(starts, above, strict=False)), *([x] for x in starts[3:-1])]
    assert weight[:, -1].isnan().all()


@pytest.mark.parametrize("tx", [guarded(adamw(0.01)), gradrail.clip_by_param_norm().chain(adamw())])
def test_the_step_is_one_program_that_copies_no_leaf_and_adds_no_state(tx, taken, monkeypatch):
    monkeypatch.delattr("gradrail._rule.in_place.Staging")
    shapes = []
    for dtype in (torch.bfloat16, torch.float32):
        weight = torch.ones(4, 3, 2, 2, dtype=dtype).to(memory_format=torch.channels_last)
        optimizer = Optimizer([weight.requires_grad_()], tx)
        fallen(optimizer, 3)
        shapes.append({k: getattr(x, "shape", x) for k, x in optimizer.state[weight].items()})
    assert taken["steps"] == 6
    assert shapes[0] == shapes[1]


def test_a_skipped_step_leaves_no_trace(route):
    found, expected = (Optimizer([ones()], guarded(sgd(1e-3, backend=route), route)) for _ in "ab")
    fallen(found, 2)
    params_of(found)[0].grad[0, 0] = NAN
    found.step()
    assert fallen(found, 2) == fallen(expected, 4)


@pytest.mark.parametrize("carry", [by_state_dict, by_distributed_checkpoint, by_pickle])
@pytest.mark.parametrize("name", [*optim.__all__, "Optimizer"])
def test_a_resumed_run_is_the_unbroken_one(name, carry, tmp_path):
    def start(params):
        if name == "Optimizer":
            return Optimizer(params, sgd(0.01))
        # Such a checkpoint has only torch's keys, among which these classes have no count.
        countless = "SGD", "Muon", "LARS", "Lion"
        lacks_a_count = name in countless and carry is by_distributed_checkpoint
        return getattr(optim, name)(params, weights="stochastic" if lacks_a_count else None)

    unbroken, first = (start(parameters(torch.bfloat16)) for _ in range(2))
    advance(unbroken, range(8))
    advance(first, range(4))
    second = start(params_of(first))
    second = carry(first, second, tmp_path) or second
    advance(second, range(4, 8))
    assert_same(params_of(second), params_of(unbroken))


def test_without_its_own_count_muon_goes_by_that_of_its_adamw_group():
    def start(params):
        return optim.Muon([{"params": params[:2]}, {"params": params[2:], "use_muon": False}])

    unbroken = start(parameters(torch.bfloat16))
    advance(unbroken, range(4))
    resumed = start(copying.deepcopy(params_of(unbroken)))
    saved = saved_and_loaded(unbroken.state_dict())
    del saved["gradrail"]
    resumed.load_state_dict(saved)
    for optimizer in (unbroken, resumed):
        advance(optimizer, range(4, 8))
    assert_same(params_of(resumed), params_of(unbroken))


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_torchs_distributed_checkpoint_lacks_no_key(name, tmp_path):
    params = parameters(torch.bfloat16)
    theirs, ours = getattr(torch.optim, name)(params, 0.5), getattr(optim, name)(params)
    advance(theirs, range(3))
    by_distributed_checkpoint(theirs, ours, tmp_path)
    assert ours.param_groups[0]["lr"] == 0.5
    assert [list(ours.state[x]) for x in params] == [list(theirs.state[x]) for x in params]
