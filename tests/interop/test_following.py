"""The state follows each parameter, whatever happens to it or to the others."""

from functools import partial

import pytest
import torch

import gradrail
from gradrail import accumulate, chain
from tests.interop.either import attached, either, ours, step, zeros
from tests.interop.test_attach import BATCHES, fit, guarded
from tests.interop.test_optimizer import saved_and_loaded
from tests.support import assert_close, assert_same, mlp, tensor


def in_pairs(end):
    return accumulate(end, 2)


def by_average(end):
    return chain(gradrail.clip_by_leaf_ema(2.0, warmup=1, max_norm=99.0), end)


def with_momentum(end):
    return chain(gradrail.trace(0.5), end)


def named(named, **params):
    return list(params.items()) if named else list(params.values())


@either
@pytest.mark.parametrize("has_names", [False, True])
def test_a_parameter_appended_to_the_first_group_gets_a_buffer_of_its_own(make, has_names):
    a, b, c = zeros(), zeros(), zeros()
    groups = [{"params": named(has_names, a=a)}, {"params": named(has_names, b=b)}]
    optimizer, _ = make(groups, in_pairs)
    step(optimizer, {a: 2.0, b: 20.0})
    optimizer.param_groups[0]["params"].append(c)
    optimizer.param_groups[0].get("param_names", []).append("c")
    step(optimizer, {a: 4.0, b: 40.0, c: 600.0})
    assert [a, b, c] == [-3, -30, -300]


@either
@pytest.mark.parametrize(
    ("tx", "moved"), [(in_pairs, -30), (by_average, -20 - 40), (with_momentum, -20 - 50)]
)
@pytest.mark.parametrize("change", ["removed", "reversed", "reshaped"])
def test_a_parameter_keeps_its_state_whatever_happens_to_another(make, tx, moved, change):
    a, b = zeros(1), zeros()
    optimizer, _ = make([a, b], tx)
    step(optimizer, {a: [2.0], b: 20.0})
    grads = {b: 40.0}
    if change == "reshaped":
        a.grad, a.data, grads[a] = None, torch.zeros(2), [30.0, 40.0]
    else:
        optimizer.param_groups[0]["params"] = [b] if change == "removed" else [b, a]
    step(optimizer, grads)
    assert b == moved
    if change == "reshaped":
        assert_close(a, tensor([-30.0, -40.0]) / (2 if tx is in_pairs else 1))


@either
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_model_cast_in_mid_group_goes_on_and_resumes(make, dtype):
    def start():
        model = torch.nn.Linear(1, 1)
        model.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.zeros(1)})
        return model, *make(model.parameters(), in_pairs)

    model, optimizer, handle = start()
    step(optimizer, {model.weight: [[2.0]], model.bias: [20.0]})
    before = saved_and_loaded(handle.state_dict())
    model.to(dtype)
    runs = [(model, optimizer)]
    for saved in (before, saved_and_loaded(handle.state_dict())):
        other, its_optimizer, its_handle = start()
        other.to(dtype)
        its_handle.load_state_dict(saved)
        runs.append((other, its_optimizer))
    for each, its_optimizer in runs:
        step(its_optimizer, {each.weight: [[4.0]]})
        assert_same([each.weight, each.bias], [tensor([[-3]], dtype), tensor([-10], dtype)])


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_a_buffer_comes_back_in_the_dtype_of_the_gradient():
    weight, other = zeros(dtype=torch.bfloat16), zeros()
    weight.grad_dtype = torch.float32
    optimizer, _ = attached([weight, other], in_pairs)
    weight.grad = tensor(4.0)
    optimizer.step()
    step(optimizer, {other: 1.0})
    assert weight == -2


def test_a_model_that_was_on_the_meta_device_starts_afresh():
    with torch.device("meta"):
        weight = zeros(1)
    optimizer, _ = attached([weight], in_pairs)
    torch.utils.swap_tensors(weight, zeros(1))
    for grad in (2.0, 4.0):
        step(optimizer, {weight: [grad]})
    assert weight == -3


@either
@pytest.mark.parametrize(
    ("tx", "moved"), [(in_pairs, [-3, -30]), (by_average, [-4, -40]), (with_momentum, [-5, -50])]
)
def test_a_checkpoint_goes_by_name(make, tx, moved):
    a, b = zeros(), zeros()
    optimizer, handle = make([("a", a), ("b", b)], tx)
    step(optimizer, {a: 2.0, b: 20.0})
    saved, a, b = saved_and_loaded(handle.state_dict()), zeros(), zeros()
    with pytest.raises(ValueError, match="does not fit"):
        make([("a", a), ("c", b)], tx)[1].load_state_dict(saved)
    optimizer, handle = make([("b", b), ("a", a)], tx)
    handle.load_state_dict(saved)
    step(optimizer, {a: 4.0, b: 40.0})
    assert [a, b] == moved
    assert optimizer.param_groups[0]["param_names"] == ["b", "a"]


