import pytest
import torch
from accelerate import Accelerator

import gradrail
from tests.interop.test_optimizer import BATCHES, muon_and_adamw
from tests.support import NAN, assert_same, mlp

pytestmark = pytest.mark.filterwarnings("ignore:::accelerate")


def start():
    accelerator, model = Accelerator(cpu=True), mlp()
    optimizer = gradrail.Optimizer(model.parameters(), muon_and_adamw())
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
