"""`attach` and `Optimizer` on an accelerator's route: no wait, and a step that can be replayed."""

import functools

import optree
import pytest
import torch
import torchopt
from torch import optim

import gradrail
from tests.accelerator import Graph, NoWaiting, pretending
from tests.interop.test_attach import (
    BATCHES,
    check_under_a_grad_scaler,
    fit,
    fit_with_torchs_clip,
    groups,
    guarded,
)
from tests.support import INF, NAN, assert_close, assert_same, copy, mlp, tensor

FUSED = {
    name: functools.partial(make, lr=0.05, weight_decay=0.1, fused=True, **more)
    for name, (make, more) in {
        "AdamW": (optim.AdamW, {}),
        "Adam": (optim.Adam, {"amsgrad": True, "maximize": True}),
        "SGD": (optim.SGD, {"momentum": 0.9}),
        "Adagrad": (optim.Adagrad, {}),
    }.items()
}
DIRTY = [BATCHES[0] * NAN, *BATCHES[:3], BATCHES[0] * INF, *BATCHES[3:]]


def attached(make, tx, dtype=torch.float32):
    model = mlp(dtype)
    optimizer = make(groups(model))
    return model, optimizer, gradrail.attach(optimizer, tx)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("closure", [False, True])
def test_a_fused_optimizer_clips_and_skips_without_a_wait(accelerator, name, closure):
    def result(batches):
        model, optimizer, _ = attached(FUSED[name], guarded())
        with NoWaiting():
            found = fit(model, optimizer, batches, closure)
        assert not {"grad_scale", "found_inf"} & set(vars(optimizer))
        return found

    clean = result(BATCHES)
    assert_same(result(DIRTY), clean)
    assert_close(clean, fit_with_torchs_clip(FUSED[name], BATCHES), rtol=1e-4, atol=1e-5)


class Inspecting(optim.AdamW):
    def step(self, closure=None):
        grads = [p.grad for group in self.param_groups for p in group["params"]]
        assert gradrail.global_norm(grads) < 1.001
        return super().step(closure)


@pytest.mark.parametrize(
    ("make", "tx"),
    [
        (functools.partial(FUSED["SGD"], dampening=0.5), guarded),
        (functools.partial(Inspecting, fused=True), guarded),
        (functools.partial(optim.AdamW, foreach=True), guarded),
        (FUSED["AdamW"], lambda: gradrail.accumulate(guarded(), 2)),
        (FUSED["AdamW"], lambda: guarded().chain(gradrail.accumulate(gradrail.chain(), 2))),
        (FUSED["AdamW"], lambda: gradrail.masked(guarded(), True)),
        (FUSED["AdamW"], lambda: guarded().chain(gradrail.clip_by_value(0.1))),
        (FUSED["AdamW"], lambda: guarded().chain(gradrail.trace(0.5))),
        (FUSED["AdamW"], lambda: guarded().chain(torchopt.transform.trace(0.5))),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-12)])
def test_any_optimizer_and_chain_do_what_they_do_on_the_host(make, tx, dtype, tolerance):
    def result():
        model, optimizer, handle = attached(make, tx(), dtype)
        return fit(model, optimizer, [x.to(dtype) for x in DIRTY]), handle.state_dict()["state"]

    def tensors(found):
        return [x for x in optree.tree_leaves(found) if torch.is_tensor(x)]

    expected = result()
    with pretending():
        assert_close(tensors(result()), tensors(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("own_unscale", [False, True])
@pytest.mark.parametrize("tx", [lambda: guarded(40.0), lambda: gradrail.clip_by_value(9.0)])
def test_under_a_grad_scaler_it_does_not_wait_either(accelerator, name, own_unscale, tx):
    if not hasattr(FUSED[name](mlp().parameters()), "_step_supports_amp_scaling"):
        pytest.skip("with this torch, the scaler itself waits before a fused Adagrad")
    check_under_a_grad_scaler(FUSED[name], tx(), own_unscale, NoWaiting)


def test_the_gradients_end_up_clipped_and_a_skip_leaves_them_alone(accelerator):
    weight = torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0, fused=True)
    gradrail.attach(optimizer, guarded())
    for grad, left in [([3.0, 4.0], [0.6, 0.8]), ([NAN, 7.0], [NAN, 7.0])]:
        weight.grad = tensor(grad)
        optimizer.step()
        assert_close([weight, weight.grad], [tensor([-0.6, -0.8]), tensor(left)])


def test_two_handles_and_a_failed_step_leave_nothing_on_the_optimizer(accelerator):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0, fused=True)
    handles = [gradrail.attach(optimizer, gradrail.clip_by_leaf_norm(4.0))]
    with pytest.warns(UserWarning, match="already attached"):
        handles.append(gradrail.attach(optimizer, guarded(2.0)))
    weight.grad = tensor([NAN])
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        optimizer.step()
    weight.grad = tensor([8.0])
    optimizer.step()
    assert handles[0].metrics()["clip_by_leaf_norm/norm"] == 8
    assert handles[1].metrics()["clip_by_global_norm/norm"] == 4
    assert weight == -2
    assert not {"grad_scale", "found_inf"} & set(vars(optimizer))


