"""Leaves out the cases that would only repeat another's route."""

import collections

from tests.conformance.subjects import FACTORIES, FURTHER, PARTS

# These differ from "auto" and "per_leaf" only in their primitives.
SIMILAR_BACKENDS = "native", "foreach", "fallback"
# Between them these have each kind of state and of reduction. They meet every combination.
TYPICAL = "accumulate", "adamw", "chain", "clip_by_leaf_ema", "clip_by_param_norm", "sgd"
# Triton's interpreter is slow, and what surrounds a kernel is the same for every factory.
# So the others go through only the tests of the kernel's own work.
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
    if name is None or name in TYPICAL:
        return False
    if is_on_triton(case):
        return item.originalname not in (ON_TRITON if name in PARTS else CLIPPERS_ON_TRITON)
    is_similar = item.path.name == "test_contract.py" and case.get("backend") in SIMILAR_BACKENDS
    return name in FURTHER and is_similar


def in_the_other_mode(items):
    """Half of the cases of a test that also varies the backend and the kind of input.

    The modes alternate like the squares of a chessboard. So a factory still meets each kind of
    input on each backend, and each backend in each mode.
    """
    seen = collections.defaultdict(list)
    for item in items:
        case = case_of(item)
        if "inplace" not in case or len(case) < 4:
            continue
        if case["name"] in TYPICAL and not is_on_triton(case):
            continue
        square = list(FACTORIES).index(case["name"])
        for axis in case.keys() & {"backend", "way", "dtype", "kind", "empty"}:
            values = seen[item.originalname, axis]
            if case[axis] not in values:
                values.append(case[axis])
            square += values.index(case[axis])
        if square % 2 == case["inplace"]:
            yield item


def pytest_collection_modifyitems(items):
    kept = [item for item in items if not repeats_another(item)]
    left_out = set(in_the_other_mode(kept))
    items[:] = [item for item in kept if item not in left_out]
