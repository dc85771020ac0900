"""What every public factory promises in eager mode."""

import contextlib
import copy as copying
import io
import pickle
from collections import OrderedDict
from functools import partial

import optree
import pytest
import torch
import torchopt

import gradrail
from gradrail._base.devices import CPU, is_host
from gradrail._rule.stage import FACTORIES as REGISTERED
from tests.conformance.subjects import (
    COME_LAST,
    FACTORIES,
    MUONS,
    OPTIMIZERS,
    PARTS,
    SQUARING,
    WATCHERS,
    WITH_BACKEND,
    build,
    converted,
    steps,
    tree,
    untested,
)
from tests.support import (
    FLOAT8,
    INF,
    assert_close,
    assert_same,
    by_name_too,
    copy,
    doubles,
    extras,
    once,
    run,
)

pytestmark = pytest.mark.slow

# A leaf's noise goes by its index.
UNORDERED = [name for name in FACTORIES if name != "add_noise"]


@pytest.fixture(params=FACTORIES)
def name(request):
    return request.param


def form(state):
    leaves, structure = optree.tree_flatten(state)
    return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]


def same_unless_fused(name):
    return assert_close if name in PARTS else assert_same


def assert_same_kind(name, output, grad):
    is_frozen = name == "freeze" and grad.dim() > 1
    assert (
        output is None if is_frozen else (output.dtype, output.layout) == (grad.dtype, grad.layout)
    )


def moments_in(state):
    entries = optree.tree_flatten_with_path(state)[:2]
    return [x for path, x in zip(*entries, strict=True) if "moments" in path]


def without_moments(state):
    return optree.tree_map_with_path(lambda path, x: None if "moments" in path else x, state)


def test_it_is_the_one_type_and_has_a_readable_repr(name):
    tx = build(name)
    assert type(tx) is gradrail.GradientTransformation
    assert isinstance(tx, torchopt.base.GradientTransformation)
    assert tuple(tx) == (tx.init, tx.update)
    shown = repr(tx).removeprefix("partition({True: " if name in MUONS else "")
    assert shown.startswith(f"{name}(" if name in REGISTERED else "clip_by_global_norm(")


def test_no_factory_is_left_out():
    assert not untested()


def test_it_changes_something_in_these_steps(name):
    with contextlib.nullcontext() if name in WATCHERS else pytest.raises(AssertionError):
        assert_close(run(build(name), tree(0), steps())[0], steps())


@pytest.mark.parametrize("duplicate", [copying.deepcopy, lambda tx: pickle.loads(pickle.dumps(tx))])
def test_it_pickles_and_deep_copies(name, duplicate):
    tx = build(name)
    assert_same(run(duplicate(tx), tree(0), steps()), run(tx, tree(0), steps()))


@by_name_too
def test_backends_and_modes_agree_with_float64(name, backend):
    wide = run(build(name, "per_leaf"), tree(0, dtype=torch.float64), steps(torch.float64))[0]
    both = [run(build(name, backend), tree(0), steps(), inplace)[0] for inplace in (True, False)]
    # An optimizer's sums can cancel, so its error goes with the size of their terms.
    atol = 1e-5 if name in PARTS else 1e-7
    assert_close(converted(doubles, both), [wide, wide], rtol=1e-5, atol=atol)
    # Triton has a lone clip only in place.
    compare = assert_close if backend == "triton" else same_unless_fused(name)
    compare(*both)


def test_each_mode_keeps_its_promise(name, backend, inplace):
    tx, params = build(name, backend), tree(0)
    state = tx.init(params)
    for grads in steps():
        old_moments = moments_in(state)
        old_state = without_moments(state) if inplace else state
        before, more = copy([grads, params, old_state]), extras(tx, grads)
        updates, state = tx.update(grads, state, params=params, inplace=inplace, **more)
        moments = list(zip(moments_in(state), old_moments, strict=True))
        if name == "soap" and not inplace:  # between two refinements it passes its bases on
            bases = optree.tree_leaves(state["moments"]["bases"])
            moments = [(new, old) for new, old in moments if all(new is not x for x in bases)]
        # Unless it is fused, a wrapper may still skip after `inner`, which so writes new moments.
        assert all((new is old) == inplace for new, old in moments) or name == "cautious"
        assert_same([params, old_state], before[1:])
        assert list(updates) == list(grads)
        if name == "freeze":
            assert updates == {"weight": None, "bias": grads["bias"], "conv": [None]}
            continue
        same = optree.tree_map(lambda new, old: new.data_ptr() == old.data_ptr(), updates, grads)
        if inplace:
            assert all(optree.tree_leaves(optree.tree_map(lambda a, b: a is b, updates, grads)))
        else:
            assert_same(grads, before[0])
            assert optree.tree_leaves(same) == [name == "masked", False, False]


