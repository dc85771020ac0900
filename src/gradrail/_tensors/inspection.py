"""The public questions about a tree."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.numbers import as_tensor
from gradrail._base.torch_internals import to_list
from gradrail._base.trees import Tree
from gradrail._tensors import shards
from gradrail._tensors.origin import Settings
from gradrail._tensors.tensors import Tensors

_MOST_NAMED = 8


def norm_dtype(leaves: Tensors) -> torch.dtype:
    """The dtype in which the norm of some leaves is reported."""
    return torch.float64 if leaves.is_double() else torch.float32


def global_norm(tree: Tree, norm_type: float | str = 2.0, *, process_group: Any = None) -> Tensor:
    """The differentiable p-norm of all the entries of a tree.

    No intermediate value overflows or underflows. The norm of an empty tree is 0, and the
    derivative at 0 is 0.

    Args:
        tree: Gradients or weights. DTensor leaves count whole.
        norm_type: Any p > 0, `inf` or `"inf"`.
        process_group: Ranks that hold other leaves, such as pipeline stages.

    Returns:
        A 0-d float32 tensor, or float64 if any leaf is.

    Examples:
        >>> gradrail.global_norm({"w": torch.tensor([48000, 64000], dtype=torch.float16)})
        tensor(80000.)
    """
    settings = Settings("auto", checks.norm_order(norm_type), checks.process_group(process_group))
    leaves = Tensors.of(tree, "tree")
    leaves.check()
    norm = leaves.measured("tree", settings, with_slope=True)
    return as_tensor(norm.value, leaves.device).to(norm_dtype(leaves))


def nonfinite_leaves(tree: Tree) -> list[str]:
    """The paths of the leaves that hold NaN or inf. It waits for the device.

    Examples:
        >>> gradrail.nonfinite_leaves({"w": torch.ones(2), "b": [torch.tensor(torch.nan)]})
        ["['b'][0]"]
    """
    leaves = Tensors.of(tree, "tree")
    leaves.check()
    with torch.no_grad():
        finite = to_list(leaves.measured("leaf", Settings(), with_slope=False).finite)
    return [trees.spell(path) for path, ok in zip(trees.paths(tree), finite, strict=True) if not ok]


def describe_nonfinite(leaves: Any) -> str:
    """Says where the NaN or inf entries of some `Leaves` are on this rank, for an error."""
    bad = [index for index, leaf in leaves.items() if nonfinite_leaves(shards.local(leaf))]
    names = ", ".join(map(leaves.name, bad[:_MOST_NAMED])) or "the leaves of another rank"
    more = f" and {len(bad) - _MOST_NAMED} more" if len(bad) > _MOST_NAMED else ""
    return f"NaN or inf in {names}{more}"
