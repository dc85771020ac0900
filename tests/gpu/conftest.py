"""The tests of `make gpu`. In its dry run, Triton's interpreter stands in for the GPU."""

import pytest

from gradrail._targets.triton.compiler import is_interpreting
from tests.accelerator import pretend


@pytest.fixture(autouse=True)
def _a_device(monkeypatch):
    if is_interpreting():
        pretend(monkeypatch)
