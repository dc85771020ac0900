"""Random chains give what they gave at commit 30b59bb, which had another engine.

`oracle.json` is what this file writes when it is run as a module against that commit. Leave the
chains of tests/chains.py as they are, or it no longer describes them.
"""

import json
import random
import warnings
from pathlib import Path

import pytest
import torch

import gradrail
from tests.chains import a_chain, a_problem
from tests.core.test_random_chains import by_step, by_update, without_ties
from tests.support import copy

FILE = Path(__file__).with_name("oracle.json")
SEEDS = range(1000, 1100)


def withholds_inside(tx):
    """At that commit, the stages after such a one stepped on zeros."""
    text = repr(tx)
    is_nested = any(word in text for word in ("masked", "partition", "skip_nonfinite(chain"))
    return "accumulate" in text or "inner=" in text or ("skip_outliers" in text and is_nested)


def a_case(seed):
    torch.manual_seed(seed)
    choose = random.Random(seed).choice
    while withholds_inside(tx := a_chain(choose)):
        pass
    tx = choose([tx, tx, gradrail.accumulate(tx, 2)])
    guards = [gradrail.skip_nonfinite()] * choose([0, 1])
    return gradrail.chain(*guards, tx), a_problem(choose, bool(guards))


def digest(result):
    """Two sums for each tensor, of which the second also depends on the order of its entries."""
    params, state = result
    found = {}
    for key, tensor in {**params, **without_ties(state)}.items():
        entries = tensor.double().flatten().nan_to_num(7.0, 8.0, 9.0)
        if len(entries):
            weights = torch.arange(len(entries), dtype=torch.float64).cos() + 2
            found[key] = [entries.abs().sum().item(), (entries * weights).sum().item()]
    return found


@pytest.fixture(scope="module")
def oracle():
    return json.loads(FILE.read_text())


@pytest.mark.filterwarnings("ignore::UserWarning")  # many of the chains make no sense
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_gives_the_frozen_results(seed, oracle):
    tx, problem = a_case(seed)
    route = [by_step, by_update][seed % 2]
    found = digest(route(tx, *copy(problem), inplace=seed % 4 < 2))
    assert len(found) == len(oracle[str(seed)])
    for (key, sums), frozen in zip(found.items(), oracle[str(seed)], strict=True):
        assert sums == pytest.approx(frozen, abs=1e-6 * frozen[0] + 1e-12), f"{key} of {tx}"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    lines = []
    for seed in SEEDS:
        tx, problem = a_case(seed)
        sums = [[float(f"{x:.9g}") for x in own] for own in digest(by_step(tx, *problem)).values()]
        lines.append(f'"{seed}": {json.dumps(sums)}')
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
