"""Shows the rate that Prodigy has found as `group["d"]`, where trainers look for it."""

from __future__ import annotations

from numbers import Real

from gradrail._base import trees
from gradrail._base.devices import is_host
from gradrail._base.numbers import Number
from gradrail._base.trees import Path, State
from gradrail._core.stage import Stage
from gradrail._interop.groups import Groups
from gradrail._interop.options import Options

KEY = "d"


class Estimates:
    """It is a float on the host. Elsewhere it is the state's own tensor, so that no step waits.

    Attributes:
        paths: By the position of each group that shows one, where the state has it.
    """

    def __init__(self) -> None:
        self.paths: dict[int, Path] = {}
        self._shown: list[Number] = []

    def follow(self, stage: Stage, options: list[Options]) -> None:
        """Takes a new stage, and what each group sets in it."""
        named = [(path, x) for path, x in stage.located() if x.name == "prodigy"]
        rules = [(path, rule) for path, rule in named if rule.is_built_in()]
        self.paths = {}
        for position, own in enumerate(options if rules else ()):
            paths = [path for path, rule in rules if rule in own.stage.walk()]
            if len(paths) == 1 and KEY not in own.defaults:
                self.paths[position] = *paths[0], "prodigy", "_estimate"

    def require_unset(self, groups: Groups, state: State) -> None:
        """That no group has a number of its own there, which would change nothing."""
        for position, path in self.paths.items():
            given = groups[position].get(KEY)
            is_foreign = isinstance(given, Real) and given not in self._floats()
            if is_foreign and given != trees.at(state, path).item():
                raise ValueError(
                    f"a parameter group sets {KEY!r}, which only shows Prodigy's estimate; to "
                    f"start from another, pass estim_lr0."
                )

    def _floats(self) -> list[float]:
        return [shown for shown in self._shown if isinstance(shown, float)]

    def show(self, groups: Groups, state: State) -> None:
        self._shown = []
        for position, path in self.paths.items():
            estimate = trees.at(state, path)
            groups[position][KEY] = estimate.item() if is_host(estimate.device) else estimate
            self._shown.append(groups[position][KEY])
