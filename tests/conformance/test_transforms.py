"""What every public factory promises under PyTorch's program transformations."""

from functools import partial

import optree
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import gradrail
from gradrail.testing import check_transformation
from tests.conformance.subjects import (
    FACTORIES,
    FURTHER,
    OPTIMIZERS,
    WITH_BACKEND,
    WITHIN_OPTIMIZERS,
    build,
    converted,
    steps,
    tree,
)
from tests.support import Operations, assert_close, copy, extras, run

pytestmark = pytest.mark.slow

# Inductor takes ten seconds a graph, so it gets one factory for each kind of operation.
# A guard, a clip and AdamW go through it in tests/optimizers/test_inputs.py.
THROUGH_INDUCTOR = ["accumulate", "clip_by_param_norm", "clip_by_quantile"]
# These are compiled as parts of others.
WITHIN_OTHERS = [*WITHIN_OPTIMIZERS, "adam", "adamw"]
WITHIN_OTHERS += ["clip_by_global_norm", "clip_by_value", "clip_grad_norm"]  # in "chain"


def compiler_for(name):
    """The further factories write as the others do, so it is enough that dynamo can trace them."""
    return "inductor" if name in THROUGH_INDUCTOR else "eager" if name in FURTHER else "aot_eager"


def unrolled(tx, params, grads):
    state, outputs = tx.init(params), []
    for step in grads:
        updates, state = tx.update(step, state, params=params, inplace=False, **extras(tx, step))
        outputs.append(updates)
    return outputs, gradrail.metrics(state)


# SOAP's periodic work waits for the device.
@pytest.mark.parametrize("name", [name for name in WITH_BACKEND if name not in ("freeze", "soap")])
@pytest.mark.parametrize("backend", ["foreach", "per_leaf"])
def test_no_scalar_is_read(name, backend, inplace):
    tx, grads = build(name, backend), steps()
    grads[1]["bias"] = None
    with Operations() as seen:
        gradrail.metrics(run(tx, tree(0), grads, inplace)[1])
    assert seen.names
    assert not seen.host_reads()


@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("backend", ["auto", "foreach"])
@pytest.mark.parametrize("kind", ["meta", "fake"])
def test_it_runs_on_tensors_without_data(name, backend, inplace, kind):
    mode = FakeTensorMode()
    convert = mode.from_tensor if kind == "fake" else lambda x: x.to("meta")
    params, grads = converted(convert, [tree(0), steps()[:2]])
    with mode if kind == "fake" else torch.device("cpu"):
        outputs, state = run(build(name, backend), params, grads, inplace)
    grads = [{**x, "weight": None, "conv": [None]} for x in grads] if name == "freeze" else grads
    kinds = converted(lambda x: (type(x), x.device, x.shape, x.dtype), [outputs, grads])
    assert kinds[0] == kinds[1]
    assert {x.device for x in optree.tree_leaves(state)} <= {params["bias"].device}


@pytest.mark.parametrize("name", FACTORIES)
def test_under_vmap_a_bad_step_stays_within_its_task(name):
    tasks = [steps(seed=10, bad=False), steps(seed=20), steps(seed=30)[::-1]]
    params = tree(0)

    def task(grads):
        outputs, state = run(build(name), params, grads)
        # vmap cannot return the None of a frozen leaf.
        return optree.tree_leaves(outputs), gradrail.metrics(state)

    def stacked(values):
        return optree.tree_map(lambda *leaves: torch.stack(leaves), *values)

    assert_close(torch.vmap(task)(stacked(tasks)), stacked([task(grads) for grads in tasks]))


# The backend decides only how a step is withheld, which no optimizer does.
@pytest.mark.parametrize(
    ("name", "way"),
    [(name, "auto") for name in FACTORIES]
    + [(name, "per_leaf") for name in FACTORIES if name not in OPTIMIZERS],
)
def test_it_passes_the_public_checks(name, way):
    tx = build(name, way)
    # SOAP takes its bases as constants, which its own tests allow for.
    skip = ["derivatives"] * (name == "soap")
    # The others do not depend on the backend, or try each themselves.
    skip += ["purity", "backends", "checkpoints", "vmap"] * (way != "auto")
    check_transformation(tx, tree(0), extras=partial(extras, tx), skip=skip)


@pytest.mark.parametrize("name", FACTORIES)
def test_zero_and_bad_steps_leave_the_other_derivatives_finite(name):
    grads = [converted(torch.zeros_like, tree(0))] * 3 + steps()

    def loss(params, grads):
        # Only a guard keeps a NaN out of an optimizer's moments.
        tx = gradrail.skip_nonfinite(build(name)) if name in OPTIMIZERS else build(name)
        outputs, _ = unrolled(tx, params, grads)
        kept = [*outputs[:6], *outputs[9:]]
        return sum(x.square().sum() for x in optree.tree_leaves(kept))

    slopes = torch.func.grad(loss, (0, 1))(tree(0), grads)
    assert all(slope.isfinite().all() for slope in optree.tree_leaves(slopes))


@pytest.mark.parametrize("name", [name for name in FACTORIES if name not in WITHIN_OTHERS])
def test_it_compiles_as_one_graph_and_only_once(name):
    if ("muon" in name or name == "soap") and torch.__version__ < "2.13":
        pytest.skip("older versions of dynamo cannot ask whether a device has autocast")
    torch.compiler.reset()
    # dynamo compiles again when a 0-d float64 input turns into NaN, as an unguarded estimate would.
    tx, (params, *given) = build(name), [tree(0), *steps(bad=name != "prodigy")]
    if name in FURTHER:  # dynamo would trace the same code again for the second matrix
        params, *given = ({key: x[key] for key in ("weight", "bias")} for x in [params, *given])
    update = torch.compile(
        lambda grads, state, more: tx.update(grads, state, params=params, **more),
        fullgraph=True,
        backend=compiler_for(name),
    )
    state, outputs = tx.init(params), []
    with torch._dynamo.config.patch(error_on_recompile=True):
        for grads in copy(given):
            updates, state = update(grads, state, extras(tx, grads))
            assert_close(
                {**grads, "weight": None, "conv": [None]} if name == "freeze" else grads, updates
            )
            outputs.append(copy(updates))
    assert_close((outputs, state), run(tx, params, given))
