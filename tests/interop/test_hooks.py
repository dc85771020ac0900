"""A user's own hooks, beside `attach` and on `Optimizer`."""

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import gradrail
from tests.interop.either import step, zeros
from tests.interop.test_attach import guarded
from tests.interop.test_guarding import Subclass
from tests.interop.test_steps_that_are_not import scaled_step
from tests.support import NAN, assert_close, copy, tensor


def watching(weight, seen):
    return lambda *_: seen.append(copy(weight.grad))


@pytest.mark.parametrize("own_unscale", [False, True])
def test_under_a_scaler_hooks_see_unscaled_gradients_and_no_overflow(backend, own_unscale):
    weight = zeros(2)
    optimizer = optim.SGD([weight], 1.0)
    scaler = torch.amp.GradScaler("cpu")
    seen = []
    hook = watching(weight, seen)
    optimizer.register_step_pre_hook(hook)
    handle = gradrail.attach(optimizer, guarded())
    optimizer.register_step_pre_hook(hook)
    optimizer.register_step_post_hook(hook)
    with register_optimizer_step_pre_hook(hook):
        for grad in ([NAN, 1.0], [3.0, 4.0]):
            scaled_step(scaler, optimizer, weight @ tensor(grad), own_unscale)
    assert_close(seen, [tensor([3.0, 4.0])] * 2 + [tensor([0.6, 0.8])] * 2)
    assert handle.metrics()["skip_nonfinite/skipped_steps"] == 1
    assert scaler.get_scale() == 2**15


@pytest.mark.parametrize("kind", [optim.SGD, lambda *x: optim.SGD(*x, fused=True), Subclass])
def test_a_later_hook_sees_the_clipped_gradient_and_none_on_a_skip(backend, kind):
    weight = zeros(2)
    optimizer = kind([weight], 1.0)
    gradrail.attach(optimizer, guarded())
    seen = []
    ended = []
    optimizer.register_step_pre_hook(watching(weight, seen))
    optimizer.register_step_post_hook(lambda *_: ended.append(True))
    step(optimizer, {weight: [NAN, 1.0]})
    assert (seen, ended) == ([None], [True])
    step(optimizer, {weight: [3.0, 4.0]})
    assert_close([seen[1], weight], [tensor([0.6, 0.8]), tensor([-0.6, -0.8])])


def ours(params):
    return gradrail.Optimizer(params, gradrail.sgd(1.0))


def theirs(params):
    return optim.SGD(params, 1.0)


def test_a_hook_may_supply_the_closure():
    weight = zeros()
    optimizer = ours([weight])

    def closure():
        (2 * weight).backward()
        return "loss"

    optimizer.register_step_pre_hook(lambda _, args, kwargs: (args, {"closure": closure}))
    assert (optimizer.step(), weight) == ("loss", -2)


@pytest.mark.parametrize(("args", "kwargs"), [((), {}), ((int,), {}), ((), {"closure": int})])
def test_hooks_get_the_arguments_as_they_were_passed(args, kwargs):
    def arguments_seen(make):
        optimizer = make([zeros()])
        seen = []
        for register in (optimizer.register_step_pre_hook, optimizer.register_step_post_hook):
            register(lambda own, args, kwargs: seen.append((args[0] is own, args[1:], kwargs)))
        optimizer.step(*args, **kwargs)
        return seen

    assert arguments_seen(ours) == arguments_seen(theirs) == [(True, args, kwargs)] * 2
