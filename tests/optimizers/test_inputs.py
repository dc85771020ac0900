"""Unusual inputs and hyperparameters, with their right values."""

import math

import optree
import pytest
import torch
import torchopt

import gradrail
from gradrail import adam, adamw, chain, lion, muon, rmsprop, sgd
from tests.support import INF, NAN, assert_close, assert_same, copy, mlp, once, run, tensor


def guarded(optimizer):
    return chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), optimizer)


def test_fp16_neither_underflows_nor_gives_nan(backend, inplace):
    updates, _ = once(
        guarded(adam(1e-3, backend=backend)), tensor([1, 1e-3, 0], torch.float16), inplace
    )
    assert_same(updates, tensor([-1e-3, -1e-3, 0], torch.float16))


def test_the_second_moment_of_a_bf16_leaf_decays(inplace):
    one, tx = torch.ones(1, dtype=torch.bfloat16), gradrail.scale_by_adam()
    _, state = run(tx, one, [one] + [one * 0] * 1000, inplace)
    assert state["moments"]["nu"].item() == pytest.approx(1e-3 * 0.999**1000, rel=1e-3)


@pytest.mark.parametrize("make", [adam, adamw, rmsprop, lion])
def test_derivatives_are_finite_at_a_zero_entry(make):
    grad = tensor([3.0, 4.0, 0.0]).requires_grad_()
    total = once(guarded(make()), grad, False, params=torch.ones(3))[0].sum()
    assert torch.autograd.grad(total, grad)[0].isfinite().all()


@pytest.mark.parametrize("at", [0.0, 0.3])
@pytest.mark.parametrize(
    "make",
    [
        lambda x: sgd(x),
        lambda x: sgd(0.1, x, nesterov=True),
        lambda x: sgd(0.1, weight_decay=x),
        lambda x: adam(0.1, (x, 0.9)),
        lambda x: adam(0.1, (0.9, x)),
        lambda x: adam(0.1, eps=x, eps_root=x),
        lambda x: adamw({"w": x}, weight_decay=x, mask={"w": True}),
        lambda x: rmsprop(0.1, x, momentum=x),
        lambda x: lion(0.1, weight_decay=x),
        # With Nesterov, a momentum near 0 only rescales the gradient, and Muon undoes that.
        lambda x: muon(0.1, momentum=x, nesterov=False),
        lambda x: muon(0.1, momentum=x + 0.5),
        lambda x: sgd(gradrail.warmup_cosine_schedule(x, 1, 5)),
    ],
)
def test_a_tensor_hyperparameter_gets_its_derivative_at_zero_too(make, at, inplace):
    grads, start = torch.randn(3, 2, 2, dtype=torch.float64) + 3, torch.randn(2, 2).double()

    def loss(x):
        tx, params = guarded(make(x)), {"w": start.clone()}
        state = tx.init(params)
        for grad in grads:
            params, state = tx.step(params, {"w": grad.clone()}, state, inplace=inplace)
        return params["w"].sin().sum()

    x, h = tensor(at, torch.float64).requires_grad_(), 1e-6
    values = [loss(x.detach() + k * h) for k in range(3)]
    one_sided = (4 * values[1] - 3 * values[0] - values[2]) / (2 * h)
    # Rounding alone moves this quotient by about eps / h, which is 2e-10.
    assert one_sided.abs() > 1e-3
    assert_close(torch.autograd.grad(loss(x), x)[0], one_sided, rtol=1e-4, atol=1e-8)


@pytest.mark.parametrize("method", ["step", "update"])
def test_in_place_the_decay_of_a_computed_parameter_has_its_derivative(method):
    meta, tx = tensor(1.0).requires_grad_(), sgd(0.5, weight_decay=0.5)
    param, state = meta * 1, tx.init(meta)
    if method == "step":
        param, _ = tx.step(param, tensor(1.0), state)
    else:
        param = gradrail.apply_updates(param, tx.update(tensor(1.0), state, param)[0])
    assert torch.autograd.grad(param, meta)[0] == 0.75


def test_vmap_over_tasks_and_rates_from_one_plain_state(inplace):
    params = {"used": torch.randn(3), "unused": torch.randn(2)}
    state = guarded(adamw()).init(params)

    def adapted(lr, target):
        tx, own, carried = guarded(adamw(lr)), copy(params), copy(state)
        for _ in range(3):
            grads = {"used": own["used"] - target, "unused": None}
            own, carried = tx.step(own, grads, carried, inplace=inplace)
        return own

    rates, targets = tensor([0.0, 0.1, 1.0]), torch.randn(3, 3)
    targets[1, 0] = NAN
    looped = [adapted(*task) for task in zip(rates, targets, strict=True)]
    assert_close(
        torch.vmap(adapted)(rates, targets), optree.tree_map(lambda *x: torch.stack(x), *looped)
    )


