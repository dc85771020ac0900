"""Trains on handwritten digits through corrupted batches, with a guard and a clip and without."""

import argparse
from pathlib import Path
from typing import Any

import digits
import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from gradrail import (
    adam,
    backend_report,
    chain,
    clip_by_global_norm,
    culprits,
    global_norm,
    metrics,
    monitor,
    skip_nonfinite,
)

Run = tuple[float, dict[str, torch.Tensor]]

LOG_EVERY = 250


def log(step: int, state: Any, params: Any) -> None:
    """What a logger that looks only now and then can still say."""
    norm, peak, when = (metrics(state)[f"monitor/{key}"] for key in ("norm", "peak", "peak_step"))
    layer, share = culprits(state, params)[0]
    tqdm.write(
        f"step {step}: norm {norm:.2f}; peak {peak:.0f} at step {when}, {share:.0%} in {layer}"
    )


def train(name: str, tx: Any, steps: int) -> Run:
    """The held-out accuracy, and each step's loss, norm and metrics."""
    model, history = digits.network(seed=0), []
    params = dict(model.named_parameters())
    state = tx.init(params)
    for images, labels in tqdm(digits.batches(steps, 0, nans=0.01, spikes=0.02), name, steps):
        loss = torch.nn.functional.cross_entropy(model(images), labels)
        grads = dict(zip(params, torch.autograd.grad(loss, list(params.values())), strict=True))
        norm = global_norm(grads)  # for the unguarded run, which has no metrics
        params, state = tx.step(params, grads, state)
        history.append({"loss": loss.detach(), "gradient norm": norm, **metrics(state)})
        if len(history) % LOG_EVERY == 0 and "monitor/peak" in history[-1]:
            log(len(history), state, params)
    return digits.accuracy(model), {
        key: torch.stack([h[key] for h in history]) for key in history[0]
    }


def plot(runs: dict[str, Run], path: Path) -> None:
    figure = Figure(figsize=(10, 5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row")
    for column, (name, (accuracy, history)) in zip(grid.T, runs.items(), strict=True):
        column[0].set_title(f"{name}: {accuracy:.1%} held-out accuracy")
        column[1].set_xlabel("step")
        steps, bad = torch.arange(len(history["loss"])), ~history["loss"].isfinite()
        for axes, key in zip(column, ["loss", "gradient norm"], strict=True):
            axes.semilogy(history[key], color="0.45", linewidth=0.5)
            axes.set_ylabel(key)
            if "skip_nonfinite/skipped" in history:
                skipped = history["skip_nonfinite/skipped"]
                clipped = history["clip_by_global_norm/clipped"] & ~skipped
                axes.plot(
                    steps[clipped], history[key][clipped], "C1.", markersize=4, label="clipped"
                )
                at_foot = {"transform": axes.get_xaxis_transform(), "label": "skipped"}
                axes.plot(steps[skipped], [0.04] * int(skipped.sum()), "C3x", **at_foot)
            elif bad.any():
                axes.axvspan(
                    steps[bad][0], len(steps), color="C3", alpha=0.12, label="weights are NaN"
                )
    marks = [mark for axes in grid[0] for mark in axes.get_legend_handles_labels()[0]]
    figure.legend(handles=marks, loc="outside lower center", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--plot", type=Path, default=Path("out/demo.png"))
    arguments = parser.parse_args()

    # Behind the guard the monitor sees only finite spikes. Before it, it would name each NaN.
    guarded = chain(skip_nonfinite(), monitor(LOG_EVERY), clip_by_global_norm(1.0), adam(1e-3))
    report = backend_report(list(digits.network(0).parameters()), guarded)
    print("backend:", "\n".join(report.values()))
    runs = {
        name: train(name, tx, arguments.steps)
        for name, tx in {"guarded": guarded, "unguarded": adam(1e-3)}.items()
    }
    for name, (accuracy, _) in runs.items():
        print(f"{name}: {accuracy:.1%} held-out accuracy")
    history = runs["guarded"][1]
    clipped, skipped = (
        history["clip_by_global_norm/clipped_steps"],
        history["skip_nonfinite/skipped_steps"],
    )
    print(f"the guarded run clipped {clipped[-1]} steps and skipped {skipped[-1]}")
    plot(runs, arguments.plot)
    print("saved", arguments.plot)


if __name__ == "__main__":
    main()
