"""What the rows of a chart hold, in seconds: passes, the stalls in them, and communication."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from piper.ir.tags import TagValue, common
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import Row, Span
from piper.util import printing
from piper.viz.charts.options import IDLE, ChartOptions
from piper.viz.passes import DeviceStages, PassKey
from piper.viz.wording import spoken

MOST_ROWS = 32


@dataclass
class Cell:
    """A stretch of time in a row, and the nodes that run in it."""

    entry: str
    """Its name in the legend, such as "F" or "all-reduce"."""
    start: float
    end: float
    spans: Sequence[Span] = ()
    label: str = ""
    stage: TagValue | None = None
    pair: "OverlappedPair | None" = None
    level: int = 0
    """Its place from the top, among the members of its pair."""
    exposed: bool = False

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def busy(self) -> float:
        """The seconds of it in which its nodes run, or all of them if it is idle."""
        running = sum(max(0.0, min(s.end, self.end) - max(s.start, self.start)) for s in self.spans)
        return min(self.duration, running) if self.spans else self.duration

    def hint(self, devices: str) -> str:
        """The tooltip. Its times are those of the nodes, wherever the cell is cut off."""
        nodes = [span.node for span in self.spans]
        start, end = min(span.start for span in self.spans), max(span.end for span in self.spans)
        running = sum(span.end - span.start for span in self.spans)
        times = f"{printing.duration(end - start)}, from {printing.duration(start)}"
        if running < 0.99 * (end - start):
            times += f"; runs for {printing.duration(running)} of that"
        if self.exposed:
            times += f"; exposed here for {printing.duration(self.duration)}"
        nbytes = sum(node.nbytes for node in nodes)
        streams = printing.some(list(dict.fromkeys(node.stream for node in nodes)))
        lines = [
            f"{self.pair.name if self.pair else _name(self.spans)} on {devices}",
            times,
            str(common(node.tags for node in nodes).without("KIND", "PASS", "MB")),
            printing.some([node.label or node.id for node in nodes], 3),
            f"{printing.size(nbytes)} on {streams}" if nbytes else "",
            next((node.source for node in nodes if node.source), ""),
        ]
        return "\n".join(line.replace("\n", " ") for line in lines if line)


class OverlappedPair(NamedTuple):
    """The passes of one `together`, which share a stretch of a row one above the other."""

    name: str
    start: float
    end: float
    levels: int


def _name(spans: Sequence[Span]) -> str:
    """Names work of one activity, as in "F 3" or "all-reduce"."""
    numbers = list(dict.fromkeys(span.node.number for span in spans if span.node.number))
    return f"{spoken(spans[0].node.activity)} {printing.some(numbers, 3)}".strip()


def computing(
    timeline: Timeline, row: Row, stages: DeviceStages, options: ChartOptions
) -> list[Cell]:
    """Returns the cells of a row's compute: one for each run of nodes with one pass and label.

    A cell goes on across the stalls between its nodes, so that its label stands once.
    """
    pairs = data_of(timeline).analysis.pairs
    spans = [span for span in row.spans if not span.node.communicates and span.end > span.start]
    cells: list[Cell] = []
    for pair, group in groupby(spans, lambda span: pairs.get(span.node.id)):
        run = list(group)
        cells += _cells(run, stages, options) if pair is None else _paired(run, stages, options)
    return _in_window(cells, options)


def _cells(spans: Iterable[Span], stages: DeviceStages, options: ChartOptions) -> Iterator[Cell]:
    def key(span: Span) -> tuple[PassKey, str, str]:
        # A foreign kernel or an update is no part of a pass, and has a cell to itself.
        is_alone = span.node.label or span.node.kind == "update"
        return stages.pass_of(span.node), span.node.id if is_alone else "", options.label(span.node)

    for (pass_, _, label), group in groupby(spans, key):
        run = list(group)
        end = max(span.end for span in run)
        yield Cell(pass_.activity, run[0].start, end, run, label, pass_.stage)


def _paired(spans: Sequence[Span], stages: DeviceStages, options: ChartOptions) -> Iterator[Cell]:
    """Yields the cells of a pair. Each member's fill its level, as both are under way throughout."""
    by_pass = defaultdict(list)
    for span in spans:
        by_pass[stages.pass_of(span.node)].append(span)
    members = sorted(by_pass.values(), key=lambda member: member[0].node.activity != "F")
    if len(members) == 1:
        yield from _cells(spans, stages, options)
        return
    start, end = spans[0].start, max(span.end for span in spans)
    name = " with ".join(map(_name, members))
    pair = OverlappedPair(name, max(start, options.start), min(end, options.end), len(members))
    for level, member in enumerate(members):
        cells = list(_cells(member, stages, options))
        edges = [start, *(cell.start for cell in cells[1:]), end]
        for cell, (left, right) in zip(cells, pairwise(edges), strict=True):
            yield replace(cell, start=left, end=right, pair=pair, level=level)


