"""The remainders of compensated weights, once the model is in a dtype that can hold them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from gradrail._base.numbers import move
from gradrail._program.entries import HALVES
from gradrail._rule.narrow import BYTES
from gradrail._tensors import shards, stored
from gradrail._torch.layout import ByParameter

# The key beside a checkpoint's states which says that its remainders are those of fp16 weights.
IN_FP16 = "remainders_in_float16"


class Remainders:
    """They are added at the next step, since a model may be loaded after its optimizer.

    Attributes:
        waiting: Each parameter's two bytes, under their keys.
        are_in_fp16: Whether that is known of their weights.
    """

    def __init__(self) -> None:
        self.waiting: dict[Tensor, dict[str, Tensor]] = {}
        self.are_in_fp16 = False

    def take(self, given: ByParameter, are_in_fp16: bool) -> None:
        """Keeps those of some entries that belong to wide parameters."""
        self.are_in_fp16 = are_in_fp16
        for param, own in given.items():
            found = _bytes_in(own)
            if (
                found
                and param.itemsize >= 4
                and all(x.shape == param.shape for x in found.values())
            ):
                self.waiting[param] = {key: x.clone() for key, x in found.items()}

    @torch.no_grad()
    def add_to_the_weights(self) -> None:
        """A weight that half precision cannot hold has been replaced since, and is left alone."""
        weights = {param: shards.local(param) for param in self.waiting}
        # Where nothing says which, fp16 is taken only if some weight is no bf16 value.
        is_bf16 = not self.are_in_fp16 and all(_fits(x, torch.bfloat16) for x in weights.values())
        halves = [torch.bfloat16] if is_bf16 else [torch.float16, torch.bfloat16]
        for param, weight in weights.items():
            for half in [half for half in halves if _fits(weight, half)][:1]:
                held = [move(shards.local(x), weight.device) for x in self.waiting[param].values()]
                weight.copy_(stored.extended(HALVES[half], weight, held))
        self.waiting = {}


def are_in_fp16(given: ByParameter, dtypes: dict[Tensor, torch.dtype]) -> bool:
    return any(dtypes.get(param) == torch.float16 and _bytes_in(x) for param, x in given.items())


@torch.no_grad()
def in_float32(param: Tensor, entries: dict[Any, Any]) -> Tensor:
    """A copy of a parameter, with its remainder if that is among its entries."""
    held = list(_bytes_in(entries).values())
    if held and param.dtype in HALVES:
        return stored.extended(HALVES[param.dtype], param, held)
    return param.to(torch.promote_types(param.dtype, torch.float32), copy=True)


def _bytes_in(entries: dict[Any, Any]) -> dict[str, Tensor]:
    """The high one and then the low one."""
    return {key: x for name in BYTES for key, x in entries.items() if str(key).endswith(name)}


def _fits(weight: Tensor, half: torch.dtype) -> bool:
    return not weight.is_meta and weight.to(half).to(weight.dtype).equal(weight)
