from tests.processes import assert_passed_on_ranks
from tests.triton.ranks import CHECKS, WORLD


def test_on_two_ranks(tmp_path):
    assert_passed_on_ranks("tests.triton.ranks", CHECKS, WORLD, tmp_path)
