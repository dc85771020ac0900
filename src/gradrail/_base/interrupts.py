"""Holds Ctrl-C back while a step is half written."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

from torch.compiler import is_compiling


def uninterrupted() -> contextlib.AbstractContextManager[None]:
    """A first Ctrl-C takes effect at the end. A second does at once, in case the step has hung."""
    if is_compiling() or threading.current_thread() is not threading.main_thread():
        return contextlib.nullcontext()
    return _deferring()


@contextlib.contextmanager
def _deferring() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler):
        yield
        return
    caught: list[Any] = []

    def note(*arguments: Any) -> None:
        signal.signal(signal.SIGINT, handler)
        caught.append(arguments)

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        for arguments in caught:
            handler(*arguments)
