import importlib.util
import runpy
from pathlib import Path

import opacus
import pytest
import pytorch_optimizer
import torch

import gradrail
from tests.interop.test_attach import BATCHES, fit, fit_with_torchs_clip, groups, guarded
from tests.support import NAN, assert_close, assert_same, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")

# By its file, since importing timm would need torchvision.
TIMM = Path(importlib.util.find_spec("timm").origin).parent
LOOKAHEADS = {
    "timm": runpy.run_path(str(TIMM / "optim/lookahead.py"))["Lookahead"],
    "pytorch_optimizer": pytorch_optimizer.Lookahead,
}
DIRTY = [BATCHES[0], BATCHES[0] * NAN, *BATCHES[1:]]


@pytest.mark.parametrize("name", LOOKAHEADS)
def test_lookahead_is_clipped_and_a_bad_step_leaves_no_trace(name):
    def make(params):
        return LOOKAHEADS[name](torch.optim.SGD(params, 0.1, 0.9), k=2)

    def weights(optimizer, model, batches):
        for x in batches:
            optimizer.zero_grad()
            model(x).square().sum().backward()
            if model is reference:
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        return list(model.parameters())

    model, reference = mlp(), mlp()
    optimizer = make(groups(model))
    gradrail.attach(optimizer, guarded())
    assert_close(
        weights(optimizer, model, DIRTY), weights(make(groups(reference)), reference, BATCHES)
    )


OTHERS = {
    "counts in its groups": lambda params: pytorch_optimizer.AdaBelief(params, 0.1),
    "fails without gradients": lambda params: pytorch_optimizer.Adai(params, 0.1),
    "reads them first": lambda params: pytorch_optimizer.Magma(torch.optim.Adam(params, 0.1)),
    "wraps such a one": lambda params: LOOKAHEADS["timm"](pytorch_optimizer.Adai(params, 0.1), k=2),
}


@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("closure", [False, True, "keyword"])
def test_a_bad_step_leaves_no_trace_in_an_optimizer_that(name, closure):
    def result(batches):
        model = mlp()
        optimizer = OTHERS[name](model.parameters())
        optimizer.state_dict = lambda: {"state": None}  # which not all of them have
        gradrail.attach(optimizer, guarded())
        return fit(model, optimizer, batches, closure)[0]

    assert all(weight.isfinite().all() for weight in result(DIRTY))
    assert_same(result(DIRTY), result(BATCHES))


def test_sam_is_refused_and_its_base_optimizer_is_guarded():
    def result(batches):
        model = mlp()
        sam = pytorch_optimizer.SAM(model.parameters(), torch.optim.SGD, lr=0.1)
        with pytest.raises(TypeError, match=r"SAM moves the weights.*base_optimizer"):
            gradrail.attach(sam, guarded())
        gradrail.attach(sam.base_optimizer, guarded())
        for x in batches:
            sam.zero_grad()
            model(x).square().sum().backward()
            sam.step(lambda x=x: model(x).square().sum().backward())
        return list(model.parameters())

    moves = [new - old for new, old in zip(result(BATCHES[:1]), mlp().parameters(), strict=True)]
    assert torch.cat([x.flatten() for x in moves]).norm().item() == pytest.approx(0.1, rel=1e-4)
    assert_same(result(DIRTY), result(BATCHES))


def test_under_opacus_the_private_gradient_is_the_one_that_is_guarded():
    def make(params):
        return torch.optim.SGD(params, 0.1, 0.9)

    model = mlp()
    optimizer = opacus.optimizers.DPOptimizer(
        make(groups(model)),
        noise_multiplier=0.0,
        max_grad_norm=1e9,
        expected_batch_size=None,
        loss_reduction="sum",
    )
    handle = gradrail.attach(optimizer, guarded())
    found = fit(opacus.GradSampleModule(model, loss_reduction="sum"), optimizer, DIRTY)
    assert_close(found, fit_with_torchs_clip(make, BATCHES), rtol=1e-4, atol=1e-5)
    assert handle.stepped
    optimizer.signal_skip_step()
    fit(model, optimizer, BATCHES[:1])
    assert not handle.stepped
