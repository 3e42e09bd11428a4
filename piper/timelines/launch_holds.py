"""Finds the communication that was ready, but that NCCL's launch order held behind another."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

ROUNDING = 1e-9
"""Two times that differ by less than this share of them are the same."""


class Launch(NamedTuple):
    """One device's part in one communication."""

    node: str
    meeting: Hashable
    """Equal for the parts that start together."""
    ready: float
    """When its data was made and its lane was free."""


class Hold(NamedTuple):
    """The time just before a communication's start in which all its devices were ready for it."""

    seconds: float
    behind: str
    """The id of the node that one of them had launched earlier, and that was not ready."""


def find_holds(launches: Mapping[int, Sequence[Launch]]) -> dict[tuple[int, str], Hold]:
    """The holds, by device and node. `launches` has each device's in the order of its program."""
    ready: dict[Hashable, float] = defaultdict(float)
    awaited: dict[Hashable, Launch] = {}  # of each meeting: the last to get ready, up to its own
    for program in launches.values():
        latest: Launch | None = None
        for launch in program:
            if latest is None or launch.ready >= latest.ready:
                latest = launch
            ready[launch.meeting] = max(ready[launch.meeting], launch.ready)
            if latest.ready >= awaited.get(launch.meeting, latest).ready:
                awaited[launch.meeting] = latest

    holds = {}
    for device, program in launches.items():
        for launch in program:
            holder = awaited[launch.meeting]
            seconds = holder.ready - ready[launch.meeting]
            if seconds > holder.ready * ROUNDING:
                holds[device, launch.node] = Hold(seconds, holder.node)
    return holds
