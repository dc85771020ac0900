"""`lookahead`, `scale_by_schedule` and Nesterov's RMSprop, beside peers and closed forms."""

import pytest
import torchopt

import gradrail
from tests.conformance.subjects import steps, tree
from tests.support import assert_close, train


def test_rmsprop_with_nesterovs_momentum_is_torchopts(route):
    options = {"lr": 0.1, "alpha": 0.9, "momentum": 0.8, "nesterov": True}
    ours, theirs = gradrail.rmsprop(**options, backend=route), torchopt.rmsprop(**options)
    assert_close(*(train(tx, tree(0), steps(bad=False))[0] for tx in (ours, theirs)))
    with pytest.raises(ValueError, match="nesterov=True needs a momentum"):
        gradrail.rmsprop(nesterov=True)


def test_scale_by_schedule_counts_the_steps_from_zero(route):
    tx = gradrail.scale_by_schedule(lambda step: -(step + 1.0), backend=route)
    assert train(tx, torch.zeros(()), [torch.ones(())] * 3)[0] == -6
