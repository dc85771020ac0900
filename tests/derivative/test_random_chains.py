"""Random chains, through the gradients, the parameters, the state and every hyperparameter."""

import random

import optree
import pytest
import torch
from torch.autograd import gradcheck

import gradrail
from tests.chains import a_chain, a_problem
from tests.support import NAN, assert_close, rule_by_rule, seeds

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # many chains make no sense


class Problem:
    """Three steps from the state after three others, as a function of one list of tensors."""

    def __init__(self, seed, guards):
        self.seed = seed
        self.guards = guards
        numbers = []
        tx = self.chain(lambda x: numbers.append(x) or x)
        params, steps = a_problem(random.Random(seed).choice, guards)
        if "accumulate" in repr(tx):  # which passes on zeros for None where the host cannot look
            steps = [{k: params[k] if x is None else x for k, x in own.items()} for own in steps]
        self.state = tx.init(params)
        with rule_by_rule():
            for grads in steps[:3]:
                params, self.state = tx.step(params, grads, self.state, inplace=False)
        # No two limits are equal, or a clip would meet a kink at the norm that another has left.
        rates = [x * (1 - 0.02 * torch.rand((), dtype=torch.float64)) for x in numbers if x]
        # The state varies by a factor, so that its zeros stay zeros.
        factors = optree.tree_map(lambda x: torch.ones_like(x, dtype=torch.float64), self.state)
        self.inputs, self.structure = optree.tree_flatten((rates, params, steps[3:], factors))

    def chain(self, h):
        guards = [gradrail.skip_nonfinite()] * self.guards
        return gradrail.chain(*guards, a_chain(random.Random(self.seed).choice, h=h))

    def __call__(self, *inputs, noise=0.0):
        rates, params, steps, factors = self.structure.unflatten(inputs)
        rates = iter(rates)
        tx = self.chain(lambda x: next(rates) if x else x)
        state = optree.tree_map(
            lambda x, factor: x * factor if x.is_floating_point() else x, self.state, factors
        )
        steps[1] = optree.tree_map(lambda x: x + noise, steps[1])
        params, state = tx.step(params, steps[0], state, inplace=False)
        updates, state = tx.update(steps[1], state, params, inplace=False)
        params = gradrail.apply_updates(params, updates, inplace=False)
        params, state = tx.step(params, steps[2], state, inplace=False)
        return sum(x.sin().sum() for x in params.values())

    def followed(self):
        return [x.clone().requires_grad_() for x in self.inputs]


def slopes(loss, inputs, **options):
    return torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True, **options)


@pytest.mark.parametrize("seed", seeds(0, 4, 40))
def test_the_derivative_is_that_of_finite_differences(seed):
    problem = Problem(seed, guards=False)
    directions = [torch.randn(3, *x.shape, dtype=x.dtype) for x in problem.inputs]

    # All inputs move at once. gradcheck would take two runs for each of them.
    def moved(by):
        pairs = zip(problem.inputs, directions, strict=True)
        return problem(*(x + torch.tensordot(by, own, 1) for x, own in pairs))

    start = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert gradcheck(moved, start, eps=1e-7, rtol=1e-4, check_undefined_grad=False)


@pytest.mark.parametrize("seed", seeds(100, 4, 32))
def test_two_orders_equal_those_of_the_rules(seed):
    problem = Problem(seed, guards=seed % 2)
    directions = [torch.randn_like(x) for x in problem.inputs]

    def derivatives():
        inputs = problem.followed()
        first = slopes(problem(*inputs), inputs, create_graph=True)
        along = sum((x * y).sum() for x, y in zip(first, directions, strict=True))
        return first, slopes(along, inputs)

    ours = derivatives()
    with rule_by_rule():
        assert_close(ours, derivatives(), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", seeds(200, 4, 32))
def test_under_vmap_each_task_has_the_derivative_that_it_has_alone(seed):
    problem = Problem(seed, guards=True)
    noise = torch.tensor([0.0, NAN, 0.5], dtype=torch.float64)
    with rule_by_rule():
        inputs = problem.followed()
        expected = [slopes(problem(*inputs, noise=x), inputs) for x in noise]
    slope = torch.func.grad(lambda inputs, x: problem(*inputs, noise=x))
    found = torch.vmap(slope, (None, 0))(problem.inputs, noise)
    assert all(x.isfinite().all() for x in found)
    assert_close(found, [torch.stack(own) for own in zip(*expected, strict=True)])
