"""gradrail in a Hugging Face `Trainer`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback

from gradrail._core.transformation import Pair
from gradrail._interop.attach import Attachment, attach
from gradrail._interop.optimizer import Optimizer
from gradrail.integrations._saving import whole_state

__all__ = ["GradrailTrainer"]

_FILE = "gradrail.pt"


class GradrailTrainer(Trainer):
    """A `Trainer` that runs `tx` at every optimizer step, in place of its own clipping.

    The metrics join the training logs, and the state joins each checkpoint as `gradrail.pt`. `tx`
    sees gradients after accumulation and unscaling, and `max_grad_norm` is set to 0. It is a
    subclass because a callback runs too late to add to the logs or to learn which checkpoint is
    being resumed. It combines with others: `class Mine(GradrailTrainer, Seq2SeqTrainer)`.

    With a `gradrail.Optimizer` in `optimizers=`, leave out `tx`. Its metrics are logged likewise.
    """

    def __init__(self, *args: Any, tx: Pair | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise ValueError("DeepSpeed keeps gradients to itself; use its own gradient_clipping.")
        self._own_optimizer = self.optimizer if isinstance(self.optimizer, Optimizer) else None
        if tx is None and self._own_optimizer is None:
            raise TypeError("GradrailTrainer needs tx=, or a gradrail.Optimizer in optimizers=.")
        self.args.max_grad_norm = 0.0
        self._gradrail = _Attacher(tx)
        self.add_callback(self._gradrail)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for source in (self._own_optimizer, self._gradrail.handle):
            if "loss" in logs and source:
                logs.update({key: float(x) for key, x in source.metrics().items()})
        super().log(logs, *args, **kwargs)

    def _get_grad_norm(self, *args: Any, **kwargs: Any) -> None:
        """Trainer measures by clipping to inf: one more pass, which turns an overflow into NaN."""

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._gradrail.handle:
            saved = whole_state(self._gradrail.handle)
            if self.args.should_save:
                torch.save(saved, Path(output_dir, _FILE))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None or self._gradrail.tx is None:
            return
        file = Path(checkpoint, _FILE)
        if file.exists():
            self._gradrail.restored = torch.load(file, map_location="cpu", weights_only=True)
        else:
            warnings.warn(f"{file} does not exist, so gradrail starts afresh.", stacklevel=2)


class _Attacher(TrainerCallback):
    """Attaches once the optimizer exists and has been prepared."""

    def __init__(self, tx: Pair | None) -> None:
        self.tx = tx
        self.handle: Attachment | None = None
        self.restored: dict[str, Any] | None = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        if self.tx is None:
            return
        if self.handle:
            self.handle.remove()
        self.handle = attach(kwargs["optimizer"], self.tx)
        restored, self.restored = self.restored, None
        if restored:
            self.handle.load_state_dict(restored)
