"""The C extension. A batch is valid only while its tensors are alive and are not resized.

`outputs` is a list of new tensors laid out like the batch, or None to write in place.
"""

from collections.abc import Callable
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

def scalar(value: float, is_double: bool, /) -> Tensor:
    """A 0-d float32 or float64 tensor. `torch.tensor` takes as long as a small tree's clip."""

def read_fields(fields: dict[str, Tensor], /) -> dict[str, Any]:
    """The fields, with each 0-d CPU tensor that needs no gradient as a Python number."""

def write_fields(
    fields: dict[str, Tensor],
    values: dict[str, Any],
    otherwise: Callable[[str, Tensor | None, Any], Tensor],
    /,
) -> dict[str, Tensor]:
    """The fields with some replaced. What is not a number for a CPU field goes to `otherwise`."""

def operations() -> tuple[str, str, int, int, int]:
    """The names of the operations on values and on tiles; the most slots, registers and singles."""

def run(
    compiled: tuple[bytes, bytes, tuple[Any, ...], Callable[[int, bytearray], None]],
    trees: list[Any],
    state: Any,
    inputs: list[float | Tensor],
    overwrites: bool,
    /,
) -> Any:
    """Takes a step with what `assembler.py` made, given a tree or None for each slot.

    With `overwrites`, the state's fields are written in place.

    Returns:
        The next state and the exports, as a tuple. In any other case nothing has been written:

        - NotImplemented if the trees are not alike, or not of the containers that it knows;
        - False if the program was made for other dtypes, shapes or states;
        - the indices of the leaves whose tensors are not dense, real and laid out alike;
        - None for anything else, such as shared memory, a history, or a requirement that fails.
    """

def evaluate(
    compiled: tuple[bytes, bytes, tuple[Any, ...], Callable[[int, bytearray], None]],
    lists: list[Any],
    inputs: list[float | Tensor],
    tasks: int,
    /,
) -> Any:
    """Runs a program that has no state and writes only to new tensors, whatever autograd follows.

    Unless `tasks` is -1, every tensor has that many tasks along axis 0, and it runs for each.

    Returns:
        The exports as a tuple of tensors with at most one dimension, or else what `run` would.
    """

def locate(words: bytes, trees: list[Any], sample: Tensor, /) -> Any:
    """Checks the trees as `run` does, but for tensors on the device of `sample`, and reads none.

    It bumps the versions of those that the program may write.

    Returns:
        Two arrays of 64-bit words: each leaf's size or -1, and each leaf's address in each slot.
        For a step that cannot be taken it returns what `run` would.
    """
