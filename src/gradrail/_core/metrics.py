"""The metrics in a state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from gradrail._base.trees import State
from gradrail._core.declaration import DECLARED, declared, stored_name
from gradrail._core.stage import FACTORIES


def owner_of(node: Any) -> str | None:
    """The name of the factory whose state `node` is, if it is one of ours."""
    if not isinstance(node, dict):
        return None
    if DECLARED in node:
        return declared(node, "owner")[0]
    for key, fields in node.items():
        named = key in FACTORIES and isinstance(fields, dict)
        # A single word may as well be a label, or a key in another library's state.
        named = named and ("_" in key or "_step" in fields or "inner" in node)
        if named and all(isinstance(field, Tensor) for field in fields.values()):
            return str(key)
    return None


def fields_by_leaf(state: State) -> set[tuple[str, str]]:
    """The factory's name and the key of each field with a value for each leaf."""
    return {
        (name, stored_name(x)) for name, own in states_in(state) for x in declared(own, "by_leaf")
    }


def states_in(node: Any) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each state of ours within any nesting of states, with its factory's name."""
    for _, name, own in _labelled_states(node, ""):
        yield name, own


def _labelled_states(node: Any, within: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    owner = owner_of(node)
    if owner is None:
        children = node.values() if isinstance(node, Mapping) else node
        for child in children if isinstance(node, (Mapping, list, tuple)) else ():
            yield from _labelled_states(child, within)
        return
    yield within, owner, node
    if owner == "partition":
        for label, child in node["inner"].items():
            yield from _labelled_states(child, f"{within}{label}/")
    else:
        yield from _labelled_states(node.get("inner"), within)


def metrics(state: State, *, labels: bool = False) -> dict[str, Tensor]:
    """The metrics of every gradrail transformation in a state, however it is nested.

    They were found during `update`, so this reads no gradient and does not wait for the device.
    Keys are `factory/metric`; each factory's docstring lists its own. A second use of a factory is
    `factory_2/metric`, and so on. On a skipped step, what a guard wraps keeps its last values.

    Args:
        state: Any nesting of states.
        labels: Start the keys inside a `partition` with their label, as in `head/factory/metric`.

    Returns:
        Detached 0-d tensors (with a leading axis for each `vmap` that returned the state).

    Examples:
        >>> tx = gradrail.chain(gradrail.clip_by_global_norm(1.0), torchopt.sgd(0.1))
        >>> grads = [torch.tensor([3.0, 4.0])]
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> gradrail.metrics(state)["clip_by_global_norm/norm"]
        tensor(5.)
    """
    found: dict[str, Tensor] = {}
    uses: dict[str, int] = {}
    for within, name, own in _labelled_states(state, ""):
        prefix = within + name if labels else name
        uses[prefix] = uses.get(prefix, 0) + 1
        prefix = prefix if uses[prefix] == 1 else f"{prefix}_{uses[prefix]}"
        # Copies, because a logger may add into them and successive states share fields.
        found |= {
            f"{prefix}/{key}": x.detach().clone() for key, x in own[name].items() if key[0] != "_"
        }
    return found
