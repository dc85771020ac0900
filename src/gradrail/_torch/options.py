"""What a torch optimizer's parameter groups set in a transformation."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base import checks
from gradrail._base.checks import LARGEST
from gradrail._base.devices import is_host
from gradrail._base.numbers import Number, is_zero, maximum, where
from gradrail._rule.foreign import Foreign
from gradrail._rule.hyperparameters import Hyperparameter, of_an_override
from gradrail._rule.rule import Rule
from gradrail._rule.series import Chain
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import stage_of
from gradrail._tensors.arithmetic import ByLeaf, Operand
from gradrail._tensors.call import Overrides
from gradrail._torch import meanings
from gradrail._torch.groups import Groups, are_same
from gradrail._torch.meanings import COMMON_VALUE, MAY_MULTIPLY, MULTIPLIER, VALUE, Meaning
from gradrail._transforms.scaling import scale

RATES = {"scale": "step_size", "scale_by_learning_rate": "lr"}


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

    Args:
        keys: The only options that count, if there is such a list.
        multipliers: The keys that multiply what the transformation has.

    Attributes:
        stage: The transformation, with a last factor for the groups' `lr` if it needs one.
        defaults: The value of each key in a group that does not give it.
        meanings: Whether `lr` and `weight_decay` are values or multipliers.
    """

    def __init__(
        self, stage: Stage, keys: Collection[str] | None = None, multipliers: Collection[str] = ()
    ) -> None:
        self.stage, rate = _with_a_rate(stage)
        self._options: dict[str, _Option] = {"lr": rate}
        owners = _owners_by_key(stage)
        decays = _targets(owners.pop("weight_decay", []), "weight_decay")
        # Every optimizer has a decay, so those at 0 count only if all are.
        active = [target for target in decays if not is_zero(number_of(*target))]
        if decays:
            self._options["weight_decay"] = _driving(active) if active else _Option(decays, 0.0)
        for key, rules in owners.items():
            targets = _targets(rules, key)
            numbers = tuple(number_of(*target) for target in targets)
            if len(rules) == 1 and None not in numbers and (keys is None or key in keys):
                self._options[key] = _Option(targets, numbers if numbers[1:] else numbers[0])
        self.meanings: dict[str, Meaning] = {}
        for key in [key for key in MAY_MULTIPLY if key in self._options]:
            option = usual = self._options[key]
            if key in multipliers:
                option = _Option(usual.targets, 1.0, multiplies=True)
            elif key == "lr":
                option = _scalar_rate(stage, usual) or usual
            is_locked = option.multiplies and key not in multipliers
            self.meanings[key] = Meaning(_kind(option), option.default, is_locked, _kind(usual))
            self._options[key] = option
        self.defaults = {key: option.default for key, option in self._options.items()}
        self._locked = [key for key, meaning in self.meanings.items() if meaning.is_locked]
        self._last: dict[str, Any] = {}

    def overrides(self, groups: Groups, members: list[list[int]]) -> Overrides:
        """How the groups differ from the defaults just now, given the indices of their leaves."""
        found: Overrides = {}
        for key, option in self._options.items():
            given = [group.setdefault(key, option.default) for group in groups]
            last = self._last.get(key)
            if not (last and last[0] is members and are_same(given, last[1])):
                last = members, given, _settings(key, option, given, members)
                # A tensor or a list can change in place, and would still seem the same.
                self._last[key] = last if all(map(_is_immutable, given)) else None
            for rule, name, setting in last[2]:
                found.setdefault(rule, {})[name] = setting
        for key, group in itertools.product(self._locked, groups):
            meanings.require_unset(key, group)
        return found

    def check(self, group: dict[str, Any]) -> None:
        """That a group's numbers are in range."""
        for key, option in self._options.items():
            _settings(key, option, [group.get(key, option.default)], [[]])

    def multipliers_in(self, record: Any) -> list[str]:
        """The keys that were multipliers according to a checkpoint's record, if it has one."""
        kinds = meanings.recorded(record or meanings.record_of(self.meanings), self.meanings)
        return [key for key, kind in kinds.items() if kind == meanings.MULTIPLIER]

    def require_settable(self, given: dict[str, Any]) -> None:
        """That a new group gives no number to a locked key. Even a 1 would be meant as a value."""
        for key in self._locked:
            if key in given and (key == "lr" or checks.known_now(given[key]) != 0):
                raise meanings.locked(key)


def _kind(option: _Option) -> str:
    if option.multiplies:
        return MULTIPLIER
    return VALUE if len(option.targets) == 1 else COMMON_VALUE


def rules_in(stage: Stage) -> list[Rule]:
    return [x for x in dict.fromkeys(stage.walk()) if isinstance(x, Rule)]


def _owners_by_key(stage: Stage) -> dict[str, list[Rule]]:
    """The rules that declare each option but the rate."""
    owners: dict[str, list[Rule]] = {}
    for rule in rules_in(stage):
        for key in [key for key in rule.options if key != "lr"]:
            owners.setdefault(key, []).append(rule)
    return owners


def _targets(rules: list[Rule], key: str) -> list[tuple[Rule, str]]:
    return [(rule, name) for rule in rules for name in rule.options[key]]


