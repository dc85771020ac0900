"""A rule that only watches, and says afterwards which leaves were behind a spike."""

from __future__ import annotations

from typing import Any

from gradrail._base import checks, trees
from gradrail._base.numbers import INF, where
from gradrail._base.trees import State, Tree
from gradrail._core import pairing
from gradrail._core.leaves import Leaves
from gradrail._core.metrics import states_in
from gradrail._core.rule import Rule, Values
from gradrail._core.transformation import factory

# The fields of a peak: its norm, its step and its leaves' norms. One is kept for the block of
# `window` steps that is under way, and one for that block and the last together.
_SHOWN = "_peak", "peak_step", "_leaves"
_OF_BLOCK = "_block_peak", "_block_step", "_block_leaves"


@factory
def monitor(window: int = 100, *, process_group: Any = None, backend: str = "auto") -> Rule:
    """Changes nothing, and keeps the largest recent norm, so that a sparse log misses no spike.

    Put it first in a chain, where it also sees the steps that are skipped. It shares its pass over
    the gradients with a guard and a global clip. `culprits` names the leaves behind the peak.

    Metrics: `norm`; `peak`, the largest norm of the last `window` steps or up to twice as many,
    with `inf` for a non-finite step; and `peak_step`, which counts from 0.

    Examples:
        >>> tx = gradrail.monitor()
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 500.0, 2.0):
        ...     _, state = tx.update([torch.tensor([norm])], state)
        >>> [float(gradrail.metrics(state)[f"monitor/{key}"]) for key in ("peak", "peak_step")]
        [500.0, 1.0]
    """
    window = checks.integer("window", window, 1)

    def init(params: Leaves) -> Values:
        nothing = 0.0, 0, params.full(0.0)
        peaks = dict(zip(_SHOWN + _OF_BLOCK, nothing * 2, strict=True))
        return {"norm": 0.0, "peak": 0.0, "_step": 0, "_block_end": window, **peaks}

    def apply(grads: Leaves, state: Values) -> tuple[Leaves, Values]:
        grads.is_finite("leaf")  # the global norm then follows without another pass
        norm, step, end = grads.norm(detach=True), state["_step"], state["_block_end"]
        changed = {"norm": norm, "_step": step + 1}
        size = where(norm < INF, norm, INF)
        begins = (size > 0) & (step >= end)
        tops_block = begins | (size > state["_block_peak"])
        tops_all = size > where(begins, state["_block_peak"], state["_peak"])
        leaves: Any = grads.norm("leaf", detach=True)
        checks.leaf_count(len(leaves), state["_leaves"].shape[-1])
        for shown, own, now in zip(_SHOWN, _OF_BLOCK, (size, step, leaves), strict=True):
            changed[shown] = where(tops_all, now, where(begins, state[own], state[shown]))
            changed[own] = where(tops_block, now, state[own])
        # A step of zeros does not use up the window.
        changed["_block_end"] = where(begins, step + window, end + (size == 0))
        return grads, {**changed, "peak": changed["_peak"]}

    return Rule(
        init,
        apply,
        process_group=process_group,
        backend=backend,
        fuse="static",
        needs_a_rate=True,
        watches=True,
        any_shard=True,
    )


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
