"""Checkpoints that commit ed6396f wrote go on as they did there.

`with_keys.pt` is what this file saves when it is run as a program against that commit. For each
case it holds the checkpoint after `MIDDLE` steps, and the parameters then and at the end. Leave
the cases as they are.
"""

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
from gradrail import adamw, chain, sgd

FILE = Path(__file__).with_name("with_keys.pt")
MIDDLE, END = 5, 9
SHAPES = {"weight": (2, 3), "bias": (2,), "head": (1, 2)}


@gradrail.factory
def own_rule(lr, is_declared=True):
    def init(params):
        sizes = params.full(0.0) if is_declared else torch.zeros(len(params))
        return {"mean": params.zeros(), "_sizes": sizes, "norm": 0.0}

    def apply(grads, state, lr):
        mean = state["mean"].lerp(grads, 0.5)
        sizes = state["_sizes"] + grads.norm("leaf")
        return mean / (1 + sizes) * -lr, {"mean": mean, "_sizes": sizes, "norm": grads.norm()}

    return gradrail.Rule(init, apply, hyperparameters={"lr": lr})


def is_matrix(path, leaf):
    return leaf.dim() > 1


def clippers():
    return chain(
        gradrail.monitor(3),
        gradrail.skip_nonfinite(max_consecutive=3),
        gradrail.skip_outliers(window=8),
        gradrail.clip_by_quantile(0.9, window=3),
        gradrail.clip_by_zscore(warmup=2, max_norm=5.0),
        gradrail.clip_by_leaf_ema(2.0, warmup=1, restart_after=2),
    )


CHAINS = {
    "adamw": lambda: clippers().chain(adamw(0.1, mask=is_matrix)),
    "scheduled": lambda: chain(
        gradrail.zero_nonfinite(), sgd(gradrail.linear_schedule(0.1, 0.01, 9), 0.9)
    ),
    "partition": lambda: gradrail.skip_nonfinite(
        gradrail.partition({True: gradrail.muon(0.1), False: gradrail.lion(0.01)}, is_matrix)
    ),
    "accumulate": lambda: gradrail.accumulate(
        gradrail.skip_nonfinite(gradrail.rmsprop(momentum=0.5)), 2
    ),
    "torchopt": lambda: clippers().chain(torchopt.adam(0.1)),
    "own rule": lambda: gradrail.skip_nonfinite(own_rule(0.1)),
}


def grads_at(step):
    grads = {}
    for place, (name, shape) in enumerate(SHAPES.items()):
        wave = torch.arange(1.0, 1 + torch.Size(shape).numel()) * (step + place + 1)
        grads[name] = wave.sin().view(shape) * (1 + step % 3)
    if step == 2:
        grads["bias"][0] = torch.nan
    return grads


class Functional:
    def __init__(self, name, params):
        self.params = params
        self.tx = CHAINS[name]()
        self.state = self.tx.init(params)

    def step(self, grads):
        self.state = self.tx.step(self.params, grads, self.state)[1]

    def save(self):
        return gradrail.state_dict(self.state)

    def load(self, saved):
        self.state = gradrail.load_state_dict(self.state, saved)


class AsOptimizer:
    """Its second group sets a rate, which is a multiplier for most of the chains."""

    def __init__(self, name, params):
        self.params = params
        first, *rest = params.items()
        groups = [{"params": [first]}, {"params": rest, "lr": 0.5}]
        has_a_value = name in ("adamw", "accumulate") or __name__ == "__main__"
        upgrade = {} if has_a_value else {"multipliers": ["lr"]}
        self.optimizer = self.saver = gradrail.Optimizer(groups, CHAINS[name](), **upgrade)

    def step(self, grads):
        for name, param in self.params.items():
            param.grad = grads[name]
        self.optimizer.step()

    def save(self):
        return self.saver.state_dict()

    def load(self, saved):
        self.saver.load_state_dict(saved)


class Attached(AsOptimizer):
    def __init__(self, name, params):
        self.params = params
        self.optimizer = torch.optim.SGD(list(params.items()), 0.1)
        self.saver = gradrail.attach(self.optimizer, gradrail.accumulate(clippers(), 2))


class Pickled(AsOptimizer):
    """The whole optimizer is the checkpoint."""

    def __init__(self, name, params):
        (Attached if name == "attached" else AsOptimizer).__init__(self, name, params)

    def save(self):
        return torch.tensor(list(pickle.dumps((self.params, self.optimizer))), dtype=torch.uint8)

    def load(self, saved):
        self.params, self.optimizer = pickle.loads(bytes(saved.tolist()))


CASES = {f"{way.__name__} {x}": (way, x) for way in (Functional, AsOptimizer) for x in CHAINS}
CASES["Attached"] = Attached, None
CASES |= {f"Pickled {name}": (Pickled, name) for name in ("scheduled", "attached")}


def started(case, values):
    way, name = CASES[case]
    return way(name, {key: torch.nn.Parameter(value.clone()) for key, value in values.items()})


def values_after(run, steps):
    for step in steps:
        run.step(grads_at(step))
    return {key: param.detach().clone() for key, param in run.params.items()}


@pytest.mark.parametrize("case", CASES)
def test_it_resumes_as_it_ran(case):
    saved, middle, end = torch.load(FILE, weights_only=True)[case]
    run = started(case, middle)
    run.load(saved)
    torch.testing.assert_close(values_after(run, range(MIDDLE, END)), end, rtol=1e-4, atol=1e-5)


def test_a_vector_that_was_only_guessed_to_be_for_the_leaves_loads_whole(monkeypatch):
    monkeypatch.setitem(CHAINS, "own rule", lambda: gradrail.skip_nonfinite(own_rule(0.1, False)))
    test_it_resumes_as_it_ran("AsOptimizer own rule")


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
@pytest.mark.parametrize("name", ["adamw", "scheduled", "own rule"])
def test_a_distributed_checkpoint_of_it_lacks_no_key(tmp_path, name):
    case = f"AsOptimizer {name}"
    saved, middle, end = torch.load(FILE, weights_only=True)[case]
    names = list(SHAPES)
    groups = [{**group, "params": group["param_names"]} for group in saved["param_groups"]]
    state = {names[index]: entries for index, entries in saved["state"].items()}
    dcp.save({"state": state, "param_groups": groups}, checkpoint_id=tmp_path)
    run = started(case, middle)
    model = torch.nn.ParameterDict(run.params)
    loaded = get_optimizer_state_dict(model, run.optimizer)
    dcp.load(loaded, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, run.optimizer, loaded)
    torch.testing.assert_close(values_after(run, range(MIDDLE, END)), end, rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    import copy

    records = {}
    for case in CASES:
        run = started(case, {name: torch.ones(shape) for name, shape in SHAPES.items()})
        middle = values_after(run, range(MIDDLE))
        records[case] = copy.deepcopy(run.save()), middle, values_after(run, range(MIDDLE, END))
    torch.save(records, FILE)
