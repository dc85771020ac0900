"""What each of four gloo processes checks. `test_ranks.py` starts them."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, init_device_mesh

import gradrail
from gradrail._targets.native.assembler import Kernel
from tests.accelerator import pretending
from tests.low_precision.leaves import SETTINGS
from tests.processes import serve
from tests.support import assert_same, rule_by_rule

WORLD = 4
MESHES = {}
NARROWEST = {"weights": "compensated", "moments": "8bit"}


def a_model():
    """The first matrix has whole blocks and uneven shards. No shard of the second has."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(128, 70), nn.Tanh(), nn.Linear(70, 60), nn.Linear(60, 2))


def a_class(model, **options):
    return gradrail.optim.AdamW(model.parameters(), 0.01, max_grad_norm=1.0, **options)


def an_optimizer(model, **options):
    inner = gradrail.low_precision(gradrail.adamw(0.01), **options)
    return gradrail.Optimizer(model.parameters(), gradrail.clip_by_global_norm(1.0).chain(inner))


def started(mesh, make=a_class, options=NARROWEST):
    model = a_model().bfloat16()
    model = fully_shard(model, mesh=MESHES[mesh]) if mesh else model
    return model, make(model, **options)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def fit(model, optimizer, steps, seed=0):
    for step in steps:
        inputs = torch.randn(8, 128, generator=torch.Generator().manual_seed(seed + step))
        optimizer.zero_grad()
        model(inputs.bfloat16()).square().mean().backward()
        optimizer.step()
    return [whole(param) for param in model.parameters()]


def saved_by(run, **options):
    return dict(zip("mo", get_state_dict(*run, options=StateDictOptions(**options)), strict=True))


def load(run, folder, **options):
    loaded = saved_by(run, **options)
    dcp.load(loaded, checkpoint_id=folder)
    parts = {"model_state_dict": loaded["m"], "optim_state_dict": loaded["o"]}
    set_state_dict(*run, **parts, options=StateDictOptions(**options))
    return run


def distance(found, expected):
    """As a share of how far the expected parameters have come."""
    triples = zip(found, expected, a_model().bfloat16().parameters(), strict=True)
    errors, ways = zip(*(((x - y).norm(), (y - z).norm()) for x, y, z in triples), strict=True)
    return sum(errors) / sum(ways)


def ddp_replicas_stay_identical():
    for options in [{}, SETTINGS["both"], {"weights": "compensated", "moments": torch.bfloat16}]:
        model = nn.parallel.DistributedDataParallel(a_model().bfloat16())
        torch.manual_seed(dist.get_rank())
        optimizer = a_class(model, **options)
        own = fit(model, optimizer, range(4), 9 * dist.get_rank()), optimizer.state_dict()["state"]
        everyones = [None] * WORLD
        dist.all_gather_object(everyones, own)
        assert_same(everyones, [own] * WORLD)


def shards_step_in_the_kernel_as_the_whole_does():
    expected = fit(*started(None), range(4))
    run, steps = Kernel.run, []
    Kernel.run = lambda *args: steps.append(run(*args)) or steps[-1]
    found = fit(*started("line"), range(4))
    Kernel.run = run
    assert [type(step) for step in steps].count(tuple) == 4
    assert distance(found, expected) < 0.03
    for route in (pretending, rule_by_rule):
        with route():
            assert distance(fit(*started("line"), range(4)), found) < 0.01


def shards_resume_through_distributed_checkpoint():
    for number, make in enumerate([a_class, an_optimizer] * 3):
        options = {} if number > 3 else NARROWEST if number % 3 else SETTINGS["both"]
        form, folder = {"flatten_optimizer_state_dict": number > 1}, f"{sys.argv[1]}/same-{number}"
        unbroken = started("line", make, options)
        fit(*unbroken, range(2))
        dcp.save(saved_by(unbroken, **form), checkpoint_id=folder)
        resumed = load(started("line", make, options), folder, **form)
        assert_same(fit(*resumed, range(2, 4)), fit(*unbroken, range(2, 4)))


def a_checkpoint_loads_on_another_number_of_ranks():
    def state_of(run):
        return [{key: whole(x) for key, x in own.items()} for own in run[1].state.values()]

    first, folder = started("line"), f"{sys.argv[1]}/other"
    fit(*first, range(2))
    dcp.save(saved_by(first), checkpoint_id=folder)
    second = load(started("grid"), folder)
    assert_same(state_of(second), state_of(first))
    assert distance(fit(*second, range(2, 4)), fit(*first, range(2, 4))) < 0.03


def a_full_checkpoint_loads_on_one_process_and_shards_switch_their_format():
    first, alone = started("line"), started(None)
    fit(*first, range(2))
    saved = saved_by(first, full_state_dict=True)
    set_state_dict(*alone, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    wide = a_class(first[0], weights="compensated")
    wide.load_state_dict(first[1].state_dict())
    first[1].load_state_dict(wide.state_dict())
    assert distance(fit(*alone, range(2, 4)), fit(*first, range(2, 4))) < 0.03


CHECKS = {
    check.__name__: check
    for check in [
        ddp_replicas_stay_identical,
        shards_step_in_the_kernel_as_the_whole_does,
        shards_resume_through_distributed_checkpoint,
        a_checkpoint_loads_on_another_number_of_ranks,
        a_full_checkpoint_loads_on_one_process_and_shards_switch_their_format,
    ]
}


def make_meshes():
    MESHES["line"] = init_device_mesh("cpu", (WORLD,))
    MESHES["grid"] = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))


if __name__ == "__main__":
    serve(CHECKS, WORLD, make_meshes)
