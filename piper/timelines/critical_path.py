"""Why a step took as long as it did: what each wait was a wait for."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from piper.costs.symmetry import Sites
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.ops import CommOp
from piper.ir.regions import RegionGraph
from piper.plan import Plan, programs_of
from piper.simulation.event_graph import EventGraph, Showing, Vertex
from piper.timelines.launch_holds import Hold
from piper.timelines.tracks import ByRow, Row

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
    of_weights: bool | None = None
    """If it is a wait for communication: True if that carries weights or their gradients, and False
    if activations."""


class Analysis(NamedTuple):
    """What a timeline learns from its plan, and keeps when it leaves that behind."""

    gaps: Sequence[Gap]
    path: Sequence[tuple[int, str]] | None = None
    """The critical path's devices and nodes."""
    shapes: Mapping[str, str] = {}
    """By node: the shapes of its values."""
    pairs: Mapping[str, str] = {}
    """By node: a label that is equal for the members of one `together`."""
    mfu: float | None = None


def explain(
    plan: Plan,
    row_of: Mapping[int, Row],
    holds: Mapping[tuple[int, str], Hold],
    host_computes: bool,
    step_time: float,
) -> Analysis:
    """The gaps and the critical path of a step, by what its plan says waits for what."""
    overlay = _Overlay(plan, row_of, holds, host_computes)
    return Analysis(
        _joined(overlay.gaps(step_time)),
        list(overlay.critical_path())[::-1],
        _shapes(plan.graph),
        ir_of(plan.graph).dag.constraints.pairs,
    )


def guess(rows: Sequence[Row], step_time: float) -> Analysis:
    """The gaps of a step with no plan: each goes to the communication that is then under way."""
    return Analysis(_joined(gap for row in rows for gap in _guessed_gaps(row, step_time)))


def _guessed_gaps(row: Row, step_time: float) -> Iterator[Gap]:
    """Where several kinds are under way, the last by name is the cause. A copy yields to all."""
    moments = np.unique(np.concatenate([[0.0, step_time], row.start, row.end]))
    starts, ends = moments[:-1], moments[1:]

    def under_way(*kinds: str) -> NDArray[np.bool_]:
        begun, ended = (np.searchsorted(times, starts, "right") for times in row.during(*kinds))
        return begun > ended

    causes = np.full(len(starts), OVERHEAD, dtype=object)
    communication = set(row.kinds.tolist()) - {"compute", "update"}
    for kind in sorted(communication, key=lambda kind: (kind != "copy", kind)):
        causes[under_way(kind)] = kind
    idle = ~under_way("compute", "update")
    for cause, start, end in zip(
        causes[idle], starts[idle].tolist(), ends[idle].tolist(), strict=True
    ):
        yield Gap(row.devices[0], cause, start, end)


def _joined(gaps: Iterator[Gap]) -> list[Gap]:
    joined: list[Gap] = []
    for gap in gaps:
        if joined and _continues(joined[-1], gap):
            joined[-1] = joined[-1]._replace(end=gap.end)
        else:
            joined.append(gap)
    return joined


def _continues(first: Gap, second: Gap) -> bool:
    return (
        first.end == second.start and first._replace(start=second.start, end=second.end) == second
    )


def _carries_weights(node: Node) -> bool | None:
    """None for what belongs to no weight and no microbatch, such as the gradient's norm."""
    if node.weights:
        return True
    return None if node.microbatch is None else False


def _shapes(graph: Graph) -> dict[str, str]:
    """By node: the shapes of what it takes and gives, for the example batch."""
    ir = ir_of(graph)

    def listed(trace: RegionGraph, values: Sequence[int]) -> str:
        return ", ".join(str(trace.values[value]) for value in values)

    regions = {
        key: [f"({listed(trace, r.inputs)}) -> ({listed(trace, r.outputs)})" for r in trace.regions]
        for key, trace in {id(each): each for each in ir.traces}.items()
    }
    shapes = {}
    for node_id, op in ir.dag.ops.items():
        trace = ir.traces[op.node.microbatch or 0]
        if isinstance(op, CommOp) and op.like:
            shapes[node_id] = str(trace.values[op.like.value])
        elif op.node.region is not None and not op.node.communicates:
            shapes[node_id] = regions[id(trace)][op.node.region]
    return shapes


