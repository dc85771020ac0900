"""`ZeroRedundancyOptimizer` on two gloo processes, each of which runs this file."""

from functools import partial

import pytest
import torch.distributed as dist
import torchopt

import gradrail
from gradrail import Optimizer, chain, sgd
from tests.interop.either import step, zeros
from tests.interop.test_attach import guarded
from tests.processes import assert_passed_on_ranks, serve
from tests.support import NAN, assert_close, tensor


def zero(params, kind=Optimizer, **options):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(params, kind, **options)


def the_ranks_share_one_norm_and_one_skip():
    explicit = gradrail.clip_by_global_norm(1.0, process_group=dist.group.WORLD)
    for tx in (guarded().chain(sgd(1.0)), chain(gradrail.skip_nonfinite(), explicit, sgd(1.0))):
        for build in (partial(zero, tx=tx), partial(zero, kind=partial(Optimizer, tx=tx))):
            a, b = zeros(), zeros()
            optimizer = build([a, b])
            for grads in ({a: NAN, b: 1.0}, {a: 3.0, b: 4.0}, {a: 1.0, b: NAN}):
                step(optimizer, grads)
            assert_close([a, b], [tensor(-0.6), tensor(-0.8)])
            assert optimizer.optim.metrics()["skip_nonfinite/skipped_steps"] == 2


def a_rank_may_have_no_parameter_or_no_gradient():
    for count in (1, 2):
        params = [zeros(2) for _ in range(count)]
        optimizer = zero(params, tx=guarded().chain(sgd(1.0)))
        for _ in range(2):
            step(optimizer, {params[0]: [3.0, 4.0]})
        assert_close(params[0], tensor([-1.2, -1.6]))


def rules_that_go_by_leaf_see_whole_leaves():
    a, b = zeros(2), zeros(2)
    optimizer = zero([a, b], tx=gradrail.clip_by_leaf_norm(1.0).chain(sgd(1.0)))
    step(optimizer, {a: [3.0, 4.0], b: [0.0, 12.0]})
    assert_close([a, b], [tensor([-0.6, -0.8]), tensor([0.0, -1.0])])
    assert optimizer.optim.metrics()["clip_by_leaf_norm/norm"] == 13


def what_would_clip_alone_is_refused():
    with pytest.raises(ValueError, match=r"clip alone.*process_group"):
        zero([zeros(), zeros()], tx=chain(torchopt.clip_grad_norm(1.0), sgd(1.0)))
    weight = zeros()
    tx = guarded().chain(sgd(1.0))
    with pytest.raises(RuntimeError, match="pass process_group="):
        step(Optimizer([{"params": [weight], "tx": tx}], tx), {weight: 1.0})
    assert weight == 0


def a_checkpoint_resumes_but_is_not_misread():
    def start(lr):
        params = [zeros(), zeros()]
        return zero(params, tx=sgd(lr, 0.5)), params

    def saved():
        for rank in range(2):
            first.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                found = first.state_dict()
        return found

    schedule = gradrail.linear_schedule(0.25, 0.25, 1)
    first, params = start(schedule)
    step(first, dict.fromkeys(params, 1.0))
    optimizer, params = start(schedule)
    optimizer.load_state_dict(saved())
    step(optimizer, dict.fromkeys(params, 1.0))
    assert_close(params, [tensor(-0.375)] * 2)
    optimizer, params = start(0.25)
    optimizer.load_state_dict(saved())
    with pytest.raises(ValueError, match="lr is a multiplier"):
        step(optimizer, dict.fromkeys(params, 1.0))


CHECKS = {
    check.__name__: check
    for check in [
        the_ranks_share_one_norm_and_one_skip,
        a_rank_may_have_no_parameter_or_no_gradient,
        rules_that_go_by_leaf_see_whole_leaves,
        what_would_clip_alone_is_refused,
        a_checkpoint_resumes_but_is_not_misread,
    ]
}


def test_on_two_ranks(tmp_path):
    assert_passed_on_ranks(__name__, CHECKS, 2, tmp_path)


if __name__ == "__main__":
    serve(CHECKS, 2)
