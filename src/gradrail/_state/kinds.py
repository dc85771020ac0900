"""Tells what a checkpoint is of, for the error when it is given to something else."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# The key that marks the checkpoint of a `gradrail.Optimizer`, in the state of some parameter.
OPTIMIZERS_VERSION = "shared/version"


def described(saved: Any) -> str | None:
    """A sentence that says what a checkpoint is and what loads it, if that can be told."""
    if not isinstance(saved, Mapping) or not saved:
        return None
    if is_of_a_state(saved):
        return (
            "It is from gradrail.state_dict or from the handle of attach. Load it with "
            "gradrail.load_state_dict(fresh_state, saved), or with that handle's load_state_dict."
        )
    if is_of_our_optimizer(saved):
        return (
            "It is from a gradrail.Optimizer. Load it with the load_state_dict of a "
            "gradrail.Optimizer(params, tx) that has the same tx."
        )
    if is_of_an_optimizer(saved):
        return _of_torchs(saved["param_groups"])
    if all(isinstance(value, Tensor) for value in saved.values()):
        return "It holds a model's weights. Load it with model.load_state_dict."
    inner = [key for key, x in saved.items() if is_of_an_optimizer(x) or is_of_a_state(x)]
    return f"It holds other checkpoints. Load saved[{inner[0]!r}] alone." if inner else None


def is_of_a_state(saved: Any) -> bool:
    return isinstance(saved, Mapping) and "version" in saved and "state" in saved


def is_of_an_optimizer(saved: Any) -> bool:
    """Whether it has the form of torch.optim's."""
    return isinstance(saved, Mapping) and "param_groups" in saved and "state" in saved


def is_of_our_optimizer(saved: Any) -> bool:
    entries = saved["state"].values() if is_of_an_optimizer(saved) else ()
    return any(isinstance(own, Mapping) and OPTIMIZERS_VERSION in own for own in entries)


def torch_classes(group: Mapping[str, Any]) -> list[type]:
    """The classes of torch.optim whose arguments account for the most of a group's keys."""
    sizes = {}
    for kind in vars(torch.optim).values():
        if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer):
            arguments = inspect.signature(kind).parameters.keys()
            if arguments <= group.keys():
                sizes[kind] = len(arguments)
    best = [kind for kind, size in sizes.items() if size == max(sizes.values())]
    # A class whose decay is always decoupled takes no argument for that, but records it.
    heirs = [kind for kind in sizes if kind not in best and issubclass(kind, tuple(best))]
    return heirs if heirs and group.get("decoupled_weight_decay") else best


def _own_class(group: Mapping[str, Any]) -> str | None:
    """Of our classes that torch lacks, the one that accounts for the most of a group's keys."""
    module = sys.modules.get("gradrail.optim")
    sizes = {}
    for name in [x for x in getattr(module, "__all__", ()) if not hasattr(torch.optim, x)]:
        arguments = inspect.signature(getattr(module, name)).parameters.values()
        # One that is off by default need not be in a group.
        options = {x.name for x in arguments if x.default is not None and x.default is not False}
        if options <= group.keys():
            sizes[name] = len(options)
    # Lion's few options are also among those of Adam.
    least = max((len(inspect.signature(x).parameters) for x in torch_classes(group)), default=0)
    return max([x for x in sizes if sizes[x] >= least], key=sizes.__getitem__, default=None)


def _of_torchs(groups: list[Mapping[str, Any]]) -> str:
    if groups and (own := _own_class(groups[0])):
        return f"Load it into gradrail.optim.{own}."
    names = [kind.__name__ for kind in torch_classes(groups[0])] if groups else []
    if not names:
        return (
            "It is from an optimizer in torch.optim's form. Load it into the class that saved it."
        )
    theirs = [f"torch.optim.{name}" for name in names]
    ours = [f"gradrail.optim.{x}" for x in names if hasattr(sys.modules.get("gradrail.optim"), x)]
    return (
        f"It is a checkpoint of {' or '.join(theirs)}. Load it into {' or '.join(ours + theirs)}."
    )
