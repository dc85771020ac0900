import pytest

from tests.low_precision.ranks import CHECKS, WORLD
from tests.processes import assert_passed, outcomes_of


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_of("tests.low_precision.ranks", WORLD, tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("low precision ranks")
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_on_four_ranks(outcomes, name):
    assert_passed(outcomes, name)
