"""A run goes from torch's class to ours and back."""

import copy as copying
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradrail
from tests.interop.test_optimizer import saved_and_loaded
from tests.optim.twins import (
    advance,
    assert_twins,
    every_class,
    every_configuration,
    outcome,
    parameters,
)
from tests.support import NAN, assert_same, copy

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is (disabled|unavailable)|TypedStorage"
)

IDLE = {"max_grad_norm": 1e9, "skip_nonfinite": True}


def by_state_dict(old, new, folder):
    new.load_state_dict(saved_and_loaded(old.state_dict()))


def by_distributed_checkpoint(old, new, folder, options=None):
    model = torch.nn.ParameterList(old.param_groups[0]["params"])
    model.zero_grad()
    dcp.save(get_optimizer_state_dict(model, old, options=options), checkpoint_id=folder)
    loaded = get_optimizer_state_dict(model, new, options=options)
    dcp.load(loaded, checkpoint_id=folder)
    set_optimizer_state_dict(model, new, loaded, options=options)


def by_a_flat_distributed_checkpoint(old, new, folder):
    by_distributed_checkpoint(old, new, folder, StateDictOptions(flatten_optimizer_state_dict=True))


def handed_on(kinds, options, carry, folder):
    """Each class takes three steps. Only the first is told the options."""
    params, optimizer = parameters(), None
    for turn, kind in enumerate(kinds):
        keywords = IDLE if issubclass(kind, gradrail.Optimizer) else {}
        is_told = optimizer is None or carry is not by_state_dict
        following = kind(params, **(options if is_told else {}), **keywords)
        if optimizer:
            carry(optimizer, following, folder / str(turn))
        optimizer = following
        advance(optimizer, range(3 * turn, 3 * turn + 3))
    return outcome(optimizer)


@every_configuration
def test_through_a_state_dict(name, options, tmp_path):
    theirs = getattr(torch.optim, name)
    assert_twins(lambda x: handed_on([theirs, x, theirs], options, by_state_dict, tmp_path), name)


@every_class
@pytest.mark.parametrize("carry", [by_distributed_checkpoint, by_a_flat_distributed_checkpoint])
def test_through_a_distributed_checkpoint(name, options, carry, tmp_path):
    def program(kind):
        theirs = getattr(torch.optim, name)
        return handed_on([theirs, kind, theirs], options, carry, tmp_path / kind.__module__)

    assert_twins(program, name)


def by_pickle(old, new, folder):
    return pickle.loads(pickle.dumps(old))


def by_copy(old, new, folder):
    return copying.deepcopy(old)


@every_class
@pytest.mark.parametrize("carry", [by_state_dict, by_distributed_checkpoint, by_pickle, by_copy])
def test_a_run_in_bf16_with_a_stateful_before_resumes_bit_for_bit(name, options, carry, tmp_path):
    def start(params):
        before = gradrail.clip_by_quantile(0.5).chain(gradrail.clip_by_leaf_ema(warmup=1))
        return getattr(gradrail.optim, name)(
            params, **options, **IDLE, before=before, weights="nearest"
        )

    unbroken, first = (start(parameters(torch.bfloat16)) for _ in range(2))
    advance(unbroken, [NAN, *range(8)])
    advance(first, [NAN, *range(4)])
    second = start(first.param_groups[0]["params"])
    second = carry(first, second, tmp_path) or second
    advance(second, range(4, 8))
    assert_same(outcome(second), outcome(unbroken))
    assert {x.dtype for x in outcome(second)[1][2].values() if x.dim()} == {torch.float32}
    # A distributed checkpoint has no place for what torch's lack.
    skipped = second.metrics()["skip_nonfinite/skipped_steps"]
    assert skipped == (carry is not by_distributed_checkpoint)


def test_the_keywords_may_change_when_a_run_resumes():
    params = parameters()
    first = gradrail.optim.AdamW(params, skip_nonfinite=True, before=gradrail.clip_by_quantile())
    advance(first, range(3))
    saved, expected = saved_and_loaded(first.state_dict()), copy(outcome(first))
    second = gradrail.optim.AdamW(params, max_grad_norm=1.0, before=gradrail.clip_by_quantile())
    second.load_state_dict(saved)
    assert_same(outcome(second), expected)
    longer = gradrail.monitor().chain(gradrail.clip_by_quantile())
    third = gradrail.optim.AdamW(params, before=longer)
    with pytest.raises(ValueError, match="is extra"):
        third.load_state_dict(saved)
    with pytest.warns(UserWarning, match="restored: monitor starts afresh.$"):
        third.load_state_dict(saved, strict=False)
    assert third.state[params[0]]["shared/before/inner/1/clip_by_quantile/_step"] == 3
    assert_same(third.state[params[0]]["exp_avg"], expected[1][0]["exp_avg"])


