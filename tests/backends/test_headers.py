"""What the extension reads from a tensor's header is what torch would have answered."""

import pytest
import torch

import gradrail
from gradrail._base.torch_internals import extension_hooks
from gradrail._targets.native import _kernels, headers, loader
from tests.support import assert_same, tensor


@pytest.fixture(params=["reading", "asking"])
def either_way(request):
    if request.param == "asking":
        _kernels.setup(extension_hooks(), (*headers.Layout(), 0), loader.OPENMP)
    yield
    _kernels.setup(extension_hooks(), loader.shortcuts(), loader.OPENMP)


def inference():
    with torch.inference_mode():
        return torch.ones(2)


def inference_with_other_data():
    """It has a normal tensor's dispatch keys, but still no version."""
    made = inference()
    made.data = torch.ones(2)
    return made


def view_of_a_later_leaf():
    base = torch.ones(3)
    view = base[:2]
    base.requires_grad_()
    return view


# Whether each may be overwritten.
KINDS = {
    "plain": (lambda: torch.ones(2), True),
    "view": (lambda: torch.ones(3)[1:], True),
    "frozen": (lambda: torch.nn.Parameter(torch.ones(2)).requires_grad_(False), True),
    "leaf": (lambda: torch.ones(2, requires_grad=True), False),
    "computed": (lambda: torch.ones(2, requires_grad=True) * 2, False),
    "view of a later leaf": (view_of_a_later_leaf, False),
    "inference": (inference, False),
    "inference with other data": (inference_with_other_data, False),
    "negative view": (lambda: torch._neg_view(torch.ones(2)), False),
}


def test_this_torch_offers_every_shortcut():
    assert all(loader.shortcuts())


def test_the_header_of_an_untested_torch_is_not_read(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.130.0")
    assert not any(headers.find_layout())


@pytest.mark.parametrize("mode", ["no_grad", "inference_mode"])
def test_the_layout_does_not_depend_on_the_mode_at_import(mode):
    usual = loader.shortcuts()[:-1]
    with getattr(torch, mode)(), torch.device("meta"):
        assert tuple(headers.find_layout()) == usual


def test_an_unknown_layout_gives_no_shortcut(monkeypatch):
    known = headers.header_of
    monkeypatch.setattr(headers, "header_of", lambda x: (*known(x)[:2], ~known(x)[2]))
    assert not any(headers.find_layout())


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_tensor_is_recognized(either_way, kind):
    make, expected = KINDS[kind]
    leaves = [make() for _ in range(20)]  # enough to be prefetched
    has_history = leaves[0].requires_grad
    assert _kernels.are_writable(leaves) == (expected or has_history)
    tx = gradrail.clip_by_value(0.5)
    if has_history or expected:
        assert (tx.update(leaves, tx.init(leaves))[0][0] is leaves[0]) == expected


def test_a_step_bumps_the_versions_of_what_it_writes(either_way):
    tx, params = gradrail.sgd(1.0, 0.5), [torch.zeros(1), torch.zeros(1)]
    grads, state = [tensor([2.0]), None], tx.init(params)
    traces = state["inner"][1]["moments"]["trace"]
    tx.step(params, grads, state)
    assert_same(params, [tensor([-2.0]), tensor([0.0])])
    assert [x._version for x in (*params, *traces, grads[0])] == [1, 0, 1, 0, 0]


def test_a_negative_view_serves_as_a_moment(either_way):
    tx, params = gradrail.sgd(1.0, 0.5), [torch.zeros(1)]
    state = tx.init(params)
    state["inner"][1]["moments"]["trace"] = [torch._neg_view(tensor([-2.0]))]
    assert_same(tx.step(params, [tensor([2.0])], state)[0], [tensor([-3.0])])


def test_torch_is_not_asked_about_a_tensor_just_because_it_has_other_keys():
    asked = []

    class Asked(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            asked.append(function.__name__)
            return function(*args, **(kwargs or {}))

    # Like a CUDA tensor, an inference tensor lacks the keys of a plain CPU one.
    leaves, negative = [inference()], [torch._neg_view(torch.ones(2))]
    with Asked():
        _kernels.are_writable(leaves)
        assert not asked
        _kernels.are_writable(negative)
    assert asked == ["is_neg"]
