"""The updates on their way through one `update` call."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, Sequence
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gradrail._backends.norm import UNCHANGED, Factor, Norm, Per, shrunk
from gradrail._backends.per_leaf import Shrunk
from gradrail._base import trees
from gradrail._base.checks import integer, leaf_fault, real
from gradrail._base.devices import CPU, may_wait_for
from gradrail._base.numbers import (
    Flag,
    Number,
    as_flag,
    as_tensor,
    constants,
    detached,
    wide_dtype,
    widen,
)
from gradrail._base.torch_internals import has_history, is_transformed, needs_grad
from gradrail._base.trees import Tree
from gradrail._program.operations import OPERATIONS
from gradrail._tensors import (
    aliasing,
    arithmetic,
    batches,
    noise,
    norms,
    operands,
    ranks,
    reductions,
    sparse,
    writing,
)
from gradrail._tensors.arithmetic import ByLeaf, ByUnit, Operand
from gradrail._tensors.call import FIRST_NORM, Call, Settings
from gradrail._tensors.grouping import Grouping, Present, as_one_group, group
from gradrail._tensors.operations import Operations, Scope, checked_flag, checked_scope

_DEFAULTS = Settings()
_IN_BULK = "add", "sub", "mul", "div", "sign", "sqrt"  # what the backends have kernels for


class NoLeavesError(TypeError):
    """`map_whole` met no leaf, so it cannot know how many results its function has."""


class Leaves(Operations):
    """A tree of tensors as one value, whatever its devices, dtypes and ranks.

    A `Rule` gets its gradients, parameters and moments in this form. `len` counts the leaves.

    `+ - * / **`, the comparisons and `& | ~` return new `Leaves`. So do the entrywise methods,
    which are also torch's functions of the same names. The other operand is a number, a 0-d tensor,
    a vector with a value for each leaf or unit, a tree of the same keys, or other `Leaves`. They
    compute in float32 at least, on complex entries as pairs of reals, and on sparse leaves as if
    dense. A truth value is 1 or 0. A leaf that is `None` in any operand is `None` in the result.

    A method whose name ends in `_` changes this object. Whether that overwrites any tensor is
    decided by `update`'s `inplace`.

    `per` says what one norm covers. With `"leaf"` there is a vector of `len(leaves)` of them, 0 for
    `None`. With `"unit"` the vector has one for each slice along axis 0 of each leaf that is
    present, and a leaf of under two dimensions is one unit.
    """

    # Names that start with `_` are for gradrail's own core. docs/architecture.md explains them.

    _is_reshaped = False  # whether some may have other shapes than the gradients
    _is_a_condition = False
    _known_wide: Present | None = None  # `_present`, if it is known to need no widening

    def __init__(
        self, tree: Tree, call: Call, present: Present | None = None, count: int = 0
    ) -> None:
        self._tree, self._count, self._call, self._settings = tree, count, call, _DEFAULTS
        self._present = self._load(tree) if present is None else present
        self._positions: Sequence[int] | None = None  # the indices that a partition routes here
        self._grouping: Grouping | None = None
        self._attendance = ranks.Attendance(len(self._present) > 0)  # parts share their whole's

        # What has been decided but has not reached memory yet
        self._factor: Factor | None = None
        self._keep: Flag = True
        self._is_filled = True  # whether the entries that `_keep` may reject are harmless yet
        self._originals: Present = {}  # what each widened leaf is to be narrowed back to
        self._must_be_new = False  # whether a rule has seen the leaves without writing any

        # Whose the tensors are
        self._is_edited = present is not None  # whether they are others than those in `_tree`
        self._is_fresh = False  # whether all were made in this call, and nothing else holds them
        self._is_writable = call.inplace
        if present is None and call.inplace and not is_transformed():
            call.overwritable = dict(self._present)

    # Looking

    def __len__(self) -> int:
        return self._count

    def __bool__(self) -> bool:
        if self._is_a_condition:
            raise TypeError("a comparison of Leaves holds entry by entry; use torch.where.")
        return self._count > 0

    def __iter__(self) -> Iterator[Leaves]:
        error = TypeError if self._present else NoLeavesError
        raise error("Leaves are one value, and cannot be unpacked; use items().")

    @property
    def device(self) -> torch.device:
        """Where norms and the state are kept: the first device that is not the CPU."""
        leaves = self._present.values()
        return next((x.device for x in leaves if isinstance(x, Tensor) and not x.is_cpu), CPU)

    def items(self) -> ItemsView[int, Tensor]:
        """The index and tensor of each leaf that is not `None`. Do not write to them."""
        self._settle()
        return self._present.items()

    def name(self, index: int) -> str:
        """How an error should refer to a leaf, such as `updates['encoder'][0]`."""
        names = self._call.names
        path = (names[index],) if names else trees.paths(self._tree)[index]
        return self._call.root + trees.spell(path)

    def present(self) -> Tensor:
        """A vector that says of each leaf whether it is not `None`."""
        self._call.scopes.add("leaf")
        return constants([leaf is not None for leaf in self._flat()], self._grouped().device) > 0

    def sizes(self) -> Tensor:
        """A vector of each leaf's number of entries, which is 0 for `None`."""
        self._group_for("leaf")  # which refuses flat shards
        self._call.scopes.add("leaf")
        sizes = [0] * self._count
        for index, leaf in {**self._elsewhere(), **self._present}.items():
            sizes[index] = leaf.numel()
        return constants(sizes, self._grouped().device)

    def norm(self, per: Scope = "tree", *, detach: bool = False) -> Number:
        """The norm, in the widest float of the device. Nothing overflows on the way to it."""
        self._call.scopes.add(per)
        return self._shown(self._norm(per, exact=not detach).value)

    def is_finite(self, per: Scope = "tree") -> Flag:
        """Whether no entry is NaN or inf. It shares its pass over the entries with `norm`."""
        self._call.scopes.add(per)
        return self._shown(self._norm(per, exact=False).finite)

    # Changing

    def shrink_to_(self, limit: Number, per: Scope = "tree", *, detach: bool = False) -> Shrunk:
        """Multiplies by `min(1, limit / norm)`. What holds NaN or inf is left as it is.

        Args:
            limit: Not negative. Unless `per` is `"tree"`, it may be a vector like the norm.
            per: What one norm covers.
            detach: Treat the factor as a constant when differentiating.

        Returns:
            For metrics, all detached: the norm before, the smallest factor, whether it clipped, and
            whether all entries were finite.
        """
        limit, grouping = detached(limit) if detach else limit, self._grouped()
        if not isinstance(limit, Tensor):
            limit = real("limit", limit)
        if needs_grad(limit) or grouping.differentiable:
            norm, factor = self._shrink_now(limit, per, detach)
        else:
            norm, factor = self._shrink_later(limit, per)
        if per == "tree":
            scale, clipped, finite = detached(factor.value), factor.clipped, norm.finite
        else:
            scale, clipped, finite = norms.summarize(grouping, per, norm, factor)
        shown = self._shown
        return shown(norm.value), shown(scale), shown(clipped), shown(finite)

    def keep_if_(self, condition: Flag) -> None:
        """Skips this step unless `condition` holds. Call it last.

        The updates are then zeros, and the rules after this one in the chain keep their states.
        """
        condition = checked_flag(condition)
        if isinstance(condition, Tensor) and (self._call.waits or self._branches_on(condition)):
            condition = bool(condition)
        if condition is not True and self._keep is not False:
            alone = self._keep is True or condition is False
            self._keep, self._is_filled = condition if alone else self._keep & condition, False

    def clamp_(self, low: Number, high: Number) -> Flag:
        """Clamps to bounds that are rounded inward, and says whether any entry was outside them."""
        grouping, clamped = self._grouped(), self._clamp(low, high, report=True)
        if grouping.shardings():
            clamped = norms.largest_anywhere(grouping, [clamped])[0] > 0
        return self._shown(clamped)

    def map_(self, function: Callable[[Tensor], Tensor]) -> Leaves:
        """Applies an entrywise function that returns a new tensor of the same dtype.

        It sees only the stored entries of a sparse leaf. Returns this object.
        """
        self._settle()
        inplace = self._may_overwrite() and not self._must_be_spared()
        checked = partial(_of_the_same_shape, function)
        self._take(writing.map_entries(self._grouped(), checked, inplace), inplace)
        return self

    # Arithmetic

    def zeros(self) -> Leaves:
        """Zeros shaped like these leaves, in float32 at least: a first moment, for `init`."""
        leaves = self._present.items()
        result = self._like({i: arithmetic.wide_zeros(x) for i, x in leaves if not leaf_fault(x)})
        result._is_reshaped = self._is_reshaped
        return result

    def full(self, value: float) -> Tensor:
        """A vector with `value` for each leaf. As a first state, it follows the leaves.

        `init` must return it as it is. It holds bools, ints or floats, as `value` is.
        """
        if not isinstance(value, (int, float)):
            raise TypeError(f"value must be a number or a bool, not {type(value).__name__}.")
        dtype = wide_dtype(self.device) if isinstance(value, float) else None
        vector = torch.full((self._count,), value, dtype=dtype, device=self.device)
        self._call.scopes.add("leaf")
        self._call.by_leaf.append(vector)
        return vector

    def map_whole(
        self, function: Callable[..., Any], *others: Leaves | Tensor, stacked: bool = False
    ) -> Any:
        """New `Leaves` from a function of a whole leaf, and of that leaf in each of the `others`.

        It gets them dense and in float32 at least, and a sharded leaf is gathered for it. It
        returns a tensor, or a tuple of them for a tuple of `Leaves`. They may have any shape, but
        in the end the updates must have the gradients', and a moment the shape that `init` gave it.

        With `stacked` it gets leaves of one shape together, along a new axis 0. It must treat each
        alone, and its results must have the shapes of its first arguments. The last of the `others`
        may then be vectors with a value for each leaf. That is quicker for many small leaves, and
        one that FSDP2 has sharded is gathered on a single rank, so that the ranks share the work. A
        rank that gets none passes empty stacks.
        """
        self._group_for("leaf")  # which refuses flat shards
        sources = [self, *(other for other in others if isinstance(other, Leaves))]
        vectors: Any = others[len(sources) - 1 :]
        if not all(stacked and getattr(x, "shape", None) == (self._count,) for x in vectors):
            raise TypeError("the others given to map_whole must be Leaves; close over the rest.")
        given = [leaves._wide() for leaves in sources]
        if stacked:
            batched = batches.Stacked(function)
            results = batched.map(given + [dict(enumerate(x.unbind())) for x in vectors])
            are_several = batched.are_several
        else:
            results, are_several = arithmetic.map_whole(function, given)
        mapped = [self._like(result) for result in results or [{}]]
        for leaves in mapped:
            leaves._is_reshaped = self._is_reshaped or any(
                x.shape != given[0][index].shape for index, x in leaves._present.items()
            )
        return tuple(mapped) if are_several else mapped[0]

    # The tree

    def _load(self, tree: Tree) -> Present:
        """Takes another tree's structure, and returns its leaves."""
        flat = trees.flatten(tree)
        self._tree, self._count = tree, len(flat)
        return {index: leaf for index, leaf in enumerate(flat) if leaf is not None}

    def _flat(self) -> list[Any]:
        flat: list[Any] = [None] * self._count
        for index, leaf in self._present.items():
            flat[index] = leaf
        return flat

    def _flat_params(self) -> list[Any]:
        return self._call.flat_params(self._tree, self._count)

    def _as_tree(self) -> Tree:
        return trees.rebuild(self._tree, self._flat()) if self._is_edited else self._tree

    def _like(self, present: Present, fresh: bool = True) -> Leaves:
        """Other leaves in the same structure. Unless `fresh`, they are never overwritten."""
        other = Leaves(self._tree, self._call, present, self._count)
        other._positions, other._settings = self._positions, self._settings
        other._is_fresh = other._is_writable = fresh
        other._attendance = self._attendance
        return other

    def _routed(self) -> Sequence[int]:
        """The indices of the leaves, `None` or not, that no partition or freeze has taken away."""
        return range(self._count) if self._positions is None else self._positions

    def _part(self, positions: Sequence[int]) -> Leaves:
        """These leaves and what is pending on them, with `None` but at some positions."""
        present = self._present
        part = self._like({i: present[i] for i in positions if i in present}, self._is_fresh)
        part._positions, part._keep, part._is_writable = positions, self._keep, self._is_writable
        part._factor, part._is_filled = self._factor, self._is_filled
        part._originals = {i: self._originals[i] for i in positions if i in self._originals}
        part._must_be_new = self._must_be_new
        return part

    def _join(self, present: Present, parts: list[Leaves]) -> None:
        """Takes the leaves of its released parts, which may still be wide."""
        self._swap({index: present[index] for index in sorted(present)})
        self._is_writable = all(leaves._is_writable for leaves in [self, *parts])
        self._is_fresh = all(leaves._is_fresh for leaves in [self, *parts])
        self._originals = {i: x for part in parts for i, x in part._originals.items()}
        self._factor, self._must_be_new = None, False
        self._is_filled = False  # a part may have ended a skip of its own

    def _swap(self, present: Present) -> None:
        """Takes other tensors, which are as fresh and as writable as the old ones."""
        self._present, self._grouping, self._is_edited = present, None, True

    def _replace(self, present: Present) -> None:
        """Takes fresh tensors."""
        self._swap(present)
        self._is_fresh = self._is_writable = True

    def _finish(self) -> Tree:
        """Ends the call: writes whatever is pending, and returns the updates."""
        self._end_skip(True)
        self._release()
        if self._is_edited and self._call.overwritable and not self._call.holds:
            self._swap(writing.overwrite(self._call.overwritable, self._present))
        return self._as_tree()

    # The groups

    def _use(self, settings: Settings) -> None:
        if settings.backend != self._settings.backend:
            self._apply_factor()
            self._grouping = None
        self._settings = settings

    def _grouped(self) -> Grouping:
        """Checks the leaves and hands them to backends, unless that has been done."""
        if self._grouping is None:
            count, backend, elsewhere = self._count, self._settings.backend, self._elsewhere()
            writing = self._is_writable and not self._is_fresh
            grouping = None if elsewhere else as_one_group(self._present, count, backend, writing)
            if grouping is None:
                self._check_leaves()
                if writing and not is_transformed():
                    self._copy_unsafe_leaves()
                grouping = group(self._present, elsewhere, count, backend, self.name)
            self._grouping, grouping.attendance = grouping, self._attendance
            if self._present:  # an earlier stage may have brought them in
                self._attendance.anywhere = True
        return self._grouping

    def _elsewhere(self) -> Present:
        """The sharded parameters that have no gradient on this rank."""
        sharded = self._call.sharded_params(self._count)
        if not sharded:
            return sharded
        own = sharded if self._positions is None else self._positions
        return {i: sharded[i] for i in own if i in sharded and i not in self._present}

    def _is_a_step(self) -> Flag:
        """Whether there is any gradient: here, in another part of the tree or on another rank."""
        attendance = self._attendance
        if self._present or attendance.anywhere is True:
            return True
        # Until a norm has told, ranks only stay in step if each assumes that the others have some.
        return attendance.anywhere if attendance.asked else self._call.spans_ranks(self._count)

    def _check_leaves(self) -> None:
        for index, leaf in self._present.items():
            fault = leaf_fault(leaf)
            if fault:
                raise TypeError(f"{self.name(index)} {fault}")

    def _copy_unsafe_leaves(self) -> None:
        present = self._present
        copies = {index: present[index].clone() for index in aliasing.unsafe_to_overwrite(present)}
        for index in copies:
            self._call.overwritable.pop(index, None)
        if copies:
            self._swap({**present, **copies})

    # Measuring

    def _shown(self, value: Any) -> Any:
        """A number as the running rule wants it."""
        if self._settings.python_numbers or isinstance(value, Tensor):
            return value
        return (as_flag if isinstance(value, bool) else as_tensor)(value, self.device)

    def _group_for(self, per: Per) -> Any:
        """The other ranks that count in a norm."""
        flat, settings = self._call.flat_shards, self._settings
        group = settings.process_group if flat is None else flat.group_for(per, settings)
        return group if per == "tree" else None

    def _norm_in_memory(self, per: Per) -> Norm:
        """The norm before the pending factor, without derivatives."""
        checked_scope(per)
        if self._originals:
            self._settle()
        if per == "unit":
            self._convert(sparse.made_dense(self._present))
        p, known = self._settings.norm_type, self._call.known
        if known and (FIRST_NORM, p) in known:
            self._grouped().norms["tree", p, None] = known.pop((FIRST_NORM, p))
        norm = norms.measure(self._grouped(), per, p, self._group_for(per))
        if not isinstance(self._keep, Tensor):
            return norm
        # A skipped step is thrown away, but must not raise or give a NaN derivative meanwhile.
        return norm.or_one(self._keep)

    def _norm(self, per: Per, exact: bool) -> Norm:
        if not (exact and self._grouped().differentiable):
            norm = self._norm_in_memory(per)
            return norm if self._factor is None else norm.after(self._factor)
        self._settle()
        norm, grouping = self._norm_in_memory(per), self._grouped()
        key = (per, norm.p, self._group_for(per))
        if key not in grouping.exact_norms:
            grouping.exact_norms[key] = norms.with_derivatives(grouping, norm, per, key[2])
        return grouping.exact_norms[key]

    # Writing

    def _shrink_later(self, limit: Number, per: Per) -> tuple[Norm, Factor]:
        """Makes a factor pending. One for each leaf or unit is applied at once."""
        norm = self._norm_in_memory(per)
        if isinstance(limit, Tensor) and limit.is_cpu and type(norm.magnitude) is float:
            limit = limit.item()
        norm, own, whole = shrunk(norm, self._factor, limit)
        self._factor = None if whole is UNCHANGED else whole
        if per != "tree":
            self._apply_factor(per)
        return norm, own

    def _shrink_now(self, limit: Number, per: Per, detach: bool) -> tuple[Norm, Factor]:
        """Scales where autograd can see it."""
        self._settle()
        norm, grouping = self._norm_in_memory(per), self._grouped()
        process_group = self._group_for(per)
        factor = (norm if detach else self._norm(per, exact=True)).factor(limit)
        shared = ranks.shared_by_stages(factor, process_group, grouping.shardings())
        self._take(writing.scale(self._grouped(), shared, per, False, True), inplace=False)
        return norm, factor

    def _clamp(self, low: Number, high: Number, report: bool) -> Flag:
        """`clamp_`, with no word to the other ranks. Unless `report`, the flag means nothing."""
        self._settle()
        grouping = self._grouped()
        for index in sparse.indices_in(self._present) if grouping.copied else ():
            sparse.require_zero_within(low, high, self.name(index))
        differentiable = grouping.differentiable or needs_grad(low) or needs_grad(high)
        inplace = self._may_overwrite() and not differentiable
        results, clamped = writing.clamp(grouping, low, high, inplace, differentiable, report)
        self._take(results, inplace)
        return clamped

    def _may_overwrite(self) -> bool:
        allowed = self._is_writable and (self._is_fresh or not self._call.holds)
        return not self._grouped().differentiable and allowed

    def _must_be_spared(self) -> bool:
        """Whether these may be an optimizer's `.grad`, which only a clip may overwrite."""
        return self._call.is_an_optimizers and not self._is_fresh

    def _spare(self) -> None:
        """Puts copies in their place, for a stage that would overwrite them with updates."""
        if self._must_be_spared():
            self._replace({index: leaf.clone() for index, leaf in self._present.items()})

    def _take(self, results: list[list[Tensor]], inplace: bool) -> None:
        """Takes each group's new dense tensors, which are the old ones if `inplace`."""
        grouping, present, self._must_be_new = self._grouped(), self._present, False
        if not inplace:
            self._replace(grouping.repacked(present, results))
        elif grouping.copied:
            self._swap(writing.overwrite(present, grouping.repacked(present, results)))
        else:
            grouping.norms = {}

    # What is pending

    def _apply_factor(self, per: Per = "tree") -> None:
        if self._factor is not None:
            factor, self._factor, inplace = self._factor, None, self._may_overwrite()
            self._take(writing.scale(self._grouped(), factor, per, inplace, False), inplace)

    def _select(self, filler: float) -> None:
        inplace = self._may_overwrite() and not self._must_be_spared()
        self._take(writing.select(self._grouped(), self._keep, filler, inplace), inplace)

    def _settle(self, narrow: bool = True) -> None:
        """Makes the entries in memory the true ones, for whoever needs to read them."""
        self._apply_factor()
        if not self._is_filled and isinstance(self._keep, Tensor):
            # Ones, because zeros give Adam a NaN derivative, which where() would pass back.
            measured, self._is_filled = self._grouped().norms, True
            self._select(1.0)
            self._grouped().norms = measured
        if narrow and self._originals:
            originals, self._originals = self._originals, {}
            self._swap(arithmetic.narrowed(self._present, originals))

    def _release(self, narrow: bool = True) -> None:
        """Settles the leaves before they leave gradrail's hands, or those of a part."""
        self._settle(narrow)
        if self._must_be_new and not self._is_fresh:
            if self._grouped().differentiable:
                self._replace({index: leaf.clone() for index, leaf in self._present.items()})
            elif not self._is_writable:
                self._take(writing.scale(self._grouped(), UNCHANGED, "tree", False, False), False)
        self._must_be_new = False

    def _branches_on(self, condition: Tensor) -> bool:
        grouping = self._grouped()
        if grouping.on_host:
            return condition.is_cpu
        # A select sends zeros back into a bad gradient's graph, where they can meet a NaN.
        if not (grouping.differentiable and self._settings.backend == "auto"):
            return False
        return may_wait_for(condition) and any(map(has_history, self._present.values()))

    def _end_skip(self, outer: Flag) -> None:
        """Turns a skip into zeros where its guard's reach ends, leaving the `outer` one pending."""
        if self._keep is outer:
            return
        if self._call.skips_as_none:
            self._keep = bool(self._keep)
        self._call.keeps.append(self._keep)
        if self._keep is False:
            self._factor = None
        if self._keep is False and self._call.skips_as_none:
            self._replace({})
        elif self._keep is not True:
            self._apply_factor()
            self._select(0.0)
        self._keep, self._is_filled = outer, False

    # Arithmetic's wide leaves

    def _convert(self, copies: Present) -> None:
        """Puts copies in another dtype or layout in place of some leaves, until `_settle`."""
        if copies:
            present = self._present
            self._originals = {**{i: present[i] for i in copies}, **self._originals}
            self._swap({**present, **copies})

    def _wide(self) -> Present:
        # Widening comes first, so that the pending factor does not round to half precision.
        if self._known_wide is not self._present:
            self._convert(arithmetic.widened(self._present, self._grouped()))
        self._settle(narrow=False)
        self._known_wide = self._present
        return self._present

    def _entrywise(self, operation: str, *given: Any) -> Leaves:
        if operation in ("add", "mul") and not isinstance(given[0], Leaves):
            given = given[::-1]
        sources = [x for x in given if isinstance(x, Leaves)]
        wide = [x._wide() if isinstance(x, Leaves) else sources[0]._operand(x) for x in given]
        differentiable = any(x._grouped().differentiable for x in sources)
        differentiable = differentiable or any(map(arithmetic.carries_grad, wide))
        for leaves in sources if differentiable else ():
            if not leaves._grouped().differentiable:  # autograd may save them all the same
                leaves._is_writable = False
                leaves._call.holds += 1
        broadcasts = any(x._is_reshaped for x in sources)
        if operation not in _IN_BULK or broadcasts:
            present = arithmetic.compute_each(operation, wide, broadcasts)
        else:
            present = arithmetic.in_bulk(operation, wide, sources[0]._grouped(), differentiable)
        result = self._like(present)
        result._is_reshaped = broadcasts
        result._is_a_condition = OPERATIONS[operation].is_a_test
        result._known_wide = None if broadcasts else present
        return result

    def _operand(self, given: Any) -> Operand:
        if isinstance(given, Tensor) and not given.dim():
            return given if given.is_floating_point() else widen(given)
        if type(given) is float or isinstance(given, ByLeaf):
            return given
        if isinstance(given, (Real, np.bool_)):
            return float(given)
        present = self._wide()
        if isinstance(given, ByUnit):
            return operands.of_units(given.vector, present, self._grouped())
        if isinstance(given, Tensor):
            return operands.of_vector(given, present, self._grouped(), self._call.scopes)
        return operands.of_tree(given, self._tree, present, self._call.root)

    def _reduced(self, operation: str, per: Scope) -> Number:
        self._call.scopes.add(per)
        self._wide()
        group = self._group_for(per)
        value = reductions.reduce(operation, self._grouped(), per, group)
        return value if group is None else ranks.shared_by(value, [group])

    def _along(self, operation: str, axis: int) -> Leaves:
        self._group_for("leaf")  # which refuses flat shards
        for index, leaf in self._present.items():
            if axis >= leaf.dim():
                raise ValueError(
                    f"{self.name(index)} has no axis {axis}; count from the end, as in axis=-1."
                )
        leaves = self._wide().items()
        result = self._like({i: arithmetic.along(operation, x, axis) for i, x in leaves})
        result._is_reshaped = True
        return result

    def _random(self, distribution: str, seed: Any, step: Any) -> Leaves:
        self._group_for("leaf")  # which refuses flat shards
        for name, value in [("seed", seed), ("step", step)]:
            if not isinstance(value, Tensor):
                integer(name, value, 0)
        leaves = self._wide().items()
        result = self._like({i: noise.like(distribution, x, seed, step, i) for i, x in leaves})
        result._is_reshaped = self._is_reshaped
        return result

    def _give_away(self) -> Present:
        """The wide leaves, in tensors that nothing else holds."""
        present = self._wide()
        if not self._is_fresh:
            return {index: leaf.clone() for index, leaf in present.items()}
        self._is_fresh, self._is_writable, self._must_be_new = False, False, True
        return present

    def _become(self, result: Leaves) -> None:
        """Takes what a rule returned. It is narrowed like these leaves when it is settled."""
        originals = {**self._present, **self._originals}
        present = {i: leaf for i, leaf in result._give_away().items() if i in originals}
        for index, leaf in present.items() if result._is_reshaped else ():
            if leaf.shape != originals[index].shape:
                raise ValueError(
                    f"a rule returned an update of shape {tuple(leaf.shape)} for "
                    f"{self.name(index)}, whose shape is {tuple(originals[index].shape)}; reshape "
                    f"it, or broadcast it by adding zeros()."
                )
        self._replace(present)
        self._factor = None
        unlike = [
            i for i in present if writing.form_of(present[i]) != writing.form_of(originals[i])
        ]
        self._originals = {index: originals[index] for index in unlike}
        self.keep_if_(result._keep)


def _of_the_same_shape(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    result = function(tensor)
    if result.shape != tensor.shape:
        raise ValueError(
            f"the function given to map_ must work entry by entry, but made a tensor of shape "
            f"{tuple(result.shape)} from one of shape {tuple(tensor.shape)}; use map_whole."
        )
    return result
