"""Once attached, the step is guarded, or there is a refusal."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import optim

import gradrail
from gradrail import attach
from tests.interop.either import step, zeros
from tests.interop.test_attach import BATCHES, fit, guarded
from tests.interop.test_steps_that_are_not import scaled_step
from tests.support import NAN, assert_close, assert_same, mlp, tensor


class Subclass(optim.SGD):
    def step(self, closure=None):
        return super().step(closure)


class Wrapper(optim.Optimizer):
    """It skips `Optimizer.__init__`, and reads the gradients."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.seen = inner, inner.param_groups, []

    def zero_grad(self):
        self.inner.zero_grad()

    def step(self):
        self.seen.append(self.param_groups[0]["params"][0].grad.clone())
        self.inner.step()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("kind", [optim.Adam, Subclass])
@pytest.mark.parametrize("with_handle", [True, False])
def test_a_copy_is_guarded_and_goes_on_alone(duplicate, kind, with_handle):
    model, later = mlp(), [BATCHES[0] * NAN, *BATCHES]
    optimizer = kind(model.parameters(), 0.1)
    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    tx = gradrail.skip_nonfinite(gradrail.accumulate(gradrail.clip_by_quantile(), 2))
    handle = attach(optimizer, tx, model=model)
    fit(model, optimizer, BATCHES[:3])
    scheduler.step()
    other, copied, *its_handle = duplicate((model, optimizer, *[handle] * with_handle))
    assert_same(fit(other, copied, later), fit(model, optimizer, later))
    for each in its_handle:
        assert_same(each.metrics(), handle.metrics())
        each.remove()
        assert fit(other, copied, later)[0][0].isnan().all()
    assert fit(model, optimizer, later)[0][0].isfinite().all()


def test_a_pickle_that_cannot_hold_the_transformation_is_refused_but_a_copy_shares_it():
    weight = zeros()
    optimizer = optim.SGD([weight], 1.0)
    attach(optimizer, gradrail.clip_by_value(lambda step: 1.0))
    with pytest.raises(pickle.PicklingError, match=r"top of a module, or save the state_dict"):
        pickle.dumps(optimizer)
    param, copied = copy.deepcopy((weight, optimizer))
    step(copied, {param: 5.0})
    assert param == -1


def test_a_guard_cannot_be_attached_after_moments():
    optimizer = optim.SGD([zeros()], 1.0)
    attach(optimizer, gradrail.ema(0.5))
    with pytest.raises(ValueError, match=r"attach one gradrail\.chain of both"):
        attach(optimizer, gradrail.skip_nonfinite())


@pytest.mark.parametrize("kind", [optim.SGD, Subclass, lambda *x: Wrapper(optim.SGD(*x))])
def test_remove_leaves_no_attribute_behind(kind):
    optimizer = kind([zeros()])
    layers = [optimizer, getattr(optimizer, "inner", optimizer)]
    before = [set(vars(layer)) for layer in layers]
    handle = attach(optimizer, guarded())
    handle.remove()
    handle.remove()
    assert [set(vars(layer)) for layer in layers] == before


def test_the_same_rule_twice_is_refused_until_the_first_is_removed():
    weight = zeros()
    optimizer = optim.SGD([weight], 1.0)
    first = attach(optimizer, guarded())
    with pytest.raises(ValueError, match=r"already attached.*Remove the first handle"):
        attach(Wrapper(optimizer), gradrail.clip_by_global_norm(2.0))
    first.remove()
    second = attach(optimizer, guarded(2.0))
    step(optimizer, {weight: 5.0})
    assert (weight, second.metrics()["clip_by_global_norm/norm"]) == (-2, 5)


def test_attaching_again_to_a_copy_replaces_the_guard_that_it_came_with():
    weight = zeros()
    optimizer = optim.SGD([weight], 1.0)
    attach(optimizer, guarded())
    param, copied = copy.deepcopy((weight, optimizer))
    attach(copied, guarded(2.0))
    step(copied, {param: 5.0})
    step(optimizer, {weight: 5.0})
    assert (param, weight) == (-2, -1)


def test_one_rule_may_be_attached_twice_under_different_masks():
    a, b = zeros(), zeros()
    optimizer = optim.SGD([a, b], 1.0)
    attach(optimizer, gradrail.masked(gradrail.clip_by_value(1.0), [True, False]))
    with pytest.warns(UserWarning, match="already attached"):
        attach(optimizer, gradrail.masked(gradrail.clip_by_value(2.0), [False, True]))
    step(optimizer, {a: 5.0, b: 5.0})
    assert (a, b) == (-1, -2)


