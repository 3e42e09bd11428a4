"""What a chart says of each timeline, whether it is drawn or printed."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from piper.simulation.memory import Memory
from piper.timelines.timeline import Timeline, data_of
from piper.util import printing
from piper.viz.charts import cells
from piper.viz.charts.cells import Cell
from piper.viz.charts.options import CRITICAL_PATH, ChartOptions
from piper.viz.labelled import LabelledTimeline, headline
from piper.viz.passes import DeviceStages
from piper.viz.wording import printable


class ChartRow(NamedTuple):
    """The part of a chart for some devices that do the same at the same times."""

    devices: Sequence[int]
    passes: list[Cell]
    stalls: list[Cell]
    strips: dict[str, list[Cell]]
    critical_path: list[Cell]
    stages: DeviceStages

    @property
    def name(self) -> str:
        return printing.device_group(self.devices)


class ChartPanel:
    """The part of a chart for one timeline."""

    def __init__(self, shown: LabelledTimeline, options: ChartOptions) -> None:
        self.timeline, self.title = shown.timeline, printable(shown.label, 120)
        self.rows = _rows(shown.timeline, options)
        self.summary = _summary(shown.timeline, len(self.rows), options)
        self.end = max(options.start, min(options.end, shown.timeline.step_time))
        """When its step or the window ends."""
        peaks = shown.timeline.peak_memory if options.memory else {}
        fullest = [max(row.devices, key=lambda d: peaks.get(d, 0)) for row in self.rows]
        self.memory = {
            device: shown.timeline.memory[device]
            for device in fullest
            if peaks.get(device) and self.end > options.start
        }
        """Of the fullest device of each row."""
        self.peak = max((peaks[device] for device in self.memory), default=0)
        self.peak_note = ""
        """Where the peak of the summary is, if it is on a device that is not shown."""
        if self.memory and self.peak < max(peaks.values()):
            self.peak_note = f"the peak is on device {max(peaks, key=peaks.__getitem__)}"


def _rows(timeline: Timeline, options: ChartOptions) -> list[ChartRow]:
    rows, path = [], timeline.critical_path if options.critical_path else ()
    chosen = cells.chosen_rows(timeline, options.devices)
    strips = {row: cells.communicating(row, options) for row, _ in chosen}
    seconds = defaultdict[str, float](float)
    for row_strips in strips.values():
        for name, strip in row_strips.items():
            seconds[name] += sum(cell.duration for cell in strip)
    busiest_first = sorted(seconds, key=lambda name: (-seconds[name], name))
    for row, devices in chosen:
        critical = [
            Cell(CRITICAL_PATH, max(event.start, options.start), min(event.end, options.end))
            for event in path
            if data_of(timeline).row_of[event.device] is row
        ]
        names = [name for name in busiest_first if strips[row].get(name)]
        stages = DeviceStages(row.nodes)
        rows.append(
            ChartRow(
                devices,
                cells.computing(timeline, row, stages, options),
                cells.stalls(timeline, row, options),
                {printable(name, 16): strips[row][name] for name in names},
                [cell for cell in critical if cell.duration > 0],
                stages,
            )
        )
    return rows


def _summary(timeline: Timeline, rows: int, options: ChartOptions) -> str:
    """The figures of a timeline, and what of it the chart leaves out."""
    parts, all_rows = [], len(data_of(timeline).rows)
    if options.summary:
        is_cut = options.start > 0 or options.end < timeline.step_time
        scope = ["whole step"] if is_cut else []
        if options.devices is not None and rows < all_rows:
            scope.append(f"all {printing.count(len(timeline.devices), 'device')}")
        figures = headline(timeline)
        parts.append(f"{', '.join(scope)}: {figures}" if scope else figures)
    if options.devices is None and rows < all_rows:
        parts.append(f"{rows} of {all_rows:,} rows")
    return "; ".join(parts)


def fullest_moments(memory: Memory, edges: NDArray[np.float64]) -> NDArray[np.intp]:
    """For each stretch between two `edges`, the entry of `memory` at which it is highest there."""
    firsts = np.maximum(np.searchsorted(memory.times, edges[:-1], "right") - 1, 0)
    lasts = np.maximum(np.searchsorted(memory.times, edges[1:], "left"), firsts + 1)
    total = memory.total
    return np.array([a + total[a:b].argmax() for a, b in zip(firsts, lasts, strict=True)])
