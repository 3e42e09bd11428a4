"""The schedule chart of the papers: a row for each device, with memory below."""

import os
import re
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

import numpy as np

from piper.errors import PiperError
from piper.timelines.timeline import Timeline, data_of, overflow
from piper.timelines.tracks import Row
from piper.util import io, printing
from piper.util.display import Displayed
from piper.util.limits import bulk, listed
from piper.viz import palette
from piper.viz.charts import cells
from piper.viz.charts.cells import Cell
from piper.viz.charts.text import as_text
from piper.viz.drawing import PAGE_INK, Box, Drawing, Group, Line, Text, text_width, ticks
from piper.viz.labelled import (
    LabelledTimeline,
    Timelines,
    flattened,
    group_name,
    headline,
    numbered,
)

FORMATS = ("svg", "pdf", "png", "txt")
_ROW, _STRIP, _MEMORY = 22, 4, 56
_PAIR, _OTHERS, _CAPACITY = "overlapped pair", "total of each other device", "a device's memory"


@dataclass(frozen=True, repr=False, eq=False)
class Chart(Displayed):
    """A schedule chart. It shows itself in a notebook, prints as text, and saves as a file."""

    _shown: Sequence[LabelledTimeline]
    _devices: Sequence[int] | None
    _memory: bool
    _critical_path: bool
    _width: int

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The suffix chooses svg, pdf, png or txt."""
        path, format_ = io.with_format(path, FORMATS)
        if format_ == "txt":
            return io.write(path, f"{self._text(self._width // 8)}\n".encode())
        return io.write(path, drawing_of(self).file(format_))

    @bulk
    def _text(self, columns: int) -> str:
        return as_text(self._shown, self._devices, self._memory, columns)

    def __str__(self) -> str:
        return self._text(shutil.get_terminal_size((120, 24)).columns)

    def __repr__(self) -> str:
        return f"<Chart of {printing.some([each.label for each in self._shown])}>"


@bulk
def drawing_of(chart: Chart) -> Drawing:
    return _Layout(chart).drawing


def timelines_of(chart: Chart) -> Sequence[LabelledTimeline]:
    return chart._shown


def chart(
    timelines: Timelines,
    *,
    devices: Iterable[int] | None = None,
    memory: bool = True,
    critical_path: bool = False,
    width: int = 960,
) -> Chart:
    """The schedule of a timeline, a comparison, or a dict or list of them, all on one time axis.

    Args:
        timelines: What to show, one below the other.
        devices: Those to show. By default all, or of more than 32 unlike ones a sample.
        memory: Whether each has its memory below it.
        critical_path: Whether a drawing marks that.
        width: Of a drawing, in points. Text has a size of 11, so a narrow chart scales up to large text.
    """
    if isinstance(width, bool) or not isinstance(width, int) or not 300 <= width <= 20_000:
        raise PiperError(
            f"width is a number of points from 300 to 20,000, not {printing.brief(width)}."
        )
    shown = numbered(flattened(timelines))
    wanted = None
    if devices is not None:
        wanted = listed(devices, PiperError) if isinstance(devices, Iterable) else [devices]
    known = sorted({device for each in shown for device in each.timeline.devices})
    if missing := [device for device in wanted or () if device not in known]:
        raise PiperError(
            f"There is no device {printing.brief(missing[0])}, only {printing.devices(known)}."
        )
    for label, timeline, *_ in shown:  # refusals come now, and not when a notebook shows it
        if not cells.chosen_rows(timeline, wanted):
            present = printing.devices(timeline.devices)
            raise PiperError(f"devices={wanted} leaves nothing of {label!r}, which has {present}.")
        if critical_path:
            _ = timeline.critical_path  # which raises if it has none
    return Chart(shown, wanted, memory, critical_path, width)


def _wrapped(figures: str, width: float) -> list[str]:
    """Breaks a headline after its commas, into lines of about `width` points."""
    lines: list[str] = []
    for figure in re.split("(?<=,) ", figures):
        if lines and text_width(f"{lines[-1]} {figure}", 10) <= width:
            lines[-1] += f" {figure}"
        else:
            lines.append(figure)
    return lines


class _Layout:
    """Lays out a chart's drawing from the top down. A column is one point wide."""

    def __init__(self, chart: Chart) -> None:
        self.drawing, self._chart = Drawing(chart._width), chart
        self._add, self._legend = self.drawing.shapes.append, defaultdict[str, set[str]](set)
        rows = [cells.chosen_rows(labelled.timeline, chart._devices) for labelled in chart._shown]
        names = [group_name(devices) for chosen in rows for _, devices in chosen]
        self._left = 10 + max(map(text_width, [*names, "999.9 MiB"]))
        self._columns = int(chart._width - self._left - 16)
        self._seconds = max(labelled.timeline.step_time for labelled in chart._shown) or 1.0
        self._most_bytes = max(
            max(labelled.timeline.peak_memory.values(), default=0) for labelled in chart._shown
        )
        self._y = 0.0
        timed = Group({"class": "piper-time"}, [])
        self._add(timed)
        self._timed = timed.shapes.append
        self.drawing.attributes = {
            "data-plot": f"{self._left:g} {self._left + self._columns:g}",
            "data-seconds": f"0 {self._seconds!r}",
        }
        for labelled, chosen in zip(chart._shown, rows, strict=True):
            self._panel(labelled, chosen)
        self._axis()
        self._draw_legend()
        self.drawing.height = self._y + 2

    def _x(self, seconds: float) -> float:
        return self._left + seconds / self._seconds * self._columns

    def _panel(self, shown: LabelledTimeline, rows: Sequence[tuple[Row, list[int]]]) -> None:
        timeline, label = shown.timeline, palette.printable(shown.label, 60)
        about = headline(timeline)
        if self._chart._devices is None and len(rows) < len(data_of(timeline).rows):
            about += f"; {len(rows)} of {len(data_of(timeline).rows):,} rows"
        self._add(Text(self._left, self._y + 15, label, 12, bold=True))
        if text_width(label, 12) + text_width(about, 10) + 10 > self._columns:
            self._y += 14  # the figures go below the label
        colour = palette.ACCENT if overflow(timeline) else PAGE_INK
        for line in _wrapped(about, self._columns):
            self._add(Text(self._left + self._columns, self._y + 15, line, 11, "end", colour))
            self._y += 14
        self._y += 7
        for row, devices in rows:
            self._row(timeline, row, group_name(devices))
        if self._chart._memory:
            self._memory(timeline, [devices[0] for _, devices in rows])
        self._y += 4

    def _row(self, timeline: Timeline, row: Row, name: str) -> None:
        pixel, top = self._seconds / self._columns, self._y
        self._add(Text(self._left - 6, top + 15, name, anchor="end"))
        self._timed(Box(self._left, top, timeline.step_time / pixel, _ROW, PAGE_INK, opacity=0.08))
        stages = dict.fromkeys(node.tags.get("PP") for node in row.nodes if node.kind == "compute")
        second_stages = set(sorted(stages, key=lambda stage: (str(type(stage)), stage))[1::2])
        for cell in self._fitted(cells.computing(row, data_of(timeline).analysis.pairs, 2 * pixel)):
            self._cell(cell, top, second_stages, name)
        strip = self._fitted(cells.communicating(row, pixel))
        for cell in strip:
            kind, width = cell.passes[0].activity, max(0.75, (cell.end - cell.start) / pixel)
            colour = palette.ACTIVITIES[kind]
            self._legend[palette.spoken(kind)].add(colour)
            self._timed(
                Box(
                    self._x(cell.start), top + _ROW + 1, width, _STRIP, colour, hint=cell.hint(name)
                )
            )
        if self._chart._critical_path:
            self._legend["critical path"].add(palette.ACCENT)
            for event in timeline.critical_path:
                if data_of(timeline).row_of[event.device] is row:
                    width = event.duration / pixel
                    self._timed(Box(self._x(event.start), top + _ROW - 3, width, 3, palette.ACCENT))
        self._y += _ROW + (_STRIP + 3 if strip else 2)

    def _fitted(self, unfitted: list[Cell]) -> list[Cell]:
        """Merges cells column by column, if there are more than there is room for."""
        if len(unfitted) <= self._columns // 2:
            return unfitted
        fitted, column, pixel = [], 0, self._seconds / self._columns
        columns = cells.at_columns(unfitted, self._seconds, self._columns)
        for passes, group in groupby(columns, key=lambda cell: cell.passes if cell else ()):
            run = list(group)
            if passes and run[0]:
                fitted.append(
                    Cell(passes, column * pixel, (column + len(run)) * pixel, run[0].spans)
                )
            column += len(run)
        return fitted

    def _cell(self, cell: Cell, top: float, second_stages: Container[object], device: str) -> None:
        x, width = self._x(cell.start), self._x(cell.end) - self._x(cell.start)
        height, hint = _ROW / len(cell.passes), cell.hint(device)
        for position, (activity, _, stage) in enumerate(cell.passes):
            if len(cell.passes) > 1 and cell.passes[position] not in cell.present:
                continue
            colour = palette.ACTIVITIES[activity]
            colour = (
                palette.SECOND_STAGE.get(activity, colour) if stage in second_stages else colour
            )
            self._legend[activity].add(colour)
            edge, y = "#555555" if width > 3 else None, top + position * height
            self._timed(Box(x, y, max(width, 0.05), height, colour, edge, 0.4, hint=hint))
            number = cell.passes[position].number
            if number:
                size = min(10, height - 1.5)
                middle = x + width / 2, y + height / 2 + size * 0.36
                self._timed(Text(*middle, number, size, "middle", palette.INK, room=width))
        if len(cell.passes) > 1:
            self._legend.setdefault(_PAIR, set())
            self._timed(Box(x, top, width, _ROW, None, PAGE_INK, min(1.3, width / 8)))

    def _memory(self, timeline: Timeline, devices: Sequence[int]) -> None:
        """Draws the fullest device's memory by category, and a line for each of the others."""
        by_device = {
            device: timeline.memory[device] for device in devices if device in timeline.memory
        }
        if not any(memory.peak for memory in by_device.values()):
            return
        fullest = max(by_device, key=lambda device: by_device[device].peak)
        bottom = self._y + 6 + _MEMORY
        step_columns = max(1, round(timeline.step_time / self._seconds * self._columns))

        def outline(sizes: Iterable[int]) -> list[tuple[float, float]]:
            points, x = [], self._left
            for size, run in groupby(sizes):
                y, end = bottom - size / self._most_bytes * _MEMORY, x + len(list(run))
                points += [(x, y), (end, y)]
                x = end
            return points

        entries = {
            d: cells.peaks(memory, self._seconds, self._columns)[:step_columns]
            for d, memory in by_device.items()
        }
        below = np.zeros(step_columns, dtype=np.int64)
        for name, sizes in by_device[fullest].categories.items():
            if sizes.any():
                above = below + sizes[entries[fullest]]
                hint = f"{name} on device {fullest}\nat most {printing.size(int(sizes.max()))}"
                colour = palette.MEMORY[name]
                self._legend[name].add(colour)
                points = outline(above.tolist()) + outline(below.tolist())[::-1]
                self._timed(Line(points, None, fill=colour, hint=hint))
                below = above
        for device in by_device.keys() - {fullest}:
            hint = f"device {device}\nat most {printing.size(by_device[device].peak)}"
            self._legend.setdefault(_OTHERS, set())
            totals = by_device[device].total[entries[device]].tolist()
            self._timed(Line(outline(totals), width=0.7, opacity=0.55, hint=hint))
        capacity = data_of(timeline).origin.device_memory
        if capacity and capacity < self._most_bytes:
            self._legend.setdefault(_CAPACITY, set())
            hint = f"a device has {printing.size(capacity)}"
            self._timed(Line(outline([capacity] * step_columns), palette.ACCENT, 1.2, hint=hint))
        self._add(
            Line(
                [
                    (self._left, bottom - _MEMORY),
                    (self._left, bottom),
                    (self._left + step_columns, bottom),
                ]
            )
        )
        labels = {
            8 - _MEMORY: printing.size(self._most_bytes),
            -15: "memory of",
            -3: f"device {fullest}",
        }
        for y, text in labels.items():
            self._add(Text(self._left - 6, bottom + y, text, 10, "end"))
        self._y = bottom + 2

    def _axis(self) -> None:
        self._add(Line([(self._left, self._y), (self._left + self._columns, self._y)]))
        marks = Group({"class": "piper-ticks", "data-y": f"{self._y + 15:g}"}, [])
        self._add(marks)
        for tick in ticks(self._seconds, max(2, self._columns // 90)):
            x, text = self._x(tick), printing.duration(tick) if tick else "0"
            marks.shapes.append(Line([(x, self._y), (x, self._y + 4)]))
            marks.shapes.append(Text(x, self._y + 15, text, 10, "middle"))
        self._y += 24

    def _draw_legend(self) -> None:
        """Draws a line of the legend for the schedule, and one for the memory."""
        work = [*map(palette.spoken, palette.ACTIVITIES), _PAIR, "critical path"]
        for names in (work, [*palette.MEMORY, _OTHERS, _CAPACITY]):
            x = self._left
            for name in filter(self._legend.__contains__, names):
                colours = sorted(self._legend[name], reverse=True)
                swatch = 12 * max(1, len(colours))
                width = swatch + 16 + text_width(name, 9.5)
                if x + width > self.drawing.width:
                    x, self._y = self._left, self._y + 15
                stroke = [(x, self._y + 5), (x + 12, self._y + 5)]
                for position, colour in enumerate(colours):
                    self._add(Box(x + 12 * position, self._y, 12, 10, colour))
                if name == _PAIR:
                    self._add(Box(x, self._y, 12, 10, None, PAGE_INK, 1.3))
                elif name == _OTHERS:
                    self._add(Line(stroke, width=0.7))
                elif name == _CAPACITY:
                    self._add(Line(stroke, palette.ACCENT, 1.2))
                self._add(Text(x + swatch + 4, self._y + 9, name, 10))
                x += width
            if x > self._left:
                self._y += 15
