"""AdamW on bf16 parameters in each setting of `low_precision`, and others' 8-bit ones."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import gradrail
from benchmarks.measure import Contender, peak_extra_bytes
from benchmarks.steps import RATE

PLAIN, DEFAULT = "float32 moments", "stochastic"
SETTINGS: dict[str, dict[str, Any]] = {
    PLAIN: {"weights": "nearest"},
    "bf16 moments": {"weights": "nearest", "moments": torch.bfloat16},
    "8-bit moments": {"weights": "nearest", "moments": "8bit"},
    "compensated": {"weights": "compensated"},
    "compensated, bf16 moments": {"weights": "compensated", "moments": torch.bfloat16},
    "compensated, 8-bit moments": {"weights": "compensated", "moments": "8bit"},
    DEFAULT: {},
    "stochastic, bf16 moments": {"moments": torch.bfloat16},
    "stochastic, 8-bit moments": {"moments": "8bit"},
}
# The least speed beside the plain step. The default may take 1.15 times as long.
SPEEDS = dict.fromkeys(SETTINGS, 0.7) | {DEFAULT: 1 / 1.15, "compensated": 0.8}


def ours(name: str, params: list[Any]) -> torch.optim.Optimizer:
    return gradrail.optim.AdamW(params, RATE, **SETTINGS[name])


def torchaos(params: list[Any]) -> torch.optim.Optimizer:
    """Its first step compiles a kernel for each shape."""
    from torchao.optim import AdamW8bit

    return AdamW8bit(params, RATE, bf16_stochastic_round=True)


def bitsandbytes(params: list[Any]) -> torch.optim.Optimizer:
    from bitsandbytes.optim import AdamW8bit

    return AdamW8bit(params, RATE)


def peaks(name: str, params: list[Any]) -> Iterator[tuple[str, int | None]]:
    """The bytes of the state, and how far each use of it raises the resident memory."""
    optimizer = ours(name, params)
    optimizer.step()
    yield "state", sum(x.nbytes for own in optimizer.state.values() for x in own.values())
    yield "first step", peak_extra_bytes(Contender(lambda: ours(name, params).step()))
    yield "later step", peak_extra_bytes(Contender(optimizer.step))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "checkpoint.pt")
        yield (
            "saving",
            peak_extra_bytes(Contender(lambda: torch.save(optimizer.state_dict(), path))),
        )
    wide = ours(PLAIN, params)
    wide.step()
    for use, saved in [("loading", optimizer.state_dict()), ("switching", wide.state_dict())]:
        yield use, peak_extra_bytes(Contender(functools.partial(optimizer.load_state_dict, saved)))
