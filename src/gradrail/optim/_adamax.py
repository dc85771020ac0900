"""Adamax."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.adamax import adamax
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"_counts": "step", "mu": "exp_avg", "peak": "exp_inf"}


class Adamax(TorchClass):
    """`torch.optim.Adamax`, through `gradrail.adamax`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        betas: The decays of the mean and of the peak.
        eps: Is added to each gradient's size.
        weight_decay: This times the parameters is added to the gradients.
        foreach: Changes nothing.
        maximize: Ascend.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        capturable: Changes nothing.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.Adamax
    _options = ("betas", "eps", "weight_decay", "maximize")
    _marks = ("betas",)
    _aliens = ("amsgrad", "decoupled_weight_decay")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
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
        return Form(adamax, ("lr", "betas", "eps", "weight_decay"), switches, _KEYS)
