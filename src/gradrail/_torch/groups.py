"""A torch optimizer's parameter groups, as a tree."""

from __future__ import annotations

import operator
from collections import OrderedDict
from typing import Any, TypeAlias

from torch import Tensor

from gradrail._base.trees import Tree

Groups: TypeAlias = list[dict[str, Any]]


def parameters_of(groups: Groups) -> tuple[list[Tensor], list[str] | None]:
    """The distinct parameters, and their names if each has its own."""
    params = distinct(groups)
    names = {
        id(param): name
        for group in groups
        if "param_names" in group
        for param, name in zip(group["params"], group["param_names"], strict=False)
    }
    is_named = len(set(names.values())) == len(params)
    return params, [names[id(p)] for p in params] if is_named else None


def distinct(groups: Groups) -> list[Tensor]:
    return list({id(p): p for group in groups for p in group["params"]}.values())


def listed(groups: Groups) -> list[Any]:
    """The parameters as the groups list them, perhaps some twice."""
    return groups[0]["params"] if len(groups) == 1 else [p for x in groups for p in x["params"]]


def members_of(groups: Groups, params: list[Tensor]) -> list[list[int]]:
    """For each group, the indices that its parameters have in `params`."""
    indices = {id(param): index for index, param in enumerate(params)}
    return [[indices[id(param)] for param in group["params"]] for group in groups]


def are_same(these: list[Any], those: list[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def as_tree(leaves: list[Any], names: list[str] | None) -> Tree:
    return leaves if names is None else OrderedDict(zip(names, leaves, strict=True))
