"""A rule means one thing, on every backend and in both modes."""

import gc
import signal
import sys
import weakref

import pytest
import torch
from torch.func import grad, vmap

import gradrail
from gradrail import accumulate, adam, adamw, chain, low_precision, partition, sgd
from tests.support import NAN, assert_close, assert_same, copy, tensor

FUSE = pytest.mark.parametrize("fuse", [False, True, "static"])


@gradrail.factory
def custom(apply, init=lambda params: {}, **options):
    return gradrail.Rule(init, apply, **options)


def clip(**options):
    return gradrail.clip_by_global_norm(100.0, **options)


def walk(tx, gradients, inplace, start=0.0):
    """One weight after each step, and the last state."""
    weight, found = tensor(start), []
    state = tx.init(weight)
    for gradient in gradients:
        weight, state = tx.step(weight, tensor(gradient), state, inplace=inplace)
        found.append(weight.item())
    return found, state


def near(*values):
    return pytest.approx(list(values), abs=1e-6)


# A withheld step


def test_what_accumulate_holds_back_does_not_reach_a_later_optimizer(backend, inplace):
    tx = chain(accumulate(clip(backend=backend), 2, backend=backend), adam(0.1, backend=backend))
    assert walk(tx, [1.0] * 4, inplace)[0] == near(0, -0.1, -0.1, -0.2)


def test_a_guard_with_an_inner_also_guards_what_follows(backend, inplace):
    guard = gradrail.skip_nonfinite(clip(backend=backend), backend=backend)
    tx = chain(guard, adam(0.1, backend=backend))
    assert walk(tx, [1.0, NAN], inplace)[0] == near(-0.1, -0.1)


def test_an_average_after_accumulate_moves_once_a_group(backend, inplace):
    tx = chain(accumulate(sgd(1.0, backend=backend), 4), gradrail.average_params(0.5))
    found, state = walk(tx, [1.0] * 8, inplace)
    assert gradrail.eval_params(state, tensor(found[-1])) == -1.25


def test_a_guard_inside_low_precision_reaches_an_average_after_it(backend, inplace):
    guarded = chain(gradrail.skip_nonfinite(backend=backend), sgd(1.0, backend=backend))
    tx = chain(low_precision(guarded, moments=torch.bfloat16), gradrail.average_params(0.5))
    found, state = walk(tx, [1.0, NAN], inplace)
    assert gradrail.eval_params(state, tensor(found[-1])) == -0.5


def test_a_weight_that_never_has_a_gradient_does_not_decay_under_accumulate(backend, inplace):
    tx = accumulate(sgd(0.1, weight_decay=1.0, backend=backend), 2, backend=backend)
    params = [tensor(1.0), tensor(1.0)]
    state = tx.init(params)
    for _ in range(2):
        params, state = tx.step(params, [tensor(0.0), None], state, inplace=inplace)
    assert [x.item() for x in params] == near(0.9, 1)


def test_a_leaf_that_is_none_in_the_last_micro_batch_moves_under_low_precision(backend, inplace):
    inner = accumulate(gradrail.prodigy(estim_lr0=0.5), 2, backend=backend)
    tx = low_precision(inner, weights="compensated")
    params = [torch.zeros(1, dtype=torch.bfloat16) for _ in range(2)]
    state = tx.init(params)
    one = torch.ones(1, dtype=torch.bfloat16)
    for grads in ([one, one * 2], [one, None]):
        params, state = tx.step(params, copy(grads), state, inplace=inplace)
    assert params[1] == params[0] < 0


@FUSE
def test_a_decision_survives_later_arithmetic(backend, inplace, fuse):
    def apply(grads, state):
        doubled = grads * 2
        doubled.keep_if_(grads.norm() < 10)
        return doubled * 2, {}

    tx = chain(custom(apply, fuse=fuse, backend=backend), sgd(1.0, 0.5, backend=backend))
    assert walk(tx, [1.0, 30.0, 1.0], inplace)[0] == [-4, -4, -10]


# Derivatives


