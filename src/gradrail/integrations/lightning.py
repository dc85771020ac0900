"""gradrail in a Lightning `Trainer`, from either `lightning` or `pytorch_lightning`."""

from __future__ import annotations

import importlib
import importlib.util
import warnings
from typing import Any

from gradrail._base import checks
from gradrail._rule.transformation import Pair
from gradrail._torch.attach import Attachment, move
from gradrail._torch.optimizer import Optimizer
from gradrail._torch.wrappers import DEEPSPEED
from gradrail.integrations._logging import metrics_of, rates_of
from gradrail.integrations._saving import whole_state

__all__ = ["GradrailCallback"]


def _callback_classes() -> list[Any]:
    """Each package's `Trainer` takes only its own."""
    names = ["lightning.pytorch", "pytorch_lightning"]
    found = [name for name in names if importlib.util.find_spec(name.partition(".")[0])]
    return [importlib.import_module(name).Callback for name in found or names]


class GradrailCallback(*_callback_classes()):  # type: ignore[misc]
    """Runs `tx` at every optimizer step, logs its metrics and saves its state in checkpoints.

    It also logs the metrics of an optimizer that is one of gradrail's, and a class's real rate as
    `learning_rate`. For that alone, leave `tx` out.

    It sees gradients after accumulation and unscaling. Each optimizer has a state of its own, and
    from the second on the metrics are prefixed `optimizer_2/` and so on. An optimizer that replaces
    another between two batches takes over its state. With a `tx`, leave `gradient_clip_val` unset.

    Args:
        tx: What to do to the gradients.
        by_name: Give masks and labels the parameters' names, which messages always use.
    """

    def __init__(self, tx: Pair | None = None, *, by_name: bool = False) -> None:
        self._tx, self._by_name = tx, checks.flag("by_name", by_name)
        self._handles: list[Attachment] = []
        self._optimizers: list[Any] = []
        self._restored: list[dict[str, Any]] | None = None
        self._rates: dict[Any, dict[str, float]] = {}

    @property
    def handles(self) -> list[Attachment]:
        """For each optimizer, what `attach` would return."""
        return list(self._handles)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        kinds = [kind.__name__ for kind in type(trainer.strategy).__mro__]
        if stage == "fit" and "DeepSpeedStrategy" in kinds:
            raise ValueError(DEEPSPEED)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._tx is None and not any(isinstance(x, Optimizer) for x in trainer.optimizers):
            raise TypeError(
                "GradrailCallback needs a tx, unless the optimizer is one of gradrail's."
            )
        if self._tx is not None and trainer.gradient_clip_val:
            raise ValueError(
                "the Trainer would clip before gradrail does; remove its gradient_clip_val."
            )
        self._start_afresh()
        self._follow(trainer)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        self._follow(trainer)

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._rates[optimizer] = rates_of(optimizer)
        if self._tx is not None and not any(optimizer is known for known in self._optimizers):
            raise RuntimeError(
                "this optimizer was made after the batch had started, too late to be guarded; "
                "replace optimizers in on_train_epoch_start or on_train_batch_end."
            )

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        rates, self._rates = self._rates, {}
        handles = dict(zip(self._optimizers, self._handles, strict=True))
        for index, optimizer in enumerate(self._optimizers or trainer.optimizers):
            found = metrics_of(optimizer) | (handles[optimizer].metrics() if handles else {})
            found = {key: value.float() for key, value in found.items()} | rates.get(optimizer, {})
            prefix = f"optimizer_{index + 1}/" if index else ""
            values = {prefix + key: value for key, value in found.items()}
            pl_module.log_dict(values, on_step=True, on_epoch=False, batch_size=1)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._detach()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._detach()

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        is_lacking = self._tx is not None and self.state_key not in checkpoint.get("callbacks", {})
        if trainer.state.fn == "fit" and is_lacking:
            warnings.warn(
                "the checkpoint has no state for gradrail, which starts afresh.", stacklevel=2
            )
            self._restored = []

    def state_dict(self) -> dict[str, Any]:
        if self._restored is not None:
            return {"optimizers": self._restored}
        return {"optimizers": [whole_state(handle) for handle in self._handles]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["optimizers"]

    def _detach(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._optimizers = []

    def _start_afresh(self) -> None:
        self._detach()
        self._handles = []

    def _follow(self, trainer: Any) -> None:
        """Keeps up with the trainer's optimizers, and with any checkpoint that it has loaded."""
        if self._tx is None:
            return
        restored, self._restored, optimizers = self._restored, None, list(trainer.optimizers)
        if restored is not None:
            self._start_afresh()
        if optimizers != self._optimizers:
            # One that stays keeps its handle, and a new one takes that of one that has gone.
            own = dict(zip(self._optimizers, self._handles, strict=False))
            spare = [handle for optimizer, handle in own.items() if optimizer not in optimizers]
            self._start_afresh()
            for optimizer in optimizers:
                handle = own.get(optimizer) or (spare.pop(0) if spare else None)
                handle = handle or Attachment(self._tx, trainer.model, self._by_name)
                move(handle, [optimizer])
                self._handles.append(handle)
            self._optimizers = optimizers
        if restored and len(restored) != len(self._handles):
            raise ValueError(
                f"the checkpoint has states for {len(restored)} optimizers, but there are "
                f"{len(self._handles)}; resume with the same configure_optimizers."
            )
        for handle, saved in zip(self._handles, restored or (), strict=False):
            handle.load_state_dict(saved)
