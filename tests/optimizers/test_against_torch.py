"""Long runs beside torch.optim, with gradients that come and go."""

import contextlib

import pytest
import torch
from torch import optim

import gradrail
from tests.support import assert_close, copy, doubles, run

PAIRS = {
    "sgd": (gradrail.sgd, optim.SGD, {"lr": 0.01}),
    "momentum": (gradrail.sgd, optim.SGD, {"lr": 0.01, "momentum": 0.9, "weight_decay": 0.1}),
    "nesterov": (gradrail.sgd, optim.SGD, {"lr": 0.01, "momentum": 0.8, "nesterov": True}),
    "dampened": (
        gradrail.sgd,
        optim.SGD,
        {"lr": 1e-3, "momentum": 0.9, "dampening": 0.5, "weight_decay": 2.0, "maximize": True},
    ),
    "amsgrad": (
        gradrail.adam,
        optim.Adam,
        {"betas": (0.5, 0.6), "weight_decay": 0.3, "amsgrad": True, "decoupled_weight_decay": True},
    ),
    "ascending": (gradrail.adamw, optim.AdamW, {"amsgrad": True, "maximize": True}),
    "centered": (gradrail.rmsprop, optim.RMSprop, {"centered": True, "maximize": True}),
    "adam's defaults": (gradrail.adam, optim.Adam, {}),
    "adam": (gradrail.adam, optim.Adam, {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.3}),
    "adamw's defaults": (gradrail.adamw, optim.AdamW, {}),
    "adamw": (gradrail.adamw, optim.AdamW, {"lr": 0.01, "betas": (0.0, 0.9), "weight_decay": 0.3}),
    "rmsprop's defaults": (gradrail.rmsprop, optim.RMSprop, {}),
    "rmsprop": (
        gradrail.rmsprop,
        optim.RMSprop,
        {"lr": 1e-3, "alpha": 0.8, "eps": 0.01, "weight_decay": 0.1, "momentum": 0.7},
    ),
}
DECAYED = {"lr": 0.02, "weight_decay": 0.1, "maximize": True}
BETAS = {"betas": (0.5, 0.9), "eps": 0.01, **DECAYED}
for peer, options in [
    (optim.Adafactor, {**DECAYED, "lr": 0.3, "beta2_decay": -0.5, "eps": (1.5, 0.9), "d": 1.1}),
    (optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.1, **DECAYED}),
    (optim.Adadelta, {"rho": 0.5, "eps": 0.01, **DECAYED}),
    (optim.Adamax, BETAS),
    (optim.NAdam, {"momentum_decay": 0.3, "decoupled_weight_decay": True, **BETAS}),
    (optim.RAdam, {"decoupled_weight_decay": True, **BETAS}),
]:
    made = getattr(gradrail, peer.__name__.lower())
    PAIRS[made.__name__] = made, peer, options
    PAIRS[f"{made.__name__}'s defaults"] = made, peer, {}


@contextlib.contextmanager
def set_default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def side_by_side(tx, make, params, inplace, steps=100):
    """Where both end. A gradient depends on its parameter, so errors could add up."""
    theirs, state = copy(params), tx.init(params)
    optimizer = make(theirs)
    for step in range(steps):
        noise = [
            torch.randn_like(x) if (step + i) % (i + 3) else None for i, x in enumerate(params)
        ]
        for param, term in zip(theirs, noise, strict=True):
            param.grad = None if term is None else param + term
        optimizer.step()
        grads = [None if x is None else p + x for p, x in zip(params, noise, strict=True)]
        params, state = tx.step(params, grads, state, inplace=inplace)
    return params, theirs


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(torch.float64, 1e-11), (torch.complex128, 1e-11), (torch.float32, 3e-5)],
)
@pytest.mark.parametrize("name", PAIRS)
def test_it_follows_torch(name, inplace, dtype, tolerance):
    ours, theirs, options = PAIRS[name]
    params = [torch.randn(shape, dtype=dtype) for shape in [(37, 3), (5,), (), (2, 3, 4)]]
    if theirs is optim.Adafactor and dtype.is_complex:
        with pytest.raises(TypeError, match=r"params\[0\] is complex"):
            ours(**options).init(params)
        return
    with set_default_dtype(dtype.to_real()):  # in which torch's NAdam keeps a product
        results = side_by_side(ours(**options), lambda x: theirs(x, **options), params, inplace)
    assert_close(*results, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float64, 1e-17), (torch.float32, 1e-8)])
