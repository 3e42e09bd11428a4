"""Tells whether variables, attributes and entries still hold the objects that they did."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping, Sized
from typing import Any

Getter = Callable[[Any, Any], Any]
"""Reads a place, given its holder and its key, as `getattr` and `dict.get` do."""


class Slots:
    """Places that held certain objects, kept in columns so that the loop over them runs in C."""

    def __init__(self) -> None:
        self._columns: dict[Getter, tuple[list[Any], list[Any], list[Any]]] = defaultdict(
            lambda: ([], [], [])
        )
        self._containers: list[Sized] = []
        self._lengths: list[int] = []

    def add(self, get: Getter, holder: Any, key: Any, value: Any) -> None:
        holders, keys, values = self._columns[get]
        holders.append(holder)
        keys.append(key)
        values.append(value)

    def add_length(self, container: Sized) -> None:
        self._containers.append(container)
        self._lengths.append(len(container))

    def add_entries(self, entries: Mapping[Any, Any]) -> None:
        get: Getter = dict.get if isinstance(entries, dict) else operator.getitem
        for key, value in entries.items():
            self.add(get, entries, key, value)

    def are_unchanged(self) -> bool:
        try:
            return list(map(len, self._containers)) == self._lengths and all(
                all(map(operator.is_, map(get, holders, keys), values))
                for get, (holders, keys, values) in self._columns.items()
            )
        except (AttributeError, LookupError, ValueError):  # it has been deleted
            return False
