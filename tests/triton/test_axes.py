"""Reductions along an axis and streams, in Triton's kernels."""

import pytest
import torch

import gradrail
from tests.core import test_streams as streams
from tests.support import assert_close, once, rule_by_rule
from tests.tensors import test_axes as axes
from tests.triton.device import DEVICE, fetched, in_triton, sent

SHAPES = [(5, 7), (2, 3, 40), (6,), (), (2100, 3), (2, 2100)]


@pytest.mark.parametrize("name", axes.FORMULAS)
def test_values_are_torchs(name):
    grads, params = (axes.leaves(SHAPES, torch.float32, seed) for seed in (0, 1))
    grads[2] = None
    with in_triton():
        found, _ = once(axes.rule_for(name), sent(grads), True, sent(params))
    expected = [x if x is None else x.float() for x in axes.expected_of(name, grads, params)]
    assert_close(fetched(found), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("nesting", ["guarded", "guarded in part"])
def test_a_state_by_rows(nesting):
    with rule_by_rule():
        expected = axes.trained(axes.NESTINGS[nesting](axes.by_rows(fuse=False)), False)
    with in_triton():
        found = axes.trained(axes.NESTINGS[nesting](axes.by_rows()), True, send=sent)
    assert_close(fetched(found), expected)


def test_adafactor_on_bf16_weights_with_an_8_bit_momentum_is_one_program():
    def run(send):
        tx = gradrail.adafactor(2**-4, beta1=0.5, scale_parameter=False)
        tx = gradrail.low_precision(gradrail.clip_by_global_norm(1.0).chain(tx), moments="8bit")
        params = send(axes.leaves([(70, 64), (8,)], torch.bfloat16))
        state = tx.init(params)
        assert gradrail.backend_report(params, tx)["fusion"].startswith("fused")
        for step in range(2):
            grads = send(axes.leaves([(70, 64), (8,)], torch.bfloat16, step + 1))
            params, state = tx.step(params, grads, state)
        return params

    expected = run(lambda tree: tree)
    with in_triton():
        assert_close(fetched(run(sent)), expected, rtol=0.02, atol=0.01)


@pytest.mark.parametrize("rule", [streams.with_matrices, streams.with_later_reductions])
def test_a_stream(rule, monkeypatch):
    monkeypatch.setattr("gradrail._tensors.wholes._MOST_ENTRIES", 128)
    expected = streams.reference("guarded", rule)
    with in_triton():
        found = streams.trained(streams.guarded(rule()), send=lambda x: x.to(DEVICE))
    assert_close(fetched(found), expected)
