"""`grad(vmap(...))` through a chain that is built inside the compiled function."""

import pytest
import torch
from torch.func import grad, vmap

import gradrail
from tests.optimizers.test_meta_learning import CHAINS, TASKS, WEIGHTS, X, loss
from tests.support import assert_close

pytestmark = pytest.mark.slow


def learnt(x):
    # Unless eps is of the gradients' size, Adam undoes the clip and the limit has no derivative.
    optimizer = gradrail.adam(x, eps=0.1)
    return [gradrail.skip_nonfinite(), gradrail.clip_by_global_norm(2 * x), optimizer]


def by_name(x):
    frozen = {"bias": True, "first": False, "second": False}
    return [gradrail.freeze(frozen), gradrail.adam(gradrail.linear_schedule(x, 0.0, 5))]


@pytest.mark.parametrize(
    ("make", "steps", "backend"),
    [
        (learnt, 2, "eager"),
        (by_name, 1, "eager"),
        (CHAINS["rate by entry"], 1, "aot_eager"),
    ],
)
@pytest.mark.skipif(torch.__version__ < "2.13", reason="older dynamo cannot build a chain")
def test_a_whole_meta_step_compiles_as_one_graph_and_only_once(make, steps, backend):
    def task(weights, x, data):
        tx = gradrail.chain(*make(x))
        state = tx.init(weights)
        for _ in range(steps):
            weights, state = tx.step(weights, grad(loss)(weights, data), state, inplace=False)
        return loss(weights, data.flip(1))

    def mean(weights, x):
        return vmap(task, (None, None, 0))(weights, x, TASKS).mean()

    def meta_step(weights, x):
        return grad(mean, (0, 1))(weights, x)

    torch.compiler.reset()
    compiled = torch.compile(meta_step, fullgraph=True, backend=backend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for x in (X, X / 2):
            assert_close(compiled(WEIGHTS, x), meta_step(WEIGHTS, x))
