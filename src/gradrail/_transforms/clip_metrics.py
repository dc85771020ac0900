"""The metrics that the clippers share."""

from __future__ import annotations

from typing import Any

from gradrail.toolkit import Shrunk, Values

# The first state of any clipper, of one that scales, and of one that also knows the global norm.
CLAMPING = {"clipped": False, "clipped_steps": 0, "_step": 0}
SCALING = {"scale": 1.0, **CLAMPING}
MEASURING = {"norm": 0.0, **SCALING}


def report(state: Values, shrunk: Shrunk) -> Values:
    """The next `MEASURING`, from what `shrink_to_` returned. Schedules count only finite steps."""
    norm, scale, clipped, finite = shrunk
    return {
        "norm": norm,
        "scale": scale,
        "clipped": clipped,
        "clipped_steps": state["clipped_steps"] + clipped,
        "_step": state["_step"] + finite,
    }


def report_scaling(state: Values, shrunk: Any) -> Values:
    """The next `SCALING`."""
    return {name: value for name, value in report(state, shrunk).items() if name in SCALING}
