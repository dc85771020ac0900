"""The one stage that serves all of an optimizer's groups, and what they set in it at each step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gradrail._base import trees
from gradrail._combinators.low_precision import Storage
from gradrail._combinators.partition import partition
from gradrail._program.entries import LeafSet, leaf_set
from gradrail._rule.series import Chain
from gradrail._rule.stage import FACTORIES, Stage
from gradrail._rule.transformation import Pair, chain, stage_of, transformation_of
from gradrail._tensors.call import Overrides
from gradrail._tensors.flat_shards import FlatShards
from gradrail._torch import meanings, unheeded
from gradrail._torch.followed import Followed
from gradrail._torch.groups import Groups, as_tree, members_of
from gradrail._torch.layout import GroupsLayout, Layout
from gradrail._torch.meanings import SCHEDULER_KEYS
from gradrail._torch.options import Options, has_a_rate
from gradrail._torch.other_libraries import OF_OUR_CLASSES, Unheeded

_AS_TX_SAYS = Storage(None, None)


class Roster(NamedTuple):
    """All that a stage for some groups depends on.

    Attributes:
        owns: What each group sets in its own optimizer, or None.
        storages: How each group's tensors are stored.
        members: The indices of each group's parameters.
        names: Those of the parameters, if they have any.
        axes: How many each parameter has.
    """

    owns: list[Any]
    storages: list[Storage]
    members: list[list[int]]
    names: list[str] | None
    axes: list[int]


class Lineup:
    """`tx`, and then the optimizer that each group has for itself, if any.

    Attributes:
        options: What a group without an optimizer sets in `tx`.
        watched: The keys beside `lr` that a step depends on.
        keywords: The arguments of the constructor that hold for all groups.
        of_all_groups: Those of them that no user would put in a group.
        share: How the parameters are dealt out among some ranks, if its keywords say so.
    """

    of_all_groups: tuple[str, ...] = ("tx",)
    share: FlatShards | None = None

    def __init__(self, tx: Pair, multipliers: Any = ()) -> None:
        self._multipliers = meanings.checked_multipliers(multipliers)
        self.keywords: dict[str, Any] = {"tx": tx, "multipliers": self._multipliers}
        self.watched = ["optimizer", "multipliers", "differentiable", *SCHEDULER_KEYS]
        self._unheeded: dict[Options, dict[str, Unheeded]] = {}
        self.head = stage_of(tx, "tx")
        self.options = self._watched_options(self.head, self._multipliers)
        self._known: dict[Any, Any] = {}

    def _watched_options(self, stage: Stage, multipliers: Collection[str]) -> Options:
        options = Options(stage, multipliers=multipliers)
        self._watch(options, [*options.defaults, *unheeded.TORCHS_OPTIONS], OF_OUR_CLASSES)
        return options

    def _watch(self, options: Options, heeded: list[str], others: dict[str, Unheeded]) -> None:
        """Notes the keys that a group of some options may set, and those that it may not."""
        known = others | unheeded.keys_of_others(options.stage)
        self._unheeded[options] = {key: x for key, x in known.items() if key not in heeded}
        self.watched = [x for x in dict.fromkeys([*self.watched, *heeded, *known]) if x != "lr"]

    def own(self, group: dict[str, Any]) -> Options | None:
        """What a group sets in its own optimizer. It is the same object while that is the same."""
        given = group.get("optimizer")
        if not is_a_transformation(given):
            return None
        multipliers = self._multipliers_of(group)
        if (id(given), multipliers) not in self._known:
            stage = stage_of(given, "a group's 'optimizer'")
            self._known[id(given), multipliers] = self._watched_options(stage, multipliers), given
        return self._known[id(given), multipliers][0]

    def storage(self, group: dict[str, Any]) -> Storage:
        """How a group asks for its weights and moments to be stored."""
        return _AS_TX_SAYS

    def _multipliers_of(self, group: dict[str, Any]) -> tuple[str, ...]:
        return meanings.checked_multipliers(group.get("multipliers", self._multipliers))

    def defaults(self, groups: Groups) -> dict[str, Any]:
        """Those of `tx` or, if it has no rate, those that all the groups' optimizers have."""
        owns = [own.defaults for own in map(self.own, groups) if own]
        if not owns or self._has_a_rate():
            return dict(self.options.defaults)
        return {key: x for key, x in owns[0].items() if all(key in own for own in owns)}

    def require_shared(self, group: dict[str, Any]) -> None:
        """That a new group does not ask for other `keywords`."""
        if group.get("tx", self.keywords["tx"]) is not self.keywords["tx"]:
            raise ValueError(
                "a parameter group sets 'tx', but all groups share one; give it an 'optimizer'."
            )

    def complete(self, group: dict[str, Any], given: Collection[str]) -> None:
        """Mends the defaults that torch has put in a new group, which had the `given` keys."""
        own = self.own(group)
        if own:
            for key in group.keys() - {*given, "param_names"}:
                del group[key]
            group |= own.defaults | group
        (own or self.options).require_settable({key: group[key] for key in given})

    def check(self, group: dict[str, Any]) -> None:
        """That a step would obey all that a group sets."""
        require_in_place(group)
        if not self.own(group) and self._multipliers_of(group) != self._multipliers:
            raise ValueError(
                "a parameter group sets 'multipliers', but has no 'optimizer' of its own; pass "
                "multipliers= to Optimizer, for all the groups."
            )
        options = self.own(group) or self.options
        unheeded.require_obeyed(options, group)
        unheeded.require_harmless(self._unheeded[options], group)

    def staged(self, roster: Roster) -> tuple[Stage, Layout]:
        """The stage for some groups, and the keys of its state."""
        owns, members = roster.owns, roster.members
        version = meanings.record_of(self.options.meanings)
        if not any(owns):
            return self.options.stage, Layout(version)
        if None in owns and not self._has_a_rate():
            raise ValueError(
                f"parameter group {owns.index(None)} has no 'optimizer' and tx has no rate, so its "
                f"parameters would ascend; give it an 'optimizer'."
            )
        parts = [transformation_of(own.stage) if own else chain() for own in owns]
        head = self.options.stage if None in owns else self.head
        stage = Followed(head, routed(parts, members, roster.names))
        versions = [own and meanings.record_of(own.meanings) for own in owns]
        # The keys are those of `options.stage`, which may have put `tx` first in a chain.
        prefix = "inner/0/" if head is self.options.stage or isinstance(head, Chain) else ""
        return stage, GroupsLayout(version, prefix, prefixes(stage)[-1], members, versions)

    def _has_a_rate(self) -> bool:
        """Whether `tx` may descend by itself, as any stage may unless it says otherwise."""
        stages = [x for x in self.head.walk() if not x.inners and not isinstance(x, Chain)]
        return any(has_a_rate(stage) or stage.may_descend() for stage in stages)


