"""NorMuon, with AdamW for the groups that ask for it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.newton_schulz import QUINTIC, Coefficients
from gradrail._transforms.normuon import normuon
from gradrail.optim._lineup import Form, Group
from gradrail.optim._muon import BesideAdamW, muon_form


class NorMuon(BesideAdamW):
    """`gradrail.normuon` as a class.

    As in `Muon`, a group with `"use_muon": False` goes to AdamW, behind the same clip and skip.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        weight_decay: Each step shrinks the parameters by `lr` times this.
        momentum: The decay of the moving average.
        nesterov: Whether to mix this step's gradient in once more.
        ns_coefficients: The polynomial of the Newton-Schulz steps, one for each, or
            `"polar_express"`.
        eps: The least norm that the momentum is divided by before those steps.
        ns_steps: How many of them to take.
        adjust_lr_fn: `None`, `"original"` or `"match_rms_adamw"`, as in `scale_by_muon`.
        beta2: The decay of each row's mean square.
        row_eps: Is added to the root of that.
        ns_dtype: What the steps compute in. By default that is float32 at least.
        batch_dims: How many leading axes of a leaf only count its matrices, as for experts.
        row_blocks: Take each matrix as this many matrices of consecutive rows, each with its own
            scale, as for fused query, key and value weights or for heads.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = (*BesideAdamW._options, "beta2", "row_eps")
    _marks = ("ns_steps", "row_eps")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        *,
        beta2: float = 0.95,
        row_eps: float = 1e-10,
        ns_dtype: torch.dtype | None = None,
        batch_dims: int = 0,
        row_blocks: int = 1,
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
        form = muon_form(group)
        if not group.get("use_muon", True):
            return form
        switches = {**form.switches, "row_eps": group["row_eps"]}
        keys = {**form.keys, "_counts": "step", "rows": "row_var"}
        return Form(normuon, (*form.numbers, "beta2"), switches, keys)
