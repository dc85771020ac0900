"""Different transformations for different leaves."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from gradrail._base import trees
from gradrail._base.protocol import GradientTransformation, Pair, State, Tree
from gradrail._core.chain import inner_rule
from gradrail._core.rule import Rule, factory
from gradrail._tensors.leaves import Leaves


@factory
def masked(inner: Pair, mask: Tree | Callable[[trees.Path, Any], bool]) -> GradientTransformation:
    """Applies `inner` to the leaves where `mask` is true. The others pass as they are.

    `inner` sees `None` in place of the others, so they count in no norm and get no optimizer state.
    Its metrics are reported as usual.

    Args:
        inner: The transformation.
        mask: A tree of bools, each standing for the subtree at its place, or a function
            `(path, leaf) -> bool`. `path` is the tuple of keys down to the leaf. `leaf` is the
            parameter, or the update if `update` is given no `params`.

    Examples:
        >>> tx = gradrail.masked(gradrail.clip_by_value(1.0), lambda path, leaf: path[-1] != "bias")
        >>> grads = {"weight": torch.tensor([5.0]), "bias": torch.tensor([5.0])}
        >>> tx.update(grads, tx.init(grads))[0]
        {'weight': tensor([1.]), 'bias': tensor([5.])}
    """

    def key_of(label: Any, where: str) -> str | None:
        if not isinstance(label, (bool, np.bool_)):
            raise TypeError(f"{where} must be a bool, not {type(label).__name__}.")
        return "selected" if label else None

    return Partition(
        {"selected": inner_rule(inner, "inner")}, mask, "mask", key_of
    ).transformation()


@factory
def partition(
    transformations: Mapping[Hashable, Pair], labels: Tree | Callable[[trees.Path, Any], Hashable]
) -> GradientTransformation:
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

    def key_of(label: Any, where: str) -> str:
        if not isinstance(label, Hashable) or label not in keys:
            raise ValueError(f"{where} is {label!r}, but transformations has only {list(keys)}.")
        return keys[label]

    rules = {keys[k]: inner_rule(v, f"transformations[{k!r}]") for k, v in transformations.items()}
    return Partition(rules, labels, "labels", key_of).transformation()


class Partition(Rule):
    """Routes each leaf to the rule under its key, or to none.

    Args:
        argument: What errors call `labels`.
        key_of: Checks a label, given where it came from, and returns its key.
    """

    def __init__(
        self,
        rules: dict[str, Rule],
        labels: Any,
        argument: str,
        key_of: Callable[[Any, str], str | None],
    ) -> None:
        self._rules, self._argument, self._key_of = rules, argument, key_of
        self._function = labels if callable(labels) else None
        self._prefixes: dict[trees.Path, str | None] = {}
        if not callable(labels):
            for path, label in zip(trees.paths(labels), trees.flatten(labels), strict=True):
                if label is not None or not path:
                    self._prefixes[path] = key_of(label, argument + trees.spell(path))
        self.wrap(*rules.values())
        self._drafts = any(rule.may_fail for rule in self.inners[1:])

    def _route(self, tree: Tree, flat: list[Any]) -> list[str | None]:
        """The key of each leaf."""
        paths = trees.paths(tree)
        if self._function is None:
            return self._route_by_prefix(paths, flat)
        return [
            None
            if leaf is None
            else self._key_of(self._function(path, leaf), f"{self._argument}({path}, leaf)")
            for path, leaf in zip(paths, flat, strict=True)
        ]

    def _route_by_prefix(self, paths: list[trees.Path], flat: list[Any]) -> list[str | None]:
        keys, used = [], set()
        for path, leaf in zip(paths, flat, strict=True):
            found = [path[:n] for n in range(len(path) + 1) if path[:n] in self._prefixes]
            if not found and leaf is not None:
                raise ValueError(
                    f"{self._argument} has no entry for the leaf at "
                    f"{trees.spell(path) or 'the root'}; make it a prefix of the tree."
                )
            used.update(found)
            keys.append(self._prefixes[found[0]] if found else None)
        for prefix in self._prefixes:
            if prefix and prefix not in used:
                raise ValueError(
                    f"{self._argument}{trees.spell(prefix)} matches no leaf of the tree; remove it."
                )
        return keys

    def _split(self, leaves: Leaves) -> tuple[list[str | None], dict[str, Leaves]]:
        """The key of each leaf, and the leaves that each rule is to see."""
        tree, params = leaves.tree(), leaves.params
        judged = leaves.flat if params is None else trees.flatten(params)
        if len(judged) != len(leaves.flat):
            raise ValueError(
                f"params has {len(judged)} leaves but updates has {len(leaves.flat)}; "
                f"pass trees of the same structure."
            )
        keys = self._route(tree, judged)
        return keys, {
            key: Leaves(
                _only(tree, keys, key),
                None if params is None else _only(params, keys, key),
                leaves.inplace,
                leaves.extras,
                leaves.root,
            )
            for key in self._rules
        }

    def init(self, params: Tree) -> State:
        keys = self._route(params, trees.flatten(params))
        states = {key: rule.init(_only(params, keys, key)) for key, rule in self._rules.items()}
        return {self.name: {}, "inner": states}

    def check(self, leaves: Leaves, state: State) -> None:
        super().check(leaves, state)
        if set(state["inner"]) != set(self._rules):
            raise self._wrong_state(state)
        leaves.bind("auto")
        for key, part in self._split(leaves)[1].items():
            self._rules[key].check(part, state["inner"][key])

    def reshape(self, leaves: Leaves) -> None:
        keys, parts = self._split(leaves)
        for key, part in parts.items():
            self._rules[key].reshape(part)
        _merge(leaves, keys, parts)

    def apply(self, leaves: Leaves, state: State) -> State:
        # Binding the whole tree first separates leaves that share memory across the parts.
        leaves.bind("auto")
        work = leaves.draft() if self._drafts and leaves.inplace else leaves
        keys, parts = self._split(work)
        states = {k: self._rules[k].apply(part, state["inner"][k]) for k, part in parts.items()}
        _merge(work, keys, parts)
        if work is not leaves:
            leaves.commit(work)
        return {self.name: {}, "inner": states}


def _only(tree: Tree, keys: list[str | None], key: str) -> Tree:
    flat = trees.flatten(tree)
    return trees.rebuild(tree, [x if k == key else None for x, k in zip(flat, keys, strict=True)])


def _merge(leaves: Leaves, keys: list[str | None], parts: dict[str, Leaves]) -> None:
    leaves.replace([(leaves if k is None else parts[k]).flat[i] for i, k in enumerate(keys)])
