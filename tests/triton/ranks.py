"""What each of two gloo processes checks under the interpreter. `test_ranks.py` starts them."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

import gradrail
from gradrail._targets.triton import compiler
from tests.core.test_fused_optimizer import trained
from tests.processes import serve
from tests.support import NAN, Operations, assert_close, rule_by_rule
from tests.triton.device import in_triton

WORLD = 2


def guarded(*rest):
    return gradrail.chain(gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(1.0), *rest)


def problem():
    """Uneven shards and an empty one. One step has a NaN that only the last rank holds."""
    mesh = init_device_mesh("cpu", (WORLD,))
    params, *steps = ([torch.randn(5, 3), torch.randn(1), torch.randn(4)] for _ in range(4))
    steps[1][0][4, 0] = NAN

    def spread(tree):
        places = zip(tree, [Shard(0), Shard(0), Replicate()], strict=True)
        return [distribute_tensor(x.clone(), mesh, [place]) for x, place in places]

    return (params, steps), (spread(params), list(map(spread, steps)))


def shards_step_as_the_whole_does():
    for rest in [[gradrail.adamw(0.1)], [gradrail.clip_by_leaf_norm(0.2), gradrail.lion(0.1)]]:
        whole, sharded = problem()
        with rule_by_rule():
            expected, _, wanted = trained(guarded(*rest), *whole)
        with in_triton():
            found, _, state = trained(guarded(*rest), *sharded)
        assert_close([x.full_tensor() for x in found], expected)
        assert_close(gradrail.metrics(state), gradrail.metrics(wanted))


def the_one_collective_comes_between_measuring_and_deciding():
    _, (params, steps) = problem()
    events, function_of, all_reduce = [], compiler.function_of, dist.all_reduce
    with in_triton():
        tx = guarded(gradrail.adamw(0.1))
        _, state = tx.step(params, steps[0], tx.init(params))
        with (
            mock.patch.object(
                compiler, "function_of", lambda *x: events.append(x[0]) or function_of(*x)
            ),
            mock.patch.object(
                dist,
                "all_reduce",
                lambda x, group: events.append("ranks") or all_reduce(x, group=group),
            ),
            Operations() as seen,
        ):
            tx.step(params, steps[2], state)
    # Each way of sharding is measured apart, and a kernel joins its pieces. One shard is empty.
    vector = ["measure", "decide"] if dist.get_rank() == 0 else ["decide"]
    measuring = ["measure", "decide", *vector, "measure", "decide"]
    assert events == [*measuring, "ranks", "decide", "write"], events
    assert not seen.host_reads()


CHECKS = {
    check.__name__: check
    for check in (
        shards_step_as_the_whole_does,
        the_one_collective_comes_between_measuring_and_deciding,
    )
}

if __name__ == "__main__":
    serve(CHECKS, WORLD)
