"""The one transformation type."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeAlias

import torchopt.base

if TYPE_CHECKING:
    from collections.abc import Callable

Tree: TypeAlias = Any
State: TypeAlias = Any
Pair: TypeAlias = "tuple[Callable[..., State], Callable[..., tuple[Tree, State]]]"


class GradientTransformation(torchopt.base.GradientTransformation):
    """A pair of pure functions, accepted wherever torchopt accepts its own.

    `init(params)` returns a state, and `update(updates, state, *, params=None, inplace=True)`
    returns the new updates and the new state. Both take any optree pytree; `None` leaves pass
    through.

    With `inplace=False` nothing that was passed in is written to. With `inplace=True` the updates
    are overwritten, except for leaves where that is unsafe (autograd history, shared memory,
    inference tensors, anything under `torch.func`), which come back as new tensors.

    Examples:
        >>> init, update = gradrail.clip_by_value(1.0)
        >>> update([torch.tensor([0.5, 3.0])], init([torch.zeros(2)]))[0]
        [tensor([0.5000, 1.0000])]
    """

    __slots__ = ()

    def chain(self, next: Pair) -> GradientTransformation:  # type: ignore[override]
        """Returns `gradrail.chain(self, next)`."""
        from gradrail._core.chain import chain  # chain builds on this type

        return chain(self, next)

    def __repr__(self) -> str:
        owner = getattr(self.update, "__self__", None)
        return super().__repr__() if owner is None else repr(owner)
