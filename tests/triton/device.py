"""Where these tests run: on the CPU under Triton's interpreter, and otherwise on a GPU."""

import contextlib
from unittest import mock

import optree

from gradrail._targets.triton.compiler import is_interpreting
from gradrail._targets.triton.runner import Runner
from tests.accelerator import pretending

DEVICE = "cpu" if is_interpreting() else "cuda"


def sent(tree):
    return optree.tree_map(lambda x: x.to(DEVICE, copy=True), tree)


def fetched(tree):
    return optree.tree_map(lambda x: x.detach().cpu(), tree)


@contextlib.contextmanager
def in_triton(is_certain=True):
    """Within it "auto" picks Triton. If that `is_certain`, some step must end up in its kernels."""
    with (
        pretending() if is_interpreting() else contextlib.nullcontext(),
        mock.patch.object(
            Runner, "_launch_all", autospec=True, side_effect=Runner._launch_all
        ) as launched,
    ):
        yield launched
    assert launched.called or not is_certain
