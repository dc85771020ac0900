"""What a torch optimizer's parameter groups set in a transformation."""

from __future__ import annotations

import copy
import functools
import itertools
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.checks import LARGEST
from gradrail._base.devices import is_host
from gradrail._base.numbers import Number, is_zero, maximum, where
from gradrail._core.foreign import Foreign
from gradrail._core.hyperparameters import Hyperparameter, of_an_override
from gradrail._core.rule import Rule
from gradrail._core.series import Chain
from gradrail._core.stage import Stage
from gradrail._core.transformation import stage_of
from gradrail._interop.groups import Groups
from gradrail._interop.meanings import (
    COMMON_VALUE,
    MULTIPLIER,
    SCHEDULER_KEYS,
    VALUE,
    Meaning,
    MultiplierWatch,
    recorded,
)
from gradrail._tensors.arithmetic import ByLeaf, Operand
from gradrail._tensors.call import Overrides
from gradrail._transforms.scaling import scale

# The options that all groups must agree on: for each, the hyperparameters that it stands for.
_SHARED = {
    "betas": {"scale_by_adam": ["b1", "b2"], "scale_by_lion": ["b1", "b2"]},
    "momentum": {"trace": ["decay"], "scale_by_muon": ["momentum"]},
    "eps": {"scale_by_adam": ["eps"], "scale_by_rms": ["eps"]},
    "alpha": {"scale_by_rms": ["decay"]},
}
# torch's options that a group may only turn off, and only if they are off in the transformation.
_SWITCHES = [*_SHARED, "weight_decay", "amsgrad", "centered", "dampening", "maximize", "nesterov"]
# Those that it may also set to the value that the transformation has.
_FIXED = ["adjust_lr_fn", "beta2_decay", "decoupled_weight_decay", "initial_accumulator_value"]
_FIXED += ["lr_decay", "momentum_decay", "ns_coefficients", "ns_steps"]
_WATCHED = ["params", "lr", "differentiable", *SCHEDULER_KEYS, *_SWITCHES, *_FIXED]
_RATES = {"scale": "step_size", "scale_by_learning_rate": "lr"}


class _Option(NamedTuple):
    """A key of the groups, with the rules and hyperparameters that it drives.

    Attributes:
        last_factor: What takes the differences between groups, if the target takes only one value.
    """

    targets: list[tuple[Rule, str]]
    default: Any
    multiplies: bool = False
    last_factor: tuple[Rule, str] | None = None


