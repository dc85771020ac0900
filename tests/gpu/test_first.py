"""The check that comes before any timing: the usual step beside torch's, in float64."""

import pytest
import torch

import gradrail
from gradrail._targets.triton import plan
from tests.gpu.cuda import no_sync
from tests.support import NAN, assert_close, assert_same, doubles, tensor
from tests.triton.device import DEVICE, fetched, in_triton, sent

SHAPES = [(3,), (16, 8), (2 * plan.PIECE + 3,)]


def test_auto_picks_triton():
    (choice,) = gradrail.backend_report([torch.ones(1, device=DEVICE)]).values()
    assert choice.startswith("triton")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_guard_clip_and_adamw_follow_torch_without_a_sync(dtype):
    start = [torch.randn(shape).to(dtype) for shape in SHAPES]
    params, wide = list(map(torch.nn.Parameter, sent(start))), list(map(doubles, start))
    tx = gradrail.skip_nonfinite().chain(gradrail.clip_by_global_norm(1.0))
    ours = gradrail.Optimizer(params, tx.chain(gradrail.adamw(0.25, weight_decay=0.1)))
    theirs = torch.optim.AdamW(wide, 0.25, weight_decay=0.1)
    for size in (1.0, NAN, 1e-3):
        for param, other in zip(params, wide, strict=True):
            grad = (torch.randn(param.shape) * size).to(dtype)
            param.grad, other.grad = sent(grad), doubles(grad)
        with in_triton(), no_sync():
            ours.step()
        if torch.nn.utils.clip_grad_norm_(wide, 1.0).isfinite():
            theirs.step()
    tolerance = max(2 * torch.finfo(dtype).eps, 1e-5)
    assert_close(list(map(doubles, fetched(params))), wide, rtol=tolerance, atol=tolerance)
    assert ours.metrics()["skip_nonfinite/skipped_steps"] == 1


def test_the_drop_in_clip():
    weight = torch.zeros(2, device=DEVICE)
    weight.grad = sent(tensor([6.0, 8.0]))
    with in_triton(), no_sync():
        norm = gradrail.clip_grad_norm_([weight], 5.0)
    assert_same(fetched(norm), tensor(10.0))
    assert_close(fetched(weight.grad), tensor([3.0, 4.0]))