def test_the_state_is_plain_and_keeps_its_form(name, backend):
    tx = build(name, backend)
    fresh, (_, state) = tx.init(tree(0)), run(tx, tree(0), steps() * 3)
    assert type(state) is dict
    assert form(state) == form(fresh)
    assert not any(leaf._is_view() for leaf in optree.tree_leaves(state))
    file = io.BytesIO()
    torch.save(state, file)
    assert_same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), state)


def test_metrics_are_detached_scalars_that_agree_across_backends(name, backend):
    tx, params = build(name, backend), tree(0)
    state = tx.init(params)
    for grads in steps():
        grads = converted(torch.Tensor.requires_grad_, grads)
        _, state = tx.update(grads, state, params=params, inplace=False, **extras(tx, grads))
    found = gradrail.metrics(state)
    has_a_rate = any("lr" in key.split("/")[1] for key in found)
    assert bool(found) == (has_a_rate or name not in (*PARTS, "freeze"))
    assert all(value.dim() == 0 and not value.requires_grad for value in found.values())
    assert_close(found, gradrail.metrics(run(build(name), params, steps())[1]))


@pytest.mark.parametrize("name", UNORDERED)
def test_a_leaf_that_is_always_none_is_as_good_as_absent(name, way, inplace):
    def padded(value):
        return {**value, "aux": None, "zzz": [None]}

    outputs, _ = run(build(name, way), padded(tree(0)), map(padded, steps()), inplace)
    assert_close(outputs, [padded(x) for x in run(build(name, way), tree(0), steps())[0]])


@pytest.mark.parametrize("name", [name for name in FACTORIES if name not in (*PARTS, "freeze")])
def test_none_leaves_may_come_and_go(name, backend, inplace):
    absent, zeroed = steps(bad=False), steps(bad=False)
    for step, key in [(0, "weight"), (2, "bias"), (6, "weight")]:
        absent[step][key], zeroed[step][key] = None, torch.zeros_like(zeroed[step][key])
    # Zeros would decay an optimizer's moments, as None does not.
    tx = build(name, backend, **({"decay": 1.0} if name == "normalized_momentum" else {}))
    outputs, expected = (run(tx, tree(0), grads, inplace)[0] for grads in (absent, zeroed))
    for grads, output, wanted in zip(absent, outputs, expected, strict=True):
        for key in output:
            assert output[key] is None or grads[key] is not None or name == "accumulate"
            if output[key] is not None or grads[key] is not None:
                assert_close(output[key], wanted[key])


# Prodigy's leaves share an estimate, and the noise goes by the tree's step.
@pytest.mark.parametrize("name", [name for name in PARTS if name not in ("add_noise", "prodigy")])
def test_for_a_leaf_that_is_none_the_step_never_happened(name, backend, inplace):
    absent, kept = steps(bad=False), [1, 2, 4, 5, 7]
    for step in (0, 3, 6):
        absent[step]["weight"] = None
    outputs, _ = run(build(name, backend), tree(0), absent, inplace)
    expected, _ = run(build(name, backend), tree(0), [absent[step] for step in kept], inplace)
    assert [step for step, output in enumerate(outputs) if output["weight"] is not None] == kept
    assert_close([outputs[step]["weight"] for step in kept], [x["weight"] for x in expected])


@pytest.mark.parametrize("empty", [None, [], [None]])
def test_a_tree_without_tensors_comes_back(name, way, inplace, empty):
    assert run(build(name, way), empty, [empty] * 3, inplace)[0] == [empty] * 3


