"""The key under which each entry of a state stands in `optimizer.state`.

`torch.distributed.checkpoint` knows no other keys than parameters, and drops the state of one that
does not require grad. So what belongs to no parameter lodges with the first that does.
docs/formats.md has the format.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from gradrail._base.trees import Path, State
from gradrail._rule.stage import Stage
from gradrail._state import checkpoint
from gradrail._state.kinds import OPTIMIZERS_VERSION
from gradrail._state.migrations import is_optional
from gradrail._torch.rounding import counts_of_rates

ByParameter: TypeAlias = Mapping[Any, dict[str, Any]]
# The index of a parameter, or None for what belongs to none, and a key.
Place: TypeAlias = tuple[int | None, str]

SHARED = "shared/"
VERSION = OPTIMIZERS_VERSION
# The entries of a group's own optimizer, and those of them that all its parameters share.
OPTIMIZER = "optimizer/"
GROUP = "group/" + OPTIMIZER
GROUP_VERSION = GROUP + "version"


class Layout:
    """Keys that are the entries' paths.

    Args:
        version: What a checkpoint records of its format.

    Attributes:
        is_torchs: Whether the state comes and goes as torch's does. It then starts at the first
            gradient, and stays when its parameter leaves the groups or changes shape.
    """

    is_torchs = False

    def __init__(self, version: int = checkpoint.VERSION) -> None:
        self.version = version

    def places(self, index: int | None, path: str) -> list[Place]:
        """Where an entry stands. For one that goes by leaf, `path` is that of the whole."""
        return [(index, SHARED + path if index is None else path)]

    def records(self) -> dict[Place, int]:
        """The entries that are no part of the state, but say how to read it."""
        return {(None, VERSION): self.version}

    def section(self, place: Place) -> tuple[Hashable, str] | None:
        """The transformation that an entry comes from, and its path in that one's own state."""
        return None, place[1].removeprefix(SHARED)

    def family(self, key: str) -> str:
        """Equal for the keys that a checkpoint must have all of, if it has any."""
        return ""

    def is_stray(self, key: Any) -> bool:
        """Whether a key that the state has no use for is a mistake, and not a user's own."""
        return is_a_path(key)

    def counts(self, stage: Stage, state: State) -> list[Path]:
        """Where the state has the counts that weights are rounded by. A checkpoint holds them."""
        return counts_of_rates(stage)

    def first_state(self, fresh: State) -> State:
        """What `init` returned, as it is to be kept."""
        return fresh

    def taken(self, given: ByParameter, params: list[Tensor], is_loaded: bool) -> ByParameter:
        """The inverse of `shown`."""
        return given

    def waiting(self, found: ByParameter, shown: ByParameter) -> list[Tensor]:
        """The parameters that will show more entries once they have taken a step."""
        return []

    def shown(
        self, found: ByParameter, params: list[Tensor], held: ByParameter, primed: set[Tensor]
    ) -> dict[Tensor, dict[str, Any]]:
        """What a user sees of the entries that `by_parameter.split` has found.

        Args:
            held: What the user sees now.
            primed: Parameters whose state is to be shown, even if they have taken no step.
        """
        own = {param: entries for param, entries in found.items() if param is not None}
        for host in [param for param in params if param.requires_grad][:1] or params[:1]:
            # A flattened distributed checkpoint must have every key that is shown.
            shared = {key: x for key, x in found[None].items() if not is_optional(key)}
            own[host] = shared | own.get(host, {})
        return own


class GroupsLayout(Layout):
    """For a chain that ends in a partition, with a part for each group.

    The keys do not depend on where a group stands, or on whether any has an optimizer. So a state
    stays with its parameter, whatever happens to the groups.

    Args:
        head: What to take off the paths of `tx`'s entries.
        routing: What those of the partition's start with.
        members: The indices of each group's parameters.
        versions: For each group, the record for its optimizer, if it has one.
    """

    def __init__(
        self,
        version: int,
        head: str,
        routing: str,
        members: list[list[int]],
        versions: list[int | None],
    ) -> None:
        super().__init__(version)
        self._head = head
        self._parts = routing + "inner/"
        self._members = members
        self._versions = versions
        self._group_of = {index: group for group, own in enumerate(members) for index in own}

    def places(self, index: int | None, path: str) -> list[Place]:
        if is_optional(path) or not path.startswith(self._parts):
            return super().places(index, path.removeprefix(self._head))
        label, _, rest = path.removeprefix(self._parts).partition("/")
        if index is None:
            return [(member, GROUP + rest) for member in self._members[int(label)]]
        return [(index, OPTIMIZER + rest)] if self._group_of[index] == int(label) else []

    def records(self) -> dict[Place, int]:
        versions = {index: self._versions[group] for index, group in self._group_of.items()}
        return super().records() | {(i, GROUP_VERSION): x for i, x in versions.items() if x}

    def section(self, place: Place) -> tuple[Hashable, str] | None:
        index, key = place
        if index is None or not key.startswith((GROUP, OPTIMIZER)):
            return super().section(place)
        return self._group_of[index], key.partition(OPTIMIZER)[2]


def is_a_path(key: Any) -> bool:
    return isinstance(key, str) and "/" in key


def starting_with(prefix: str | tuple[str, ...], entries: dict[str, Any]) -> dict[str, Any]:
    return {key: entry for key, entry in entries.items() if str(key).startswith(prefix)}
