"""The schedule chart of the papers: a row for each device, with memory below."""

import os
import shutil
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from piper.errors import PiperError
from piper.util import io, printing
from piper.util.display import Displayed
from piper.util.limits import bulk, check_printable
from piper.viz.charts import cells, layout, options
from piper.viz.charts.options import ChartOptions
from piper.viz.charts.panels import ChartPanel
from piper.viz.charts.text import as_text
from piper.viz.drawing import Drawing
from piper.viz.fonts import typeface
from piper.viz.labelled import LabelledTimeline, Timelines, flattened, numbered

FORMATS = ("svg", "pdf", "png", "txt")
_USUAL_WIDTH, _POINTS_PER_CHARACTER = 960, 8


@dataclass(frozen=True, repr=False, eq=False)
class Chart(Displayed):
    """A schedule chart, which `chart` returns.

    It shows itself in a notebook, prints as text as wide as the terminal, and saves as a file.

    Example:
        >>> import piper
        >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
        >>> piper.viz.chart({"two stages": piper.simulate(plan, piper.costs.Fixed(1, 1, 1))})
        <Chart of two stages>
    """

    _shown: Sequence[LabelledTimeline]
    _options: ChartOptions
    _has_width: bool

    @bulk
    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the chart to a file.

        Args:
            path: The file. Its suffix chooses the format: .svg, .pdf, .png or .txt. PDF and PNG
                need the extra `pictures`.

        Returns:
            The path of the file.

        Example:
            >>> import piper
            >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
            >>> timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
            >>> piper.viz.chart(timeline, width=240).save("schedule.svg").name
            'schedule.svg'
        """
        path, format_ = io.with_format(path, FORMATS)
        if format_ == "txt":
            return io.write(path, f"{self._text(self._columns)}\n".encode())
        drawing = layout.for_print(self._panels(), self._options)
        return io.write(path, drawing.file(format_))

    def _panels(self) -> list[ChartPanel]:
        return [ChartPanel(shown, self._options) for shown in self._shown]

    @property
    def _columns(self) -> int:
        return int(self._options.width // _POINTS_PER_CHARACTER)

    @bulk
    def _text(self, columns: int) -> str:
        return as_text(self._panels(), self._options, columns)

    def __str__(self) -> str:
        terminal = shutil.get_terminal_size((120, 24)).columns
        return self._text(min(terminal, self._columns) if self._has_width else terminal)

    def __repr__(self) -> str:
        return f"<Chart of {printing.some([each.label for each in self._shown])}>"


@bulk
def drawing_of(chart: Chart) -> Drawing:
    """The drawing for a notebook, in which cells stay apart that only a zoom can show."""
    return layout.for_zooming(chart._panels(), chart._options)


def timelines_of(chart: Chart) -> Sequence[LabelledTimeline]:
    return chart._shown


def chart(
    timelines: Timelines,
    *,
    devices: Iterable[int] | None = None,
    window: tuple[float | None, float | None] | None = None,
    label: str | Sequence[str] | Literal[False] | None = None,
    communication: Literal["kind", "stream", False] | None = None,
    memory: bool = True,
    critical_path: bool = False,
    summary: bool = True,
    width: float | None = None,
    font: str | os.PathLike[str] | None = None,
    font_size: float | None = None,
    colors: Mapping[str, str | tuple[float, float, float]] | None = None,
    legend: bool | Sequence[str] | Mapping[str, str] = True,
) -> Chart:
    """Draws what each device does through a step, with its communication and memory below.

    Args:
        timelines: A timeline, a comparison, or a dict or list of them. They are drawn one below the
            other on one time axis, and the keys of a dict are their titles.
        devices: The devices to show. The default is all, but of more than 32 unlike ones a sample.
        window: The start and end of the time to show, in seconds. None stands for the step's own.
        label: The tag whose value is written in each cell, such as "LAYER"; a list of tags; or
            False for no labels. The default is the microbatch, "MB", or if there is only one, a
            tag that differs.
        communication: Below each row, "kind" gives a strip for each kind of communication, "stream"
            a named one for each stream, and False none. The default is "kind" in a drawing, and
            none in text. Exposed communication always shows in the row itself.
        memory: Whether to plot the memory below each timeline.
        critical_path: Whether to underline the critical path.
        summary: Whether to write the step time, bubble and other figures beside each title.
        width: The width in points, by default 960. A paper's column has about 240, and its page
            480. Text has one character for 8 points.
        font: The name of an installed family, "serif", "sans-serif" or "monospace", or the path of
            a .ttf or .otf file. It is embedded in SVG and PDF files. It needs the extra `pictures`.
        font_size: The size of all text, in points. The default is 7 to 10, by the width, with
            labels as small as 5.5 where cells are narrow.
        colors: A colour for some entries of the legend, such as `{"F": "#1f77b4"}`. With the extra
            `pictures`, matplotlib's names and tuples work too.
        legend: False for no legend, a list of the entries to show, or a dict from the entries to
            show to their texts, such as `{"F": "forward", "B": "backward"}`.

    Returns:
        A chart to print, to save, or to show in a notebook.

    Example:
        >>> import piper
        >>> strategy = piper.recipe(pp=2, microbatches=2, schedule="gpipe", over="LAYER")
        >>> plan = piper.compile(piper.synthetic(2), strategy)
        >>> timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
        >>> names = {"F": "forward", "B": "backward"}
        >>> print(piper.viz.chart(timeline, memory=False, width=376, legend=names))
        predicted: 9 s, bubble 33.3%...
        device 0 |F0░░F1░░            B0▓▓▓▓▓▓B1▓▓▓▓▓▓|
        device 1 |    F0░░F1░░B0▓▓▓▓▓▓B1▓▓▓▓▓▓        |
                 0                                  9 s
        ░ forward  ▓ backward
    """
    # Refusals come now, and not when a notebook shows the chart.
    check_printable([window, width, font_size], PiperError)
    points = _USUAL_WIDTH if width is None else width
    chosen_font = typeface(font, font_size, points)
    shown = numbered(flattened(timelines))
    steps = [each.timeline for each in shown]
    wanted = options.checked_devices(devices, steps)
    for each in shown:
        if not cells.chosen_rows(each.timeline, wanted):
            present = printing.devices(each.timeline.devices)
            raise PiperError(
                f"devices={wanted} leaves nothing of {each.label!r}, which has {present}."
            )
        if critical_path:
            _ = each.timeline.critical_path  # which raises if it has none
    start, end = options.checked_window(window, steps)
    checked = ChartOptions(
        devices=wanted,
        start=start,
        end=end,
        tags=options.checked_tags(label, steps),
        communication=options.checked_communication(communication),
        asks_for_strips=bool(communication),
        memory=memory,
        critical_path=critical_path,
        summary=summary,
        width=points,
        font=chosen_font,
        has_font_size=font_size is not None,
        colours=options.checked_colours(colors),
        legend=options.checked_legend(legend),
    )
    return Chart(shown, checked, _has_width=width is not None)