@pytest.mark.slow
@pytest.mark.parametrize(("inplace", "compiler"), [(True, "inductor"), (False, "aot_eager")])
def test_the_whole_step_compiles_as_one_graph(inplace, compiler):
    torch.compiler.reset()
    schedule = gradrail.warmup_cosine_schedule(0.1, 2, 9)
    tx = guarded(adamw(schedule, mask=lambda path, leaf: leaf.dim() > 1))
    step = torch.compile(
        lambda *args: tx.step(*args, inplace=inplace), fullgraph=True, backend=compiler
    )
    params = {"w": torch.nn.Parameter(torch.randn(2, 2)), "b": torch.nn.Parameter(torch.randn(2))}
    params = params if inplace else copy(params)
    ours, eager = (params, tx.init(params)), (copy(params), tx.init(params))
    with torch._dynamo.config.patch(error_on_recompile=True):
        for scale in (1, 9, NAN, 0.1):
            grads = {"w": scale * torch.randn(2, 2), "b": torch.randn(2)}
            ours, eager = step(ours[0], copy(grads), ours[1]), tx.step(eager[0], grads, eager[1])
    assert_close(ours, eager)
    assert (ours[0]["w"] is params["w"]) == inplace


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older dynamo cannot build a chain")
def test_a_chain_built_inside_a_compiled_function_is_one_graph():
    def step(params, grads, lr):
        tx = guarded(adam(lr))
        return tx.step(params, grads, tx.init(params), inplace=False)[0]

    arguments = [torch.ones(2)], [tensor([3.0, -4.0])], tensor(0.25)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), [tensor([0.75, 1.25])])


def test_autocast_does_not_reach_muon():
    grad = torch.randn(3, 4)
    with torch.autocast("cpu"):
        inside = once(gradrail.scale_by_muon(), grad, inplace=False)
    assert_same(inside, once(gradrail.scale_by_muon(), grad, inplace=False))


def test_two_fresh_states_of_one_optimizer_take_the_same_first_step():
    tx = sgd(1.0, 0.9)
    assert [once(tx, tensor(1.0))[0] for _ in range(2)] == [-1, -1]


