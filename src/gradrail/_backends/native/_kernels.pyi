"""The C extension. A batch is valid only while its tensors are alive and are not resized.

`outputs` is a list of new tensors laid out like the batch, or None to write in place.
"""

from collections.abc import Callable, Sequence
from typing import Any, NewType

from torch import Tensor

Batch = NewType("Batch", object)

def setup(
    hooks: tuple[object, ...], shortcuts: tuple[int, ...], openmp: tuple[int, ...], /
) -> None:
    """Takes what `loader.py` found out about torch. The last two may be zeros."""

def choose_simd(widest: str | None = None, /) -> str:
    """Switches to the widest instruction set that the CPU has, up to `widest`, and names it."""

def scan(leaves: list[Any], writing: bool, /) -> tuple[Batch | None, int]:
    """The batch of the tensors in a list, if all can be served, and flags for what was found."""

def count_rows(batch: Batch, per: int, /) -> int: ...
def norm(batch: Batch, p: float, /) -> tuple[float, float]:
    """The magnitude and total of the whole batch."""

def norms(batch: Batch, p: float, per: int, magnitudes: Tensor, totals: Tensor, /) -> None:
    """Fills two float64 vectors with the magnitude and total of each row."""

def scale(
    batch: Batch,
    outputs: list[Tensor] | None,
    per: int,
    first: float | Tensor,
    second: float | Tensor,
    /,
) -> None: ...
def clamp(
    batch: Batch, outputs: list[Tensor] | None, bounds: tuple[float | Tensor, ...], /
) -> bool:
    """Takes low and high for float32, float64, bf16 and fp16, and says whether it clamped."""

def project(
    batch: Batch, outputs: list[Tensor], other: Batch, weight: float, factor: float, /
) -> float:
    """With `u = weight * batch`, writes `factor * (other - (u . other) u)`, returns `u . other`."""

def read_fields(fields: dict[str, Tensor], /) -> dict[str, Any]:
    """The fields, with each 0-d CPU tensor that needs no gradient as a Python number."""

def write_fields(
    fields: dict[str, Tensor],
    values: dict[str, Any],
    otherwise: Callable[[str, Tensor | None, Any], Tensor],
    /,
) -> dict[str, Tensor]:
    """The fields with some replaced. What is not a number for a CPU field goes to `otherwise`."""

def overwrite_fields(olds: list[Any], news: list[Any], /) -> bool:
    """Copies each new state's changed fields into the old one's, if all are small tensors."""

def below_the_peak(fields: dict[str, Tensor], norm: float, /) -> dict[str, Tensor] | None:
    """See `below_the_peak` in ../scalars.py."""

def clip_by_norm(
    tree: Any, p: float, limit: float | Callable[[float, bytearray], object], fields: Any, /
) -> Any:
    """Takes dicts, lists and tuples of writable dense CPU tensors and None, if they are finite."""

def clip_by_value(tree: Any, bounds: tuple[float | Tensor, ...], /) -> bool | None:
    """Takes the same trees, finite or not."""

def optimize(
    trees: Sequence[Any],
    fields: list[dict[str, Tensor]],
    formula: tuple[Any, ...],
    apply: bool,
    factor: tuple[float, float],
    p: float,
    limit: float | Callable[[float, bytearray], object] | None,
    clip_fields: Any,
    /,
) -> Any:
    """Takes leaves that are dense, apart from each other and laid out like their partners.

    It returns NotImplemented unless the trees are alike, and of the containers that it knows.
    """

def functional_adam(
    trees: list[list[Tensor]], numbers: tuple[float, ...], limits: list[float], norms: Any, /
) -> list[float] | None:
    """Fills the last three lists. It takes only float32 or float64, and norms of ordinary size."""

def ring_set(ring: Tensor, length: int, slot: int, value: float, /) -> None: ...
def ring_quantile(ring: Tensor, length: int, filled: int, quantile: float, /) -> float: ...
def ring_moments(ring: Tensor, length: int, filled: int, /) -> tuple[float, float]:
    """The mean and sample standard deviation of the first `filled` entries."""
