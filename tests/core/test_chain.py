import warnings

import optree
import pytest
import torch
import torchopt

import gradrail
from tests.support import (
    NAN,
    OPTIMIZERS,
    Operations,
    assert_close,
    assert_same,
    mlp,
    needs_traced_optree,
    once,
    poisoned,
    random_like,
    tensor,
    train,
)

PARAMS = {"w": tensor([[1.0, 2.0], [3.0, 4.0]]), "b": tensor([0.5])}


def test_grouping_does_not_matter():
    steps = [random_like(PARAMS, 9), poisoned(PARAMS), random_like(PARAMS)]
    guard, clip, adam = gradrail.skip_nonfinite(), gradrail.clip_by_value(1.0), torchopt.adam(0.1)
    expected = train(gradrail.chain(guard, clip, adam), PARAMS, steps)
    for tx in (
        gradrail.chain(gradrail.chain(guard, clip), adam),
        gradrail.chain(guard, gradrail.chain(clip, gradrail.chain(), adam)),
        gradrail.chain(torchopt.chain(guard, clip), tuple(adam)),
        guard.chain(clip).chain(adam),
    ):
        assert_same(train(tx, PARAMS, steps), expected)


def test_any_pair_of_functions_is_a_member():
    def double(updates, state, *, params=None, inplace=True):
        return optree.tree_map(lambda x: 2 * x, updates), state + 1

    tx = gradrail.GradientTransformation(lambda params: 0, double).chain(
        gradrail.clip_by_value(3.0)
    )
    assert_same(once(tx, [tensor([1.0, 2.0])])[0], [tensor([2.0, 3.0])])


def test_the_repr_reads_like_the_call():
    tx = gradrail.chain(
        gradrail.skip_nonfinite(max_consecutive=3), gradrail.clip_by_global_norm(1.0)
    )
    assert repr(tx) == "chain(skip_nonfinite(max_consecutive=3), clip_by_global_norm(1.0))"


@pytest.mark.parametrize("p", [1.0, 2.0, torch.inf])
def test_a_guard_and_a_clip_read_the_gradients_once(p):
    clip = gradrail.clip_by_global_norm(1.0, p, backend="foreach")
    tx = gradrail.chain(gradrail.skip_nonfinite(backend="foreach"), clip)
    with Operations() as seen:
        once(tx, [torch.randn(3), torch.randn(4)])
    assert sum(seen.names.count(read) for read in ("_foreach_norm", "dot", "abs_")) == 1


@pytest.mark.parametrize(
    "failing",
    [
        gradrail.clip_by_global_norm(1.0, error_if_nonfinite=True),
        gradrail.skip_nonfinite(max_consecutive=0),
        gradrail.clip_by_global_norm(lambda step: -1.0),
    ],
)
@pytest.mark.parametrize(
    "combine",
    [gradrail.chain, lambda *both: gradrail.partition(dict(enumerate(both)), [0, 1])],
)
def test_an_error_from_a_later_member_leaves_everything_unwritten(combine, failing):
    tx, grads = combine(gradrail.clip_by_value(1.0), failing), [tensor([9.0]), tensor([NAN])]
    with pytest.raises((RuntimeError, ValueError)):
        once(tx, grads)
    assert grads[0] == 9


def test_a_chain_that_might_fail_still_works_in_place():
    grad = tensor([3.0, 9.0])
    tx = gradrail.chain(gradrail.clip_by_value(4.0), gradrail.clip_by_global_norm(lambda step: 1.0))
    assert once(tx, grad)[0] is grad
    assert_close(grad, tensor([0.6, 0.8]))


def test_the_state_of_another_chain_is_refused():
    clip = gradrail.clip_by_value(1.0)
    with pytest.raises(TypeError, match="has 2 stages, but got the state of one with 1"):
        gradrail.chain(clip, clip).update(PARAMS, gradrail.chain(clip).init(PARAMS))


@pytest.mark.parametrize(("member", "message"), [(torchopt.adam, "call it"), (1.0, "not float")])
def test_a_member_that_is_no_transformation_is_named(member, message):
    with pytest.raises(TypeError, match=f"argument 2 of chain .*{message}"):
        gradrail.chain(gradrail.skip_nonfinite(), member)


