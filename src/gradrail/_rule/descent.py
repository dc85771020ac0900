"""Refuses a chain that would certainly move a leaf uphill, or whose guard comes too late."""

from __future__ import annotations

from typing import Any

from torch.compiler import is_compiling

from gradrail._base import trees
from gradrail._base.trees import State, Tree
from gradrail._rule.stage import Stage
from gradrail._tensors.tensors import Tensors


def require_descent(stage: Stage, params: Tensors) -> None:
    """That each leaf may be turned downhill, as under an optimizer it must."""
    if stage.surely_descends():
        return
    climbing, is_any_rated = _survey(stage, params)
    if climbing and is_any_rated:
        raise _left_out(params.name(climbing[0]))
    if climbing:
        raise ValueError(
            f"no rule turns the gradient of {params.name(climbing[0])} downhill, so a step would "
            f"ascend. Add a rate, as with gradrail.scale_by_learning_rate(lr), or end the chain "
            f"with an optimizer."
        )


class PartialRates:
    """Refuses a `step` in which a rate reaches some leaves, and certainly not others."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._structure: Any = None
        self._climbing: set[trees.Path] = set()

    def check(self, params: Tree, grads: Tree) -> None:
        # torch.compile runs this once anyway, and cannot keep a structure.
        structure = None if is_compiling() else trees.structure(params)
        climbing = self._climbing
        if structure is None or structure != self._structure:
            indices, is_any_rated = _survey(self._stage, Tensors.of(params, "params"))
            paths = trees.paths(params)
            climbing = {paths[index] for index in indices if is_any_rated}
        if structure is not None:
            self._structure, self._climbing = structure, climbing
        pairs = zip(trees.paths(grads), trees.flatten(grads), strict=True) if climbing else ()
        for path in [path for path, grad in pairs if path in climbing and grad is not None]:
            raise _left_out(f"params{trees.spell(path)}")


def require_guards_first(top: Stage, params: Tensors, state: State) -> None:
    """That no guard comes after moments that no earlier guard protects."""
    members = [stage for _, stage in top.members()]
    if not any(stage.skips for stage in top.walk()) or members[0].skips:
        return
    guarded: set[int] = set()
    exposed: dict[int, str] = {}
    for stage, leaves, path in top.reach(params):
        for earlier in [
            exposed[index] for index in leaves.tensors if stage.skips and index in exposed
        ]:
            raise ValueError(
                f"{stage.name}() comes after {earlier}, whose moments a bad step has spoiled by "
                f"then; put the guard first in the chain."
            )
        guarded.update(leaves.tensors if stage.skips else ())
        if stage.has_moments(trees.at(state, path), leaves):
            name = stage.name or "another library's transformation"
            exposed |= {index: name for index in leaves.tensors if index not in guarded}


def _survey(stage: Stage, params: Tensors) -> tuple[list[int], bool]:
    """The leaves that meet nothing which may stop or turn them, and whether any meets a rate."""
    climbing = set(params.tensors)
    is_any_rated = False
    for inner, seen, _ in stage.reach(params):
        passed = () if inner.may_descend() else inner.passed_on(seen).tensors
        climbing -= set(seen.tensors) - set(passed)
        is_any_rated |= inner.has_a_rate() and len(seen.tensors) > 0
    return sorted(climbing), is_any_rated


def _left_out(name: str) -> ValueError:
    return ValueError(
        f"some leaves, such as {name}, pass no optimizer, so a step would add their gradients and "
        f"they would ascend. To keep them still use gradrail.freeze, and to give them an optimizer "
        f"of their own gradrail.partition."
    )
