"""`unroll` beside the loop that it stands for."""

import itertools
import random

import numpy as np
import optree
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacrev, vmap
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

import gradrail
from gradrail import unroll
from tests.support import NAN, assert_close, assert_same, copy, tensor

GENERATOR = torch.Generator().manual_seed(0)
WEIGHTS, DATA = (torch.randn(x, generator=GENERATOR).double() for x in [(3, 2), (7, 4, 3)])
RATE = tensor(0.1, torch.float64)


def loop(step, carry, xs, *args, segment=None):
    for x in range(xs) if isinstance(xs, int) else xs:
        carry = step(carry, x, *args)
    return carry


def loss(weights, x):
    return (torch.relu(x @ weights) - x[:, :2]).square().mean()


def guarded(lr):
    guard, clip = gradrail.skip_nonfinite(), gradrail.clip_by_zscore(warmup=2, max_norm=0.5)
    return gradrail.chain(guard, clip, gradrail.adam(lr))


def trained(run, weights, data, lr, segment=None, inplace=False):
    def step(carry, x, lr):
        return guarded(lr).step(carry[0], grad(loss)(carry[0], x), carry[1], inplace=inplace)

    weights, _ = run(step, (weights, guarded(lr).init(weights)), data, lr, segment=segment)
    return loss(weights, DATA[0])


def by_backward(function, *inputs):
    inputs = [x.clone().requires_grad_() for x in inputs]
    value = function(*inputs)
    return value, torch.autograd.grad(value.sum(), inputs)


def over_tasks(function):
    return lambda weights, data, lr: vmap(function, (None, 0, None))(
        weights, torch.stack([data, -data]), lr
    )


def summed(function):
    return lambda *inputs: function(*inputs).sum()


