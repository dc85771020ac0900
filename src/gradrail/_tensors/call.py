"""The arguments of one step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from torch import Tensor

from gradrail._base.trees import State, Tree
from gradrail._targets.choice import NATIVE, Target
from gradrail._tensors.flat_shards import FlatShards
from gradrail._tensors.stochastic import Rounding
from gradrail._tensors.tensors import Tensors

# For a rule and the name of one of its hyperparameters: a value from an optimizer's parameter
# groups, and whether that multiplies the rule's own or replaces it.
Overrides: TypeAlias = dict[Any, dict[str, tuple[Any, bool]]]


class Call:
    """What `update`, `step` or one of torch's optimizers was given.

    Attributes:
        extras: The further keyword arguments.
        root, names: What errors call the tree and its leaves.
        known: What must not be asked twice at one step, such as the values of schedules.
        flat_shards: What FSDP1 or ZeRO has done to the parameters, if anything.
        has_group: Whether any stage has a `process_group`.
        owns_state: Whether all of the state may be overwritten, since nobody else holds it.
        are_grads: Whether the updates are the `.grad` of distinct parameters. A clip may overwrite
            those, but an optimizer may not.
        is_wary: Whether any stage may refuse the flat shards, so that nothing is written early.
        is_a_survey: Whether the step is only planned, so that the ranks must not meet.
        rounding: Which weights are rounded at random.
        given: What only the engine's own stages read, such as a `GradScaler`'s scale.
        runner: What is taking the step.
        receipt: What each kernel has returned, in case Ctrl-C keeps that from its caller.

    The rest are for a program, which may run only some of the stages:
        stages: All those that it runs. It may have been traced from others like them, so it finds
            each by its place here.
        numbers: The `numbers` of all those stages, in order.
        steady: What its feeds have read for these stages before.
        incoming: The flags and the weight that earlier stages have passed on.
        shown: The gradients that a mask is to judge, if earlier stages have replaced them.
    """

    names: list[str] | None = None
    overrides: Overrides | None = None
    flat_shards: FlatShards | None = None
    has_group = False
    owns_state = False
    are_grads = False
    is_wary = False
    is_a_survey = False
    rounding: Rounding | None = None
    given: Mapping[str, Any] = MappingProxyType({})
    runner: Any = None

    target: Target = NATIVE
    stages: Sequence[Any] = ()
    numbers: Sequence[float] = ()
    steady: dict[Any, Any]
    incoming: Sequence[Any] = ()
    shown: list[Tensor | None] | None = None
    value: Tensors | None = None

    def __init__(
        self,
        updates: Tree,
        params: Tree,
        state: State,
        extras: dict[str, Any],
        inplace: bool = True,
        root: str = "updates",
    ) -> None:
        self.updates = updates
        self.params = params
        self.state = state
        self.extras = extras
        self.inplace = inplace
        self.root = root
        self.known: dict[Any, Any] = {}
        self.receipt: list[Any] = []

    def tensors(self) -> Tensors:
        """The updates. It is one object, which remembers the norms that the ranks have met for."""
        if self.value is None:
            self.value = Tensors.of(self.updates, self.root, self.params)
            origin = self.value.origin
            origin.names = self.names
            origin.flat_shards = self.flat_shards
            origin.has_group = self.has_group
        return self.value