def ours(tx, multipliers=()):
    def make(params):
        optimizer = gradrail.Optimizer(params, tx(), multipliers=multipliers)
        return optimizer, optimizer

    return make


def theirs(tx):
    def make(params):
        optimizer = FUSED["AdamW"](params)
        return optimizer, gradrail.attach(optimizer, tx())

    return make


def adaptive():
    return gradrail.chain(gradrail.skip_outliers(window=4), gradrail.clip_by_zscore(warmup=2))


STEPPERS = {
    "adamw": ours(
        lambda: guarded().chain(gradrail.adamw(gradrail.linear_schedule(0.1, 0, 9))), ["lr"]
    ),
    "lion": ours(lambda: adaptive().chain(gradrail.lion(0.1))),
    "unfused": ours(lambda: guarded().chain(gradrail.adam(0.1, eps_root=1e-4))),
    "accumulating": ours(lambda: gradrail.accumulate(guarded().chain(gradrail.sgd(0.1, 0.9)), 2)),
    "torchopt": ours(lambda: guarded().chain(torchopt.adam(0.1)), ["lr"]),
    "attached": theirs(guarded),
    "attached, adaptive": theirs(adaptive),
}


@pytest.mark.parametrize("name", STEPPERS)
def test_a_captured_step_replays_as_the_eager_ones(accelerator, name):
    grads = [[torch.randn(3, 2) * size, torch.randn(2)] for size in (1, 2, 1, NAN, 30, 1, 2)]

    def result(captures):
        params = [torch.ones(3, 2, requires_grad=True), torch.ones(2, requires_grad=True)]
        (optimizer, handle), graph = STEPPERS[name](params), Graph()
        for param in params:
            param.grad = torch.zeros_like(param)
        for index, step in enumerate(grads):
            torch._foreach_copy_([param.grad for param in params], step)
            if index == 0 or not captures:
                optimizer.step()
            elif index == 1:
                with NoWaiting(), graph:
                    optimizer.step()
            else:
                graph.replay()
        return params, handle.metrics(), optimizer.state_dict()["state"]

    assert_same(result(captures=True), result(captures=False))


def test_a_rate_on_the_device_is_read_by_the_replay(accelerator):
    weight, rate = torch.zeros(1, requires_grad=True), tensor(1.0)
    optimizer = gradrail.Optimizer([{"params": [weight], "lr": rate}], gradrail.sgd(0.1))
    scheduler, graph = optim.lr_scheduler.ExponentialLR(optimizer, 0.5), Graph()
    weight.grad = torch.ones(1)
    with NoWaiting(), graph:
        optimizer.step()
    scheduler.step()
    graph.replay()
    assert weight == -1.5


@pytest.mark.parametrize("name", STEPPERS)
def test_the_state_keeps_its_addresses_and_what_was_handed_out_its_values(backend, name):
    model = mlp()
    optimizer, handle = STEPPERS[name](groups(model))
    fixed = (optimizer._stepper if handle is optimizer else handle._holder).fixed
    fit(model, optimizer, BATCHES[:2])
    entries, shown = optree.tree_leaves(fixed.state), handle.metrics()
    addresses, before = [x.data_ptr() for x in entries], copy([entries, shown])
    fit(model, optimizer, DIRTY)
    assert [x.data_ptr() for x in optree.tree_leaves(fixed.state)] == addresses
    assert not all(map(torch.equal, entries, before[0]))
    assert_same(shown, before[1])


def test_a_foreign_state_that_holds_the_callers_tensors_never_overwrites_them():
    def update(updates, state, params=None):
        return [updates[0] + state["last"]], {"last": updates[0] * 1, "count": state["count"] + 1}

    weight, start = torch.zeros(1, requires_grad=True), tensor([10.0])
    optimizer = optim.SGD([weight], lr=1.0)
    gradrail.attach(optimizer, (lambda params: {"last": start, "count": 0}, update))
    for size in (1.0, 2.0, 4.0):
        weight.grad = tensor([size])
        optimizer.step()
    assert (start, weight) == (10, -(11 + 3 + 6))


def test_entries_of_a_state_may_swap():
    @gradrail.factory
    def swapping():
        first = {"_a": tensor([1.0]), "_b": tensor([2.0])}
        return gradrail.Rule(
            lambda params: first, lambda grads, old: (grads, {"_a": old["_b"], "_b": old["_a"]})
        )

    weight = torch.zeros(1, requires_grad=True)
    optimizer, weight.grad = optim.SGD([weight]), torch.ones(1)
    handle = gradrail.attach(optimizer, swapping())
    optimizer.step()
    assert [x.item() for x in handle.state_dict()["state"].values()] == [2, 1]
