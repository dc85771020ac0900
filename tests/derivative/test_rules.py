"""The reverse rule of each operation, against finite differences in float64."""

import contextlib

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import gradrail
from gradrail._program.operations import OPERATIONS
from gradrail._targets import native
from tests.core.test_rule import custom
from tests.support import INF, assert_close, once, rule_by_rule, tensor

# Each has two operands between 0.5 and 1.5, of which it must use the first.
OF_BOTH = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "pow": lambda a, b: a**b,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clamp_min": lambda a, b: torch.clamp(a, min=b),
    "clamp_max": lambda a, b: torch.clamp(a, max=b),
    "clamp": lambda a, b: torch.clamp(a, b * 0.9, b * 1.1),
    "where": lambda a, b: torch.where(a > 1, a * a, b),
    "neg": lambda a, b: -a * b,
    "abs": lambda a, b: (a - b).abs(),
    "sign": lambda a, b: (a - b).sign() * a,
    "sqrt": lambda a, b: (a * b).sqrt(),
    "exp": lambda a, b: (a * b).exp(),
    "log": lambda a, b: (a * b).log(),
    "tanh": lambda a, b: (a * b).tanh(),
    "log1p": lambda a, b: (a * b).log1p(),
    "expm1": lambda a, b: (a * b).expm1(),
    "sigmoid": lambda a, b: (a * b).sigmoid(),
    "relu": lambda a, b: (a - b).relu() * a,
    "reciprocal": lambda a, b: (a * b).reciprocal(),
    "atan2": torch.atan2,
}
OF_VALUES = {
    "remainder": lambda a, b: (a * 7) % b,
    "log2": lambda a, b: (a * b).log2(),
    "cos": lambda a, b: (a * b).cos(),
    "floor": lambda a, b: (a * 3).floor() * b,
    "ceil": lambda a, b: (a * 3).ceil() * b,
    "trunc": lambda a, b: (a * 3).trunc() * b,
    "copy": lambda a, b: (a * b).clone().reshape(-1, 1).squeeze(1),
    "sum": lambda a, b: a.sum() * b,
    "mean": lambda a, b: (a * b).mean(),
    "amax": lambda a, b: (a * b).max(),
    "amin": lambda a, b: (a * b).amin(0),
    "square and reciprocal": lambda a, b: a.square() * b.reciprocal(),
    # torch derives these
    "sort": lambda a, b: (a * b).sort().values,
    "an index": lambda a, b: (a * a)[1] * b,
    "gather": lambda a, b: (a * a).gather(0, torch.tensor([2, 0, 2])) * b,
}
# Those that only a program has, through what makes them.
CLIPS = {
    "hold": lambda x: gradrail.clip_by_value(min=x * 0.8, max=x * 1.2),
    "scale": lambda x: gradrail.clip_by_global_norm(x),
    "fill": lambda x: custom(lambda g, s: (g.zeros() + x, {}), fuse=True),
    "narrow": lambda x: gradrail.chain(gradrail.scale(x), gradrail.clip_by_leaf_norm(0.5)),
}


def leaves():
    return [(torch.rand(shape, dtype=torch.float64) + 0.5) for shape in [(2, 2), (2,), ()]]


def check(function, *inputs):
    """To second order. Only a batched backward pass runs as torch operations."""
    inputs = [x.clone().requires_grad_() for x in inputs]
    assert gradcheck(function, inputs, fast_mode=True)
    assert gradgradcheck(function, inputs, fast_mode=True)


def of_a_rule(apply, **options):
    tx = custom(lambda g, s, params: (apply(g, params), {}), needs=["params"], fuse=True, **options)
    return lambda *flat: tuple(once(tx, list(flat[:3]), False, list(flat[3:]))[0])


def test_every_operation_has_a_loop_and_a_test_of_its_slopes():
    assert OPERATIONS.keys() <= set(native._kernels.operations()[1].split())
    with_slopes = {name for name, row in OPERATIONS.items() if row.has_history}
    # Only low_precision has a change, and it refuses derivatives.
    assert with_slopes - {*OF_BOTH, *OF_VALUES, *CLIPS} == {"change"}


