"""Which backend serves a leaf. Only this and targets.py know which backends there are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradrail._backends import native
from gradrail._backends.accelerator import Accelerator
from gradrail._backends.native import Native
from gradrail._backends.per_leaf import PerLeaf
from gradrail._backends.triton import Triton
from gradrail._base.torch_internals import PLAIN_TYPES, allows_custom_backward, is_eager

# In order of preference. The last refuses nothing.
BACKENDS: list[type[PerLeaf]] = [Native, Accelerator, PerLeaf]


def _all() -> list[type[PerLeaf]]:
    # "auto" picks Triton for programs, in targets.py. Without one it has little of its own.
    return [*BACKENDS, Triton]


def check_backend(backend: str) -> str:
    names = ["auto", *(kind.name for kind in _all())]
    if backend not in names:
        raise ValueError(
            f"backend must be one of {', '.join(map(repr, names))}, but is {backend!r}."
        )
    return backend


def first_choice(backend: str = "auto") -> type[PerLeaf]:
    """The backend that is asked first. Only it is offered whole trees."""
    if backend == "auto":
        return BACKENDS[0]
    return next(kind for kind in _all() if kind.name == backend)


def runs_programs(backend: str = "auto") -> bool:
    """Whether, under a `backend=` argument, the CPU kernel is offered this call's stages."""
    return not native.MISSING and is_eager() and first_choice(backend) is Native


def runs_pure_programs(backend: str = "auto") -> bool:
    """As `runs_programs`, for those that write to new tensors, and so work under `torch.func`."""
    return not native.MISSING and allows_custom_backward() and first_choice(backend) is Native


def choose(leaf: Tensor) -> tuple[type[PerLeaf], str]:
    """The backend that "auto" picks for a leaf, and why."""
    reasons = []
    for kind in BACKENDS:
        refusal = kind.refusal(leaf, forced=False)
        if refusal is None:
            break
        reasons.append(f"not {kind.name}: {refusal}")
    return kind, "; ".join([kind.description, *reasons])


def take_all(leaves: list[Any], backend: str, writing: bool) -> tuple[PerLeaf, bool] | None:
    """Offers unchecked leaves to the first backend, and then to the one for the first leaf."""
    first = first_choice(backend)
    taken = first.take_all(leaves, writing)
    if taken or backend != "auto" or not (leaves and type(leaves[0]) in PLAIN_TYPES):
        return taken
    kind = choose(leaves[0])[0]
    return None if kind is first else kind.take_all(leaves, writing)


def are_known_writable(leaves: list[Any]) -> bool:
    """Whether some leaves can all be written in place, if a backend can tell that in one call."""
    return native.are_writable([leaf for leaf in leaves if leaf is not None])


def reads_on_host(backend: str) -> bool:
    """Whether, under a `backend=` argument, values on the CPU may become Python numbers."""
    return backend == "auto" or first_choice(backend).reads_on_host


def serve(leaf: Tensor, backend: str, name: Callable[[], str]) -> type[PerLeaf]:
    """The backend for a leaf under a `backend=` argument. `name` says which leaf, in an error."""
    if backend == "auto":
        return choose(leaf)[0]
    kind = first_choice(backend)
    refusal = kind.refusal(leaf, forced=True)
    if refusal:
        raise RuntimeError(
            f"backend={backend!r} cannot serve {name()}: {refusal}. Use backend='auto'."
        )
    return kind


def for_derivatives(group: PerLeaf, differentiable: bool) -> PerLeaf:
    """The group itself, or the reference backend where autograd must see the operations."""
    return PerLeaf(group.tensors) if differentiable else group
