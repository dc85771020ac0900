import copy as copying
import io
import pickle

import pytest
import torch
import torchopt
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import gradrail
from gradrail import Optimizer, adam, adamw, chain, sgd
from tests.support import NAN, assert_close, assert_same, copy, mlp, tensor

BATCHES = list(5 * torch.randn(12, 6, 4, generator=torch.Generator().manual_seed(0)))
SCHEDULE = gradrail.linear_schedule(0.02, 0.01, 9)


def guarded(optimizer):
    return chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(0.5), optimizer)


def muon_and_adamw():
    parts = {True: gradrail.muon(0.02), False: adamw(0.01)}
    return guarded(gradrail.partition(parts, is_matrix))


def is_matrix(path, leaf):
    return leaf.dim() > 1


def fit(model, optimizer, batches, scheduler=None):
    """torch's optimizers get torch's clip."""
    for x in batches:
        optimizer.zero_grad()
        model(x.to(model[0].weight.dtype)).float().square().mean().backward()
        if not isinstance(optimizer, Optimizer):
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if scheduler:
            scheduler.step()
    return list(model.parameters())


def groups(model):
    return [
        {"params": model[0].parameters(), "weight_decay": 0.3},
        {"params": model[2].parameters(), "lr": 0.05},
    ]


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


SCHEDULERS = {
    "none": lambda optimizer: None,
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 12),
    "from zero": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step / 9),
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], 13),
}


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (adamw(0.01), lambda params: torch.optim.AdamW(params, 0.01)),
        (adam(0.01, backend="foreach"), lambda params: torch.optim.Adam(params, 0.01)),
        (sgd(0.1, 0.9), lambda params: torch.optim.SGD(params, 0.1, 0.9)),
    ],
)
def test_groups_and_schedulers_work_as_in_torch_and_bad_steps_leave_no_trace(
    ours, theirs, scheduler
):
    model, other = mlp(), mlp()
    optimizer, peer = Optimizer(groups(model), guarded(ours)), theirs(groups(other))
    schedulers = SCHEDULERS[scheduler](optimizer), SCHEDULERS[scheduler](peer)
    fit(model, optimizer, [BATCHES[0] * NAN])
    results = (
        fit(model, optimizer, BATCHES, schedulers[0]),
        fit(other, peer, BATCHES, schedulers[1]),
    )
    assert_close(*results, rtol=1e-4, atol=1e-5)
    assert optimizer.metrics()["skip_nonfinite/skipped_steps"] == 1


def one_step(tx, multipliers=(), /, **options):
    """How far two parameters move from 1 on gradients of 1. The options are the second's."""
    params = [torch.ones((), requires_grad=True) for _ in range(2)]
    own = [{"params": params[:1]}, {"params": params[1:], **options}]
    optimizer = Optimizer(own, tx, multipliers=multipliers)
    sum(params).backward()
    optimizer.step()
    return optimizer.defaults, [1 - param.item() for param in params]


@pytest.mark.parametrize(
    ("tx", "default", "moves"),
    [
        (sgd(0.25), 0.25, [0.25, 0.5]),
        (sgd(0.25), 1, [0.25, 0.125]),
        (sgd(lambda step: 0.25), 1, [0.25, 0.125]),
        (sgd(tensor(0.25)), 1, [0.25, 0.125]),
        (sgd([0.25, 1.0]), 1, [0.25, 0.5]),
        (gradrail.partition({0: sgd(0.25), 1: sgd(2.0)}, [0, 1]), 1, [0.25, 1]),
        (gradrail.partition({0: sgd(0.25), 1: torchopt.sgd(2.0)}, [0, 1]), 1, [0.25, 1]),
        (chain(sgd(0.25), gradrail.scale(2.0)), 1, [0.5, 0.25]),
        (chain(sgd(0.25), sgd(1.0), gradrail.scale(-1.0)), 1, [0.25, 0.125]),
        (torchopt.sgd(0.25), 1, [0.25, 0.125]),
        (gradrail.accumulate(sgd(0.25), 1), 0.25, [0.25, 0.5]),
    ],
)
def test_a_groups_rate_replaces_one_number_or_is_a_multiplier_that_starts_at_1(tx, default, moves):
    defaults, found = one_step(tx, ["lr"] * (default == 1), lr=0.5)
    assert (defaults["lr"], found) == (default, moves)


