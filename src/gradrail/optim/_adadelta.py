"""Adadelta."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.adadelta import adadelta
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"_counts": "step", "nu": "square_avg", "deltas": "acc_delta"}


class Adadelta(TorchClass):
    """`torch.optim.Adadelta`, through `gradrail.adadelta`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        rho: The decay of both mean squares.
        eps: Is added under both roots. It also sets the size of the first steps.
        weight_decay: This times the parameters is added to the gradients.
        foreach: Changes nothing.
        capturable: Changes nothing.
        maximize: Ascend.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.Adadelta
    _options = ("rho", "eps", "weight_decay", "maximize")
    _marks = ("rho",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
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
        switches = {"maximize": bool(group["maximize"])}
        return Form(adadelta, ("lr", "rho", "eps", "weight_decay"), switches, _KEYS)
