"""The checkpoints and pickles of optimizers that commit 08efcb8 wrote go on as they did there.

`optimizers.pt` is what this file saves when it is run as a module against that commit. For each
case it holds a checkpoint and a pickle after `MIDDLE` steps, and the parameters then and at the
end. Leave the cases as they are.
"""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchopt
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradrail
from gradrail import adamw, chain, optim, sgd

FILE = Path(__file__).with_name("optimizers.pt")
MIDDLE, END = 4, 7
FALLING = gradrail.linear_schedule(0.1, 0.01, 9)


def with_groups(tx, first=None, second=None, multipliers=()):
    def make(params):
        groups = [{"params": params[:1], **(first or {})}, {"params": params[1:], **(second or {})}]
        if __name__ != "__main__":
            return gradrail.Optimizer(groups, tx, multipliers=multipliers)
        groups[1].pop("multipliers", None)  # that commit did not have them
        return gradrail.Optimizer(groups, tx)

    return make


def of_a_class(name, **options):
    return lambda params: getattr(optim, name)(params, **options)


GUARDED = {"max_grad_norm": 2.0, "skip_nonfinite": True}
WIDE = {
    "values": with_groups(adamw(0.1), second={"lr": 0.05, "weight_decay": 0.3}),
    "multipliers of 1": with_groups(adamw(FALLING, weight_decay=FALLING)),
    "a decay turned off": with_groups(adamw(0.1, weight_decay=FALLING), {"weight_decay": 0.0}),
    "multipliers": with_groups(
        adamw(FALLING, weight_decay=FALLING),
        second={"lr": 0.5, "weight_decay": 2.0},
        multipliers=["lr", "weight_decay"],
    ),
    "a value beside a multiplier": with_groups(
        gradrail.skip_nonfinite(),
        {"optimizer": adamw(0.1), "lr": 0.05},
        {"optimizer": sgd(FALLING, 0.9), "lr": 0.5, "multipliers": ["lr"]},
    ),
    "torchopt": with_groups(torchopt.adam(0.1), second={"lr": 0.5}, multipliers=["lr"]),
    "average": with_groups(chain(sgd(0.1), gradrail.average_params(0.75))),
    "before": of_a_class("AdamW", **GUARDED, before=gradrail.clip_by_leaf_ema(2.0, warmup=1)),
    "SGD": of_a_class("SGD", lr=0.1, momentum=0.9, **GUARDED),
}
CLASSES = ["ADOPT", "AdEMAMix", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax"]
CLASSES += ["LAMB", "LARS", "Muon", "NAdam", "RAdam", "RMSprop", "ScheduleFreeAdamW"]
WIDE |= {name: of_a_class(name, lr=0.1, **GUARDED) for name in CLASSES}
WIDE["Prodigy"] = of_a_class("Prodigy", estim_lr0=0.01)
HALF = {
    "nearest": of_a_class("AdamW", lr=0.01, weights="nearest"),
    "compensated": of_a_class("AdamW", lr=0.01, weights="compensated"),
    "stochastic": of_a_class("AdamW", lr=0.01, weights="stochastic"),
    "bf16 moments": of_a_class("AdamW", lr=0.01, weights="nearest", moments=torch.bfloat16),
}
CODED = {
    "8bit": of_a_class("AdamW", lr=0.01, weights="compensated", moments="8bit"),
    "8bit amsgrad": of_a_class("Adam", lr=0.01, amsgrad=True, weights="nearest", moments="8bit"),
    "8bit Optimizer": with_groups(
        gradrail.low_precision(adamw(0.01), weights="stochastic", moments="8bit")
    ),
}
CASES = WIDE | HALF | CODED
UNPICKLABLE = ["torchopt"]


def first_values(case):
    shapes = [(32, 128) if case in CODED else (2, 3), (1, 2)]
    return [
        wave(shape, 1).to(torch.float32 if case in WIDE else torch.bfloat16) for shape in shapes
    ]


def wave(shape, frequency):
    return (torch.arange(1.0, 1 + torch.Size(shape).numel()) * frequency).sin().view(shape)


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def values_after(optimizer, steps):
    for step in steps:
        for param in params_of(optimizer):
            param.grad = (wave(param.shape, step + 2) + 0.5).to(param.dtype)
        optimizer.step()
    optimizer.zero_grad()
    return [param.detach().clone() for param in params_of(optimizer)]


def outcome(case, optimizer):
    found = values_after(optimizer, range(MIDDLE, END))
    if case in ("average", "ScheduleFreeAdamW"):
        with optimizer.evaluating():
            found += values_after(optimizer, [])
    return found


def started(case, values):
    return CASES[case]([torch.nn.Parameter(value.clone()) for value in values])


@pytest.fixture(scope="module")
def records():
    return torch.load(FILE, weights_only=True)


def assert_ends_alike(case, optimizer, record):
    found = outcome(case, optimizer)
    if case in CODED:  # whose smallest entries, and whose maxima, are no longer rounded at random
        error = (found[0] - record["end"][0]).norm()
        assert error < 0.05 * (record["end"][0] - record["middle"][0]).norm()
    else:
        torch.testing.assert_close(found, record["end"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes_as_it_ran(records, case):
    optimizer = started(case, records[case]["middle"])
    optimizer.load_state_dict(records[case]["checkpoint"])
    assert_ends_alike(case, optimizer, records[case])


@pytest.mark.parametrize("case", [case for case in CASES if case not in UNPICKLABLE])
def test_a_pickle_resumes_as_it_ran(records, case):
    assert_ends_alike(case, pickle.loads(records[case]["pickle"].numpy()), records[case])


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
@pytest.mark.parametrize(
    "case", [*HALF, "8bit", "multipliers", "SGD", "LAMB", "Prodigy", "ScheduleFreeAdamW", "average"]
)
def test_a_distributed_checkpoint_resumes_as_it_ran(records, case, tmp_path):
    saved = records[case]["checkpoint"]
    groups = [{**own, "params": list(map(str, own["params"]))} for own in saved["param_groups"]]
    state = {str(index): entries for index, entries in saved["state"].items()}
    dcp.save({"state": state, "param_groups": groups}, checkpoint_id=tmp_path)
    optimizer = started(case, records[case]["middle"])
    model = torch.nn.ParameterList(params_of(optimizer))
    loaded = get_optimizer_state_dict(model, optimizer)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=case == "average")
    dcp.load(loaded, checkpoint_id=tmp_path, planner=planner)
    set_optimizer_state_dict(model, optimizer, loaded)
    assert_ends_alike(case, optimizer, records[case])


if __name__ == "__main__":
    written = {}
    for case in CASES:
        optimizer = started(case, first_values(case))
        record = written[case] = {"middle": values_after(optimizer, range(MIDDLE))}
        record["checkpoint"] = copy.deepcopy(optimizer.state_dict())
        if case not in UNPICKLABLE:
            record["pickle"] = torch.tensor(list(pickle.dumps(optimizer)), dtype=torch.uint8)
        record["end"] = outcome(case, optimizer)
    torch.save(written, FILE)