@either
def test_a_checkpoint_loads_into_a_model_that_is_wrapped_otherwise(make):
    a, b = zeros(), zeros()
    optimizer, handle = make([("module._orig_mod.a", a)], in_pairs)
    step(optimizer, {a: 2.0})
    optimizer, other = make([("a", b)], in_pairs)
    other.load_state_dict(handle.state_dict())
    step(optimizer, {b: 4.0})
    assert b == -3


def test_model_names_the_parameters_for_masks_messages_and_culprits():
    model, outside = torch.compile(mlp(), backend="eager"), zeros()
    optimizer = torch.optim.SGD([*model.parameters(), outside], 1.0)
    frozen = gradrail.freeze(lambda path, leaf: path[0].startswith("0."))
    tx = chain(gradrail.monitor(), frozen, gradrail.skip_nonfinite(max_consecutive=0))
    handle = gradrail.attach(optimizer, tx, model=model)
    first, last = list(model.parameters())[1::2]
    before = first.clone()
    step(optimizer, {first: [1.0] * 8, outside: 1.0})
    assert torch.equal(first, before)
    assert [name for name, _ in handle.culprits()] == ["0.bias", "4"]
    with pytest.raises(RuntimeError, match=r"grads\['2.bias'\]"):
        step(optimizer, {last: [torch.nan, 0.0]})


def test_the_handle_keeps_what_fits_unless_strict():
    def start(tx):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return model, optimizer, gradrail.attach(optimizer, tx)

    clip = gradrail.clip_by_quantile()
    (model, optimizer, handle), new = start(clip), start(guarded(1e9).chain(clip))
    fit(model, optimizer, BATCHES[:3])
    new[0].load_state_dict(model.state_dict())
    with pytest.warns(UserWarning, match="skip_nonfinite starts afresh"):
        new[2].load_state_dict(handle.state_dict(), strict=False)
    assert_same(fit(*new[:2], BATCHES[3:]), fit(model, optimizer, BATCHES[3:]))


def with_a_parents_step(params, tx):
    class Subclass(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    optimizer = Subclass(params, 1.0)
    return optimizer, gradrail.attach(optimizer, tx(gradrail.chain()))


LAZY = {
    "a vector": gradrail.clip_by_leaf_ema(warmup=0, max_norm=9.0).chain,
    "a moment": gradrail.trace(0.5).chain,
    "a buffer": lambda end: gradrail.accumulate(end, 2),
    "a mask": gradrail.masked(gradrail.trace(0.5), lambda path, leaf: "1." in path[0]).chain,
}


@pytest.mark.parametrize("make", [attached, with_a_parents_step, ours])
@pytest.mark.parametrize("name", LAZY)
def test_a_lazy_layers_state_starts_when_the_layer_does(backend, make, name):
    def trained(layers):
        model = torch.nn.ModuleList(layers)
        optimizer, handle = make(model.named_parameters(), LAZY[name])
        handle.state_dict()
        for used in [1, 1, 2, 2, 2, 2]:
            optimizer.zero_grad()
            for layer in model[:used]:
                if torch.nn.parameter.is_lazy(layer.weight):
                    layer(torch.ones(2))
                    torch.nn.init.zeros_(layer.weight)
            optimizer.step(partial(backward, model[:used]))
        return list(model.parameters())

    def backward(layers):
        sum(layer(tensor([3.0, 4.0])) for layer in layers).backward()

    eager = [torch.nn.Linear(2, 1, bias=False) for _ in range(2)]
    for layer in eager:
        torch.nn.init.zeros_(layer.weight)
    found = trained([torch.nn.LazyLinear(1, bias=False) for _ in range(2)])
    assert_same(found, trained(eager))
    assert all((weight < -1).all() for weight in found)


def test_a_checkpoint_for_a_layer_that_is_still_lazy_is_refused():
    saved = gradrail.Optimizer(torch.nn.Linear(2, 1).parameters(), gradrail.adam()).state_dict()
    optimizer = gradrail.Optimizer(torch.nn.LazyLinear(1).parameters(), gradrail.adam())
    with pytest.raises(ValueError, match="load the model's state_dict first"):
        optimizer.load_state_dict(saved)
