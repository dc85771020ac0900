"""`map_whole` with `may_raise=False`, and periodic work."""

import contextlib
import weakref

import pytest
import torch

import gradrail
from tests.accelerator import NoWaiting, pretending
from tests.core.test_random_chains import tensors_of
from tests.core.test_rule import custom, elementwise
from tests.support import NAN, assert_close, assert_same, copy, once, rule_by_rule

SHAPES = [(6, 5), (40, 3), (6, 5), (7, 7), (2, 3, 4)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr("gradrail._tensors.wholes._MOST_ENTRIES", 64)


def leaves(seed, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in SHAPES
    ]


def gram_of(leaf):
    return leaf.flatten(1).mT @ leaf.flatten(1)


def conditioned(grad, gram, decay):
    gram = gram * decay.to(gram.dtype) + gram_of(grad)
    return (grad.flatten(1) @ gram).view_as(grad).tanh(), gram


@gradrail.factory
def with_matrices(fuse=True, backend="auto"):
    """A state of any shape, two functions, periodic work, and arithmetic between them all."""

    def init(params):
        grams = params.map_whole(gram_of)
        return {"mu": params.zeros(), "gram": grams, "mixer": grams, "_counts": params.full(0)}

    def apply(grads, state, decay):
        mu = state["mu"].lerp(grads, 1 - decay)
        direction, gram = mu.map_whole(conditioned, state["gram"], decay, may_raise=False)
        mixer = gram.map_whole(torch.cos, due_in=-state["_counts"] % 3, otherwise=state["mixer"])
        updates = (direction + grads).map_whole(
            lambda x, mixer: (x.flatten(1) @ mixer).view_as(x), mixer, may_raise=False
        )
        counts = state["_counts"] + grads.present()
        return updates * -0.01, {"mu": mu, "gram": gram, "mixer": mixer, "_counts": counts}

    return gradrail.Rule(init, apply, hyperparameters={"decay": 0.7}, fuse=fuse, backend=backend)


@gradrail.factory
def with_later_reductions(fuse=True, backend="auto"):
    """Each leaf's share of them depends on that leaf alone, and a metric on them all."""

    def init(params):
        return {"rows": params.sum(axis=-1).zeros(), "_norms": params.full(0.0), "largest": 0.0}

    def apply(grads, state):
        sums = grads.map_whole(lambda x: x.cumsum(-1), stacked=True, may_raise=False)
        rows = state["rows"] * 0.5 + sums.square().mean(axis=-1)
        updates = sums / (rows.sqrt() + 1)
        norms = updates.norm("leaf")
        moved = {"rows": rows, "_norms": state["_norms"] + norms, "largest": norms.max()}
        return updates / (norms + 1) * -0.1, moved

    return gradrail.Rule(init, apply, fuse=fuse, backend=backend)


def is_square(path, leaf):
    return leaf.shape[0] == leaf.shape[1]


def guarded(*rules):
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(5.0), *rules)


NESTINGS = {
    "guarded": guarded,
    "accumulated": lambda rule: gradrail.accumulate(guarded(rule), 2),
    "beside AdamW": lambda rule: guarded(
        gradrail.partition({False: rule, True: gradrail.adamw(0.1)}, is_square)
    ),
    "guarded in part": lambda rule: gradrail.masked(gradrail.skip_nonfinite(), is_square).chain(
        rule
    ),
    "before a global clip": lambda rule: guarded(rule, gradrail.clip_by_global_norm(0.05)),
    "before a clip by leaf": lambda rule: guarded(rule, gradrail.clip_by_leaf_norm(0.05)),
    "before a rule that is not fused": lambda rule: guarded(rule, custom(lambda g, s: (g * 2, {}))),
}


def trained(tx, inplace=True, dtype=torch.float64, lay=lambda x: x, send=lambda x: x):
    params = [send(lay(x)) for x in leaves(9, dtype)]
    state = tx.init(params)
    for step in range(8):
        grads = [send(lay(x)) for x in leaves(step, dtype)]
        grads[3][0, 0] = NAN if step == 2 else 0.5
        grads[1] = None if step in (0, 5) else grads[1]
        params, state = tx.step(params, grads, state, inplace=inplace)
    return params, tensors_of(state)


