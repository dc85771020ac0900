"""The updates on their way through one `update` call."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from gradrail._backends.norm import UNCHANGED, Factor, Norm, Per
from gradrail._backends.per_leaf import Operation, Shrunk
from gradrail._base import trees
from gradrail._base.checks import leaf_fault, real
from gradrail._base.devices import CPU, may_wait_for
from gradrail._base.numbers import Flag, Number, as_flag, as_tensor, constants, detached
from gradrail._base.torch_internals import has_history, is_transformed, needs_grad
from gradrail._base.trees import Tree
from gradrail._tensors import (
    aliasing,
    arithmetic,
    clip_node,
    norms,
    ranks,
    sparse,
    step_node,
    writing,
)
from gradrail._tensors.arithmetic import Operand
from gradrail._tensors.call import Call, Settings
from gradrail._tensors.grouping import Grouping, Present, as_one_group, group

Scope: TypeAlias = Literal["tree", "leaf", "unit"]
_DEFAULTS = Settings()
_REFLECTED = {"add": "__add__", "sub": "__rsub__", "mul": "__mul__", "div": "__rtruediv__"}
_REFLECTED |= {"__rsub__": "__sub__", "__rdiv__": "__truediv__"}


class Leaves:
    """A tree of tensors as one value, whatever its devices, dtypes and ranks.

    A `Rule` gets its gradients, parameters and moments in this form. `len` counts the leaves.

    `+`, `-`, `*` and `/` take a number, a 0-d tensor, a vector with a value for each leaf or other
    `Leaves`, and return new `Leaves`. They compute in float32 at least, on complex entries as pairs
    of reals, and on sparse leaves as if dense. A leaf that is `None` in either operand is `None` in
    the result.

    A method whose name ends in `_` changes this object. Whether that overwrites any tensor is
    decided by `update`'s `inplace`.

    `per` says what one norm covers. With `"leaf"` there is a vector of `len(leaves)` of them, 0 for
    `None`. With `"unit"` the vector has one for each slice along axis 0 of each leaf that is
    present, and a leaf of under two dimensions is one unit.
    """

    # Names that start with `_` are for gradrail's own core. docs/architecture.md explains them.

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
        return constants([leaf is not None for leaf in self._flat()], self._grouped().device) > 0

    def sizes(self) -> Tensor:
        """A vector of each leaf's number of entries, which is 0 for `None`."""
        self._group_for("leaf")  # which refuses flat shards
        sizes = [0] * self._count
        for index, leaf in {**self._elsewhere(), **self._present}.items():
            sizes[index] = leaf.numel()
        return constants(sizes, self._grouped().device)

    def norm(self, per: Scope = "tree", *, detach: bool = False) -> Number:
        """The norm, in the widest float of the device. Nothing overflows on the way to it."""
        return self._shown(self._norm(per, exact=not detach).value)

    def is_finite(self, per: Scope = "tree") -> Flag:
        """Whether no entry is NaN or inf. It shares its pass over the entries with `norm`."""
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
        if not isinstance(condition, Tensor):
            condition = bool(condition)
        elif condition.dim() or condition.dtype != torch.bool:
            raise TypeError(
                "condition must be a bool or a 0-d tensor of one; use .all() or .any()."
            )
        elif self._call.waits or self._branches_on(condition):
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
        self._take(writing.map_entries(self._grouped(), function, inplace), inplace)
        return self

    # Arithmetic

    def zeros(self) -> Leaves:
        """Zeros shaped like these leaves, in float32 at least: a first moment, for `init`."""
        leaves = self._present.items()
        return self._like({i: arithmetic.wide_zeros(x) for i, x in leaves if not leaf_fault(x)})

    def lerp(self, other: Leaves, weight: Number) -> Leaves:
        """`self + weight * (other - self)`, without the difference that could overflow."""
        return self * (1 - weight) + other * weight

    def sqrt(self) -> Leaves:
        """The square root, whose slope at 0 is taken to be 0."""
        return self._compute("sqrt")

    def sign(self) -> Leaves:
        """-1, 0 or 1."""
        return self._compute("sign")

    def map_whole(self, function: Callable[[Tensor], Tensor]) -> Leaves:
        """New leaves from a function of a whole leaf, which gets it dense and in float32 at least.

        It must return a new tensor of that shape and dtype. A sharded leaf is gathered for it.
        """
        self._group_for("leaf")  # which refuses flat shards
        return self._like(arithmetic.map_whole(self._wide(), function))

    def __add__(self, other: Leaves | Operand) -> Leaves:
        return self._compute("add", other)

    def __sub__(self, other: Leaves | Operand) -> Leaves:
        return self._compute("sub", other) if isinstance(other, Leaves) else self + -other

    def __mul__(self, other: Leaves | Operand) -> Leaves:
        return self._compute("mul", other)

    def __truediv__(self, other: Leaves | Operand) -> Leaves:
        return self._compute("div", other)

    def __neg__(self) -> Leaves:
        return self * -1.0

    def __rsub__(self, other: Number) -> Leaves:
        return -self + other

    def __rtruediv__(self, other: Number) -> Leaves:
        return self._compute("reciprocal") * other

    __radd__, __rmul__ = __add__, __mul__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        # torch.compile sends any operator between a tensor and these here, with the tensor first.
        method = _REFLECTED.get(function.__name__)
        if method is None or kwargs or not isinstance(args[0], Tensor):
            return NotImplemented
        return getattr(args[1], method)(args[0])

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
        if per not in ("tree", "leaf", "unit"):
            raise ValueError(f"per must be 'tree', 'leaf' or 'unit', but is {per!r}.")
        if self._originals:
            self._settle()
        if per == "unit":
            self._convert(sparse.made_dense(self._present))
        norm = norms.measure(self._grouped(), per, self._settings.norm_type, self._group_for(per))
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
        own = whole = norm.factor(limit)
        if self._factor is not None:
            # Not the product of the two factors, which could underflow.
            norm = norm.after(self._factor)
            own = norm.factor(limit)
            whole = whole.where(own.clipped, self._factor)
        self._factor = None if whole is UNCHANGED else whole
        if per != "tree":
            self._apply_factor(per)
        return norm, own

    def _shrink_now(self, limit: Number, per: Per, detach: bool) -> tuple[Norm, Factor]:
        """Scales where autograd can see it."""
        self._settle()
        norm, grouping = self._norm_in_memory(per), self._grouped()
        process_group = self._group_for(per)
        if process_group is None and clip_node.serves(grouping, norm):
            factor = norm.factor(float(detached(limit)))
            self._take([clip_node.clip(grouping, norm, factor, limit, detach)], inplace=False)
            return norm, factor
        is_plain = per == "tree" and norm.p == 2 and process_group is None and not detach
        if is_plain and self._settings.backend == "auto" and step_node.serves(grouping):
            clipped = step_node.clip(list(self._present.values()), limit)
            self._replace(dict(zip(self._present, clipped, strict=True)))
            self._must_be_new = False
            return norm, norm.factor(detached(limit))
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
        self._convert(arithmetic.widened(self._present, self._grouped()))
        self._settle(narrow=False)
        return self._present

    def _compute(self, operation: Operation, other: Leaves | Operand | None = None) -> Leaves:
        if isinstance(other, Tensor) and other.dim():
            other = arithmetic.by_leaf(other, self._count)
        present, operand = self._wide(), other._wide() if isinstance(other, Leaves) else other
        both = [self, other] if isinstance(other, Leaves) else [self]
        differentiable = any(x._grouped().differentiable for x in both)
        differentiable = differentiable or arithmetic.carries_grad(other)
        for leaves in both if differentiable else ():
            if not leaves._grouped().differentiable:  # autograd may save them all the same
                leaves._is_writable = False
                leaves._call.holds += 1
        return self._like(
            arithmetic.compute(operation, present, self._grouped(), operand, differentiable)
        )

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
        self._replace(present)
        self._factor = None
        unlike = [
            i for i in present if writing.form_of(present[i]) != writing.form_of(originals[i])
        ]
        self._originals = {index: originals[index] for index in unlike}
        self.keep_if_(result._keep)
