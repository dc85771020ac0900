"""Every factory on the GPU, beside the CPU."""

import pytest
import torch

import gradrail
from tests.conformance.subjects import FACTORIES, PARTS, build, steps, tree
from tests.gpu.cuda import no_sync
from tests.support import (
    DTYPES,
    assert_close,
    run,
)
from tests.triton.device import fetched, sent


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("backend", ["auto", "foreach", "per_leaf"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_it_matches_the_cpu_without_a_sync(name, backend, inplace, dtype):
    params, grads = tree(0, dtype=dtype), steps(dtype)
    tx, inputs = build(name, backend), sent([params, grads])
    with no_sync():
        outputs, state = run(tx, *inputs, inplace)
        gradrail.metrics(state)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-4 if name in PARTS else 0)
    expected = run(build(name), params, grads)[0]
    assert_close(fetched(outputs), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_tree_may_be_split_over_cpu_and_gpu(name, inplace):
    def split(value):
        return {**sent(value), "bias": value["bias"]}

    outputs, _ = run(build(name), split(tree(0)), map(split, steps()), inplace)
    assert [output["bias"].device.type for output in outputs] == ["cpu"] * len(outputs)
    expected = run(build(name), tree(0), steps())[0]
    assert_close(fetched(outputs), expected, rtol=1e-4, atol=1e-4)
