"""Where a program's fields and moments lie in a nested state."""

from __future__ import annotations

from typing import Any

from gradrail._base.trees import Path, State

_CONTAINERS = {dict, list, tuple}


class StateMap:
    """Reads some fields of a state, and makes a copy of it with other entries.

    Args:
        containers: The length of each container by its path, with parents first.
        read: The paths of the fields.
        written: The paths of the entries that are replaced.
    """

    def __init__(self, containers: dict[Path, int], read: list[Path], written: list[Path]) -> None:
        numbers = {path: number for number, path in enumerate(containers)}
        self._lengths = list(containers.values())
        self._children = [(numbers[path[:-1]], path[-1]) for path in containers if path]
        self._read = [(numbers[path[:-1]], path[-1]) for path in read]
        above = {path[:length] for path in written for length in range(len(path))}
        # Each copy is a new entry of its parent, so children come first.
        copied = sorted(above, key=numbers.__getitem__, reverse=True)
        entries = list(enumerate([*written, *copied]))
        self._copies = [
            (numbers[parent], [(x[-1], k) for k, x in entries if x and x[:-1] == parent])
            for parent in copied
        ]

    def containers_of(self, state: State) -> list[Any] | None:
        """None if the state is of another form."""
        found = [state]
        try:
            for parent, key in self._children:
                found.append(found[parent][key])
        except (LookupError, TypeError):
            return None
        are_plain = _CONTAINERS.issuperset(map(type, found))
        return found if are_plain and list(map(len, found)) == self._lengths else None

    def fields_in(self, containers: list[Any]) -> list[Any]:
        return [containers[number][key] for number, key in self._read]

    def with_entries(self, containers: list[Any], entries: list[Any]) -> State:
        """It extends the list of the entries."""
        for number, changes in self._copies:
            old = containers[number]
            new = old.copy() if type(old) is dict else list(old)
            for key, position in changes:
                new[key] = entries[position]
            entries.append(tuple(new) if type(old) is tuple else new)
        return entries[-1] if self._copies else containers[0]
