"""torch's classes in the kernels, with groups that differ in every option."""

import torch

import gradrail
from tests.optim.test_against_torch import GROUPS
from tests.optim.twins import advance, every_class, outcome, parameters, set_gradients
from tests.support import assert_close, copy
from tests.triton.device import DEVICE, fetched, in_triton


@every_class
def test_they_follow_torch(name, options, monkeypatch):
    def start(module, device):
        params = [torch.nn.Parameter(param.detach().to(device)) for param in parameters()]
        groups = [{"params": [x], **copy(own)} for x, own in zip(params, GROUPS[name], strict=True)]
        return getattr(module, name)(groups, **options)

    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    theirs = start(torch.optim, "cpu")
    advance(theirs, range(4))
    with in_triton() as launched:
        ours = start(gradrail.optim, DEVICE)
        advance(ours, range(3))
        launched.reset_mock()
        set_gradients(ours, 3)
        ours.step()
    assert launched.call_count == 1 or name == "Muon"  # which streams, in several parts
    assert_close(fetched(outcome(ours)), outcome(theirs), rtol=1e-7, atol=1e-7)
