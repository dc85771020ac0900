"""Resuming, and switching from one setting to another."""

import copy as copying
import io
import itertools
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

import gradrail
from gradrail import adamw, low_precision
from tests.low_precision.leaves import SETTINGS, a_tree, guarded, some_steps, tensors_in, train
from tests.support import assert_same, copy

FORMATS = [None, torch.bfloat16, "8bit"]


def through_a_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


class Functional:
    def __init__(self, params, **options):
        self.params, self.tx = params, guarded(low_precision(adamw(0.01), **options))
        self.state = self.tx.init(params)

    def train(self, steps):
        self.params, self.state = train(self.tx, self.params, steps, state=self.state)
        return self

    def state_dict(self):
        return gradrail.state_dict(self.state)

    def load_state_dict(self, saved):
        self.state = gradrail.load_state_dict(self.state, saved)


class WithOptimizer:
    def __init__(self, params, **options):
        self.params = {key: x.requires_grad_() for key, x in params.items()}
        self.optimizer = self.make(self.params.values(), **options)
        self.state_dict = self.optimizer.state_dict
        self.load_state_dict = self.optimizer.load_state_dict

    def make(self, params, **options):
        return gradrail.Optimizer(params, guarded(low_precision(adamw(0.01), **options)))

    def train(self, steps):
        for grads in steps:
            for key, param in self.params.items():
                param.grad = grads[key].clone()
            self.optimizer.step()
        return self


class WithAClass(WithOptimizer):
    def make(self, params, weights="nearest", moments=None):
        guard = {"max_grad_norm": 9.0, "skip_nonfinite": True}
        return gradrail.optim.AdamW(params, 0.01, **guard, weights=weights, moments=moments)


KINDS = [Functional, WithOptimizer, WithAClass]


def resumed(run, **options):
    other = type(run)({key: x.detach().clone() for key, x in run.params.items()}, **options)
    other.load_state_dict(through_a_file(run.state_dict()))
    return other


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_is_the_unbroken_one(kind, setting):
    steps = some_steps(a_tree(), 5)
    run = kind(a_tree(), **SETTINGS[setting]).train(steps[:2])
    other = resumed(run, **SETTINGS[setting])
    assert_same(other.train(steps[2:]).params, run.train(steps[2:]).params)
    assert_same(*(tensors_in(own.state_dict()["state"]) for own in (other, run)))


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(FORMATS, 2)))
@pytest.mark.parametrize("kind", KINDS)
def test_a_checkpoint_loads_into_another_format(kind, old, new):
    start = a_tree(torch.float32)
    steps = some_steps(start, 6)
    run = kind(copy(start), moments=old).train(steps[:4])
    other = resumed(run, moments=new).train(steps[4:])
    run.train(steps[4:])
    for key in ("whole", "ragged"):
        error = other.params[key] - run.params[key]
        assert error.norm() < 0.01 * (run.params[key] - start[key]).norm()
    expected = kind(copy(start), moments=new).train(steps[:1]).state_dict()["state"]
    forms = [_forms(own) for own in (other.state_dict()["state"], expected)]
    assert forms[0] == forms[1]


def _forms(entries):
    if isinstance(entries, dict):
        return {key: _forms(own) for key, own in entries.items()}
    return getattr(entries, "dtype", None), getattr(entries, "shape", None)


@pytest.mark.parametrize(
    ("old", "new"), list(itertools.permutations(["compensated", "stochastic"]))
)
@pytest.mark.parametrize("kind", KINDS)
def test_it_loads_into_another_setting_of_the_weights(kind, old, new):
    steps = some_steps(a_tree(), 4)
    run = kind(a_tree(), weights=old).train(steps[:3])
    found = resumed(run, weights=new).train(steps[3:]).params
    torch.testing.assert_close(found, run.train(steps[3:]).params, rtol=2**-5, atol=2**-11)


def test_a_chain_that_gains_it_keeps_its_moments():
    params = a_tree(torch.float32)
    *steps, last = some_steps(params, 4)
    plain, tx = adamw(0.01), low_precision(adamw(0.01), moments="8bit")
    params, state = train(plain, params, steps)
    with pytest.warns(UserWarning, match=r"restored: low_precision starts afresh\.$"):
        loaded = gradrail.load_state_dict(tx.init(params), gradrail.state_dict(state), strict=False)
    found, expected = (
        x.update(copy(last), own, params)[0] for x, own in [(tx, loaded), (plain, state)]
    )
    assert (found["whole"] - expected["whole"]).norm() < 0.03 * expected["whole"].norm()


