"""Adam and AdamW."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import adam
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

KEYS = {"_counts": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}
_SWITCHES = "amsgrad", "maximize", "decoupled_weight_decay"


def adam_form(group: Group) -> Form:
    switches = {key: bool(group[key]) for key in _SWITCHES}
    keys = KEYS | ({"nu_max": "max_exp_avg_sq"} if switches["amsgrad"] else {})
    return Form(adam, ("lr", "betas", "eps", "weight_decay"), switches, keys)


class Adam(TorchClass):
    """`torch.optim.Adam`, through `gradrail.adam`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: This times the parameters is added to the gradients.
        amsgrad: Divide by the largest mean square so far.
        foreach: Changes nothing.
        maximize: Ascend.
        capturable: Changes nothing.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        fused: Changes nothing.
        decoupled_weight_decay: Decay as `AdamW` does.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.Adam
    _options = ("betas", "eps", "weight_decay", *_SWITCHES)
    _marks = ("betas", "amsgrad")
    _form = staticmethod(adam_form)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        before: GradientTransformation | None = None,
        process_group: Any = None,
        weights: WeightsSetting = None,
        moments: MomentsSetting = None,
        average: float | None = None,
    ) -> None:
        super().__init__(locals())


class AdamW(Adam):
    """`torch.optim.AdamW`, through `gradrail.adam` with decoupled decay.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The learning rate.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        amsgrad: Divide by the largest mean square so far.
        maximize: Ascend.
        foreach: Changes nothing.
        capturable: Changes nothing.
        differentiable: Must be False. To differentiate through a step, use `tx.step`.
        fused: Changes nothing.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.

    Examples:
        >>> weight = torch.zeros(2, requires_grad=True)
        >>> optimizer = gradrail.optim.AdamW([weight], lr=0.1, max_grad_norm=1.0)
        >>> weight.grad = torch.tensor([3.0, 4.0])
        >>> optimizer.step()
        >>> weight.data, optimizer.state[weight]["exp_avg"]
        (tensor([-0.1000, -0.1000]), tensor([0.0600, 0.0800]))
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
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
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            max_grad_norm=max_grad_norm,
            skip_nonfinite=skip_nonfinite,
            before=before,
            process_group=process_group,
            weights=weights,
            moments=moments,
            average=average,
        )

    def _loaded_group(self, saved: Group, present: Group) -> Group:
        """As in torch, Adam's checkpoint does not turn this into Adam."""
        return super()._loaded_group(saved, present) | {"decoupled_weight_decay": True}
