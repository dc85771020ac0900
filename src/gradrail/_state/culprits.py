"""The leaves behind the peak that `monitor` has seen."""

from __future__ import annotations

from gradrail._base import trees
from gradrail._base.numbers import INF
from gradrail._base.trees import State, Tree
from gradrail._rule import pairing
from gradrail._rule.states import states_in


def culprits(state: State, params: Tree) -> list[tuple[str, float]]:
    """Each leaf's name and share of the squared norm at `monitor`'s peak, largest first.

    Leaves without a share are left out. At a non-finite peak, those that held NaN or inf share it
    equally. Under a `process_group` it lists this rank's leaves. It waits for the device.

    Args:
        state: Any state that holds a `monitor`'s. The first counts.
        params: The tree that `init` got. A name is its keys, joined by dots.

    Examples:
        >>> tx, grads = gradrail.monitor(), {"body": torch.ones(1), "head": {"bias": torch.ones(3)}}
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> [(name, round(share, 2)) for name, share in gradrail.culprits(state, grads)]
        [('head.bias', 0.75), ('body', 0.25)]
    """
    own = next((node for name, node in states_in(state) if name == "monitor"), None)
    if own is None:
        raise ValueError("this state has no monitor; put gradrail.monitor() first in the chain.")
    fields = own["monitor"]
    paths = trees.paths(pairing.as_recorded(params, "params", pairing.record_in(own)))
    if fields["_leaves"].shape != (len(paths),):
        raise ValueError(
            f"params has {len(paths)} leaves but the monitor has norms of shape "
            f"{tuple(fields['_leaves'].shape)}; pass the tree that init got and, after vmap, the "
            f"state of one task."
        )
    peak, norms = fields["_peak"].item(), fields["_leaves"].tolist()
    if peak < INF:
        shares = [(norm / peak) ** 2 if peak else 0.0 for norm in norms]
    else:
        bad = [not norm < INF for norm in norms]
        shares = [flag / max(sum(bad), 1) for flag in bad]
    found = [(trees.dotted(path), x) for path, x in zip(paths, shares, strict=True) if x > 0]
    return sorted(found, key=lambda pair: -pair[1])
