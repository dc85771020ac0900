"""Interleaved timing, and peak memory."""

import ctypes
import gc
import os
import platform
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

ROUNDS = 15
BURST_SECONDS = float(os.environ.get("GRADRAIL_BURST_SECONDS", 0.015))


class Contender(NamedTuple):
    """`call` is timed. `reset` runs before every call, so that each sees the same gradients."""

    call: Callable[[], object]
    reset: Callable[[], object] = lambda: None


def steady_the_allocator() -> None:
    """Keeps glibc from returning freed memory, or which contender pays for page faults is luck."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def race(
    contenders: dict[str, Contender], rounds: int = ROUNDS, in_lockstep: bool = False
) -> dict[str, float]:
    """The median seconds of a call of each contender.

    They take turns in short bursts, in random order, so that a slow spell of the machine hits
    them all. A first burst, in which they compile and warm up, is thrown away.

    Args:
        in_lockstep: Whether other processes must make the same calls in the same order.
    """
    medians: dict[str, list[float]] = {name: [] for name in contenders}
    order = random.Random(0 if in_lockstep else None)
    gc.collect()
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), len(contenders)):
            medians[name].append(_burst(contenders[name], 0 if in_lockstep else BURST_SECONDS))
    return {name: statistics.median(times[1:]) for name, times in medians.items()}


def _burst(contender: Contender, seconds: float) -> float:
    call, reset = contender
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while not times or time.perf_counter() < deadline:
        reset()
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
        del result
    return statistics.median(times)


def peak_extra_bytes(contender: Contender, calls: int = 2) -> int | None:
    """How far the last call raises the resident memory, whoever allocates it. It needs glibc."""
    if platform.libc_ver()[0] != "glibc":
        return None
    for _ in range(calls):  # the first one pages in code
        contender.reset()
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _status("VmRSS")
        contender.call()
    return max(_status("VmHWM") - before, 0)


def _status(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])
