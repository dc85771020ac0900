"""References and helpers. Nothing here computes an expected value with gradrail."""

import contextlib
import math
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import optree
import pytest
import torch
import torchopt
from torch.utils._python_dispatch import TorchDispatchMode

import gradrail
from gradrail._base import devices
from gradrail._rule.planner import Programs
from gradrail._targets.triton.compiler import is_interpreting

ROOT = Path(__file__).parents[1]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
FLOAT8 = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]
needs_traced_optree = pytest.mark.skipif(
    torch.__version__ < "2.13",
    reason="older versions of dynamo cannot trace torchopt's optree calls",
)
NAN, INF = math.nan, math.inf

_decay = torchopt.schedule.linear_schedule(0.1, 0.01, 5)
OPTIMIZERS = {
    "sgd": lambda: torchopt.sgd(_decay, weight_decay=0.1),
    "momentum": lambda: torchopt.sgd(0.1, momentum=0.9, weight_decay=0.1),
    "nesterov": lambda: torchopt.sgd(0.1, momentum=0.9, nesterov=True),
    "dampened": lambda: torchopt.sgd(0.1, momentum=0.9, dampening=0.5),
    "adam": lambda: torchopt.adam(_decay, weight_decay=0.1),
    "accelerated_adam": lambda: torchopt.adam(0.1, use_accelerated_op=True),
    "adamw": lambda: torchopt.adamw(0.1, weight_decay=0.1),
    "adamax": lambda: torchopt.adamax(0.1, weight_decay=0.1),
    "radam": lambda: torchopt.radam(0.1, weight_decay=0.1),
    "adagrad": lambda: torchopt.adagrad(0.1, lr_decay=0.1, weight_decay=0.1),
    "adadelta": lambda: torchopt.adadelta(0.1, weight_decay=0.1),
    "rmsprop": lambda: torchopt.rmsprop(0.01, momentum=0.9, centered=True, weight_decay=0.1),
}


def backends(*usual):
    """`make test-triton` runs some of the tests again, on this backend alone."""
    return ["triton"] if is_interpreting() else usual


ROUTES = "auto", "per_leaf", "fallback", "accelerator"
# A backend that is asked for by name runs the kernel that "auto" has on one of the routes.
# It differs in what it does with unusual leaves, so the tests of those carry this mark.
by_name_too = pytest.mark.parametrize(
    "backend", backends(*ROUTES, "native", "foreach"), indirect=True
)


def seeds(first, quick, count):
    """Those of a random sweep. `make test` has time for the first few."""
    return [pytest.param(first + i, marks=[pytest.mark.slow] * (i >= quick)) for i in range(count)]


def tensor(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype)


def doubles(leaf):
    leaf = leaf.detach().to_dense().resolve_conj().resolve_neg()
    return leaf.to(torch.complex128 if leaf.is_complex() else torch.float64).cpu()


def reference_norm(tree, p=2.0):
    """The norm in float64, taken relative to the largest entry."""
    parts = [np.abs(doubles(leaf).numpy()).ravel() for leaf in optree.tree_leaves(tree)]
    sizes = np.concatenate([np.zeros(1), *parts])
    peak = float(sizes.max())
    if p == INF or not 0 < peak < INF:
        return peak
    return peak * float(((sizes / peak) ** p).sum()) ** (1 / p)


def reference_clip(tree, max_norm, p=2.0):
    norm = reference_norm(tree, p)
    if not max_norm < norm < INF:
        return optree.tree_map(doubles, tree)
    root = math.sqrt(max_norm) / math.sqrt(norm)
    return optree.tree_map(lambda leaf: doubles(leaf) * root * root, tree)


def assert_rounds_to(actual, expected, ulps=2):
    """Each leaf is within a few rounding steps of its dtype of the expected values."""
    actual, expected = optree.tree_leaves(actual), optree.tree_leaves(expected)
    # Beside half-precision leaves, whose squares are summed in float32, no norm is finer than that.
    all_wide = all(leaf.itemsize > 2 for leaf in actual)
    for leaf, wanted in zip(actual, expected, strict=True):
        info = torch.finfo(leaf.dtype)
        rtol = max(ulps * info.eps, 1e-13 if all_wide else 2e-7)
        atol = max(ulps * info.tiny * info.eps, 1e-320)
        torch.testing.assert_close(
            doubles(leaf), doubles(wanted), rtol=rtol, atol=atol, equal_nan=True
        )


