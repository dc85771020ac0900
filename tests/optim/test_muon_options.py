"""The options of `optim.Muon` that torch's class lacks."""

import pytest
import torch

import gradrail
from tests.optim.twins import advance, outcome, parameters, set_gradients
from tests.support import assert_close, assert_same, copy


def kernel():
    return torch.nn.Parameter(torch.arange(72.0).sin().view(4, 2, 3, 3).double())


@pytest.mark.parametrize("in_a_group", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_dims": 2},
        {"row_blocks": 2},
        {"ns_dtype": torch.bfloat16},
        {"ns_coefficients": "polar_express", "ns_steps": 6},
    ],
)
def test_it_takes_a_kernel_as_its_factory_does(options, in_a_group):
    param, tx = kernel(), gradrail.muon(0.1, **options)
    groups = [{"params": [param], **options}] if in_a_group else [param]
    optimizer = gradrail.optim.Muon(groups, 0.1, **{} if in_a_group else options)
    expected = param.detach().clone()
    state = tx.init(expected)
    for step in range(3):
        set_gradients(optimizer, step)
        expected, state = tx.step(expected, param.grad.clone(), state)
        optimizer.step()
    assert_close(param, expected, rtol=1e-12, atol=1e-12)


def test_unless_they_are_used_its_groups_have_torchs_keys():
    ours, theirs = (module.Muon(parameters()) for module in (gradrail.optim, torch.optim))
    assert ours.param_groups[0].keys() == theirs.param_groups[0].keys()


def test_rows_that_do_not_divide_are_named_and_nothing_is_written():
    optimizer = gradrail.optim.Muon(list(zip("abcd", parameters(), strict=True)))
    advance(optimizer, range(3))
    before = copy(outcome(optimizer))
    optimizer.param_groups[0]["row_blocks"] = 2
    with pytest.raises(ValueError, match=r"does not divide the 5 rows of .*'a'"):
        advance(optimizer, [3])
    optimizer.param_groups[0]["row_blocks"] = 1
    assert_same(outcome(optimizer), before)


def test_torchs_checkpoint_leaves_them_as_they_are():
    optimizer = gradrail.optim.Muon([kernel()], row_blocks=2)
    optimizer.load_state_dict(torch.optim.Muon(parameters()[:1], 0.5).state_dict())
    assert [optimizer.param_groups[0][key] for key in ("lr", "row_blocks")] == [0.5, 2]
