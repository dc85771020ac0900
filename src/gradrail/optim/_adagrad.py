"""Adagrad."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.adagrad import adagrad
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"_counts": "step", "sum": "sum"}


class Adagrad(TorchClass):
    """`torch.optim.Adagrad`, through `gradrail.adagrad`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        lr_decay: After `n` steps, a leaf's rate is divided by `1 + n * lr_decay`.
        weight_decay: This times the parameters is added to the gradients.
        initial_accumulator_value: What the sum starts at.
        eps: Is added to its root.
        foreach: Changes nothing.
        maximize: Ascend.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        fused: Changes nothing.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.Adagrad
    _options = ("lr_decay", "weight_decay", "eps", "initial_accumulator_value", "maximize")
    _marks = ("lr_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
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
        switches = {
            "initial_accumulator_value": float(group["initial_accumulator_value"]),
            "maximize": bool(group["maximize"]),
        }
        return Form(adagrad, ("lr", "lr_decay", "weight_decay", "eps"), switches, _KEYS)
