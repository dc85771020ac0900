import pytest

from tests.core.test_random_chains import check_in_mixed_dtypes, check_on_a_device
from tests.core.test_random_rules import check
from tests.rules import Case
from tests.triton.device import DEVICE, in_triton, sent

# Many of the chains make no sense, and some have nothing that a program can hold.
pytestmark = pytest.mark.filterwarnings("ignore:(?!the Triton kernels):UserWarning")


def affordable_seeds(first, count):
    """The interpreter takes seconds for each, so it gets a third of those that a GPU gets."""
    return range(first, first + count, 3 if DEVICE == "cpu" else 1)


@pytest.mark.parametrize("seed", affordable_seeds(0, 40))
def test_the_kernels_equal_the_rules(seed):
    check_on_a_device(seed, in_triton(is_certain=False), sent)


@pytest.mark.parametrize("seed", affordable_seeds(80, 12))
def test_a_first_step_equals_the_rules_in_any_mix_of_dtypes(seed):
    check_in_mixed_dtypes(seed, in_triton(is_certain=False), sent)


@pytest.mark.parametrize("seed", affordable_seeds(0, 12))
def test_a_users_rules_equal_the_reference(seed):
    check(Case(seed), [(in_triton(is_certain=False), True)], sent)