def number_of(rule: Rule, name: str) -> float | None:
    """A hyperparameter of a rule, if it has one of that name and that is a number."""
    return rule.arguments.numbers.get(name)


def _driving(targets: list[tuple[Rule, str]]) -> _Option:
    """One number is replaced by the groups' values. Anything else is multiplied by them."""
    number = number_of(*targets[0]) if len(targets) == 1 else None
    return _Option(targets, 1.0, multiplies=True) if number is None else _Option(targets, number)


def _with_a_rate(stage: Stage) -> tuple[Stage, _Option]:
    rates = [(rule, "lr") for rule in rules_in(stage) if "lr" in rule.options]
    members = [member for _, member in stage.members()]
    others = [x for x in stage.walk() if has_a_rate(x) and (x, "lr") not in rates]
    in_a_row = len(rates) > 1 and any(rule in members for rule, _ in rates)
    if rates and not (others or in_a_row):
        return stage, _driving(rates)
    # Only a factor at the very end is sure to reach every leaf, and to reach it once.
    last = [stage, *(x for x in members if not x.comes_last)][-1]
    if not (isinstance(last, Rule) and RATES.get(last.name) in last.arguments.per_leaf):
        last = stage_of(scale(1.0), "scale")
        stages = Chain([stage]).stages
        ending = [x for x in stages if x.comes_last]
        stage = Chain([*(x for x in stages if not x.comes_last), last, *ending])
    assert isinstance(last, Rule)
    return stage, _Option([(last, RATES[last.name])], 1.0, multiplies=True)


def _scalar_rate(stage: Stage, last: _Option) -> _Option | None:
    """`lr` as a value, if the only rate is a number in a rule that takes no vector for it."""
    rule, *others = [x for x in stage.walk() if has_a_rate(x)] or [stage]
    if others or not isinstance(rule, Rule) or "lr" in rule.options:
        return None
    if "lr" not in rule.hyperparameters or number_of(rule, "lr") is None:
        return None
    last_factor = None if "lr" in rule.arguments.per_leaf else last.targets[0]
    return _Option([(rule, "lr")], number_of(rule, "lr"), last_factor=last_factor)


def _as_shares(rates: ByLeaf) -> tuple[Number, ByLeaf]:
    """The largest of some rates, and each one's share of that."""
    largest = functools.reduce(maximum, dict.fromkeys(rates.values.values()))
    divisor = where(largest > 0, largest, 1.0)
    shares = {rate: rate / divisor for rate in dict.fromkeys(rates.values.values())}
    return largest, ByLeaf({index: shares[rate] for index, rate in rates.values.items()})


def has_a_rate(stage: Stage) -> bool:
    if isinstance(stage, Foreign):
        return stage.is_torchopt_optimizer
    return isinstance(stage, Rule) and bool(stage.hyperparameters.keys() & RATES.values())


def _is_immutable(value: Any) -> bool:
    return all(map(_is_immutable, value)) if type(value) is tuple else type(value) in (float, int)


def _settings(
    key: str, option: _Option, given: list[Any], members: list[list[int]]
) -> list[tuple[Rule, str, tuple[Any, bool]]]:
    """The overrides for the groups' values of one key."""
    found: list[tuple[Rule, str, tuple[Any, bool]]] = []
    for position, (rule, name) in enumerate(option.targets):
        own = given
        default = option.default
        if isinstance(default, tuple):
            own = [_row(key, x, len(default))[position] for x in given]
            default = default[position]
        low, high = (0.0, LARGEST) if key in MAY_MULTIPLY else _range_of(rule, name)
        value = _by_leaf([_checked(key, x, low, high) for x in own], members)
        if option.last_factor and isinstance(value, ByLeaf):
            value, shares = _as_shares(of_an_override(value))
            found.append((*option.last_factor, (shares, True)))
        if isinstance(value, Tensor) or value != default:
            found.append((rule, name, (value, option.multiplies)))
    return found


def _range_of(rule: Rule, name: str) -> tuple[float, float]:
    own = rule.hyperparameters[name]
    return max(own.low, -LARGEST), min(own.high, LARGEST)


def _row(key: str, given: Any, length: int) -> Any:
    if not hasattr(given, "__len__") or len(given) != length:
        wanted = "a pair" if length == 2 else f"{length} numbers"
        raise ValueError(f"a parameter group's {key} must be {wanted}, but is {given!r}.")
    return given


def _checked(key: str, value: Any, low: float, high: float) -> Any:
    """A tensor on a device stays there, so that a scheduler can change it under a CUDA graph."""
    name = f"a parameter group's {key}"
    if not isinstance(value, Tensor):
        return checks.real(name, value, low, high)
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, but has shape {tuple(value.shape)}.")
    if is_host(value.device):
        return checks.real(name, value.item(), low, high)
    return Hyperparameter(name, value.detach().squeeze(), low, high)


def _by_leaf(values: list[Any], members: list[list[int]]) -> Operand:
    if len(set(values)) == 1:
        return values[0]
    by_index: dict[int, Any] = {}
    for value, indices in zip(values, members, strict=True):
        by_index |= dict.fromkeys(indices, value)
    return ByLeaf(by_index)