class _Observed(NamedTuple):
    """The node that ends with some vertex, as it ran on the device where it ended last."""

    node: Node
    device: int
    start: float
    end: float


class _Overlay:
    """A timeline, predicted or actual, laid over the event graph of its plan.

    Vertices go by their numbers in that graph.
    """

    def __init__(
        self,
        plan: Plan,
        row_of: Mapping[int, Row],
        holds: Mapping[tuple[int, str], Hold],
        host_computes: bool,
    ) -> None:
        sites = Sites(plan.graph, ByRow(row_of))
        event_graph = EventGraph(plan.graph, programs_of(plan), sites, host_computes)
        self._graph, self._row_of, self._holds = plan.graph, row_of, holds
        self._shown: dict[Row, list[Showing]] = {}
        self._observed: dict[int, _Observed] = {}
        for (device, *_), shown in zip(sites.classes, event_graph.shown, strict=True):
            self._shown[row_of[device]] = shown
            for showing in shown:
                start, end = row_of[device].times[showing.node.id]
                known = self._observed.get(showing.last)
                if known is None or end > known.end:
                    self._observed[showing.last] = _Observed(showing.node, device, start, end)
        self._blocker = self._find_blockers(event_graph.vertices)
        self._last = max(self._observed, key=self._by_end)

    def _by_end(self, vertex: int) -> tuple[float, int]:
        return self._observed[vertex].end, vertex

    def _find_blockers(self, vertices: Sequence[Vertex]) -> list[int | None]:
        """For each vertex: the last to end of the nodes that it waited for.

        A join passes on its own blocker, so that only nodes are ever blamed.
        """
        blockers: list[int | None] = []
        passed_on: list[int | None] = []
        for number, vertex in enumerate(vertices):
            needs = vertices[vertex.needs[0]].needs if vertex.role == "arrive" else vertex.needs
            awaited = [each for each in map(passed_on.__getitem__, needs) if each is not None]
            blockers.append(max(awaited, key=self._by_end, default=None))
            passed_on.append(number if number in self._observed else blockers[number])
        return blockers

    def _chain(self, vertex: int | None) -> Iterator[_Observed]:
        """A vertex's node, the one that it waited for, and so on back to the start."""
        while vertex is not None:
            yield self._observed[vertex]
            vertex = self._blocker[vertex]

    def critical_path(self) -> Iterator[tuple[int, str]]:
        """Backwards: a device, and a node's id."""
        return ((observed.device, observed.node.id) for observed in self._chain(self._last))

    def gaps(self, step_time: float) -> Iterator[Gap]:
        """The gaps in compute, each blamed on whatever was then under way on the way to its end."""
        for row, shown in self._shown.items():
            device, since = row.devices[0], 0.0
            for vertex in (showing.last for showing in shown if not showing.node.communicates):
                kernel = self._observed[vertex]
                parts = list(self._blame(device, self._blocker[vertex], since, kernel.start))
                yield from reversed(parts)
                since = max(since, kernel.end)
            yield from reversed(list(self._blame(device, self._last, since, step_time)))

    def _blame(self, device: int, awaited: int | None, since: float, until: float) -> Iterator[Gap]:
        """The parts of one gap, from its end backwards."""
        for observed in self._chain(awaited):
            if until <= since:
                return
            node = observed.node
            start, end = (min(until, max(since, time)) for time in (observed.start, observed.end))
            if end < until:
                yield Gap(device, OVERHEAD, end, until)
            if start < end and node.communicates:
                yield Gap(device, node.kind, start, end, of_weights=_carries_weights(node))
            elif start < end:
                yield Gap(device, ELSEWHERE, start, end)
            until = start
            if hold := self._holds.get((self._row_of[observed.device].devices[0], node.id)):
                ready = max(since, observed.start - hold.seconds)
                if ready < until:
                    cause = HELD + self._graph[hold.behind].kind
                    yield Gap(device, cause, ready, until, hold.behind)
                    until = ready
        if since < until:
            yield Gap(device, OVERHEAD, since, until)
