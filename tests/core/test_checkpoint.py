import optree
import pytest
import torch
import torchopt

import gradrail
from tests.conformance.subjects import steps, tree
from tests.support import OPTIMIZERS, ROOT, assert_close, assert_same, copy, python, train

FIXTURE = ROOT / "tests/core/version_1.pt"


def guarded(name):
    return gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.clip_by_zscore(warmup=2), OPTIMIZERS[name]()
    )


def resume_all(folder):
    results = {}
    for name, (params, saved) in torch.load(f"{folder}/saved.pt", weights_only=True).items():
        tx = guarded(name)
        state = gradrail.load_state_dict(tx.init(params), saved)
        results[name] = train(tx, params, steps()[3:], state=state)[0]
    torch.save(results, f"{folder}/results.pt")


def test_a_new_process_resumes_every_optimizer_bit_for_bit(tmp_path):
    halfway = {name: train(guarded(name), tree(0), steps()[:3]) for name in OPTIMIZERS}
    saved = {
        name: (params, gradrail.state_dict(state)) for name, (params, state) in halfway.items()
    }
    torch.save(saved, tmp_path / "saved.pt")
    python("-c", f"import {__name__} as t; t.resume_all({str(tmp_path)!r})")
    expected = {name: train(guarded(name), tree(0), steps())[0] for name in OPTIMIZERS}
    assert_same(torch.load(tmp_path / "results.pt", weights_only=True), expected)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("name", ["dampened", "rmsprop"])
def test_momentum_outside_our_chain_is_refused_and_the_remedy_works(name, clips):
    def make():
        optimizer = OPTIMIZERS[name]()
        return torchopt.chain(gradrail.clip_by_value(9.0), optimizer) if clips else optimizer

    grads = steps(bad=False)
    params, state = train(make(), tree(0), grads[:3])
    saved, tx = gradrail.state_dict(state), gradrail.chain(make())
    with pytest.raises(ValueError, match=r"gradrail.chain\(tx\).*strict=False"):
        gradrail.load_state_dict(make().init(params), saved)
    state = gradrail.load_state_dict(tx.init(params), saved, strict=False)
    assert_same(train(tx, params, grads[3:], state=state)[0], train(make(), tree(0), grads)[0])


def test_momentum_that_torchopt_forgot_is_restored_as_forgotten():
    tx = gradrail.chain(OPTIMIZERS["momentum"]())
    _, state = train(tx, tree(0), [{**tree(1), "bias": None}])
    assert_same(gradrail.load_state_dict(tx.init(tree(0)), gradrail.state_dict(state)), state)


def test_a_snapshot_shares_no_memory_with_either_state():
    tx = guarded("adam")
    _, state = train(tx, tree(0), steps()[:1])
    saved = gradrail.state_dict(state)
    before = copy(saved["state"])
    for live in (state, gradrail.load_state_dict(tx.init(tree(0)), saved)):
        train(tx, tree(0), steps(), state=live)
    torch.testing.assert_close(
        *(
            optree.tree_leaves([x for x in e.values() if torch.is_tensor(x)])
            for e in (saved["state"], before)
        )
    )


