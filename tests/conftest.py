import collections
import gc
import os

import hypothesis
import pytest
import torch

from gradrail._program.verifier import faults
from gradrail._rule import planner
from gradrail._targets import native
from gradrail._targets.device_kernel import DeviceKernel
from gradrail._targets.native.assembler import Kernel
from gradrail._targets.triton.compiler import is_interpreting
from tests.accelerator import pretend
from tests.covering import without_repeats
from tests.forks import GC_THRESHOLD
from tests.support import ROUTES, backends

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="session")
def _verify_every_program():
    def verifying(make):
        def made(kernel, program, *args):
            make(kernel, program, *args)
            assert not list(faults(program))

        return made

    with pytest.MonkeyPatch.context() as monkeypatch:
        for kind in (Kernel, DeviceKernel):
            monkeypatch.setattr(kind, "__init__", verifying(kind.__init__))
        yield


def _backend_argument(name, monkeypatch):
    if name == "accelerator":
        pretend(monkeypatch)
        return "auto"
    if name == "fallback":
        monkeypatch.setattr("gradrail._targets.native.MISSING", "switched off for this test")
        return "auto"
    return name


@pytest.fixture(params=backends(*ROUTES))
def backend(request, monkeypatch):
    """Torch's operations, and "auto" with the extension, without it, and on a GPU."""
    return _backend_argument(request.param, monkeypatch)


@pytest.fixture(params=backends("auto", "per_leaf", "accelerator"))
def route(request, monkeypatch):
    """A backend for each way to run a formula. The others share their programs with these."""
    return _backend_argument(request.param, monkeypatch)


_SIMD = ["baseline", "avx2", "avx512"]
_WIDEST = {"AVX2": 1, "AVX512": 2}.get(torch.backends.cpu.get_cpu_capability(), 0)


@pytest.fixture(params=_SIMD[: _WIDEST + 1])
def simd(request):
    """Each instruction set that this CPU has, for the extension's loops."""
    assert native._kernels.choose_simd(request.param) == request.param
    yield request.param
    native._kernels.choose_simd()


@pytest.fixture
def accelerator(monkeypatch):
    pretend(monkeypatch)


@pytest.fixture
def taken(monkeypatch):
    """Counts the CPU kernel's "steps" in place, its "evaluations", and its new "programs".

    It also counts the steps "on a device".
    """
    counter = collections.Counter()
    make = Kernel.__init__
    planner._shared.cache_clear()

    def made(*args):
        counter["programs"] += 1
        make(*args)

    def watched(method, name):
        def call(*args):
            result = method(*args)
            counter[name] += type(result) is tuple
            return result

        return call

    monkeypatch.setattr(Kernel, "run", watched(Kernel.run, "steps"))
    monkeypatch.setattr(Kernel, "evaluate", watched(Kernel.evaluate, "evaluations"))
    monkeypatch.setattr(DeviceKernel, "run", watched(DeviceKernel.run, "on a device"))
    monkeypatch.setattr(Kernel, "__init__", made)
    return counter


@pytest.fixture(
    params=backends(pytest.param("auto", id="branching"), pytest.param("per_leaf", id="selecting"))
)
def way(request):
    """A backend for each of the two ways in which a step can be skipped."""
    return request.param


@pytest.fixture(params=[True, False], ids=["inplace", "functional"])
def inplace(request):
    return request.param


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)
    if is_interpreting():
        from tests.triton.interpreter import hasten

        hasten()


@pytest.hookimpl(wrapper=True)
def pytest_collect_file():
    # Only the source has doctests, and the search for them goes through all that a module imports.
    return [collector for collector in (yield) if type(collector) is pytest.Module]


def pytest_collection_finish():
    # Or each full collection would walk all that torch, JAX and the parameters of the tests hold.
    gc.freeze()
    # The workers have a core each, and their idle threads would spin on each other's.
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for the programs that they start


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="run only each test's first case")
    parser.addoption("--every-case", action="store_true", help="thin out no product of parameters")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # This comes before -k and -m, so that they select from the same cases.
    if not config.getoption("--every-case"):
        items[:] = without_repeats(items)
    yield
    if config.getoption("--one-case"):
        firsts = {item.nodeid.split("[")[0]: item for item in reversed(items)}
        items[:] = reversed(firsts.values())
