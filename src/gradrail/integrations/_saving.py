"""What the trainers' checkpoints have in common."""

from __future__ import annotations

from typing import Any

from gradrail._tensors.shards import is_dtensor
from gradrail._torch.attach import Attachment, holds_pieces


def whole_state(handle: Attachment) -> dict[str, Any]:
    """A handle's state, which one rank must be able to save for all."""
    saved = handle.state_dict()
    for path, entry in saved["state"].items():
        is_a_piece = holds_pieces(handle) and ("means/" in path or "moments/" in path)
        if is_dtensor(entry) or is_a_piece:
            raise RuntimeError(
                f"the state's {path!r} is sharded, but the trainer saves it from one rank; use the "
                f"trainer's own gradient accumulation in place of gradrail.accumulate."
            )
    return saved
