"""Few-shot MAML (Finn et al. 2017) on digits, vmapped over tasks, with a guarded inner loop.

It meta-trains on 3-way, 2-shot tasks from the digits 0 to 6, and is tested on 7, 8 and 9. As in
MAML++ (Antoniou et al. 2019), it learns a rate for each layer and inner step too. With
--frozen-body the inner loop adapts only the last layer, as in ANIL. At the end it times a whole
outer step beside the same one written with torchopt.
"""

import argparse
import statistics
import timeit
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import digits
import torch
import torchopt
from matplotlib.figure import Figure
from torch import Tensor
from torch.func import functional_call, grad, vmap
from torch.nn.functional import cross_entropy
from tqdm import trange

import gradrail

Named = dict[str, Tensor]

WAYS, SHOTS, QUERIES = 3, 2, 8
INNER_STEPS = 3
LAYERS = "0", "2", "4"
MODEL = digits.network(seed=0, classes=WAYS, width=48)
BY_CLASS = [digits.IMAGES[digit == digits.LABELS] for digit in range(10)]


def sample_tasks(count: int, classes: Sequence[int]) -> tuple[Tensor, ...]:
    """Support and query images, as (task, class, example, pixel)."""
    picks = [[classes[i] for i in torch.randperm(len(classes))[:WAYS]] for _ in range(count)]
    images = [BY_CLASS[c][torch.randperm(170)[: SHOTS + QUERIES]] for pick in picks for c in pick]
    return torch.stack(images).view(count, WAYS, -1, 64).split([SHOTS, QUERIES], dim=2)


def loss_and_accuracy(params: Named, images: Tensor) -> tuple[Tensor, Tensor]:
    logits = functional_call(MODEL, params, images.flatten(0, 1))
    labels = torch.arange(WAYS).repeat_interleave(images.shape[1])
    return cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()


def in_body(path: tuple[str], leaf: Tensor) -> bool:
    return not path[0].startswith("4.")


def by_name(rates: Tensor) -> Named:
    """One step's rates, for the weight and the bias of each layer."""
    pairs = zip(LAYERS, rates.unbind(), strict=True)
    return {f"{layer}.{kind}": rate for layer, rate in pairs for kind in ("weight", "bias")}


def adapt_and_score(
    params: Named, rates: Tensor, support: Tensor, query: Tensor, noise: Tensor, frozen_body: bool
) -> tuple[Tensor, Tensor, Named]:
    """One task. `noise` is added to its first inner gradient, to stand for a fault."""
    tx = gradrail.chain(
        *([gradrail.freeze(in_body)] if frozen_body else []),
        gradrail.skip_nonfinite(),
        gradrail.clip_by_global_norm(1.0),
        gradrail.sgd(lambda step: by_name(rates.index_select(0, step[None])[0])),
    )
    state = tx.init(params)
    for step in range(INNER_STEPS):
        grads, _ = grad(loss_and_accuracy, has_aux=True)(params, support)
        grads = {name: g + noise for name, g in grads.items()} if step == 0 else grads
        params, state = tx.step(params, grads, state, inplace=False)
    return *loss_and_accuracy(params, query), gradrail.metrics(state)


def with_torchopt(
    params: Named, rates: Tensor, support: Tensor, query: Tensor, noise: Tensor, frozen_body: bool
) -> tuple[Tensor, Tensor]:
    """The same task with no guard. torchopt's clip fails under vmap, and its rate is one number."""
    tx = torchopt.sgd(1.0)
    moving = [name for name in params if not (frozen_body and in_body((name,), params[name]))]
    state = tx.init({name: params[name] for name in moving})
    for step in range(INNER_STEPS):
        grads, _ = grad(loss_and_accuracy, has_aux=True)(params, support)
        grads = {name: grads[name] + noise if step == 0 else grads[name] for name in moving}
        norm = torch.stack([g.norm() for g in grads.values()]).norm()
        factors = by_name(rates[step] * (1 / norm).clamp(max=1.0))
        scaled = {name: g * factors[name] for name, g in grads.items()}
        updates, state = tx.update(scaled, state, inplace=False)
        own = {name: params[name] for name in moving}
        params = params | torchopt.apply_updates(own, updates, inplace=False)
    return loss_and_accuracy(params, query)


