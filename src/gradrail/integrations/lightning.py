"""gradrail in a Lightning `Trainer`."""

from __future__ import annotations

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from gradrail._core.transformation import Pair
from gradrail._interop.attach import Attachment, attach
from gradrail.integrations._saving import whole_state

__all__ = ["GradrailCallback"]


class GradrailCallback(Callback):
    """Runs `tx` at every optimizer step, logs its metrics and saves its state in checkpoints.

    It sees gradients after accumulation and unscaling. Each optimizer has a state of its own, and
    from the second on the metrics are prefixed `optimizer_2/` and so on. Leave the trainer's
    `gradient_clip_val` unset.
    """

    def __init__(self, tx: Pair) -> None:
        self._tx = tx
        self._handles: list[Attachment] = []
        self._restored: list[dict[str, Any]] | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.gradient_clip_val:
            raise ValueError(
                "the Trainer would clip before gradrail does; remove its gradient_clip_val."
            )
        self._handles = [attach(optimizer, self._tx) for optimizer in trainer.optimizers]
        restored, self._restored = self._restored, None
        if restored:
            if len(restored) != len(self._handles):
                raise ValueError(
                    f"the checkpoint has states for {len(restored)} optimizers, but there are "
                    f"{len(self._handles)}; resume with the same configure_optimizers."
                )
            for handle, saved in zip(self._handles, restored, strict=True):
                handle.load_state_dict(saved)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        for index, handle in enumerate(self._handles):
            prefix = f"optimizer_{index + 1}/" if index else ""
            values = {prefix + key: value.float() for key, value in handle.metrics().items()}
            pl_module.log_dict(values, on_step=True, on_epoch=False, batch_size=1)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        for handle in self._handles:
            handle.remove()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self.teardown(trainer, pl_module, "fit")

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": self._restored or [whole_state(handle) for handle in self._handles]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored = state_dict["optimizers"]
