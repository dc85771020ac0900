import contextlib
import functools

import pytest
import torch
from torch import optim

import gradrail
from tests.support import INF, NAN, assert_close, assert_same, copy, mlp, tensor

KINDS = {
    "loop": {"foreach": False},
    "foreach": {"foreach": True},
    "fused": {"fused": True},
}
OPTIMIZERS = {
    **{
        f"{make.__name__} {kind}": functools.partial(
            make, lr=0.05, weight_decay=0.1, **options, **more
        )
        for make, more in [
            (optim.AdamW, {}),
            (optim.Adam, {}),
            (optim.SGD, {"momentum": 0.9, "dampening": 0.5}),
        ]
        for kind, options in KINDS.items()
    },
    **{
        name: getattr(optim, name)
        for name in [
            "Adadelta",
            "Adafactor",
            "Adagrad",
            "Adamax",
            "ASGD",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Rprop",
        ]
    },
}
BATCHES = list(5 * torch.randn(6, 8, 4, generator=torch.Generator().manual_seed(0)))


def guarded(limit=1.0):
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(limit))


def groups(model):
    return [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.02}]


def fit(model, optimizer, batches, closure=False, before_step=lambda: None):
    for x in batches:

        def evaluate(x=x):
            optimizer.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            before_step()
            return loss

        if closure == "keyword":
            assert optimizer.step(closure=evaluate).dim() == 0
        elif closure:
            assert optimizer.step(evaluate).dim() == 0
        else:
            evaluate()
            optimizer.step()
    return list(model.parameters()), optimizer.state_dict()["state"]


def fit_with_torchs_clip(make, batches):
    model = mlp()
    clip = functools.partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)
    return fit(model, make(groups(model)), batches, before_step=clip)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("closure", [False, True, "keyword"])
def test_a_run_with_bad_steps_equals_the_clean_one_and_torchs(name, closure):
    def result(batches):
        model = mlp()
        optimizer = OPTIMIZERS[name](groups(model))
        gradrail.attach(optimizer, guarded())
        return fit(model, optimizer, batches, closure)

    clean = result(BATCHES)
    assert_same(result([BATCHES[0] * NAN, *BATCHES[:3], BATCHES[0] * INF, *BATCHES[3:]]), clean)
    assert_close(clean, fit_with_torchs_clip(OPTIMIZERS[name], BATCHES), rtol=1e-4, atol=1e-5)


def test_sparse_adam_is_clipped_and_guarded():
    def result(sizes):
        torch.manual_seed(0)
        table = torch.nn.Embedding(5, 4, sparse=True)
        optimizer = optim.SparseAdam(table.parameters())
        gradrail.attach(optimizer, guarded())
        for size in sizes:
            optimizer.zero_grad()
            (table(torch.tensor([1, 1])).sum() * size).backward()
            optimizer.step()
        return table.weight, optimizer.state_dict()["state"]

    assert_same(result([1, NAN, 2]), result([1, 2]))
    assert_close(result([1])[1][0]["exp_avg"][1], torch.full((4,), 0.05))


def test_after_a_skip_the_gradients_are_still_there_to_look_at():
    weight = torch.ones(2, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0)
    handle = gradrail.attach(optimizer, guarded())
    weight.grad = tensor([NAN, 1.0])
    optimizer.step()
    assert_same([weight, weight.grad], [torch.ones(2), tensor([NAN, 1.0])])
    assert handle.metrics()["skip_nonfinite/skipped"]


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_tied_parameters_count_once_and_frozen_ones_not_at_all():
    tied, frozen = torch.zeros(2, requires_grad=True), torch.ones(2)
    optimizer = optim.AdamW([tied, frozen, tied])
    handle = gradrail.attach(optimizer, guarded())
    tied.grad = tensor([3.0, 4.0])
    optimizer.step()
    assert handle.metrics()["clip_by_global_norm/norm"] == 5
    assert_close([tied.grad, frozen], [tensor([0.6, 0.8]), torch.ones(2)])


def test_a_group_added_later_joins_and_the_statistics_carry_over():
    old, new = torch.zeros(1, requires_grad=True), torch.zeros(1, requires_grad=True)
    optimizer = optim.SGD([old], lr=1.0)
    tx = gradrail.accumulate(gradrail.clip_by_leaf_ema(2.0, warmup=1, max_norm=3.0), 2)
    gradrail.attach(optimizer, tx)
    for size in (0.5, 0.5, 50.0):
        old.grad = tensor([size])
        optimizer.step()
    optimizer.add_param_group({"params": [new]})
    old.grad, new.grad = tensor([0.0]), tensor([50.0])
    optimizer.step()
    assert_close([old, new], [tensor([-1.5]), tensor([-3.0])])


@pytest.mark.parametrize("scheduler_first", [True, False])
def test_a_scheduler_works_whichever_comes_first_and_remove_undoes(scheduler_first):
    weight = torch.zeros(1, requires_grad=True)
    optimizer = optim.SGD([weight], lr=1.0)
    handle = None if scheduler_first else gradrail.attach(optimizer, guarded())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    handle = handle or gradrail.attach(optimizer, guarded())
    for size in (NAN, 8.0, 8.0):
        weight.grad = tensor([size])
        optimizer.step()
        scheduler.step()
    assert weight == -0.75
    handle.remove()
    weight.grad = tensor([8.0])
    optimizer.step()
    assert weight == -1.75