class Options:
    """What the groups can set in a transformation.

    Attributes:
        stage: The transformation, with a last factor for the groups' `lr` if it needs one.
        defaults: The value of each key in a group that does not give it.
        meanings: Whether `lr` and `weight_decay` are values or multipliers.
    """

    def __init__(self, stage: Stage) -> None:
        self.stage, rate = _with_a_rate(stage)
        self._rates = {MULTIPLIER if rate.multiplies else VALUE: rate, **_users_rate(stage, rate)}
        self._options: dict[str, _Option] = {"lr": rate}
        rules = _built_in_rules(stage)
        decays = [(rule, "weight_decay") for rule in rules if rule.name == "add_decayed_weights"]
        # Every optimizer has a decay, so those at 0 count only if all are.
        active = [target for target in decays if not is_zero(_number(*target))]
        if decays:
            self._options["weight_decay"] = _driving(active) if active else _Option(decays, 0.0)
        for key, names in _SHARED.items():
            owners = [rule for rule in rules if rule.name in names]
            targets = [(rule, name) for rule in owners for name in names[rule.name]]
            numbers = tuple(_number(*target) for target in targets)
            if len(owners) == 1 and None not in numbers:
                self._options[key] = _Option(targets, numbers if key == "betas" else numbers[0])
        self._seen: list[Any] | None = None
        self._overrides: Overrides = {}
        self._use(self._rate_for(None))

    def _rate_for(self, record: Any) -> _Option:
        """Over a user's rule, `lr` stays a multiplier in a run that began with it as one."""
        is_a_value = record is None or recorded(record).get("lr", MULTIPLIER) != MULTIPLIER
        return self._rates.get(VALUE if is_a_value else MULTIPLIER) or self._options["lr"]

    def _use(self, rate: _Option) -> None:
        self._options["lr"] = rate
        self.defaults = {key: option.default for key, option in self._options.items()}
        own = {key: option for key, option in self._options.items() if key not in _SHARED}
        self.meanings = {key: _meaning(key, option) for key, option in own.items()}
        self._watches = [
            MultiplierWatch(key, [_number(*target) or 0.0 for target in option.targets])
            for key, option in own.items()
            if option.multiplies
        ]

    def resumed_from(self, record: Any) -> Options:
        """The options for a run that goes on from a checkpoint with this record of its meanings."""
        if record is None or self._rate_for(record) is self._options["lr"]:
            return self
        other = copy.copy(self)
        other._options = dict(self._options)
        other._use(self._rate_for(record))
        other.forget()
        return other

    def overrides(self, groups: Groups, params: list[Tensor]) -> Overrides:
        """How the groups differ from the defaults just now."""
        if self._seen is None or _look(groups) != self._seen:
            self._overrides = self._read(groups, params)
            seen = _look(groups)
            # A tensor or a list can change in place, and would still seem the same.
            values = [x for own in seen for x in own[1:]]
            is_mutable = any(isinstance(x, (Tensor, list)) for x in values + trees.flatten(values))
            self._seen = None if is_mutable else seen
        return self._overrides

    def forget(self) -> None:
        """For when the parameters have changed."""
        self._seen = None

    def accept(self, groups: Groups) -> None:
        """For groups from a checkpoint, whose multipliers may have fallen step by step."""
        for watch in self._watches:
            watch.accept(groups)

    def _read(self, groups: Groups, params: list[Tensor]) -> Overrides:
        if any(group.get("differentiable") for group in groups):
            raise ValueError(
                "a parameter group sets 'differentiable', but Optimizer overwrites its parameters; "
                "use tx.step(..., inplace=False)."
            )
        for key in [key for key in _SWITCHES + _FIXED if key not in self._options]:
            given = [group[key] for group in groups if group.get(key) is not None]
            if not all(_holds_anyway(self.stage, key, value) for value in given):
                raise ValueError(
                    f"a parameter group sets {key!r}, but tx has no one number for that; set it in "
                    f"tx, with gradrail.partition if it differs between parameters."
                )
        found: Overrides = {}
        for key, option in self._options.items():
            given = [group.setdefault(key, option.default) for group in groups]
            if key in _SHARED:
                values = _agreed(key, given, option)
            else:
                values = [_by_group(key, given, groups, params)] * len(option.targets)
            if option.last_factor and isinstance(values[0], ByLeaf):
                values[0], shares = _as_shares(of_an_override(values[0]))
                found[option.last_factor[0]] = {option.last_factor[1]: (shares, True)}
            defaults = option.default if key == "betas" else [option.default] * len(values)
            for (rule, name), value, default in zip(option.targets, values, defaults, strict=True):
                if isinstance(value, Tensor) or value != default:
                    found.setdefault(rule, {})[name] = value, option.multiplies
        for watch in self._watches:
            watch.look_at(groups)
        return found


def _meaning(key: str, option: _Option) -> Meaning:
    if not option.multiplies:
        return Meaning(VALUE if len(option.targets) == 1 else COMMON_VALUE, option.default)
    # How many rates there are, and where, shows in the state.
    is_the_rate = [rule.name for rule, _ in option.targets] == ["scale_by_learning_rate"]
    return Meaning(MULTIPLIER, option.default, may_differ=key != "lr" or is_the_rate)


def _look(groups: Groups) -> list[list[Any]]:
    return [list(map(group.get, _WATCHED)) for group in groups]


def _holds_anyway(stage: Stage, key: str, value: Any) -> bool:
    """Whether a transformation does what an option asks, although the option sets nothing."""
    if value and key in _SWITCHES:
        return False
    if key == "decoupled_weight_decay":
        held = _are_decoupled(stage)
    else:
        held = [x for inner in stage.walk() for x in _arguments_for(inner, key)]
    is_same = all(not isinstance(x, Tensor) and x == value for x in held)
    return is_same and (bool(held) or not value or key == "decoupled_weight_decay")


def _arguments_for(stage: Stage, key: str) -> list[Any]:
    if isinstance(stage, Foreign):
        return stage.torchopt_arguments(key)
    if not isinstance(stage, Rule) or stage.recipe is None:
        return []
    names = _SHARED.get(key, {}).get(stage.name, [key])
    arguments = stage.recipe.arguments()
    return [arguments[name] for name in names if name in arguments]


def _are_decoupled(stage: Stage) -> list[bool]:
    """For each decay that is on, whether it comes just before the rate."""
    return [
        following.name in _RATES
        for rule, following in itertools.pairwise(stage.walk())
        if isinstance(rule, Rule) and rule.name == "add_decayed_weights"
        if not is_zero(_number(rule, "weight_decay"))
    ]


