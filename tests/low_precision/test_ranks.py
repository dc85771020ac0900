import pytest

from tests.low_precision.ranks import CHECKS, WORLD
from tests.processes import assert_passed_on_ranks


@pytest.mark.slow
def test_on_four_ranks(tmp_path):
    assert_passed_on_ranks("tests.low_precision.ranks", CHECKS, WORLD, tmp_path)