def communicating(row: Row, options: ChartOptions) -> dict[str, list[Cell]]:
    """Returns a cell for each communication, by the name of its strip."""
    strips = defaultdict(list)
    for span in row.spans if options.communication else ():
        if span.node.communicates:
            kind = spoken(span.node.kind)
            name = span.node.stream if options.communication == "stream" else kind
            strips[name].append(Cell(kind, span.start, span.end, [span]))
    return {name: _in_window(cells, options) for name, cells in strips.items()}


def stalls(timeline: Timeline, row: Row, options: ChartOptions) -> list[Cell]:
    """Returns the times in which a row computes nothing: exposed communication, or else idle.

    Where several kinds are under way, the cell goes to the one that `Timeline.idle` blames, if any.
    """
    moments = np.unique(np.concatenate([row.start, row.end]))
    middles = (moments[:-1] + moments[1:]) / 2

    def under_way(*kinds: str) -> NDArray[np.intp]:
        """For each moment, the position in the row of a span of these kinds, or -1."""
        chosen = np.flatnonzero(np.isin(row.kinds, kinds))
        return np.append(chosen, -1)[covering(row.start[chosen], row.end[chosen], middles)]

    gaps = [gap for gap in data_of(timeline).analysis.gaps if gap.device == row.devices[0]]
    gaps.sort(key=lambda gap: gap.start)
    in_gap = covering([gap.start for gap in gaps], [gap.end for gap in gaps], middles)
    causes = np.array([*(gap.cause for gap in gaps), ""])[in_gap]
    idle, computes = -1, -2
    owners = np.full(len(middles), idle)
    for kind in sorted(set(row.kinds.tolist()) - {"compute", "update"}):
        of_kind = under_way(kind)
        owners = np.where((of_kind >= 0) & ((owners == idle) | (causes == kind)), of_kind, owners)
    owners[under_way("compute", "update") >= 0] = computes

    spans, cells, position = list(row.spans), [], 0
    for owner, run in groupby(owners.tolist()):
        first, position = position, position + len(list(run))
        start, end = float(moments[first]), float(moments[position])
        if owner == idle:
            cells.append(Cell(IDLE, start, end))
        elif owner != computes:
            span = spans[owner]
            cells.append(Cell(spoken(span.node.kind), start, end, [span], exposed=True))
    return _in_window(cells, options)


Times = Sequence[float] | NDArray[np.float64]


def covering(starts: Times, ends: Times, moments: Times) -> NDArray[np.intp]:
    """For each moment, the index of an interval that covers it, or -1. `starts` ascend."""
    if not len(starts):
        return np.full(len(moments), -1)
    reached = np.maximum.accumulate(ends)
    furthest = np.maximum.accumulate(np.where(np.equal(ends, reached), np.arange(len(ends)), 0))
    latest = np.searchsorted(starts, moments, "right") - 1
    return np.where((latest >= 0) & (reached[latest] > moments), furthest[latest], -1)


def _in_window(cells: Iterable[Cell], options: ChartOptions) -> list[Cell]:
    """Cuts cells to the window and sorts them. Those that only rounding has made are left out."""
    least, kept = (options.end - options.start) * 1e-12, []
    for cell in cells:
        cell.start, cell.end = max(cell.start, options.start), min(cell.end, options.end)
        if cell.duration > least:
            kept.append(cell)
    return sorted(kept, key=lambda cell: cell.start)


def chosen_rows(timeline: Timeline, devices: Sequence[int] | None) -> list[tuple[Row, list[int]]]:
    """Returns the rows to show, each with those of its devices that are wanted.

    Of very many rows, it takes those at even distances, the slowest and the fullest.
    """
    wanted = None if devices is None else set(devices)
    rows = [
        (row, [d for d in row.devices if wanted is None or d in wanted])
        for row in data_of(timeline).rows
    ]
    rows = [(row, members) for row, members in rows if members]
    rows.sort(key=lambda pair: min(pair[1]))
    if wanted is not None or len(rows) <= MOST_ROWS:
        return rows
    peaks, slowest = timeline.peak_memory, timeline.slowest_device
    fullest = max(peaks, key=peaks.__getitem__, default=slowest)
    kept = {data_of(timeline).row_of[device] for device in (slowest, fullest)}
    kept |= {rows[round(i)][0] for i in np.linspace(0, len(rows) - 1, MOST_ROWS - 2).tolist()}
    return [(row, members) for row, members in rows if row in kept]
