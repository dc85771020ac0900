import pytest

from tests.processes import assert_passed, outcomes_of
from tests.tensors.ranks import CHECKS, WORLD


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    return outcomes_of("tests.tensors.ranks", WORLD, tmp_path_factory.mktemp("ranks"))


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize("name", CHECKS)
@pytest.mark.slow
def test_on_four_ranks(outcomes, name):
    assert_passed(outcomes, name)
