from collections import OrderedDict

import pytest
import torch

import gradrail
from gradrail import chain, clip_by_global_norm, culprits, metrics, monitor, skip_nonfinite
from tests.conformance.subjects import steps, tree
from tests.support import INF, NAN, Operations, assert_close, copy, reference_norm, run, tensor


@pytest.mark.parametrize("window", [1, 3, 7])
@pytest.mark.parametrize("rest", [chain(), clip_by_global_norm(INF)])
def test_the_peak_covers_the_window_and_at_most_twice_that(backend, inplace, window, rest):
    tx, norms = monitor(window, backend=backend).chain(rest), torch.rand(40).mul(9).exp().tolist()
    state = tx.init([tensor(0.0)])
    for step, norm in enumerate(norms):
        updates, state = tx.update([tensor(norm)], state, inplace=inplace)
        seen, peak, at = (metrics(state)[f"monitor/{k}"] for k in ("norm", "peak", "peak_step"))
        assert updates[0] == seen == norm
        assert step - 2 * window < at <= step
        assert peak == norms[at] >= max(norms[max(step + 1 - window, 0) : step + 1])


def test_empty_and_zero_steps_do_not_push_a_spike_out(backend):
    tx = monitor(2, backend=backend)
    state = run(tx, [tensor(0.0)], [[tensor(9.0)], *[[None], [tensor(0.0)]] * 5, [tensor(1.0)]])[1]
    assert (metrics(state)["monitor/peak"], culprits(state, [0])) == (9, [("0", 1.0)])


@pytest.mark.parametrize("method", ["update", "step"])
@pytest.mark.parametrize("optimizer", [chain(), gradrail.adam(0.1)])
def test_culprits_names_the_layer_behind_a_spike_and_behind_a_nan(backend, method, optimizer):
    clip = clip_by_global_norm(1.0, backend=backend)
    tx = chain(monitor(backend=backend), skip_nonfinite(backend=backend), clip, optimizer)
    params = {
        "body": [torch.ones(2), torch.ones(1)],
        "head": {"w": torch.ones(1)},
        "off": tensor(1),
    }
    state = tx.init(params)

    def after(first, second, head):
        grads = {"body": [first, second], "head": {"w": head}, "off": tensor(0.0)}
        if method == "step":
            return tx.step(params, grads, state)[1]
        return tx.update(grads, state, params)[1]

    assert culprits(state, params) == []
    for size in (1.0, 1e4, 1.0):
        state = after(None, tensor([3 * size]), tensor([4 * size]))
    assert_close(dict(culprits(state, params)), {"head.w": 0.64, "body.1": 0.36})
    assert [name for name, _ in culprits(state, OrderedDict(reversed(params.items())))] == [
        "head.w",
        "body.1",
    ]
    assert (metrics(state)["monitor/peak"], metrics(state)["monitor/peak_step"]) == (5e4, 1)
    state = after(tensor([NAN, 1.0]), tensor([1e9]), tensor([INF]))
    state = after(None, tensor([1e20]), None)
    assert culprits(state, params) == [("body.0", 0.5), ("head.w", 0.5)]
    assert (metrics(state)["monitor/peak"], metrics(state)["monitor/peak_step"]) == (INF, 3)


@pytest.mark.parametrize("place", [0, 1])
def test_it_changes_no_update_and_is_part_of_the_fused_step(place):
    parts = [skip_nonfinite(), clip_by_global_norm(1.0), gradrail.adam(0.1)]
    tx = chain(*parts[:place], monitor(), *parts[place:])
    outputs, state = run(tx, tree(0), steps(), inplace=True)
    assert_close(outputs, run(chain(*parts), tree(0), steps(), inplace=True)[0], rtol=0, atol=0)
    assert gradrail.backend_report(tree(0), tx)["fusion"].startswith("fused")
    assert metrics(state)["monitor/norm"].item() == pytest.approx(reference_norm(steps()[-1]))


def test_on_an_accelerator_it_shares_the_clips_norm(accelerator):
    tx = chain(monitor(), skip_nonfinite(), clip_by_global_norm(1.0))
    state, grads = tx.init(tree(0)), copy(tree(1))
    with Operations() as operations:
        tx.update(grads, state)
    assert (operations.names.count("_foreach_norm"), operations.host_reads()) == (1, [])


def test_culprits_says_what_is_missing():
    with pytest.raises(ValueError, match="has no monitor"):
        culprits(skip_nonfinite().init([]), [])
    with pytest.raises(ValueError, match="params has 1 leaves"):
        culprits(monitor().init([tensor(1.0)] * 2), [tensor(1.0)])


def test_labels_take_the_place_of_numbers_in_the_metrics():
    clip = clip_by_global_norm(INF)
    grads = [tensor(1.0), [tensor(2.0), tensor(3.0)]]
    inner = gradrail.partition({"w": clip, "b": chain(clip, clip)}, [None, ["w", "b"]])
    tx = gradrail.partition({"body": gradrail.masked(clip, True), "head": inner}, ["body", "head"])
    found = metrics(tx.update(grads, tx.init(grads))[1], labels=True)
    assert {key: x.item() for key, x in found.items() if key.endswith("/norm")} == {
        "body/clip_by_global_norm/norm": 1,
        "head/w/clip_by_global_norm/norm": 2,
        "head/b/clip_by_global_norm/norm": 3,
        "head/b/clip_by_global_norm_2/norm": 3,
    }