def outer_step(optimizer: torch.optim.Optimizer, over_tasks: Callable, *tasks: Tensor) -> tuple:
    results = over_tasks(*tasks)
    optimizer.zero_grad()
    results[0].mean().backward()
    optimizer.step()
    return results


def time_outer_steps(params: Named, rates: Tensor, frozen_body: bool) -> None:
    """The two take turns, each on its own copy of the weights."""
    tasks = *sample_tasks(16, range(7)), torch.zeros(16)
    sides = {
        "gradrail": (adapt_and_score, partial(gradrail.Optimizer, tx=gradrail.adam(2e-3))),
        "torchopt": (with_torchopt, partial(torchopt.Adam, lr=2e-3)),
    }
    calls = {}
    for name, (task, make) in sides.items():
        own = {key: x.detach().clone().requires_grad_() for key, x in params.items()}
        own_rates = rates.detach().clone().requires_grad_()
        over_tasks = vmap(partial(task, own, own_rates, frozen_body=frozen_body))
        calls[name] = partial(outer_step, make([*own.values(), own_rates]), over_tasks, *tasks)
    rounds = [[timeit.timeit(call, number=1) for call in calls.values()] for _ in range(60)]
    for name, seconds in zip(calls, zip(*rounds, strict=True), strict=True):
        print(f"an outer step with {name}: {statistics.median(seconds) * 1e3:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--plot", type=Path, default=Path("out/maml.png"))
    parser.add_argument("--frozen-body", action="store_true")
    arguments = parser.parse_args()

    params = dict(MODEL.named_parameters())
    rates = torch.full((INNER_STEPS, len(LAYERS)), 0.3, requires_grad=True)
    optimizer = gradrail.Optimizer([*params.values(), rates], gradrail.adam(2e-3))
    over_tasks = vmap(partial(adapt_and_score, params, rates, frozen_body=arguments.frozen_body))
    unseen = sample_tasks(64, [7, 8, 9])
    history = []
    skipped = 0
    for step in trange(arguments.steps + 1):
        if step % 10 == 0:
            with torch.no_grad():
                tested = over_tasks(*unseen, torch.zeros(64))[1].mean()
        noise = torch.where(torch.rand(16) < 0.05, torch.nan, 0.0)
        _, accuracies, metrics = outer_step(
            optimizer, over_tasks, *sample_tasks(16, range(7)), noise
        )
        skipped += metrics["skip_nonfinite/skipped_steps"].sum()
        if step % 10 == 0:
            history.append((step, accuracies.mean().item(), tested.item()))

    steps, seen, new = zip(*history, strict=True)
    print(f"accuracy on unseen digits: {new[0]:.1%} before, {new[-1]:.1%} after")
    print(f"inner steps skipped: {skipped}; bad weights: {gradrail.nonfinite_leaves(params)}")
    by_layer = dict(zip(LAYERS, rates.detach().T, strict=True))
    for layer, own in by_layer.items():
        print(f"rates of layer {layer}:", *(f"{rate:.4f}" for rate in own))
    time_outer_steps(params, rates, arguments.frozen_body)

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    axes, learnt = figure.subplots(1, 2)
    for layer, own in by_layer.items():
        learnt.plot(own, marker="o", label=f"layer {layer}")
    learnt.set(xlabel="inner step", ylabel="learnt rate", xticks=range(INNER_STEPS))
    learnt.legend()
    axes.plot(steps, seen, label="tasks from 0 to 6 (meta-training)")
    axes.plot(steps, new, label="tasks from 7 to 9 (unseen)")
    axes.set(xlabel="outer step", ylabel="query accuracy after 3 inner steps")
    axes.legend()
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=110)


if __name__ == "__main__":
    main()
