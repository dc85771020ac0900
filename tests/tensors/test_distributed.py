import pytest

from tests.processes import assert_passed_on_ranks
from tests.tensors.ranks import CHECKS, WORLD


@pytest.mark.slow
def test_on_four_ranks(tmp_path):
    assert_passed_on_ranks("tests.tensors.ranks", CHECKS, WORLD, tmp_path)
