"""The metrics in a state."""

from __future__ import annotations

from torch import Tensor

from gradrail._base.trees import State
from gradrail._rule.states import labelled_states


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
    for within, name, own in labelled_states(state, ""):
        prefix = within + name if labels else name
        uses[prefix] = uses.get(prefix, 0) + 1
        prefix = prefix if uses[prefix] == 1 else f"{prefix}_{uses[prefix]}"
        # Copies, because a logger may add into them and successive states share fields.
        found |= {
            f"{prefix}/{key}": x.detach().clone() for key, x in own[name].items() if key[0] != "_"
        }
    return found
