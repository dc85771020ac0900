"""SOAP, beside the implementation in pytorch_optimizer."""

import pytest
import pytorch_optimizer
import torch

import gradrail
from tests.core.test_random_chains import tensors_of
from tests.support import NAN, assert_close, assert_same, copy

# Each Gram matrix has full rank from the first step, so that its eigenvectors are unique.
SHAPES = [(5, 5), (4, 3, 2), (6,), (3, 2, 2, 2), (4, 30)]
OPTIONS = {"lr": 0.05, "betas": (0.9, 0.8), "weight_decay": 0.3, "precondition_frequency": 3}


def drawn(seed, dtype=torch.float64, shapes=SHAPES):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes]


def trained(make, dtype=torch.float64, steps=11):
    params = list(map(torch.nn.Parameter, drawn(100, dtype)))
    optimizer = make(params)
    for step in range(steps):
        for param, grad in zip(params, drawn(step, dtype), strict=True):
            param.grad = grad
        optimizer.step()
    return [param.detach() for param in params]


def oracle(params, **options):
    return pytorch_optimizer.SOAP(params, max_precondition_dim=10, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("options", [{}, OPTIONS, {"precondition_frequency": 1, "eps": 0.1}])
def test_the_class_matches_the_oracle(options, dtype):
    found = trained(lambda x: gradrail.optim.SOAP(x, max_precond_dim=10, **options), dtype)
    # The oracle takes each QR in float32.
    assert_close(found, trained(lambda x: oracle(x, **options), dtype), rtol=0, atol=3e-5)


def test_the_factory_matches_the_oracle(way, inplace):
    tx, params = gradrail.soap(**OPTIONS, max_precond_dim=10, backend=way), drawn(100)
    state = tx.init(params)
    for step in range(11):
        params, state = tx.step(params, drawn(step), state, inplace=inplace)
    assert_close(params, trained(lambda x: oracle(x, **OPTIONS)), rtol=0, atol=1e-5)


def test_it_streams():
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.soap())
    assert gradrail.backend_report(drawn(0), tx)["fusion"].startswith("fused")


def test_a_leaf_that_joins_late_has_its_own_first_step_and_period(backend):
    tx = gradrail.soap(**OPTIONS, max_precond_dim=10, backend=backend)
    params = drawn(100)
    state = tx.init(params)
    for step in range(-2, 11):
        grads = drawn(abs(step))
        tx_grads = [x if step >= 0 or index == 0 else None for index, x in enumerate(grads)]
        params, state = tx.step(params, tx_grads, state)
    assert_close(params[1:], trained(lambda x: oracle(x, **OPTIONS))[1:], rtol=0, atol=1e-5)


def test_a_failed_eigendecomposition_names_its_leaf_and_writes_nothing(way):
    """The leaves take several batches, and the last has the fault."""
    shapes = [(4, 300_000)] * 3 + [(40, 40)]
    params = dict(zip("abcd", drawn(0, torch.float32, shapes), strict=True))
    grads = dict(zip("abcd", drawn(1, torch.float32, shapes), strict=True))
    grads["d"][3, 3] = NAN
    tx = gradrail.soap(backend=way)
    state = tx.init(params)
    before = copy([params, grads, tensors_of(state)])
    with pytest.raises(torch.linalg.LinAlgError, match=r"for grads\['d'\].*skip_nonfinite"):
        tx.step(params, grads, state)
    assert_same([params, grads, tensors_of(state)], before)


def test_derivatives_are_exact_while_the_bases_do_not_depend_on_the_gradients():
    first, tx = drawn(0, shapes=SHAPES[:3]), gradrail.soap(**OPTIONS)

    def stepped(*grads):
        params, state = first, tx.init(first)
        for given in (first, list(grads), [grad.sin() for grad in grads]):
            params, state = tx.step(params, given, state, inplace=False)
        return tuple(params)

    grads = [grad.requires_grad_() for grad in drawn(1, shapes=SHAPES[:3])]
    assert torch.autograd.gradcheck(stepped, grads, fast_mode=True)


def test_a_step_under_autocast_is_the_same():
    def make(params):
        return gradrail.optim.SOAP(params, **OPTIONS)

    with torch.autocast("cpu", torch.bfloat16):
        found = trained(make, torch.float32, steps=5)
    assert_same(found, trained(make, torch.float32, steps=5))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precondition_frequency": 0}, "precondition_frequency must be"),
        ({"max_precond_dim": 1.5}, "max_precond_dim must be"),
        ({"betas": 0.9}, "betas must be a pair"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gradrail.soap(**options)
