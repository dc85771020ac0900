import contextlib
import importlib.util

import optree
import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import FACTORIES, PARTS, build, converted, steps, tree
from tests.core.test_fused_optimizer import trained
from tests.devices.test_accelerator import OPTIMIZERS
from tests.interop.either import any_of_three
from tests.interop.test_on_accelerators import STEPPERS
from tests.support import (
    DTYPES,
    assert_clipped_to,
    assert_close,
    extras,
    once,
    reference_clip,
    reference_norm,
    run,
    tensor,
)

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:Synchronization debug mode"),
]


def on_gpu(value):
    return converted(torch.Tensor.cuda, value)


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("backend", ["auto", "foreach", "per_leaf"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_matches_the_cpu_without_a_sync(name, backend, inplace, dtype):
    params, grads = tree(0, dtype=dtype), steps(dtype)
    tx, inputs = build(name, backend), on_gpu([params, grads])
    with no_sync():
        outputs, state = run(tx, *inputs, inplace)
        gradrail.metrics(state)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4 if name in PARTS else 0)
    expected = run(build(name), params, grads)[0]
    assert_close(converted(torch.Tensor.cpu, outputs), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    "grad",
    [
        tensor([48000, 64000], torch.float16),
        tensor([3e38, 3e38]),
        tensor([3e38, 3e38], torch.bfloat16),
    ],
)
@pytest.mark.parametrize("limit", [1.0, 1e-3])
def test_the_ends_of_the_range_clip_rightly(inplace, grad, limit):
    result, _ = once(gradrail.clip_by_global_norm(limit), grad.cuda(), inplace)
    assert_clipped_to(result, reference_clip(grad, limit), reference_norm(grad) / limit)


def test_auto_picks_triton_where_it_is_installed():
    (choice,) = gradrail.backend_report([torch.ones(1).cuda()]).values()
    assert choice.startswith("triton" if importlib.util.find_spec("triton") else "foreach")


@pytest.mark.parametrize("name", FACTORIES)
def test_a_tree_may_be_split_over_cpu_and_gpu(name, inplace):
    def split(value):
        return {**on_gpu(value), "bias": value["bias"]}

    outputs, _ = run(build(name), split(tree(0)), map(split, steps()), inplace)
    assert [output["bias"].device.type for output in outputs] == ["cpu"] * len(outputs)
    expected = run(build(name), tree(0), steps())[0]
    assert_close(converted(torch.Tensor.cpu, outputs), expected, rtol=1e-4, atol=1e-4)


def test_a_guarded_step_can_be_captured_in_a_cuda_graph():
    def make():
        return gradrail.chain(
            gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), torchopt.sgd(0.1, 0.9)
        )

    tx, grads = make(), on_gpu(tree(0))
    state, graph = tx.init(grads), torch.cuda.CUDAGraph()
    tx.update(grads, state, inplace=False)  # loads the kernels
    with torch.cuda.graph(graph):
        updates, following = tx.update(grads, state, inplace=False)
        optree.tree_map_(torch.Tensor.copy_, state, following)
    expected, expected_state = run(make(), tree(0), steps())
    for step, wanted in zip(steps(), expected, strict=True):
        optree.tree_map_(torch.Tensor.copy_, grads, step)
        graph.replay()
        assert_close(converted(torch.Tensor.cpu, updates), wanted)
    assert_close(converted(torch.Tensor.cpu, state), expected_state)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_long_chain_matches_the_cpu_and_compiles_as_one_graph(compiled, inplace):
    names = ["skip_loss_spikes", "skip_nonfinite", "clip_by_zscore", "normalized_momentum"]
    tx = gradrail.chain(*(build(name, inner=None) for name in names))
    torch.compiler.reset()
    update = torch.compile(tx.update, fullgraph=True) if compiled else tx.update
    params = on_gpu(tree(0))
    state, outputs = tx.init(params), []
    for grads in on_gpu(steps()):
        updates, state = update(grads, state, params, inplace=inplace, **extras(tx, grads))
        outputs.append(updates)
    assert_close(converted(torch.Tensor.cpu, (outputs, state)), run(tx, tree(0), steps()))


@any_of_three
def test_under_a_grad_scaler_it_clips_unscaled_gradients_and_counts_an_overflow(make):
    weight = torch.zeros(2, device="cuda", requires_grad=True)
    optimizer, handle = make([weight], build("skip_nonfinite").chain)
    scaler = torch.amp.GradScaler()
    for grad in ([torch.nan, 1.0], [3.0, 4.0], [0.1, 0.0]):
        optimizer.zero_grad()
        scaler.scale(weight @ tensor(grad).cuda()).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(weight.detach().cpu(), tensor([-0.7, -0.8]))
    assert handle.metrics()["skip_nonfinite/skipped_steps"] == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_guarded_step_matches_the_cpu_without_a_sync(name, method, dtype):
    tx = gradrail.chain(gradrail.skip_nonfinite(), build("clip_by_global_norm"), OPTIMIZERS[name]())
    inputs = on_gpu([tree(0, dtype=dtype), steps(dtype)])
    with no_sync():
        results = trained(tx, *inputs, method)
    expected = trained(tx, tree(0, dtype=dtype), steps(dtype), method)
    tolerance = 1e-12 if dtype == torch.float64 else max(4 * torch.finfo(dtype).eps, 1e-4)
    assert_close(converted(torch.Tensor.cpu, results), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", STEPPERS)
def test_an_optimizer_and_an_attached_one_can_be_captured(name):
    grads = [torch.randn(3, 2, device="cuda") * size for size in (1, 2, torch.nan, 30, 1)]

    def result(captures):
        weight = torch.ones(3, 2, device="cuda", requires_grad=True)
        (optimizer, handle), graph = STEPPERS[name]([weight]), torch.cuda.CUDAGraph()
        optimizer.param_groups[0]["capturable"], weight.grad = True, grads[0].clone()
        optimizer.step()
        if captures:
            with torch.cuda.graph(graph):
                optimizer.step()
        for grad in grads[1:]:
            weight.grad.copy_(grad)
            with no_sync():
                graph.replay() if captures else optimizer.step()
        return weight, handle.metrics()

    assert_close(result(captures=True), result(captures=False), rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["auto", "foreach"])
def test_a_captured_step_follows_its_schedule_and_each_groups_rate(backend):
    weights = [torch.zeros(1, device="cuda", requires_grad=True) for _ in range(2)]
    rates = [torch.ones((), device="cuda") for _ in weights]
    groups = [{"params": [x], "lr": rate} for x, rate in zip(weights, rates, strict=True)]
    sgd = gradrail.sgd(gradrail.linear_schedule(8.0, 0.0, 4), backend=backend)
    tx = gradrail.chain(gradrail.skip_nonfinite(), sgd)
    optimizer = gradrail.Optimizer(groups, tx, multipliers=["lr"])
    graph = torch.cuda.CUDAGraph()
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    graph.replay()
    rates[1].fill_(0.5)
    graph.replay()
    assert [weight.item() for weight in weights] == [-8 - 6 - 4, -8 - 6 - 2]


def test_steps_on_a_side_stream_with_new_gradients_each_time():
    params, stream = [torch.zeros(1 << 20, device="cuda")], torch.cuda.Stream()
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.sgd(1.0))
    state = tx.init(params)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        grads = [torch.full_like(params[0], size) for size in range(100)]
        for grad in grads:
            _, state = tx.step(params, [grad], state)
    stream.synchronize()
    assert (params[0] == -sum(range(100))).all()
