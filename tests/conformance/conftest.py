"""Leaves out the cases that would only repeat another's route."""

import torch

from tests.conformance.subjects import FURTHER, PARTS

# These differ from "auto" and "per_leaf" only in their primitives.
SIMILAR_BACKENDS = "native", "foreach", "fallback"
# Triton's interpreter is slow. It runs most optimizers only for their values, and the rest of the
# contract in place and in float32. tests/triton has other dtypes.
ON_TRITON = "test_backends_and_modes_agree_with_float64", "test_a_checkpoint_resumes_bit_for_bit"
FOR_VALUES = {*PARTS} - {"adamw", "sgd"}


def repeats_another(item):
    case = getattr(getattr(item, "callspec", None), "params", {})
    if item.path.name != "test_contract.py":
        return False
    if "triton" not in (case.get("backend"), case.get("way")):
        return case.get("name") in FURTHER and case.get("backend") in SIMILAR_BACKENDS
    is_usual = case.get("inplace", True) and case.get("dtype") != torch.float64
    if case["name"] in FOR_VALUES:
        return not (is_usual and item.originalname in ON_TRITON)
    return not (is_usual or item.originalname in ON_TRITON)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not repeats_another(item)]