def slopes(tx, at):
    def total(x):
        return tx.update(x, tx.init(x), inplace=False)[0].sum()

    x = tensor(at).requires_grad_()
    by_autograd = torch.autograd.grad(total(x), x)[0]
    assert_close(grad(total)(tensor(at)), by_autograd)
    return by_autograd.tolist()


def under_no_grad(function):
    return torch.no_grad()(function)


@FUSE
@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (under_no_grad(lambda g: g.abs() + 1), [1 / 2, 1 / 3, 1 / 4]),
        (lambda g: g.detach().abs() + 1, [1 / 2, 1 / 3, 1 / 4]),
        (under_no_grad(lambda g: g.sum()), [1 / 6] * 3),
        (under_no_grad(lambda g: g.mean()), [1 / 2] * 3),
        (under_no_grad(lambda g: g.norm()), [14**-0.5] * 3),
        (lambda g: under_no_grad(torch.sqrt)(g.sum()), [6**-0.5] * 3),
        (lambda g: g.abs() + 1, [1 / 4, 1 / 9, 1 / 16]),
    ],
)
def test_no_grad_and_detach_are_obeyed(taken, fuse, size, expected):
    tx = custom(lambda grads, state: (grads / size(grads), {}), fuse=fuse)
    assert slopes(tx, [1.0, 2.0, 3.0]) == near(*expected)
    assert bool(taken["programs"]) or not fuse


@FUSE
def test_the_slope_of_atan2_at_the_origin_is_torchs(fuse):
    tx = custom(lambda grads, state: (grads.atan2(grads.abs()) + grads, {}), fuse=fuse)
    assert slopes(tx, [0.0]) == [1]


@FUSE
@pytest.mark.parametrize("name", ["sum", "_sum"])
def test_a_field_keeps_its_derivative_whatever_its_name(fuse, name):
    def apply(grads, state):
        total = state[name] + grads.norm()
        return grads * total, {name: total, "seen": total}

    tx = custom(apply, lambda params: {name: 0.0, "seen": 0.0}, fuse=fuse)
    first = tensor(2.0).requires_grad_()
    _, state = tx.update(first, tx.init(first), inplace=False)
    second, state = tx.update(tensor(3.0), state, inplace=False)
    assert torch.autograd.grad(second, first)[0].item() == pytest.approx(3)
    assert not state["custom"]["seen"].requires_grad


# What a fused rule reads


def test_a_variable_that_is_bound_to_another_tensor_is_read_anew(route, inplace):
    factor = None
    tx = custom(lambda grads, state: (grads * factor, {}), fuse=True, backend=route)
    state, found = tx.init(tensor(0.0)), []
    for value in (1.0, 4.0, 9.0):
        factor = tensor(value)
        update, state = tx.update(tensor(1.0), state, inplace=inplace)
        found.append(update.item())
    assert found == [1, 4, 9]


@FUSE
@pytest.mark.parametrize(
    ("formula", "first"),
    [
        (lambda seed: (seed * 1103515245 + 12345) % 2**31, 12345),
        (lambda seed: seed + 1, 2**60),
        (lambda seed: seed ^ (seed << 19), 12345),
        (lambda seed: seed + (2**55 + 1), 1),
    ],
)
def test_integers_stay_exact(route, inplace, fuse, formula, first):
    def apply(grads, state):
        return grads * 2, {"_seed": formula(state["_seed"])}

    tx = custom(apply, lambda params: {"_seed": first}, fuse=fuse, backend=route)
    expected = torch.tensor(first)
    for _ in range(3):
        expected = formula(expected)
    found, state = walk(tx, [1.0] * 3, inplace)
    assert (found, state["custom"]["_seed"].item()) == ([2, 4, 6], expected.item())


