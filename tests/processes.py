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


def outcomes_of(module, world, folder):
    """Each rank's result for each check. The module, run as a program, must call `serve`."""
    with contextlib.ExitStack() as stack:
        workers = [start_module(module, folder, rank) for rank in range(world)]
        for worker in workers:
            stack.callback(worker.join)
            stack.callback(worker.kill)
        deadline = time.monotonic() + 300
        for worker in workers:
            worker.join(max(deadline - time.monotonic(), 0))
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world)]


def assert_passed(outcomes, name):
    failures = {outcome.get(name, "never finished") for outcome in outcomes} - {"passed"}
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