def test_accumulation_takes_weight_and_flush_through_step():
    model, whole = mlp(), mlp()
    optimizer, plain = optim.AdamW(model.parameters()), optim.AdamW(whole.parameters())
    gradrail.attach(optimizer, gradrail.accumulate(gradrail.skip_nonfinite(), 9))
    for part in BATCHES[0].split([5, 3]):
        optimizer.zero_grad()
        model(part).square().mean().backward()
        optimizer.step(weight=len(part), flush=len(part) == 3)
    whole(BATCHES[0]).square().mean().backward()
    plain.step()
    assert_close(optimizer.state_dict()["state"], plain.state_dict()["state"])


def test_a_mask_sees_names_and_a_guard_inside_it_holds_only_its_part():
    model = mlp()
    before, optimizer = copy(list(model.parameters())), optim.AdamW(model.named_parameters())
    gradrail.attach(
        optimizer,
        gradrail.masked(gradrail.skip_nonfinite(), lambda path, _: path[0].startswith("0.")),
    )
    fit(model, optimizer, BATCHES[:1], before_step=lambda: model[0].bias.grad.fill_(NAN))
    assert list(map(torch.equal, model.parameters(), before)) == [True, True, False, False]


def test_a_subclass_that_calls_its_parents_step_is_transformed_once_even_after_a_failure():
    class Wrapped(optim.SGD):
        def step(self, closure=None, fail=False):
            if fail:
                raise OverflowError
            return super().step(closure)

    weight = torch.zeros(1, requires_grad=True)
    optim.SGD([weight])  # torch hooks a class's step when it is first instantiated
    optimizer = Wrapped([weight], lr=1.0)
    handle = gradrail.attach(optimizer, guarded())
    weight.grad = tensor([9.0])
    with pytest.raises(OverflowError):
        optimizer.step(fail=True)
    weight.grad = tensor([5.0])
    optimizer.step()
    assert (weight, handle.metrics()["clip_by_global_norm/norm"]) == (-1, 5)


def test_optimizers_that_evaluate_twice_are_refused():
    class Twice(optim.SGD):
        def step(self, closure):
            return closure(), closure()

    weight = torch.zeros(1, requires_grad=True)
    with pytest.raises(TypeError, match="LBFGS evaluates its closure several times"):
        gradrail.attach(optim.LBFGS([weight]), guarded())
    optimizer = Twice([weight])
    gradrail.attach(optimizer, guarded())
    with pytest.raises(RuntimeError, match="Twice evaluates its closure several times"):
        optimizer.step(lambda: weight.sum().backward())


def check_under_a_grad_scaler(make, tx, own_unscale, watch=contextlib.nullcontext):
    """That a scaled run with overflows has the bits of a plain run without them."""
    model, reference = mlp(), mlp()
    optimizer, plain = make(groups(model)), make(groups(reference))
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    handle, clean = gradrail.attach(optimizer, tx), gradrail.attach(plain, tx)
    for index, x in enumerate(BATCHES):
        overflows = index in (0, 3)
        optimizer.zero_grad()
        scaler.scale(model(x).square().sum() * (1e36 if overflows else 1)).backward()
        with watch():
            if own_unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
        scaler.update()
        if not overflows:
            fit(reference, plain, [x])
        assert_same(list(model.parameters()), list(reference.parameters()))
        found, expected = handle.metrics(), clean.metrics()
        if "skip_nonfinite/skipped" in found:
            counts = {"skipped": overflows, "consecutive": int(overflows)}
            counts["skipped_steps"] = 1 + (index >= 3)
            expected |= {f"skip_nonfinite/{key}": torch.tensor(x) for key, x in counts.items()}
        assert_same(found, expected)
        assert handle.stepped != overflows
    assert scaler.get_scale() == 256


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if " " in name])
@pytest.mark.parametrize("own_unscale", [False, True])
def test_under_a_grad_scaler_the_clip_sees_unscaled_gradients_once(name, own_unscale):
    check_under_a_grad_scaler(OPTIMIZERS[name], guarded(40.0), own_unscale)


def test_the_handle_saves_and_restores_and_survives_a_bad_checkpoint():
    def start():
        model = mlp()
        optimizer = optim.SGD(model.parameters(), lr=0.1)
        return model, optimizer, gradrail.attach(optimizer, gradrail.clip_by_quantile())

    model, optimizer, handle = start()
    fit(model, optimizer, BATCHES[:3])
    other, other_optimizer, other_handle = start()
    other.load_state_dict(model.state_dict())
    other_handle.load_state_dict(handle.state_dict())
    with pytest.raises(ValueError, match="does not fit"):
        other_handle.load_state_dict(gradrail.state_dict(guarded().init([])))
    assert_same(fit(other, other_optimizer, BATCHES[3:]), fit(model, optimizer, BATCHES[3:]))
