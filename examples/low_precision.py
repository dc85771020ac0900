"""Trains the small transformer in pure bf16 with each setting, beside float32."""

import argparse
import itertools
import math
import statistics
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformer
from bf16_products import ProductsInFloat32
from matplotlib.figure import Figure
from tqdm import tqdm

import gradrail

SETTINGS: dict[str, dict[str, Any]] = {
    "float32": {},
    "nearest": {"weights": "nearest"},
    "compensated": {"weights": "compensated"},
    "compensated, bf16 moments": {"weights": "compensated", "moments": torch.bfloat16},
    "compensated, 8-bit moments": {"weights": "compensated", "moments": "8bit"},
    "stochastic": {},  # which is the default
    "stochastic, bf16 moments": {"moments": torch.bfloat16},
    "stochastic, 8-bit moments": {"moments": "8bit"},
}
POINTS = 10


class Run(NamedTuple):
    losses: dict[int, float]  # on held-out text, by step
    size: float  # bytes for each parameter, with its gradient and its state

    @property
    def final(self) -> float:
        return self.losses[max(self.losses)]


def train(name: str, rate: float, seed: int, steps: int) -> Run:
    # All start from the same weights, which bf16 can hold.
    model = transformer.Transformer(seed).bfloat16()
    model = model.float() if name == "float32" else model
    params = list(model.parameters())
    optimizer = gradrail.optim.AdamW(params, rate, max_grad_norm=1.0, **SETTINGS[name])
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    losses = {}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        with ProductsInFloat32():
            model(transformer.batch(seed * steps + step)).backward()
        optimizer.step()
        scheduler.step()
        if step % math.ceil(steps / POINTS) == 0 or step == steps:
            with ProductsInFloat32():
                losses[step] = transformer.held_out_loss(model)
    state = [x for own in optimizer.state.values() for x in own.values()]
    size = sum(x.nbytes for x in [*params, *params, *state]) / sum(x.numel() for x in params)
    return Run(losses, size)


def draw(runs: dict[tuple[str, float], list[Run]], rates: list[float], path: Path) -> None:
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, rate in zip(figure.subplots(1, len(rates), squeeze=False)[0], rates, strict=True):
        for name in SETTINGS:
            own = runs[name, rate]
            means = {x: statistics.mean(run.losses[x] for run in own) for x in own[0].losses}
            style = {"color": "0.8", "linewidth": 7} if name == "float32" else {"linewidth": 1.2}
            axes.plot(means.keys(), means.values(), label=f"{name}: {own[0].size:.1f}", **style)
        axes.set(title=f"AdamW at a rate of {rate:g}", xlabel="step", ylabel="held-out loss")
    handles = figure.axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside right upper", title="bytes for each parameter")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=90)


def beside(own: list[Run], wide: list[Run]) -> str:
    """The mean loss, and the largest difference from float32's on any seed."""
    differences = [run.final / other.final - 1 for run, other in zip(own, wide, strict=True)]
    return f"{statistics.mean(run.final for run in own):.3f} ({max(differences, key=abs):+.2%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rates", type=float, nargs="+", default=[3e-3, 2e-5])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("out/low_precision.png"))
    arguments = parser.parse_args()
    rates = arguments.rates

    runs = {
        (name, rate): [train(name, rate, seed, arguments.steps) for seed in range(arguments.seeds)]
        for name, rate in tqdm(list(itertools.product(SETTINGS, rates)))
    }
    print(f"| setting | bytes | {' | '.join(f'loss at {rate:g}' for rate in rates)} |")
    print("|---|---|---|---|")
    for name in SETTINGS:
        cells = [beside(runs[name, rate], runs["float32", rate]) for rate in rates]
        print(f"| {name} | {runs[name, rates[0]][0].size:.1f} | {' | '.join(cells)} |")
    draw(runs, rates, arguments.plot)


if __name__ == "__main__":
    main()