def test_the_slope_of_atan2_at_the_origin_is_zero_as_in_torch(in_the_kernel):
    grad = torch.zeros(1, requires_grad=True)
    tx = custom(lambda g, state: (torch.atan2(g, g.abs()) + g, {}), fuse=True)
    once(tx, grad, inplace=False)[0].backward()
    assert grad.grad == 1


@pytest.mark.parametrize("name", OF_BOTH)
def test_on_entries(in_the_kernel, name):
    check(of_a_rule(OF_BOTH[name]), *leaves(), *leaves())


@pytest.mark.parametrize("name", ["sub", "div", "pow", "maximum", "where"])
@pytest.mark.parametrize("per", ["tree", "leaf", "unit"])
def test_on_entries_and_a_single_value(in_the_kernel, name, per):
    def apply(grads, params):
        single = params.mean(per=per)
        return OF_BOTH[name](grads, single) + OF_BOTH[name](single, grads) * grads

    check(of_a_rule(apply), *leaves(), *leaves())


@pytest.mark.parametrize("name", [*OF_BOTH, *OF_VALUES])
def test_on_single_values(in_the_kernel, name):
    def apply(grads, params):
        operation, means = (OF_BOTH | OF_VALUES)[name], grads.mean(per="leaf")
        return grads * operation(means, params.mean(per="leaf")) + operation(means, params.mean())

    check(of_a_rule(apply), *leaves(), *leaves())


@pytest.mark.parametrize("name", CLIPS)
def test_in_a_clip(in_the_kernel, name):
    def function(x, *grads):
        return tuple(once(CLIPS[name](x), list(grads), False)[0])

    check(function, tensor(1.0, torch.float64), *leaves())


@pytest.mark.parametrize("kind", ["sum", "mean", "max", 0.5, 1.0, 2.0, 3.0, INF])
@pytest.mark.parametrize("per", ["tree", "leaf", "unit"])
def test_a_reduction_of_computed_entries(in_the_kernel, kind, per):
    def apply(grads, params):
        entries = grads * 0.3 + params * params * -0.7
        reduce = getattr(entries, kind) if isinstance(kind, str) else entries.norm
        return grads * reduce(per=per)

    p = 2.0 if isinstance(kind, str) else kind
    check(of_a_rule(apply, norm_type=p), *leaves(), *leaves())


AT_A_KINK = {
    "sqrt": lambda a, b: (a * b).sqrt(),
    "abs": lambda a, b: (a - b).abs(),
    "pow": lambda a, b: a ** (b * 2),
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "clamp": lambda a, b: torch.clamp(a, b, b + 1) + torch.clamp(a, max=b),
    "max": lambda a, b: b * a.max(),
    "norm": lambda a, b: b * (a - b).norm("leaf"),
}


@pytest.mark.parametrize("name", AT_A_KINK)
def test_zeros_and_ties_get_what_torchs_operations_give_them(in_the_kernel, name):
    def slopes():
        inputs = [tensor([0.0, 1.0, 1.0], torch.float64).requires_grad_() for _ in range(2)]
        results = of_a_rule(AT_A_KINK[name])(inputs[0], None, None, inputs[1], None, None)
        first = torch.autograd.grad((results[0] + 1).square().sum(), inputs, create_graph=True)
        return first, torch.autograd.grad(sum(x.sum() for x in first), inputs)

    ours = slopes()
    with rule_by_rule():
        expected = slopes()
    assert all(x.isfinite().all() for x in ours[0] + ours[1])
    # torch's own second derivative of a power is NaN at 0.
    assert_close(*((x[0] if name == "pow" else x) for x in (ours, expected)))


@pytest.mark.parametrize("route", [contextlib.nullcontext, rule_by_rule])
def test_at_its_bound_a_clamp_passes_on_the_whole_slope_with_any_torch(route):
    a, b = (tensor([0.0, 1.0], torch.float64).requires_grad_() for _ in range(2))
    rule = of_a_rule(lambda a, b: a.clamp(0.0, 1.0) + 2 * a.clamp(min=b))
    with route():
        slopes = torch.autograd.grad(rule(a, None, None, b, None, None)[0].sum(), [a, b])
    assert [x.tolist() for x in slopes] == [[3, 3], [0, 0]]
