"""A tree of real tensors as a value. Each operation makes new tensors at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, ItemsView, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_compiling

from gradrail._base import trees
from gradrail._base.checks import integer, leaf_fault
from gradrail._base.devices import CPU, may_wait_for
from gradrail._base.numbers import Flag, Number, constants, move, where, widen
from gradrail._base.torch_internals import is_eager, is_transformed, needs_grad, to_list
from gradrail._base.trees import Tree
from gradrail._program.entries import LeafSet, every_leaf, has, leaf_set, members
from gradrail._targets.listing import Listing
from gradrail._targets.norm import Factor, Norm, Per
from gradrail._tensors import (
    arithmetic,
    clipping,
    noise,
    norms,
    operands,
    ranks,
    reductions,
    shards,
    sparse,
    wholes,
)
from gradrail._tensors.arithmetic import ByLeaf, ByUnit, Operand
from gradrail._tensors.grouping import Grouping, Present, form_of, group
from gradrail._tensors.origin import Origin, Settings
from gradrail._tensors.value import Form, TreeValue

_DOUBLE = torch.float64, torch.complex128


class Tensors(TreeValue):
    """It never writes to a tensor, and works on any device, under autograd, vmap and compilation.

    Attributes:
        tensors: The leaves that are not `None`, by their index.
        gradients: For updates, the gradient whose dtype, layout and placements each is to end in.
        is_reshaped: Whether some leaves may have other shapes than the gradients.
        by_block: Whether each tensor has one value for each block of codes.
    """

    is_reshaped = False
    by_block = False
    # What is worked out when it is first needed.
    _wide: Present | None = None
    _rounded: Tensors | None = None
    _grouping: Grouping | None = None
    _device: torch.device | None = None

    def __init__(
        self, origin: Origin, tensors: Present, leaves: LeafSet, gradients: Present | None = None
    ) -> None:
        self.origin = origin
        self.count = origin.count
        self.tensors = tensors
        self.leaves = leaves
        self.gradients = gradients
        self.norms = {}
        self.masked_norms = {}
        self._norms_with_slopes: dict[Any, Norm] = {}

    @staticmethod
    def of(tree: Tree, root: str, params: Tree = None) -> Tensors:
        """The leaves of a tree, which errors call `root`, as gradients."""
        flat = trees.flatten(tree)
        tensors = {index: leaf for index, leaf in enumerate(flat) if leaf is not None}
        return Tensors(Origin(tree, flat, root, params), tensors, every_leaf(len(flat)), tensors)

    def like(self, tensors: Present) -> Tensors:
        """Other tensors for these leaves, which are no updates."""
        other = Tensors(self.origin, tensors, self.leaves)
        other.is_reshaped = self.is_reshaped
        return other

    def replaced(self, tensors: Present) -> Tensors:
        """Other tensors for these leaves, which are updates if these are."""
        other = self.like(tensors)
        other.gradients = self.gradients
        return other

    # The tree

    def flat(self) -> list[Any]:
        return [self.tensors.get(index) for index in range(self.count)]

    def tree(self) -> Tree:
        return trees.rebuild(self.origin.tree, self.flat())

    def items(self) -> ItemsView[int, Tensor]:
        return self.rounded().tensors.items()

    def name(self, index: int) -> str:
        return self.origin.name(index)

    def check(self) -> None:
        """That each leaf could be a gradient."""
        for index, leaf in self.tensors.items():
            fault = leaf_fault(leaf)
            if fault:
                raise TypeError(f"{self.name(index)} {fault}")
        for index in sparse.indices_in(self.tensors):
            sparse.require_in_range(self.tensors[index], self.name(index))

    @property
    def device(self) -> torch.device:
        if self._device is None:
            leaves = [*self.tensors.values(), *self.elsewhere().values()]
            devices = [x.device for x in leaves if isinstance(x, Tensor) and not x.is_cpu]
            self._device = devices[0] if devices else CPU
        return self._device

    def has_slopes(self) -> bool:
        """Whether derivatives may be flowing through the leaves."""
        return is_transformed() or any(needs_grad(leaf) for leaf in self.tensors.values())

    # Other ranks

    def spans_ranks(self) -> bool:
        return self.origin.spans_ranks() or shards.any_in(self.tensors)

    def elsewhere(self) -> Present:
        """The sharded parameters that have no gradient on this rank."""
        sharded = self.origin.sharded_params().items()
        return {i: x for i, x in sharded if has(self.leaves, i) and i not in self.tensors}

    def is_a_step(self) -> Flag:
        """Whether there is any gradient: here, in another part of the tree or on another rank."""
        attendance = self.origin.attendance
        if self.tensors or attendance.anywhere is True:
            return True
        # Until a norm has told, ranks only stay in step if each assumes that the others have some.
        return attendance.anywhere if attendance.asked else self.origin.spans_ranks()

    def grouping(self) -> Grouping:
        if self._grouping is None:
            self._grouping = group(self.tensors, self.elsewhere(), self.origin, self.device)
        return self._grouping

    # Leaves

    def part(self, leaves: LeafSet) -> Tensors:
        own = self.tensors
        part = self.replaced({i: own[i] for i in members(leaves & self.leaves) if i in own})
        part.leaves &= leaves
        return part

    def without(self, leaves: LeafSet) -> Tensors:
        """With `None` for some leaves, which still belong to it."""
        return self.replaced({i: x for i, x in self.tensors.items() if not has(leaves, i)})

    def joined(self, parts: Sequence[Tensors]) -> Tensors:
        found = {index: x for part in parts for index, x in part.tensors.items()}
        whole = self.like({index: found[index] for index in sorted(found)})
        whole.leaves = sum(part.leaves for part in parts)
        if self.gradients is not None:
            whole.gradients = {i: x for part in parts for i, x in part.as_passed().items()}
        return whole

    def as_passed(self) -> Present:
        """For each leaf its gradient as the call got it, or else the leaf itself."""
        gradients = self.gradients or {}
        return {index: gradients.get(index, leaf) for index, leaf in self.tensors.items()}

    def as_updates(self, gradients: Tensors) -> Tensors:
        models = gradients.as_passed()
        tensors = {index: x for index, x in self.tensors.items() if index in models}
        for index, leaf in tensors.items() if self.is_reshaped else ():
            if leaf.shape != models[index].shape:
                raise ValueError(
                    f"a rule returned an update of shape {tuple(leaf.shape)} for "
                    f"{gradients.name(index)}, whose shape is {tuple(models[index].shape)}; "
                    f"reshape it, or broadcast it by adding zeros()."
                )
        updates = Tensors(gradients.origin, tensors, gradients.leaves & self.leaves, models)
        updates._wide = tensors if self._wide is self.tensors else None
        return updates

    def unrounded(self) -> Tensors:
        stay_sparse = arithmetic.widened_sparse(self.tensors)
        dense = self.without(leaf_set(stay_sparse)) if stay_sparse else self
        found = dense.wide() | stay_sparse
        wide = {index: found[index] for index in self.tensors}
        return Tensors(self.origin, wide, self.leaves, wide)

    def gathered(self, listings: dict[int, Listing]) -> Tensors:
        """These updates, of which some have only their listed rows, as dense tensors."""
        own = {i: sparse.rows_of(x, listings[i]) for i, x in self.tensors.items() if i in listings}
        passed = self.as_passed()
        models = {i: torch.empty_like(rows, dtype=passed[i].dtype) for i, rows in own.items()}
        result = Tensors(self.origin, self.tensors | own, self.leaves, passed | models)
        if all(self.tensors[index] is passed[index] for index in own):
            # The ranks may have met for these already.
            result.norms = {key: norm for key, norm in self.norms.items() if key[0] != "unit"}
        return result

    def scattered(self, listings: dict[int, Listing], before: Tensors) -> Tensors:
        """The inverse of `gathered`, given the updates before that. Those leaves are sparse."""
        tensors = dict(self.tensors)
        gradients = self.as_passed()
        passed = before.as_passed()
        for index in listings.keys() & tensors.keys():
            tensors[index] = listings[index].as_sparse(tensors[index])
            gradient = listings[index].as_sparse(gradients[index])
            gradients[index] = sparse.compressed_like(passed.get(index, gradient), gradient)
        return Tensors(self.origin, tensors, self.leaves, gradients)

    def completed(self, others: Tensors, dtypes: list[Any]) -> Tensors:
        absent = [index for index in others.tensors if index not in self.tensors]
        zeros = {i: torch.zeros_like(others.tensors[i], dtype=dtypes[i].dtype) for i in absent}
        added = Tensors(self.origin, zeros, 0, zeros)
        return self.joined([self, added])

    # Vectors with a value for each leaf

    def within(self, leaves: LeafSet, inside: Any, outside: Any) -> Any:
        chosen = constants([has(leaves, i) for i in range(self.count)], self.device) > 0
        return where(chosen, move(inside, self.device), outside)

    def present(self) -> Tensor:
        return constants([index in self.tensors for index in range(self.count)], self.device) > 0

    def sizes(self, settings: Settings) -> Tensor:
        self.origin.group_for("leaf", settings)
        leaves = {**self.elsewhere(), **self.tensors}
        sizes = [leaves[i].numel() if i in leaves else 0 for i in range(self.count)]
        return constants(sizes, self.device)

    def is_double(self) -> bool:
        return any(getattr(x, "dtype", None) in _DOUBLE for x in self.as_passed().values())

    # Entries

    def wide(self) -> Present:
        """The leaves as arithmetic takes them: dense, summed over ranks, float32 at least."""
        if self._wide is not None:
            return self._wide
        has_partials = shards.any_in(self.tensors) and shards.any_partial([*self.tensors.values()])
        copies = arithmetic.widened(self.tensors, self.grouping().dense() if has_partials else {})
        self._wide = {**self.tensors, **copies} if copies else self.tensors
        return self._wide

    def _wide_for(self, indices: list[int]) -> Present:
        """`wide`, without copies of the other leaves."""
        if self._wide is not None or shards.any_partial([self.tensors[i] for i in indices]):
            return self.wide()
        own = {index: self.tensors[index] for index in indices}
        return {**own, **arithmetic.widened(own, {})}

    def computed(self, tensors: Present) -> Tensors:
        """`like`, for tensors that are wide."""
        result = self.like(tensors)
        result._wide = None if self.is_reshaped else tensors
        return result

    def elementwise(
        self, operation: str, operands: Sequence[Any], scopes: Collection[str] = ()
    ) -> Tensors:
        values = [x for x in operands if isinstance(x, Tensors)]
        given = [x.wide() if isinstance(x, Tensors) else self._operand(x, scopes) for x in operands]
        broadcasts = any(value.is_reshaped for value in values)
        tensors = arithmetic.elementwise(operation, given, self.wide(), broadcasts)
        result = Tensors(self.origin, tensors, self.leaves)
        for value in values:
            result.leaves &= value.leaves
        result.is_reshaped = broadcasts
        result._wide = None if broadcasts else tensors
        return result

    def _operand(self, given: Any, scopes: Collection[str]) -> Operand:
        if isinstance(given, Tensor) and not given.dim():
            return given if given.is_floating_point() else widen(given)
        if type(given) is float or isinstance(given, ByLeaf):
            return given
        if isinstance(given, (Real, np.bool_)):
            return float(given)
        wide = self.wide()
        if isinstance(given, ByUnit):
            return operands.of_units(given.vector, wide, self.like(wide).grouping())
        if isinstance(given, Tensor):
            return operands.of_vector(given, wide, self.count, self.like(wide).grouping, scopes)
        return operands.of_tree(given, self.origin.tree, wide, self.origin.root)

    def zeros(self) -> Tensors:
        leaves = self.tensors.items()
        return self.computed({i: arithmetic.wide_zeros(x) for i, x in leaves if not leaf_fault(x)})

    def kept(self, flag: Flag, filler: float = 0.0) -> Tensors:
        if flag is True:
            return self
        return self.replaced(clipping.kept(self.grouping(), self.tensors, flag, filler))

    def with_the_norms_of(self, other: Tensors) -> Tensors:
        """This value, which is to count as measured wherever another has been."""
        pairs = [(self, other)] + [(self.rounded(), x) for x in [other._rounded] if x is not None]
        for own, model in pairs:
            own.norms, own.masked_norms = model.norms, model.masked_norms
        return self

    def rounded(self) -> Tensors:
        # The second test only saves time, and torch 2.9 cannot compile it.
        if self.gradients is None or (not is_compiling() and self.gradients is self.tensors):
            return self
        if self._rounded is None:
            pairs = [(i, x, self.gradients.get(i, x)) for i, x in self.tensors.items()]
            unlike = [own for own in pairs if form_of(own[1]) != form_of(own[2])]
            if not unlike:
                return self
            narrow = {i: arithmetic.narrowed_like(x, gradient) for i, x, gradient in unlike}
            self._rounded = self.replaced({**self.tensors, **narrow})
        return self._rounded

    def scaled(self, factor: Factor, per: Per, settings: Settings) -> Tensors:
        source = self._dense_for(per)
        grouping = source.grouping()
        process_group = self.origin.group_for(per, settings)
        shared = ranks.shared_by_stages(factor, process_group, grouping.shardings())
        result = self.replaced(clipping.scaled(grouping, source.tensors, shared, per))
        if per == "tree" and not result.has_slopes():
            result.scaling = self, factor
        return result

    def clamped(self, low: Number, high: Number) -> tuple[Tensors, Flag]:
        source = self.rounded()
        grouping = source.grouping()
        for index in sparse.indices_in(source.tensors):
            sparse.require_zero_within(low, high, self.name(index))
        tensors, outside = clipping.clamped(grouping, source.tensors, low, high)
        if grouping.shardings():
            outside = norms.largest_anywhere(grouping, [outside])[0] > 0
        return self.replaced(tensors), outside

    def mapped(self, function: Callable[[Any], Any]) -> Tensors:
        def checked(tensor: Tensor, *_: Any) -> Tensor:
            result = function(tensor)
            if result.shape != tensor.shape:
                raise ValueError(
                    f"the function given to map_ must work element by element, but made a tensor "
                    f"of shape {tuple(result.shape)} from one of shape {tuple(tensor.shape)}; use "
                    f"map_whole."
                )
            return result

        source = self.rounded()
        return self.replaced(source.grouping().mapped(source.tensors, checked))

    # Reductions

    def _dense_for(self, per: Per) -> Tensors:
        """A sparse leaf's stored entries do not show its units."""
        copies = sparse.made_dense(self.tensors) if per == "unit" else {}
        return self.replaced({**self.tensors, **copies}) if copies else self

    def measured(self, per: Per, settings: Settings, with_slope: bool) -> Norm:
        grouping = self._dense_for(per).grouping()
        process_group = self.origin.group_for(per, settings)
        key = per, settings.norm_type, process_group
        norm = norms.measure(grouping, self.norms, *key, settings.backend)
        if not (with_slope and self.has_slopes()):
            return norm
        if key not in self._norms_with_slopes:
            exact = norms.with_derivatives(grouping, norm, per, process_group)
            self._norms_with_slopes[key] = exact
        return self._norms_with_slopes[key]

    def reduced(self, operation: str, per: Per, settings: Settings) -> Tensor:
        process_group = self.origin.group_for(per, settings)
        value = reductions.reduce(operation, self.like(self.wide()).grouping(), per, process_group)
        return value if process_group is None else ranks.shared_by(value, [process_group])  # type: ignore[return-value]

    def summary(self, norm: Norm, factor: Factor, per: Per) -> tuple[Number, Flag, Flag]:
        return norms.summarize(self.grouping(), per, norm, factor)

    # Whole leaves

    def along(self, operation: str, axis: int, settings: Settings) -> Tensors:
        self.origin.group_for("leaf", settings)
        for index, leaf in self.tensors.items():
            if axis >= leaf.dim():
                raise ValueError(
                    f"{self.name(index)} has no axis {axis}; count from the end, as in axis=-1."
                )
        is_plain = is_eager() and not (self._wide or self.has_slopes())
        halves = arithmetic.plain_halves(self.tensors) if is_plain else {}
        rest = self._wide_for([index for index in self.tensors if index not in halves])
        leaves = itertools.chain(rest.items(), arithmetic.widened_in_turn(halves))
        found = {index: arithmetic.along(operation, leaf, axis) for index, leaf in leaves}
        result = self.like({index: found[index] for index in self.tensors})
        result.is_reshaped = True
        return result

    def random(self, distribution: str, seed: Any, step: Any, settings: Settings) -> Tensors:
        self.origin.group_for("leaf", settings)
        for name, value in [("seed", seed), ("step", step)]:
            if not isinstance(value, Tensor):
                integer(name, value, 0)
        leaves = self.wide().items()
        return self.computed({i: noise.like(distribution, x, seed, step, i) for i, x in leaves})

    def forms(self) -> dict[int, Form]:
        leaves = self.tensors.items()
        return {i: Form(x.shape, arithmetic.working_dtype(x), x.device) for i, x in leaves}

    def map_whole(
        self, job: wholes.Job, others: Sequence[Any], settings: Settings
    ) -> tuple[list[Tensors], bool]:
        self.origin.group_for("leaf", settings)
        sources = [x for x in [self, *others, *job.otherwise] if isinstance(x, Tensors)]
        shared = {i: x for i, x in self.tensors.items() if all(i in y.tensors for y in sources)}
        due: dict[int, Flag] = dict.fromkeys(shared, True)
        if job.due_in is not None:
            flags = job.due_in.expand(self.count) <= 0
            due = dict(enumerate(to_list(flags) if may_wait_for(flags) else flags.unbind()))
        given = [x if isinstance(x, Tensors) else wholes.by_leaf(x, self.count) for x in others]
        mapper = wholes.Mapper(job, self.name)
        results: dict[int, Any] = {}
        called = {index: leaf for index, leaf in shared.items() if due[index] is not False}
        for batch in wholes.batches_of(called, [x.tensors for x in sources], job.stacked):
            columns = [x._wide_for(batch) if isinstance(x, Tensors) else x for x in [self, *given]]
            results |= mapper.results({index: [x[index] for x in columns] for index in batch})
        for index in shared if job.otherwise else ():
            olds = [value.wide()[index] for value in job.otherwise]
            news = wholes.like_the_others(results.get(index, olds), olds, index, self.name)
            results[index] = [where(due[index], *pair) for pair in zip(news, olds, strict=True)]

        values = [self.like({i: results[i][k] for i in shared}) for k in range(mapper.count or 1)]
        for value in values:
            value.is_reshaped |= any(x.shape != shared[i].shape for i, x in value.tensors.items())
        return values, mapper.are_several