def test_a_tree_from_needs_is_an_operand_of_a_fused_rule(route, inplace, taken):
    def apply(grads, state, curvature):
        mean = state["mean"].lerp(curvature, 0.5)
        return grads / torch.maximum(mean, curvature * 0.25), {"mean": mean}

    tx = custom(apply, lambda p: {"mean": p.zeros()}, needs=["curvature"], fuse=True, backend=route)
    grads = {"a": tensor([1.0, 1.0]), "b": tensor(3.0)}
    curvature = {"b": tensor(2.0), "a": tensor([4.0, 8.0])}
    updates, _ = tx.update(grads, tx.init(grads), inplace=inplace, curvature=curvature)
    assert_same(updates, {"a": tensor([0.5, 0.25]), "b": tensor(3.0)})
    if inplace and route != "per_leaf":
        assert taken["steps"] + taken["on a device"] == 1


@FUSE
def test_a_need_with_a_default_is_optional(inplace, fuse):
    tx = custom(lambda grads, state, gain=2.0: (grads * gain, {}), needs=["gain"], fuse=fuse)
    state = tx.init(tensor(0.0))
    assert tx.update(tensor(1.0), state, inplace=inplace)[0] == 2
    assert tx.update(tensor(1.0), state, inplace=inplace, gain=5.0)[0] == 5


def test_printing_in_a_fused_rule_shows_a_stand_in(capsys):
    def apply(grads, state):
        print(grads.norm(), f"{grads.norm('leaf')}", f"{grads.sum():.3f}", grads)
        return grads, {}

    walk(custom(apply, fuse=True), [3.0], inplace=True)
    scalar = "<a stand-in for a torch.float64 tensor of shape ()>"
    vector = scalar.replace("()", "(1,)")
    assert capsys.readouterr().out == f"{scalar} {vector} {scalar} <a stand-in for 1 Leaves>\n"


# Under torch's transforms


@pytest.mark.parametrize(
    "tx",
    [
        partition({0: adam(0.1), 1: sgd(0.1, 0.5)}, [0, 1]),
        chain(gradrail.freeze([True, False]), accumulate(adam(0.1), 2)),
        gradrail.masked(gradrail.trace(0.5), [True, False]).chain(sgd(0.1)),
    ],
)
def test_a_state_enters_and_leaves_vmap(tx):
    def step(params, state):
        return tx.step(params, [x * x for x in params], state, inplace=False)

    stacked = [torch.randn(3, 2), torch.randn(3)]
    params, state = stacked, vmap(tx.init)(stacked)
    for _ in range(2):
        params, state = vmap(step)(params, state)
    for task in range(3):
        alone = [x[task] for x in stacked]
        alone, last = step(*step(alone, tx.init(alone)))
        assert_close([x[task] for x in params], alone)
        own = torch.utils._pytree.tree_map(lambda x: x[task], state)  # noqa: B023
        loaded = gradrail.load_state_dict(tx.init(alone), gradrail.state_dict(own))
        assert_close(loaded, last)
        assert_close(step(alone, own)[0], step(alone, last)[0])


def test_a_chain_with_an_unfused_rule_starts_inside_one_compiled_graph():
    def apply(grads, state):
        mean = state["mean"].lerp(grads, 0.5)
        return mean, {"mean": mean, "_sizes": grads.norm("leaf")}

    tx = chain(custom(apply, lambda p: {"mean": p.zeros(), "_sizes": p.full(0.0)}), sgd(1.0))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def first_step(params):
        return tx.step(params, params, tx.init(params), inplace=False)[0]

    assert_same(first_step([tensor([4.0])]), [tensor([2.0])])


# The plan


@pytest.mark.parametrize("parts", [16, 40])
def test_a_partition_of_many_parts_is_one_program(taken, parts):
    rates = [(part + 1) / 64 for part in range(parts)]
    labels = {f"{index:02}": index % parts for index in range(80)}
    tx = partition({part: adamw(lr, weight_decay=0.0) for part, lr in enumerate(rates)}, labels)
    params = {key: torch.zeros(3) for key in labels}
    tx.step(params, {key: torch.ones(3) for key in labels}, tx.init(params))
    assert taken["steps"] == 1
    assert_close(params, {key: torch.full((3,), -rates[part]) for key, part in labels.items()})


