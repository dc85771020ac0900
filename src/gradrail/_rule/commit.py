"""Hands the caller the results of a step on tensors, after every decision and every error."""

from __future__ import annotations

import torch

from gradrail._base import trees
from gradrail._base.trees import Path, State, Tree
from gradrail._program.entries import has
from gradrail._rule.context import Flow, Output
from gradrail._rule.eager import Eager
from gradrail._rule.patches import Patch
from gradrail._tensors import aliasing
from gradrail._tensors.applying import Parameters
from gradrail._tensors.grouping import Present
from gradrail._tensors.tensors import Tensors
from gradrail._tensors.writing import overwrite


def commit(
    context: Eager, flow: Flow, forms: Tensors, output: Output, parameters: Parameters | None
) -> tuple[Tree, State]:
    """The parameters or else the updates, and the next state. In place it overwrites the old ones.

    Args:
        forms: Tensors like the updates that there would be if nothing were withheld.
    """
    if parameters:
        patches = [patch for patch in context.patches if patch.path is None]
        alone = parameters.standing_alone([x.leaf for x in patches if context.overwrites()])
        patched = {patch.leaf: patch.applied(patch.leaf in alone) for patch in patches}
        tree = parameters.replaced(context.results | patched, context.overwrites())
    else:
        tree = _updates(context, flow, forms, output)
    state = _with_old_moments(context) if context.overwrites() else context.state
    return tree, _patched(context, state)


def _updates(context: Eager, flow: Flow, forms: Tensors, output: Output) -> Tree:
    given = context.call.tensors()
    targets = context.overwritable() if context.overwrites() else {}
    results = {}
    for index, leaf in context.results.items():
        # What a rule has returned must not be a tensor that anyone else holds.
        is_passed_on = leaf is given.tensors.get(index) and (
            index in targets or not has(context.seen, index)
        )
        results[index] = leaf.clone() if leaf in context.held and not is_passed_on else leaf
    results = overwrite(targets, results)
    if output == "updates":
        results |= _zeros(flow, forms, results, targets)
    updates = flow.updates.like(results)
    is_same = updates.origin is given.origin and all(
        x is y for x, y in zip(updates.flat(), given.flat(), strict=True)
    )
    return context.call.updates if is_same and context.call.inplace else updates.tree()


def _zeros(flow: Flow, forms: Tensors, results: Present, targets: Present) -> Present:
    """Those for the leaves that are known to be withheld."""
    cases = flow.presence.cases(forms.leaves)
    withheld = sum(case.leaves for case in cases if case.keep is False)
    return {
        index: form.zero_() if targets.get(index) is form else torch.zeros_like(form)
        for index, form in forms.tensors.items()
        if has(withheld, index) and index not in results
    }


def _with_old_moments(context: Eager) -> State:
    state = context.state
    for path in context.moments:
        tree = trees.at(state, path)
        olds = dict(enumerate(trees.flatten(context.state_at(path))))
        news = {index: x for index, x in enumerate(trees.flatten(tree)) if x is not olds[index]}
        flat = list({**olds, **overwrite(olds, news)}.values())
        state = trees.with_entry(state, path, trees.rebuild(tree, flat))
    return state


def _patched(context: Eager, state: State) -> State:
    by_path: dict[Path, list[Patch]] = {}
    for patch in context.patches:
        if patch.path is not None:
            by_path.setdefault(patch.path, []).append(patch)
    for path, patches in by_path.items():
        tree = trees.at(state, path)
        flat = trees.flatten(tree)
        for patch in patches:
            is_writable = not (patch.table.requires_grad or aliasing.is_unwritable(patch.table))
            flat[patch.leaf] = patch.applied(context.overwrites() and is_writable)
        state = trees.with_entry(state, path, trees.rebuild(tree, flat))
    return state
