"""Checks for a transformation of your own. They need no test framework."""

from __future__ import annotations

import copy
import io
import itertools
from collections.abc import Callable, Collection
from typing import Any

import optree
import torch
from torch import Tensor
from torch.autograd.gradcheck import GradcheckError

from gradrail._base import trees
from gradrail._base.trees import State, Tree
from gradrail._rule.applying import Apply
from gradrail._rule.rule import Rule
from gradrail._rule.transformation import GradientTransformation, Pair, chain, stage_of
from gradrail._state.checkpoint import load_state_dict, state_dict
from gradrail._state.metrics import metrics
from gradrail._transforms.guards import skip_nonfinite

__all__ = ["check_transformation"]

# The size of each step's gradients: calm ones, a spike, and then some of each.
_SCALES = 0.1, 0.15, 0.12, 30.0, 1.0, 0.01, 1.0, 0.5


def check_transformation(
    tx: Pair,
    params: Tree = None,
    *,
    extras: Callable[[Tree], dict[str, Any]] = lambda grads: {},
    skip: Collection[str] = (),
    rtol: float = 1e-4,
    atol: float = 1e-5,
) -> None:
    """Takes some steps with random gradients, and raises an `AssertionError` at the first fault.

    The error starts with the name of the check, and says what differed.

    | check | holds if |
    |---|---|
    | `"purity"` | a functional step writes to nothing, and gives the same results twice |
    | `"modes"` | a step in place gives what a functional one does, and `step` what `update` does |
    | `"backends"` | each backend gives what the rules give when they are called as plain Python |
    | `"skips"` | behind a guard, a step with a NaN leaves no trace |
    | `"checkpoints"` | a run that is saved and resumed equals the unbroken one, bit for bit |
    | `"vmap"` | `torch.vmap` over tasks equals a loop over them |
    | `"derivatives"` | the first and second derivatives equal finite differences in float64 |

    Args:
        tx: The transformation.
        params: The tree to try it on, which is not changed. By default it is a dict with a matrix
            `"weight"` and a vector `"bias"`. Keep it small.
        extras: Gives the further arguments of `update`, such as a loss, for a step's gradients.
        skip: The names of the checks to leave out.
        rtol: The relative tolerance, wherever two results may differ by rounding.
        atol: The absolute one.

    Examples:
        >>> from gradrail.testing import check_transformation
        >>> check_transformation(gradrail.adamw(0.1))
    """
    for name in [name for name in skip if name not in _CHECKS]:
        raise ValueError(f"skip has {name!r}, but the checks are {', '.join(_CHECKS)}.")
    stage_of(tx, "tx")
    trial = _Trial(chain(tx), params, extras, {"rtol": rtol, "atol": atol})
    for name in [name for name in _CHECKS if name not in skip]:
        try:
            _CHECKS[name](trial)
        except Exception as error:
            said = error if isinstance(error, AssertionError) else f"it raised {error!r}"
            raise AssertionError(f"{name}: {said}") from error


class _Trial:
    """A transformation, and the steps that it is to take.

    Attributes:
        steps: The gradients of each.
    """

    def __init__(
        self,
        tx: GradientTransformation,
        params: Tree,
        extras: Callable[[Tree], dict[str, Any]],
        tolerances: dict[str, Any],
    ) -> None:
        self.tx = tx
        self.extras = extras
        self._tolerances = tolerances
        self._generator = torch.Generator().manual_seed(0)
        usual = {"weight": torch.empty(5, 3), "bias": torch.empty(5)}
        self.params = self.random_like(usual) if params is None else _copy(params)
        self.steps = self.new_steps()

    def random_like(self, tree: Tree, scale: float = 1.0) -> Tree:
        def drawn(leaf: Tensor) -> Tensor:
            options: dict[str, Any] = {"generator": self._generator, "device": "cpu"}
            return (torch.randn(leaf.shape, **options) * scale).to(leaf)

        return optree.tree_map(drawn, tree)

    def new_steps(self) -> list[Tree]:
        return [self.random_like(self.params, scale) for scale in _SCALES]

    def run(
        self,
        tx: GradientTransformation,
        steps: list[Tree],
        inplace: bool = False,
        state: State = None,
        params: Tree = None,
    ) -> tuple[list[Tree], State]:
        """The updates of each step, and the last state. The parameters stay as they are."""
        params = self.params if params is None else params
        state = tx.init(params) if state is None else state
        found = []
        for grads in steps:
            own = _copy(grads) if inplace else grads
            updates, state = tx.update(own, state, params, inplace=inplace, **self.extras(grads))  # type: ignore[call-arg]
            found.append(updates)
        return found, state

    def on(self, backend: str | None) -> GradientTransformation:
        """A copy whose rules all run on a backend or, for None, are called as plain Python."""
        tx = copy.deepcopy(self.tx)
        for stage in stage_of(tx, "tx").walk():
            stage.settings = stage.settings._replace(backend=backend or "per_leaf")
            if backend is None and isinstance(stage, Rule):
                stage.formula = Apply(stage.formula.apply, is_recorded=False)
        return chain(tx)

    def require_close(self, found: Any, expected: Any, fault: str) -> None:
        _compare(found, expected, fault, self._tolerances)


def _copy(tree: Tree) -> Tree:
    return optree.tree_map(lambda x: x.detach().clone() if isinstance(x, Tensor) else x, tree)


def _labelled(run: tuple[list[Tree], State]) -> dict[str, Any]:
    return {"updates by step": run[0], "state": run[1]}


def _require_same(found: Any, expected: Any, fault: str) -> None:
    _compare(found, expected, fault, {"rtol": 0, "atol": 0})


