"""NAdam."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.nadam import nadam
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"_counts": "step", "_products": "mu_product", "mu": "exp_avg", "nu": "exp_avg_sq"}


class NAdam(TorchClass):
    """`torch.optim.NAdam`, through `gradrail.nadam`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: This times the parameters is added to the gradients.
        momentum_decay: How quickly the momentum warms up.
        decoupled_weight_decay: Decay as `AdamW` does.
        foreach: Changes nothing.
        maximize: Ascend.
        capturable: Changes nothing.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.NAdam
    _options = (
        "betas",
        "eps",
        "weight_decay",
        "momentum_decay",
        "decoupled_weight_decay",
        "maximize",
    )
    _marks = ("betas", "momentum_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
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
        switches = {key: bool(group[key]) for key in ("decoupled_weight_decay", "maximize")}
        return Form(
            nadam, ("lr", "betas", "eps", "weight_decay", "momentum_decay"), switches, _KEYS
        )
