"""The chain behind one of torch's classes, which is made from the options of its groups."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from gradrail._base import checks
from gradrail._combinators.low_precision import Storage, check_settings, stored_by_leaf
from gradrail._program.entries import ALL, LeafSet, leaf_set
from gradrail._rule.stage import Stage
from gradrail._rule.transformation import (
    GradientTransformation,
    Pair,
    chain,
    stage_of,
    transformation_of,
)
from gradrail._state.entries import entries_of
from gradrail._tensors.flat_shards import FlatShards
from gradrail._torch import unheeded
from gradrail._torch.followed import Followed
from gradrail._torch.layout import Layout
from gradrail._torch.lineup import (
    Lineup,
    Roster,
    is_a_transformation,
    prefixes,
    require_in_place,
    routed,
)
from gradrail._torch.options import Options
from gradrail._torch.rounding import counts_of_rates
from gradrail._transforms.averaging import average_params
from gradrail._transforms.global_norm import clip_by_global_norm
from gradrail._transforms.guards import skip_nonfinite
from gradrail._transforms.moments import count_steps
from gradrail.optim._layout import AVERAGE, BEFORE, COUNTS, Lodging, TorchLayout

Group: TypeAlias = dict[str, Any]

# Stands in for a tensor, which is read at every step anyway. It is in every option's range.
_ANY_NUMBER = 0.5
# The keywords that a group may repeat, but not change.
_SHARED = "max_grad_norm", "skip_nonfinite", "average"


class Form(NamedTuple):
    """What a group's options come to. Groups whose forms are equal share one set of rules.

    Attributes:
        factory: The optimizer.
        numbers: The options that it takes as hyperparameters, whose values may change.
        switches: Its other arguments, which decide what the rules are.
        keys: By the name of each field that the rules keep for a parameter, torch's key for it.
            One that the leaves share stands with each of them.
        part_for: If the optimizer is a partition by the leaves' number of axes, it gives the label
            and the `keys` for such a number.
    """

    factory: Callable[..., GradientTransformation]
    numbers: tuple[str, ...]
    switches: Mapping[str, Any]
    keys: Mapping[str, str]
    part_for: Callable[[int], tuple[str, Mapping[str, str]]] | None = None


def is_on(amount: Any) -> bool:
    """Whether a number is not 0. A tensor on a device is not asked."""
    return bool(checks.known_now(amount) != 0)


class TorchLineup(Lineup):
    """The guard, the clip, `before`, each group's optimizer, and then the average.

    Args:
        form_of: Says what a group's options come to, and raises if it cannot be served. It finds
            the constructor's `process_group` among them.
        options: The keys of the groups that `form_of` reads.
    """

    of_all_groups = "max_grad_norm", "skip_nonfinite", "before", "process_group", "average"

    def __init__(
        self, form_of: Callable[[Group], Form], options: Sequence[str], keywords: dict[str, Any]
    ) -> None:
        limit = keywords["max_grad_norm"]
        before = keywords["before"]
        group = checks.process_group(keywords["process_group"])
        check_settings(keywords["weights"], keywords["moments"])
        own: list[Pair] = []
        if checks.flag("skip_nonfinite", keywords["skip_nonfinite"]):
            own.append(skip_nonfinite(process_group=group))
        if limit is not None:
            own.append(clip_by_global_norm(_checked_limit(limit), process_group=group))
        self._count_of_own = len(own)
        if before is not None:
            own.append(transformation_of(stage_of(before, "before")))
        if before is not None and group is not None:  # so that its rules span the group too
            self.share = FlatShards(is_split=True, group=group, are_whole=True)
        super().__init__(chain(*own))
        self.keywords = keywords
        decay = keywords["average"]
        self._average = (
            None
            if decay is None
            else stage_of(average_params(checks.real("average", decay, 0, 1)), "average")
        )
        self.watched = [*options, "differentiable", *_SHARED, *Storage._fields]
        self._heeded = list(options)
        self._form_of = form_of
        self._forms: dict[Options, Form] = {}
        self._stages: dict[Any, Followed] = {}

    def own(self, group: Group) -> Options:
        form = self._form_of({**group, "process_group": self.keywords["process_group"]})
        for options, known in self._forms.items():
            if known == form:
                return options
        numbers = {name: _plain(group[name]) for name in form.numbers if name in group}
        tx = form.factory(**numbers, **form.switches)
        if form.keys and not _counts_steps(tx):
            tx = chain(tx, count_steps())
        options = Options(stage_of(tx, "tx"), form.numbers)
        self._forms[options] = form
        self._watch(options, [*self._heeded, *form.numbers], {})
        return options

    def storage(self, group: Group) -> Storage:
        storage = Storage(*(group.get(key, self.keywords[key]) for key in Storage._fields))
        check_settings(*storage)
        return storage

    def require_shared(self, group: Group) -> None:
        for key in ("before", "process_group"):
            if group.get(key, self.keywords[key]) is not self.keywords[key]:
                raise _not_shared(key)

    def complete(self, group: Group, given: Collection[str]) -> None:
        """torch's defaults are the right ones."""

    def check(self, group: Group) -> None:
        require_in_place(group)
        self.storage(group)
        unheeded.require_harmless(self._unheeded[self.own(group)], group)
        if is_a_transformation(group.get("optimizer")):
            raise ValueError("only in a gradrail.Optimizer can a group have an 'optimizer'.")
        for key in _SHARED:
            given = group.get(key, self.keywords[key])
            if given is not self.keywords[key] and given != self.keywords[key]:
                raise _not_shared(key)

    def staged(self, roster: Roster) -> tuple[Stage, Layout]:
        parts: dict[Options, list[int]] = {own: [] for own in roster.owns}
        storages: dict[Options, dict[Storage, LeafSet]] = {own: {} for own in parts}
        for own, storage, indices in zip(roster.owns, roster.storages, roster.members, strict=True):
            parts[own] += indices
            storages[own][storage] = storages[own].get(storage, 0) | leaf_set(set(indices))
        storages = {own: x if len(x) > 1 else dict.fromkeys(x, ALL) for own, x in storages.items()}
        optimizers = [stored_by_leaf(own.stage, storages[own]) for own in parts]
        if len(parts) == 1:
            (own,) = parts
            # With the same stage, the programs that have been traced go on serving.
            key = own, *storages[own].items()
            stage = self._stages.setdefault(key, self._around(optimizers[0]))
            homes = {own: ""}
        else:
            routing = routed([*map(transformation_of, optimizers)], [*parts.values()], roster.names)
            stage = self._around(routing)
            home = prefixes(stage)[len(self.head.members())]
            homes = {own: f"{home}inner/{i}/" for i, own in enumerate(parts)}
        part_of = {index: own for own, indices in parts.items() for index in indices}
        forms = [self._forms[part_of[index]] for index in range(len(part_of))]
        lodgings = [
            Lodging(homes[part_of[index]], *form.part_for(roster.axes[index]))
            if form.part_for
            else Lodging(homes[part_of[index]], "", form.keys)
            for index, form in enumerate(forms)
        ]
        return stage, TorchLayout(self._prefixes(stage), lodgings, counts_of_rates(stage)[-1])

    def _around(self, optimizers: Stage) -> Followed:
        return Followed(
            self.head, Followed(optimizers, self._average) if self._average else optimizers
        )

    def _prefixes(self, stage: Stage) -> dict[str, str | None]:
        count_of_before = len(self.head.members()) - self._count_of_own
        keys = [""] * self._count_of_own + [f"{BEFORE}inner/{i}/" for i in range(count_of_before)]
        paths = prefixes(stage)
        found = dict.fromkeys(["", *paths]) | dict(zip(paths, keys, strict=False))
        return found | ({paths[-1]: AVERAGE} if self._average else {})


def _counts_steps(tx: GradientTransformation) -> bool:
    paths = entries_of(tx.init([]))
    return any(path.endswith(COUNTS) for path in paths)


def _checked_limit(limit: Any) -> Any:
    """Trainers take 0 to mean no clip, but a clip to 0 would stop all learning."""
    is_a_number = not (isinstance(limit, Tensor) or callable(limit))
    if is_a_number and checks.real("max_grad_norm", limit) == 0:
        raise ValueError("max_grad_norm must be above 0; for no clip, pass None.")
    return limit


def _plain(value: Any) -> Any:
    if isinstance(value, Tensor):
        return (_ANY_NUMBER,) * value.numel() if value.numel() > 1 else _ANY_NUMBER
    if callable(value):
        raise TypeError("a group's options must be numbers or tensors; use an LR scheduler.")
    is_a_row = isinstance(value, Sequence) and not isinstance(value, str)
    return tuple(map(_plain, value)) if is_a_row else value


def _not_shared(key: str) -> ValueError:
    return ValueError(
        f"a parameter group sets {key!r}, which holds for all the groups together; pass it to the "
        f"optimizer's constructor, and leave it out of the groups."
    )
