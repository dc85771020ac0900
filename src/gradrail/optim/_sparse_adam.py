"""Adam for sparse gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.lazy import lazy
from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation, chain
from gradrail._transforms.moments import scale_by_adam
from gradrail._transforms.parts import checked_betas, sign
from gradrail._transforms.scaling import scale_by_learning_rate
from gradrail.optim._adam import KEYS
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group
from gradrail.toolkit import BELOW_ONE


def _sparse_adam(
    lr: float, betas: Sequence[float], eps: float, maximize: bool
) -> GradientTransformation:
    direction = scale_by_adam(*checked_betas(betas, BELOW_ONE), eps, eps_hat=True)
    return lazy(chain(*sign(maximize, "auto"), direction, scale_by_learning_rate(lr)))


class SparseAdam(TorchClass):
    """`torch.optim.SparseAdam`, through `gradrail.lazy`.

    Only the rows that a sparse gradient lists are updated. Unlike torch's, it also takes dense
    gradients, so one optimizer can serve a whole model under one clip.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square, before that is corrected for its bias.
        maximize: Ascend.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.SparseAdam
    _options = ("betas", "eps", "maximize")
    _marks = ("betas", "eps")
    _aliens = ("weight_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        *,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        before: GradientTransformation | None = None,
        process_group: Any = None,
        weights: WeightsSetting = None,
        moments: MomentsSetting = None,
        average: float | None = None,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _form(group: Group) -> Form:
        switches = {"maximize": bool(group["maximize"])}
        return Form(_sparse_adam, ("lr", "betas", "eps"), switches, KEYS)

    def _packed(self, saved: dict[str, Any]) -> dict[str, Any]:
        """torch counts in an int here, and would take the corrections from a tensor in float32."""
        saved = super()._packed(saved)
        for own in saved["state"].values():
            if isinstance(own.get("step"), Tensor) and not own["step"].is_meta:
                own["step"] = int(own["step"])
        return saved
