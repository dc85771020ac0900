"""Leaves that do not move."""

from __future__ import annotations

from gradrail._base.trees import Path, State
from gradrail._program.entries import LeafSet, leaf_set
from gradrail._rule.context import Context, Flow
from gradrail._rule.labels import SELECTING, Labels, Mask, as_bool
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import factory
from gradrail._tensors.tensors import Tensors


@factory
def freeze(mask: Mask = True) -> Stage:
    """Makes the updates of the masked leaves `None`, so that they neither move nor decay.

    In the rest of a `gradrail.chain` they count in no norm and get no moments.

    Args:
        mask: What to freeze, as in `masked`.

    Examples:
        >>> tx = gradrail.chain(gradrail.freeze({"body": True, "head": False}), gradrail.sgd(0.5))
        >>> params = {"body": torch.tensor(1.0), "head": torch.tensor(1.0)}
        >>> grads = {"body": torch.tensor(1.0), "head": torch.tensor(1.0)}
        >>> tx.step(params, grads, tx.init(params))[0]
        {'body': tensor(1.), 'head': tensor(0.5000)}
    """
    return Freeze(Labels(mask, "mask", as_bool))


class Freeze(Stage):
    def __init__(self, mask: Labels[bool]) -> None:
        self._mask = mask

    def init(self, params: Tensors, notes: Notes) -> State:
        self._mask.warn_of_unused(params, SELECTING)
        return {self.name: {}}

    def labels(self) -> list[Labels[bool]]:
        return [self._mask]

    def passed_on(self, params: Tensors) -> Tensors:
        return params.part(_thawed(self._mask.of(params)))

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        context.fields_at((*path, self.name))
        updates = flow.updates.part(_thawed(context.labels(self, self._mask, flow.updates)))
        return flow.with_updates(
            updates, flow.presence.part(updates.leaves, context.call.has_group)
        )


def _thawed(frozen: dict[int, bool]) -> LeafSet:
    return ~leaf_set(index for index in frozen if frozen[index])
