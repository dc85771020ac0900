"""Trains the small transformer with each optimizer at three rates, and plots each one's best."""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformer
from matplotlib.figure import Figure
from tqdm import tqdm

import gradrail

# The middle one of each optimizer's rates. All its other arguments are its defaults.
RATES = {
    "sgd": 0.6,
    "adamw": 1e-2,
    "rmsprop": 3e-3,
    "lion": 2e-3,
    "muon": 3e-2,
    "normuon": 2e-2,
    "soap": 3e-2,
    "adafactor": 6e-2,
    "adagrad": 6e-2,
    "adadelta": 9.0,
    "adamax": 2e-2,
    "nadam": 1e-2,
    "radam": 3e-2,
    "lamb": 3e-2,
    "lars": 9.0,
    "ademamix": 1e-2,
    "adopt": 1e-2,
    "prodigy": 1.0,
    "schedule_free_adamw": 2e-2,
    "cautious adamw": 1e-2,
}
FACTORS = 1 / 3, 1, 3
POINTS = 30


class Run(NamedTuple):
    rate: float
    losses: dict[int, float]  # on held-out text, by step
    state_bytes: float  # for each parameter
    step_seconds: float  # the optimizer's, on average
    whole_seconds: float  # with the model's

    @property
    def final(self) -> float:
        last = self.losses[max(self.losses)]
        return last if math.isfinite(last) else math.inf

    def steps_to(self, loss: float) -> int | None:
        """The first of the evaluated steps at which it is that good."""
        return next((step for step, own in self.losses.items() if own <= loss), None)


def optimizer_for(name: str, rate: float, steps: int) -> gradrail.GradientTransformation:
    warmup = max(steps // 10, 1)
    schedule = gradrail.warmup_cosine_schedule(rate, warmup, steps)
    if name == "schedule_free_adamw":
        return gradrail.schedule_free_adamw(rate, warmup)
    if name == "sgd":
        return gradrail.sgd(schedule, momentum=0.9)
    if name == "cautious adamw":
        return gradrail.cautious(gradrail.adamw(schedule))
    if name in ("muon", "normuon"):
        hidden = getattr(gradrail, name)(schedule)
        rest = optimizer_for("adamw", RATES["adamw"], steps)
        return gradrail.partition({True: hidden, False: rest}, is_hidden)
    return getattr(gradrail, name)(schedule)


def is_hidden(path: tuple[Any, ...], leaf: torch.Tensor) -> bool:
    return leaf.dim() == 2 and path[0].startswith("blocks")


def train(name: str, rate: float, steps: int) -> Run:
    model = transformer.Transformer()
    guarded = gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0))
    tx = guarded.chain(optimizer_for(name, rate, steps))
    optimizer = gradrail.Optimizer(model.named_parameters(), tx)
    losses, times, wholes = {}, [], []
    for step in range(1, steps + 1):
        begun = time.perf_counter()
        optimizer.zero_grad()
        model(transformer.batch(step)).backward()
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
        wholes.append(time.perf_counter() - begun)
        if step % math.ceil(steps / POINTS) == 0 or step == steps:
            with optimizer.evaluating():
                losses[step] = transformer.held_out_loss(model)
    entries = [x for own in optimizer.state.values() for x in own.values() if torch.is_tensor(x)]
    size = sum(x.nbytes for x in entries) / sum(x.numel() for x in model.parameters())
    # The first step traces the chain. A median would miss SOAP's periodic work.
    return Run(rate, losses, size, *(statistics.mean(x[1:] or x) for x in (times, wholes)))


def draw(best: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    columns = min(len(best), 5)
    panels = figure.subplots(
        math.ceil(len(best) / columns), columns, sharex=True, sharey=True, squeeze=False
    )
    for axes, (name, run) in zip(panels.flat, best.items(), strict=False):
        for other in best.values():
            axes.plot(other.losses.keys(), other.losses.values(), color="0.85", linewidth=1)
        axes.plot(run.losses.keys(), run.losses.values(), color="C0", linewidth=2)
        axes.set_title(f"{name}\n{run.final:.2f}", fontsize=9)
    figure.supxlabel("step")
    figure.supylabel("held-out loss")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--optimizers", nargs="+", choices=list(RATES), default=list(RATES))
    parser.add_argument("--plot", type=Path, default=Path("out/optimizers.png"))
    arguments = parser.parse_args()

    runs: dict[str, list[Run]] = {name: [] for name in arguments.optimizers}
    for name, factor in tqdm([(name, factor) for name in runs for factor in FACTORS]):
        runs[name].append(train(name, RATES[name] * factor, arguments.steps))
    best = {name: min(own, key=lambda run: run.final) for name, own in runs.items()}
    best = dict(sorted(best.items(), key=lambda pair: pair[1].final))
    goal = best.get("adamw", next(iter(best.values()))).final
    columns = (
        "optimizer",
        "state, in bytes for each parameter",
        "step",
        "best rate",
        "held-out loss",
    )
    print(f"| {' | '.join(columns)} | steps to {goal:.2f} | seconds to it |")
    print("|---" * 7 + "|")
    for name, run in best.items():
        edge = [" (lowest)", "", " (highest)"][runs[name].index(run)]
        cells = f"{run.state_bytes:.1f} | {run.step_seconds * 1e3:.2f} ms | {run.rate:.2g}{edge}"
        steps = run.steps_to(goal)
        reach = "never | never" if steps is None else f"{steps} | {steps * run.whole_seconds:.1f}"
        print(f"| {name} | {cells} | {run.final:.2f} | {reach} |")
    draw(best, arguments.plot)


if __name__ == "__main__":
    main()
