"""Muon, with AdamW for the groups that ask for it."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.aliases import muon
from gradrail._transforms.newton_schulz import QUINTIC, Coefficients
from gradrail.optim._adam import adam_form
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

# AdamW's own defaults. The rate and the decay of such a group are the constructor's.
_ADAMW = {"betas": (0.9, 0.999), "eps": 1e-8, "amsgrad": False, "maximize": False}
_SWITCHES = "nesterov", "ns_coefficients", "ns_steps", "adjust_lr_fn"
_EXTRAS = {"ns_dtype": None, "batch_dims": 0, "row_blocks": 1}
_OPTIONS = "use_muon", "weight_decay", "momentum", *_SWITCHES, *_EXTRAS, *_ADAMW


class BesideAdamW(TorchClass):
    """What Muon and its variants share: a group with `"use_muon": False` goes to AdamW."""

    _options: ClassVar[tuple[str, ...]] = _OPTIONS

    def add_param_group(self, param_group: Group) -> None:
        """Adds matrices, or with `"use_muon": False` any parameters."""
        if isinstance(param_group, dict) and not param_group.get("use_muon", True):
            param_group |= _ADAMW | param_group
        super().add_param_group(param_group)


class Muon(BesideAdamW):
    """`torch.optim.Muon`, through `gradrail.muon`.

    Unlike torch's, it takes a convolution's kernel, as the matrix of its filters.

    A group with `"use_muon": False` goes to AdamW, behind the same clip and skip. It may set
    `betas`, `eps`, `amsgrad` and `maximize`, whose defaults are AdamW's.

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

    Examples:
        >>> layer = torch.nn.Linear(4, 4)
        >>> others = {"params": [layer.bias], "use_muon": False, "lr": 3e-4}
        >>> optimizer = gradrail.optim.Muon([{"params": [layer.weight]}, others], lr=0.02)
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.02, 0.0003]
    """

    _peer = torch.optim.Muon
    _extras = _EXTRAS
    _marks = ("ns_steps",)
    _aliens = ("row_eps",)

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
        adjust_lr_fn: str | None = None,
        *,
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
        return muon_form(group)


def muon_form(group: Group) -> Form:
    if not group.get("use_muon", True):
        return adam_form({**_ADAMW, **group, "decoupled_weight_decay": True})
    for param in [param for param in group["params"] if param.dim() < 2]:
        raise ValueError(
            f"Muon is for matrices, but a parameter has shape {tuple(param.shape)}. Put it "
            f"in a group with 'use_muon': False, which goes to AdamW."
        )
    if any(param.is_complex() and param.grad is not None for param in group["params"]):
        raise RuntimeError("Muon does not support complex parameters; use gradrail.muon.")
    if group.get("maximize"):
        raise ValueError("a parameter group sets 'maximize', which Muon lacks; negate the loss.")
    switches = {
        "nesterov": bool(group["nesterov"]),
        "ns_coefficients": _as_floats(group["ns_coefficients"]),
        "eps": float(group["eps"]),
        "ns_steps": group["ns_steps"],
        "adjust_lr_fn": group["adjust_lr_fn"],
        **{key: group.get(key, default) for key, default in _EXTRAS.items()},
    }
    return Form(muon, ("lr", "weight_decay", "momentum"), switches, {"mu": "momentum_buffer"})


def _as_floats(given: Any) -> Any:
    """Numbers or rows of them as tuples, which can be compared and do not change."""
    if isinstance(given, str):
        return given
    is_a_row = getattr(given, "ndim", isinstance(given, (tuple, list)))
    return tuple(map(_as_floats, given)) if is_a_row else float(given)
