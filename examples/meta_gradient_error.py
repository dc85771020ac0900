"""How far the meta-gradient through a clipped inner loop is from finite differences."""

import argparse

import digits
import torch
import torchopt
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import gradrail

MODEL = torch.nn.Sequential(
    torch.nn.Linear(64, 4), torch.nn.Tanh(), torch.nn.Linear(4, 10)
).double()
NAMES, SHAPES = zip(*((name, param.shape) for name, param in MODEL.named_parameters()), strict=True)


def loss(params: tuple[torch.Tensor, ...], rows: slice) -> torch.Tensor:
    logits = functional_call(
        MODEL, dict(zip(NAMES, params, strict=True)), digits.IMAGES[rows].double()
    )
    return cross_entropy(logits, digits.LABELS[rows])


def meta_loss(
    flat: torch.Tensor, clip: torchopt.base.GradientTransformation, inner_steps: int
) -> torch.Tensor:
    pieces = flat.split([shape.numel() for shape in SHAPES])
    params = tuple(piece.view(shape) for piece, shape in zip(pieces, SHAPES, strict=True))
    optimizer = torchopt.FuncOptimizer(torchopt.chain(clip, torchopt.sgd(1.0)))
    for _ in range(inner_steps):
        params = optimizer.step(loss(params, slice(0, 20)), params)
    return loss(params, slice(20, 60))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inner-steps", type=int, nargs="+", default=[1, 3, 10])
    inner_steps = parser.parse_args().inner_steps

    torch.manual_seed(0)
    start = (0.3 * torch.randn(sum(shape.numel() for shape in SHAPES)).double()).requires_grad_()
    nudges = 1e-6 * torch.eye(len(start), dtype=torch.float64)
    print("| inner steps | gradrail | torchopt |\n|---|---|---|")
    for steps in inner_steps:
        errors = []
        for clip in (gradrail.clip_by_global_norm(0.2), torchopt.clip_grad_norm(0.2)):
            rises = [
                meta_loss(start + d, clip, steps) - meta_loss(start - d, clip, steps)
                for d in nudges
            ]
            expected = torch.stack(rises).detach() / 2e-6
            (found,) = torch.autograd.grad(meta_loss(start, clip, steps), start)
            errors.append(((found - expected).norm() / expected.norm()).item())
        print(f"| {steps} | {errors[0]:.0e} | {errors[1]:.0%} |")


if __name__ == "__main__":
    main()