@pytest.mark.parametrize(
    ("tx", "default", "moves"),
    [
        (sgd(1.0), 0, [1, 1.5]),
        (chain(gradrail.add_decayed_weights(2.0), sgd(1.0)), 2, [3, 1.5]),
        (sgd(1.0, weight_decay=lambda step: 2.0), 1, [3, 2]),
        (sgd(1.0, weight_decay=2.0), 1, [3, 2]),
        (gradrail.lion(1.0, weight_decay=2.0, mask=[True, False]), 2, [3, 1]),
    ],
)
def test_so_does_its_decay_and_a_mask_still_holds(tx, default, moves):
    defaults, found = one_step(tx, ["weight_decay"] * (default == 1), weight_decay=0.5)
    assert (defaults["weight_decay"], found) == (default, moves)


def test_a_rate_that_is_a_tensor_is_read_at_every_step():
    weight, rate = torch.zeros((), requires_grad=True), tensor(1.0)
    optimizer, weight.grad = Optimizer([{"params": [weight], "lr": rate}], sgd(1.0)), tensor(1.0)
    for _ in range(3):
        optimizer.step()
        rate *= 2
    assert weight == -7


@pytest.mark.parametrize(
    ("tx", "options", "message"),
    [
        (adam(), {"betas": (0.5, 1.0)}, "group's betas must be at least 0 and below 1"),
        (adam(), {"amsgrad": True}, "sets 'amsgrad', but tx has no one number"),
        (sgd(1.0), {"momentum": 0.9}, "sets 'momentum'"),
        (torchopt.adam(), {"weight_decay": 0.1}, "sets 'weight_decay'"),
        (adam(), {"tx": sgd(1.0)}, "sets 'tx'"),
        (adam(), {"lr": -1.0}, "group's lr must be finite and at least 0"),
    ],
)
def test_an_option_that_would_be_ignored_or_is_wrong_is_refused(tx, options, message):
    with pytest.raises(ValueError, match=message):
        one_step(tx, **options)


RESUMED = {
    "adamw": lambda: guarded(adamw(SCHEDULE, mask=is_matrix)),
    "no moments": lambda: sgd(SCHEDULE),
    "muon": muon_and_adamw,
    "adaptive": lambda: chain(gradrail.clip_by_leaf_ema(warmup=2), gradrail.lion(0.01)),
    "accumulate": lambda: gradrail.accumulate(chain(gradrail.clip_by_quantile(), adam(0.01)), 3),
    "torchopt's radam": lambda: guarded(torchopt.radam(0.01)),
    "torchopt's momentum": lambda: torchopt.sgd(0.01, momentum=0.9, dampening=0.5),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("name", RESUMED)
def test_a_state_dict_resumes_bit_for_bit(name, named, dtype):
    def start():
        model = mlp(dtype)
        model[0].weight.requires_grad_(False)
        return model, Optimizer(
            model.named_parameters() if named else model.parameters(), RESUMED[name]()
        )

    model, optimizer = start()
    fit(model, optimizer, BATCHES[:5])
    saved, (other, resumed) = (
        saved_and_loaded([model.state_dict(), optimizer.state_dict()]),
        start(),
    )
    other.load_state_dict(saved[0])
    resumed.load_state_dict(saved[1])
    assert_same(fit(other, resumed, BATCHES[5:]), fit(model, optimizer, BATCHES[5:]))
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])


