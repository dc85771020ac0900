"""The 2-norm clip as one autograd node for the whole tree, on the native kernels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._backends.interface import Factor, Norm, Per
from gradrail._backends.native import Native
from gradrail._backends.per_leaf import PerLeaf, as_reals
from gradrail._base.numbers import CPU, Number, as_tensor, widen
from gradrail._base.torch_internals import is_eager
from gradrail._tensors.layout import Layout
from gradrail._tensors.norms import with_derivatives


def can_fuse(layout: Layout, norm: Norm) -> bool:
    """Whether the leaves are one native group whose norm is safe to divide by."""
    if len(layout.parts) != 1 or norm.p != 2 or type(norm.magnitude) is not float:
        return False
    group, _, sharding = layout.parts[0]
    extreme = 0 < norm.magnitude < 1e-100 or norm.magnitude > 1e100
    return type(group) is Native and sharding is None and not extreme


def fused_clip(group: Any, norm: Norm, factor: Factor, limit: Number, detach: bool) -> list[Tensor]:
    """Scales by `factor`, which must be `norm.factor(limit)` in floats."""
    return list(_Clip.apply((group, norm, factor, detach), limit, *group.tensors))


class _Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Any, limit: Number, *tensors: Tensor) -> tuple[Tensor, ...]:
        group, ctx.norm, ctx.factor, detach = plan
        ctx.constant = detach or not ctx.factor.clipped
        ctx.limit = None if isinstance(limit, Tensor) else limit
        if not ctx.constant:
            ctx.save_for_backward(limit if ctx.limit is None else None, *tensors)
        return tuple(group.scale(ctx.factor, Per.TREE, inplace=False))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.factor.clipped:
            # An empty sum: a zero for the limit that stays in the graph, as the other results do.
            zero = widen(grads[0].reshape(-1)[:0].sum()) if ctx.needs_input_grad[1] else None
            return None, zero, *grads
        if ctx.constant:
            return None, None, *PerLeaf(list(grads)).scale(ctx.factor, Per.TREE, inplace=False)
        # With u = x / norm: dx = factor * (g - (u . g) u), and dlimit = u . g.
        limit, *tensors = ctx.saved_tensors
        found = _native_backward(tensors, grads, ctx.norm, ctx.factor)
        results, along = found or _differentiable_backward(
            tensors, grads, ctx.norm, ctx.limit if limit is None else limit
        )
        return None, None if limit is None else as_tensor(along, CPU), *results


def _native_backward(
    tensors: list[Tensor], grads: tuple[Tensor, ...], norm: Norm, factor: Factor
) -> tuple[list[Tensor], float] | None:
    if torch.is_grad_enabled() or not is_eager() or any(g.is_sparse for g in grads):
        return None
    inputs = Native.of([tensor.contiguous() for tensor in tensors])
    cotangents = Native.of([grad.contiguous() for grad in grads])
    if inputs is None or cotangents is None:
        return None
    if inputs.has_negative_views() or cotangents.has_negative_views():
        return None
    return inputs.project(cotangents, norm.value, factor.value)


def _differentiable_backward(
    tensors: list[Tensor], grads: tuple[Tensor, ...], norm: Norm, limit: Number
) -> tuple[list[Tensor], Tensor]:
    layout = Layout([(PerLeaf(tensors), range(len(tensors)), None)], len(tensors), tracked=True)
    length = with_derivatives(layout, norm, Per.TREE).value
    pairs = [(as_reals(x) / length, as_reals(g)) for x, g in zip(tensors, grads, strict=True)]
    along = torch.stack([(u * g).sum() for u, g in pairs]).sum()
    results = [(g - along * u) * (limit / length) for u, g in pairs]
    return [result.to(x.dtype) for result, x in zip(results, tensors, strict=True)], along
