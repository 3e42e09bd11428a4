"""Why a step took as long as it did: what each wait was a wait for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from piper.costs.symmetry import Sites
from piper.graph import Graph, ir_of
from piper.plan import programs_of
from piper.simulation.event_graph import EventGraph
from piper.timelines.tracks import Row

if TYPE_CHECKING:
    from piper.plan import Plan
    from piper.timelines.timeline import Timeline

ELSEWHERE, OVERHEAD = "other devices", "overhead"
HELD = "held behind "
"""With a kind of communication after it: the cause of a wait for a launch that one of those held."""


class Gap(NamedTuple):
    """A time in which the devices of one row compute nothing. `device` is the first of them."""

    device: int
    cause: str
    start: float
    end: float
    behind: str = ""
    """If it is a wait for a launch that was held: the id of the node that held it."""


class Findings(NamedTuple):
    """What a timeline learns from its plan, and keeps when it leaves that behind."""

    gaps: Sequence[Gap]
    path: Sequence[tuple[int, str]] | None = None
    """The critical path's devices and nodes."""
    shapes: Mapping[str, str] = {}
    """By node: those of its values."""
    pairs: Mapping[str, str] = {}
    """By node: equal for the members of one `together`."""
    mfu: float | None = None


def explain(timeline: "Timeline", plan: "Plan") -> Findings:
    laid, pairs = _Overlay(timeline, plan), ir_of(plan.graph).dag.constraints.pairs
    path = list(laid.critical_path())[::-1]
    return Findings(_joined(laid.gaps()), path, _shapes(plan.graph), pairs, timeline.mfu)


def guess(timeline: "Timeline") -> Findings:
    """With no plan, a gap goes to the communication that is then under way on the same device."""
    step_time = timeline.step_time
    return Findings(_joined(gap for row in timeline._rows for gap in _beside(row, step_time)))


def _beside(row: Row, step_time: float) -> Iterator[Gap]:
    moments = np.unique(np.concatenate([[0.0, step_time], row.start, row.end]))
    starts, ends = moments[:-1], moments[1:]
    kinds = sorted(set(row.kinds.tolist()) - {"compute", "update"}, key=lambda k: (k != "copy", k))
    causes = np.zeros(len(starts), dtype=int)
    for number, chosen in enumerate([*([kind] for kind in kinds), ["compute", "update"]], 1):
        begun, ended = (np.searchsorted(each, starts, "right") for each in row.during(*chosen))
        causes[begun > ended] = number
    names = [OVERHEAD, *kinds]
    for cause, start, end in zip(causes.tolist(), starts.tolist(), ends.tolist(), strict=True):
        if cause < len(names):
            yield Gap(row.devices[0], names[cause], start, end)


def _joined(gaps: Iterator[Gap]) -> list[Gap]:
    joined: list[Gap] = []
    for gap in gaps:
        if joined and _continues(joined[-1], gap):
            joined[-1] = joined[-1]._replace(end=gap.end)
        else:
            joined.append(gap)
    return joined


def _continues(first: Gap, second: Gap) -> bool:
    is_alike = (first.cause, first.behind) == (second.cause, second.behind)
    return is_alike and first.device == second.device and first.end == second.start


def _shapes(graph: Graph) -> dict[str, str]:
    """As in the example batch."""
    trace = ir_of(graph).trace

    def listed(values: Sequence[int]) -> str:
        return ", ".join(str(trace.values[value]) for value in values)

    regions = [f"({listed(each.inputs)}) -> ({listed(each.outputs)})" for each in trace.regions]
    found = {}
    for id, action in ir_of(graph).dag.actions.items():
        if array := action.array or (action.like and trace.values[action.like.value]):
            found[id] = str(array)
        elif action.node.region is not None and not action.node.communicates:
            found[id] = regions[action.node.region]
    return found


class _Overlay:
    """Lays a timeline, predicted or actual, over the network of its plan."""

    def __init__(self, timeline: "Timeline", plan: "Plan") -> None:
        self._sites = sites = Sites(plan.graph, timeline._topology)
        self._network = EventGraph(
            plan.graph, programs_of(plan), sites, timeline._origin.host_computes
        )
        self._rows = [timeline._row_of[devices[0]] for devices in sites.classes]
        self._step_time, self._graph, self._hold = timeline.step_time, plan.graph, timeline._hold
        vertices = self._network.vertices
        times: dict[int, tuple[float, float]] = {}
        self._shown_on: dict[int, int] = {}
        for number, shown in enumerate(self._network.shown):
            for showing in shown:
                last, (start, end) = showing.last, self._rows[number].times[showing.node.id]
                if last not in times or end > times[last][1]:
                    times[last], self._shown_on[last] = (start, end), number
        self._times = times
        # A join passes on the last of what it needs, so that only nodes are ever blamed.
        self._latest: list[int | None] = []
        self._blocker: list[int | None] = []
        for at, vertex in enumerate(vertices):
            needs = vertices[vertex.needs[0]].needs if vertex.role == "arrive" else vertex.needs
            nodes = [each for need in needs if (each := self._latest[need]) is not None]
            self._blocker.append(max(nodes, key=self._rank, default=None))
            self._latest.append(at if at in times else self._blocker[at])
        self._last = max(times, key=self._rank)

    def _rank(self, at: int) -> tuple[float, int]:
        return self._times[at][1], at

    def _chain(self, at: int | None) -> Iterator[int]:
        """A vertex, the one that it waited for, and so on back to the start."""
        while at is not None:
            yield at
            at = self._blocker[at]

    def critical_path(self) -> Iterator[tuple[int, str]]:
        """Backwards: a device, and a node's id."""
        for at in self._chain(self._last):
            node = self._network.vertices[at].node
            assert node
            yield self._sites.classes[self._shown_on[at]][0], node.id

    def gaps(self) -> Iterator[Gap]:
        """Each gap in a device's compute goes to whatever was then under way on the way to its end."""
        for row, shown in dict(zip(self._rows, self._network.shown, strict=True)).items():
            since = 0.0
            kernels = [each.last for each in shown if not each.node.communicates]
            gaps = [(self._blocker[at], *self._times[at]) for at in kernels]
            for awaited, until, end in (*gaps, (self._last, self._step_time, self._step_time)):
                yield from reversed(list(self._blame(row.devices[0], awaited, since, until)))
                since = max(since, end)

    def _blame(self, device: int, awaited: int | None, since: float, until: float) -> Iterator[Gap]:
        """The parts of one gap, from its end backwards."""
        for at in self._chain(awaited):
            if until <= since:
                return
            start, end = (min(until, max(since, each)) for each in self._times[at])
            node = self._network.vertices[at].node
            assert node
            if end < until:
                yield Gap(device, OVERHEAD, end, until)
            if start < end:
                yield Gap(device, node.kind if node.communicates else ELSEWHERE, start, end)
            until = start
            if hold := self._hold(self._sites.classes[self._shown_on[at]][0], node.id):
                ready = max(since, self._times[at][0] - hold.seconds)
                if ready < until:
                    cause = HELD + self._graph[hold.behind].kind
                    yield Gap(device, cause, ready, until, hold.behind)
                    until = ready
        if since < until:
            yield Gap(device, OVERHEAD, since, until)
