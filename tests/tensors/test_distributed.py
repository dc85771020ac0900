import contextlib
import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.tensors.ranks import CHECKS, WORLD

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """Each rank's result for each check. Starting the processes is slow, so it is done once."""
    folder = tmp_path_factory.mktemp("ranks")
    with contextlib.ExitStack() as stack:
        workers = []
        for rank in range(WORLD):
            command = [sys.executable, "-m", "tests.tensors.ranks", str(folder), str(rank)]
            workers.append(subprocess.Popen(command, cwd=ROOT, env={**os.environ, **LOOPBACK}))
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].kill)
        with contextlib.suppress(subprocess.TimeoutExpired):
            for worker in workers:
                worker.wait(timeout=200)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(WORLD)]


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", CHECKS)
def test_on_four_ranks(outcomes, name):
    failures = {outcome.get(name, "never finished") for outcome in outcomes} - {"passed"}
    assert not failures, "\n".join(failures)
