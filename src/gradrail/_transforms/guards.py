"""True skips: one mechanism, and two tests of whether a step is fit to apply."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradrail._backends.choice import check_backend
from gradrail._backends.interface import Norm
from gradrail._base import checks
from gradrail._base.numbers import INF, Number, negate, where
from gradrail._base.protocol import GradientTransformation, Pair, State, Tree
from gradrail._base.torch_internals import require
from gradrail._core.chain import Chain, inner_rule
from gradrail._core.conditional import run_if
from gradrail._core.fields import Blanks, Fields, Values, read, written
from gradrail._core.rule import Rule, factory
from gradrail._tensors.inspection import describe_nonfinite
from gradrail._tensors.leaves import Leaves
from gradrail._transforms.window import check_length, mean_and_deviation, record


class Guard(Rule):
    """Runs a rule on the steps that pass a test.

    Args:
        test: Says whether a step with this norm is fit, and returns the fields that changed.
        init: Returns the test's own first fields.
        check: Raises on fields that do not fit, before anything is written.
        norm_type: The p that the test needs. With None, it shares the inner rule's norm.
    """

    def __init__(
        self,
        inner: Pair | None,
        test: Callable[[Norm, Values], tuple[Number, Values]],
        init: Callable[[Blanks], Fields],
        *,
        norm_type: float | None,
        max_consecutive: int | None,
        process_group: Any,
        backend: str,
        check: Callable[[Fields], None] | None = None,
    ) -> None:
        self._check = check
        self._test, self._init, self._backend = test, init, check_backend(backend)
        self._most, self.may_fail = max_consecutive, max_consecutive is not None
        self.norm_type, self.process_group = norm_type, checks.process_group(process_group)
        self._inner: Rule | None = None
        self.is_bare_guard = True
        if inner is not None:
            self._hold(inner_rule(inner, "inner"))

    def _hold(self, inner: Rule) -> None:
        self.wrap(inner)
        self.is_bare_guard = False
        self._inner, self.norm_type = inner, self.norm_type or inner.norm_type
        # A rank that skipped alone would leave the others waiting in the inner rule's collective.
        for rule in inner.walk():
            self.process_group = self.process_group or rule.process_group

    def guarding(self, rest: list[Rule]) -> Rule:
        guard: Any = self.remade()
        guard._hold(Chain(rest))
        return guard

    def init(self, params: Tree) -> State:
        new = Blanks(params)
        counts = {"skipped": new.flag(), "skipped_steps": new.count(), "consecutive": new.count()}
        inner = self._inner.init(params) if self._inner else {}
        return {self.name: {**counts, **self._init(new)}, "inner": inner}

    def check(self, leaves: Leaves, state: State) -> None:
        super().check(leaves, state)
        leaves.bind(self._backend)
        if self._check:
            self._check(state[self.name])
        if self._inner:
            self._inner.check(leaves, state["inner"])

    def reshape(self, leaves: Leaves) -> None:
        if self._inner:
            self._inner.reshape(leaves)

    def shortcut(self, updates: Tree, state: State) -> State | None:
        # An inner rule that takes the norm has made this guard's test if its shortcut goes through.
        passes = self._test is _is_finite and self._backend == "auto" and self.process_group is None
        if not (passes and self._inner and self._inner.norm_type and self.owns(state)):
            return None
        inner = self._inner.shortcut(updates, state["inner"])
        if inner is None:
            return None
        fields = written(state[self.name], {"skipped": False, "consecutive": 0}, True)
        return {self.name: fields, "inner": inner}

    def apply(self, leaves: Leaves, state: State) -> State:
        fields, host = state[self.name], leaves.bind(self._backend).host
        old = read(fields, host)
        fit, new = self._test(leaves.norm(self.norm_type or 2.0, self.process_group), old)
        new["skipped"] = skipped = negate(fit)
        new["skipped_steps"] = old["skipped_steps"] + skipped
        new["consecutive"] = (old["consecutive"] + 1) * skipped
        if self._most is not None:
            self._require_patience(new["consecutive"] <= self._most, leaves)
        inner = run_if(fit, self._inner, leaves, state["inner"])
        return {self.name: written(fields, new, host), "inner": inner}

    def _require_patience(self, patient: Number, leaves: Leaves) -> None:
        message = f"more than max_consecutive={self._most} steps in a row were skipped"
        remedy = "Lower the learning rate, check the data, or raise max_consecutive."
        require(
            patient,
            f"{message}. {remedy}",
            lambda _: RuntimeError(f"{message}: {describe_nonfinite(leaves)}. {remedy}"),
        )


def _is_finite(norm: Norm, state: Values) -> tuple[Number, Values]:
    return norm.finite, {}


@factory
def skip_nonfinite(
    inner: Pair | None = None,
    *,
    max_consecutive: int | None = None,
    process_group: Any = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Skips a step that holds NaN or inf: zero updates, and `inner`'s state bit for bit as it was.

    A run with bad steps equals the run without them. Finite entries are never skipped, however
    large. Without `inner`, it guards everything after it in `gradrail.chain`. Inside
    `torchopt.chain` it cannot reach its neighbours and can only give zeros, on which Adam still
    moves: pass the optimizer as `inner` there.

    Where the host may not look at the gradients, `inner` always runs and its results are selected.
    An `inner` that keeps Python values (radam, adamax, dampened momentum) makes the host wait
    instead, and is refused where that is impossible.

    Metrics: `skipped`, `skipped_steps`, `consecutive`.

    Args:
        inner: What to guard, usually up to and including the optimizer.
        max_consecutive: One more skip in a row than this is a `RuntimeError` that names the
            leaves, or an asynchronous assert on an accelerator. A bad step is never applied.
        process_group: Ranks that hold other leaves. By default, the group that `inner` uses.
        backend: `"auto"`, `"native"`, `"foreach"` or `"per_leaf"`.

    Examples:
        >>> tx = gradrail.skip_nonfinite(torchopt.adam(0.1))
        >>> state = tx.init([torch.zeros(2)])
        >>> tx.update([torch.tensor([1.0, torch.nan])], state)[0]
        [tensor([0., 0.])]
    """
    if max_consecutive is not None:
        max_consecutive = checks.integer("max_consecutive", max_consecutive, 0)
    return Guard(
        inner,
        _is_finite,
        lambda _: {},
        norm_type=None,
        max_consecutive=max_consecutive,
        process_group=process_group,
        backend=backend,
    ).transformation()


