"""Chains that `Optimizer` takes a step with, and two FSDP2 ranks that take one."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import clip_grad_norm_

import gradrail
from benchmarks.contenders import LIMITS, guarded_clip
from benchmarks.measure import Contender, race, steady_the_allocator
from benchmarks.steps import RATE
from benchmarks.workloads import Shapes
from gradrail import Leaves, adamw, chain

_LIMIT = LIMITS["active"]


@gradrail.factory
def adabelief(lr: float, b1: float = 0.9, b2: float = 0.999) -> gradrail.Rule:
    """A user's rule with two moments: AdaBelief (Zhuang et al., 2020), with decoupled decay."""

    def init(params: Leaves) -> dict[str, Any]:
        return {"mean": params.zeros(), "spread": params.zeros()}

    def apply(grads: Any, state: Any, params: Any, lr: Any) -> tuple[Leaves, dict[str, Any]]:
        count = state["_step"] + 1
        mean = b1 * state["mean"] + (1 - b1) * grads
        spread = b2 * state["spread"] + (1 - b2) * (grads - mean) ** 2
        step = mean / (1 - b1**count) / ((spread / (1 - b2**count)).sqrt() + 1e-8)
        return -lr * (step + 0.01 * params), {"mean": mean, "spread": spread}

    return gradrail.Rule(init, apply, hyperparameters={"lr": lr}, needs=["params"], fuse=True)


def _two_clips(count: int) -> Any:
    clips = gradrail.clip_by_zscore(max_norm=_LIMIT), gradrail.clip_by_value(_LIMIT / 1e3)
    return chain(gradrail.skip_nonfinite(), *clips, adamw(RATE))


def _two_optimizers(count: int) -> Any:
    labels = [index % 2 for index in range(count)]
    parts = gradrail.partition({0: adamw(RATE), 1: gradrail.lion(RATE)}, labels)
    return guarded_clip(_LIMIT).chain(parts)


# Each is given the number of leaves.
CHAINS: dict[str, Callable[[int], Any]] = {
    "adamw": lambda count: guarded_clip(_LIMIT).chain(adamw(RATE)),
    "a user's rule": lambda count: guarded_clip(_LIMIT).chain(adabelief(RATE)),
    "ZClip, value clip": _two_clips,
    "partition": _two_optimizers,
}


def on_two_ranks(shapes: Shapes) -> dict[str, float]:
    """The first rank's times for the first chain and for torch, with one thread on each rank."""
    results = mp.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(_rank, (shapes, Path(folder, "store").as_uri(), results), nprocs=2)
    return results.get()


def _rank(rank: int, shapes: Shapes, store: str, results: Any) -> None:
    torch.set_num_threads(1)
    steady_the_allocator()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    ours, theirs = _sharded(shapes), _sharded(shapes)
    optimizer = gradrail.Optimizer(ours, CHAINS["adamw"](len(ours)))
    fused = torch.optim.AdamW(theirs, RATE, fused=True)
    entries = {
        "ours": Contender(optimizer.step, dist.barrier),
        "torch": Contender(lambda: (clip_grad_norm_(theirs, _LIMIT), fused.step()), dist.barrier),
    }
    # Each round is one call, and the time of an all-reduce varies severalfold.
    times = race(entries, rounds=60, in_lockstep=True)
    if rank == 0:
        results.put(times)
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # for the reason that examples/sharded.py gives


def _sharded(shapes: Shapes) -> list[torch.Tensor]:
    model = torch.nn.Module()
    for index, shape in enumerate(shapes):
        model.register_parameter(f"p{index}", torch.nn.Parameter(torch.randn(shape)))
    params = list(fully_shard(model, mesh=init_device_mesh("cpu", (2,))).parameters())
    for param in params:
        param.grad = param.detach().clone()
    return params
