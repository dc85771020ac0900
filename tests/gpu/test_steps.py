"""Whole steps on the GPU: with a scaler, compiled, on a side stream and offloaded."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import gradrail
from tests.conformance.subjects import build, steps, tree
from tests.core.test_fused_optimizer import trained
from tests.devices.test_accelerator import OPTIMIZERS
from tests.gpu.cuda import no_sync
from tests.interop.either import any_of_three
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
from tests.triton.device import DEVICE, fetched, in_triton, sent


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
    result, _ = once(gradrail.clip_by_global_norm(limit), sent(grad), inplace)
    assert_clipped_to(result, reference_clip(grad, limit), reference_norm(grad) / limit)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_long_chain_matches_the_cpu_and_compiles_as_one_graph(compiled, inplace):
    names = ["skip_loss_spikes", "skip_nonfinite", "clip_by_zscore", "normalized_momentum"]
    tx = gradrail.chain(*(build(name, inner=None) for name in names))
    torch.compiler.reset()
    update = torch.compile(tx.update, fullgraph=True) if compiled else tx.update
    params = sent(tree(0))
    state, outputs = tx.init(params), []
    for grads in sent(steps()):
        updates, state = update(grads, state, params, inplace=inplace, **extras(tx, grads))
        outputs.append(updates)
    assert_close(fetched((outputs, state)), run(tx, tree(0), steps()))


@any_of_three
def test_under_a_grad_scaler_it_clips_unscaled_gradients_and_counts_an_overflow(make):
    weight = torch.zeros(2, device=DEVICE, requires_grad=True)
    optimizer, handle = make([weight], build("skip_nonfinite").chain)
    scaler = torch.amp.GradScaler(DEVICE)
    for grad in ([torch.nan, 1.0], [3.0, 4.0], [0.1, 0.0]):
        optimizer.zero_grad()
        scaler.scale(weight @ sent(tensor(grad))).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(weight.detach().cpu(), tensor([-0.7, -0.8]))
    assert handle.metrics()["skip_nonfinite/skipped_steps"] == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("method", ["step", "update"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_guarded_step_matches_the_cpu_without_a_sync(name, method, dtype):
    tx = gradrail.chain(gradrail.skip_nonfinite(), build("clip_by_global_norm"), OPTIMIZERS[name]())
    inputs = sent([tree(0, dtype=dtype), steps(dtype)])
    with no_sync():
        results = trained(tx, *inputs, method)
    expected = trained(tx, tree(0, dtype=dtype), steps(dtype), method)
    tolerance = 1e-12 if dtype == torch.float64 else max(4 * torch.finfo(dtype).eps, 1e-4)
    assert_close(fetched(results), expected, rtol=tolerance, atol=tolerance)


def test_steps_on_a_side_stream_with_new_gradients_each_time():
    module = torch.get_device_module(DEVICE)
    size, count = (1 << 20, 100) if DEVICE == "cuda" else (8, 3)
    params, stream = [torch.zeros(size, device=DEVICE)], module.Stream()
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.sgd(1.0))
    state = tx.init(params)
    stream.wait_stream(module.current_stream())
    with module.stream(stream):
        grads = [torch.full_like(params[0], k) for k in range(count)]
        for grad in grads:
            _, state = tx.step(params, [grad], state)
    module.synchronize()
    assert (params[0] == -sum(range(count))).all()


def test_the_host_asks_torch_nothing_about_plain_tensors_under_a_default_device():
    asked = []

    class Asked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            asked.append(function)
            return function(*args, **(kwargs or {}))

    params = [torch.zeros(2, device=DEVICE, requires_grad=True) for _ in range(300)]
    grads, tx = [torch.ones_like(param) for param in params], gradrail.sgd(1.0)
    _, state = tx.step(params, grads, tx.init(params))
    with in_triton(), Asked():
        tx.step(params, grads, state)
    assert len(asked) < len(params)


@pytest.mark.parametrize("name", ["AdamW", "Muon"])
def test_fsdp2_may_offload_to_the_cpu(name, tmp_path):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path / 'store'}", world_size=1, rank=0)
    try:
        model = torch.nn.Linear(4, 4, bias=False)
        whole = copy.deepcopy(model)
        mesh = dist.device_mesh.init_device_mesh(DEVICE, (1,))
        fully_shard(model, mesh=mesh, offload_policy=CPUOffloadPolicy(pin_memory=False))
        inputs = torch.randn(8, 4)
        for own, given in [(model, sent(inputs)), (whole, inputs)]:
            own(given).square().sum().backward()
            getattr(gradrail.optim, name)(own.parameters(), 0.1, max_grad_norm=0.1).step()
        assert_close(model.weight.to_local().detach(), whole.weight.detach(), rtol=1e-3, atol=1e-3)
    finally:
        dist.destroy_process_group()
