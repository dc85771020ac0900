"""Adafactor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.adafactor import RATE, RENAMED, adafactor
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_MATRIX_KEYS = {"_counts": "step", "rows": "row_var", "columns": "col_var"}
_KEYS = {"_counts": "step", "variance": "variance"}
_MOMENTUM = {"mu": "exp_avg"}
_FLAGS = "scale_parameter", "relative_step", "warmup_init"
_EXTRAS = dict.fromkeys([*_FLAGS, "beta1", *RENAMED])


class Adafactor(TorchClass):
    """`torch.optim.Adafactor`, through `gradrail.adafactor`.

    A group that sets one of the six options after `maximize` gets the numbers of Transformers'
    Adafactor, as the factory describes. It keeps torch's keys for its state.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The largest step, as a share of a leaf's root mean square. `None` means 0.01.
        beta2_decay: Gradient number `n` joins the mean squares with a weight of `n ** beta2_decay`.
        eps: The least root that a gradient is divided by, and the least that a leaf's own root mean
            square counts as. `None` for the first is the precision of the arithmetic.
        d: The largest root mean square of a leaf's direction.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        foreach: Changes nothing.
        maximize: Ascend.
        scale_parameter: Whether a step goes with a leaf's root mean square.
        relative_step: Whether step number `n` has a rate of at most `n ** -0.5`.
        warmup_init: Whether that step takes `n / 10000` times `lr`, under the same limit.
        beta1: The decay of an average of the steps, which takes a value for each element.
        clip_threshold: Takes the place of `d`, and may be under 1.
        decay_rate: Takes the place of `beta2_decay`.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _peer = torch.optim.Adafactor
    _options = ("beta2_decay", "d", "weight_decay", "eps", "maximize", *_EXTRAS)
    _extras = _EXTRAS
    _marks = ("beta2_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | None = RATE,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        scale_parameter: bool | None = None,
        relative_step: bool | None = None,
        warmup_init: bool | None = None,
        beta1: float | None = None,
        clip_threshold: float | None = None,
        decay_rate: float | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        before: GradientTransformation | None = None,
        process_group: Any = None,
        weights: WeightsSetting = None,
        moments: MomentsSetting = None,
        average: float | None = None,
    ) -> None:
        if lr is None and relative_step is False:
            raise ValueError("relative_step=False needs an lr.")
        lr = RATE if lr is None else lr
        super().__init__(locals())

    @staticmethod
    def _form(group: Group) -> Form:
        switches = {"eps": tuple(group["eps"]), "maximize": bool(group["maximize"])}
        switches |= {key: group.get(key) for key in _FLAGS}
        given = [key for key in ("beta1", *RENAMED) if group.get(key) is not None]
        numbers = "lr", "beta2_decay", "d", "weight_decay", *given
        more = _MOMENTUM if "beta1" in given else {}
        part_for = _part_with_momentum if more else _part_for
        return Form(adafactor, numbers, switches, _KEYS | more, part_for)


def _part_for(axes: int) -> tuple[str, dict[str, str]]:
    return ("matrices", _MATRIX_KEYS) if axes > 1 else ("vectors", _KEYS)


def _part_with_momentum(axes: int) -> tuple[str, dict[str, str]]:
    label, keys = _part_for(axes)
    return label, keys | _MOMENTUM
