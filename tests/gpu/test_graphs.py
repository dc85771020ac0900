"""Steps that are captured in CUDA graphs."""

import optree
import pytest
import torch
import torchopt

import gradrail
from gradrail._targets.triton.uploads import MOST_CAPTURED
from tests.conformance.subjects import steps, tree
from tests.gpu.cuda import captured, no_sync
from tests.interop.test_on_accelerators import STEPPERS
from tests.support import (
    assert_close,
    run,
)
from tests.triton.device import DEVICE, fetched, sent

# A capture that is refused ends with nothing in it.
pytestmark = pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")


def test_a_guarded_step_can_be_captured_in_a_cuda_graph():
    def make():
        return gradrail.chain(
            gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), torchopt.sgd(0.1, 0.9)
        )

    tx, grads = make(), sent(tree(0))
    state, updates = tx.init(grads), {}
    tx.update(grads, state, inplace=False)  # loads the kernels

    def update():
        result, following = tx.update(grads, state, inplace=False)
        optree.tree_map_(torch.Tensor.copy_, state, following)
        updates.update(result)

    replay = captured(update)
    expected, expected_state = run(make(), tree(0), steps())
    for step, wanted in zip(steps(), expected, strict=True):
        optree.tree_map_(torch.Tensor.copy_, grads, step)
        replay()
        assert_close(fetched(updates), wanted)
    assert_close(fetched(state), expected_state)


@pytest.mark.parametrize("name", STEPPERS)
def test_an_optimizer_and_an_attached_one_can_be_captured(name):
    grads = [torch.randn(3, 2, device=DEVICE) * size for size in (1, 2, torch.nan, 30, 1)]

    def result(captures):
        weight = torch.ones(3, 2, device=DEVICE, requires_grad=True)
        optimizer, handle = STEPPERS[name]([weight])
        optimizer.param_groups[0]["capturable"], weight.grad = True, grads[0].clone()
        optimizer.step()
        step = captured(optimizer.step) if captures else optimizer.step
        for grad in grads[1:]:
            weight.grad.copy_(grad)
            with no_sync():
                step()
        return weight, handle.metrics()

    assert_close(result(captures=True), result(captures=False), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["auto", "foreach"])
def test_a_captured_step_follows_its_schedule_and_each_groups_rate(backend):
    weights = [torch.zeros(1, device=DEVICE, requires_grad=True) for _ in range(2)]
    rates = [torch.ones((), device=DEVICE) for _ in weights]
    groups = [{"params": [x], "lr": rate} for x, rate in zip(weights, rates, strict=True)]
    sgd = gradrail.sgd(gradrail.linear_schedule(8.0, 0.0, 4), backend=backend)
    tx = gradrail.chain(gradrail.skip_nonfinite(), sgd)
    optimizer = gradrail.Optimizer(groups, tx, multipliers=["lr"])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    replay = captured(optimizer.step)
    replay()
    rates[1].fill_(0.5)
    replay()
    assert [weight.item() for weight in weights] == [-8 - 6 - 4, -8 - 6 - 2]


def a_stepper():
    weight = torch.zeros(2, device=DEVICE, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = gradrail.Optimizer([weight], gradrail.skip_nonfinite().chain(gradrail.sgd(1.0)))
    optimizer.step()
    return weight, optimizer


def test_many_graphs_of_one_optimizer_each_keep_their_gradients():
    weight, optimizer = a_stepper()
    grads, replays = [torch.full_like(weight, k) for k in range(MOST_CAPTURED + 1)], []
    for weight.grad in grads[:-1]:
        replays.append(captured(optimizer.step))
    weight.grad = grads[-1]
    with pytest.raises(RuntimeError, match="Take one step outside the capture"):
        captured(optimizer.step)
    optimizer.step()
    weight.grad = torch.full_like(weight, 100)
    for replay in (replays[2], captured(optimizer.step), replays[1]):
        replay()
    assert weight.tolist() == [-1 - MOST_CAPTURED - 2 - 100 - 1] * 2


def test_one_graph_may_clip_two_models():
    weights = [torch.zeros(size, device=DEVICE) for size in (4, 16)]

    def clip():
        for weight in weights:
            gradrail.clip_grad_norm_([weight], 1.0)

    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    clip()
    replay = captured(clip)
    for weight in weights:
        weight.grad.fill_(1)
    replay()
    assert_close(fetched([x.grad for x in weights]), [torch.ones(4) / 2, torch.ones(16) / 4])


def test_a_capture_after_a_change_of_form_asks_for_a_step_first():
    weight, optimizer = a_stepper()
    other = torch.zeros(1, device=DEVICE, requires_grad=True)
    other.grad = torch.ones_like(other)
    optimizer.add_param_group({"params": [other], "lr": 0.5})
    optimizer.state_dict()  # which makes the new state, outside the capture
    with pytest.raises(RuntimeError, match="Take one step outside the capture"):
        captured(optimizer.step)
    optimizer.step()
    captured(optimizer.step)()
    assert (weight.tolist(), other.tolist()) == ([-3, -3], [-1])


@pytest.mark.parametrize("name", ["AdamW", "SGD", "LAMB", "Muon", "Prodigy", "ScheduleFreeAdamW"])
def test_one_step_readies_a_class_for_capture(name):
    grads = sent([torch.randn(4, 3).bfloat16() for _ in range(3)])

    def result(captures):
        weight = torch.ones_like(grads[0], requires_grad=True)
        weight.grad = grads[0].clone()
        optimizer = getattr(gradrail.optim, name)([weight], 0.1, max_grad_norm=1.0)
        optimizer.step()
        step = captured(optimizer.step) if captures else optimizer.step
        for grad in grads[1:]:
            weight.grad.copy_(grad)
            step()
        return weight

    assert_close(result(captures=True), result(captures=False), rtol=0, atol=0)