ALL = (0, 1, 2)
TRANSFORMS = {
    "backward": lambda f: lambda *inputs: by_backward(f, *inputs),
    "grad": lambda f: grad(f, ALL),
    "grad of vmap": lambda f: grad(summed(over_tasks(f)), ALL),
    "vmap of grad": lambda f: over_tasks(grad(f, ALL)),
    "backward of vmap": lambda f: lambda *inputs: by_backward(over_tasks(f), *inputs),
    "jacrev of vmap": lambda f: jacrev(over_tasks(f), ALL),
    "forward": lambda f: torch.func.jacfwd(f, 2),
    "grad of grad": lambda f: grad(grad(f, 2), ALL),
    "backward of grad": lambda f: lambda *inputs: by_backward(grad(f, 2), *inputs),
    "hessian": lambda f: torch.func.hessian(f, 2),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_it_equals_the_loop_under_each_transform(name):
    ours, expected = (
        TRANSFORMS[name](lambda *inputs, run=run: trained(run, *inputs))(WEIGHTS, DATA, RATE)
        for run in (unroll, loop)
    )
    assert all(x.isfinite().all() and x.abs().max() > 1e-3 for x in optree.tree_leaves(expected))
    assert_close(ours, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("segment", [1, 3, 7, 50])
def test_any_segment_serves_and_a_step_in_place_spoils_nothing(segment, inplace):
    inputs = copy([WEIGHTS, DATA, RATE])
    found = by_backward(lambda *x: trained(unroll, *x, segment, inplace), *inputs)
    assert_close(found, by_backward(lambda *x: trained(loop, *x), *inputs))
    trained(unroll, *inputs, segment, inplace)
    assert_same(inputs, [WEIGHTS, DATA, RATE])


def test_its_first_two_derivatives_are_those_of_finite_differences():
    def function(start, xs, scale):
        return unroll(lambda carry, x, scale: (carry * x + scale).sin(), start, xs, scale)

    inputs = [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in [(2,), (5, 2), ()]]
    assert gradcheck(function, inputs, check_batched_grad=True)
    assert gradgradcheck(function, inputs)


def test_any_leaves_pass_and_xs_may_be_a_tree_or_a_count():
    def step(carry, x, label):
        assert (label, x["none"]) == ("label", None)
        total = carry["total"] * x["factor"]
        return {
            "total": total,
            "odd": ~carry["odd"],
            "n": carry["n"] + x["n"],
            "steps": carry["steps"] + 1,
        }

    factor = tensor([2.0, 3.0, 4.0]).requires_grad_()
    start = {"total": tensor(1.0), "odd": torch.tensor(False), "n": torch.tensor(0), "steps": 0}
    end = unroll(step, start, {"factor": factor, "n": torch.arange(3), "none": None}, "label")
    assert list(end.items()) == [("total", 24), ("odd", True), ("n", 3), ("steps", 3)]
    assert_same(torch.autograd.grad(end["total"], factor)[0], tensor([12.0, 8.0, 6.0]))
    assert unroll(lambda carry, index: [*carry, index], [], 5) == [0, 1, 2, 3, 4]
    assert unroll(step, start, 0) is start


def test_a_result_that_is_not_used_passes_back_no_nan():
    start = tensor(0.0).requires_grad_()
    total, _ = unroll(lambda carry, _: (carry[0] * 2, carry[0].sqrt()), (start, start), 4)
    assert torch.autograd.grad(total, start)[0] == 16


def test_a_skipped_step_and_the_metrics_are_as_in_the_loop():
    tx, data = guarded(0.1), DATA.clone()
    data[2, 0, 0] = NAN

    def result(run):
        weights = WEIGHTS.clone().requires_grad_()
        step = lambda carry, x: tx.step(carry[0], grad(loss)(carry[0], x), carry[1])  # noqa: E731
        end, state = run(step, (weights * 1, tx.init(weights)), data)
        assert not any(x.requires_grad for x in gradrail.metrics(state).values())
        return torch.autograd.grad(end.square().sum(), weights), gradrail.metrics(state)

    found = result(unroll)
    assert found[0][0].isfinite().all()
    assert_close(found, result(loop))


@pytest.mark.parametrize("name", ["backward", "grad", "grad of grad"])
def test_random_numbers_are_replayed_and_the_generators_end_where_the_loop_leaves_them(name):
    def step(carry, _, scale, own):
        noise = torch.rand(3) + torch.rand(3, generator=own) + random.random() + np.random.rand()
        return (torch.dropout(carry, 0.2, True) + scale * noise).sin()

    def result(run):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        own = torch.Generator().manual_seed(1)
        function = lambda start, shift, scale: run(step, start + shift, 9, scale, own).sum()  # noqa: E731
        found = TRANSFORMS[name](function)(torch.ones(3), tensor(0.0), tensor(0.5))
        return found, step(torch.ones(3), 0, 1.0, own)

    assert_close(result(unroll), result(loop))


def test_random_numbers_are_replayed_for_each_task():
    def result(run):
        torch.manual_seed(1)
        task = lambda x: run(lambda carry, _: (carry * torch.rand(())).sin(), x, 9)  # noqa: E731
        return by_backward(vmap(task, randomness="different"), torch.ones(3))

    assert_close(result(unroll), result(loop))


def test_autocast_is_replayed():
    def result(run):
        matrix = WEIGHTS[:2].float().requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            end = run(
                lambda carry, _, m: (carry @ (m * 1)).float().sin(), torch.ones(1, 2), 4, matrix
            )
        return torch.autograd.grad(end.sum(), matrix)

    assert_close(result(unroll), result(loop))


@pytest.mark.parametrize("name", ["backward", "grad", "grad of vmap", "backward of vmap"])
def test_a_tensor_that_is_only_closed_over_is_an_error(name):
    def function(weights, data, lr):
        # It is not used until the last step.
        return unroll(lambda carry, i: carry * (lr if i == 8 else 2), weights.sum() + data.sum(), 9)

    with pytest.raises(RuntimeError, match="not in carry, xs or args"):
        TRANSFORMS[name](function)(WEIGHTS, DATA, RATE)


@pytest.mark.parametrize(
    "name", ["grad of vmap", "vmap of grad", "backward of vmap", "jacrev of vmap"]
)
def test_a_step_may_close_over_its_tasks_data(name):
    def result(run):
        def function(weights, data, lr):
            x = data[0].detach()
            return (
                run(lambda w, _, lr: w - lr * grad(loss)(w, x), weights, 4, lr).sum() + data.sum()
            )

        return TRANSFORMS[name](function)(WEIGHTS, DATA, RATE)

    assert_close(result(unroll), result(loop))


def test_where_a_closed_over_task_cannot_be_found_again_it_is_an_error_and_args_serve():
    def pulled_back(run, closes):
        def task(weights, x):
            step = lambda carry, _, own: (carry * (x if closes else own)).sin()  # noqa: E731
            return run(step, weights * x, 4, x).sum()

        function = lambda weights: vmap(vmap(task, (None, 0)), (None, 1))(weights, DATA[:4])  # noqa: E731
        return torch.func.vjp(function, WEIGHTS[:, 0])[1](DATA[:4, :, 0])

    assert_close(pulled_back(unroll, closes=False), pulled_back(loop, closes=False))
    with pytest.raises(RuntimeError, match="differs between vmap's tasks"):
        pulled_back(unroll, closes=True)


def test_a_step_that_does_not_repeat_is_refused():
    batches = itertools.count(1)
    with pytest.raises(RuntimeError, match="two results for the same arguments"):
        unroll(lambda carry, _: carry * next(batches), torch.ones(1, requires_grad=True), 4)


@pytest.mark.parametrize("name", ["backward", "grad"])
def test_a_hundred_times_the_steps_take_about_ten_times_the_memory(name):
    def peak(steps):
        function = lambda start, shift, scale: unroll(step, start + shift, steps, scale).sum()  # noqa: E731
        with Alive() as alive:
            TRANSFORMS[name](function)(torch.ones(13), tensor(0.0), tensor(0.5))
        return alive.most

    step = lambda carry, _, scale: (carry * scale).sin()  # noqa: E731
    assert 3 * peak(4) < peak(400) < 12 * peak(4)


class Alive(TorchDispatchMode):
    """The most vectors that hold memory at one time."""

    def __init__(self):
        super().__init__()
        self.storages, self.most = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.shape == (13,):
            reference = StorageWeakRef(result.untyped_storage())
            self.storages = {k: x for k, x in self.storages.items() if not x.expired()}
            self.storages[reference.cdata] = reference
            self.most = max(self.most, len(self.storages))
        return result


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((None, 0, 3), {}, TypeError, "step must be a function"),
        ((max, 0, -1), {}, ValueError, "xs must be at least 0"),
        ((max, 0, 3), {"segment": 0}, ValueError, "segment must be at least 1"),
        ((max, 0, [1, 2]), {}, TypeError, r"xs\[0\] has no axis of steps"),
        ((max, 0, {"a": torch.ones(2), "b": torch.ones(3)}), {}, ValueError, r"\['b'\] has 3"),
        ((max, 0, None), {}, ValueError, "there are none"),
    ],
)
def test_a_mistake_is_named(arguments, options, error, message):
    with pytest.raises(error, match=message):
        unroll(*arguments, **options)


