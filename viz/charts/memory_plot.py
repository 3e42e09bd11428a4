"""Draws the memory below the rows of a timeline."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from piper.simulation.memory import Memory
from piper.timelines.timeline import data_of
from piper.util import printing
from piper.viz import palette
from piper.viz.charts.legend import ChartLegend
from piper.viz.charts.options import CAPACITY, OTHER_DEVICES
from piper.viz.charts.page import ChartPage
from piper.viz.charts.panels import ChartPanel, fullest_moments
from piper.viz.drawing import Line, size_ticks

_HEIGHT = 6.2
"""In ems."""
_MOST_HEADROOM = 5
"""Under a capacity of more times the peak than this, the memory would be too flat to read."""
_MOST_STEPS = 4000
"""Of the lines of one plot together."""


class MemoryPainter:
    """Draws the memory of each panel of one chart, all on one scale."""

    def __init__(self, panels: Sequence[ChartPanel]) -> None:
        peak = max(panel.peak for panel in panels)
        capacities = [_capacity(panel) for panel in panels if panel.memory]
        self._top = max([peak, *(size for size in capacities if size <= _MOST_HEADROOM * peak)])
        self.ticks = size_ticks(self._top, 5) if peak else {}

    def draw(self, page: ChartPage, legend: ChartLegend, panel: ChartPanel) -> None:
        """Draws the fullest device's memory by category, and a line for each of the others."""
        device = max(panel.memory, key=lambda device: panel.memory[device].peak)
        fullest, height, capacity = panel.memory[device], _HEIGHT * page.em, _capacity(panel)
        others = {d: memory for d, memory in panel.memory.items() if d != device}
        categories = {name: sizes for name, sizes in fullest.categories.items() if sizes.any()}
        has_line = 0 < capacity <= self._top

        notes = [f"memory of device {device}", panel.peak_note]
        for name, sizes in categories.items():
            is_visible = sizes.max() / self._top * height >= 1
            legend.note(name, page.options.colour(name), usual=is_visible)
        if others:
            legend.note(OTHER_DEVICES, page.options.colour(OTHER_DEVICES))
        if has_line:
            text = f"capacity, {printing.size(capacity)}"
            legend.note(CAPACITY, page.options.colour(CAPACITY), text=text)
        elif capacity:
            notes.append(f"its {printing.size(capacity)} are off the scale")
        page.y += 0.2 * page.em
        legend.draw("; ".join(filter(None, notes)), [*palette.MEMORY, OTHER_DEVICES, CAPACITY])
        bottom = page.y + 0.5 * page.em + height

        def y(nbytes: float) -> float:
            return bottom - nbytes / self._top * height

        def outline(edges: NDArray[np.float64], sizes: list[int]) -> list[tuple[float, float]]:
            points, position = [], 0
            for level, run in groupby(round(y(size), 1) for size in sizes):
                first, position = position, position + len(list(run))
                points += [(page.x(edges[first]), level), (page.x(edges[position]), level)]
            return points

        left, right = page.left, page.x(panel.end)
        edges = _edges(page, panel, fullest, _MOST_STEPS // len(categories))
        moments = fullest_moments(fullest, edges)
        stacked = fullest.total[moments]
        for name, sizes in reversed(categories.items()):  # each covers the foot of the one before
            points = [(left, bottom), *outline(edges, stacked.tolist()), (right, bottom)]
            hint = f"{name} on device {device}\nat most {printing.size(int(sizes.max()))}"
            page.add_timed(Line(points, None, fill=page.options.colour(name), hint=hint))
            stacked = stacked - sizes[moments]
        for other, memory in others.items():
            edges = _edges(page, panel, memory, _MOST_STEPS // len(others))
            points = outline(edges, memory.total[fullest_moments(memory, edges)].tolist())
            hint = f"device {other}\nat most {printing.size(memory.peak)}"
            page.add_timed(Line(points, page.options.colour(OTHER_DEVICES), 0.6, hint=hint))
        if has_line:
            points = [(left, y(capacity)), (page.right, y(capacity))]
            hint = f"a device has {printing.size(capacity)}"
            page.add(Line(points, page.options.colour(CAPACITY), 1.0, hint=hint))
        page.add(Line([(left, y(self._top)), (left, bottom), (page.right, bottom)]))
        for nbytes, text in self.ticks.items():
            page.add(Line([(left - 0.35 * page.em, y(nbytes)), (left, y(nbytes))]))
            page.write_in_margin(text, y(nbytes))
        page.y = bottom


def _capacity(panel: ChartPanel) -> int:
    return data_of(panel.timeline).origin.device_memory or 0


def _edges(page: ChartPage, panel: ChartPanel, memory: Memory, most: int) -> NDArray[np.float64]:
    """The times at which a line may step: where `memory` changes, unless that is too often."""
    start, end = page.options.start, panel.end
    if not page.zoomable:
        most = min(most, 1 + int((end - start) * page.scale))
    changes = memory.times[(memory.times > start) & (memory.times < end)]
    if len(changes) > most:
        return np.linspace(start, end, most + 1)
    # What is allocated and freed at one moment may be the peak, and so it gets a width.
    brief = (end - start) / 4000
    peak = np.clip([memory.peak_time - brief, memory.peak_time + brief], start, end)
    changes = changes[(changes <= peak[0]) | (changes >= peak[1])]
    return np.unique(np.concatenate([[start, end], changes, peak]))