@pytest.mark.parametrize("duplicate", [copying.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_alone_bit_for_bit(duplicate):
    model = mlp()
    optimizer = Optimizer(groups(model), muon_and_adamw(), multipliers=["lr", "weight_decay"])
    fit(model, optimizer, BATCHES[:5])
    other, copied = duplicate((model, optimizer))
    assert_same(fit(other, copied, BATCHES[5:]), fit(model, optimizer, BATCHES[5:]))
    assert_same(copied.metrics(), optimizer.metrics())


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda model: torch.optim.AdamW(model.parameters()), "no known format version"),
        (
            lambda model: Optimizer(model.parameters(), guarded(gradrail.lion())),
            "is extra.*is missing",
        ),
        (lambda model: Optimizer(list(model.parameters())[::-1], guarded(adamw())), "of shape"),
        (lambda model: Optimizer(groups(model), guarded(adamw())), "number of parameter groups"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_changes_nothing(other, message):
    model = mlp()
    optimizer = Optimizer(model.parameters(), guarded(adamw(0.3)))
    fit(model, optimizer, BATCHES[:2])
    before = copy(optimizer.state_dict())
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other(model).state_dict())
    assert_same(optimizer.state_dict(), before)


def added(model, optimizer):
    optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.03})


def inserted(model, optimizer):
    optimizer.param_groups[0]["params"][:0] = model[0].parameters()


@pytest.mark.parametrize("change", [added, inserted])
def test_parameters_may_join_in_mid_run(change):
    results = []
    for make in (
        lambda x: Optimizer(x, guarded(adamw(0.01))),
        lambda x: torch.optim.AdamW(x, 0.01),
    ):
        model = mlp()
        optimizer = make(model[2].parameters())
        model[0].requires_grad_(False)
        fit(model, optimizer, BATCHES[:5])
        model.requires_grad_(True)
        change(model, optimizer)
        results.append(fit(model, optimizer, BATCHES[5:]))
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_frozen_parameter_has_no_state_until_it_thaws_and_a_cast_model_keeps_its_own():
    results = []
    for make in (
        lambda x: Optimizer(x, guarded(adamw(0.01))),
        lambda x: torch.optim.AdamW(x, 0.01),
    ):
        model = mlp()
        model[0].requires_grad_(False)
        optimizer = make(model.parameters())
        fit(model, optimizer, BATCHES[:4])
        assert set(optimizer.state) == set(model[2].parameters())
        fit(model.requires_grad_(True), optimizer, BATCHES[4:8])
        model.double()
        if not isinstance(optimizer, Optimizer):  # torch's follows a cast only by loading
            optimizer.load_state_dict(optimizer.state_dict())
        results.append(fit(model, optimizer, BATCHES[8:]))
    assert_close(*results, rtol=1e-4, atol=1e-5)


def test_a_group_that_is_refused_is_not_added():
    optimizer = Optimizer([torch.ones(2, 2, requires_grad=True)], gradrail.muon())
    with pytest.raises(ValueError, match="Muon is for matrices"):
        optimizer.add_param_group({"params": torch.ones(2, requires_grad=True)})
    assert len(optimizer.state_dict()["param_groups"]) == 1


def test_edits_to_its_state_count():
    weight = torch.zeros((), requires_grad=True)
    optimizer, weight.grad = Optimizer([weight], sgd(1.0, 0.5)), tensor(1.0)
    optimizer.step()
    optimizer.state[weight]["inner/1/moments/trace"] = tensor(8.0)
    optimizer.step()
    assert weight == -1 - 5
    optimizer.state.clear()
    optimizer.step()
    assert weight == -1 - 5 - 1
    optimizer.state = {}
    optimizer.step()
    assert weight == -1 - 5 - 1 - 1


def test_a_parameter_listed_twice_steps_once():
    weight = torch.zeros((), requires_grad=True)
    with pytest.warns(UserWarning, match="duplicate parameters"):
        optimizer, weight.grad = Optimizer([weight, weight], sgd(1.0)), tensor(1.0)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert weight == -1


def test_masks_see_the_names():
    model, tx = mlp(), chain(gradrail.freeze(lambda path, leaf: "bias" in path[0]), sgd(1.0))
    moved = fit(model, Optimizer(model.named_parameters(), tx), BATCHES[:1])
    assert list(map(torch.equal, moved, mlp().parameters())) == [False, True, False, True]


