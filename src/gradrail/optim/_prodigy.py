"""Prodigy."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.prodigy import prodigy
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {
    "_counts": "step",
    "mu": "exp_avg",
    "nu": "exp_avg_sq",
    "sum": "grad_sum",
    "start": "params0",
    "_estimate": "estim_lr",
    "_progress": "numerator",
}
_SWITCHES = "beta3", "estim_lr0", "estim_lr_coef", "safeguard_warmup"
_ALIASES = {"d0": "estim_lr0", "d_coef": "estim_lr_coef"}


class Prodigy(TorchClass):
    """`gradrail.prodigy` as a class.

    Groups share one estimate, unless they differ in `beta3`, `estim_lr0`, `estim_lr_coef` or
    `safeguard_warmup`. Each group shows its estimate as `group["d"]`, so that `d * lr` is its rate.
    That is a float on the CPU, and elsewhere a tensor that follows the state.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: Multiplies the rate that it finds. Let it peak at 1.
        betas: The decays of the mean and of the mean square.
        beta3: The decay of the sums behind the estimate. By default it is the root of `betas[1]`.
        eps: Is added to the root of the mean square.
        estim_lr0: The first estimate.
        estim_lr_coef: Multiplies each later one.
        weight_decay: Each step shrinks the parameters by the whole rate times this.
        safeguard_warmup: Keep a small `lr`, as in a warm-up, from inflating the estimate.
        d0: The authors' name for `estim_lr0`, whose place it takes.
        d_coef: Theirs for `estim_lr_coef`.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm, the skip and the
            estimate.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("betas", "eps", "weight_decay", *_SWITCHES, *_ALIASES)
    _extras = dict.fromkeys(_ALIASES)
    _marks = ("estim_lr0",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        estim_lr0: float = 1e-6,
        estim_lr_coef: float = 1.0,
        weight_decay: float = 0.0,
        safeguard_warmup: bool = False,
        *,
        d0: float | None = None,
        d_coef: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        before: GradientTransformation | None = None,
        process_group: Any = None,
        weights: WeightsSetting = None,
        moments: MomentsSetting = None,
        average: float | None = None,
    ) -> None:
        super().__init__(locals())

    def _loaded_group(self, saved: Group, present: Group) -> Group:
        """The checkpoint's options count, under whichever name it has them."""
        return super()._loaded_group(saved, {k: x for k, x in present.items() if k not in _ALIASES})

    @staticmethod
    def _form(group: Group) -> Form:
        switches = {key: group[key] for key in (*_SWITCHES, "process_group")}
        switches |= {own: group[key] for key, own in _ALIASES.items() if key in group}
        return Form(prodigy, ("lr", "betas", "eps", "weight_decay"), switches, _KEYS)

    def _share_of_the_rate(self, group: Group) -> float:
        return float(group.get("d") or group.get("d0") or group["estim_lr0"])
