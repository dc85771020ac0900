"""With the options of Transformers' Adafactor, ours gives its numbers."""

import pytest
import torch
from transformers.optimization import Adafactor

import gradrail
from tests.optim.test_checkpoints import by_distributed_checkpoint, by_pickle, by_state_dict
from tests.optim.twins import advance, outcome, params_of
from tests.support import NAN, assert_close, assert_same

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)

FINE_TUNING = {"lr": 0.1, "scale_parameter": False, "relative_step": False, "warmup_init": False}
WITH_MOMENTUM = FINE_TUNING | {"beta1": 0.8, "weight_decay": 0.3}
OPTIONS = [
    FINE_TUNING,
    WITH_MOMENTUM,
    {"lr": None, "relative_step": True, "weight_decay": 0.3},
    {"warmup_init": True, "scale_parameter": False},
    {"lr": 0.05, "relative_step": False, "eps": (0.1, 2.0), "weight_decay": 0.1},
    {"clip_threshold": 0.5},
    {"decay_rate": -0.3, "beta1": 0.0},
]


def parameters(dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    shapes = [(5, 3), (2, 4), (4,), (2, 3, 4), ()]
    return [torch.nn.Parameter(torch.randn(x, generator=generator).to(dtype)) for x in shapes]


def trained(optimizer):
    advance(optimizer, range(9))
    return params_of(optimizer)


@pytest.mark.parametrize("options", OPTIONS)
def test_the_class_and_the_factory_give_its_numbers(options, backend):
    ours = [
        gradrail.optim.Adafactor(parameters(), **options),
        gradrail.Optimizer(parameters(), gradrail.adafactor(**options, backend=backend)),
    ]
    expected = trained(Adafactor(parameters(), **options))
    assert_close([*map(trained, ours)], [expected] * 2, rtol=1e-11, atol=1e-11)


def test_groups_differ_in_them_and_one_without_any_gets_torchs_numbers():
    own = [WITH_MOMENTUM, WITH_MOMENTUM | {"beta1": 0.3, "lr": 0.2}, FINE_TUNING, {}]
    cuts = [slice(2), slice(2, 3), slice(3, 4), slice(4, 5)]
    params = parameters()
    groups = [{"params": params[cut], **x} for cut, x in zip(cuts, own, strict=True)]
    found = trained(gradrail.optim.Adafactor(groups))
    for cut, options in zip(cuts, own, strict=True):
        peer = Adafactor if options else torch.optim.Adafactor
        expected = trained(peer(parameters(), **options))
        assert_close(found[cut], expected[cut], rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("scale", [0.0, 1e-14, 1.0, 1e6])
def test_idle_rows_and_columns_in_float32(scale):
    grad = torch.tensor([[1.0, 0.0, 2.0], [0.0, 0.0, 0.0], [3.0, 0.0, -1.0]]) * scale
    found = []
    for kind, dtype in [(gradrail.optim.Adafactor, torch.float32), (Adafactor, torch.float64)]:
        params = [torch.ones(shape, dtype=dtype, requires_grad=True) for shape in [(3, 3), (3,)]]
        params[0].grad, params[1].grad = grad.to(dtype, copy=True), grad[0].to(dtype, copy=True)
        kind(params, **FINE_TUNING).step()
        found.append([param.float() for param in params])
    assert_close(*found)


@pytest.mark.parametrize("carry", [by_state_dict, by_distributed_checkpoint, by_pickle])
def test_a_guarded_run_in_bf16_skips_and_resumes_bit_for_bit(carry, tmp_path):
    def made(params):
        return gradrail.optim.Adafactor(
            params, **WITH_MOMENTUM, skip_nonfinite=True, moments=torch.bfloat16
        )

    unbroken, first = (made(parameters(torch.bfloat16)) for _ in "ab")
    advance(unbroken, range(8))
    advance(first, [NAN, *range(4), NAN])
    second = made(params_of(first))
    second = carry(first, second, tmp_path) or second
    advance(second, range(4, 8))
    assert_same(outcome(second), outcome(unbroken))


def test_the_slopes_of_its_numbers_are_those_of_finite_differences():
    def stepped(lr, beta1, clip_threshold, decay_rate):
        numbers = {"beta1": beta1, "clip_threshold": clip_threshold, "decay_rate": decay_rate}
        tx = gradrail.adafactor(lr, weight_decay=0.1, relative_step=False, **numbers)
        params = [param.detach() for param in parameters()]
        state = tx.init(params)
        for step in range(3):
            params, state = tx.step(
                params, [(x + step).sin() for x in params], state, inplace=False
            )
        return tuple(params)

    given = [torch.tensor(x).double().requires_grad_() for x in (0.1, 0.5, 0.7, -0.6)]
    assert torch.autograd.gradcheck(stepped, given, fast_mode=True)


@pytest.mark.parametrize("make", [gradrail.adafactor, gradrail.optim.Adafactor])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lr": None, "relative_step": False}, ValueError, "needs an lr"),
        ({"relative_step": False, "warmup_init": True}, ValueError, "has no warmup_init"),
        ({"scale_parameter": "no"}, TypeError, "scale_parameter must be a bool"),
        ({"beta1": 1.5}, ValueError, "beta1 must be"),
        ({"clip_threshold": 0.0}, ValueError, "clip_threshold must be"),
        ({"decay_rate": 0.8}, ValueError, "decay_rate must be"),
    ],
)
def test_mistakes_are_named(make, options, error, message):
    params = [parameters()] if isinstance(make, type) else []
    with pytest.raises(error, match=message):
        make(*params, **options)
