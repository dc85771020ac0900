import pytest
import torch

import gradrail
from tests.support import DTYPES, FLOAT8, INF, NAN, assert_same, doubles, once, run, tensor


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"bound": 2}, [-2, -2, 0.5, 2, 2, NAN]),
        ({"bound": 0}, [0, 0, 0, 0, 0, NAN]),
        ({"bound": INF}, [-INF, -3, 0.5, 3, INF, NAN]),
        ({"min": -1}, [-1, -1, 0.5, 3, INF, NAN]),
        ({"max": -1}, [-INF, -3, -1, -1, -1, NAN]),
        ({"min": 1, "max": tensor(2.0)}, [1, 1, 1, 2, 2, NAN]),
    ],
)
def test_entries_are_clamped_and_nan_stays(backend, inplace, dtype, arguments, expected):
    grad = tensor([-INF, -3, 0.5, 3, INF, NAN], dtype)
    result, _ = once(gradrail.clip_by_value(**arguments, backend=backend), grad, inplace)
    assert_same(result, tensor(expected, dtype))


def test_a_bound_beyond_the_dtype_leaves_finite_entries_alone(backend, inplace):
    grad = tensor([65504, -1, INF], torch.float16)
    result, _ = once(gradrail.clip_by_value(1e5, backend=backend), grad, inplace)
    assert result.tolist() == [65504, -1, 65504]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, *FLOAT8])
@pytest.mark.parametrize("bound", [0.3, 0.25, 1.9999, 3e-3, 1e-7, 1e-41, 100.1])
@pytest.mark.parametrize("wrap", [float, lambda value: tensor(value, torch.float64)])
@pytest.mark.parametrize("backend", ["auto", "foreach", "per_leaf"])
def test_a_bound_rounds_inward_to_the_nearest_value(backend, dtype, bound, wrap):
    bits = torch.arange(2 ** (8 * dtype.itemsize)).to(
        torch.uint8 if dtype in FLOAT8 else torch.int16
    )
    values = doubles(bits.view(dtype))
    nearest = values[values <= bound].max().item()
    grad = tensor([200.0, -200.0]).to(dtype)
    result, _ = once(gradrail.clip_by_value(wrap(bound), backend=backend), grad)
    assert doubles(result).tolist() == [nearest, -nearest]


def test_the_parts_of_a_complex_entry_are_clamped_separately(inplace):
    result, _ = once(gradrail.clip_by_value(1.0), torch.tensor([3 - 0.5j, -0.25 + 9j]), inplace)
    assert result.tolist() == [1 - 0.5j, -0.25 + 1j]


def test_bounds_follow_schedules_and_must_stay_in_order(backend):
    tx = gradrail.clip_by_value(min=lambda step: step - 1.0, max=0.5, backend=backend)
    outputs, state = run(tx, tensor([0.0]), [tensor([-9.0])] * 2)
    assert [output.item() for output in outputs] == [-1, 0]
    with pytest.raises(ValueError, match="min must not be greater than max"):
        tx.update(tensor([0.0]), state)


def test_a_range_without_zero_is_refused_for_a_sparse_leaf():
    with pytest.raises(ValueError, match=r"updates\[0\] is sparse"):
        once(gradrail.clip_by_value(min=1.0), [tensor([0.0, 2.0]).to_sparse()])


@pytest.mark.parametrize("dtype", DTYPES)
def test_only_the_bad_entries_are_zeroed(backend, inplace, dtype):
    steps = [[tensor([NAN, 6e4, -INF], dtype), tensor([1.0])], [tensor([1, 2, 3], dtype), None]]
    outputs, state = run(gradrail.zero_nonfinite(backend=backend), steps[0], steps, inplace)
    assert_same(outputs, [[tensor([0, 6e4, 0], dtype), tensor([1.0])], steps[1]])
    assert gradrail.metrics(state) == {
        "zero_nonfinite/zeroed": False,
        "zero_nonfinite/zeroed_steps": 1,
    }


def test_a_complex_entry_with_one_bad_part_is_zeroed_whole():
    result, _ = once(gradrail.zero_nonfinite(), torch.tensor([complex(1, NAN), 2j]))
    assert result.tolist() == [0, 2j]
