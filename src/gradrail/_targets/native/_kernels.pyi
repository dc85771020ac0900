"""The C extension."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

def setup(
    hooks: tuple[object, ...], shortcuts: tuple[int, ...], openmp: tuple[int, ...], /
) -> None:
    """Takes what `loader.py` found out about torch. The last two may be zeros."""

def borrow(find: Callable[[str, int, int], int], /) -> None:
    """Asks for the address of each vector function, or 0.

    `find` gets its name, whether it is for AVX-512 and not AVX2, and whether it is for doubles.
    """

def choose_simd(widest: str | None = None, /) -> str:
    """Switches to the widest instruction set that the CPU has, up to `widest`, and names it."""

def are_writable(leaves: list[Any], /) -> bool:
    """Whether all but the Nones are dense CPU tensors that share no memory and may be written."""

def scalar(value: float, is_double: bool, /) -> Tensor:
    """A 0-d float32 or float64 tensor. `torch.tensor` takes as long as a small tree's clip."""

def operations() -> tuple[str, str, int, int, int]:
    """The names of the operations on values and on tiles; the most slots, registers and singles."""

def run(
    compiled: tuple[bytes, bytes, tuple[Any, ...], Callable[[int, bytearray], bool]],
    by_rows: Callable[[int], bool],
    trees: list[Any],
    state: Any,
    inputs: list[float | Tensor],
    overwrites: bool,
    /,
) -> Any:
    """Takes a step with what `assembler.py` made, given a tree or None for each slot.

    A sparse gradient is taken if `by_rows` holds for its index. Only its rows are then visited.
    With `overwrites`, the state's fields are written in place.

    Returns:
        The next state and the exports, as a tuple. In any other case nothing has been written:

        - NotImplemented if the trees are not alike, or not of the containers that it knows;
        - False if the program was made for other dtypes, shapes or states;
        - the indices of the leaves whose tensors are not dense, real and laid out alike;
        - None for anything else, such as shared memory, a history, or a requirement that fails.
    """

def evaluate(
    compiled: tuple[bytes, bytes, tuple[Any, ...], Callable[[int, bytearray], bool]],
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
