"""Steps on a large embedding table, of which a batch lists a few rows."""

import itertools
from typing import Any

import torch

import gradrail
from benchmarks.matrices import GUARDED
from benchmarks.measure import Contender

WIDTH = 64
# How many times as fast as torch's class each of ours is to be.
SPEEDUPS = {"SparseAdam": 1.5, "Adagrad": 1.2, "SGD": 0.5}
# The batches hold at least so many rows together, so that a step seldom finds its own in the cache.
_ROWS_IN_TURN = 1 << 19


def _gradients(length: int, listed: int) -> list[torch.Tensor]:
    """Uncoalesced, as `Embedding` makes them. The rows are drawn uniformly, and some come twice."""
    shape = length, WIDTH
    values = torch.randn(listed, WIDTH)
    draws = torch.randint(length, (_ROWS_IN_TURN // listed, 1, listed))
    return [torch.sparse_coo_tensor(x, values, shape, check_invariants=False) for x in draws]


def contenders(name: str, length: int, listed: int) -> dict[str, Contender]:
    """Our class, ours with a guard and a clip, and torch's, on one table with `length` rows."""
    table = torch.randn(length, WIDTH, requires_grad=True)
    gradients = itertools.cycle(_gradients(length, listed))

    def next_batch() -> None:
        table.grad = next(gradients)

    def stepping(library: Any, **options: Any) -> Contender:
        return Contender(getattr(library, name)([table], lr=1e-3, **options).step, next_batch)

    return {
        "ours": stepping(gradrail.optim),
        "guarded": stepping(gradrail.optim, **GUARDED),
        "torch": stepping(torch.optim),
    }
