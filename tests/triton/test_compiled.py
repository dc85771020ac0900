"""The kernels of the built-in chains, compiled for three GPUs that need not be here."""

import functools
import re
import subprocess

import pytest
import torch
import triton

import gradrail
from gradrail._targets import choice
from gradrail._targets.triton import compiler
from gradrail._targets.triton.kernel import TritonKernel
from gradrail._targets.triton.launches import Launch
from gradrail._targets.triton.source import ARGUMENTS
from tests.conformance.subjects import is_matrix
from tests.core.test_rule import custom

GPUS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
SIGNATURE = dict(zip(ARGUMENTS, ["*i64"] * 3 + ["*fp64"] * 2, strict=True))
SCHEDULE = gradrail.warmup_cosine_schedule(0.1, 10, 100)


def guarded(*rest):
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), *rest)


def narrow(**options):
    return guarded(gradrail.low_precision(gradrail.adamw(), **options))


def every_function():
    def apply(grads, state):
        bent = torch.atan2(grads.tanh(), grads.exp() ** grads.abs().log())
        bent = bent.log1p().expm1().sigmoid().relu().reciprocal()
        single = ((grads * bent).sum().cos().log2() % 3).trunc()
        return bent * single * grads.max("leaf").amin(), {}

    return gradrail.Rule(lambda params: {}, apply, fuse=True)


SINGLE, MIXED = [torch.float32], [torch.float32, torch.bfloat16, torch.float16]
CHAINS = {
    "adamw": (guarded(gradrail.adamw(SCHEDULE, mask=is_matrix)), MIXED),
    "the class": (functools.partial(gradrail.optim.AdamW, max_grad_norm=1.0), MIXED),
    "adam in float64": (guarded(gradrail.adam()), [torch.float64]),
    "lion": (guarded(gradrail.lion()), MIXED),
    "sgd": (gradrail.accumulate(guarded(gradrail.sgd(0.1, 0.9)), 2), SINGLE),
    "rmsprop": (guarded(gradrail.rmsprop(momentum=0.9)), SINGLE),
    "lamb": (guarded(gradrail.lamb(), gradrail.average_params()), SINGLE),
    "adafactor": (guarded(gradrail.adafactor()), [torch.bfloat16]),
    "prodigy": (guarded(gradrail.prodigy()), SINGLE),
    "stochastic, 8 bits": (narrow(weights="stochastic", moments="8bit"), [torch.bfloat16]),
    "compensated, 8 bits": (narrow(weights="compensated", moments="8bit"), [torch.bfloat16]),
    "compensated, bf16": (narrow(weights="compensated", moments=torch.bfloat16), [torch.float16]),
    "guard and clip": (guarded(), MIXED),
    "3-norm": (gradrail.clip_by_global_norm(1.0, 3.0), SINGLE),
    "by value": (
        gradrail.chain(gradrail.zero_nonfinite(), gradrail.clip_by_value(SCHEDULE)),
        MIXED,
    ),
    "by leaf": (gradrail.chain(gradrail.monitor(), gradrail.clip_by_leaf_ema()), SINGLE),
    "by unit": (gradrail.clip_by_param_norm(), MIXED),
    "adaptive": (gradrail.skip_outliers(gradrail.clip_by_zscore()), SINGLE),
    "quantile": (gradrail.clip_by_quantile(), SINGLE),
}


def launches_of(tx, dtypes, monkeypatch):
    """Those that a GPU would get for a step on a few hundred leaves."""
    found = []
    monkeypatch.setattr("gradrail._base.devices.HOST_TYPE", None)
    monkeypatch.setattr(choice.triton, "device_refusal", lambda device: None)
    monkeypatch.setattr(TritonKernel, "_take", lambda self, *_: found.append(self.runner.launches))
    params = {f"{x}{i}": torch.ones(4, 2, dtype=x) for x in dtypes for i in range(200)}
    params["bias"] = torch.ones(4, dtype=dtypes[0])
    params["large"] = torch.ones(64, 64, dtype=dtypes[0])
    grads = {key: x.clone() for key, x in params.items()}
    if isinstance(tx, functools.partial):
        for key, param in params.items():
            param.grad = grads[key]
        tx(params.values()).step()
    else:
        tx.step(params, grads, tx.init(params))
    return [launch for launch in found[0] if isinstance(launch, Launch)]


def compiled_for(gpu, launch):
    source = triton.compiler.ASTSource(compiler.function_of(launch.name, launch.text), SIGNATURE)
    target = triton.backends.compiler.GPUTarget(*GPUS[gpu])
    return triton.compile(source, target, launch.options(target.warp_size))


def used(resource, kernel, folder):
    """How much of it an NVIDIA kernel takes for each thread."""
    (folder / "kernel.cubin").write_bytes(kernel.asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "kernel.cubin"]
    report = subprocess.check_output(command, cwd=folder, text=True)
    return int(re.search(rf"{resource}:(\d+)", report)[1])