@factory
def skip_outliers(
    inner: Pair | None = None,
    *,
    sigmas: float = 6.0,
    window: int = 128,
    process_group: Any = None,
    backend: str = "auto",
) -> GradientTransformation:
    """Skips a step whose global norm is a spike, by the rule of OLMo-core's `SkipStepOptimizer`.

    A spike exceeds the mean of the previous `window` norms by more than `sigmas` sample standard
    deviations. There is none until `window // 2` norms (and at least 2) have been seen. Skipped
    norms are recorded too, so a lasting rise soon counts as normal. Non-finite steps are always
    skipped and never recorded. The skip itself, and `inner`, are as in `skip_nonfinite`.

    Metrics: `norm`, `limit`, `skipped`, `skipped_steps`, `consecutive`.

    Examples:
        >>> tx = gradrail.skip_outliers(window=4)
        >>> state = tx.init([torch.zeros(1)])
        >>> for norm in (1.0, 1.1, 50.0):
        ...     updates, state = tx.update([torch.tensor([norm])], state)
        >>> updates
        [tensor([0.])]
    """
    sigmas, window = checks.real("sigmas", sigmas), checks.integer("window", window, 2)

    def init(new: Blanks) -> Fields:
        memory = {"_norms": new.statistic(window), "_count": new.count()}
        return {"norm": new.metric(), "limit": new.metric(INF), **memory}

    def test(norm: Norm, state: Values) -> tuple[Number, Values]:
        norms, count, value = state["_norms"], state["_count"], norm.value
        mean, deviation = mean_and_deviation(norms, count)
        ready = (count >= max(window // 2, 2)) & (sigmas < INF)
        limit = where(ready, mean + sigmas * deviation, INF)
        norms, count = record(norms, count, value)
        changed = {"norm": value, "limit": limit, "_norms": norms, "_count": count}
        return norm.finite & (value <= limit), changed

    return Guard(
        inner,
        test,
        init,
        norm_type=2.0,
        max_consecutive=None,
        process_group=process_group,
        backend=backend,
        check=lambda state: check_length(state["_norms"], window),
    ).transformation()
