"""Builds every public factory from its signature, so a new one is tested without being listed.

The rules on the page "Write your own" are among them, taken from the page itself.
"""

import inspect
import sys
import types

import optree
import torch

import gradrail
from gradrail._rule.stage import FACTORIES as REGISTERED
from gradrail._rule.transformation import stage_of
from tests.support import NAN, ROOT, blocks


def factories_in(module):
    return {
        name: value
        for name, value in vars(module).items()
        if inspect.isfunction(value)
        and value.__annotations__.get("return") == "GradientTransformation"
    }


def is_built_in(factory):
    return factory.__module__.startswith("gradrail.")


own_rules = sys.modules["own_rules"] = types.ModuleType("own_rules")
for _, code in blocks(ROOT / "docs/write-your-own.md"):
    exec(code, vars(own_rules))

FACTORIES = factories_in(gradrail) | factories_in(own_rules)
# Their decompositions take no NaN, and have no derivative where values repeat.
del FACTORIES["shampoo"], FACTORIES["project"]
# It is an optimizer of the same kind as Adafactor, which stands for it.
del FACTORIES["row_rms"]
# Our optimizers and their parts. In place they may be fused, which rounds differently.
MUONS = ["muon", "normuon", "scale_by_muon"]
# These reach a backend only through operations that Adam and the clippers use too.
FURTHER_SQUARING = ["adadelta", "adafactor", "adagrad", "ademamix", "adopt", "lamb", "nadam"]
FURTHER_SQUARING += ["prodigy", "radam", "schedule_free_adamw", "soap"]
FURTHER = [*FURTHER_SQUARING, "adamax", "add_noise", "average_params", "cautious", "ema"]
FURTHER += [
    "identity",
    "lars",
    "lookahead",
    "scale_by_trust_ratio",
    "scale_by_schedule",
    "set_to_zero",
]
SQUARING = ["adam", "adamw", "rmsprop", "scale_by_adam", "scale_by_rms", *FURTHER_SQUARING]
PARTS = [*MUONS, *SQUARING, "lion", "scale_by_lion", "sgd", "trace"]
PARTS += ["add_decayed_weights", "scale", "scale_by_learning_rate"]
PARTS += [name for name in FURTHER if name not in PARTS]
OPTIMIZERS = ["normalized_momentum", *PARTS]
COME_LAST = ["average_params", "lookahead"]
WATCHERS = ["average_params", "identity", "monitor"]
WITH_BACKEND = [name for name in FACTORIES if name != "clip_grad_norm"]


def is_matrix(path, leaf):
    return path[0] != "bias"


def has_two_axes(path, leaf):
    return leaf.dim() >= 2


_OWN_ARGUMENTS = {
    "cautious": lambda backend: {"inner": gradrail.sgd(0.5, 0.9, backend=backend)},
    "lookahead": lambda backend: {
        "inner": gradrail.sgd(0.5, backend=backend),
        "sync_period": 3,
        "slow_step_size": 0.5,
    },
    "lars": lambda backend: {"trust_coefficient": 0.1},
    "prodigy": lambda backend: {"estim_lr0": 0.1},
    # The longer axis has a Gram matrix of low rank, whose last eigenvectors rounding would decide.
    "soap": lambda backend: {"max_precond_dim": 4, "precondition_frequency": 3},
    "radam": lambda backend: {"betas": (0.9, 0.9)},
}


def build(name, backend="auto", **overrides):
    """A transformation that is active within the few steps of `steps`."""
    guard = gradrail.skip_nonfinite(backend=backend)
    clip = gradrail.clip_by_global_norm(1.0, backend=backend)
    if name == "chain":
        return gradrail.chain(guard, clip, gradrail.clip_by_value(0.3, backend=backend))
    arguments = {
        "backend": backend,
        "bound": 0.5,
        "eta": 0.1,
        "every": 2,
        "gamma": 0.5,
        "growth": 1.1,
        "inner": clip,
        "labels": is_matrix,
        "mask": is_matrix,
        "max_norm": 1.0,
        "max_rms": 0.3,
        "quantile": 0.3,
        "ratio": 0.9,
        "reduce": None,
        "sigmas": 2.0,
        "step_size_fn": gradrail.linear_schedule(-0.5, -0.5, 4),
        "transformations": {True: clip, False: gradrail.clip_by_value(0.3, backend=backend)},
        "warmup": 2,
        "window": 4,
        **({"decay": 0.9, "lr": 0.5, "momentum": 0.9} if name in PARTS else {}),
        **({"step_size": -0.5, "weight_decay": 0.1} if name in PARTS else {}),
        **_OWN_ARGUMENTS.get(name, lambda backend: {})(backend),
        **overrides,
    }
    factory = FACTORIES[name]
    wanted = inspect.signature(factory).parameters
    tx = factory(**{key: value for key, value in arguments.items() if key in wanted})
    rest = gradrail.scale(-1.0, backend=backend)
    return gradrail.partition({True: tx, False: rest}, has_two_axes) if name in MUONS else tx


def tree(seed, scale=1.0, dtype=torch.float32):
    """Every leaf has the same axis 0, so it also serves as a batch of examples."""
    generator = torch.Generator().manual_seed(seed)

    def leaf(*shape):
        return (torch.randn(shape, generator=generator, dtype=torch.float64) * scale).to(dtype)

    return {"weight": leaf(5, 3), "bias": leaf(5), "conv": [leaf(5, 2, 2)]}


def steps(dtype=torch.float32, seed=0, bad=True):
    """Calm steps, ordinary ones, a spike and, if `bad`, a NaN."""
    scales = [0.1, 0.15, 0.12, 30.0, 1.0, 0.01, 1.0, 0.5]
    grads = [tree(seed + index + 1, scale, dtype) for index, scale in enumerate(scales)]
    if bad:
        grads[4]["weight"][1, 1] = NAN
    return grads


def converted(convert, value):
    return optree.tree_map(convert, value)


# Taken now, since the examples in docstrings define factories in gradrail's modules too.
BUILT_IN = {name for name, made in REGISTERED.items() if is_built_in(made)}


def stages_in(name):
    return {stage.name for stage in stage_of(build(name), "tx").walk()}


# The slowest routes run these only within the optimizers that are made of them.
WITHIN_OPTIMIZERS = {part for name in PARTS for part in stages_in(name) - {name} if part in PARTS}


def untested():
    """The built-in factories that neither are public nor make a part of one that is."""
    reached = set().union(*map(stages_in, FACTORIES))
    reached |= {"negate", "count_steps"}  # for `maximize` and the classes, whose tests have them
    return BUILT_IN - {*FACTORIES, *reached}
