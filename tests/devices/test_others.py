"""What MPS and XPU lack, taken away from the CPU."""

import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import gradrail
from gradrail._base import devices, numbers
from tests.accelerator import pretend
from tests.conformance.subjects import FACTORIES, PARTS, build, steps, tree
from tests.support import INF, NAN, assert_close, once, run, tensor


class Lacking(TorchDispatchMode):
    def __init__(self, name=None):
        super().__init__()
        self.name = name

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.__name__.split(".")[0] == self.name:
            raise NotImplementedError(f"{self.name} is not implemented for this device")
        for number in [*args, *(kwargs or {}).values()]:
            if isinstance(number, float):  # MPS raises where it cannot make a float32 of one
                assert not torch.finfo(torch.float32).max < abs(number) < INF, op
        result = op(*args, **(kwargs or {}))
        assert getattr(result, "dtype", None) != torch.float64
        return result


@pytest.fixture
def without_float64(monkeypatch):
    def take_away():
        pretend(monkeypatch)
        monkeypatch.setattr(devices, "has_float64", lambda device: False)

    return take_away


@pytest.mark.parametrize("name", FACTORIES)
def test_every_rule_works_without_float64(without_float64, name, inplace):
    params, grads = tree(0), steps()
    expected, _ = run(build(name), params, grads)
    without_float64()
    with Lacking():
        outputs, _ = run(build(name), params, grads, inplace)
    assert_close(outputs, expected, rtol=1e-4, atol=1e-4 if name in PARTS else 1e-6)


def test_the_ends_of_the_range_clip_rightly_without_float64(without_float64):
    without_float64()
    with Lacking():
        result, _ = once(gradrail.clip_by_global_norm(1.0), tensor([3e38, 3e38]))
    assert_close(result, torch.full((2,), 0.5**0.5))


@pytest.mark.parametrize("given", [tensor, lambda x: lambda step: x + 0 * step])
def test_tensors_and_schedules_are_checked_without_float64(without_float64, given):
    without_float64()
    ones = torch.ones(2)
    tx = gradrail.chain(gradrail.sgd(given(0.5), given(0.9), weight_decay=given(1.0)))
    with Lacking():
        result, _ = once(tx.chain(gradrail.scale(given(-3.0))), ones.clone(), params=ones)
        assert_close(result, 3 * ones)
        for make, value in [(gradrail.sgd, INF), (gradrail.scale_by_adam, 1.0)]:
            with pytest.raises(ValueError, match="must be"):
                once(make(given(value)), ones)


@pytest.mark.parametrize("name", FACTORIES)
def test_a_checkpoint_from_a_device_without_float64_loads_on_the_cpu(monkeypatch, name):
    params = tree(0)
    grads = steps()
    with monkeypatch.context() as patch:
        pretend(patch)
        patch.setattr(devices, "has_float64", lambda device: False)
        saved = gradrail.state_dict(run(build(name), params, grads[:4])[1])
    state = gradrail.load_state_dict(build(name).init(params), saved)
    outputs, _ = run(build(name), params, grads[4:], state=state)
    assert_close(outputs, run(build(name), params, grads)[0][4:], rtol=1e-4, atol=1e-4)


class OnMps(torch.Tensor):
    """Holds CPU data, but says that it is elsewhere, and refuses float64 as MPS does."""

    @staticmethod
    def __new__(cls, data):
        return cls._make_wrapper_subclass(cls, data.shape, dtype=data.dtype, device="meta")

    def __init__(self, data):
        self.held = data

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = op(*[x.held if isinstance(x, cls) else x for x in args], **kwargs)
        assert result.dtype != torch.float64, op
        return cls(result) if op is torch.ops.aten.detach.default else result


def test_a_state_from_mps_is_moved_before_it_is_cast():
    def from_mps(entries):
        is_float = {k for k, x in entries.items() if torch.is_tensor(x) and x.is_floating_point()}
        return {k: OnMps(x.float() + 3) if k in is_float else x for k, x in entries.items()}

    weight = torch.zeros(2, requires_grad=True)
    tx = gradrail.clip_by_zscore()
    saved = gradrail.state_dict(tx.init(weight))
    state = gradrail.load_state_dict(tx.init(weight), {**saved, "state": from_mps(saved["state"])})
    assert_close(state["clip_by_zscore"]["_mean"], tensor(3.0, torch.float64))
    optimizer = gradrail.Optimizer([weight], tx.chain(gradrail.sgd(1.0)))
    saved = optimizer.state_dict()
    optimizer.load_state_dict({**saved, "state": {0: from_mps(saved["state"][0])}})
    assert optimizer.state[weight]["shared/inner/0/clip_by_zscore/_mean"] == 3


@pytest.mark.parametrize(("has", "dtype"), [(True, torch.float64), (False, torch.float32)])
def test_an_xpu_is_asked_whether_it_has_float64(monkeypatch, has, dtype):
    properties = types.SimpleNamespace(has_fp64=has)
    monkeypatch.setattr(torch.xpu, "get_device_properties", lambda device: properties)
    assert numbers.wide_dtype(torch.device("xpu")) == dtype


def test_without_an_asynchronous_assert_the_host_checks(without_float64):
    without_float64()
    tx = gradrail.skip_nonfinite(max_consecutive=0)
    with Lacking("_assert_async"):
        assert once(tx, tensor([1.0]))[0] == 1
        with pytest.raises(RuntimeError, match="more than max_consecutive=0"):
            once(tx, tensor([NAN]))


@pytest.mark.parametrize(("device", "blocks"), [("cuda", False), ("mps", True), ("xpu", True)])
def test_only_cuda_takes_a_temporary_without_blocking(device, blocks):
    class Watched(torch.Tensor):
        def to(self, device, non_blocking):
            return non_blocking

    assert numbers.move(torch.ones(()).as_subclass(Watched), torch.device(device)) != blocks