def reference(nesting, rule, **options):
    with rule_by_rule():
        return trained(NESTINGS[nesting](rule(False, "per_leaf")), False, **options)


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("rule", [with_matrices, with_later_reductions])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, pretending])
@pytest.mark.parametrize("fuse", [True, "static"])
def test_results_are_those_of_torch_operations(fuse, mode, rule, nesting):
    expected = reference(nesting, rule)
    with mode():
        assert_close(trained(NESTINGS[nesting](rule(fuse))), expected)


@pytest.mark.parametrize("rule", [with_matrices, with_later_reductions])
def test_on_every_backend(backend, inplace, rule):
    assert_close(trained(guarded(rule(True, backend)), inplace), reference("guarded", rule))


@pytest.mark.parametrize("rule", [with_matrices, with_later_reductions])
def test_leaves_that_lie_transposed(rule):
    found = trained(guarded(rule()), lay=lambda x: x.mT.contiguous().mT)
    assert_close(found, reference("guarded", rule))


@pytest.mark.parametrize("rule", [with_matrices, with_later_reductions])
def test_the_whole_step_is_one_program(rule):
    report = gradrail.backend_report(leaves(0), guarded(rule()))
    assert report["fusion"].startswith("fused")
    assert "for each batch:" in report["program"]


@pytest.mark.parametrize(
    "settings", [{"weights": "stochastic"}, {"weights": "compensated", "moments": "8bit"}]
)
def test_low_precision_rounds_as_it_does_on_tensors(settings):
    def rule(fuse, backend):
        def apply(grads, state):
            return grads.map_whole(lambda x: x.flip(0), may_raise=False), {}

        flipping = custom(apply, fuse=fuse, backend=backend)
        return gradrail.low_precision(flipping.chain(gradrail.sgd(2**-6, 0.5)), **settings)

    def run(fuse, backend):
        return trained(gradrail.skip_nonfinite(rule(fuse, backend)), dtype=torch.bfloat16)

    with rule_by_rule():
        expected = run(False, "per_leaf")
    assert_same(run(True, "auto"), expected)


@pytest.mark.parametrize("rule", [with_matrices, with_later_reductions])
def test_a_step_in_inference_mode(rule):
    tx, params, grads = guarded(rule()), leaves(0), leaves(1)
    state = tx.init(params)
    expected = tx.step(params, grads, state, inplace=False)
    with torch.inference_mode():
        assert_close(tx.step(params, grads, state), expected)


def test_only_one_batch_of_tensors_is_alive_at_a_time():
    alive, most = weakref.WeakValueDictionary(), []

    def doubled(leaf):
        result = leaf * 2
        alive.update({id(leaf): leaf, id(result): result})
        most.append(len(alive))
        return result

    tx = guarded(elementwise(lambda g, p: g.map_whole(doubled, may_raise=False), fuse=True))
    params = [torch.ones(8, 8, dtype=torch.bfloat16) for _ in range(10)]
    tx.step(params, copy(params), tx.init(params))
    assert max(most) == 2


def periodic(function, period=4, **options):
    def apply(grads, state):
        due_in = -state["_count"] % period
        held = grads.map_whole(function, due_in=due_in, otherwise=state["held"], **options)
        return held, {"held": held, "_count": state["_count"] + 1}

    return custom(apply, lambda params: {"held": params.zeros(), "_count": 0}, fuse=True)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, pretending, rule_by_rule])
def test_periodic_work_is_done_only_on_every_kth_applied_step(mode, inplace):
    seen = []

    def noted(leaf):
        seen.append(leaf.tolist())
        return leaf

    tx = gradrail.skip_nonfinite(periodic(noted, 3))
    state, found = tx.init(torch.zeros(())), []
    with mode():
        for value in [1.0, 2.0, NAN, 3.0, 4.0, 5.0, 6.0, 7.0]:
            updates, state = tx.update(torch.tensor(value), state, inplace=inplace)
            found.append(updates.item())
    assert found == [1, 1, 0, 1, 4, 4, 4, 7]
    assert seen == [1, 4, 7]