def test_closures_hooks_and_the_profiler():
    weight, events = torch.zeros((), requires_grad=True), []
    optimizer = Optimizer([weight], sgd(1.0))

    def closure():
        optimizer.zero_grad()
        (2 * weight).backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    with torch.autograd.profiler.profile() as profile:
        optimizer.step(closure)
    assert "Optimizer.step#Optimizer.step" in [event.name for event in profile.function_events]
    with register_optimizer_step_post_hook(lambda *_: events.append(weight.item())):
        optimizer.step(closure)
    optimizer.register_step_pre_hook(lambda *_: events.append(weight.item()))
    assert optimizer.step(closure=closure) == "loss"
    assert (events, weight) == ([-6, -6], -8)


def test_under_a_grad_scaler_it_sees_unscaled_gradients_and_skips_an_overflow():
    weight, scaler = torch.zeros(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = Optimizer([weight], guarded(sgd(1.0)))
    for grad in ([3e38, 1.0], [3.0, 4.0], [0.1, 0.0]):
        optimizer.zero_grad()
        scaler.scale(weight @ tensor(grad)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(weight, tensor([-0.4, -0.4]))
    assert scaler.get_scale() == 2**15


def test_accumulation_with_weights_equals_whole_batches():
    model, other = mlp(), mlp()
    optimizer = Optimizer(model.parameters(), gradrail.accumulate(guarded(adamw(0.01)), 5))
    for batch in BATCHES:
        for x in batch.split(4):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step(weight=len(x), flush=len(x) < 4)
    expected = fit(other, torch.optim.AdamW(other.parameters(), 0.01), BATCHES)
    assert_close(list(model.parameters()), expected, rtol=1e-4, atol=1e-5)


def test_muon_beside_adamw_shares_one_norm_and_one_skip():
    model, other = mlp(torch.float64), mlp(torch.float64)
    optimizer = Optimizer(model.parameters(), muon_and_adamw())
    peers = [
        torch.optim.Muon([other[0].weight, other[2].weight], 0.02),
        torch.optim.AdamW([other[0].bias, other[2].bias], 0.01),
    ]
    with model[2].bias.register_hook(lambda grad: grad * NAN):
        assert_same(fit(model, optimizer, BATCHES[:1]), list(other.parameters()))
    for x in BATCHES:
        other.zero_grad()
        other(x.double()).float().square().mean().backward()
        norm = torch.nn.utils.clip_grad_norm_(other.parameters(), 0.5)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
            for peer in peers:
                peer.step()
    assert_close(fit(model, optimizer, BATCHES), list(other.parameters()), rtol=1e-4, atol=1e-5)
    assert_close(optimizer.metrics()["clip_by_global_norm/norm"], norm, rtol=1e-4, atol=0)


@gradrail.factory
def signs():
    return gradrail.Rule(lambda params: {}, lambda grads, state: (grads.map_(torch.sign), {}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("before", [chain(), guarded(chain())])
@pytest.mark.parametrize(
    "make",
    [
        lambda own: gradrail.partition({0: adamw(**own), 1: sgd(0.1, **own)}, [0, 1]),
        lambda own: gradrail.accumulate(adamw(**own), 2, **own),
        lambda own: gradrail.accumulate(adamw(**own), 1, **own),
        lambda own: gradrail.lion(**own),
        lambda own: gradrail.rmsprop(momentum=0.5, weight_decay=0.1, **own),
        lambda own: adam(weight_decay=0.1, **own),
        lambda own: sgd(0.1, 0.9, nesterov=True, weight_decay=0.1, **own),
        lambda own: torchopt.adam(0.1),
        lambda own: chain(signs(), sgd(0.1, **own)),
    ],
)
def test_after_a_step_grad_is_the_gradient_clipped_or_not(backend, before, make, dtype):
    params = [torch.ones(1, dtype=dtype, requires_grad=True) for _ in range(2)]
    optimizer = Optimizer(params, chain(before, make({"backend": backend})))
    for _ in range(2):
        for param, grad in zip(params, [3.0, 4.0], strict=True):
            param.grad = tensor([grad], dtype)
        optimizer.step()
        found = [param.grad.item() for param in params]
        assert found in ([3, 4], pytest.approx([0.3, 0.4], rel=0.01))
