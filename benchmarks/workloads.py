"""The shapes of the gradients of seven models, and random parameters of such shapes."""

from typing import Any

import torch

Shapes = list[tuple[int, ...]]


def _conv4() -> Shapes:
    blocks = [[(64, channels, 3, 3), (64,), (64,), (64,)] for channels in (1, 64, 64, 64)]
    return [shape for block in blocks for shape in block] + [(5, 64), (5,)]


def _resnet50() -> Shapes:
    def conv(outputs: int, inputs: int, size: int) -> Shapes:
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = conv(64, 3, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            shapes += conv(width, inputs, 1) + conv(width, width, 3) + conv(4 * width, width, 1)
            shapes += conv(4 * width, inputs, 1) if block == 0 else []
            inputs = 4 * width
    return [*shapes, (1000, 2048), (1000,)]


def _gpt2() -> Shapes:
    norm: Shapes = [(768,), (768,)]
    attention: Shapes = [(768, 2304), (2304,), (768, 768), (768,)]
    mlp: Shapes = [(768, 3072), (3072,), (3072, 768), (768,)]
    return [(50257, 768), (1024, 768), *(norm + attention + norm + mlp) * 12, *norm]


WORKLOADS: dict[str, Shapes] = {
    "maml-mlp": [(40, 1), (40,), (40, 40), (40,), (1, 40), (1,)],
    "conv4": _conv4(),
    "many-small": [(256,)] * 2000,
    "lora": [(8, 768)] * 288,
    "large-matrices": [(768, 3072)] * 30 + [(768,)] * 90,
    "resnet50": _resnet50(),
    "gpt2": _gpt2(),
}


def parameters(shapes: Shapes, dtype: torch.dtype = torch.float32) -> list[Any]:
    params = [torch.nn.Parameter(torch.randn(shape, dtype=dtype)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params