def test_four_groups_with_narrow_weights_and_moments_are_one_program(taken):
    def own(lr):
        return low_precision(adamw(lr, weight_decay=0.0), weights="compensated", moments="8bit")

    weights = [torch.zeros(4096, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)]
    groups = [{"params": [x], "optimizer": own(2.0**-i)} for i, x in enumerate(weights)]
    optimizer = gradrail.Optimizer(groups, chain())
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    assert ([x.unique().item() for x in weights], taken["steps"]) == ([-1, -0.5, -0.25, -0.125], 1)


def test_a_step_that_no_program_takes_does_not_unfuse_the_next(taken):
    def apply(grads, state, gain):
        return grads * (float(gain) if isinstance(gain, str) else gain), {}

    tx = custom(apply, needs=["gain"], fuse="static")
    byte = torch.ones(2).to(torch.float8_e4m3fn)
    for given, gain, steps in [(torch.ones(2), "2", 0), (byte, 2.0, 0), (torch.ones(2), 2.0, 1)]:
        assert tx.update(given, tx.init(given), gain=gain)[0].tolist() == [2, 2]
        assert taken["steps"] == steps


def test_a_float8_update_goes_through_several_rules():
    tx, byte = sgd(1.0, 0.5), torch.ones(2).to(torch.float8_e4m3fn)
    assert tx.update(byte, tx.init(byte))[0].tolist() == [-1, -1]


def test_optimizers_of_one_form_share_their_program(taken):
    weights = [torch.zeros(size, requires_grad=True) for size in range(1, 6)]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
        gradrail.optim.AdamW([weight], lr=len(weight) / 8, weight_decay=0.5).step()
    assert [x[0].item() for x in weights] == near(*(-size / 8 for size in range(1, 6)))
    assert (taken["programs"], taken["steps"]) == (1, 5)


@pytest.mark.parametrize("fuse", [False, True])
def test_a_step_leaves_nothing_for_the_garbage_collector_to_free(backend, inplace, fuse):
    own = custom(lambda grads, state: (grads * 2, {}), fuse=fuse, backend=backend)
    tx = chain(gradrail.skip_nonfinite(backend=backend), own, adam(0.1, backend=backend))
    params = [torch.ones(2)]
    state = tx.init(params)
    gc.disable()
    try:
        for _ in range(2):
            grads = [torch.ones(2)]
            alive = weakref.ref(grads[0])
            params, state = tx.step(params, grads, state, inplace=inplace)
            del grads
            assert alive() is None
    finally:
        gc.enable()


# Ctrl-C


@pytest.mark.parametrize("fuse", [False, True])
def test_ctrl_c_finds_a_step_whole_or_not_begun(backend, fuse, request):
    """It comes at each line of the step in turn."""
    # A shell starts a background job with this signal ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    own = custom(lambda grads, state: (grads * 2, {}), fuse=fuse, backend=backend)
    tx = chain(gradrail.trace(0.5, backend=backend), own, adam(0.1, backend=backend))

    def fresh():
        params = [torch.ones(2), torch.ones(3)]
        return params, tx.init(params)

    def step(params, state):
        return tx.step(params, [torch.ones_like(x) for x in params], state)

    def lines_until_interrupted(params, state, at):
        lines = 0

        def trace(frame, event, argument):
            nonlocal lines
            lines += event == "line"
            if lines == at and event == "line":
                signal.raise_signal(signal.SIGINT)
            return trace

        gc.disable()  # whose callbacks would count as lines, and swallow the interrupt
        sys.settrace(trace)
        try:
            step(params, state)
        finally:
            sys.settrace(None)
            gc.enable()
        return lines

    before, after = fresh(), step(*fresh())
    total = lines_until_interrupted(*fresh(), at=0)
    outcomes = set()
    for at in range(3, total - 3, max(total // 40, 1)):
        found = fresh()
        with pytest.raises(KeyboardInterrupt):
            lines_until_interrupted(*found, at)
        has_moved = not found[0][0].equal(before[0][0])
        assert_same(found, after if has_moved else before)
        outcomes.add(has_moved)
    assert outcomes == {False, True}