def test_a_differentiable_step_has_the_clip_in_its_derivative():
    def moved(grad):
        weight = zeros(2, dtype=torch.float64).clone()
        weight.retain_grad()
        optimizer = optim.SGD([weight], 1.0, differentiable=True)
        attach(optimizer, guarded())
        weight.grad = grad
        optimizer.step()
        return weight

    grad = tensor([3.0, 4.0], torch.float64)
    expected = -(torch.eye(2) - torch.outer(grad, grad) / 25) / 5
    assert_close(torch.autograd.functional.jacobian(moved, grad), expected)
    with pytest.raises(ValueError, match="sets 'differentiable'"):
        gradrail.Optimizer([{"params": [zeros()], "differentiable": True}], gradrail.sgd(1.0))


def test_a_wrapper_is_guarded_takes_extras_and_sees_only_unscaled_gradients():
    weight, scaler = zeros(2), torch.amp.GradScaler("cpu")
    wrapper = Wrapper(optim.SGD([weight], 1.0))
    handle = attach(wrapper, guarded().chain(gradrail.accumulate(gradrail.chain(), 2)))
    step(wrapper, {weight: [30.0, 40.0]}, flush=True)
    for grad in ([NAN, 1.0], [0.0, 0.5], [0.0, 0.25]):
        scaled_step(scaler, wrapper, weight @ tensor(grad))
    assert_close([weight, wrapper.seen[-1]], [tensor([-0.6, -1.175]), tensor([0.0, 0.25])])
    assert (len(wrapper.seen), handle.metrics()["skip_nonfinite/skipped_steps"]) == (3, 1)


def test_an_optimizer_without_hooks_or_one_inner_optimizer_is_refused():
    wrapper = Wrapper(optim.SGD([zeros()]))
    wrapper.other = optim.SGD([zeros()])
    with pytest.raises(TypeError, match=r"runs no hooks.*list of them"):
        attach(wrapper, guarded())


def test_an_optimizer_that_moves_before_its_closure_is_refused():
    class Perturbing(optim.SGD):
        def step(self, closure):
            with torch.no_grad():
                weight.add_(1)
            closure()

    weight = zeros()
    optimizer = Perturbing([weight])
    attach(optimizer, guarded())
    with pytest.raises(RuntimeError, match="moves the weights before"):
        optimizer.step(lambda: weight.backward())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_compiled_step_is_guarded_in_one_more_graph_than_torchs_own():
    def graphs(tx, sizes):
        weight, seen = zeros(2), []
        optimizer = optim.Adam([weight], 1.0)
        handle = tx and attach(optimizer, tx)
        torch.compiler.reset()
        compiled = torch.compile(optimizer.step, backend=lambda x, _: seen.append(x) or x.forward)
        for size in sizes:
            weight.grad = tensor([3.0, 4.0]) * size
            compiled()
            assert not handle or handle.stepped == (size > 0)
        if handle:
            assert_close(optimizer.state[weight]["exp_avg"], tensor([0.6, 0.8]) * 0.271)
            assert handle.metrics()["clip_by_global_norm/clipped_steps"] == 3
        return len(seen)

    # An older dynamo gives the same values in more graphs.
    most = graphs(None, [1, 2, 3]) + 1 if torch.__version__ >= "2.13" else torch.inf
    assert graphs(gradrail.clip_by_global_norm(1.0), [1, 2, 3]) <= most
    assert graphs(guarded(), [1, NAN, 2, 3]) <= most


def two():
    a, b = zeros(), zeros()
    optimizers = [optim.SGD([a], 1.0), optim.SGD([b], 1.0, fused=True)]
    return a, b, optimizers, attach(optimizers, guarded())


@pytest.mark.parametrize("how", ["handle", "each", "backwards"])
@pytest.mark.parametrize("scaled", [False, True, "unscaled"])
def test_a_list_of_optimizers_has_one_norm_and_one_skip(backend, how, scaled):
    a, b, optimizers, handle = two()
    scaler = torch.amp.GradScaler("cpu", enabled=bool(scaled))
    steppers = {"handle": [handle], "each": optimizers, "backwards": optimizers[::-1]}[how]
    for first, second in [(3.0, 4.0), (1.0, NAN), (NAN, 1.0), (0.1, 0.2)]:
        a.grad = b.grad = None
        scaler.scale(first * a + second * b).backward()
        for each in steppers if scaled == "unscaled" else ():
            scaler.unscale_(each)
        for each in steppers:
            scaler.step(each)
        scaler.update()
        assert handle.stepped == (first + second > 0)
    assert_close([a, b], [tensor(-0.7), tensor(-1.0)])
    assert handle.metrics()["skip_nonfinite/skipped_steps"] == 2


