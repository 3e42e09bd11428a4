"""Lays out a drawn chart: for each timeline a title, rows and memory; then the axis and the legend."""

from collections.abc import Callable, Sequence

from piper.timelines.timeline import overflow
from piper.viz import palette
from piper.viz.charts.legend import ChartLegend, warn_of_absent
from piper.viz.charts.memory_plot import MemoryPainter
from piper.viz.charts.options import ChartOptions
from piper.viz.charts.page import LEADING, ChartPage
from piper.viz.charts.panels import ChartPanel, ChartRow
from piper.viz.charts.rows import RowPainter
from piper.viz.drawing import PAGE_INK, Drawing, Text

_MOST_BYTES = 2_000_000
_MOST_MARGIN = 0.14
"""The share of the width that the rows' full names may take."""


def for_print(panels: Sequence[ChartPanel], options: ChartOptions) -> Drawing:
    """Draws a chart in which cells that are too narrow to be made out are merged."""
    return _drawn(panels, options, most_apart=None)


def for_zooming(panels: Sequence[ChartPanel], options: ChartOptions) -> Drawing:
    """Draws a chart in which as many cells stay apart as a notebook has room for."""
    for most_apart in (8000, 5000, 3000, 1500, 500):
        drawing = _drawn(panels, options, most_apart)
        if len(drawing.svg(standalone=False)) <= _MOST_BYTES:
            break
    return drawing


def _drawn(panels: Sequence[ChartPanel], options: ChartOptions, most_apart: int | None) -> Drawing:
    rows, memory = [row for panel in panels for row in panel.rows], MemoryPainter(panels)
    is_narrow = max(options.font.width(row.name) for row in rows) > _MOST_MARGIN * options.width
    name_of: Callable[[ChartRow], str] = _short_name if is_narrow else lambda row: row.name
    in_margin = [*map(name_of, rows), *memory.ticks.values(), "device"]
    if options.communication == "stream":
        in_margin += [stream for row in rows for stream in row.strips]
    page = ChartPage(
        options, max(map(options.font.width, in_margin)), zoomable=most_apart is not None
    )
    legend = ChartLegend(page)
    painter = RowPainter(page, legend, rows, most_apart)
    for panel in panels:
        if panel is not panels[0]:
            page.y += 0.6 * page.em
        _write_heading(page, panel)
        if is_narrow:
            page.write_in_margin("device", page.y - 0.66 * page.em)
        page.y += 0.25 * page.em
        for row in panel.rows:
            painter.draw(row, name_of(row), panel.end)
        if panel.memory:
            memory.draw(page, legend, panel)
    page.draw_time_axis()
    legend.draw()
    warn_of_absent(options, legend.present, "this chart")
    page.drawing.height = round(page.y + 1)
    return page.drawing


def _short_name(row: ChartRow) -> str:
    """Names the devices under a heading "device": "0..7", or "0 +7" for it and seven others."""
    first, last, count = min(row.devices), max(row.devices), len(row.devices)
    if count <= 2:
        return ", ".join(map(str, sorted(row.devices)))
    return f"{first}..{last}" if last - first + 1 == count else f"{first} +{count - 1}"


def _write_heading(page: ChartPage, panel: ChartPanel) -> None:
    """Writes the title and the summary, on one line if they fit there."""
    colour, top = palette.ACCENT if overflow(panel.timeline) else PAGE_INK, page.y
    page.write(panel.title, bold=True)
    both = page.font.width(panel.title, bold=True) + page.em + page.font.width(panel.summary)
    if both > page.right - page.left:
        page.write(panel.summary, colour)
    elif panel.summary:
        page.add(Text(page.right, top + page.em, panel.summary, "end", colour))
    page.y = max(page.y, top + LEADING * page.em)
