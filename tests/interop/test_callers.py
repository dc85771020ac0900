"""The libraries that call an optimizer still have the frames and closures that are read."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.optim import ZeroRedundancyOptimizer

from gradrail._torch import callers


class Asking(torch.optim.SGD):
    """It notes what is known of its caller in each of its methods."""

    def __init__(self, params, lr=1.0):
        super().__init__(params, lr, momentum=0.5)
        self.zero, self.steps, self.saves = callers.calling_zero(), [], []

    def step(self, **keywords):
        self.steps.append((callers.calling_scaler(), callers.is_priming()))
        super().step()

    def state_dict(self):
        self.saves.append(
            (callers.is_for_distributed_checkpoint(), callers.is_for_a_full_checkpoint())
        )
        return super().state_dict()


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_grad_scaler():
    model, scaler = torch.nn.Linear(1, 1), torch.amp.GradScaler("cpu")
    optimizer = Asking(model.parameters())
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(optimizer, weight=2)
    optimizer.step()
    assert optimizer.steps == [((scaler, optimizer, {"weight": 2}), False), (None, False)]


def test_a_zero_redundancy_optimizer(one_rank):
    zero = ZeroRedundancyOptimizer(torch.nn.Linear(1, 1).parameters(), Asking, lr=1.0)
    assert zero.optim.zero is zero
    assert Asking(torch.nn.Linear(1, 1).parameters()).zero is None


def test_a_distributed_checkpoint(one_rank):
    model = torch.nn.Linear(1, 1)
    optimizer = Asking(model.parameters())
    saved = get_optimizer_state_dict(model, optimizer)
    full = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    set_optimizer_state_dict(model, optimizer, saved, options=full)
    optimizer.state_dict()
    assert optimizer.steps == [(None, True)]
    assert optimizer.saves == [(True, False), (True, True), (False, False)]
