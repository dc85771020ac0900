"""Refuses the options that a group sets, but that a transformation would not obey."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from gradrail._base.numbers import is_zero
from gradrail._rule.foreign import Foreign
from gradrail._rule.rule import Rule
from gradrail._rule.stage import Stage
from gradrail._torch import other_libraries
from gradrail._torch.meanings import MAY_MULTIPLY
from gradrail._torch.options import RATES, Options, number_of, rules_in
from gradrail._torch.other_libraries import Unheeded

# The numbers that a group may only turn off, and only if they are off in the transformation.
_AMOUNTS = ["alpha", "betas", "dampening", "eps", "momentum", "weight_decay"]
# The options that it may also set to the value that the transformation has.
_FIXED = ["amsgrad", "centered", "maximize", "nesterov", "decoupled_weight_decay"]
_FIXED += ["adjust_lr_fn", "ns_coefficients", "ns_steps"]
_FIXED += ["beta2_decay", "initial_accumulator_value", "lr_decay", "momentum_decay"]
TORCHS_OPTIONS = _AMOUNTS + _FIXED
# The arguments of a factory that a group is not checked against.
_NO_OPTIONS = "lr", "backend", "process_group"


def keys_of_others(stage: Stage) -> dict[str, Unheeded]:
    """What the optimizers in a stage take in other libraries, or here only in their factories."""
    found: dict[str, Unheeded] = {}
    for recipe in stage.recipes():
        name = recipe.factory.__name__
        if name not in other_libraries.KEYS:
            continue
        arguments = recipe.arguments()
        if name == "adam" and arguments.get("decoupled_weight_decay"):
            name = "adamw"
        found |= other_libraries.KEYS[name]
        remedy = f"pass it to gradrail.{name}, as the tx or a group's 'optimizer' of an Optimizer"
        found |= {k: Unheeded((x,), remedy) for k, x in arguments.items() if k not in _NO_OPTIONS}
    return found


def require_harmless(keys: Mapping[str, Unheeded], group: dict[str, Any]) -> None:
    for key in [key for key in keys if key in group]:
        if not any(_is_same(group[key], harmless) for harmless in keys[key].harmless):
            raise ValueError(
                f"a parameter group sets {key!r} to {group[key]!r}, which this optimizer would not "
                f"obey; {keys[key].remedy}."
            )


def _is_same(given: Any, known: Any) -> bool:
    are_plain = all(isinstance(x, (Real, str)) for x in (given, known))
    return given is known or (are_plain and given == known)


def require_obeyed(options: Options, group: dict[str, Any]) -> None:
    for key in TORCHS_OPTIONS:
        is_idle = group.get(key) is not None and key not in options.defaults
        if is_idle and not _holds_anyway(options.stage, key, group[key]):
            reach = ", nor a rule of gradrail's for multipliers to reach" * (key in MAY_MULTIPLY)
            raise ValueError(
                f"a parameter group sets {key!r}, but tx has no one number for that{reach}; set it "
                f"in tx, or give the group an 'optimizer' that has it."
            )


def _holds_anyway(stage: Stage, key: str, value: Any) -> bool:
    """Whether a transformation does what an option asks, although the option sets nothing."""
    if value and key in _AMOUNTS:
        return False
    if key == "decoupled_weight_decay":
        return all(x == value for x in _are_decoupled(stage))
    held = [x for inner in stage.walk() for x in _arguments_for(inner, key)]
    if key == "maximize":
        held += [True for rule in rules_in(stage) if rule.name == "negate"]
    is_same = all(not isinstance(x, Tensor) and x == value for x in held)
    return is_same and (bool(held) or not value)


def _arguments_for(stage: Stage, key: str) -> list[Any]:
    if isinstance(stage, Foreign):
        return stage.torchopt_arguments(key)
    if not isinstance(stage, Rule) or stage.recipe is None:
        return []
    names = stage.options.get(key, [key])
    arguments = stage.recipe.arguments()
    return [arguments[name] for name in names if name in arguments]


def _are_decoupled(stage: Stage) -> list[bool]:
    """For each decay that is on, whether it comes just before the rate."""
    return [
        following.name in RATES
        for rule, following in itertools.pairwise(stage.walk())
        if isinstance(rule, Rule) and rule.name == "add_decayed_weights"
        if not is_zero(number_of(rule, "weight_decay"))
    ]
