"""Muon, whose matrix products torch takes between the kernels."""

import pytest
import torch

import gradrail
from tests.gpu.cuda import no_sync
from tests.support import doubles
from tests.triton.device import fetched, sent


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(32, 96), (96, 32)])
def test_it_takes_torchs_step_without_a_sync(shape, dtype):
    def moved(params, grads, make):
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        optimizer = make(params, 0.5)
        with no_sync():
            optimizer.step()
        return doubles(torch.stack(fetched(params)))

    grads = [torch.randn(shape).to(dtype) for _ in range(3)]
    params = [torch.zeros_like(grad) for grad in grads]
    ours = moved(sent(params), sent(grads), gradrail.optim.Muon)
    theirs = moved(sent(params), sent(grads), torch.optim.Muon)
    # torch iterates in bf16.
    assert (ours - theirs).norm() < 0.05 * theirs.norm()
