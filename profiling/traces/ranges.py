"""The events of Chrome's trace format, and which of them lies around a moment."""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

TraceEvent = Mapping[str, Any]
"""Its `name`, its start `ts` and duration `dur` in microseconds, its thread `tid`, and its `args`."""


def outermost_first(events: Iterable[TraceEvent]) -> list[TraceEvent]:
    """Sorts events by their start, with each before those that lie within it."""
    return sorted(events, key=lambda event: (event["ts"], -event["dur"]))


class Ranges:
    """Events that may nest, for finding the innermost around a moment."""

    def __init__(self, events: Iterable[TraceEvent]) -> None:
        self._events = outermost_first(events)
        self._starts = [event["ts"] for event in self._events]
        self._parents: list[int] = []
        for position, event in enumerate(self._events):
            self._parents.append(self._around(position - 1, event["ts"] + event["dur"]))

    def _around(self, position: int, moment: float) -> int:
        """Goes outwards from an event to the first that lasts until `moment`, or to -1."""
        while (
            position >= 0 and self._events[position]["ts"] + self._events[position]["dur"] < moment
        ):
            position = self._parents[position]
        return position

    def innermost(self, moment: float) -> TraceEvent | None:
        position = self._around(bisect_right(self._starts, moment) - 1, moment)
        return self._events[position] if position >= 0 else None