def test_adafactors_floor_is_the_precision_of_the_dtype(dtype, size):
    theirs = [torch.ones(shape, dtype=dtype) for shape in [(3, 4), (5,)]]
    ours, tx = copy(theirs), gradrail.adafactor(1.0)
    for param in theirs:
        param.grad = torch.randn_like(param) * size
    tx.step(ours, [param.grad.clone() for param in theirs], tx.init(ours))
    optim.Adafactor(theirs, 1.0).step()
    assert_close(ours, theirs)


def test_adafactor_keeps_rows_and_columns_only():
    entries = gradrail.state_dict(gradrail.adafactor().init([torch.zeros(30, 20)]))["state"]
    sizes = [x.numel() for path, x in entries.items() if "moments" in path and torch.is_tensor(x)]
    assert sorted(sizes) == [20, 30]


def test_centered_rmsprop_stays_finite_on_a_steady_gradient(inplace):
    tx, grads = gradrail.scale_by_rms(0.5, 0.25, centered=True), [torch.rand(1000) + 1]
    updates = run(tx, grads, [grads] * 40, inplace)[0][-1]
    assert_close(updates, [grads[0] / 0.25], rtol=0.01, atol=0)


MUON = [
    {},
    {"lr": 0.02, "momentum": 0.5, "nesterov": False, "ns_steps": 3, "weight_decay": 0.0},
    {"lr": 0.01, "adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0), "eps": 9.0},
]


def beside_torchs_muon(options, inplace):
    params = [torch.randn(shape, dtype=torch.float64) for shape in [(12, 5), (4, 9), (1, 3)]]
    start, make = copy(params), lambda x: optim.Muon(x, **options)
    results = side_by_side(gradrail.muon(**options), make, params, inplace, steps=200)
    return [torch.cat([(a - b).flatten() for a, b in zip(x, start, strict=True)]) for x in results]


@pytest.mark.slow  # the CPU multiplies torch's bf16 matrices slowly
@pytest.mark.parametrize("options", MUON)
def test_muon_follows_torch_as_closely_as_torchs_bf16_allows(options, inplace):
    ours, theirs = beside_torchs_muon(options, inplace)
    assert (ours - theirs).norm() < 0.03 * theirs.norm()


@pytest.mark.parametrize("options", MUON)
def test_muon_equals_torch_where_that_keeps_float64(monkeypatch, options):
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    assert_close(*beside_torchs_muon(options, inplace=True), rtol=1e-9, atol=1e-9)


def test_muon_takes_a_kernel_as_the_matrix_of_its_filters():
    kernel, tx = torch.randn(6, 2, 3, 3), gradrail.muon()
    results = [tx.update(x.clone(), tx.init(x), x)[0] for x in (kernel, kernel.flatten(1))]
    assert_close(results[0].flatten(1), results[1])


@pytest.mark.parametrize("name", ["momentum", "adamw's defaults"])
def test_a_sparse_gradient_counts_as_dense(name, inplace):
    ours, theirs, options = PAIRS[name]
    param, tx = torch.randn(5, 2), ours(**options)
    other, state = param.clone(), tx.init(param)
    optimizer = theirs([other], **options)
    for row in (0, 3, 3, 1):
        grad = torch.sparse_coo_tensor([[row, row]], torch.randn(2, 2), (5, 2))
        other.grad = grad.to_dense()
        optimizer.step()
        param, state = tx.step(param, grad, state, inplace=inplace)
    assert_close(param, other)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["momentum", "adamw", "rmsprop", "adafactor"])
@pytest.mark.parametrize("wrap", ["alone", "partition", "accumulate"])
def test_half_precision_is_computed_in_float32_and_rounded_once(name, route, inplace, dtype, wrap):
    ours, theirs, options = PAIRS[name]
    tx = ours(**{**options, "lr": 0.3}, backend=route)
    if wrap != "alone":
        tx = gradrail.partition({0: tx}, 0) if wrap == "partition" else gradrail.accumulate(tx, 1)
    clip = gradrail.clip_by_global_norm(1.0 if wrap != "accumulate" else torch.inf, backend=route)
    tx, param = gradrail.chain(clip, tx), torch.randn(500).to(dtype)
    wide, state = doubles(param), tx.init(param)
    optimizer, differing = theirs([wide], **{**options, "lr": 0.3}), 0
    for grad in torch.randn(10, 500).to(dtype):
        wide.copy_(param)
        wide.grad = doubles(grad) / (doubles(grad).norm() if wrap != "accumulate" else 1)
        optimizer.step()
        param, state = tx.step(param, grad, state, inplace=inplace)
        differing += (param != wide.to(dtype)).sum()
    # Only where float32's own error crosses a tie. A second rounding would change hundreds.
    assert differing < 25
