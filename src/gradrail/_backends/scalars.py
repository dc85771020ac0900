"""Between a state's 0-d tensors and Python numbers.

On a small tree this is half of a clip's time, and the extension does it several times faster.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from torch import Tensor

from gradrail._backends import native
from gradrail._base.devices import is_host
from gradrail._base.numbers import as_tensor, move
from gradrail._base.torch_internals import require

# A rule's own tensors. One whose name starts with `_` keeps its autograd history, and the others
# are metrics, which do not. No rule writes to them.
Fields: TypeAlias = dict[str, Tensor]


def read_fields(fields: Fields) -> dict[str, Any]:
    """The fields, with each 0-d one on the CPU as a Python number unless that loses a graph."""
    if not native.MISSING:
        return native._kernels.read_fields(fields)
    return {key: x.item() if _is_a_number(x) else x for key, x in fields.items()}


def _is_a_number(field: Tensor) -> bool:
    return is_host(field.device) and not (field.dim() or field.requires_grad)


def write_fields(fields: Fields, values: dict[str, Any], on_host: bool) -> Fields:
    """The fields with some replaced by new values, each in its old dtype."""
    if on_host and not native.MISSING:
        return native._kernels.write_fields(fields, values, _field)
    return {**fields, **{key: _field(key, fields.get(key), new) for key, new in values.items()}}


def _field(key: str, old: Tensor | None, value: object) -> Tensor:
    if old is None:
        raise KeyError(f"apply returned {key!r}, which the state lacks; give it a value in init.")
    if value is old:
        return old
    if not isinstance(value, (Tensor, int, float)):
        raise TypeError(
            f"apply returned {key!r} as {type(value).__name__}, but init gave a tensor."
        )
    if not isinstance(value, Tensor):
        # Through the widest float, where a norm beyond the range of float32 is no error.
        new = as_tensor(value, old.device).to(old.dtype)
    else:
        new = move(value if key[0] == "_" else value.detach(), old.device)
        new = new if new.dim() and new.dtype == old.dtype else new.to(old.dtype, copy=True)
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
