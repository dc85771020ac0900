"""LARS."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.lars import lars
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"trace": "momentum_buffer"}


class LARS(TorchClass):
    """`gradrail.lars` as a class.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        weight_decay: This times the parameters is added to the gradients.
        trust_coefficient: The share of a leaf's norm that its gradient is scaled to.
        eps: Is added to the gradient's norm.
        trust_ratio: Whether to scale at all. A group of biases and norm layers often turns it off.
        momentum: The decay of the sum of steps.
        nesterov: Use Nesterov's momentum.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("weight_decay", "trust_coefficient", "momentum", "eps", "trust_ratio", "nesterov")
    _marks = ("trust_coefficient",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        weight_decay: float = 0.0,
        trust_coefficient: float = 1e-3,
        eps: float = 0.0,
        trust_ratio: bool = True,
        momentum: float = 0.9,
        nesterov: bool = False,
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
        switches = {key: group[key] for key in ("eps", "nesterov")}
        switches["trust_ratio_mask"] = bool(group["trust_ratio"])
        return Form(lars, ("lr", "weight_decay", "trust_coefficient", "momentum"), switches, _KEYS)