def _built_in_rules(stage: Stage) -> list[Rule]:
    return [x for x in dict.fromkeys(stage.walk()) if isinstance(x, Rule) and x.is_built_in()]


def _number(rule: Rule, name: str) -> float | None:
    hyperparameter = rule.hyperparameters[name]
    return None if hyperparameter.varies else hyperparameter.given


def _driving(targets: list[tuple[Rule, str]]) -> _Option:
    """One number is replaced by the groups' values. Anything else is multiplied by them."""
    number = _number(*targets[0]) if len(targets) == 1 else None
    return _Option(targets, 1.0, multiplies=True) if number is None else _Option(targets, number)


def _with_a_rate(stage: Stage) -> tuple[Stage, _Option]:
    rules = _built_in_rules(stage)
    rates = [(rule, "lr") for rule in rules if rule.name == "scale_by_learning_rate"]
    others = [x for x in stage.walk() if _has_a_rate(x) and x.name != "scale_by_learning_rate"]
    in_a_row = len(rates) > 1 and any(rule in stage.flatten() for rule, _ in rates)
    if rates and not (others or in_a_row):
        return stage, _driving(rates)
    # Only a factor at the very end is sure to reach every leaf, and to reach it once.
    last = stage.flatten()[-1] if stage.flatten() else stage
    if not (last in rules and last.name in _RATES):
        stage = Chain([stage, stage_of(scale(1.0), "scale")])
        last = stage.flatten()[-1]
    assert isinstance(last, Rule)
    return stage, _Option([(last, _RATES[last.name])], 1.0, multiplies=True)


def _users_rate(stage: Stage, last: _Option) -> dict[str, _Option]:
    """`lr` as a value, if a number given to a user's rule is the only rate."""
    rule, *others = [x for x in stage.walk() if _has_a_rate(x)] or [stage]
    if others or not isinstance(rule, Rule) or rule.is_built_in():
        return {}
    if "lr" not in rule.hyperparameters or _number(rule, "lr") is None:
        return {}
    last_factor = None if "lr" in rule.arguments.per_leaf else last.targets[0]
    return {VALUE: _Option([(rule, "lr")], _number(rule, "lr"), last_factor=last_factor)}


def _as_shares(rates: ByLeaf) -> tuple[Number, ByLeaf]:
    """The largest of some rates, and each one's share of that."""
    largest = functools.reduce(maximum, dict.fromkeys(rates.values.values()))
    divisor = where(largest > 0, largest, 1.0)
    shares = {rate: rate / divisor for rate in dict.fromkeys(rates.values.values())}
    return largest, ByLeaf({index: shares[rate] for index, rate in rates.values.items()})


def _has_a_rate(stage: Stage) -> bool:
    if isinstance(stage, Foreign):
        return stage.is_torchopt_optimizer
    return isinstance(stage, Rule) and bool(stage.hyperparameters.keys() & _RATES.values())


def _read_number(key: str, value: Any, high: float = LARGEST) -> float:
    number = value.item() if isinstance(value, Tensor) else value
    return checks.real(f"a parameter group's {key}", number, 0, high)


def _rate(key: str, value: Any) -> Any:
    """One on a device stays there, so that a scheduler can change it under a CUDA graph."""
    if not isinstance(value, Tensor) or is_host(value.device):
        return _read_number(key, value)
    return Hyperparameter(f"a parameter group's {key}", value.detach().squeeze(), 0, LARGEST)


def _by_group(key: str, given: list[Any], groups: Groups, params: list[Tensor]) -> Operand:
    numbers = [_rate(key, value) for value in given]
    if len(set(numbers)) == 1:
        return numbers[0]
    own = {id(p): x for group, x in zip(groups, numbers, strict=True) for p in group["params"]}
    return ByLeaf({index: own[id(param)] for index, param in enumerate(params)})


def _agreed(key: str, given: list[Any], option: _Option) -> list[Any]:
    rows = [list(value) if key == "betas" else [value] for value in given]
    if any(row != rows[0] for row in rows):
        raise ValueError(
            f"{key} differs between the parameter groups, as only lr and weight_decay may; "
            f"use gradrail.partition."
        )
    highs = [rule.hyperparameters[name].high for rule, name in option.targets]
    return [_read_number(key, value, high) for value, high in zip(rows[0], highs, strict=True)]
