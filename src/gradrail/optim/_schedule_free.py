"""Schedule-free AdamW."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from gradrail._combinators.low_precision import MomentsSetting, WeightsSetting
from gradrail._rule.transformation import GradientTransformation
from gradrail._transforms.schedule_free import schedule_free_adamw
from gradrail.optim._base import TorchClass
from gradrail.optim._lineup import Form, Group

_KEYS = {
    "_counts": "step",
    "nu": "exp_avg_sq",
    "latest": "z",
    "_peaks": "max_lr",
    "_totals": "weight_sum",
    "_shares": "b1",
}


class ScheduleFreeAdamW(TorchClass):
    """`gradrail.schedule_free_adamw` as a class.

    Call `optimizer.eval()` before you evaluate or export the model, and `optimizer.train()` before
    you go on training. The Hugging Face Trainer calls both when it evaluates.

    Args:
        params: Parameters, named parameters or groups. A group may set any of the options before
            `max_grad_norm`.
        lr: The learning rate.
        warmup_steps: Step number `n` of a leaf has `n / warmup_steps` of the rate, up to all.
        betas: The average's share in the parameters, above 0, and the decay of the mean square.
        eps: Is added to the root of the mean square.
        weight_decay: Each step takes `lr` times this, times the parameters, off the latest weights.
        weight_lr_power: A step counts in the average by this power of the largest rate so far.
        max_grad_norm: Clip the gradients of all the groups together to this norm.
        skip_nonfinite: Skip a step with a NaN or an inf in any gradient.
        before: Any transformation of the gradients, to run after those two.
        process_group: Ranks that hold other parameters, which count in the norm and the skip.
        weights: How half-precision parameters keep small steps, as in `low_precision`.
        moments: A narrower format for the state, as in `low_precision`.
        average: The decay of a moving average of the weights, which `eval()` puts in place.
    """

    _options = ("betas", "eps", "weight_decay", "warmup_steps", "weight_lr_power")
    _marks = ("weight_lr_power",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        warmup_steps: int | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        weight_lr_power: float = 2.0,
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
        switches = {key: group[key] for key in ("warmup_steps", "weight_lr_power")}
        return Form(schedule_free_adamw, ("lr", "betas", "eps", "weight_decay"), switches, _KEYS)

    def _share_of_the_rate(self, group: Group) -> float:
        if not group["warmup_steps"]:
            return 1.0
        steps = [float(self.state.get(x, {}).get("step", 0)) for x in group["params"][:1]]
        return min((sum(steps) + 1) / group["warmup_steps"], 1.0)