@pytest.mark.parametrize("backend", ["auto", "foreach", "per_leaf"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_rates_and_decays_by_leaf_and_by_entry(backend, inplace, dtype):
    def ones():
        return {key: [torch.ones(2, dtype=dtype)] for key in "abcd"}

    rates = {"a": 0.5, "b": [tensor([1.0, -2.0])], "c": lambda step: step + 2.0, "d": tensor(0.25)}
    decays = {"a": 1.0, "b": 0.0, "c": 0.0, "d": gradrail.linear_schedule(3.0, 0.0, 9)}
    tx = sgd(rates, weight_decay=decays, backend=backend)
    params, _ = tx.step(ones(), ones(), tx.init(ones()), inplace=inplace)
    expected = {"a": [0, 0], "b": [0, 3], "c": [-1, -1], "d": [0, 0]}
    assert_same(params, {key: [tensor(values, dtype)] for key, values in expected.items()})


def test_a_leaf_that_does_not_decay_may_hold_inf(backend, inplace):
    params, tx = (
        [tensor([-INF, 1.0]), tensor([1.0])],
        adamw(0.5, weight_decay=1.0, mask=[False, True], backend=backend),
    )
    moved, _ = tx.step(params, [torch.zeros(2), torch.zeros(1)], tx.init(params), inplace=inplace)
    assert_same(moved, [tensor([-INF, 1.0]), tensor([0.5])])


BAD = [
    *(
        (lambda x=x: adam(x), ValueError, "lr must be finite and at least 0")
        for x in (-1, NAN, INF)
    ),
    (lambda: adam("1"), TypeError, "lr must be a number"),
    (lambda: adam(None), TypeError, "lr must be a number"),
    (lambda: adam({"a": [-1.0]}), ValueError, r"lr\['a'\]\[0\] must be"),
    (lambda: adam(torch.ones(2, dtype=torch.int64)), TypeError, "lr must hold real numbers"),
    (lambda: adam(betas=0.9), ValueError, "betas must be a pair"),
    (lambda: adam(betas=(0.9, 1.0)), ValueError, r"betas\[1\] must be at least 0 and below 1"),
    (lambda: lion(betas=(tensor(-0.1), 0.9)), ValueError, r"betas\[0\] must be"),
    (lambda: adamw(eps=-1), ValueError, "eps must be"),
    (lambda: adamw(weight_decay=-1), ValueError, "weight_decay must be"),
    (lambda: adamw(mask=[1]), TypeError, r"mask\[0\] must be a bool"),
    (lambda: rmsprop(alpha=2), ValueError, "alpha must be"),
    (lambda: sgd(1, -1), ValueError, "momentum must be"),
    (lambda: sgd(1, nesterov=True), ValueError, "nesterov=True needs a momentum"),
    (lambda: gradrail.trace(0.9, "yes"), TypeError, "nesterov must be a bool"),
    (lambda: muon(ns_steps=2.5), TypeError, "ns_steps"),
    (lambda: muon(adjust_lr_fn="rms"), ValueError, "adjust_lr_fn"),
    (lambda: muon().init({"b": torch.ones(2)}), ValueError, r"params\['b'\] has shape.*partition"),
    (lambda: gradrail.linear_schedule(1, NAN, 5), ValueError, "end must be finite"),
    (lambda: gradrail.warmup_cosine_schedule(1, 5, 5), ValueError, "total_steps"),
    (lambda: gradrail.join_schedules([1.0, 2.0], []), ValueError, "boundaries"),
    (lambda: gradrail.join_schedules([1.0, 2.0, 3.0], [5, 2]), ValueError, "boundaries must rise"),
]


@pytest.mark.parametrize(("call", "error", "message"), BAD)
def test_a_bad_hyperparameter_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def pair(**others):
    return {"a": torch.full((2,), 9.0), "b": torch.full((3,), 9.0), **others}


@pytest.mark.parametrize("method", ["update", "step"])
@pytest.mark.parametrize(
    ("optimizer", "params", "grads", "message"),
    [
        (adamw(), pair(), {"a": torch.ones(2), "c": torch.ones(3)}, r"\['c'\] in \w+ but not in"),
        (sgd(1.0), pair(c=torch.ones(1)), pair(), r"\['c'\] in params but not in"),
        (adamw(), pair(b=torch.ones(1)), pair(), r"\['b'\] (has shape|does not fit)"),
        (adamw(), pair(), pair(b=torch.ones(1, 3)), r"\['b'\] has shape"),
        (adamw(), pair(b=None), pair(), r"\['b'\] has shape"),
        (adamw(), pair(), pair(b=torch.ones(3).cfloat()), r"\['b'\] is torch.complex64 on cpu"),
        (adamw(), pair(b=torch.ones(3).cfloat()), pair(), r"but torch.complex64 on cpu in params"),
        (adamw(lambda step: -1.0), pair(), pair(), "lr must be"),
        (adamw({"a": 1.0}), pair(), pair(), r"lr has no entry for the leaf at \['b'\]"),
        (adamw(torch.ones(2)), pair(), pair(), r"lr for \w+\['b'\] must be a scalar"),
    ],
)
def test_a_mismatch_is_named_before_anything_is_written(method, optimizer, params, grads, message):
    tx = guarded(optimizer)
    state = tx.init(pair())
    before = copy([params, grads, state])
    arguments = (params, grads, state) if method == "step" else (grads, state, params)
    with pytest.raises(ValueError, match=message):
        getattr(tx, method)(*arguments)
    assert_same([params, grads, state], before)


def test_params_are_needed_only_for_a_decay():
    grads = pair()
    with pytest.raises(ValueError, match="add_decayed_weights needs params"):
        guarded(adamw()).update(grads, guarded(adamw()).init(grads))
    assert_same(grads, pair())
    assert_close(once(guarded(adam(1.0)), grads)[0]["a"], -torch.ones(2))


def test_an_optimizer_keeps_its_name_in_a_chain():
    assert (
        repr(guarded(adam(0.1))) == "chain(skip_nonfinite(), clip_by_global_norm(1.0), adam(0.1))"
    )


def test_anothers_state_with_a_key_like_one_of_our_parts_gives_no_metrics():
    theirs = (lambda params: {"trace": params}, lambda grads, state, params: (grads, state))
    assert once(chain(theirs), pair())[1] == {}


@pytest.mark.parametrize("host", ["chain", "Optimizer", "MetaOptimizer", "FuncOptimizer"])
def test_in_torchopts_classes_ours_does_what_theirs_does(host):
    x = torch.randn(5, 4, dtype=torch.float64)

    def trained(optimizer):
        model = mlp(torch.float64)
        tx = (
            torchopt.chain(torchopt.clip_grad_norm(math.inf), optimizer)
            if host == "chain"
            else optimizer
        )
        names, params = zip(*model.named_parameters(), strict=True)
        start, meta, func = params, torchopt.MetaOptimizer(model, tx), torchopt.FuncOptimizer(tx)
        plain = torchopt.Optimizer(params, tx)
        for _ in range(4):
            given = dict(zip(names, params, strict=True)) if host == "FuncOptimizer" else {}
            loss = torch.func.functional_call(model, given, x).square().sum()
            if host == "FuncOptimizer":
                params = func.step(loss, params)
            elif host == "MetaOptimizer":
                meta.step(loss)
                params = tuple(model.parameters())
            else:
                plain.zero_grad()
                loss.backward()
                plain.step()
        return params, torch.autograd.grad(sum(p.square().sum() for p in params), start)

    assert_close(trained(adamw(0.01)), trained(torchopt.adamw(0.01)), rtol=1e-5, atol=1e-6)


def test_a_mask_for_other_keys_is_refused_at_init():
    with pytest.raises(ValueError, match=r"mask\['c'\] matches no leaf"):
        adamw(mask={"a": True, "b": True, "c": True}).init(pair())
