"""Adafactor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.adafactor import adafactor
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_MATRIX_KEYS = {"_counts": "step", "rows": "row_var", "columns": "col_var"}
_KEYS = {"_counts": "step", "variance": "variance"}


class Adafactor(TorchClass):
    """`torch.optim.Adafactor`, through `gradrail.adafactor`.

    Args:
        params: Parameters, named parameters or groups. A group may set any of torch's options.
        lr: The largest step, as a share of a leaf's root mean square.
        beta2_decay: Gradient number `n` joins the mean squares with a weight of `n ** beta2_decay`.
        eps: The least root that a gradient is divided by, and the least that a leaf's own root mean
            square counts as. `None` for the first is the precision of the arithmetic.
        d: The largest root mean square of a leaf's direction.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        foreach: Changes nothing.
        maximize: Ascend.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
    """

    _peer = torch.optim.Adafactor
    _options = ("beta2_decay", "d", "weight_decay", "eps", "maximize")
    _marks = ("beta2_decay",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        before: GradientTransformation | None = None,
        process_group: Any = None,
        weights: WeightsSetting = None,
        moments: MomentsSetting = None,
    ) -> None:
        super().__init__(locals())

    @staticmethod
    def _form(group: Group) -> Form:
        switches = {"eps": tuple(group["eps"]), "maximize": bool(group["maximize"])}
        numbers = "lr", "beta2_decay", "d", "weight_decay"
        return Form(adafactor, numbers, switches, _KEYS, _part_for)


def _part_for(axes: int) -> tuple[str, dict[str, str]]:
    return ("matrices", _MATRIX_KEYS) if axes > 1 else ("vectors", _KEYS)
