"""`weights=` and `moments=` on the classes."""

import copy as copying
import weakref

import pytest
import torch

import gradrail
from gradrail.optim import SGD, AdamW
from tests.low_precision.leaves import SETTINGS, a_tree, some_steps, train
from tests.support import NAN, assert_same

CLASSES = [getattr(gradrail.optim, name) for name in gradrail.optim.__all__]


def matrices(dtype=torch.bfloat16):
    return [x.to(dtype).requires_grad_() for x in a_tree().values() if x.dim() == 2 and x.numel()]


def fit(optimizer, steps):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for grads in steps:
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad.to(getattr(param, "grad_dtype", param.dtype), copy=True)
        optimizer.step()
    return [param.detach() for param in params]


@pytest.mark.parametrize("kind", CLASSES)
def test_each_class_follows_its_float32_run_and_resumes(kind):
    start, steps = matrices(), some_steps(matrices(), 4)
    options = {"lr": 1.0 if kind.__name__ in ("Prodigy", "LARS", "Adadelta") else 0.05}
    expected = fit(kind(matrices(torch.float32), **options), steps)
    optimizer = kind(matrices(), **options, weights="compensated", moments="8bit")
    fit(optimizer, steps[:2])
    twin = copying.deepcopy(optimizer)
    found = fit(optimizer, steps[2:])
    assert_same(fit(twin, steps[2:]), found)
    for old, new, right in zip(start, found, expected, strict=True):
        rounding = (right.bfloat16() - right).norm()
        assert (new - right).norm() <= rounding + 0.05 * (right - old).norm()


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_class_takes_the_factorys_step_in_the_kernel(setting, taken):
    options, steps = {"weights": "nearest", **SETTINGS[setting]}, some_steps(matrices())
    found = fit(AdamW(matrices(), 0.01, **options), steps)
    assert taken["steps"] == len(steps)
    tx = gradrail.low_precision(gradrail.adamw(0.01, weight_decay=0.01), **options)
    assert_same(found, train(tx, [x.detach() for x in matrices()], steps)[0])


