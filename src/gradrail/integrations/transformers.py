"""gradrail in a Hugging Face `Trainer`."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from gradrail._base import checks
from gradrail._rule.transformation import Pair
from gradrail._torch.attach import Attachment, move
from gradrail._torch.optimizer import Optimizer
from gradrail._torch.wrappers import DEEPSPEED
from gradrail.integrations._saving import whole_state

__all__ = ["GradrailTrainer"]

_FILE = "gradrail.pt"


class GradrailTrainer(Trainer):
    """A `Trainer` that runs `tx` at every optimizer step, in place of its own clipping.

    The metrics join the training logs, and the state joins each checkpoint as `gradrail.pt`. `tx`
    sees gradients after accumulation and unscaling. `max_grad_norm` is 0 while it trains, and must
    be that or the default. It is a subclass because a callback runs too late to add to
    the logs or to learn which checkpoint is being resumed. It combines with others:
    `class Mine(GradrailTrainer, Seq2SeqTrainer)`.

    Args:
        tx: What to do to the gradients. With a `gradrail.Optimizer` in `optimizers=`, leave it out.
        by_name: Give masks and labels the parameters' names, which messages always use.
    """

    def __init__(
        self, *args: Any, tx: Pair | None = None, by_name: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        if self.is_deepspeed_enabled:
            raise ValueError(DEEPSPEED)
        if any(word in str(self.args.optim).lower() for word in ("lomo", "layerwise")):
            raise ValueError(
                f"optim={self.args.optim} steps during the backward pass, before there is a whole "
                f"gradient to guard; choose another."
            )
        if tx is None and not isinstance(self.optimizer, Optimizer):
            raise TypeError("GradrailTrainer needs tx=, or a gradrail.Optimizer in optimizers=.")
        self._gradrail = _Attacher(self, tx, checks.flag("by_name", by_name))
        self.add_callback(self._gradrail)
        self._refuse_a_limit_of_its_own()

    @property
    def handle(self) -> Attachment | None:
        """What `attach` would return, once training has begun with a `tx`."""
        return self._gradrail.handle

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._refuse_a_limit_of_its_own()
        limit, self.args.max_grad_norm = self.args.max_grad_norm, 0.0
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.max_grad_norm = limit
            self._gradrail.detach()

    def _refuse_a_limit_of_its_own(self) -> None:
        limit = self.args.max_grad_norm
        if limit and limit != TrainingArguments.max_grad_norm:
            raise ValueError(
                f"max_grad_norm={limit} would be ignored; put clip_by_global_norm({limit}) in tx, "
                f"and set max_grad_norm=0."
            )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        for source in (getattr(self.optimizer, "optimizer", self.optimizer), self.handle):
            if "loss" in logs and isinstance(source, (Optimizer, Attachment)):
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
    """Attaches once the optimizer has been prepared, and again if it is replaced."""

    def __init__(self, trainer: Trainer, tx: Pair | None, by_name: bool) -> None:
        self._trainer, self.tx, self._by_name = trainer, tx, by_name
        self.handle: Attachment | None = None
        self.restored: dict[str, Any] | None = None
        self._optimizer: Any = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.detach()
        if self.tx is not None:
            self.handle = Attachment(self.tx, self._trainer.model_wrapped, self._by_name)
        self.on_pre_optimizer_step()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        if self.handle is None:
            return
        if self._trainer.optimizer is not self._optimizer:
            move(self.handle, [self._trainer.optimizer])
            self._optimizer = self._trainer.optimizer
        restored, self.restored = self.restored, None
        if restored:
            self.handle.load_state_dict(restored)

    def detach(self) -> None:
        if self.handle:
            self.handle.remove()
        self._optimizer = None
