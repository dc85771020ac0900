"""What a rule computes with."""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor

from gradrail._base.checks import real
from gradrail._base.numbers import INF, Flag, Number, as_flag, both, detached, wide_dtype
from gradrail._program.operations import OPERATIONS
from gradrail._program.program import UnfitError
from gradrail._targets.norm import Norm
from gradrail._tensors.examples import clip_examples
from gradrail._tensors.operations import Operations, Scope, checked_flag, checked_scope
from gradrail._tensors.origin import Settings
from gradrail._tensors.presence import Presence
from gradrail._tensors.tensors import Tensors
from gradrail._tensors.value import TreeValue
from gradrail._tensors.wholes import NoLeavesError, checked_job
from gradrail._tracing.traced import Traced

# The norm before a clip, its smallest factor, whether it clipped, and whether all was finite.
Shrunk: TypeAlias = tuple[Tensor, Tensor, Tensor, Tensor]


class Turn:
    """What all the `Leaves` of one call of a rule share.

    Attributes:
        presence: Which leaves take part.
        is_in_doubt: Whether the rule is running although the step may turn out to be withheld.
        decision: Whether the rule has let the step go on.
        has_decided: Whether it has been asked to, by `keep_if_`.
        scopes: Each `per` for which it has been given a vector.
        by_leaf: The vectors that `full` has made for it.
        lazy_rule: Its name, if some of its leaves have only the rows that a sparse gradient lists.
    """

    def __init__(
        self, settings: Settings, presence: Presence | None = None, is_in_doubt: bool = False
    ) -> None:
        self.settings = settings
        self.presence = Presence() if presence is None else presence
        self.is_in_doubt = is_in_doubt
        self.decision: Flag = True
        self.has_decided = False
        self.scopes: set[str] = set()
        self.by_leaf: list[Tensor] = []
        self.lazy_rule: str | None = None

    def require_all_rows(self, use: str) -> None:
        if self.lazy_rule is not None:
            raise not_lazy(self.lazy_rule, f"it {use}")


def not_lazy(name: str, reason: str) -> ValueError:
    return ValueError(
        f"{name} cannot be lazy, since {reason}. Put it before lazy, or use partition to give the "
        f"leaves with sparse gradients an elementwise rule, such as lazy(adam(...))."
    )


