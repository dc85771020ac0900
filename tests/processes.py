"""Runs checks on several gloo processes. Starting them is slow, so each takes all the checks."""

import contextlib
import datetime
import json
import os
import sys
import time
import traceback
import warnings

import torch
import torch.distributed as dist

from tests.forks import start_module

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def assert_passed_on_ranks(module, checks, world, folder):
    """The module, run as a program, must call `serve` with these checks."""
    with contextlib.ExitStack() as stack:
        workers = [start_module(module, folder, rank) for rank in range(world)]
        for worker in workers:
            stack.callback(worker.join)
            stack.callback(worker.kill)
        deadline = time.monotonic() + 300
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]
    outcomes = {(name, rank.get(name, "never finished")) for name in checks for rank in ranks}
    failures = sorted(f"{name}: {outcome}" for name, outcome in outcomes if outcome != "passed")
    assert not failures, "\n".join(failures)


def serve(checks, world, prepare=lambda: None):
    folder, rank = sys.argv[1], int(sys.argv[2])
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    warnings.filterwarnings("error", module="gradrail")
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", timeout, world, rank)
    prepare()
    outcomes = {}
    for name, function in checks.items():
        torch.manual_seed(0)
        try:
            function()
            outcomes[name] = "passed"
        except Exception:
            outcomes[name] = traceback.format_exc()
        with open(f"{folder}/{rank}.json", "w") as file:
            json.dump(outcomes, file)
        dist.barrier()
    dist.destroy_process_group()
