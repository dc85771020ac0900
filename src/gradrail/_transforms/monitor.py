"""A rule that only watches, and says afterwards which leaves were behind a spike."""

from __future__ import annotations

from typing import Any

from gradrail import toolkit
from gradrail.toolkit import INF, Leaves, Rule, Values, factory, where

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
    window = toolkit.integer("window", window, 1)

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
        toolkit.leaf_count(len(leaves), state["_leaves"].shape[-1])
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
