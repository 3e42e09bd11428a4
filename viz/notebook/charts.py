"""The views of schedule charts and of plots."""

from collections.abc import Sequence

from piper.timelines.timeline import data_of
from piper.viz import plots
from piper.viz.charts.schedule_chart import Chart, drawing_of, timelines_of
from piper.viz.labelled import LabelledTimeline
from piper.viz.notebook.markup import BORDER, note
from piper.viz.notebook.viewer import viewer
from piper.viz.perfetto import handover
from piper.viz.perfetto.traces import encoded
from piper.viz.plots import Plot
from piper.viz.wording import printable

MOST_SLICES = 50_000
"""For the button, whose trace is stored in the notebook."""

_BUTTON = (
    f"color:inherit;background:#8882;border:{BORDER};border-radius:4px;"
    "padding:3px 10px;cursor:pointer"
)


def chart_view(chart: Chart) -> str:
    return chart_picture(chart) + _button(timelines_of(chart))


def chart_picture(chart: Chart) -> str:
    """Shows a chart that zooms along its time axis."""
    return viewer(drawing_of(chart).svg(standalone=False), chart, "chart")


def plot_view(plot: Plot) -> str:
    return viewer(plots.drawing_of(plot).svg(standalone=False), plot, "plot")


def _button(shown: Sequence[LabelledTimeline]) -> str:
    """Makes the button that opens these timelines in Perfetto, unless they are too large."""
    timelines = [each.timeline for each in shown]
    slices = sum(
        len(each.kernels) + sum(len(row.nodes) for row in data_of(each).rows) for each in timelines
    )
    if slices > MOST_SLICES:
        return note(f"For all {slices:,} slices, write a trace with piper.viz.to_perfetto.")
    title = printable(", ".join(dict.fromkeys(each.label for each in shown)))
    return f"<div>{handover.button(encoded(shown), title, _BUTTON)}</div>"
