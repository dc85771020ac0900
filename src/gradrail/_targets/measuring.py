"""The norms of some real tensors, by a program that does nothing else where a target takes them."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base.checks import COMMON_DTYPES
from gradrail._base.numbers import as_tensor
from gradrail._base.torch_internals import PLAIN_TYPES, undisturbed
from gradrail._program.program import UPDATES, Program, Reduction
from gradrail._targets.choice import Target, target_for
from gradrail._targets.norm import Norm, Per, count_rows, in_range
from gradrail._targets.row_norms import row_norms, sums_are_in_range


def measured(tensors: list[Tensor], p: float, per: Per, backend: str) -> Norm:
    """The norm of dense tensors on one device, or that of each of their rows. It has no graph."""
    found = _by_a_program(tensors, p, per, backend)
    if found is not None:
        return found
    # A compiler needs no blocks to do without float64 copies, and would keep each row's norm.
    if is_compiling() and (per, p) == ("tree", 2) and all(sums_are_in_range(x, p) for x in tensors):
        return in_range(sum(x.detach().double().square().sum() for x in tensors) ** 0.5, p)
    norms = row_norms(tensors, p, "leaf" if per == "tree" else per)
    return norms.pooled() if per == "tree" else norms


def _by_a_program(tensors: list[Tensor], p: float, per: Per, backend: str) -> Norm | None:
    target = target_for(tensors[0].device, backend)
    if target is None or not set(map(type, tensors)).issubset(PLAIN_TYPES):
        return None
    dtypes = tuple(tensor.dtype for tensor in tensors)
    by_row = per in ("unit", "example")
    if not set(dtypes).issubset(COMMON_DTYPES) or (by_row and target.is_stepwise):
        return None
    if per == "example":  # each entry of a vector is an example, but no unit
        tensors = [x[:, None] if x.dim() == 1 else x for x in tensors]
    rows = tuple(count_rows(x, "unit") for x in tensors) if by_row else None
    is_plain = target.is_stepwise and all(sums_are_in_range(x, p) for x in tensors)
    kernel = _kernel(target, dtypes, p, "unit" if by_row else per, rows, is_plain)
    if target.on_host:
        parts = kernel.evaluate([tensors, None], [], None)
    else:
        done = kernel.run([[x.detach() for x in tensors], None], {}, [], False, [])
        parts = done[1] if type(done) is tuple else None
    if type(parts) is not tuple:
        return None
    parts = [as_tensor(part, target.device) for part in parts]
    return in_range(parts[0], p) if is_plain else Norm(parts[0], parts[1], p)


@functools.lru_cache(maxsize=64)
@undisturbed()
def _kernel(
    target: Target,
    dtypes: tuple[torch.dtype, ...],
    p: float,
    per: str,
    rows: tuple[int, ...] | None,
    is_plain: bool,
) -> Any:
    program = Program(list(dtypes), target.device)
    program.new_slot(list(dtypes))  # for the parameters, which it is not given
    program.containers[()] = 0  # its state is empty
    program.rows = None if rows is None else list(rows)
    leaves = (1 << len(dtypes)) - 1
    parts = program.reduce(Reduction("norm", per, leaves, program.load(UPDATES), p, is_plain))
    program.exports = [part.index for part in parts]
    return target.kernel(program, leaves, False)