def firsts(path, leaf):
    return path == (0,)


def others(path, leaf):
    return path != (0,)


@pytest.mark.parametrize(
    "guard",
    [
        gradrail.skip_nonfinite(),
        gradrail.skip_outliers(gradrail.clip_by_value(1.0)),
        gradrail.accumulate(gradrail.masked(gradrail.skip_nonfinite(), firsts), 2),
    ],
)
@pytest.mark.parametrize(
    "moments",
    [
        gradrail.adam(0.1),
        gradrail.masked(gradrail.ema(0.5), firsts),
        torchopt.sgd(0.1, momentum=0.9),
        torchopt.transform.scale_by_adam(),
    ],
)
def test_a_guard_after_moments_that_no_earlier_guard_protects_is_refused(moments, guard):
    params, first = [torch.zeros(2), torch.zeros(3)], gradrail.skip_nonfinite()
    for before in (gradrail.chain(), gradrail.masked(first, others)):
        with pytest.raises(ValueError, match="put the guard first"):
            gradrail.chain(before, moments, guard).init(params)
    for right in (gradrail.chain(first, moments), gradrail.skip_nonfinite(moments)):
        assert "inner" in gradrail.chain(right, guard).init(params)


@pytest.mark.parametrize(
    "before", [gradrail.sgd(0.1), torchopt.sgd(0.1), gradrail.masked(gradrail.ema(0.5), others)]
)
def test_a_guard_may_follow_what_remembers_nothing_of_its_leaves(before):
    tx = gradrail.chain(before, gradrail.masked(gradrail.skip_nonfinite(), firsts))
    grads = [tensor([NAN]), tensor([1.0])]
    assert tx.update(grads, tx.init(grads))[0][0] == 0


@pytest.mark.parametrize("count", [0, tensor(0, torch.int64), tensor(0.0)])
def test_a_pair_that_only_counts_steps_is_no_optimizer(count):
    def update(updates, state, params=None, *, inplace=True):
        return updates, state + 1

    tx = gradrail.chain((lambda params: count, update), gradrail.skip_nonfinite())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert tx.update(PARAMS, tx.init(PARAMS))[1]["inner"][0] == 1
    assert not caught


def test_params_go_by_position_and_a_pair_in_optaxs_style_needs_no_inplace(way, inplace):
    def decay(updates, state, params=None):
        return optree.tree_map(torch.add, updates, params), state

    tx = gradrail.chain(
        gradrail.skip_nonfinite(backend=way),
        gradrail.clip_by_param_norm(1.0, backend=way),
        (lambda params: (), decay),
    )
    params = [tensor([3.0])]
    assert tx.update([tensor([9.0])], tx.init(params), params, inplace=inplace)[0] == [6]


def test_a_foreign_member_is_not_allowed_to_overwrite_a_leaf_that_autograd_follows():
    grad = tensor([3.0]).requires_grad_()
    result, _ = once(gradrail.chain(torchopt.sgd(0.5)), grad)
    assert_same(
        [grad, result, *torch.autograd.grad(result, grad)], [tensor([x]) for x in (3, -1.5, -0.5)]
    )


def batches():
    return 5 * torch.randn(
        12, 8, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(2)
    )


def train_with_optimizer(tx):
    model = mlp(torch.float64)
    optimizer = torchopt.Optimizer(model.parameters(), tx)
    for x in batches():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
    return list(model.parameters())


def train_with_meta_optimizer(tx):
    model = mlp(torch.float64)
    optimizer = torchopt.MetaOptimizer(model, tx)
    for x in batches():
        optimizer.step(model(x).square().sum())
        torchopt.stop_gradient(optimizer)
    return list(model.parameters())


def train_with_func_optimizer(tx):
    model, optimizer = mlp(torch.float64), torchopt.FuncOptimizer(tx)
    names, params = zip(*model.named_parameters(), strict=True)
    for x in batches():
        outputs = torch.func.functional_call(model, dict(zip(names, params, strict=True)), x)
        params = optimizer.step(outputs.square().sum(), params)
    return list(params)