def test_a_state_loads_onto_the_fresh_states_device():
    tx = guarded("adam")
    fresh = tx.init(optree.tree_map(lambda x: x.to("meta"), tree(0)))
    state = gradrail.load_state_dict(fresh, gradrail.state_dict(train(tx, tree(0), steps())[1]))
    assert all(leaf.is_meta for leaf in optree.tree_leaves(state))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: {**saved, "version": 2}, "format version 2.*upgrade gradrail"),
        (lambda saved: saved["state"], "no known format version"),
        (
            lambda _: gradrail.state_dict(guarded("radam").init(tree(0))),
            "ScaleByAdamaxState.mu/0' is missing",
        ),
        (lambda s: {**s, "state": {**s["state"], "more": 1}}, "'more' is extra"),
        (
            lambda _: gradrail.state_dict(
                guarded("adamax").init({**tree(0), "bias": torch.ones(7)})
            ),
            r"mu/0' is torch.float32 of shape \(7,\), not torch.float32 of shape \(5,\)",
        ),
        (
            lambda _: gradrail.state_dict(guarded("adamax").init(tree(0, dtype=torch.bfloat16))),
            "is torch.bfloat16",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_named_and_the_state_is_untouched(change, message):
    tx = guarded("adamax")
    live, saved = tx.init(tree(0)), gradrail.state_dict(train(tx, tree(0), steps())[1])
    with pytest.raises(ValueError, match=message):
        gradrail.load_state_dict(live, change(saved))
    assert_same(live, tx.init(tree(0)))


def everything():
    """The chain in the version-1 file. Its layout must stay loadable, so leave it as it is."""
    clippers = gradrail.chain(
        gradrail.zero_nonfinite(),
        gradrail.clip_per_example(9.0, reduce=None),
        gradrail.clip_by_quantile(0.9, window=4),
        gradrail.clip_by_zscore(warmup=1, max_norm=5.0),
        gradrail.clip_by_leaf_ema(3.0, warmup=1),
        gradrail.masked(gradrail.clip_by_param_norm(0.5), [True, False]),
        gradrail.partition(
            {"a": gradrail.clip_by_leaf_norm(2.0), "b": gradrail.clip_by_leaf_rms(1.0)}, ["a", "b"]
        ),
        gradrail.clip_by_value(0.9),
        gradrail.clip_by_global_norm(lambda step: 1.0 / (step + 1)),
    )
    inner = gradrail.chain(clippers, torchopt.radam(0.1), torchopt.sgd(1.0, momentum=0.5))
    return gradrail.chain(
        gradrail.skip_nonfinite(), gradrail.skip_outliers(window=16), gradrail.accumulate(inner, 2)
    )


def fixed_run():
    waves = [(torch.arange(8.0) * (step + 1)).sin() * (1 + step % 3) for step in range(12)]
    waves[3][0] = torch.nan
    return [torch.ones(2, 3), torch.ones(2)], [[x[:6].view(2, 3), x[6:]] for x in waves]


def test_a_version_1_file_still_resumes():
    """The file is `(params, state_dict(state))` after the first six steps."""
    (start, grads), tx = fixed_run(), everything()
    params, saved = torch.load(FIXTURE, weights_only=True)
    assert saved["version"] == 1
    state = gradrail.load_state_dict(tx.init(params), saved)
    assert_close(
        train(tx, params, grads[6:], state=state),
        train(everything(), start, grads),
        rtol=1e-5,
        atol=1e-6,
    )


def test_a_transformation_pickled_by_version_1_loads_before_gradrail_is_imported():
    program = f"""
import pickle, torch
tx = pickle.load(open({str(FIXTURE.with_suffix(".pickle"))!r}, "rb"))
grads = [torch.tensor([3., 4.]), torch.tensor(9.)]
print(tx, tx.update(grads, tx.init(grads))[0])
"""
    assert python("-c", program).strip() == (
        "chain(skip_nonfinite(max_consecutive=3), masked(clip_by_global_norm(1.0), [True, False])) "
        "[tensor([0.6000, 0.8000]), tensor(9.)]"
    )


ZSCORE, QUANTILE = gradrail.clip_by_zscore(warmup=2), gradrail.clip_by_quantile(window=4)


@pytest.mark.parametrize("optimizer", [gradrail.adam(0.1), torchopt.adam(0.1)])
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ([], [gradrail.skip_nonfinite()], "skip_nonfinite starts afresh"),
        ([gradrail.skip_nonfinite()], [], "skip_nonfinite in the checkpoint has no place"),
        (
            [gradrail.clip_by_leaf_norm(1e9)],
            [gradrail.zero_nonfinite()],
            "no place; zero_nonfinite",
        ),
    ],
)
def test_unless_strict_the_rules_that_remain_resume_wherever_they_stand(
    optimizer, old, new, message
):
    before, after = (gradrail.chain(*own, ZSCORE, optimizer) for own in (old, new))
    grads = steps(bad=False)
    params, state = train(before, tree(0), grads[:4])
    with pytest.raises(ValueError, match="does not fit"):
        gradrail.load_state_dict(after.init(params), gradrail.state_dict(state))
    with pytest.warns(UserWarning, match=message):
        state = gradrail.load_state_dict(
            after.init(params), gradrail.state_dict(state), strict=False
        )
    assert_close(train(after, params, grads[4:], state=state)[0], train(before, tree(0), grads)[0])


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        (QUANTILE, gradrail.clip_by_quantile(window=9), ["bias", "conv", "weight"]),
        (gradrail.clip_by_leaf_ema(), gradrail.clip_by_leaf_ema(), ["a", "b", "c"]),
    ],
)
def test_a_rule_that_no_longer_fits_starts_afresh_as_a_whole(old, new, names):
    state = train(gradrail.chain(old, ZSCORE), tree(0), steps())[1]
    params = dict(zip(names, (x for _, x in sorted(tree(0).items())), strict=True))
    fresh = gradrail.chain(new, ZSCORE).init(params)
    with pytest.warns(UserWarning, match="starts afresh"):
        loaded = gradrail.load_state_dict(fresh, gradrail.state_dict(state), strict=False)
    assert_same(loaded["inner"], (fresh["inner"][0], state["inner"][1]))
