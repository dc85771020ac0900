"""Leaves out the cases that would only repeat another's route."""

import pytest

from tests.conformance.subjects import FURTHER, PARTS, WITHIN_OPTIMIZERS

# These differ from "auto" and "per_leaf" only in their primitives.
SIMILAR_BACKENDS = "native", "foreach", "fallback"
# Triton's interpreter is slow, and what surrounds a kernel is the same for every factory.
# So two go through every test, and the others only through those of the kernel's own work.
WHOLLY_ON_TRITON = "adamw", "clip_by_param_norm"
ON_TRITON = ["test_backends_and_modes_agree_with_float64"]
CLIPPERS_ON_TRITON = [*ON_TRITON, "test_the_top_of_the_range_does_not_overflow"]
CLIPPERS_ON_TRITON += ["test_none_leaves_may_come_and_go"]


def case_of(item):
    is_ours = item.path.name in ("test_contract.py", "test_transforms.py")
    return item.callspec.params if is_ours and hasattr(item, "callspec") else {}


def is_on_triton(case):
    return "triton" in (case.get("backend"), case.get("way"))


def repeats_another(item):
    case = case_of(item)
    name = case.get("name")
    if name is None or name in WHOLLY_ON_TRITON:
        return False
    if is_on_triton(case):
        tests = ON_TRITON if name in PARTS else CLIPPERS_ON_TRITON
        is_usual = item.originalname in tests and case.get("inplace", True)
        return name in WITHIN_OPTIMIZERS or not is_usual
    is_similar = item.path.name == "test_contract.py" and case.get("backend") in SIMILAR_BACKENDS
    return is_similar and name in FURTHER


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items):
    # This comes before the thinning, which must keep each pair among the cases that will run.
    items[:] = [item for item in items if not repeats_another(item)]
    yield
