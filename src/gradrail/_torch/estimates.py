"""Shows the fields that rules name in `shows` in the groups, as Prodigy does its `"d"`."""

from __future__ import annotations

from numbers import Real

from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.numbers import Number
from gradrail._base.trees import Path, State
from gradrail._rule.rule import Rule
from gradrail._rule.stage import Stage
from gradrail._torch.groups import Groups
from gradrail._torch.options import Options


class Estimates:
    """Each is a float on the host. Elsewhere it is the state's own tensor, so that no step waits.

    Attributes:
        paths: By the position of a group and a key of it, where the state has what that shows.
    """

    def __init__(self) -> None:
        self.paths: dict[tuple[int, str], Path] = {}
        self._shown: list[Number] = []

    def follow(self, stage: Stage, options: list[Options]) -> None:
        """Takes a new stage, and what each group sets in it."""
        rules = [(path, x) for path, x in stage.located() if isinstance(x, Rule) and x.shows]
        self.paths = {}
        for position, own in enumerate(options if rules else ()):
            found: dict[str, list[Path]] = {}
            for path, rule in [(path, rule) for path, rule in rules if rule in own.stage.walk()]:
                for key, field in rule.shows.items():
                    found.setdefault(key, []).append((*path, rule.name, field))
            for key, paths in found.items():
                if len(paths) == 1 and key not in own.defaults:
                    self.paths[position, key] = paths[0]

    def require_unset(self, groups: Groups, state: State) -> None:
        """That no group has a number of its own there, which would change nothing."""
        for (position, key), path in self.paths.items():
            given = groups[position].get(key)
            is_foreign = isinstance(given, Real) and given not in self._floats()
            if is_foreign and given != trees.at(state, path).item():
                raise ValueError(
                    f"a parameter group sets {key!r}, which only shows the estimate of {path[-2]}; "
                    f"to start from another, pass that to the optimizer, as with estim_lr0."
                )

    def _floats(self) -> list[float]:
        return [shown for shown in self._shown if isinstance(shown, float)]

    def show(self, groups: Groups, state: State) -> None:
        self._shown = []
        for (position, key), path in self.paths.items():
            estimate = trees.at(state, path)
            groups[position][key] = estimate.item() if is_host(estimate.device) else estimate
            self._shown.append(groups[position][key])