class Arrangement:
    """A lineup for some groups as they are now.

    Attributes:
        owns: What each group sets in its own optimizer.
        members: The indices of each group's parameters.
        staged: The stage and its layout.
        last_read: What `overrides` last returned.
    """

    def __init__(
        self,
        lineup: Lineup,
        groups: Groups,
        params: list[Tensor],
        names: list[str] | None,
        previous: Arrangement | None,
    ) -> None:
        self.lineup = lineup
        self.owns = list(map(lineup.own, groups))
        self.members = members_of(groups, params)
        storages = list(map(lineup.storage, groups))
        axes = [param.ndim for param in params]
        self._roster: Roster = Roster(self.owns, storages, self.members, names, axes)
        is_known = previous is not None and previous._roster == self._roster
        self.staged: tuple[Stage, Layout] = (
            previous.staged if previous and is_known else lineup.staged(self._roster)
        )
        # For each transformation that groups drive: those groups' positions, and their leaves.
        self._driven: dict[Options, tuple[list[int], list[list[int]]]] = {}
        drives_tx = lineup.options if None in self.owns else None
        for position, own in enumerate(self.owns):
            for options in filter(None, [own, drives_tx]):
                positions, members = self._driven.setdefault(options, ([], []))
                positions.append(position)
                members.append(self.members[position])
        stages = [lineup.head, *(own.stage for own in dict.fromkeys(self.owns) if own)]
        uses = Counter(inner for stage in stages for inner in set(stage.walk()))
        self._repeated = {stage for stage, count in uses.items() if count > 1}
        self._rates: list[Any] | None = None
        self._watched: list[str] = []
        self._rest: list[list[Any]] | None = None
        self.last_read: Overrides = {}

    def with_a_setting(self) -> LeafSet:
        """The leaves whose groups say how their weights are rounded."""
        pairs = zip(self._roster.storages, self.members, strict=True)
        return leaf_set({index for storage, own in pairs if storage.weights for index in own})

    def fits(self, groups: Groups) -> bool:
        """Whether the groups still have the same optimizers, given the same list of parameters."""
        sizes = [len(group["params"]) for group in groups]
        is_same = sizes == list(map(len, self.members))
        is_same = is_same and list(map(self.lineup.storage, groups)) == self._roster.storages
        return is_same and list(map(self.lineup.own, groups)) == self.owns

    def overrides(self, groups: Groups) -> Overrides | None:
        """How the groups differ from the defaults just now, or None unless it `fits` them."""
        rates = [group.get("lr") for group in groups]
        if self._rest is None or self._all_but_rates(groups) != self._rest:
            if not self.fits(groups):
                return None
            for group in groups:
                self.lineup.check(group)
            self.last_read = self._read(groups)
            self._watched = [key for key in self.lineup.watched if any(key in x for x in groups)]
            rest = self._all_but_rates(groups)
            # A tensor can change in place and would still seem the same, and so could a list.
            has_tensors = any(isinstance(x, Tensor) for x in trees.flatten(rest))
            copies = [[list(x) if type(x) is list else x for x in own] for own in rest]
            self._rest = None if has_tensors else copies
        elif self._rates is None or rates != self._rates:
            self.last_read = self._read(groups)
        else:
            return self.last_read
        self._rates = None if any(isinstance(x, Tensor) for x in rates) else rates
        return self.last_read

    def _all_but_rates(self, groups: Groups) -> list[list[Any]]:
        """The rest of what a step depends on. Any new key counts, since it may be a watched one."""
        return [[len(x["params"]), *x, *map(x.get, self._watched)] for x in groups]

    def seen_by(self, options: Options, groups: Groups, positions: list[int]) -> Groups:
        """Some groups. One with an optimizer of its own leaves `tx` at its defaults."""
        is_tx = options is self.lineup.options
        return [dict(options.defaults) if is_tx and self.owns[i] else groups[i] for i in positions]

    def _read(self, groups: Groups) -> Overrides:
        found: Overrides = {}
        for options, (positions, members) in self._driven.items():
            found |= options.overrides(self.seen_by(options, groups, positions), members)
        if self._repeated and not self._repeated.isdisjoint(found):
            raise ValueError(
                "a parameter group sets a number in a transformation that is also part of tx, or "
                "of another group's 'optimizer'; call its factory once for each."
            )
        return found


def is_a_transformation(given: Any) -> bool:
    """Whether a group's `"optimizer"` is meant as one. It may also be a label of the user's."""
    is_a_pair = isinstance(given, (tuple, list)) and len(given) == 2 and all(map(callable, given))
    return is_a_pair or (callable(given) and given in FACTORIES.values())


def require_in_place(group: dict[str, Any]) -> None:
    if group.get("differentiable"):
        raise ValueError(
            "a parameter group sets 'differentiable', but Optimizer overwrites its parameters; "
            "use tx.step(..., inplace=False)."
        )


def routed(parts: Sequence[Pair], members: list[list[int]], names: list[str] | None) -> Stage:
    """A partition that gives each part some leaves, by their indices."""
    labels = {index: label for label, own in enumerate(members) for index in own}
    tree = as_tree([labels[index] for index in range(len(labels))], names)
    return stage_of(partition(dict(enumerate(parts)), tree), "partition")


def prefixes(stage: Stage) -> list[str]:
    """What the paths of the entries start with, for each of a stage's members."""
    return ["".join(f"{key}/" for key in path) for path, _ in stage.members()]
