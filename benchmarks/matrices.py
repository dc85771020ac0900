"""The optimizers that look at rows and matrices, each behind a guard and a clip."""

import functools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.utils import clip_grad_norm_

import gradrail
from benchmarks.measure import Contender, peak_extra_bytes
from benchmarks.steps import RATE
from benchmarks.workloads import WORKLOADS, Shapes, parameters

GUARDED = {"skip_nonfinite": True, "max_grad_norm": 1.0}
PERIOD = 10
# 100 M parameters in 192 matrices.
MANY: Shapes = [(512, 1024), (1024, 512)] * 96
# The most bytes for each parameter, beyond the state.
PEAKS = {"Adafactor": 1.0, "Muon": 2.0, "NorMuon": 2.0, "SOAP": 2.0}
STORAGES: dict[str, dict[str, Any]] = {
    "default": {},
    "compensated, 8-bit": {"weights": "compensated", "moments": "8bit"},
}
# A period of all gpt2 would take minutes and, beside the peer's, 9 GB of state.
FOR_SOAP = {"lora": WORKLOADS["lora"][:72], "gpt2": WORKLOADS["gpt2"][2:14]}


@gradrail.factory
def by_rows(lr: float, decay: float = 0.95) -> gradrail.Rule:
    """A user's rule: momentum, over each row's root mean square, as in Adam-mini."""

    def init(params: gradrail.Leaves) -> dict[str, Any]:
        return {"mean": params.zeros(), "rows": params.mean(axis=-1).zeros()}

    def apply(grads: gradrail.Leaves, state: dict[str, Any], lr: Any, decay: Any) -> Any:
        mean = state["mean"].lerp(grads, 1 - decay)
        rows = state["rows"].lerp(grads.square().mean(axis=-1), 1 - decay)
        return mean / (rows.sqrt() + 1e-8) * -lr, {"mean": mean, "rows": rows}

    return gradrail.Rule(init, apply, fuse=True, hyperparameters={"lr": lr, "decay": decay})


def _clipped(params: list[Any], optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    def step() -> None:
        clip_grad_norm_(params, GUARDED["max_grad_norm"])
        optimizer.step()

    return step


def _with_refills(params: list[Any], steps: dict[str, Callable[[], Any]]) -> dict[str, Contender]:
    """torch's clip overwrites the gradients, and would then be idle."""
    grads = [param.grad for param in params]
    refill = functools.partial(torch._foreach_copy_, grads, [grad.clone() for grad in grads])
    return {name: Contender(step, refill) for name, step in steps.items()}


def adafactors(shapes: Shapes) -> dict[str, Contender]:
    params = parameters(shapes)
    steps = {"ours": gradrail.optim.Adafactor(params, RATE, **GUARDED).step}
    for foreach in (False, True):
        peer = torch.optim.Adafactor(params, RATE, foreach=foreach)
        steps[f"peer/{foreach}"] = _clipped(params, peer)
    return _with_refills(params, steps)


def row_rules(shapes: Shapes) -> dict[str, Contender]:
    params = parameters(shapes)
    guards = gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(GUARDED["max_grad_norm"])
    ours = gradrail.Optimizer(params, gradrail.chain(*guards, by_rows(RATE)))
    peer = torch.optim.AdamW(params, RATE, fused=True)
    return _with_refills(params, {"ours": ours.step, "peer": _clipped(params, peer)})


def soap_seconds(shapes: Shapes) -> dict[str, float]:
    """Those of a step, as the mean of one period. The two take their steps in turn."""
    import pytorch_optimizer

    params = parameters(shapes)
    steps = {
        "ours": gradrail.optim.SOAP(params, precondition_frequency=PERIOD, **GUARDED).step,
        "peer": _clipped(params, pytorch_optimizer.SOAP(params, precondition_frequency=PERIOD)),
    }
    seconds = dict.fromkeys(steps, 0.0)
    for number in range(-2, PERIOD):
        for name, step in steps.items():
            for param in params:
                param.grad.normal_()
            start = time.perf_counter()
            step()
            seconds[name] += (time.perf_counter() - start) / PERIOD * (number >= 0)
    return seconds


def peaks(name: str, storage: str) -> Iterator[tuple[str, float]]:
    """In bytes for each parameter: the state, and how far some steps raise the resident memory."""
    params = parameters(MANY, torch.bfloat16)
    count = sum(param.numel() for param in params)
    options = GUARDED | STORAGES[storage]
    if name == "SOAP":  # whose steps need the most when they refine the bases
        options["precondition_frequency"] = 1
    kind = getattr(gradrail.optim, name)
    kind(parameters([(8, 8)], torch.bfloat16), **options).step()  # which imports and pages in code
    optimizers = []

    def start() -> None:
        optimizers.append(kind(params, RATE, **options))
        optimizers[0].step()

    first = peak_extra_bytes(Contender(start), calls=1)
    (optimizer,) = optimizers
    state = sum(x.nbytes for own in optimizer.state.values() for x in own.values())
    later = peak_extra_bytes(Contender(optimizer.step), calls=1)
    yield "state", state / count
    yield "start", torch.nan if first is None else (first - state) / count
    yield "later step", torch.nan if later is None else later / count
