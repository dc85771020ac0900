"""Lion."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import lion
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group


class Lion(TorchClass):
    """`gradrail.lion` as a class.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        betas: The weight of the average in each step's direction, and the average's own decay.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("betas", "weight_decay")
    _marks = ("betas",)
    _aliens = ("eps",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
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
        return Form(lion, ("lr", "betas", "weight_decay"), {}, {"mu": "exp_avg"})
