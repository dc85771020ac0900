"""SGD."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import sgd
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group, is_on


class SGD(TorchClass):
    """`torch.optim.SGD`, through `gradrail.sgd`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        momentum: The decay of the sum of gradients. With 0, no sum is kept.
        dampening: Each gradient but the first joins the sum with a weight of `1 - dampening`.
        weight_decay: This times the parameters is added to the gradients.
        nesterov: Use Nesterov's momentum.
        maximize: Ascend.
        foreach: Changes nothing.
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

    _peer = torch.optim.SGD
    _options = ("momentum", "dampening", "weight_decay", "nesterov", "maximize")
    _marks = ("momentum", "dampening")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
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
        switches = {"maximize": bool(group["maximize"])}
        if not is_on(group["momentum"]):
            return Form(sgd, ("lr", "weight_decay"), switches, {})
        switches["nesterov"] = bool(group["nesterov"])
        dampening = ["dampening"] if is_on(group["dampening"]) else []
        numbers = ("lr", "weight_decay", "momentum", *dampening)
        return Form(sgd, numbers, switches, {"trace": "momentum_buffer"})
