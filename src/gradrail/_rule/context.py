"""How a stage reads and writes, whether it is running on tensors or being traced."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from torch import Tensor

from gradrail._base.numbers import Flag, Number, both
from gradrail._base.trees import Path
from gradrail._program.entries import LeafSet
from gradrail._tensors.call import Call
from gradrail._tensors.presence import Presence
from gradrail._tensors.stored import Formula, Kind
from gradrail._tensors.value import TreeValue

# Stages that run one after another, each with the path of its state.
Row: TypeAlias = Sequence[tuple[Any, Path]]

# Where the updates go when the stages are done:
#   "params": they are added to the parameters;
#   "updates": they are returned, with zeros for a withheld leaf;
#   "gradients": they replace the gradients, of which a withheld one stays as it is;
#   "factor": likewise, but if they are only scaled, that is left to the caller;
#   "new": into new tensors, in float32 at least, for later stages.
Output: TypeAlias = Literal["params", "updates", "gradients", "factor", "new"]


class Flow(NamedTuple):
    """What one stage passes to the next.

    Attributes:
        weight: After an `accumulate`, the total weight of the group that these are the mean of.
        remainders: Within `low_precision`, the path of the state that has the weights' remainders.
    """

    updates: Any
    presence: Presence = Presence()
    weight: Number | None = None
    remainders: Path | None = None

    def with_updates(self, updates: TreeValue, presence: Presence | None = None) -> Flow:
        presence = self.presence if presence is None else presence
        return Flow(updates, presence, self.weight, self.remainders)

    def is_applied(self) -> Flag:
        """Whether any leaf has come this far."""
        if not self.presence.exceptions:
            return self.presence.keep
        present = self.presence.restricted(self.updates.present(), self.updates)
        return both(self.presence.keep, present.any())


class Context(ABC):
    """Nothing that a stage writes through it reaches the caller's memory while the step may fail.

    Attributes:
        exports: The scalars that the stages have for the caller.
        seen: The leaves that any rule has been given.
    """

    def __init__(self, call: Call) -> None:
        self.call = call
        self.exports: list[Any] = []
        self.seen: LeafSet = 0

    @abstractmethod
    def run(self, row: Row, flow: Flow) -> Flow:
        """Applies some stages in turn."""

    @abstractmethod
    def lazily(self, flow: Flow, run: Callable[[Flow], Flow]) -> Flow:
        """Calls `run` on only the rows that each sparse gradient lists.

        Meanwhile the updates and all that is loaded or stored have just those rows.
        """

    def sparsely(self, flow: Flow, run: Callable[[Flow], Flow]) -> Flow:
        """Calls a `run` that changes nothing where the updates are 0, so it may leave those out."""
        return run(flow)

    def is_lazy_for(self, updates: TreeValue) -> bool:
        """Whether some of these leaves are known to have only their listed rows just now."""
        return False

    @abstractmethod
    def is_in_doubt(self, flow: Flow) -> bool:
        """Whether a stage that gets a flow will run even if the step turns out to be withheld."""

    @abstractmethod
    def is_a_step(self, updates: TreeValue) -> Flag:
        """Whether there is any gradient, in this part of the tree or another, on any rank."""

    @abstractmethod
    def known(self, flag: Tensor) -> Flag:
        """A flag as a bool, if the host can read it at no cost."""

    @abstractmethod
    def cut_off(self, keep: Flag, is_fit: Flag) -> None:
        """Notes that a step which is kept so far loses its gradients, unless they are fit."""

    @abstractmethod
    def require_absent(self, updates: TreeValue) -> None:
        """Leaves a step that has these leaves to the stages' checks, which say what is wrong."""

    @abstractmethod
    def require_dense(self) -> None:
        """Leaves a step that has a sparse gradient to real tensors."""

    # Reading

    @abstractmethod
    def state_at(self, path: Path) -> Any:
        """A container of the state as the call got it, for its keys and its tensors' forms."""

    @abstractmethod
    def fields_at(self, path: Path) -> dict[str, Tensor]:
        """The small tensors in a container."""

    @abstractmethod
    def load(self, path: Path, like: TreeValue, kind: Kind = None) -> Any:
        """A tree of the state, for the leaves of some updates. `kind` is for a narrow one."""

    @abstractmethod
    def load_all(self, path: Path, like: TreeValue) -> Any:
        """A list in the state, for all the leaves that belong to some updates, `None` or not."""

    @abstractmethod
    def params(self, like: TreeValue) -> Any:
        """The parameters of some updates."""

    @abstractmethod
    def halves(self, like: TreeValue) -> dict[str, LeafSet]:
        """By the name of each half-precision dtype, the updates whose parameters have it."""

    @abstractmethod
    def need(self, name: str, like: TreeValue) -> Any:
        """A further argument of the call. A tree like the updates comes as a value."""

    @abstractmethod
    def read(self, stage: Any, function: Callable[..., list[Any]]) -> list[Any]:
        """The scalars that `function(stage, call, device, on_host)` gives at each step."""

    @abstractmethod
    def hyperparameters(
        self, rule: Any, path: Path, like: TreeValue, fields: Any
    ) -> dict[str, Any]:
        """Their checked values at this step, after the rule's own check."""

    @abstractmethod
    def labels(self, stage: Any, labels: Any, like: TreeValue) -> dict[int, Any]:
        """The label of each leaf that has an update or a parameter."""

    # Computing

    @abstractmethod
    def call_apply(self, rule: Any, given: dict[str, Any]) -> tuple[Any, set[str]]:
        """What a rule's `apply` returns, and the names of the fields that it has read."""

    @abstractmethod
    def converted(
        self, formula: Formula, operands: Sequence[TreeValue], key: Any, kinds: Sequence[Kind]
    ) -> list[Any]:
        """A formula of the narrow formats. Its random bits come from `key`, if there is one."""

    @abstractmethod
    def index_entries(self) -> None:
        """Makes the random bits depend on an entry's index, and not on where it is in memory."""

    # Writing

    @abstractmethod
    def write_fields(self, path: Path, news: dict[str, Tensor], keep: Flag) -> None:
        """Replaces some small tensors of a container, if a flag holds."""

    @abstractmethod
    def store(
        self, path: Path, value: TreeValue, presence: Presence, is_a_moment: bool = True
    ) -> None:
        """Replaces the leaves that take part in a tree that has been loaded.

        A step in place may overwrite a moment. Any other tree of an old state stays as it was.
        """

    @abstractmethod
    def undoing(self, path: Path) -> Callable[[Flag], None]:
        """A function that takes back all later writes below a path, unless its flag holds."""

    @abstractmethod
    def write_params(self, value: TreeValue, presence: Presence) -> None:
        """Gives the parameters that take part their new values."""

    @abstractmethod
    def write_updates(self, value: TreeValue, presence: Presence, output: Output) -> None:
        """Makes a value the result, for the leaves that take part."""
