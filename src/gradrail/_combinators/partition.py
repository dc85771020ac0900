"""Different transformations for different leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

from gradrail._base import trees
from gradrail._base.trees import Path, State, Tree
from gradrail._program.entries import LeafSet, members
from gradrail._rule.context import Context, Flow
from gradrail._rule.labels import Labels, Mask, as_bool
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import Pair, factory, stage_of
from gradrail._tensors.tensors import Tensors

# The key of the stage that each leaf goes to, by index. With None, it passes as it is.
Keys = dict[int, str | None]


@factory
def masked(inner: Pair, mask: Mask) -> Stage:
    """Applies `inner` to the leaves where `mask` is true. The others pass as they are.

    `inner` sees `None` in place of the others, so they count in no norm and get no optimizer state.
    Its metrics are reported as usual.

    Args:
        inner: The transformation.
        mask: A tree of bools, each standing for the subtree at its place, or a function
            `(path, leaf) -> bool`. `path` is the tuple of keys down to the leaf. `leaf` is the
            parameter or, if `update` is given no `params`, the update as it was passed in.

    Examples:
        >>> tx = gradrail.masked(gradrail.clip_by_value(1.0), lambda path, leaf: path[-1] != "bias")
        >>> grads = {"weight": torch.tensor([5.0]), "bias": torch.tensor([5.0])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'weight': tensor([1.]), 'bias': tensor([5.])}
    """
    keys = Labels(mask, "mask", lambda label, where: "selected" if as_bool(label, where) else None)
    return Partition({"selected": stage_of(inner, "inner")}, keys, {"selected": "selects no leaf"})


@factory
def partition(
    transformations: Mapping[Hashable, Pair],
    labels: Tree | Callable[[trees.Path, Any], Hashable],
    *,
    allow_empty: bool = False,
) -> Stage:
    """Applies to each leaf the transformation that its label names.

    Args:
        transformations: One for each label. Each sees `None` in place of the others' leaves.
        labels: A tree of labels or a function `(path, leaf) -> label`, like `masked`'s mask.
        allow_empty: Do not warn if a function gives no leaf some label.

    Examples:
        >>> tx = gradrail.partition(
        ...     {"tight": gradrail.clip_by_value(1.0), "loose": gradrail.clip_by_value(3.0)},
        ...     ["tight", "loose"],
        ... )
        >>> grads = [torch.tensor([5.0]), torch.tensor([5.0])]
        >>> tx.update(grads, tx.init(grads))[0]
        [tensor([1.]), tensor([3.])]
    """
    if not isinstance(transformations, Mapping):
        raise TypeError(
            f"transformations must be a dict from label to transformation, "
            f"not {type(transformations).__name__}."
        )
    # The state is keyed by strings, which torch.load(weights_only=True) can read.
    keys = {label: str(label) for label in transformations}
    if len(set(keys.values())) != len(keys):
        raise ValueError(f"the labels {list(keys)} must differ as strings too.")

    def key_of(label: Any, where: str) -> str | None:
        if not isinstance(label, Hashable) or label not in keys:
            raise ValueError(f"{where} is {label!r}, but transformations has only {list(keys)}.")
        return keys[label]

    stages = {keys[k]: stage_of(v, f"transformations[{k!r}]") for k, v in transformations.items()}
    wanted = {} if allow_empty else {key: f"gives no leaf the label {key}" for key in stages}
    return Partition(stages, Labels(labels, "labels", key_of), wanted)


class Partition(Stage):
    """Routes each leaf to the stage under its key, or to none."""

    def __init__(
        self, stages: dict[str, Stage], keys: Labels[str | None], wanted: dict[Any, str]
    ) -> None:
        self._stages = stages
        self._keys = keys
        self._wanted = wanted
        self.inners = tuple(stages.values())

    def init(self, params: Tensors, notes: Notes) -> State:
        routed = self._routed(params.leaves, self._keys.warn_of_unused(params, self._wanted))
        states = {key: x.init(params.part(routed[key]), notes) for key, x in self._stages.items()}
        return {self.name: {}, "inner": states}

    def check_state(self, state: State) -> None:
        self.fields_of(state)
        if set(state["inner"]) != set(self._stages):
            raise self.wrong_state(state)
        super().check_state(state)

    def nested(self) -> list[tuple[Path, Stage]]:
        return [(("inner", key), stage) for key, stage in self._stages.items()]

    def reach(self, params: Tensors, path: Path = ()) -> Iterator[tuple[Stage, Tensors, Path]]:
        yield self, params, path
        routed = self._routed(params.leaves, self._keys.of(params))
        for key, stage in self._stages.items():
            yield from stage.reach(params.part(routed[key]), (*path, "inner", key))

    def surely_descends(self) -> bool:
        return self.name != "masked" and all(inner.surely_descends() for inner in self.inners)

    def labels(self) -> list[Labels[str | None]]:
        return [self._keys]

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), *self._stages

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        context.fields_at((*path, self.name))
        has_group = context.call.has_group
        keys = context.labels(self, self._keys, flow.updates)
        parts = []
        cases = []
        for key, leaves in self._routed(flow.updates.leaves, keys).items():
            part = flow.with_updates(
                flow.updates.part(leaves), flow.presence.part(leaves, has_group)
            )
            if key is not None:
                part = context.run(self._stages[key].row((*path, "inner", key)), part)
            parts.append(part.updates)
            cases += part.presence.cases(part.updates.leaves)
        return flow.with_updates(flow.updates.joined(parts), flow.presence.joined(cases, has_group))

    def _routed(self, leaves: LeafSet, keys: Keys) -> dict[str | None, LeafSet]:
        """The leaves that each stage is to see, and under None those that pass."""
        routed: dict[str | None, LeafSet] = dict.fromkeys([*self._stages, None], 0)
        for index in members(leaves):
            routed[keys.get(index)] |= 1 << index
        return routed
