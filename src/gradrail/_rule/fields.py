"""The small tensors of a state: counts, metrics, and a rule's working memory."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base.numbers import as_tensor, move, wide_dtype
from gradrail._base.torch_internals import require
from gradrail._tensors.inspection import norm_dtype
from gradrail._tensors.tensors import Tensors

# One whose name does not start with `_` is a metric. No rule writes to them.
Fields: TypeAlias = dict[str, Tensor]


def first_fields(values: Mapping[str, Any], params: Tensors) -> Fields:
    """Each first value as a tensor of its own, on the device where the norms will be."""
    device = params.device
    metric_dtype = norm_dtype(params)
    fields = {}
    for name, value in values.items():
        if not isinstance(value, (Tensor, int, float)):
            raise TypeError(
                f"init gave {name!r} a {type(value).__name__}; use a number or a tensor."
            )
        is_metric = not name.startswith("_")
        dtype = metric_dtype if is_metric else wide_dtype(device)
        if not isinstance(value, Tensor):
            if not isinstance(value, float):
                dtype = torch.bool if type(value) is bool else torch.int64
            # Not `full`: on XLA equal ones would share a buffer, and the second step recompile.
            zero = torch.zeros((), dtype=dtype, device=device)
            fields[name] = zero.add_(value) if value else zero
        elif is_metric and value.dim():
            raise ValueError(f"the metric {name!r} must be a scalar; or call it '_{name}'.")
        else:
            own = move(value.detach() if is_metric else value, device)
            fields[name] = own.to(dtype if own.is_floating_point() else own.dtype, copy=True)
    return fields


def next_fields(olds: Fields, values: Mapping[str, Any], read: Collection[str] = ()) -> Fields:
    """The values that differ from the old fields, each as a tensor of its field's dtype.

    Args:
        read: The metrics that a later step reads, which keep their derivatives.
    """
    changed = {key: value for key, value in values.items() if value is not olds.get(key, olds)}
    return {
        key: _field(key, olds.get(key), x, key[0] == "_" or key in read)
        for key, x in changed.items()
    }


def _field(key: str, old: Tensor | None, value: object, keeps_graph: bool) -> Tensor:
    if old is None:
        raise KeyError(f"apply returned {key!r}, which the state lacks; give it a value in init.")
    if not isinstance(value, (Tensor, int, float)):
        raise TypeError(
            f"apply returned {key!r} as {type(value).__name__}, but init gave a tensor."
        )
    if isinstance(value, Tensor):
        new = move(
            value if keeps_graph or not value.is_floating_point() else value.detach(), old.device
        )
        new = new if new.dim() and new.dtype == old.dtype else new.to(old.dtype, copy=True)
    elif isinstance(value, int):
        new = torch.full((), value, dtype=old.dtype, device=old.device)
    else:
        # Through the widest float, where a norm beyond the range of float32 is no error.
        new = as_tensor(value, old.device).to(old.dtype)
    is_a_float = value.is_floating_point() if isinstance(value, Tensor) else type(value) is float
    if is_a_float and not old.is_floating_point():
        require(
            (new == move(value, old.device)).all(),
            f"apply gave {key!r} a fraction, but init made it a count or a flag; start it as 0.0.",
        )
    if new.shape != old.shape:
        raise ValueError(
            f"apply returned {key!r} with shape {tuple(new.shape)}, but init gave it "
            f"{tuple(old.shape)}; a state keeps its shapes."
        )
    return new
