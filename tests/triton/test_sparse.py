"""The kernels on copies of the rows that a sparse gradient lists."""

import torch

import gradrail
from tests.sparse.tables import LazyPeer
from tests.sparse.test_lazy import ADAMW, TORCHS_ADAMW, first_params, gradients
from tests.support import assert_close
from tests.triton.device import fetched, in_triton, sent


def test_a_lazy_step_is_one_program():
    params = first_params()
    peer = LazyPeer(TORCHS_ADAMW, params)
    tx = gradrail.chain(gradrail.skip_nonfinite(), gradrail.lazy(ADAMW()))
    with in_triton() as launched:
        params = sent(params)
        state = tx.init(params)
        for grads in gradients():
            launched.reset_mock()
            peer.step(grads)
            params, state = tx.step(params, sent(grads), state)
        params, state = tx.step(params, sent([grads[0] * torch.nan, grads[1]]), state)
    assert launched.call_count == 2
    assert_close(fetched(params), peer.weights())