def test_an_old_checkpoint_of_adam_goes_on_in_adamw():
    def program(kind):
        params = parameters()
        first = torch.optim.Adam(params, weight_decay=0.5)
        advance(first, range(3))
        saved = saved_and_loaded(first.state_dict())
        for key in ("maximize", "foreach", "capturable", "fused", "decoupled_weight_decay"):
            del saved["param_groups"][0][key]
        for entries in saved["state"].values():
            entries["step"] = int(entries["step"])
        second = kind(params)
        second.load_state_dict(saved)
        advance(second, range(3))
        return outcome(second)

    assert_twins(program, "AdamW")


def test_a_sparse_momentum_goes_on_as_a_dense_one():
    def program(kind):
        layer = torch.nn.Embedding(3, 2, sparse=True, _weight=torch.zeros(3, 2).double())
        first, second = (each(layer.parameters(), 0.1, 0.9) for each in (torch.optim.SGD, kind))
        layer(torch.tensor([1])).sum().backward()
        first.step()
        second.load_state_dict(first.state_dict())
        second.step()
        return layer.weight

    assert_twins(program, "SGD")


def of_a_state():
    return gradrail.state_dict(gradrail.adam().init(parameters()))


KINDS = {
    "state": (of_a_state, r"from gradrail\.state_dict.*gradrail\.load_state_dict\(fresh_state"),
    "Optimizer": (
        lambda: gradrail.Optimizer(parameters(), gradrail.adam()).state_dict(),
        r"from a gradrail\.Optimizer\. Load it with",
    ),
    "AdamW": (
        lambda: torch.optim.AdamW(parameters()).state_dict(),
        r"of torch\.optim\.AdamW\. Load it into gradrail\.optim\.AdamW or",
    ),
    "SGD": (
        lambda: gradrail.optim.SGD(parameters()).state_dict(),
        r"of torch\.optim\.SGD\. Load it into gradrail\.optim\.SGD or",
    ),
    "Rprop": (
        lambda: torch.optim.Rprop(parameters()).state_dict(),
        r"Load it into torch\.optim\.Rprop\.",
    ),
    "model": (lambda: torch.nn.Linear(1, 1).state_dict(), "model's weights"),
    "nested": (lambda: {"epoch": 1, "opt": of_a_state()}, r"saved\['opt'\]"),
}
LOADERS = {
    "state": lambda saved: gradrail.load_state_dict(gradrail.adam().init(parameters()), saved),
    "Optimizer": lambda x: gradrail.Optimizer(parameters(), gradrail.adam()).load_state_dict(x),
    "AdamW": lambda saved: gradrail.optim.AdamW(parameters()).load_state_dict(saved),
}


@pytest.mark.parametrize(
    ("loader", "kind"), [(loader, kind) for loader in LOADERS for kind in KINDS if kind != loader]
)
def test_the_wrong_kind_is_named_with_what_loads_it(loader, kind):
    make, message = KINDS[kind]
    with pytest.raises(ValueError, match=message):
        LOADERS[loader](make())


def test_a_checkpoint_for_other_shapes_is_refused_and_changes_nothing():
    other = torch.optim.AdamW(parameters()[::-1], 0.5)
    optimizer = gradrail.optim.AdamW(parameters())
    for each in (other, optimizer):
        advance(each, range(3))
    before = copy(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"of parameter 0 is torch\.float64 of shape"):
        optimizer.load_state_dict(other.state_dict())
    assert_same(optimizer.state_dict(), before)


def with_a_stateful_before(params):
    return gradrail.optim.AdamW(params, before=gradrail.clip_by_quantile(0.5))


def as_a_chain(params):
    rule = gradrail.adamw(gradrail.linear_schedule(0.1, 0.0, 9))
    return gradrail.Optimizer(params, gradrail.clip_by_quantile(0.5).chain(rule))


@pytest.mark.parametrize("make", [with_a_stateful_before, as_a_chain])
@pytest.mark.parametrize("frozen_before", [False, True])
def test_a_full_state_dict_resumes(make, frozen_before):
    if frozen_before and torch.__version__ < "2.13":
        pytest.skip("an older torch needs a state for each parameter, even with strict=False")
    full = StateDictOptions(full_state_dict=True, strict=False)
    model = torch.nn.ParameterList(parameters())
    model[0].requires_grad_(not frozen_before)
    unbroken = make(model.parameters())
    advance(unbroken, range(4))
    saved = saved_and_loaded(get_optimizer_state_dict(model, unbroken, options=full))
    other = copying.deepcopy(model.requires_grad_(True))
    resumed = make(other.parameters())
    set_optimizer_state_dict(other, resumed, saved, options=full)
    for optimizer in (unbroken, resumed):
        advance(optimizer, range(4, 8))
    assert_same(list(other), list(model))


@pytest.mark.parametrize("make", [with_a_stateful_before, as_a_chain])
def test_an_optimizer_without_parameters_loads_its_own_checkpoint(make):
    optimizer, unbroken = make([{"params": []}]), make([{"params": []}])
    optimizer.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    for each in (optimizer, unbroken):
        each.add_param_group({"params": parameters()})
        advance(each, range(3))
    assert_same(outcome(optimizer)[0], outcome(unbroken)[0])