@pytest.mark.filterwarnings("ignore:.*gives no leaf the label")
def test_init_may_see_a_list_where_update_sees_a_tuple(name):
    flat = [optree.tree_leaves(grads) for grads in steps()]
    tx, params = build(name), optree.tree_leaves(tree(0))
    outputs, _ = run(tx, tuple(params), map(tuple, flat), state=tx.init(params))
    assert_same(outputs, [tuple(output) for output in run(tx, params, flat)[0]])


@pytest.mark.parametrize(
    ("dtype", "size"), [(torch.float16, 6e4), (torch.bfloat16, 3e38), (torch.float32, 3e38)]
)
def test_the_top_of_the_range_does_not_overflow(name, backend, inplace, dtype, size):
    if not is_host(CPU):  # where norm / limit must stay below 1e38
        size = min(size, 1e37)
    params = tree(0, dtype=dtype)
    grads = [converted(lambda x: x.sign() * size, step) for step in steps(dtype, bad=False)]
    # A sum of such gradients is out of range, and so is a square but for fp16's.
    needs_clip = name in ("cautious", "sgd", "trace") or (
        name in SQUARING and dtype != torch.float16
    )
    clip = [gradrail.clip_by_global_norm(1.0)] * needs_clip
    wide = converted(doubles, [params, grads])
    # Matrices of signs have repeated eigenvalues, and so no one basis.
    expected, _ = run(gradrail.chain(*clip, build(name, max_precond_dim=0)), *wide)
    outputs, _ = run(
        gradrail.chain(*clip, build(name, backend, max_precond_dim=0)), params, grads, inplace
    )
    assert_close(converted(doubles, outputs), expected, rtol=0.02, atol=1e-3)


KINDS = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr() if x.dim() == 2 else x,
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "float8": lambda x: x.to(FLOAT8[2]),
}
# These refuse complex leaves, or count their imaginary zeros as entries.
REAL = ["adafactor", "add_noise", "cautious", "normuon", "soap"]


@pytest.mark.parametrize("kind", KINDS)
def test_unusual_leaves_keep_their_kind(name, kind, way, inplace, request):
    check_kind(KINDS[kind], name, way, inplace, request, rtol=0.5 if kind == "float8" else 1e-5)


@pytest.mark.parametrize("name", [name for name in FACTORIES if name not in REAL])
def test_complex_leaves_keep_their_kind(name, way, inplace, request):
    check_kind(lambda x: x.to(torch.complex64), name, way, inplace, request, rtol=1e-5)


def check_kind(convert, name, way, inplace, request, rtol):
    if way == "triton":  # which refuses most of these when it is asked for by name
        request.getfixturevalue("accelerator")
        way = "auto"
    grads = converted(convert, steps())
    params = converted(lambda x: convert(x).to_dense(), tree(0))
    outputs, _ = run(build(name, way), params, grads, inplace)
    optree.tree_map(partial(assert_same_kind, name), outputs, grads, none_is_leaf=True)
    plain = converted(lambda x: doubles(x).real, [params, grads])
    actual = converted(lambda x: doubles(x).real, outputs)
    atol = max(rtol / 100, 1e-5 if name in (*MUONS, "soap") else 0)
    assert_close(actual, run(build(name), *plain)[0], rtol=rtol, atol=atol)


def test_a_checkpoint_resumes_bit_for_bit(name, backend):
    outputs, final = run(build(name, backend), tree(0), steps())
    file = io.BytesIO()
    torch.save(gradrail.state_dict(run(build(name, backend), tree(0), steps()[:3])[1]), file)
    tx, saved = build(name, backend), torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    state = gradrail.load_state_dict(tx.init(tree(0)), saved)
    assert_same(run(tx, tree(0), steps()[3:], state=state), (outputs[3:], final))


