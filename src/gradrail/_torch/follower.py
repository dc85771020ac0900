"""An optimizer's state, which follows what a user does to the groups and to `optimizer.state`."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from gradrail._base.devices import is_host
from gradrail._rule.descent import require_descent
from gradrail._rule.runner import Runner
from gradrail._tensors.stochastic import Rounding
from gradrail._tensors.tensors import Tensors
from gradrail._torch import by_parameter, remainders, template
from gradrail._torch.by_parameter import Filling
from gradrail._torch.estimates import Estimates
from gradrail._torch.evaluation import TRAINING, Evaluation, training_weights_in
from gradrail._torch.followed import Followed
from gradrail._torch.groups import Groups, are_same, as_tree, listed, parameters_of
from gradrail._torch.holder import Holder, first_state
from gradrail._torch.layout import GROUP, OPTIMIZER, ByParameter, starting_with
from gradrail._torch.lineup import Arrangement, Lineup
from gradrail._torch.live_state import LiveState
from gradrail._torch.remainders import Remainders
from gradrail._torch.rounding import with_a_setting

_SHAPE = operator.attrgetter("shape")


class Follower(Holder):
    """After any change it starts a new state, which takes over the tensors of the old.

    Attributes:
        has_stepped: Whether it has been asked for a step since it was made or loaded.
        has_one_host: Whether a distributed checkpoint is to have no copies of the shared entries.
        has_grown: Whether a group has been added that has no state yet.
    """

    def __init__(self, lineup: Lineup) -> None:
        super().__init__(lineup.head)
        self.lineup = lineup
        self.live = LiveState()
        self.evaluation = Evaluation()
        self.estimates = Estimates()
        self.remainders = Remainders()
        self._template: dict[Tensor, int] = {}
        self.has_stepped = False
        self.has_one_host = False
        self.has_grown = False
        self._arrangement: Any = None
        self._foreign_version: Any = None
        self._members: list[Tensor] = []
        self._shown_state: Any = None
        self._is_new = True
        self._seemed_empty = False

    # What a user sees

    def shown(self, groups: Groups) -> dict[Any, Any]:
        """`optimizer.state`, at no cost once it is out."""
        if self.has_grown and not self.layout.is_torchs:
            self.refresh(groups)
        if not self.live.is_out:
            self._keep_shown()
            self.live.is_out = True
        self._seemed_empty = not self.live.entries
        return self.live.entries

    def _after_a_step(self) -> None:
        if self.live.is_out:
            self._keep_shown()
            if self.live.decoded:
                self.live.decoded.follow_a_step()
        elif self._shown_state is not None and self._shown_state is not self.state:
            # The step has replaced some tensors, and the old ones are not to be kept alive.
            self.live.show({}, (), self.live.by_parameter())
            self._shown_state = None

    def _keep_shown(self) -> None:
        """After steps, which may have replaced tensors, or been some parameter's first."""
        is_quiet = self.live.is_out and all(param.grad is None for param in self._unshown)
        if self.state is not self._shown_state or (self._unshown and not is_quiet):
            self.show()

    def show(self, primed: Collection[Tensor] = ()) -> None:
        """Brings `optimizer.state` up to date. The `primed` parameters count as having stepped."""
        found = self.split()
        held = self.live.by_parameter()
        shown = self.layout.shown(found, self.params, held, set(primed))
        keys = {key for own in found.values() for key in own}
        self.live.show(shown, keys, held if self.layout.is_torchs else ())
        self._shown_state = self.state
        self._unshown = self.layout.waiting(found, shown)

    def beside_the_state(self, has_fixed_keys: bool = False) -> ByParameter:
        """The entries that a checkpoint has for some parameters, and `optimizer.state` has not."""
        found = dict(self.evaluation.entries(self.state, self.tree, has_fixed_keys))
        for param, entries in () if has_fixed_keys else self.remainders.waiting.items():
            found[param] = found.get(param, {}) | entries
        return found

    def has_remainders_in_fp16(self) -> bool:
        dtypes = {param: form[1] for param, form in zip(self.params, self._forms, strict=True)}
        is_known = torch.float16 in dtypes.values() and remainders.are_in_fp16(self.split(), dtypes)
        return is_known or (self.remainders.are_in_fp16 and bool(self.remainders.waiting))

    def note_the_template(self) -> None:
        """Remembers a fresh state as it is before a distributed checkpoint is loaded into it."""
        self._template = template.versions_in(self.split()) if self._is_new else {}

    # Following changes

    def _has_changed_unseen(self, groups: Groups) -> bool:
        """Whether there is a change that a kernel, which checks every leaf, would not notice."""
        if self.live.decoded:
            return True
        if self._unchecked and list(map(_SHAPE, self._unchecked)) != self._shapes:
            return True
        return not are_same(listed(groups), self._members) or self.live.has_edits()

    def admit(self, groups: Groups) -> None:
        """Raises if the last group cannot join. Its state is made when it is needed."""
        own = self.lineup.own(groups[-1])
        self.lineup.check(groups[-1])
        (own or self.lineup.options).check(groups[-1])
        params, names = parameters_of(groups[-1:])
        trained = [p if p.requires_grad and not is_lazy(p) else None for p in params]
        try:
            # A start for all the groups would make a loop that adds them quadratic.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                for stage in [self.lineup.head, own.stage] if own else [self.lineup.head]:
                    first_state(Runner(stage), trained, names, None)
            whole = Followed(self.lineup.head, own.stage) if own else self.lineup.head
            require_descent(whole, _as_leaves(trained, names))
        except Exception:  # which may come only of its being out of its place in the tree
            self.refresh(groups)
        else:
            is_usual = any((other is None) == (own is None) for other in self._arrangement.owns)
            if is_usual and not self.estimates.paths:
                self.has_grown = True
            else:  # the first group with an optimizer, or without, may not suit tx
                self.refresh(groups)

    def refresh(self, groups: Groups) -> None:
        """Follows any change to the groups, the parameters or `optimizer.state`."""
        if self.live.decoded:
            self.live.decoded.write_back()
        if self.state is None:
            self._start(groups, {}, Filling())
            self.show()
        elif not self._is_current(groups):
            if not self.live.is_out:
                self._keep_shown()
            given = self._carried(groups)
            edited = given.keys() if self.layout.is_torchs else self.live.edited()
            in_fp16 = self.has_remainders_in_fp16()
            self._start(groups, given, Filling(edited=edited))
            self.remainders.take(given, in_fp16)
            self.evaluation.mark(self.state)
            self.show()

    def load(self, groups: Groups, saved: ByParameter, how: Filling, in_fp16: bool) -> None:
        """Starts from a checkpoint's entries. As in torch, `optimizer.state` is then a new dict."""
        given = {key: own for key, own in saved.items() if key is None or isinstance(key, Tensor)}
        training = training_weights_in(given)
        given = {key: {k: x for k, x in own.items() if k != TRAINING} for key, own in given.items()}
        averaged = {}
        if self.state:
            template.require_filled(given, self._template if self._is_new else {})
            given = dict(template.with_loaded_copies_first(given, self.split()))
            averaged = self.evaluation.still_averaged(self.state, self.tree)
        self._start(groups, given, how)
        self.evaluation.resume(self.state, training, averaged)
        self.remainders = Remainders()
        self.remainders.take(given, in_fp16)
        self._template = {}
        self._foreign_version = None
        self.has_one_host &= self.has_stepped  # a run that rolls back may do so again
        self._is_new = self.has_stepped = False
        self.live = LiveState()
        self.live.entries.update({key: x for key, x in saved.items() if key not in given})
        self.live.entries.update({key: dict(own) for key, own in given.items() if key is not None})
        self.show()

    def _carried(self, groups: Groups) -> ByParameter:
        """The entries in `optimizer.state`. What is not a parameter's own outlives its entry."""
        given: dict[Any, dict[str, Any]] = dict(self.live.by_parameter())
        if not self.live.was_reset():
            held = self.split()
            shared = {param: starting_with(GROUP, own) for param, own in held.items()}
            given |= {param: own | given.get(param, {}) for param, own in shared.items() if own}
            given[None] = held[None]
        if self.layout.is_torchs:
            return given
        # The same keys may mean something else to another optimizer.
        pairs = zip(self._arrangement.owns, self._arrangement.members, strict=True)
        olds = {self.params[index]: own for own, members in pairs for index in members}
        for group, own in zip(groups, map(self.lineup.own, groups), strict=True):
            for param in [x for x in group["params"] if olds.get(x, own) is not own and x in given]:
                stale = starting_with((GROUP, OPTIMIZER), given[param])
                given[param] = {key: x for key, x in given[param].items() if key not in stale}
        return given

    def _start(self, groups: Groups, given: ByParameter, how: Filling) -> None:
        """Starts a state for the groups' parameters, and fills it from another."""
        params, names = parameters_of(groups)
        version = by_parameter.version_in(given)
        arrangement = Arrangement(self.lineup, groups, params, names, self._arrangement)
        arrangement.overrides(groups)
        waits = arrangement.staged[1].is_torchs and not self.has_stepped
        has_entries = [by_parameter.has_own_entries(given.get(param, {})) for param in params]
        active = _awake(params, has_entries, waits)
        stage, leaves = arrangement.staged[0], _as_leaves(active, names)
        require_descent(stage, leaves)
        self.adopt(params, active, names, given, how, staged=arrangement.staged)
        chosen = with_a_setting(stage, leaves) | arrangement.with_a_setting()
        self._rounding = Rounding(~chosen, tuple(self.layout.counts(stage, self.state)))
        self._arrangement = arrangement
        self._members = list(listed(groups))
        self._is_on_host = all(is_host(param.device) for param in params)
        self.has_grown = False
        if version not in (None, self.layout.version):
            self._foreign_version = version
        self._unchecked = _without_moments(self.split())
        self._shapes = list(map(_SHAPE, self._unchecked))
        self.estimates.follow(stage, [own or self.lineup.options for own in arrangement.owns])
        if not how.is_loaded:
            self.estimates.require_unset(groups, self.state)
        self.estimates.show(groups, self.state)

    def _is_current(self, groups: Groups) -> bool:
        if not (are_same(listed(groups), self._members) and self._arrangement.fits(groups)):
            return False
        if self.live.has_edits() or not self.is_for(self.params):
            return False
        has_state = [param is not None for param in self.active]
        if all(has_state):
            return True
        awake = _awake(self.params, has_state, self.layout.is_torchs and not self.has_stepped)
        return are_same([None if x is None or is_lazy(x) else x for x in awake], self.active)


def _as_leaves(active: list[Any], names: list[str] | None) -> Tensors:
    shaped = [None if is_lazy(param) else param for param in active]
    return Tensors.of(as_tree(shaped, names), "params")


def _awake(params: list[Tensor], has_entries: list[bool], waits: bool) -> list[Tensor | None]:
    """The parameters that need a state, and None for the others.

    Args:
        waits: Whether those that require grad need none until some parameter does.
    """
    needs = [own or param.grad is not None for param, own in zip(params, has_entries, strict=True)]
    is_time = not waits or any(needs)
    pairs = zip(params, needs, strict=True)
    return [param if own or (is_time and param.requires_grad) else None for param, own in pairs]


def _without_moments(found: ByParameter) -> list[Tensor]:
    """The parameters that have a state in which a kernel would not notice a change of shape."""

    def is_a_moment(entry: Any, param: Tensor) -> bool:
        return isinstance(entry, Tensor) and entry.dim() > 0 and entry.shape == param.shape

    return [
        param
        for param, entries in found.items()
        if param is not None and entries
        if not any(is_a_moment(entry, param) for entry in entries.values())
    ]
