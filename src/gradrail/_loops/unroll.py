"""A long loop that is differentiated in little memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import Any

import optree
import torch
from torch import Tensor

from gradrail._base import checks, trees
from gradrail._base.devices import is_host, may_wait_for
from gradrail._base.torch_internals import (
    allows_custom_backward,
    first_task,
    has_history,
    is_batched,
    vmap_levels,
)
from gradrail._base.trees import Tree
from gradrail._loops.recompute import Circumstances, recomputed
from gradrail._rule.hyperparameters import DETACHED_FOR_NOW


def unroll(
    step: Callable[..., Tree],
    carry: Tree,
    xs: Tree | int,
    *args: Any,
    segment: int | None = None,
    has_aux: bool = False,
) -> Tree:
    """`for x in xs: carry = step(carry, x, *args)`, with the same derivatives in less memory.

    It keeps every `segment`-th carry, and runs the steps between them again in the backward pass.
    That works under `backward()`, `torch.func.grad` and `vmap`, and to any order. In forward mode,
    under `no_grad` and under `torch.compile` it is simply that loop.

    Args:
        step: It must take any gradients with `torch.func`, and is called more than once for each
            `x`. Random numbers are replayed if they come from torch's, NumPy's or Python's global
            generator, or from a `torch.Generator` in `args`.
        carry: Any tree, such as `(params, state)`.
        xs: A tree of tensors whose axis 0 is the steps, or a number of steps, which gives indices.
        args: The same at every step. Whatever needs a derivative must come through `carry`, `xs` or
            these: it is an error if `step` only closes over it.
        segment: By default, about the square root of the number of steps.
        has_aux: Whether `step` returns `(carry, output)`, with a tree of tensors as the output.
            The result is then the last carry and the outputs, stacked along axis 0 and with their
            derivatives. With no steps the outputs are None.

    Examples:
        >>> def step(weight, index, lr):
        ...     return weight - lr * torch.func.grad(lambda w: w**2 / 2)(weight)
        >>> lr = torch.tensor(0.001, requires_grad=True)
        >>> gradrail.unroll(step, torch.tensor(1.0), 1000, lr).log().backward()
        >>> lr.grad.round()
        tensor(-1001.)
    """
    if not callable(step):
        raise TypeError(f"step must be a function (carry, x, *args), not {type(step).__name__}.")
    length = _length(xs)
    default = max(math.isqrt(length), 1)
    size = default if segment is None else checks.integer("segment", segment, 1)

    checks.flag("has_aux", has_aux)

    def run(carry: Tree, part: Tree, args: tuple[Any, ...]) -> tuple[Tree, Tree]:
        outputs = []
        for x in part if isinstance(part, range) else _along(part, torch.unbind):
            carry = step(carry, x, *args)
            if has_aux:
                carry, output = _carry_and_output(carry)
                outputs.append(output)
        return carry, _joined(torch.stack, outputs)

    whole = range(length) if isinstance(xs, Integral) else xs
    if not (length and torch.is_grad_enabled() and allows_custom_backward()):
        carry, outputs = run(carry, whole, args)
        return (carry, outputs) if has_aux else carry
    first = _Segment(run, carry, next(iter(_parts(whole, 1))), args)
    first.check_that_it_repeats()
    holds_tasks = first.holds_tasks()
    stacks = []
    for part in _parts(whole, size):
        carry, outputs = _Segment(run, carry, part, args).result(holds_tasks)
        stacks.append(outputs)
    return (carry, _joined(torch.cat, stacks)) if has_aux else carry


def _carry_and_output(result: Any) -> tuple[Tree, Tree]:
    """The output is a copy, since it may be a part of the carry that the next step overwrites."""
    is_a_pair = isinstance(result, tuple) and len(result) == 2
    flat: list[Any] = trees.flatten(result[1]) if is_a_pair else [False]
    if not all(x is None or isinstance(x, Tensor) for x in flat):
        raise TypeError("with has_aux=True, step must return (carry, a tree of tensors).")
    return result[0], trees.rebuild(result[1], [x if x is None else x.clone() for x in flat])


def _joined(join: Callable[..., Tensor], outputs: list[Tree]) -> Tree:
    if not outputs:
        return None
    for output in outputs[1:]:
        trees.require_alike(outputs[0], "the first output", output, "a later one")
    columns = zip(*map(trees.flatten, outputs), strict=True)
    return trees.rebuild(outputs[0], [None if own[0] is None else join(own) for own in columns])


def _length(xs: Tree) -> int:
    if isinstance(xs, Integral):
        return checks.integer("xs", xs, 0)
    lengths = {}
    for path, leaf in zip(trees.paths(xs), trees.flatten(xs), strict=True):
        if isinstance(leaf, Tensor) and leaf.dim():
            lengths[len(leaf)] = f"xs{trees.spell(path)} has {len(leaf)}"
        elif leaf is not None:
            raise TypeError(
                f"xs{trees.spell(path)} has no axis of steps; pass a number of steps or tensors, "
                f"stacked along axis 0, and put the rest in args."
            )
    if len(lengths) != 1:
        found = " and ".join(lengths.values()) or "there are none"
        raise ValueError(f"the tensors in xs must have one number of steps, but {found}.")
    return next(iter(lengths))


def _along(xs: Tree, cut: Callable[[Tensor], Sequence[Tensor]]) -> Iterable[Tree]:
    """Trees of the pieces that each tensor is cut into."""
    flat = trees.flatten(xs)
    for pieces in zip(*(cut(x) for x in flat if x is not None), strict=True):
        remaining = iter(pieces)
        yield trees.rebuild(xs, [x if x is None else next(remaining) for x in flat])


def _parts(xs: Tree, size: int) -> Iterable[Tree]:
    if isinstance(xs, range):
        return (xs[start : start + size] for start in range(0, len(xs), size))
    return _along(xs, lambda x: x.split(size))


class _Segment:
    """Some steps as a function of tensors. The backward pass holds on to it, so it holds none."""

    def __init__(self, run: Callable[..., Tree], *given: Tree) -> None:
        arguments: Tree = given
        leaves, self._structure = optree.tree_flatten(arguments, none_is_leaf=True)
        self._run, self._circumstances = run, Circumstances(leaves)
        self._inputs = [x for x in leaves if isinstance(x, Tensor)]
        self._is_followed = any(map(has_history, self._inputs)) or DETACHED_FOR_NOW.get()
        self._others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}

    def result(self, holds_tasks: bool) -> Tree:
        inputs, self._inputs = self._inputs, []
        leaves = recomputed(self._first, inputs, self._again, holds_tasks)
        return self._returned.unflatten(leaves)

    def holds_tasks(self) -> bool:
        """Whether its results differ between the tasks of a vmap even if its inputs do not."""
        results = self._again(list(map(first_task, self._inputs))) if vmap_levels() else []
        return any(isinstance(x, Tensor) and is_batched(x) for x in results)

    def check_that_it_repeats(self) -> None:
        """Only on the CPU, since a GPU's sums can come out differently each time."""
        if not any(map(has_history, self._inputs)):
            return
        runs = (self._again([x.detach() for x in self._inputs]) for _ in range(2))
        for a, b in zip(*runs, strict=True):
            is_known = isinstance(a, Tensor) and is_host(a.device) and may_wait_for(a)
            if is_known and a.layout == torch.strided and not a.isclose(b, 1e-4, 0, True).all():
                raise RuntimeError(
                    "step gave two results for the same arguments, so its derivatives would be "
                    "wrong. Pass its data in xs, and any torch.Generator in args."
                )

    def _first(self, tensors: Sequence[Tensor]) -> list[Any]:
        remaining, places = iter(tensors), range(self._structure.num_leaves)
        leaves = [self._others[i] if i in self._others else next(remaining) for i in places]
        arguments: Tree = self._structure.unflatten(leaves)
        carry, *rest = arguments
        # A step may overwrite its carry, as `tx.step` does where there is no history.
        carry = optree.tree_map(lambda x: x.clone() if isinstance(x, Tensor) else x, carry)
        token = DETACHED_FOR_NOW.set(self._is_followed)
        try:
            returned = self._run(carry, *rest)
        finally:
            DETACHED_FOR_NOW.reset(token)
        results, self._returned = optree.tree_flatten(returned, none_is_leaf=True)
        return results

    def _again(self, tensors: Sequence[Tensor]) -> list[Any]:
        with self._circumstances.again():
            return self._first(tensors)