def test_the_handles_step_takes_a_closure_and_extras():
    a, b = zeros(), zeros()
    handle = attach([optim.SGD([x], 1.0) for x in (a, b)], gradrail.accumulate(guarded(), 9))
    assert handle.step(lambda: (3 * a + 4 * b).backward() or "loss", flush=True) == "loss"
    assert_close([a, b], [tensor(-0.6), tensor(-0.8)])


def test_listed_optimizers_that_step_on_gradients_of_their_own_are_refused():
    a, b, optimizers, _ = two()
    step(optimizers[0], {a: 1.0})
    with pytest.raises(RuntimeError, match="attach to each on its own"):
        step(optimizers[1], {b: NAN})
    assert b == 0
    with pytest.raises(ValueError, match="must not be empty"):
        attach([], guarded())


@pytest.mark.parametrize("first", [{}, {"a": 0.0, "b": 0.0}, {"a": 0.0, "b": 1.0}])
def test_a_list_stays_in_step_after_priming_or_a_warm_up_from_a_rate_of_0(first):
    a, b, optimizers, _ = two()
    for rate, grads in [(0.0, first), (1.0, {"a": 3.0, "b": 4.0})]:
        a.grad, b.grad = (tensor(grads[name]) if name in grads else None for name in "ab")
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
    assert_close([a, b], [tensor(-0.6), tensor(-0.8)])


def test_a_nan_that_is_zeroed_before_a_wrapper_is_transformed_only_once():
    weight = zeros(2)
    wrapper = Wrapper(Subclass([weight], 1.0))
    attach(wrapper, gradrail.zero_nonfinite().chain(gradrail.scale(0.5)))
    step(wrapper, {weight: [NAN, 4.0]})
    assert_same([weight, *wrapper.seen], [tensor([0, -2]), tensor([0, 2])])


class Clearing(Wrapper):
    """It steps at every `period`-th call, and then clears the gradients."""

    def __init__(self, inner, period):
        super().__init__(inner)
        self.period = period
        self.param_groups[0]["calls"] = 0

    def step(self):
        self.param_groups[0]["calls"] += 1
        if self.param_groups[0]["calls"] % self.period == 0:
            self.inner.step()
            self.inner.zero_grad()


@pytest.mark.parametrize(
    ("period", "tx", "grads", "moved"),
    [
        (1, guarded(), [1.0, NAN, 1.0, 1.0], -3),
        (1, gradrail.accumulate(guarded(9.0), 2), [1.0, 3.0, 1.0, 3.0], -4),
        (2, guarded(9.0), [1.0, 3.0, 1.0, 3.0], -8),
    ],
)
def test_a_wrapper_may_count_its_calls_and_clear_the_gradients(period, tx, grads, moved):
    weight = zeros()
    wrapper = Clearing(optim.SGD([weight], 1.0), period)
    attach(wrapper, tx)
    for grad in grads:
        (weight * grad).backward()
        wrapper.step()
    assert weight == moved


def test_a_scaler_may_step_a_wrapper_that_attach_has_not_seen():
    class Forwarding:
        def __getattr__(self, name):
            return getattr(optimizer, name)

    weight = zeros()
    optimizer = optim.SGD([weight], 1.0)
    handle = attach(optimizer, guarded())
    scaler = torch.amp.GradScaler("cpu")
    for grad in (0.25, NAN):
        scaled_step(scaler, Forwarding(), weight * grad)
    assert (weight, handle.metrics()["skip_nonfinite/skipped_steps"]) == (-0.25, 1)


def test_a_step_that_is_not_torchs_can_still_be_inspected():
    optimizer = Subclass([zeros()])
    attach(optimizer, guarded())
    assert (optimizer.step.__name__, optimizer.step.__self__) == ("step", optimizer)
    assert list(inspect.signature(optimizer.step).parameters) == ["closure"]


def test_a_pickle_keeps_the_names_but_not_the_model():
    model = mlp()
    model.cannot_be_pickled = lambda: None
    optimizer = optim.SGD(model.parameters())
    attach(optimizer, gradrail.skip_nonfinite(max_consecutive=0), model=model)
    loaded = pickle.loads(pickle.dumps(optimizer))
    with pytest.raises(RuntimeError, match=r"grads\['2.bias'\]"):
        step(loaded, {loaded.param_groups[0]["params"][-1]: [NAN, NAN]})
