"""The CPU kernel's transcendental functions, against wider arithmetic."""

import mpmath
import pytest
import torch

from tests.core.test_rule import custom
from tests.support import assert_close, assert_same, once, tensor


def _spread(low, high):
    sizes = torch.logspace(low, high, 20_001, dtype=torch.float64)
    return torch.cat([sizes, -sizes, torch.linspace(-4, 4, 20_001, dtype=torch.float64)])


# The most units in the last place by which each may be off, and some entries to try.
FUNCTIONS = {
    "exp": (1, lambda x: x.exp(), _spread(-30, 1.9)),
    "log": (1, lambda x: x.log(), _spread(-37, 37).abs()),
    "log1p": (1, lambda x: x.log1p(), _spread(-30, 30).clamp(min=-0.999)),
    "expm1": (1, lambda x: x.expm1(), _spread(-30, 1.9)),
    "tanh": (1, lambda x: x.tanh(), _spread(-30, 30)),
    "atan2": (1, lambda x: torch.atan2(x, x * 0 - 0.75), _spread(-30, 30)),
    "sigmoid": (3, lambda x: x.sigmoid(), _spread(-30, 1.9)),
}


EXACTLY = {
    **{name: getattr(mpmath, name) for name in FUNCTIONS},
    "atan2": lambda x: mpmath.atan2(x, -0.75),
}


def through(function, entries):
    tx = custom(lambda grads, state: (function(grads), {}), fuse=True, backend="native")
    return once(tx, [entries.clone()])[0][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_right_to_its_last_place(name, dtype, simd):
    most, function, entries = FUNCTIONS[name]
    # The baseline loops call the C library, whose tanh may be off by a little over 2.
    most = 3 if simd == "baseline" else most
    entries = entries.to(dtype)[:: 1 if dtype == torch.float32 else 100]
    entries = entries[entries != 0]
    found = through(function, entries)
    exact = EXACTLY[name]
    with mpmath.workprec(100):
        if dtype == torch.float32:
            errors = (found.double() - function(entries.double())).abs()
        else:
            pairs = zip(found.tolist(), entries.tolist(), strict=True)
            errors = tensor([float(abs(y - exact(mpmath.mpf(x)))) for y, x in pairs], dtype)
    units = found.abs().nextafter(tensor(torch.inf, dtype)) - found.abs()
    assert (errors / units.double()).max() <= most + 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_has_torchs_special_values_wherever_they_lie(name, dtype, simd):
    function, info = FUNCTIONS[name][1], torch.finfo(dtype)
    sizes = tensor([0.0, info.tiny / 8, 1.0, 200.0, 1e30, torch.inf, torch.nan], dtype)
    entries = torch.cat([sizes, -sizes])
    found = through(function, entries.repeat(19)).view(19, -1)
    assert_close(found[0], function(entries), rtol=4 * info.eps, atol=info.tiny * info.eps)
    assert_same(found, found[0].expand_as(found))
