"""One program, run on torch's class and on ours."""

import pytest
import torch

import gradrail
from tests.support import assert_close

SHAPES = [(5, 3), (2, 4), (3, 3), (4, 1)]
CONFIGURATIONS = [
    ("SGD", {}),
    ("SGD", {"lr": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("SGD", {"lr": 0.1, "momentum": 0.9}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "foreach": True}),
    ("Adam", {}),
    ("Adam", {"lr": 0.1, "betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.3, "amsgrad": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "maximize": True, "foreach": True}),
    ("Adam", {"lr": 0.1, "weight_decay": 0.3, "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "betas": (0.8, 0.5), "amsgrad": True, "maximize": True, "fused": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 0.1, "weight_decay": 0.1, "momentum": 0.7}),
    ("RMSprop", {"centered": True, "momentum": 0.1, "maximize": True}),
    ("Muon", {}),
    ("Muon", {"lr": 0.1, "nesterov": False, "ns_steps": 2, "adjust_lr_fn": "match_rms_adamw"}),
    ("Muon", {"lr": 0.1, "momentum": 0.5, "ns_coefficients": (1.5, -0.5, 0.0), "eps": 9.0}),
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.5, "beta2_decay": -1.0, "eps": (0.9, 2.0), "d": 1.1, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.5, "initial_accumulator_value": 0.5, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.5, "eps": 0.1, "weight_decay": 0.1, "maximize": True}),
    ("Adamax", {"betas": (0.5, 0.6), "eps": 0.1, "weight_decay": 0.1, "foreach": True}),
    ("NAdam", {"momentum_decay": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("RAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True}),
]
WITH_STATE = [
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5}),
    ("Adam", {"lr": 0.1, "amsgrad": True, "weight_decay": 0.1}),
    ("AdamW", {"lr": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Muon", {"lr": 0.1}),
    ("Adafactor", {"lr": 0.5, "weight_decay": 0.1}),
    ("NAdam", {"lr": 0.1}),
]
TORCHS = [name for name in gradrail.optim.__all__ if hasattr(torch.optim, name)]

every_configuration = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
every_class = pytest.mark.parametrize(("name", "options"), WITH_STATE)


def parameters(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in SHAPES]
    return [torch.nn.Parameter(value.to(dtype)) for value in values]


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def set_gradients(optimizer, step):
    """A gradient depends on its parameter, so errors add up. The second comes and goes."""
    for index, param in enumerate(params_of(optimizer)):
        wave = (param.detach() * 3 + step).sin() * (1 + step % 3)
        param.grad = wave if param.requires_grad and (index != 1 or step % 3 == 2) else None


def advance(optimizer, steps):
    for step in steps:
        set_gradients(optimizer, step)
        optimizer.step()


def outcome(optimizer):
    states = [dict(optimizer.state.get(param, {})) for param in params_of(optimizer)]
    return params_of(optimizer), states


def assert_twins(program, name, tolerance=1e-9):
    """`program` takes a class, and returns what is to be compared."""
    with pytest.MonkeyPatch.context() as patch:
        # torch's Muon would iterate in bf16.
        patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
        ours, theirs = (program(getattr(module, name)) for module in (gradrail.optim, torch.optim))
    # NAdam keeps a product in float32, which torch's loading casts to the parameter's dtype.
    tolerance = max(tolerance, 1e-6 * (name == "NAdam"))
    assert_close(ours, theirs, rtol=tolerance, atol=tolerance, check_dtype=name != "NAdam")