def assert_clipped_to(actual, expected, ratio):
    """As `assert_rounds_to`, but an accelerator may fall short where norm / limit is huge."""
    if ratio <= 1e38 or devices.is_host(optree.tree_leaves([actual, tensor(0)])[0].device):
        return assert_rounds_to(actual, expected)
    for leaf, wanted in zip(*map(optree.tree_leaves, (actual, expected)), strict=True):
        info, size = torch.finfo(leaf.dtype), doubles(leaf) * doubles(wanted).sign()
        most = doubles(wanted).abs() * (1 + max(2 * info.eps, 2e-7)) + info.tiny * info.eps
        assert ((size >= 0) & (doubles(leaf).abs() <= most)).all()


def assert_close(actual, expected, **tolerances):
    actual, structure = optree.tree_flatten(actual)
    expected, wanted_structure = optree.tree_flatten(expected)
    assert structure == wanted_structure
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def copy(tree):
    return optree.tree_map(lambda x: x.detach().clone() if torch.is_tensor(x) else x, tree)


def extras(tx, grads):
    """A loss, for a rule that needs one: it rises and falls with the leaves of three dimensions."""
    if "skip_loss_spikes" not in repr(tx):
        return {}
    leaves = [leaf.detach() for leaf in optree.tree_leaves(grads) if leaf.dim() == 3]
    leaves = [x.full_tensor() if hasattr(x, "full_tensor") else x for x in leaves]
    leaves = [x.to_dense() if x.is_sparse else x for x in leaves]
    return {"loss": sum((x.real.float().abs().max() for x in leaves), 0.01)}


def once(tx, updates, inplace=True, params=None):
    """The updates and metrics of a first step."""
    state, more = tx.init(updates if params is None else params), extras(tx, updates)
    updates, state = tx.update(updates, state, params=params, inplace=inplace, **more)
    return updates, gradrail.metrics(state)


def run(tx, params, steps, inplace=False, state=None):
    """The updates of each step, and the last state. The parameters stay as they are."""
    state, outputs = tx.init(params) if state is None else state, []
    for grads in steps:
        more = extras(tx, grads)
        updates, state = tx.update(copy(grads), state, params=params, inplace=inplace, **more)
        outputs.append(updates)
    return outputs, state


def train(tx, params, steps, inplace=True, state=None):
    """The parameters and state after applying each step."""
    params = copy(params)
    state = tx.init(params) if state is None else state
    for grads in steps:
        updates, state = tx.update(copy(grads), state, params=params, inplace=inplace)
        params = torchopt.apply_updates(params, updates, inplace=inplace)
    return params, state


@contextlib.contextmanager
def rule_by_rule():
    """No program runs: each rule takes its own torch operations."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Programs, "run", lambda *args, **kwargs: None)
        yield


def random_like(tree, scale=1.0):
    return optree.tree_map(lambda leaf: torch.randn_like(leaf) * scale, tree)


def poisoned(tree, value=NAN):
    tree = copy(tree)
    optree.tree_leaves(tree)[-1].view(-1)[0] = value
    return tree


def blocks(page):
    """The language and the code of each block of a Markdown page."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)


def mlp(dtype=torch.float32):
    torch.manual_seed(1)
    layers = [torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2)]
    return torch.nn.Sequential(*layers).to(dtype)


def python(*arguments, **options):
    """Runs a new interpreter in the repository, and returns what it printed."""
    options = {"cwd": ROOT, "timeout": 600, **options}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Operations(TorchDispatchMode):
    """Records the name of each ATen operation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__.split(".")[0])
        return func(*args, **(kwargs or {}))

    def host_reads(self):
        reads = {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "equal", "masked_select"}
        return [name for name in self.names if name in reads]
