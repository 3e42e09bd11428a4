"""Draws a row of a chart: its passes, the stalls in them, and its strips of communication."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from piper.viz import palette
from piper.viz.charts import crowding
from piper.viz.charts.cells import Cell, covering
from piper.viz.charts.legend import ChartLegend
from piper.viz.charts.options import CRITICAL_PATH, EXPOSED, IDLE, LABELS, PAIR
from piper.viz.charts.page import ChartPage
from piper.viz.charts.panels import ChartRow
from piper.viz.drawing import PAGE_INK, Box, Line, Text

_NARROW = 1.5
"""The points below which a cell cannot be made out in print."""
_BURST_GAP, _LONGEST_BURST = 8.0, 32.0
"""In points."""
_SHORT_PASS = 8
"""The ems up to which a pass is too short to show where in it each stall is."""
_EDGE = "#555555"


class RowPainter:
    """Draws the rows of one chart, all with one height and one size of labels."""

    def __init__(
        self, page: ChartPage, legend: ChartLegend, rows: Sequence[ChartRow], most_apart: int | None
    ) -> None:
        self._page, self._legend, self._options = page, legend, page.options
        passes = [cell for row in rows for cell in row.passes]
        levels = max((cell.pair.levels for cell in passes if cell.pair), default=1)
        self._height = page.em * max(2.0, 1.15 * levels)
        self._narrow = self._shortest_apart(rows, most_apart)
        self._label_size = self._fitting_size([cell for cell in passes if cell.label])

    def _shortest_apart(self, rows: Sequence[ChartRow], most: int | None) -> float:
        """The seconds of the shortest cell that is drawn by itself."""
        if most is None:
            return _NARROW / self._page.scale
        lanes = (lane for row in rows for lane in (row.passes, row.stalls, *row.strips.values()))
        durations = sorted((cell.duration for lane in lanes for cell in lane), reverse=True)
        if len(durations) <= most:
            return 0.0
        # Cells with room for a label stay apart, however many there are.
        return min(durations[most] * 1.001, self._page.em / self._page.scale)

    def _needs(self, label: str, size: float) -> float:
        """The width of a label, with the space that keeps it apart from its neighbours."""
        return size * (self._page.font.width(label) / self._page.em + 0.2)

    def _fitting_size(self, cells: Sequence[Cell]) -> float:
        """The largest size at which nearly all labels fit that would at the smallest."""
        em = self._page.em
        if self._options.has_font_size:
            return em
        smallest = 6 if em > 7 else 5.5
        sizes = (cell.duration * self._page.scale / self._needs(cell.label, 1) for cell in cells)
        largest = sorted(size for size in sizes if size >= smallest)
        return min(em, int(2 * largest[len(largest) // 20]) / 2) if largest else smallest

    def _fits(self, cell: Cell) -> bool:
        return self._needs(cell.label, self._label_size) <= cell.duration * self._page.scale

    def draw(self, row: ChartRow, name: str, end: float) -> None:
        """Draws `row` under `name`, with a background up to the time `end`."""
        page, top = self._page, self._page.y
        page.write_in_margin(name, top + self._height / 2)
        background = self._box(Cell(IDLE, self._options.start, end), top, self._height)
        if IDLE not in self._options.colours:
            background = background._replace(fill=PAGE_INK, opacity=0.085)
        page.add_timed(background)
        self._legend.note(IDLE, self._options.colour(IDLE), usual=False)

        passes = row.passes if page.zoomable else list(crowding.in_ranges(row.passes, self._fits))
        apart = [cell for cell in passes if cell.duration >= self._narrow]
        boxes = self._pass_boxes(row, apart)
        self._draw_narrow_passes(row, passes)
        for box in boxes:
            page.add_timed(box)
        self._draw_stalls(row, apart, boxes)
        self._draw_outlines(apart, boxes)
        self._draw_labels(apart, boxes)
        self._note_passes(row, passes)

        page.y += self._height + 0.1 * page.em
        if row.critical_path:
            self._underline(row.critical_path)
        for strip, cells in row.strips.items():
            self._draw_strip(row, strip, cells)
        page.y += page.em * (0.4 if row.strips else 0.1)

    def _colour(self, cell: Cell, row: ChartRow) -> str:
        colour = self._options.colour(cell.entry)
        if cell.entry not in palette.SECOND_STAGE or cell.stage not in row.stages.darker:
            return colour
        is_chosen = cell.entry in self._options.colours
        return palette.shaded(colour) if is_chosen else palette.SECOND_STAGE[cell.entry]

    def _box(self, cell: Cell, top: float, height: float, row: ChartRow | None = None) -> Box:
        """The box of a cell. With its `row`, it has a tooltip and the shade of its stage."""
        x, width = self._page.x(cell.start), cell.duration * self._page.scale
        if row is None or not cell.spans:
            return Box(x, top, width, height, self._options.colour(cell.entry))
        return Box(x, top, width, height, self._colour(cell, row), hint=cell.hint(row.name))

    def _pass_boxes(self, row: ChartRow, cells: Sequence[Cell]) -> list[Box]:
        boxes, reached = [], 0.0
        for cell in cells:
            top, height = self._page.y, self._height
            if cell.pair:
                height /= cell.pair.levels
                top += cell.level * height
            elif cell.end <= reached:  # it runs on another stream, wholly beside an earlier cell
                top, height = top + 0.75 * height, 0.25 * height
            boxes.append(self._box(cell, top, height, row))
            reached = max(reached, cell.end)
        return boxes

    def _draw_narrow_passes(self, row: ChartRow, cells: Sequence[Cell]) -> None:
        # From the top down, and exposed communication from the bottom up, so that both show.
        for burst in self._bursts(cells, gap=_NARROW):
            self._draw_shares(row, burst, self._extent(burst), self._page.y, self._height)

    def _draw_stalls(self, row: ChartRow, passes: Sequence[Cell], boxes: Sequence[Box]) -> None:
        """Draws exposed communication, and the idle time that the cells of `passes` go across."""
        page, stalls = self._page, row.stalls
        middles = [(cell.start + cell.end) / 2 for cell in stalls]
        within = covering([cell.start for cell in passes], [cell.end for cell in passes], middles)
        between = [cell for cell, i in zip(stalls, within, strict=True) if cell.exposed and i < 0]
        self._draw_in_place(row, between, page.y, self._height, gap=_NARROW)
        starts, ends = [cell.start for cell in stalls], [cell.end for cell in stalls]
        for cell, box in zip(passes, boxes, strict=True):
            inner = [
                replace(stall, start=max(stall.start, cell.start), end=min(stall.end, cell.end))
                for stall in stalls[bisect_right(ends, cell.start) : bisect_left(starts, cell.end)]
            ]
            is_short = box.width <= _SHORT_PASS * page.em and not page.zoomable
            if inner and is_short and all(each.duration * page.scale < page.em for each in inner):
                # Stripes would hide the pass, and make its label hard to read.
                self._draw_shares(row, inner, cell, box.y + box.height, -box.height)
            else:
                self._draw_in_place(row, inner, box.y, box.height, gap=_BURST_GAP)
        exposed = [cell for cell in stalls if cell.exposed]
        for entry in dict.fromkeys(cell.entry for cell in exposed):
            self._legend.note(entry, self._options.colour(entry))
        if exposed:
            is_visible = sum(cell.duration for cell in exposed) * page.scale >= 1
            self._legend.note(
                EXPOSED, usual=is_visible, text="communication within a row is exposed"
            )

    def _draw_in_place(
        self, row: ChartRow, cells: Sequence[Cell], top: float, height: float, gap: float
    ) -> None:
        """Draws each cell where it is, but narrow ones as bars that rise from the foot."""
        for burst in self._bursts(cells, gap):
            self._draw_shares(row, burst, self._extent(burst), top + height, -height)
        for cell in cells:
            if cell.duration >= self._narrow:
                self._page.add_timed(self._box(cell, top, height, row))

    def _draw_outlines(self, cells: Sequence[Cell], boxes: Sequence[Box]) -> None:
        page = self._page
        for box in boxes:
            if box.width >= _NARROW:
                page.add_timed(Box(*box[:4], None, _EDGE, min(page.em / 25, box.width / 10)))
            else:  # a hairline parts it from its neighbour, once a zoom has widened them
                page.add_timed(Line([(box.x, box.y), (box.x, box.y + box.height)], _EDGE, 0.12))
        for pair in dict.fromkeys(cell.pair for cell in cells if cell.pair):
            width, colour = (pair.end - pair.start) * page.scale, page.ink(PAIR)
            thickness = min(page.em / 9, width / 10)
            page.add_timed(
                Box(page.x(pair.start), page.y, width, self._height, None, colour, thickness)
            )
            self._legend.note(PAIR, colour)

    def _draw_labels(self, cells: Sequence[Cell], boxes: Sequence[Box]) -> None:
        size, taken = self._label_size, [0.0] * max((cell.level + 1 for cell in cells), default=0)
        for cell, box in zip(cells, boxes, strict=True):
            # Cells of several streams may overlap, and then their labels must not.
            levels = [cell.level] if cell.pair else range(len(taken))
            left, right = max(box.x, *(taken[level] for level in levels)), box.x + box.width
            if not cell.label or right <= left:
                continue
            for level in levels:
                taken[level] = right
            room, needs = right - left, self._needs(cell.label, size)
            place = left + room / 2, box.y + box.height / 2 + 0.36 * size
            ink = palette.ink_on(box.fill or palette.IDLE)
            self._page.add_timed(
                Text(*place, cell.label, "middle", ink, size=size, room=room, needs=needs)
            )
            if needs <= room or self._page.zoomable:
                self._legend.note(LABELS, text=self._options.label_note)

    def _note_passes(self, row: ChartRow, cells: Sequence[Cell]) -> None:
        points = defaultdict[tuple[str, str], float](float)
        for cell in cells:
            points[cell.entry, self._colour(cell, row)] += cell.duration * self._page.scale
        for (entry, colour), width in points.items():
            self._legend.note(entry, colour, usual=width >= 1 or self._page.zoomable)

    def _underline(self, cells: Sequence[Cell]) -> None:
        page, colour = self._page, self._page.ink(CRITICAL_PATH)
        for run in crowding.bursts(cells, math.inf, self._narrow / 4, math.inf):
            page.add_timed(self._box(self._extent(run), page.y, page.em / 4)._replace(fill=colour))
        self._legend.note(CRITICAL_PATH, colour)
        page.y += 0.35 * page.em

    def _draw_strip(self, row: ChartRow, name: str, cells: Sequence[Cell]) -> None:
        page, is_named = self._page, self._options.communication == "stream"
        top, height = page.y, page.em * (0.7 if is_named else 0.42)
        if is_named:
            top += 0.2 * page.em
            page.write_in_margin(name, top + height / 2)
        page.y += page.em * (1.15 if is_named else 0.5)
        # Even where short ones are drawn apart, a pale bar shows that they are there.
        narrow = max(self._narrow, _NARROW / page.scale)
        for burst in crowding.bursts(cells, narrow, _BURST_GAP / page.scale, math.inf):
            page.add_timed(self._pale_bar(burst, top, height))
        for burst in self._bursts(cells, gap=_BURST_GAP):
            extent = self._extent(burst, least=0 if page.zoomable else _NARROW)
            self._draw_shares(row, burst, extent, top + height, -height)
        for cell in cells:
            if cell.duration >= self._narrow:
                page.add_timed(self._box(cell, top, height, row))
            self._legend.note(cell.entry, self._options.colour(cell.entry))

    def _pale_bar(self, burst: Sequence[Cell], top: float, height: float) -> Box:
        extent = self._extent(burst, least=_NARROW)
        share = sum(cell.duration for cell in burst) / extent.duration
        bar = self._box(extent, top, height)
        if self._page.zoomable:  # an outline makes it wide enough, as a zoom does not stretch that
            bar = self._box(self._extent(burst), top + _NARROW / 2, height - _NARROW)
            bar = bar._replace(stroke=bar.fill, stroke_width=_NARROW)
        return bar._replace(opacity=round(min(0.5, 0.2 + 2 * share), 2))

    def _bursts(self, cells: Sequence[Cell], gap: float) -> list[list[Cell]]:
        scale = self._page.scale
        return crowding.bursts(cells, self._narrow, gap / scale, _LONGEST_BURST / scale)

    def _extent(self, burst: Sequence[Cell], least: float = 0.0) -> Cell:
        """From a burst's start to its end, or over `least` points if that is more."""
        end = max(burst[0].start + least / self._page.scale, *(cell.end for cell in burst))
        end = min(end, self._options.end)
        return Cell(burst[0].entry, min(burst[0].start, end - least / self._page.scale), end)

    def _draw_shares(
        self, row: ChartRow, burst: Sequence[Cell], extent: Cell, y: float, height: float
    ) -> None:
        """Stacks bars from `y`, whose parts of `height` are a burst's shares of the `extent`."""
        x, width = self._page.x(extent.start), extent.duration * self._page.scale
        for share in crowding.shares(burst):
            part = height * share.duration / extent.duration
            box = self._box(share, min(y, y + part), abs(part), row)
            self._page.add_timed(box._replace(x=x, width=width))
            y += part
