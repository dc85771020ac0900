"""LAMB."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import adamw
from gradrail._transforms.lamb import lamb
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {"_counts": "step", "mu": "exp_avg", "nu": "exp_avg_sq"}


class LAMB(TorchClass):
    """`gradrail.lamb` as a class.

    A group with `"trust_ratio": False`, as for biases and norm layers, takes AdamW's step.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        betas: The decays of the mean and of the mean square.
        eps: Is added to the root of the mean square.
        eps_root: Is added under that root.
        weight_decay: This times the parameters is added to Adam's direction.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("betas", "eps", "weight_decay", "eps_root", "trust_ratio")
    _marks = ("betas", "eps_root")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        eps_root: float = 0.0,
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
        switches = {key: group[key] for key in ("eps_root",)}
        factory = lamb if group.get("trust_ratio", True) else adamw
        return Form(factory, ("lr", "betas", "eps", "weight_decay"), switches, _KEYS)
