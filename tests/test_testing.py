"""`check_transformation` passes a sound rule, and names the fault of each unsound one."""

import itertools

import pytest
import torch
import torchopt

import gradrail
from gradrail.testing import check_transformation
from tests.support import python


@gradrail.factory
def rule(apply, fuse=False):
    return gradrail.Rule(lambda params: {"mean": params.zeros(), "_total": 0.0}, apply, fuse=fuse)


def sound(grads, state):
    mean = state["mean"].lerp(grads, 0.1)
    return mean.tanh(), {"mean": mean, "_total": state["_total"] + grads.norm()}


@pytest.mark.parametrize("fuse", [False, True, "static"])
def test_a_sound_rule_passes(fuse):
    params = [torch.ones(2, 2)]
    check_transformation(gradrail.chain(rule(sound, fuse), gradrail.sgd(0.1)), params)
    assert (params[0] == 1).all()


def test_another_librarys_transformation_may_be_checked():
    check_transformation(torchopt.sgd(0.1, momentum=0.9), skip=["vmap"])


@pytest.mark.parametrize("fuse", [False, True, "static"])
def test_hidden_state_is_caught(fuse):
    counter = itertools.count(1)
    with pytest.raises(AssertionError, match=r"purity: .* outside its state. At \['updates by"):
        check_transformation(rule(lambda grads, state: (grads / next(counter), {}), fuse))


@pytest.mark.parametrize("fuse", [False, True])
def test_a_write_to_the_state_is_caught(fuse):
    def apply(grads, state):
        return grads / state["_total"].add_(1), {}

    with pytest.raises(AssertionError, match=r"purity: .* written to .*\['_total'\]"):
        check_transformation(rule(apply, fuse))


def test_a_rule_that_differs_between_backends_is_caught():
    def apply(grads, state):
        is_traced = type(grads.norm()) is not torch.Tensor
        return grads * (2.0 if is_traced else 1.0), {}

    with pytest.raises(AssertionError, match=r"backends: backend='auto' .* differs from plain"):
        check_transformation(rule(apply, fuse=True))


def test_a_rule_that_reads_a_value_fails_under_vmap_and_has_a_wrong_derivative():
    tx = rule(lambda grads, state: (grads / grads.norm().item(), {}))
    with pytest.raises(AssertionError, match="vmap: it raised RuntimeError"):
        check_transformation(tx)
    with pytest.raises(AssertionError, match="derivatives: they differ from finite differences"):
        check_transformation(tx, skip=["vmap"])
    check_transformation(tx, skip=["vmap", "derivatives"])


def test_an_unknown_check_is_refused():
    with pytest.raises(ValueError, match="skip has 'vmaps', but the checks are purity"):
        check_transformation(gradrail.identity(), skip=["vmaps"])


@pytest.mark.slow
def test_it_needs_no_pytest():
    program = "import sys, gradrail.testing; print('pytest' in sys.modules)"
    assert python("-c", program) == "False\n"