def spilled_bytes(gpu, kernel, folder):
    if gpu.startswith("gfx"):
        return 4 * int(re.search(r"\.vgpr_spill_count:\s*(\d+)", kernel.asm["amdgcn"])[1])
    # The library's cosine has arrays of its own on the stack, each at a multiple of 8 bytes.
    arrays = re.findall(r"__local_depot\d+\[(\d+)\]", kernel.asm["ptx"])
    return used("STACK", kernel, folder) - sum(8 * triton.cdiv(int(size), 8) for size in arrays)


def flushing_in(gpu, kernel):
    """What would treat a float32 subnormal as 0."""
    if gpu.startswith("gfx"):
        return re.findall(r"float_denorm_mode_32 [012]", kernel.asm["amdgcn"])
    # The library also uses `.ftz` on numbers that it has scaled, and on a float64's high word.
    high_words = re.findall(r"setp\.\w+\.f32.*(%r\d+), 0f4086232B", kernel.asm["ptx"])
    found = re.findall(r"(\S+\.ftz\S*\.f32)\s+(%\w+)", kernel.asm["ptx"])
    return [x for x, result in found if x[:3] not in ("ex2", "rcp") and result not in high_words]


def count_vectors(gpu, kernel, kind):
    """How many loads or stores move a thread's whole share of a tile, or 16 bytes of it."""
    if gpu.startswith("gfx"):
        return len(re.findall(rf"global_{kind}_dwordx[24] ", kernel.asm["amdgcn"]))
    short = {"load": "ld", "store": "st"}[kind]
    return len(re.findall(rf"{short}\.global\.(?:v[24]\.b32|v2\.b64)", kernel.asm["ptx"]))


def count_in_aligned_branches(launch, kind):
    """Bytes do not count, since a thread's whole share of those is a word or two."""
    pointers = re.findall(r"(v\d+) = tl\.multiple_of(?!.*uint8)", launch.text)
    return sum(f"tl.{kind}({pointer} + " in launch.text for pointer in pointers)


# NVIDIA's two go through the same compiler, so the older gets a chain of each kind.
@pytest.mark.parametrize(
    ("name", "gpu"),
    [(name, gpu) for name in CHAINS for gpu in ("sm_90", "gfx942")]
    + [(name, "sm_80") for name in ("adamw", "adafactor", "compensated, 8 bits", "by unit")],
)
def test_it_compiles_with_vector_instructions_and_no_spills(name, gpu, monkeypatch, tmp_path):
    launches = launches_of(*CHAINS[name], monkeypatch)
    assert any(launch.is_a_pass for launch in launches)
    for launch in launches:
        kernel = compiled_for(gpu, launch)
        assert not flushing_in(gpu, kernel)
        assert spilled_bytes(gpu, kernel, tmp_path) == 0
        if launch.is_a_pass and launch.blocks is None:  # a tile along an axis is no run of memory
            assert count_in_aligned_branches(launch, "load")
            for kind in ("load", "store"):
                assert count_vectors(gpu, kernel, kind) >= count_in_aligned_branches(launch, kind)


@pytest.mark.parametrize("name", ["adamw", "stochastic, 8 bits", "compensated, 8 bits"])
def test_a_pass_leaves_room_for_a_quarter_of_the_threads(name, monkeypatch, tmp_path):
    for launch in [x for x in launches_of(*CHAINS[name], monkeypatch) if x.is_a_pass]:
        assert used("REG", compiled_for("sm_90", launch), tmp_path) <= 128


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_a_maximum_along_an_axis_compiles(gpu, monkeypatch, tmp_path):
    tx = custom(lambda g, s: (g * g.max(axis=-1) + g.max(axis=-2), {}), fuse=True)
    folds = [launch for launch in launches_of(tx, SINGLE, monkeypatch) if launch.name == "fold"]
    assert [spilled_bytes(gpu, compiled_for(gpu, launch), tmp_path) for launch in folds] == [0, 0]


@pytest.mark.parametrize("gpu", ["sm_90", "gfx942"])
def test_each_gpu_has_the_functions_that_numpy_stands_in_for(gpu, monkeypatch):
    launches = launches_of(gradrail.factory(every_function)(), SINGLE, monkeypatch)
    called = {x for launch in launches for x in re.findall(r"libdevice\.(\w+)", launch.text)}
    assert called == set(vars(compiler._interpreted_library()))
    for launch in launches:
        kernel = compiled_for(gpu, launch)
        assert kernel.kernel
        assert not flushing_in(gpu, kernel)


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("picks", [1, 2])
def test_a_barrier_parts_each_write_to_the_arena_from_its_reads(length, picks, monkeypatch):
    def apply(grads, state):
        return grads * (state["_x"] * grads.norm()).gather(0, state["_k"]).sum(), {}

    first = {"_x": torch.ones(length), "_k": torch.zeros(picks, dtype=torch.int64)}
    launches = launches_of(custom(apply, lambda params: first, fuse=True), SINGLE, monkeypatch)
    (text,) = [launch.text for launch in launches if not launch.is_a_pass]
    for phase in text.split("tl.debug_barrier()"):
        written, read = (set(re.findall(rf"{x}\(arena \+ (\d+)", phase)) for x in ("store", "load"))
        assert not written & read
    assert "load(arena" in text
