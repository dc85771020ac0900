"""On two gloo processes, a job that torch's AdamW began goes on under ours, and back."""

import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh

import gradrail
from tests.integrations.test_zero import zero
from tests.interop.test_optimizer import BATCHES
from tests.processes import assert_passed_on_ranks, serve
from tests.support import NAN, assert_close, assert_same, mlp

KEYWORDS = {"max_grad_norm": 0.2, "skip_nonfinite": True}
LEGS = [(torch.optim.AdamW, {}), (gradrail.optim.AdamW, KEYWORDS), (torch.optim.AdamW, {})]


def groups(model):
    return [
        {"params": [*model[0].parameters()], "betas": (0.5, 0.9)},
        {"params": [*model[2].parameters()]},
    ]


def fit(model, optimizer, batches, keywords=()):
    """With the keywords, there is first a step with a NaN that only one rank holds."""
    for index, x in enumerate([*batches[:1] * bool(keywords), *batches]):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        if not keywords:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        elif index == 0:
            grad = model[0].weight.grad
            is_sharded = hasattr(grad, "to_local")
            if dist.get_rank() == 1 or not is_sharded:  # ZeRO gives it to one rank alone
                (grad.to_local() if is_sharded else grad).fill_(NAN)
        optimizer.step()
    optimizer.zero_grad()


def assert_as_on_one_rank(params):
    model = mlp()
    fit(model, torch.optim.AdamW(groups(model), 0.05), BATCHES)
    assert_close(params, list(model.parameters()), rtol=1e-4, atol=1e-5)


def through_fsdp2(name, options):
    mesh, folder = init_device_mesh("cpu", (2,)), f"{sys.argv[1]}/{name}"
    for turn, (kind, keywords) in enumerate(LEGS):
        model = fully_shard(mlp(), mesh=mesh)
        optimizer = kind(groups(model), 0.05, **keywords)
        if turn:
            loaded = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
            dcp.load(loaded, checkpoint_id=f"{folder}{turn - 1}")
            parts = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
            set_state_dict(model, optimizer, **parts, options=options)
        fit(model, optimizer, BATCHES[4 * turn : 4 * turn + 4], keywords)
        saved = dict(zip("mo", get_state_dict(model, optimizer, options=options), strict=True))
        dcp.save(saved, checkpoint_id=f"{folder}{turn}")
    assert_as_on_one_rank([param.full_tensor() for param in model.parameters()])


def fsdp2_with_a_distributed_checkpoint():
    through_fsdp2("sharded", None)


def fsdp2_with_whole_tensors():
    through_fsdp2("whole", StateDictOptions(full_state_dict=True))


def matrix_optimizers_under_fsdp2_skip_and_resume_and_step_as_on_one_rank():
    mesh = init_device_mesh("cpu", (2,))
    # A longer axis of these weights has a Gram matrix of low rank, and so no one basis.
    soap = {"precondition_frequency": 3, "max_precond_dim": 4}
    for name, options in {"Adafactor": {}, "Muon": {}, "NorMuon": {}, "SOAP": soap}.items():

        def start(model):
            own = [{"params": [x for x in model.parameters() if x.dim() == k]} for k in (2, 1)]
            own[1] |= {"use_muon": False} if "Muon" in name else {}  # noqa: B023
            return model, getattr(gradrail.optim, name)(own, 0.02, **options, **KEYWORDS)  # noqa: B023

        alone = start(mlp().double())
        unbroken, first, second = (start(fully_shard(mlp().double(), mesh=mesh)) for _ in range(3))
        batches, folder = [x.double() for x in BATCHES], f"{sys.argv[1]}/{name}"
        for run in (alone, unbroken, first):
            fit(*run, batches[:5], KEYWORDS)
        dcp.save(dict(zip("mo", get_state_dict(*first), strict=True)), checkpoint_id=folder)
        loaded = dict(zip("mo", get_state_dict(*second), strict=True))
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
        for run in (alone, unbroken, second):
            fit(*run, batches[5:], KEYWORDS)
        found, resumed = (
            [x.full_tensor() for x in run[0].parameters()] for run in (unbroken, second)
        )
        assert_same(resumed, found)
        assert_close(found, list(alone[0].parameters()))


def zero_redundancy_optimizer():
    model, saved = mlp(), None
    for turn, (kind, keywords) in enumerate(LEGS):
        optimizer = zero(groups(model), kind, lr=0.05, **keywords)
        if saved:
            optimizer.load_state_dict(saved)
        fit(model, optimizer, BATCHES[4 * turn : 4 * turn + 4], keywords)
        for rank in range(2):
            optimizer.consolidate_state_dict(rank)
            saved = optimizer.state_dict() if rank == dist.get_rank() else saved
    assert_as_on_one_rank(list(model.parameters()))


def a_process_group_joins_the_norms_of_pipeline_stages():
    weight = torch.zeros((), requires_grad=True)
    optimizer = gradrail.optim.SGD([weight], 1.0, **KEYWORDS, process_group=dist.group.WORLD)
    for grads in [(3.0, 4.0), (1.0, NAN)]:
        weight.grad = torch.tensor(grads[dist.get_rank()])
        optimizer.step()
    assert weight.item() == pytest.approx([-0.12, -0.16][dist.get_rank()])


def the_rules_of_before_span_that_group_too():
    weight = torch.zeros((), requires_grad=True)
    before = gradrail.clip_by_quantile(0.0).chain(gradrail.clip_by_zscore(max_norm=4.0))
    optimizer = gradrail.optim.SGD([weight], 1.0, before=before, process_group=dist.group.WORLD)
    for grads in [(3.0, 4.0), (40.0, 30.0)]:
        weight.grad = torch.tensor(grads[dist.get_rank()])
        optimizer.step()
    assert weight.item() == pytest.approx(-2.4 - 3.2)
    assert optimizer.metrics()["clip_by_quantile/norm"] == 50


CHECKS = {
    check.__name__: check
    for check in [
        fsdp2_with_a_distributed_checkpoint,
        fsdp2_with_whole_tensors,
        matrix_optimizers_under_fsdp2_skip_and_resume_and_step_as_on_one_rank,
        zero_redundancy_optimizer,
        a_process_group_joins_the_norms_of_pipeline_stages,
        the_rules_of_before_span_that_group_too,
    ]
}


def test_on_two_ranks(tmp_path):
    assert_passed_on_ranks(__name__, CHECKS, 2, tmp_path)


if __name__ == "__main__":
    serve(CHECKS, 2)
