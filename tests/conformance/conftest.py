"""Leaves out the cases that would only repeat another's route."""

from tests.conformance.subjects import FURTHER

# These differ from "auto" and "per_leaf" only in their primitives.
SIMILAR_BACKENDS = "native", "foreach", "fallback"
# Triton's interpreter is slow, so it runs the further formulas only for their values.
ON_TRITON = "test_backends_and_modes_agree_with_float64", "test_a_checkpoint_resumes_bit_for_bit"


def repeats_another(item):
    case = getattr(getattr(item, "callspec", None), "params", {})
    if case.get("name") not in FURTHER or item.path.name != "test_contract.py":
        return False
    if "triton" in (case.get("backend"), case.get("way")):
        return item.originalname not in ON_TRITON or case.get("inplace") is False
    return case.get("backend") in SIMILAR_BACKENDS


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not repeats_another(item)]