def _compare(found: Any, expected: Any, fault: str, tolerances: dict[str, Any]) -> None:
    paths = trees.paths(expected)
    if trees.paths(found) != paths:
        raise AssertionError(f"{fault}. The trees have different keys.")
    for path, one, other in zip(paths, trees.flatten(found), trees.flatten(expected), strict=True):
        try:
            torch.testing.assert_close(one, other, equal_nan=True, **tolerances)
        except (AssertionError, TypeError) as error:
            raise AssertionError(f"{fault}. At {trees.spell(path)}: {error}") from None


def _purity(trial: _Trial) -> None:
    tx = trial.on(None)
    state = tx.init(trial.params)
    for grads in trial.steps:
        given = {"grads": grads, "params": trial.params, "state": state}
        before = _copy(given)
        first = trial.run(tx, [grads], state=state)
        _require_same(given, before, "a functional step has written to its arguments")
        second = trial.run(tx, [grads], state=state)
        fault = "the same arguments gave two results, so it keeps something outside its state"
        _require_same(_labelled(second), _labelled(first), fault)
        state = first[1]


def _modes(trial: _Trial) -> None:
    tx = trial.tx
    found, expected = (_labelled(trial.run(tx, trial.steps, inplace)) for inplace in (True, False))
    trial.require_close(found, expected, "update in place differs from the functional one")
    for inplace in (True, False):
        params = _copy(trial.params)
        state = tx.init(params)
        for grads in trial.steps:
            (updates,), _ = trial.run(tx, [grads], state=state, params=params)
            pairs = zip(trees.flatten(params), trees.flatten(updates), strict=True)
            sums = trees.rebuild(params, [_copy(x) if u is None else x + u for x, u in pairs])
            more = trial.extras(grads)
            params, state = tx.step(params, _copy(grads), state, inplace=inplace, **more)
            trial.require_close(params, sums, "step differs from adding the updates")


def _backends(trial: _Trial) -> None:
    expected = _labelled(trial.run(trial.on(None), trial.steps))
    for backend, inplace in itertools.product(["auto", "foreach", "per_leaf"], [True, False]):
        found = _labelled(trial.run(trial.on(backend), trial.steps, inplace))
        fault = f"backend={backend!r} with inplace={inplace} differs from plain Python"
        trial.require_close(found, expected, fault)


def _skips(trial: _Trial) -> None:
    bad = optree.tree_map(lambda leaf: leaf * torch.nan, trial.steps[0])
    tx = skip_nonfinite(trial.tx)
    for inplace in (True, False):
        runs = [trial.steps, [*trial.steps[:3], bad, *trial.steps[3:]]]
        (expected, clean), (found, state) = (trial.run(tx, steps, inplace) for steps in runs)
        del found[3]
        fault = "a skipped step has left a trace"
        trial.require_close(
            _labelled((found, state["inner"])), _labelled((expected, clean["inner"])), fault
        )


def _checkpoints(trial: _Trial) -> None:
    updates, last = trial.run(trial.tx, trial.steps, inplace=True)
    file = io.BytesIO()
    torch.save(state_dict(trial.run(trial.tx, trial.steps[:3], inplace=True)[1]), file)
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    tx = copy.deepcopy(trial.tx)
    resumed = trial.run(tx, trial.steps[3:], True, load_state_dict(tx.init(trial.params), saved))
    fault = "a resumed run differs from the unbroken one"
    _require_same(_labelled(resumed), _labelled((updates[3:], last)), fault)


def _vmap(trial: _Trial) -> None:
    def stacked(tasks: list[Tree]) -> Tree:
        return optree.tree_map(lambda *leaves: torch.stack(leaves), *tasks)

    def task(steps: list[Tree], inplace: bool) -> dict[str, Any]:
        updates, state = trial.run(trial.tx, steps, inplace)
        # vmap cannot return the None of a frozen leaf.
        return {
            "updates by step": list(map(optree.tree_leaves, updates)),
            "metrics": metrics(state),
        }

    tasks = [trial.steps, trial.new_steps(), trial.new_steps()[::-1]]
    for inplace in (True, False):
        found = torch.vmap(task)(stacked(tasks), inplace=inplace)
        expected = stacked([task(steps, inplace) for steps in tasks])
        trial.require_close(found, expected, "vmap differs from a loop over the tasks")


def _derivatives(trial: _Trial) -> None:
    inputs: Tree = [trial.params, trial.steps[:-1]]
    flat, structure = optree.tree_flatten(inputs)
    sizes = [leaf.numel() for leaf in flat]

    # With all the inputs in one vector, the checks take a few evaluations and not a few for each.
    def outputs(vector: Tensor) -> Tensor:
        parts = [part.view(x.shape) for part, x in zip(vector.split(sizes), flat, strict=True)]
        given: Any = structure.unflatten(parts)
        params, steps = given
        updates: Tree = trial.run(trial.tx, steps, params=params)[0]
        return torch.cat([vector[:0], *(x.flatten() for x in optree.tree_leaves(updates))]).sin()

    vector = torch.cat([leaf.flatten() for leaf in flat]).double().requires_grad_()
    try:
        torch.autograd.gradcheck(outputs, vector, fast_mode=True, check_forward_ad=True)
        torch.autograd.gradgradcheck(outputs, vector, fast_mode=True, check_undefined_grad=False)
    except GradcheckError as error:
        raise AssertionError(f"they differ from finite differences. {error}") from None


_CHECKS: dict[str, Callable[[_Trial], None]] = {
    "purity": _purity,
    "modes": _modes,
    "backends": _backends,
    "skips": _skips,
    "checkpoints": _checkpoints,
    "vmap": _vmap,
    "derivatives": _derivatives,
}
