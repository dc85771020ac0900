"""SOAP."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.soap import soap
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_SWITCHES = "precondition_frequency", "max_precond_dim"
_KEYS = {"_counts": "step", "mu": "exp_avg", "nu": "exp_avg_sq", "grams": "grams", "bases": "bases"}


class SOAP(TorchClass):
    """`gradrail.soap` as a class.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        betas: The decays of the two moments. The second is also that of the Gram matrices.
        eps: Is added to the root of the second moment.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        precondition_frequency: After this many of its steps, a parameter's bases are refined.
        max_precond_dim: A longer axis, such as a vocabulary, is not rotated and has no matrices.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the two moments, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("betas", "eps", "weight_decay", *_SWITCHES)
    _marks = _SWITCHES

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, float] = (0.95, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        precondition_frequency: int = 10,
        max_precond_dim: int = 10_000,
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
        switches = {key: group[key] for key in _SWITCHES}
        return Form(soap, ("lr", "betas", "eps", "weight_decay"), switches, _KEYS)