def test_the_host_waits_for_a_device_twice_in_a_period(monkeypatch):
    readings = []
    tolist = torch.Tensor.tolist
    tx, params = periodic(torch.neg, 10, may_raise=False), [torch.zeros(3)]
    with pretending():
        state = tx.step(params, [torch.ones(3)], tx.init(params))[1]
        monkeypatch.setattr(torch.Tensor, "tolist", lambda x: readings.append(x) or tolist(x))
        with NoWaiting():
            for _ in range(30):
                state = tx.step(params, [torch.ones(3)], state)[1]
    assert sum(x.dtype == torch.int64 for x in readings) == 6


def test_a_countdown_is_read_again_for_another_state():
    tx = periodic(torch.neg, 10)
    with pretending():
        first = state = tx.init(torch.zeros(1))
        first = copy(first)
        for _ in range(3):
            state = tx.update(torch.ones(1), state)[1]
        assert tx.update(torch.tensor([5.0]), first)[0] == -5


def test_tasks_whose_counts_differ_each_have_their_own_period():
    tx = gradrail.skip_nonfinite(periodic(torch.neg, 2))

    def run(values):
        state = tx.init(values[0])
        for value in values:
            updates, state = tx.update(value, state, inplace=False)
        return updates

    assert torch.vmap(run)(torch.tensor([[1.0, 2.0, 3.0], [1.0, NAN, 3.0]])).tolist() == [-3, -1]


def test_periodic_work_that_raises_on_the_last_leaf_writes_nothing():
    def fussy(leaf):
        if leaf.dim() == 3:
            raise ArithmeticError
        return leaf

    tx, params = periodic(fussy), leaves(0)
    state = tx.init(params)
    before = copy([params, state])
    with pytest.raises(ArithmeticError):
        tx.step(params, leaves(1), state)
    assert_same([params, state], before)


@pytest.mark.parametrize("fuse", [True, "static"])
def test_a_function_that_closes_over_a_changing_value_gets_the_present_one(fuse):
    def apply(grads, state, rate):
        return grads.map_whole(lambda x: x * rate, may_raise=False), {}

    tx = custom(apply, hyperparameters={"rate": lambda step: step + 2.0}, fuse=fuse)
    state, found = tx.init(torch.ones(1)), []
    for _ in range(3):
        updates, state = tx.update(torch.ones(1), state)
        found.append(updates.item())
    assert found == [2, 3, 4]
    assert "closes over" in gradrail.backend_report(torch.ones(1), tx)["fusion"]


def test_results_may_be_the_arguments_or_each_other():
    def formula(g, p):
        first, second, third = g.map_whole(lambda g, p: (p, p, g), p, may_raise=False)
        fourth, fifth = g.map_whole(lambda g, p: (g, g), p, stacked=True, may_raise=False)
        return first + second + third + fourth + fifth

    grads, params = leaves(0), leaves(1)
    expected = [2 * p + 3 * g for g, p in zip(grads, params, strict=True)]
    assert_close(once(elementwise(formula, fuse=True), grads, params=params)[0], expected)


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda g: {"due_in": g.sum() * 0}, TypeError, "together"),
        (lambda g: {"due_in": g.sum() > 0, "otherwise": g}, TypeError, "a number of steps"),
        (lambda g: {"due_in": g.sum() * 0, "otherwise": 1.0}, TypeError, "must be Leaves"),
        (lambda g: {"due_in": g.sum() * 0, "otherwise": (g, g)}, TypeError, "as many as"),
        (lambda g: {"due_in": g.sum() * 0, "otherwise": g}, ValueError, r"\(3, 2\) for updates"),
    ],
)
def test_a_mistake_is_named(fuse, options, error, message):
    def apply(grads, state):
        found = grads.map_whole(torch.t, **options(grads))
        return found[0] if isinstance(found, tuple) else found, {}

    tx = custom(apply, fuse=fuse)
    with pytest.raises(error, match=message):
        once(tx, torch.ones(2, 3))


@pytest.mark.parametrize("name", ["adafactor", "muon", "normuon", "soap"])
@pytest.mark.parametrize("moments", [torch.bfloat16, "8bit"])
def test_the_matrix_optimizers_are_one_program_in_low_precision(name, moments):
    tx = getattr(gradrail, name)(**{"beta1": 0.9} if name == "adafactor" else {})
    tx = guarded(gradrail.low_precision(tx, weights="compensated", moments=moments))
    params = [torch.ones(64, 128, dtype=torch.bfloat16)]
    assert gradrail.backend_report(params, tx)["fusion"].startswith("fused")
