"""Each further optimizer's class, beside torch's forms of it or else pytorch_optimizer's."""

import inspect
from typing import Any

import torch

import gradrail
from benchmarks.measure import Contender
from benchmarks.steps import RATE
from benchmarks.workloads import Shapes, parameters

IN_TORCH = "Adafactor", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam"
# Our class, and the name that pytorch_optimizer has for it.
ELSEWHERE = {name: name for name in ("LARS", "AdEMAMix", "ADOPT", "Prodigy", "ScheduleFreeAdamW")}
ELSEWHERE["LAMB"] = "Lamb"
SPEEDUPS = {"many-small": 3.0, "lora": 3.0, "resnet50": 1.2}


def contenders(name: str, shapes: Shapes) -> dict[str, Contender]:
    """They share the parameters and the gradients, and each has its own state."""
    params = parameters(shapes)
    sources = [param.grad.clone() for param in params]

    def refill() -> None:
        """Some of the peers overwrite the gradients."""
        torch._foreach_copy_([param.grad for param in params], sources)

    optimizers = {"ours": getattr(gradrail.optim, name)(params, RATE), **_peers(name, params)}
    return {key: Contender(optimizer.step, refill) for key, optimizer in optimizers.items()}


def _peers(name: str, params: list[Any]) -> dict[str, Any]:
    if name in IN_TORCH:
        kind = getattr(torch.optim, name)
        forms = {"loop": {"foreach": False}, "foreach": {"foreach": True}}
        if "fused" in inspect.signature(kind).parameters:
            forms["fused"] = {"fused": True}
        return {form: kind(params, RATE, **options) for form, options in forms.items()}
    import pytorch_optimizer

    peer = getattr(pytorch_optimizer, ELSEWHERE[name])(params, RATE)
    if hasattr(peer, "train"):
        peer.train()
    return {"pytorch_optimizer": peer}
