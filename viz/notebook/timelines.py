"""The views of timelines and of comparisons."""

from collections.abc import Sequence

from piper.timelines.comparison import Comparison, error_table
from piper.timelines.timeline import Timeline
from piper.util import printing
from piper.viz import palette
from piper.viz.charts.schedule_chart import chart
from piper.viz.labelled import LabelledTimeline, diagnosis, flattened, waiting
from piper.viz.notebook.charts import chart_view
from piper.viz.notebook.markup import folded, safe, table, title


def timeline_view(timeline: Timeline) -> str:
    return _time_bars(flattened(timeline)) + chart_view(chart(timeline))


def comparison_view(comparison: Comparison) -> str:
    errors = folded("Where the error comes from", table(error_table(comparison)))
    bars = _time_bars(flattened(comparison))
    return title(comparison) + bars + chart_view(chart(comparison)) + errors


def _time_bar(shown: LabelledTimeline, longest: float) -> str:
    """Draws a bar of how the mean device spends its step. The full width is `longest` seconds."""
    timeline = shown.timeline
    parts = {
        "computing": (timeline.step_time - sum(timeline.idle.values()), palette.ACTIVITIES["F"])
    }
    for cause, seconds in timeline.idle.items():
        parts[waiting(cause)] = seconds, palette.of_wait(cause)
    bar = "".join(
        f'<div title="{name}: {printing.duration(seconds)}" style="width:{seconds / longest:.2%};'
        f"background:{colour};color:{palette.INK};overflow:hidden;white-space:nowrap;font-size:11px;"
        f'text-indent:4px;line-height:18px">{name if seconds > longest / 12 else ""}</div>'
        for name, (seconds, colour) in parts.items()
    )
    caption = f"<b>{safe(shown.label.capitalize())}.</b> {safe(diagnosis(timeline))}"
    return (
        f'<div style="margin-top:4px">{caption}</div>'
        f'<div style="display:flex;max-width:944px">{bar}</div>'
    )


def _time_bars(shown: Sequence[LabelledTimeline]) -> str:
    longest = max(each.timeline.step_time for each in shown) or 1.0
    return "".join(_time_bar(each, longest) for each in shown)