@pytest.mark.parametrize(
    "loop", [train_with_optimizer, train_with_meta_optimizer, train_with_func_optimizer]
)
@pytest.mark.parametrize("chain", [gradrail.chain, torchopt.chain])
@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (torchopt.sgd, torch.optim.SGD, {"momentum": 0.9}),
        (torchopt.adam, torch.optim.Adam, {}),
        (torchopt.adamw, torch.optim.AdamW, {"weight_decay": 0.1}),
        (torchopt.rmsprop, torch.optim.RMSprop, {}),
    ],
)
def test_training_matches_torchs_clip_and_optimizer(loop, chain, ours, theirs, options):
    model = mlp(torch.float64)
    optimizer = theirs(model.parameters(), lr=0.01, **options)
    for x in batches():
        optimizer.zero_grad()
        model(x).square().sum().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.1
        optimizer.step()
    tx = chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(0.1), ours(0.01, **options))
    # torchopt's Adam corrects its bias in float32.
    assert_close(loop(tx), list(model.parameters()), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_inside_our_chain_does_what_it_does_alone(name, inplace):
    steps = [random_like(PARAMS) for _ in range(7)]
    tx = gradrail.chain(gradrail.clip_by_global_norm(torch.inf), OPTIMIZERS[name]())
    assert_same(
        train(tx, PARAMS, steps, inplace)[0], train(OPTIMIZERS[name](), PARAMS, steps, inplace)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("container", "inplace", "compiler"),
    [
        (lambda *xs: dict(zip("za", xs, strict=True)), True, "inductor"),
        (lambda *xs: list(xs), False, "eager"),
        (lambda *xs: xs, True, "eager"),
    ],
)
@needs_traced_optree
def test_a_guarded_clipped_sgd_compiles_as_one_graph_and_only_once(container, inplace, compiler):
    def make():
        clip = gradrail.clip_by_global_norm(torchopt.schedule.linear_schedule(2.0, 1.0, 3))
        sgd = torchopt.sgd(0.1, momentum=0.9, weight_decay=0.1)
        return gradrail.chain(gradrail.skip_nonfinite(max_consecutive=9), clip, sgd)

    torch.compiler.reset()
    params, tx = container(*PARAMS.values()), make()
    steps = [
        poisoned(params),
        *(random_like(params, size) for size in (9, 0.1, 9)),
        poisoned(params),
    ]
    update = torch.compile(tx.update, fullgraph=True, backend=compiler)
    compiled = gradrail.GradientTransformation(tx.init, update)
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert_close(train(compiled, params, steps, inplace), train(make(), params, steps, inplace))


@pytest.mark.filterwarnings("ignore:Dynamo (does not know how to|cannot) trace")
@pytest.mark.slow
@pytest.mark.parametrize(("name", "inplace"), [("radam", True), ("dampened", False)])
def test_what_is_not_one_graph_still_runs_rightly_under_compile(name, inplace):
    def make():
        return gradrail.chain(
            gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), OPTIMIZERS[name]()
        )

    torch.compiler.reset()
    steps, tx = (
        [poisoned(PARAMS), random_like(PARAMS, 9), poisoned(PARAMS), random_like(PARAMS)],
        make(),
    )
    update = torch.compile(tx.update, backend="eager")
    compiled = gradrail.GradientTransformation(tx.init, update)
    assert_close(train(compiled, PARAMS, steps, inplace), train(make(), PARAMS, steps, inplace))


@needs_traced_optree
@pytest.mark.slow
def test_aliases_are_separated_under_compile():
    torch.compiler.reset()
    tx = gradrail.chain(gradrail.clip_by_global_norm(99.0), torchopt.sgd(0.5))
    grad, buffer = tensor([3.0, 4.0]), tensor([2.0, 4.0, 6.0])
    grads = [grad, grad, buffer[:2], buffer[1:], tensor(2.0).expand(2)]
    result, _ = torch.compile(tx.update, fullgraph=True)(grads, tx.init(grads))
    assert [x.tolist() for x in result] == [[-1.5, -2], [-1.5, -2], [-1, -2], [-2, -3], [-1, -1]]