@pytest.mark.parametrize("kind", [AdamW, gradrail.optim.Prodigy])
def test_a_group_may_keep_its_moments_wide_and_resumes_so(kind):
    def start(params):
        return kind(
            [{"params": params[:1], "moments": None}, {"params": params[1:]}], moments="8bit"
        )

    first, second = params = matrices(torch.float32)
    optimizer, steps = start(params), some_steps(params, 4)
    fit(optimizer, steps[:2])
    assert dict(optimizer.state[first])["exp_avg"].dtype == torch.float32
    assert optimizer.state[second]["exp_avg@codes1"].dtype == torch.uint8
    resumed = start(copying.deepcopy(params))
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(fit(resumed, steps[2:]), fit(optimizer, steps[2:]))
    assert "exp_avg@codes1" not in resumed.state_dict()["state"][0]
    wide = fit(kind(matrices(torch.float32)), steps)
    torch.testing.assert_close(first, wide[0], rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("backend", ["auto", "fallback", "accelerator"], indirect=True)
def test_each_group_may_round_its_weights_in_its_own_way(backend):
    params = [torch.ones(999, dtype=torch.bfloat16, requires_grad=True) for _ in range(4)]
    settings = [{}, {"weights": "nearest"}, {"weights": "stochastic"}, {"weights": None}]
    groups = [{"params": [param], **own} for param, own in zip(params, settings, strict=True)]
    optimizer = SGD(groups, 2.0**-10, weights="compensated")
    compensated, nearest, *random = fit(optimizer, [[torch.ones(999)] * 4] * 16)
    assert (set(compensated.tolist()), set(nearest.tolist())) == ({1 - 2**-6}, {1})
    for weight in random:
        assert weight.double().mean().item() == pytest.approx(1 - 2**-6, abs=1e-3)
        assert weight.std() > 0
    optimizer.param_groups[1]["weights"] = "compensated"
    assert set(fit(optimizer, [[torch.ones(999)] * 4] * 16)[1].tolist()) == {1 - 2**-6}


def test_a_wrong_setting_is_named():
    with pytest.raises(ValueError, match="moments must be one of"):
        AdamW([{"params": matrices(), "moments": 8}])
    with pytest.raises(ValueError, match="weights must be one of"):
        AdamW(matrices(), weights=True)


def test_the_state_has_torchs_keys_with_the_formats_marks():
    small = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    params = [matrices()[0], small]
    optimizer = AdamW(params, weights="compensated", moments="8bit")
    assert not optimizer.state
    fit(optimizer, some_steps(params, 1))
    shapes = [{k: tuple(x.shape) for k, x in optimizer.state[p].items() if x.dim()} for p in params]
    remainders = ["weight_high@remainders1", "weight_low@remainders1"]
    assert shapes[0] == {
        **dict.fromkeys(["exp_avg@codes1", "exp_avg_sq@codes1", *remainders], (33, 128)),
        **dict.fromkeys(["exp_avg@scales1", "exp_avg_sq@scales1"], (33, 1)),
    }
    assert shapes[1] == dict.fromkeys(["exp_avg", "exp_avg_sq", *remainders], (3,))


def test_an_entry_can_be_deleted_or_replaced():
    params = matrices(torch.float32)
    optimizer = SGD(params, 1.0, momentum=0.5, moments="8bit")
    fit(optimizer, some_steps(params, 1))
    del optimizer.state[params[0]]
    optimizer.state[params[1]]["momentum_buffer"] = torch.full_like(params[1], 4.0)
    before = [x.detach().clone() for x in params]
    after = fit(optimizer, [[torch.ones_like(x) for x in params]])
    torch.testing.assert_close(after, [before[0] - 1, before[1] - 3])
    assert "momentum_buffer" not in list(optimizer.state[params[1]])


def zero_it(entries):
    entries["exp_avg"].zero_()


def prune_it(entries):
    if "exp_avg" in entries:
        entries.get("exp_avg").data[::2] = 0


def halve_it(entries):
    entries["exp_avg"] *= -0.5


@pytest.mark.parametrize("edit", [zero_it, prune_it, halve_it])
def test_a_coded_moment_can_be_edited_under_torchs_key(edit):
    def last_move(optimizer):
        first, second, third = some_steps(matrices(torch.float32))
        fit(optimizer, [first, second])
        before = [x.clone() for x in fit(optimizer, [])]
        for entries in optimizer.state.values():
            edit(entries)
        return torch.cat(
            [(x - y).flatten() for x, y in zip(fit(optimizer, [third]), before, strict=True)]
        )

    found = last_move(AdamW(matrices(torch.float32), moments="8bit"))
    expected = last_move(torch.optim.AdamW(matrices(torch.float32)))
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_reading_a_coded_moment_changes_nothing_and_one_that_is_held_stays_live():
    params, steps = matrices(), some_steps(matrices(), 4)
    optimizer = AdamW(params, moments="8bit")
    fit(optimizer, steps[:1])
    held = optimizer.state[params[0]]["exp_avg"]
    dropped = weakref.ref(optimizer.state[params[1]]["exp_avg"])
    assert_same(fit(optimizer, steps[1:]), fit(AdamW(matrices(), moments="8bit"), steps))
    assert dropped() is None
    expected = sum(0.1 * 0.9**age * grads[0].float() for age, grads in enumerate(steps[::-1]))
    assert (held - expected).norm() < 0.03 * expected.norm()
    held.zero_()
    assert not optimizer.state_dict()["state"][0]["exp_avg@codes1"].any()


def test_torchs_checkpoint_loads_and_ours_goes_back_through_float32():
    steps = some_steps(matrices(torch.float32))
    theirs = torch.optim.AdamW(matrices(torch.float32))
    fit(theirs, steps)
    narrow, wide = (AdamW(matrices(torch.float32), moments=x) for x in ("8bit", None))
    back = torch.optim.AdamW(matrices(torch.float32))
    for source, target in [(theirs, narrow), (narrow, wide), (wide, back)]:
        target.load_state_dict(source.state_dict())
    old, new = (x.state_dict()["state"][0] for x in (theirs, back))
    assert old.keys() == new.keys()
    assert all((new[key] - x).norm() <= 0.02 * x.norm() for key, x in old.items())


def test_groups_of_several_forms_and_one_that_joins_later():
    first, second = matrices()
    optimizer = SGD([first], 2.0**-10, weights="compensated", moments="8bit")
    ones = [torch.ones_like(first), torch.ones_like(second)]
    fit(optimizer, [ones[:1]] * 8)
    optimizer.add_param_group({"params": [second], "momentum": 0.5, "lr": 2.0**-6})
    found = fit(optimizer, [ones] * 2)
    expected = [x.float() - y for x, y in zip(matrices(), [10 / 1024, 2.5 / 64], strict=True)]
    torch.testing.assert_close([x.float() for x in found], expected, rtol=2**-8, atol=1e-6)


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="needs a newer torch")
def test_float32_gradients_of_half_weights():
    weight = torch.ones(3, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_dtype = torch.float32
    optimizer = SGD([weight], 2.0**-10, weights="compensated")
    assert fit(optimizer, [[torch.ones(3)]] * 16)[0].tolist() == [1 - 2**-6] * 3


def test_a_scaler_skips_and_unscales():
    weight = torch.ones(3, dtype=torch.float16, requires_grad=True)
    optimizer = SGD([weight], 2.0**-14, weights="compensated")
    scaler = torch.amp.GradScaler("cpu", init_scale=64.0)
    for factor in [1.0] * 8 + [NAN] + [1.0] * 8:
        optimizer.zero_grad()
        scaler.scale(weight.float().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert weight.tolist() == [1 - 2**-10] * 3


def test_a_config_file_can_name_the_dtype_of_the_moments():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    optimizer = gradrail.optim.AdamW([weight], moments="bfloat16")
    optimizer.step()
    assert optimizer.state[weight]["exp_avg"].dtype == torch.bfloat16
