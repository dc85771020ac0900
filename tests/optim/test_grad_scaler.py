"""Who undoes a `GradScaler`'s scale, and in what precision."""

import pytest
import torch

import gradrail
from gradrail import Optimizer, adamw, chain, optim
from tests.interop.either import zeros
from tests.support import NAN, assert_same, tensor


def scaled_step(optimizer, grads, scaler=None):
    scaler = scaler or torch.amp.GradScaler("cpu")
    optimizer.zero_grad()
    scaler.scale(sum((param.float() * grad).sum() for param, grad in grads.items())).backward()
    scaler.step(optimizer)
    scaler.update()


MAKERS = {
    "class": lambda x, backend: optim.AdamW(x, 0.1),
    "guarded class": lambda x, backend: optim.AdamW(x, 0.1, max_grad_norm=1, skip_nonfinite=True),
    "Optimizer": lambda x, backend: Optimizer(x, adamw(0.1, backend=backend)),
    "clamped": lambda x, backend: Optimizer(
        x, chain(gradrail.clip_by_value(1.0, backend=backend), adamw(0.1, backend=backend))
    ),
    "unfused": lambda x, backend: Optimizer(
        x, chain(gradrail.add_noise(0.0, 0.0), gradrail.accumulate(adamw(0.1), 1))
    ),
}


@pytest.mark.parametrize("name", MAKERS)
def test_a_gradient_too_small_for_fp16_is_unscaled_in_float32(name, backend):
    half, single = zeros(3, dtype=torch.float16), zeros(1)
    scaled_step(MAKERS[name]([half, single], backend), {half: 2e-8, single: 1e-8})
    # Adam's first step is lr * g / (g + eps).
    assert half.tolist() == pytest.approx([-0.1 * 2 / 3] * 3, rel=2e-3)
    assert single.item() == pytest.approx(-0.05)


def test_that_is_one_program_and_leaves_the_true_gradient(taken):
    weight = zeros(2, dtype=torch.float16)
    optimizer = optim.SGD([weight], 1.0, max_grad_norm=0.3125)
    scaled_step(optimizer, {weight: tensor([0.375, 0.5])})
    assert (weight.tolist(), weight.grad.tolist()) == ([-0.1875, -0.25], [0.375, 0.5])
    # The second program only undoes the scale in `.grad`.
    assert (taken["steps"], optimizer.metrics()["clip_by_global_norm/norm"]) == (2, 0.625)


@pytest.mark.parametrize(
    ("options", "takes_over"),
    [
        ({}, False),
        ({"weights": "compensated"}, False),
        ({"fused": True}, True),
        ({"max_grad_norm": 9.0}, True),
        ({"skip_nonfinite": True}, True),
        ({"before": gradrail.clip_by_value(9.0)}, True),
    ],
)
def test_a_class_takes_over_only_where_it_must(options, takes_over):
    weight, seen = zeros(), []
    optimizer = optim.SGD([weight], 1.0, **options)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    scaler = torch.amp.GradScaler("cpu", init_scale=4)
    for grad, has_stepped in [(1.0, True), (NAN, False), (1.0, True)]:
        scaled_step(optimizer, {weight: grad}, scaler)
        assert optimizer.stepped == has_stepped
    assert weight == -2
    assert_same(seen, [4.0, NAN, 2.0] if takes_over else [1.0, 1.0])


def test_it_takes_over_once_its_model_is_cast_to_fp16():
    weight = zeros()
    optimizer = optim.SGD([weight], 1.0)
    weight.data = weight.data.half()
    scaled_step(optimizer, {weight: 0.5})
    assert weight == -0.5
