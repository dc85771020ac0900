import pytest
import torch
from accelerate import Accelerator
from lightning import Fabric
from lightning.fabric.plugins import MixedPrecision

import gradrail
from tests.interop.either import either, zeros
from tests.interop.test_attach import guarded
from tests.interop.test_optimizer import BATCHES, muon_and_adamw
from tests.support import NAN, assert_close, assert_same, mlp, tensor

pytestmark = pytest.mark.filterwarnings("ignore:::accelerate", "ignore:::lightning")


def start():
    accelerator, model = Accelerator(cpu=True), mlp()
    optimizer = gradrail.Optimizer(model.parameters(), muon_and_adamw(), multipliers=["lr"])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    return accelerator, *accelerator.prepare(model, optimizer, scheduler)


def fit(accelerator, model, optimizer, scheduler, batches):
    for x in batches:
        optimizer.zero_grad()
        accelerator.backward(model(x).square().mean())
        optimizer.step()
        scheduler.step()
    return list(model.parameters()), optimizer.optimizer.metrics()


def test_save_state_resumes_our_optimizer_bit_for_bit(tmp_path):
    unbroken = start()
    fit(*unbroken, [BATCHES[0] * NAN, *BATCHES[:5]])
    unbroken[0].save_state(tmp_path)
    resumed = start()
    resumed[0].load_state(tmp_path)
    results = fit(*resumed, BATCHES[5:]), fit(*unbroken, BATCHES[5:])
    assert_same(*results)
    assert results[0][1]["skip_nonfinite/skipped_steps"] == 1


def with_a_scaler():
    """Accelerate itself makes one only on a GPU."""
    accelerator = Accelerator(cpu=True)
    accelerator.scaler = torch.amp.GradScaler("cpu")
    return accelerator


def prepared(accelerator, model, optimizer):
    return accelerator.prepare(optimizer), accelerator.backward


def set_up(fabric, model, optimizer):
    return fabric.setup(model, optimizer)[1], fabric.backward


WRAPPERS = {
    "accelerate": lambda *x: prepared(Accelerator(cpu=True), *x),
    "accelerate, scaled": lambda *x: prepared(with_a_scaler(), *x),
    "fabric": lambda *x: set_up(Fabric(accelerator="cpu"), *x),
    "fabric, scaled": lambda *x: set_up(
        Fabric(
            accelerator="cpu",
            plugins=MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu")),
        ),
        *x,
    ),
}


@pytest.mark.parametrize("name", WRAPPERS)
@pytest.mark.parametrize("inner", [torch.optim.SGD, gradrail.Optimizer])
def test_a_trainers_wrapper_passes_on_weight_and_flush(name, inner):
    model = torch.nn.ParameterList([zeros()])
    rate = gradrail.sgd(1.0) if inner is gradrail.Optimizer else 1.0
    optimizer, backward = WRAPPERS[name](model, inner(model.parameters(), rate))
    handle = gradrail.attach(optimizer, gradrail.skip_nonfinite(gradrail.accumulate(guarded(9), 5)))
    for grad, weight in [(1.0, 3), (NAN, 2), (5.0, 1)]:
        optimizer.zero_grad()
        backward(model[0] * grad)
        optimizer.step(weight=weight, flush=weight == 1)
        assert handle.stepped == (weight == 1)
    assert (model[0], handle.metrics()["skip_nonfinite/skipped_steps"]) == (-2, 1)


@either
def test_accelerate_still_learns_of_an_overflow(make):
    accelerator, weight = with_a_scaler(), zeros()
    optimizer, _ = make([weight], guarded().chain)
    optimizer = accelerator.prepare(optimizer)
    for grad in (NAN, 5.0):
        optimizer.zero_grad()
        accelerator.backward(weight * grad)
        optimizer.step()
        assert optimizer.step_was_skipped == (grad != 5)
    assert_close(weight, tensor(-1.0))