class Leaves(Operations):
    """A tree of tensors as one value, whatever its devices, dtypes and ranks.

    A `Rule` gets its gradients, parameters and moments in this form. `len` counts the leaves.

    `+ - * / **`, the comparisons and `& | ~` return new `Leaves`. So do the elementwise methods,
    which are also torch's functions of the same names. The other operand is a number, a 0-d tensor,
    a vector with a value for each leaf or unit, a tree of the same keys, or other `Leaves`. They
    compute in float32 at least, on complex elements as pairs of reals, and on sparse leaves as if
    dense. A truth value is 1 or 0. A leaf that is `None` in any operand is `None` in the result.

    A method whose name ends in `_` gives this object other elements. No method writes to a tensor.

    `per` says what one norm covers. With `"leaf"` there is a vector of `len(leaves)` of them, 0 for
    `None`. With `"unit"` the vector has one for each slice along axis 0 of each leaf that is
    present, and a leaf of under two dimensions is one unit.
    """

    _is_a_test = False

    def __init__(self, value: TreeValue, turn: Turn) -> None:
        self._value = value
        self._turn = turn

    def _with(self, value: TreeValue) -> Leaves:
        return Leaves(value, self._turn)

    # Looking

    def __len__(self) -> int:
        return self._value.count

    def __bool__(self) -> bool:
        if self._is_a_test:
            raise TypeError("a comparison of Leaves holds element by element; use torch.where.")
        return len(self) > 0

    def __iter__(self) -> Iterator[Leaves]:
        error = TypeError if self._value.forms() else NoLeavesError
        raise error("Leaves are one value, and cannot be unpacked; use items().")

    @property
    def device(self) -> torch.device:
        """Where norms and the state are kept: the first device that is not the CPU."""
        return self._value.device

    def items(self) -> ItemsView[int, Tensor]:
        """The index and tensor of each leaf that is not `None`. Do not write to them."""
        return self._value.items()

    def name(self, index: int) -> str:
        """How an error should refer to a leaf, such as `updates['encoder'][0]`."""
        return self._value.name(index)

    def present(self) -> Tensor:
        """A vector that says of each leaf whether it takes part in this step."""
        self._turn.scopes.add("leaf")
        return self._turn.presence.restricted(self._value.present(), self._value)

    def sizes(self) -> Tensor:
        """A vector of each leaf's number of elements, which is 0 for one that takes no part."""
        self._turn.scopes.add("leaf")
        return self._turn.presence.restricted(self._value.sizes(self._turn.settings), self._value)

    def norm(self, per: Scope = "tree", *, detach: bool = False) -> Tensor:
        """The norm, in the widest float of the device. Nothing overflows on the way to it."""
        value = self._norm(per, with_slope=not detach).value
        return value.detach() if detach else value

    def is_finite(self, per: Scope = "tree") -> Tensor:
        """Whether no element is NaN or inf. It shares its pass over the elements with `norm`."""
        return self._norm(per, with_slope=False).finite

    def _norm(self, per: Scope, with_slope: bool) -> Norm:
        source, factor = self._value.before_scaling()
        norm = self._measured(source, per, with_slope)
        return norm if factor is None else norm.after(factor)

    def _measured(self, value: TreeValue, per: Scope, with_slope: bool) -> Norm:
        turn = self._turn
        turn.scopes.add(checked_scope(per))
        masked = turn.presence.masked(value)
        if masked is not value:
            masked.norms = value.masked_norms
        norm = masked.measured(per, turn.settings, with_slope)
        # A withheld step is thrown away, but must not raise or give a NaN slope meanwhile.
        return norm.or_one(as_flag(turn.presence.keep, self.device)) if turn.is_in_doubt else norm

    # Changing

    def shrink_to_(self, limit: Number, per: Scope = "tree", *, detach: bool = False) -> Shrunk:
        """Multiplies by `min(1, limit / norm)`. What holds NaN or inf is left as it is.

        Args:
            limit: Not negative. Unless `per` is `"tree"`, it may be a vector like the norm.
            per: What one norm covers.
            detach: Treat the factor as a constant when differentiating.

        Returns:
            For metrics, all detached: the norm before, the smallest factor, whether it clipped, and
            whether all elements were finite.
        """
        limit = limit if isinstance(limit, Tensor) else real("limit", limit)
        source, earlier = self._value.before_scaling()
        measured = self._measured(source, per, with_slope=not detach)
        norm = measured if earlier is None else measured.after(earlier)
        if detach:
            factor = whole = norm.detach().factor(detached(limit))
            source = source if earlier is None else self._value
        else:
            factor = whole = norm.factor(limit)
            if earlier is not None:  # not the product of the two factors, which could underflow
                whole = measured.factor(limit).where(factor.clipped, earlier)
        self._value = source.scaled(whole, per, self._turn.settings)
        summary: Any
        if per == "tree":
            summary = detached(factor.value), factor.clipped, norm.finite
        else:
            summary = source.summary(norm, factor, per)
        return norm.value.detach(), summary[0], summary[1], summary[2]

    def shrink_examples_to_(self, limit: Number, reduce: str | None) -> tuple[Any, Tensor, Tensor]:
        """Does the work of `clip_per_example`, in an unfused rule that has a `batch_axis`.

        Returns:
            The smallest factor and, for each example, whether it clipped and whether it was finite.
        """
        if not isinstance(self._value, Tensors):
            raise UnfitError("it goes by example")
        backend = self._turn.settings.backend
        self._value, scale, clipped, finite = clip_examples(self._value, limit, reduce, backend)
        return scale, clipped, finite

    def clamp_(self, low: Number, high: Number) -> Tensor:
        """Clamps to bounds that are rounded inward, and says whether any element was outside."""
        before = self._value.rounded()
        self._value, outside = before.clamped(low, high)
        if self._turn.presence.exceptions:
            outside = ((self._with(before) < self) | (self._with(before) > self)).max() > 0
        return as_flag(outside, self.device)

    def map_(self, function: Callable[[Tensor], Tensor]) -> Leaves:
        """Applies an elementwise function that returns a new tensor of the same dtype.

        It sees only the stored elements of a sparse leaf. Returns this object.
        """

        def on_entries(entries: Any) -> Any:
            is_traced = isinstance(entries, TreeValue)
            return value_of(function(self._with(entries))) if is_traced else function(entries)  # type: ignore[arg-type]

        self._value = self._value.mapped(on_entries)
        return self

    def keep_if_(self, condition: Flag) -> None:
        """Skips this step unless `condition` holds, whichever `Leaves` the rule then returns.

        Every later stage of the chain keeps its state, and the updates are zeros.
        """
        self._turn.decision = both(self._turn.decision, checked_flag(condition))
        self._turn.has_decided = True

    # Arithmetic

    def zeros(self) -> Leaves:
        """Zeros shaped like these leaves, in float32 at least: a first moment, for `init`."""
        return self._with(self._value.zeros())

    def full(self, value: float) -> Tensor:
        """A vector with `value` for each leaf. As a first state, it follows the leaves.

        `init` must return it as it is. It holds bools, ints or floats, as `value` is.
        """
        if not isinstance(value, (int, float)):
            raise TypeError(f"value must be a number or a bool, not {type(value).__name__}.")
        dtype = wide_dtype(self.device) if isinstance(value, float) else None
        vector = torch.full((len(self),), value, dtype=dtype, device=self.device)
        self._turn.scopes.add("leaf")
        self._turn.by_leaf.append(vector)
        return vector

    def map_whole(
        self,
        function: Callable[..., Any],
        *others: Leaves | Tensor | float,
        stacked: bool = False,
        may_raise: bool = True,
        due_in: Tensor | None = None,
        otherwise: Leaves | tuple[Leaves, ...] | None = None,
    ) -> Any:
        """New `Leaves` from a function of a whole leaf, and of that leaf in each of the `others`.

        It gets them dense and in float32 at least, and must not write to them. A sharded leaf is
        gathered for it. It returns a tensor, or a tuple of them for a tuple of `Leaves`. They may
        have any shape, but in the end the updates must have the gradients', and a moment the shape
        that `init` gave it.

        Args:
            function: Takes one tensor for these leaves, and one for each of the `others`.
            others: `Leaves`, or a scalar or a vector with one for each leaf. Of those the
                function gets the leaf's own value as a 0-d tensor.
            stacked: Give it leaves of one shape together, along a new axis 0. It must treat each
                alone, and its results must have the shapes of its first arguments. That is quicker
                for many small leaves, and one that FSDP2 has sharded is gathered on a single rank,
                so that the ranks share the work. A rank that gets none passes empty stacks.
            may_raise: False promises that it does not fail. A fused rule then
                [streams](write-your-own.md#an-optimizer-with-matrices).
            due_in: For [periodic work](write-your-own.md#periodic-work): how many steps remain
                until the function is due, for all the leaves or for each. It is called only where
                that is 0 or less. From one step to the next it may fall by at most 1.
            otherwise: With `due_in`, the results for the leaves that are not due.
        """
        turn = self._turn
        turn.require_all_rows("uses map_whole")
        job, given = checked_job(self, function, others, stacked, may_raise, due_in, otherwise)

        def operand(x: Any) -> Any:
            return x._value if isinstance(x, Leaves) else x

        first, *rest = map(operand, given)
        if not isinstance(first, Tensors):  # which have been made harmless before the rule began
            first, *rest = (_harmless(x, turn) for x in [first, *rest])
        job = job._replace(otherwise=list(map(operand, job.otherwise)))
        found, are_several = first.map_whole(job, rest, turn.settings)
        is_a_tuple = are_several if otherwise is None else not isinstance(otherwise, Leaves)
        return tuple(map(self._with, found)) if is_a_tuple else self._with(found[0])

    def _elementwise(self, operation: str, *operands: Any) -> Leaves:
        given = [x._value if isinstance(x, Leaves) else x for x in operands]
        model = next((x._value for x in operands if isinstance(x, Leaves)), self._value)
        result = self._with(model.elementwise(operation, given, self._turn.scopes))
        result._is_a_test = OPERATIONS[operation].is_a_test
        return result

    def _reduced(self, operation: str, per: Scope) -> Tensor:
        turn = self._turn
        turn.scopes.add(per)
        presence = turn.presence

        def reduced(value: TreeValue, how: str, filler: float = 0.0) -> Tensor:
            return presence.masked(value, filler).reduced(how, per, turn.settings)

        if operation == "sum" or not presence.exceptions:
            result = reduced(self._value, operation)
        else:
            sizes = reduced(value_of(self.zeros() + 1.0), "sum")
            if operation == "mean":
                result = reduced(self._value, "sum") / sizes.clamp(min=1)
            else:
                result = torch.where(sizes > 0, reduced(self._value, "max", -INF), 0.0)
        return (
            torch.where(as_flag(presence.keep, self.device), result, 1.0)
            if turn.is_in_doubt
            else result
        )

    def _along(self, operation: str, axis: int) -> Leaves:
        self._turn.require_all_rows("reduces along an axis")
        return self._with(self._value.along(operation, axis, self._turn.settings))

    def _random(self, distribution: str, seed: Any, step: Any) -> Leaves:
        return self._with(self._value.random(distribution, seed, step, self._turn.settings))


def _harmless(value: Any, turn: Turn) -> Any:
    """With ones for a leaf that may be withheld, if it could hold the NaN of a bad gradient."""
    if not (isinstance(value, Traced) and value.follows_the_gradients()):
        return value
    return turn.presence.masked(value, 1.0, wholly=turn.is_in_doubt)


def value_of(leaves: Leaves) -> Any:
    """The `TreeValue` that some `Leaves` hold just now."""
    return leaves._value


def mark_units(leaves: Leaves) -> None:
    """Notes that a vector for the units will come as a `ByUnit`, as it does from a recording."""
    leaves._turn.scopes.add("marked")