@pytest.mark.filterwarnings("ignore:.*gives no leaf the label")
@pytest.mark.parametrize("name", [name for name in FACTORIES if name not in COME_LAST])
def test_attached_it_does_what_it_does_alone(name):
    params = dict(zip("abc", optree.tree_leaves(tree(0)), strict=True))
    optimizer = torch.optim.SGD(params.items(), lr=1.0)
    tx = build(name)
    handle, state = gradrail.attach(optimizer, tx), tx.init(params)
    for step in steps(bad=False):
        grads = dict(zip(params, optree.tree_leaves(step), strict=True))
        more = extras(tx, grads)
        updates, state = tx.update(grads, state, params=params, inplace=False, **more)
        expected = {
            k: x.clone() if updates[k] is None else x - updates[k] for k, x in params.items()
        }
        for key, param in params.items():
            param.grad = grads[key]
        optimizer.step(**more)
        same_unless_fused(name)([params, handle.metrics()], [expected, gradrail.metrics(state)])


def test_behind_a_guard_a_bad_step_leaves_no_trace(name, way, inplace):
    tx, dirty = gradrail.skip_nonfinite(build(name, way), backend=way), steps()
    outputs, state = run(tx, tree(0), dirty, inplace)
    zeros = converted(torch.zeros_like, dirty.pop(4))
    assert_same(
        outputs.pop(4), {**zeros, "weight": None, "conv": [None]} if name == "freeze" else zeros
    )
    assert_close((outputs, state["inner"]), run(build(name, way), tree(0), dirty, inplace))


@pytest.mark.parametrize("name", UNORDERED)
def test_the_order_of_the_keys_may_change_from_step_to_step(name, inplace):
    mixed = [OrderedDict(grads) if index % 2 else grads for index, grads in enumerate(steps())]
    outputs, _ = run(build(name), tree(0), mixed, inplace)
    assert_close(list(map(dict, outputs)), run(build(name), tree(0), steps(), inplace)[0])


def test_mistakes_are_named_and_nothing_is_written(name):
    tx, grads = build(name), tree(1, scale=9)
    other = build("clip_by_value" if name != "clip_by_value" else "chain")
    with pytest.raises(TypeError, match="needs the state that its own init returned"):
        tx.update(grads, other.init(grads), params=grads)
    with pytest.raises(TypeError, match=r"update\(updates, state\)"):
        tx.update(tx.init(grads), grads)
    with pytest.raises(TypeError, match=r"updates\['conv'\]\[0\] is torch.int64"):
        once(tx, {**grads, "conv": [torch.ones(5, 2, 2, dtype=torch.int64)]}, params=tree(0))
    with pytest.raises(TypeError, match="'colour'"):
        tx.update(grads, tx.init(grads), colour=1)
    with pytest.raises(TypeError, match=f"call it, as in {name}"):
        gradrail.chain(FACTORIES[name])
    assert_same(grads, tree(1, scale=9))


@pytest.mark.parametrize("name", [name for name in FACTORIES if name not in OPTIMIZERS])
def test_infinite_thresholds_turn_it_off(name, backend):
    off = dict.fromkeys(["bound", "max_norm", "max_rms", "ratio", "sigmas", "threshold"], INF)
    off |= {"growth": INF, "quantile": 1, "every": 1, "inner": gradrail.chain()}
    off["mask"] = name != "freeze"
    off["transformations"] = dict.fromkeys([True, False], gradrail.chain())
    tx = (
        gradrail.chain()
        if name == "chain"
        else build(name, backend if name in WITH_BACKEND else "auto", **off)
    )
    assert_same(run(tx, tree(0), steps(bad=False))[0], steps(bad=False))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_step_is_update_and_then_apply_updates(name, backend, inplace, dtype):
    tx, params, expected = build(name, backend), tree(0, dtype=dtype), tree(0, dtype=dtype)
    state, other = tx.init(params), tx.init(params)
    for grads in steps(dtype, bad=False):
        more, olds, before = extras(tx, grads), params, copy([params, grads, state])
        updates, other = tx.update(grads, other, expected, inplace=False, **more)
        expected = torchopt.apply_updates(expected, updates, inplace=False)
        params, following = tx.step(params, grads, state, inplace=inplace, **more)
        assert_close([params, following], [expected, other], rtol=1e-4, atol=1e-5)
        if inplace:
            assert params is olds
        else:
            assert_same([olds, grads, state], before)
        state = following