def test_the_formats_of_version_1_are_as_the_manual_says():
    params = [torch.zeros(4096)]
    tx = low_precision(gradrail.trace(1.0), moments="8bit")
    saved = gradrail.state_dict(tx.init(params))
    codes, scales = (saved["state"][f"inner/moments/trace@{x}1/0"] for x in ("codes", "scales"))
    scales[:2] = torch.tensor([-2.0, 3.0]).view(scales[:2].shape)
    codes[[0, 1, 2, 128, 129]] = torch.tensor([127, 40, 256 - 97, 255, 33], dtype=torch.uint8)
    (found,), _ = tx.update(params, gradrail.load_state_dict(tx.init(params), saved))
    expected = [2 * 63 / 32, 2 * 1.5 / 8, -2 * 33 / 32, 3 * 63 / 32, 3 * 1.125 / 2**11]
    assert found[[0, 1, 2, 128, 129]].tolist() == pytest.approx(expected, rel=1e-6)


def test_a_newer_format_and_codes_without_scales_are_refused():
    run = WithAClass(a_tree(), moments="8bit").train(some_steps(a_tree(), 1))
    saved = copying.deepcopy(run.state_dict())
    scales = saved["state"][0].pop("exp_avg@scales1")
    with pytest.raises(ValueError, match="a scale for each"):
        run.load_state_dict(saved)
    saved["state"][0] |= {"exp_avg@scales1": scales, "exp_avg@codes2": scales}
    with pytest.raises(ValueError, match="upgrade gradrail"):
        run.load_state_dict(saved)


def a_compensated_sgd(weight, weights="compensated"):
    return gradrail.Optimizer([weight], low_precision(gradrail.sgd(1e-5), weights=weights))


def its_class(weight, weights="compensated"):
    return gradrail.optim.SGD([weight], 1e-5, weights=weights)


def descend(optimizer, count):
    (weight,) = optimizer.param_groups[0]["params"]
    for _ in range(count):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
    weight.grad = None
    return weight.item()


@pytest.mark.parametrize(("dtype", "count"), [(torch.bfloat16, 150), (torch.float16, 20)])
@pytest.mark.parametrize("make", [a_compensated_sgd, its_class])
@pytest.mark.parametrize("way", ["compensated", None, "saved again", "cast"])
def test_a_float32_model_gets_the_remainders(make, dtype, count, way):
    optimizer = make(half := torch.ones(1, dtype=dtype, requires_grad=True))
    assert descend(optimizer, count) == 1
    if way == "cast":
        half.data = half.data.float()
    for _ in range({"cast": 0, "saved again": 2}.get(way, 1)):
        saved, weight = through_a_file(optimizer.state_dict()), torch.zeros(1, requires_grad=True)
        optimizer = make(weight, way and "compensated")
        optimizer.load_state_dict(saved)
        weight.data.copy_(half)
    assert descend(optimizer, 2) == pytest.approx(1 - (count + 2) * 1e-5, abs=5e-6)


def test_a_bare_step_refuses_remainders_beside_a_float32_weight():
    tx, params = low_precision(adamw(), weights="compensated"), [torch.ones(1).bfloat16()]
    with pytest.raises(ValueError, match=r"is torch.float32 of shape .* call init again"):
        tx.step([torch.ones(1)], [torch.ones(1)], tx.init(params))


def tables_in(saved):
    """The dicts of entries in either kind of checkpoint."""
    return [saved["state"]] if "version" in saved else list(saved["state"].values())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("byte", ["high", "low"])
def test_half_of_a_remainder_is_refused(kind, byte):
    run = kind(a_tree(), weights="compensated").train(some_steps(a_tree(), 1))
    saved = copying.deepcopy(run.state_dict())
    entries = tables_in(saved)[0]
    del entries[next(key for key in entries if f"weight_{byte}@" in key)]
    with pytest.raises(ValueError, match="only one of a remainder's two bytes"):
        run.load_state_dict(saved)


@pytest.mark.parametrize("kind", KINDS)
def test_any_negative_count_is_refused(kind):
    run = kind(a_tree()).train(some_steps(a_tree(), 1))
    keys = [key for key in tables_in(run.state_dict())[0] if key.endswith(("step", "_counts"))]
    assert keys
    for key in keys:
        saved = copying.deepcopy(run.state_dict())
        tables_in(saved)[0][key].fill_(-1)
        with pytest.raises(ValueError, match="counts steps, but is"):
            run.load_state_dict(saved)


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)|TypedStorage")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (torch.optim.Adam, partial(gradrail.optim.Adam, moments="8bit")),
        (partial(gradrail.optim.Adam, moments="8bit"), gradrail.optim.Adam),
    ],
)
def test_a_partial_load_that_brings_the_count_without_the_moments_is_refused(old, new, tmp_path):
    model = torch.nn.Linear(64, 64)
    first, second = old(model.parameters()), new(model.parameters())
    model(torch.ones(64)).sum().backward()
    first.step()
    model.zero_grad()
    dcp.save(get_optimizer_state_dict(model, first), checkpoint_id=tmp_path)
    loaded = get_optimizer_state_dict(model, second)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(loaded, checkpoint_id=tmp_path, planner=planner)
    with pytest.raises(ValueError, match=r"count of steps but no 'exp_avg.*moments= that saved"):
        set_optimizer_state_dict(model, second, loaded)
