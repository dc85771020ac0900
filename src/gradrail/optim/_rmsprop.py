"""RMSprop."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import rmsprop
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group, is_on


class RMSprop(TorchClass):
    """`torch.optim.RMSprop`, through `gradrail.rmsprop`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        alpha: The decay of the mean square.
        eps: Is added to its root.
        weight_decay: This times the parameters is added to the gradients.
        momentum: The decay of the sum of scaled gradients. With 0, no sum is kept.
        centered: Take the root of the variance, in place of the mean square.
        capturable: Changes nothing.
        foreach: Changes nothing.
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

    _peer = torch.optim.RMSprop
    _options = ("alpha", "eps", "weight_decay", "momentum", "centered", "maximize")
    _marks = ("alpha", "centered")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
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
        numbers = ["lr", "alpha", "eps", "weight_decay"]
        switches = {key: bool(group[key]) for key in ("centered", "maximize")}
        keys = {"_counts": "step", "nu": "square_avg"}
        if is_on(group["momentum"]):
            numbers.append("momentum")
            keys["trace"] = "momentum_buffer"
        if switches["centered"]:
            keys["mu"] = "grad_avg"
        return Form(rmsprop, tuple(numbers), switches, keys)
