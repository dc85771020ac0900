from tests.processes import assert_passed, outcomes_of
from tests.triton.ranks import CHECKS, WORLD


def test_on_two_ranks(tmp_path):
    outcomes = outcomes_of("tests.triton.ranks", WORLD, tmp_path)
    for name in CHECKS:
        assert_passed(outcomes, name)