@pytest.mark.parametrize("segment", [1, 2, 9])
def test_each_step_may_give_an_output_with_its_derivative(segment):
    def step(weight, index, lr):
        return weight * (1 - lr), {"loss": weight**2, "unused": None}

    def total(lr):
        last, outputs = gradrail.unroll(
            step, torch.tensor(1.0), 5, lr, segment=segment, has_aux=True
        )
        return last + outputs["loss"].sum(), outputs["loss"]

    rates = torch.tensor([0.5, 0.25])
    slopes, losses = torch.vmap(torch.func.grad(total, has_aux=True))(rates)
    kept, powers = 1 - rates[:, None], 2 * torch.arange(5)
    torch.testing.assert_close(losses, kept**powers)
    torch.testing.assert_close(
        slopes, -5 * kept[:, 0] ** 4 - (powers * kept ** (powers - 1)).sum(1)
    )


def test_an_output_outlives_a_carry_that_is_overwritten():
    with torch.no_grad():
        _, outputs = gradrail.unroll(lambda x, _: (x.add_(1), x), torch.zeros(()), 3, has_aux=True)
    assert outputs.tolist() == [1, 2, 3]
    assert gradrail.unroll(lambda x, _: (x, x), 7, 0, has_aux=True) == (7, None)
    with pytest.raises(TypeError, match=r"step must return \(carry, a tree of tensors\)"):
        gradrail.unroll(lambda x, _: x, torch.zeros(2), 3, has_aux=True)
