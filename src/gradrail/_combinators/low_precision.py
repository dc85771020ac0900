"""Half-precision weights that lose no step, and moments in fewer bytes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from gradrail._base import checks, trees
from gradrail._base.torch_internals import needs_grad
from gradrail._base.trees import Path, State
from gradrail._combinators.weights import WAYS, Weights
from gradrail._program.entries import ALL, LeafSet
from gradrail._rule.context import Context, Flow
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Recipe, Stage
from gradrail._rule.transformation import Pair, factory, stage_of, transformation_of
from gradrail._tensors.stored import Format
from gradrail._tensors.tensors import Tensors

WeightsSetting = Literal["compensated", "stochastic", "nearest"] | None
MomentsSetting = torch.dtype | Literal["8bit", "bfloat16"] | None

_WEIGHTS = "compensated", "stochastic", "nearest", None
_FORMATS: dict[Any, Format | None] = {
    torch.bfloat16: "bf16",
    "bfloat16": "bf16",
    "8bit": "8bit",
    None: None,
}


class Storage(NamedTuple):
    """The two settings of `low_precision`."""

    weights: WeightsSetting
    moments: MomentsSetting


@factory
def low_precision(
    inner: Pair, *, weights: WeightsSetting = None, moments: MomentsSetting = None, seed: int = 0
) -> Stage:
    """Changes how the tensors of a chain are stored. Its arithmetic stays in float32.

    See [Low precision](low-precision.md) for which setting to choose. A step through it cannot be
    differentiated.

    Args:
        inner: Any of gradrail's transformations or your own, up to and including the optimizer.
        weights: What becomes of a step that a bf16 or fp16 weight cannot hold. `"compensated"`
            keeps the 16 bits that the weight lacks. `"stochastic"` rounds up or down at random,
            without bias. Both need `tx.step` or an optimizer. `"nearest"` loses the step.
            None leaves it to the caller: an optimizer rounds at random, and `tx.step` to nearest.
        moments: `torch.bfloat16` or `"bfloat16"`, or else `"8bit"` for blocks of 128 bytes with a
            scale each. Both round at random. None leaves them as they are.
        seed: With the step, the leaf and the element, it decides the random bits. Give every rank
            the same.

    Examples:
        >>> tx = gradrail.low_precision(gradrail.sgd(1e-3), weights="compensated")
        >>> params = [torch.ones(1, dtype=torch.bfloat16)]
        >>> state = tx.init(params)
        >>> for _ in range(250):
        ...     params, state = tx.step(params, [torch.ones_like(params[0])], state)
        >>> params
        [tensor([0.7500], dtype=torch.bfloat16)]
    """
    check_settings(weights, moments)
    seed = checks.integer("seed", seed, 0)
    return LowPrecision(stage_of(inner, "inner"), {Storage(weights, moments): ALL}, seed)


def stored_by_leaf(inner: Stage, storages: Mapping[Storage, LeafSet]) -> Stage:
    """`low_precision` with other settings for other leaves, unless none of them needs it."""
    if not any(x.moments or x.weights in WAYS for x in storages):
        return inner
    stage = LowPrecision(inner, storages, seed=0)
    stage.label(Recipe(low_precision, (transformation_of(inner),), {}))
    return stage


def check_settings(weights: Any, moments: Any) -> None:
    for name, value, known in [("weights", weights, _WEIGHTS), ("moments", moments, _FORMATS)]:
        if not (isinstance(value, (str, torch.dtype, type(None))) and value in known):
            raise ValueError(f"{name} must be one of {', '.join(map(repr, known))}, not {value!r}.")


class LowPrecision(Stage):
    """The stages of `inner` and then `Weights`, which a skip among them reaches too.

    Attributes:
        chosen: The leaves for which it says how the weights are rounded.
    """

    def __init__(self, inner: Stage, storages: Mapping[Storage, LeafSet], seed: int) -> None:
        self.settings = inner.settings
        self._storages = storages
        self._seed = seed
        self._forms: dict[Format, LeafSet] = {}
        ways: dict[str, LeafSet] = {}
        for (weights, moments), leaves in storages.items():
            if weights:
                ways[weights] = ways.get(weights, 0) | leaves
            if form := _FORMATS[moments]:
                self._forms[form] = self._forms.get(form, 0) | leaves
        self.chosen = sum(ways.values())
        ways.pop("nearest", None)
        self.comes_last = self.needs_step = bool(ways)
        self._rounds = bool(ways or self._forms)
        self._weights = Weights(ways, seed, inner.settings)
        self.inners = inner, self._weights

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), *self._storages.items()

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner",), self.inners[0])]

    def init(self, params: Tensors, notes: Notes) -> State:
        inner = self.inners[0]
        outer = notes.storage
        notes.storage = (self._forms, self._seed) if self._forms else outer
        state = inner.init(params, notes)
        notes.storage = outer
        return {**self._weights.init(inner.passed_on_by_members(params), notes), "inner": state}

    def check_state(self, state: State) -> None:
        super().check_state(state)
        if ("moments" in state) != self._weights.has_remainders:
            raise self.wrong_state(state)

    def check(self, context: Any, flow: Flow, path: Path) -> Flow:
        following = self.apply(context, flow, path)
        if self._rounds:
            _refuse_derivatives(context, flow.updates)
        if "8bit" in self._forms:
            flow.updates.origin.group_for("leaf", self.settings)  # which refuses flat shards
        return following

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        if self._rounds:
            context.index_entries()
        remainders = path if self._weights.has_remainders else flow.remainders
        row = [*self.inners[0].row((*path, "inner")), (self._weights, path)]
        following = context.run(row, Flow(flow.updates, flow.presence, flow.weight, remainders))
        return Flow(following.updates, following.presence, following.weight, flow.remainders)


def _refuse_derivatives(context: Any, updates: Tensors) -> None:
    call = context.call
    others = [*call.extras.values(), *trees.flatten(call.params)]
    reads_history = not context.takes_as_constants(updates) and any(map(needs_grad, others))
    if reads_history or context.differentiates:
        raise RuntimeError(
            "a step through low_precision cannot be differentiated or vmapped, since it rounds its "
            "state; leave low_precision out of an inner loop, or step under torch.no_grad()."
        )
