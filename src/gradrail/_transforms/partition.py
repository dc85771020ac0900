"""Different transformations for different leaves."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, cast

from gradrail._base import trees
from gradrail._base.numbers import Flag
from gradrail._base.trees import State, Tree
from gradrail._core.labels import Labels, Mask, as_bool
from gradrail._core.stage import Run, Stage, trace_each
from gradrail._core.transformation import GradientTransformation, Pair, chain, factory, stage_of
from gradrail._program.entries import members
from gradrail._program.program import MOST_PARTS, UnfitError
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.link import both
from gradrail._tracing.traced import Traced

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
    return Partition({"selected": stage_of(inner, "inner")}, keys)


@factory
def partition(
    transformations: Mapping[Hashable, Pair], labels: Tree | Callable[[trees.Path, Any], Hashable]
) -> Stage:
    """Applies to each leaf the transformation that its label names.

    Args:
        transformations: One for each label. Each sees `None` in place of the others' leaves.
        labels: A tree of labels or a function `(path, leaf) -> label`, like `masked`'s mask.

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
    return Partition(stages, Labels(labels, "labels", key_of))


def kept_apart(
    inner: Pair, labels: list[str], label_of: Callable[[trees.Path, Any], str]
) -> GradientTransformation:
    """`inner` on the leaves of each label in turn. It is no mistake if a label has none."""
    tx = partition(dict.fromkeys(labels, chain(inner)), label_of)
    cast(Partition, stage_of(tx, "tx")).may_have_empty_parts = True
    return tx


class Partition(Stage):
    """Routes each leaf to the stage under its key, or to none."""

    may_have_empty_parts = False

    def __init__(self, stages: dict[str, Stage], keys: Labels[str | None]) -> None:
        self._stages, self._keys, self.inners = stages, keys, tuple(stages.values())
        self._reshapes_inside = any(stage.reshapes for stage in self.walk())

    def init(self, params: Leaves) -> State:
        wanted: dict[str | None, str] = {
            key: "selects no leaf" if self.name == "masked" else f"gives no leaf the label {key}"
            for key in self._stages
            if not self.may_have_empty_parts
        }
        parts = self._split(params, self._keys.warn_of_unused(params, wanted))
        return {self.name: {}, "inner": {k: x.init(parts[k]) for k, x in self._stages.items()}}

    def nested(self) -> list[tuple[trees.Path, Stage]]:
        return [(("inner", key), stage) for key, stage in self._stages.items()]

    def reach(self, params: Leaves) -> Iterator[tuple[Stage, Leaves]]:
        yield self, params
        parts = self._split(params, self._keys.of(params))
        for key, stage in self._stages.items():
            yield from stage.reach(parts[key])

    def surely_descends(self) -> bool:
        return self.name != "masked" and all(inner.surely_descends() for inner in self.inners)

    def labels(self) -> list[Labels[str | None]]:
        return [self._keys]

    def signature(self) -> tuple[Hashable, ...]:
        return *super().signature(), *self._stages

    def plan(self, leaves: Leaves, state: State) -> Run:
        self.fields_of(state)
        if set(state["inner"]) != set(self._stages):
            raise self.wrong_state(state)
        # Grouping the whole tree first separates leaves that share memory across the parts.
        leaves._grouped()
        keys, count = self._keys.of(leaves), len(leaves)
        parts = self._split(leaves, keys)
        runs = {k: stage.plan(parts[k], state["inner"][k]) for k, stage in self._stages.items()}
        if self._reshapes_inside:
            _merge(leaves, keys, parts)

        def run(leaves: Leaves) -> State:
            leaves._grouped()
            # An earlier stage may have brought in leaves that were None, or another tree.
            current = self._keys.of(leaves, keys if len(leaves) == count else None)
            parts, states = self._split(leaves, current), {}
            call, earlier, ways = leaves._call, leaves._call.keeps, []
            for key, part in parts.items():
                call.keeps = []
                ways += [call.keeps] if part._present else []
                if key is not None:
                    states[key] = runs[key](part)
                part._end_skip(leaves._keep)
                part._release(narrow=False)
            call.keeps = [*earlier, ways] if ways else earlier
            _merge(leaves, current, parts)
            return {self.name: {}, "inner": states}

        return run

    def trace(self, leaves: Traced, path: trees.Path) -> None:
        if len(self._stages) > MOST_PARTS:
            raise UnfitError(f"it has more than {MOST_PARTS} parts")
        link = leaves.link
        state = link.state_at(path)
        self.fields_of(state)
        if set(link.state_at((*path, "inner"))) != set(self._stages):
            raise self.wrong_state(state)
        keys = link.labels(self, self._keys, leaves.leaves)
        routed: dict[str | None, int] = dict.fromkeys([*self._stages, None], 0)
        for index in members(leaves.leaves):
            routed[keys.get(index)] |= 1 << index
        earlier = link.keeps
        parts = []
        ways = []
        for key, own in routed.items():
            parts.append(leaves.part(own))
            link.keeps = []
            if key is not None:
                trace_each([self._stages[key]], [(*path, "inner", key)], parts[-1])
            parts[-1].end_skip(leaves.keep)
            ways.append((own, link.keeps))
        link.keeps = earlier
        if any(keeps for _, keeps in ways):
            # The step goes ahead if any leaf gets through its part, or if none is here.
            ahead: Flag = ~link.any_present(leaves.leaves)
            for own, keeps in ways:
                ahead = ahead | functools.reduce(both, [link.any_present(own), *keeps])
            link.keeps.append(ahead)
        leaves.join(parts)

    def _split(self, leaves: Leaves, keys: Keys) -> dict[str | None, Leaves]:
        """The leaves that each stage is to see, and under None those that pass."""
        positions: dict[str | None, list[int]] = {key: [] for key in [*self._stages, None]}
        for index in leaves._routed():
            positions[keys.get(index)].append(index)
        return {key: leaves._part(own) for key, own in positions.items()}


def _merge(leaves: Leaves, keys: Keys, parts: dict[str | None, Leaves]) -> None:
    """Puts the parts' leaves in place of those that were routed to them."""
    routed = {
        i: x for k, part in parts.items() for i, x in part._present.items() if keys.get(i) == k
    }
    leaves._join(routed, list(parts.values()))
