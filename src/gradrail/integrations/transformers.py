"""gradrail in a Hugging Face `Trainer`."""

from __future__ import annotations

import inspect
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
from gradrail.integrations._logging import metrics_of, rates_of
from gradrail.integrations._saving import whole_state
from gradrail.optim._base import TorchClass

__all__ = ["GradrailTrainer"]

_FILE = "gradrail.pt"


class GradrailTrainer(Trainer):
    """A `Trainer` for a class of `gradrail.optim`, for an `Optimizer`, or for a `tx`.

    A class in `optimizer_cls_and_kwargs` gets the `learning_rate` of the arguments, unless it is
    passed an `lr`. One that has `betas` likewise gets `adam_beta1`, `adam_beta2` and
    `adam_epsilon`. Without a `tx` it also gets `max_grad_norm`. Its real rate is logged.

    A `tx` runs at every optimizer step, in place of the Trainer's own clipping.
    The metrics join the training logs, and the state joins each checkpoint as `gradrail.pt`. `tx`
    sees gradients after accumulation and unscaling. `max_grad_norm` is 0 while it trains, and must
    be that or the default. It is a subclass because a callback runs too late to add to
    the logs or to learn which checkpoint is being resumed. It combines with others:
    `class Mine(GradrailTrainer, Seq2SeqTrainer)`.

    Args:
        tx: What to do to the gradients. It may be left out if the optimizer is one of gradrail's.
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
        kind, self._passed = self.optimizer_cls_and_kwargs or (None, {})
        self._kind = kind if isinstance(kind, type) and issubclass(kind, TorchClass) else None
        if tx is None and not (self._kind or isinstance(self.optimizer, Optimizer)):
            raise TypeError(
                "GradrailTrainer needs tx=, a gradrail.Optimizer in optimizers=, or a class of "
                "gradrail.optim in optimizer_cls_and_kwargs=."
            )
        self._gradrail = _Attacher(self, tx, checks.flag("by_name", by_name))
        self.add_callback(self._gradrail)
        self._hand_over_the_arguments()

    @property
    def handle(self) -> Attachment | None:
        """What `attach` would return, once training has begun with a `tx`."""
        return self._gradrail.handle

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._hand_over_the_arguments()
        limit, self.args.max_grad_norm = self.args.max_grad_norm, 0.0
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.max_grad_norm = limit
            self._gradrail.detach()

    def _hand_over_the_arguments(self) -> None:
        """Gives a class its share of them, and refuses a limit that nothing would obey."""
        limit = self.args.max_grad_norm
        options = dict(self._passed)
        if self._kind:
            clip = {"max_grad_norm": limit} if limit and self._gradrail.tx is None else {}
            options = _options_for(self._kind, self.args) | clip | options
            self.optimizer_cls_and_kwargs = self._kind, options
        if limit and limit not in (TrainingArguments.max_grad_norm, options.get("max_grad_norm")):
            raise ValueError(
                f"max_grad_norm={limit} would be ignored; put clip_by_global_norm({limit}) in tx "
                f"or give the optimizer that limit, and set max_grad_norm=0."
            )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            found = metrics_of(_unwrapped(self.optimizer)) | self._gradrail.rates
            found |= self.handle.metrics() if self.handle else {}
            logs.update({key: float(x) for key, x in found.items()})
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


def _options_for(kind: type, args: TrainingArguments) -> dict[str, Any]:
    """Only a class with `betas` has an `eps` that means what Adam's does."""
    wanted = inspect.signature(kind).parameters
    options: dict[str, Any] = {"lr": args.learning_rate}
    if "betas" in wanted:
        options["betas"] = args.adam_beta1, args.adam_beta2, *wanted["betas"].default[2:]
        options |= {"eps": args.adam_epsilon} if "eps" in wanted else {}
    return options


def _unwrapped(optimizer: Any) -> Any:
    """Without Accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


class _Attacher(TrainerCallback):
    """Attaches once the optimizer has been prepared, and again if it is replaced.

    Attributes:
        rates: Those of the last step. By the time of a log, the scheduler has set the next ones.
    """

    def __init__(self, trainer: Trainer, tx: Pair | None, by_name: bool) -> None:
        self._trainer, self.tx, self._by_name = trainer, tx, by_name
        self.handle: Attachment | None = None
        self.restored: dict[str, Any] | None = None
        self.rates: dict[str, float] = {}
        self._optimizer: Any = None

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.detach()
        if self.tx is not None:
            self.handle = Attachment(self.tx, self._trainer.model_wrapped, self._by_name)
        self.on_pre_optimizer_step()

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self.rates = rates_of(_unwrapped(self._trainer.optimizer))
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
