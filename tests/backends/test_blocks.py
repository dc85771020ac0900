"""Leaves that are worked on block by block."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradrail
from tests.support import NAN, assert_close, once, rule_by_rule

RULES = {
    "unit": lambda backend: gradrail.clip_by_param_norm(0.5, backend=backend),
    "leaf": lambda backend: gradrail.clip_by_leaf_norm(0.5, 3.0, backend=backend),
    "mean": lambda backend: gradrail.clip_per_example(0.5, backend=backend),
    "each": lambda backend: gradrail.clip_per_example(0.5, reduce=None, backend=backend),
}


def expected(name, grad, param):
    norm = torch.linalg.vector_norm
    axes = tuple(range(1, grad.dim()))
    if name == "leaf":
        return grad * (0.5 / norm(grad, 3)).clamp(max=1).nan_to_num(1)
    limit = 0.5 * (norm(param, dim=axes, keepdim=True) if name == "unit" else 1)
    factor = (limit / norm(grad, dim=axes, keepdim=True)).clamp(max=1)
    if name == "unit":
        return grad * factor.nan_to_num(1)
    return (
        (grad * factor).nan_to_num(0).mean(0) if name == "mean" else (grad * factor).nan_to_num(0)
    )


@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("shape", [(23, 3), (3, 23), (3, 2, 17), (1, 40)])
@pytest.mark.parametrize("bad", [False, True])
def test_any_cut_gives_the_float64_result(name, shape, bad, backend, inplace, monkeypatch):
    monkeypatch.setattr("gradrail._targets.blocks._ON_HOST", 8)
    monkeypatch.setattr("gradrail._targets.blocks._ON_DEVICE", 8)
    grad, param = (torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]) for _ in range(2))
    grad[-1, -1] *= NAN if bad else 1
    wanted = expected(name, grad.double(), param.double()).float()
    assert_close(once(RULES[name](backend), grad, inplace, param)[0], wanted)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.dtype == torch.float64:
            self.entries = max(self.entries, result.numel())
        return result


@pytest.mark.parametrize("name", RULES)
def test_no_float64_copy_of_a_whole_leaf_is_made(name, way, inplace):
    grad = torch.randn(1 << 17, 8).T
    with rule_by_rule(), Largest() as largest:
        once(RULES[name](way), grad, inplace, torch.ones_like(grad))
    assert 0 < largest.entries <= grad.numel() / 16
