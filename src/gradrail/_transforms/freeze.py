"""Leaves that do not move."""

from __future__ import annotations

from gradrail._base.trees import Path, State
from gradrail._core.labels import SELECTING, Labels, Mask, as_bool
from gradrail._core.stage import Run, Stage
from gradrail._core.transformation import factory
from gradrail._program.entries import leaf_set
from gradrail._tensors.leaves import Leaves
from gradrail._tracing.traced import Traced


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
    reshapes = only_drops = True

    def __init__(self, mask: Labels[bool]) -> None:
        self._mask = mask

    def init(self, params: Leaves) -> State:
        self._mask.warn_of_unused(params, SELECTING)
        return {self.name: {}}

    def labels(self) -> list[Labels[bool]]:
        return [self._mask]

    def passed_on(self, params: Leaves) -> Leaves:
        return params._part(_thawed(params, self._mask.of(params)))

    def trace(self, leaves: Traced, path: Path) -> None:
        self.fields_of(leaves.link.state_at(path))
        frozen = leaves.link.labels(self, self._mask, leaves.leaves)
        leaves.drop(leaf_set(index for index in frozen if frozen[index]))

    def plan(self, leaves: Leaves, state: State) -> Run:
        self.fields_of(state)
        frozen = self._mask.of(leaves)

        def run(leaves: Leaves) -> State:
            leaves._positions = kept = _thawed(leaves, self._mask.of(leaves, frozen))
            leaves._swap({i: leaves._present[i] for i in kept if i in leaves._present})
            return state

        run(leaves)
        return run


def _thawed(leaves: Leaves, frozen: dict[int, bool]) -> list[int]:
    return [index for index in leaves._routed() if not frozen.get(index)]
