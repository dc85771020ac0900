import pytest

from gradrail._derivative import node


@pytest.fixture
def in_the_kernel(taken, monkeypatch):
    """Fails unless a node has been made, and if any backward pass has left the kernel."""
    monkeypatch.setattr(node, "in_torch", lambda *args: pytest.fail("it ran as torch operations"))
    yield taken
    assert taken["evaluations"] > 1
