"""Work on only the rows that a sparse gradient lists."""

from __future__ import annotations

from functools import partial

from gradrail._base.trees import Path, State
from gradrail._combinators.accumulate import Accumulate
from gradrail._rule.context import Context, Flow
from gradrail._rule.foreign import Foreign
from gradrail._rule.leaves import not_lazy
from gradrail._rule.notes import Notes
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import Pair, factory, stage_of
from gradrail._tensors.tensors import Tensors


@factory
def lazy(inner: Pair) -> Stage:
    """Runs `inner` on only the rows that a sparse gradient lists.

    The other rows keep their weights and their moments, and the update is sparse too. A count of
    steps belongs to the leaf, and not to the row. A dense gradient lists all its rows. See
    [Sparse gradients](sparse.md).

    Args:
        inner: Any of gradrail's elementwise transformations, or your own.

    Examples:
        >>> tx = gradrail.lazy(gradrail.adamw(0.1, weight_decay=1.0))
        >>> table = torch.ones(3, 1)
        >>> gradient = torch.tensor([[0.0], [5.0], [0.0]]).to_sparse(1)
        >>> tx.step(table, gradient, tx.init(table))[0].flatten()
        tensor([1.0000, 0.8000, 1.0000])
    """
    return Lazy(stage_of(inner, "inner"))


class Lazy(Stage):
    is_lazy = True

    def __init__(self, inner: Stage) -> None:
        for stage in inner.walk():
            _require_fit(stage)
        self.inners = (inner,)
        self.settings = inner.settings

    def init(self, params: Tensors, notes: Notes) -> State:
        return {self.name: {}, "inner": self.inners[0].init(params, notes)}

    def passed_on(self, params: Tensors) -> Tensors:
        return self.inners[0].passed_on_by_members(params)

    def apply(self, context: Context, flow: Flow, path: Path) -> Flow:
        context.fields_at((*path, self.name))
        return context.lazily(flow, partial(context.run, self.inners[0].row((*path, "inner"))))


def _require_fit(stage: Stage) -> None:
    if stage.needs_all_rows:
        raise not_lazy(stage.name, "it needs all the rows of a leaf")
    if isinstance(stage, Foreign):
        raise not_lazy(repr(stage), "gradrail cannot tell which rows of its state are whose")
    if isinstance(stage, Accumulate):
        raise ValueError(
            "lazy cannot hold accumulate, since a group lists more rows than one micro-batch; "
            "write accumulate(lazy(inner), every)."
        )
