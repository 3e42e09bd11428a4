"""The views of timelines, of their findings, and of comparisons."""

import re
from collections.abc import Sequence

from piper.timelines.comparison import Comparison, table_of, verdict
from piper.timelines.findings.breakdown import Expense, side_by_side
from piper.timelines.findings.ranking import Findings
from piper.timelines.timeline import Timeline, data_of
from piper.util import printing
from piper.viz import palette
from piper.viz.charts.schedule_chart import chart
from piper.viz.labelled import LabelledTimeline, flattened
from piper.viz.notebook.charts import chart_view
from piper.viz.notebook.markup import folded, note, safe, table, title


def timeline_view(timeline: Timeline) -> str:
    bar = _time_bars(flattened(timeline))
    return chart_view(chart(timeline)) + bar + findings_view(timeline.findings)


def comparison_view(comparison: Comparison) -> str:
    shown, figures = flattened(comparison), table(table_of(comparison))
    parts = [title(comparison), note(verdict(comparison)), chart_view(chart(comparison))]
    parts.append(_time_bars(shown))
    parts.append(figures if comparison.names else folded("Where the error comes from", figures))
    parts += (
        folded(f"Findings: {each.label}", findings_view(each.timeline.findings)) for each in shown
    )
    return "".join(parts)


def findings_view(findings: Findings) -> str:
    items = "".join(
        f"<li><b>{safe(each.heading)}.</b> {safe(each.summary)} {_with_code(each.advice)}</li>"
        for each in findings
    )
    ranked = f'<ol style="margin:2px 0;padding-left:22px">{items}</ol>'
    return f'<div style="max-width:944px">{note(findings.overview)}{ranked}</div>'


def _with_code(text: str) -> str:
    """Escapes a text, and sets what it has between backticks as code."""
    style = "color:inherit;background:#8882;padding:0 3px;white-space:nowrap"
    return re.sub("`([^`]*)`", rf'<code style="{style}">\1</code>', safe(text))


def _time_bars(shown: Sequence[LabelledTimeline]) -> str:
    """Draws a bar for each timeline, of how its mean device spends the step. All have one scale."""
    breakdowns = side_by_side([data_of(each.timeline) for each in shown])
    longest = max(each.timeline.step_time for each in shown) or 1.0
    bars = []
    for each, breakdown in zip(shown, breakdowns, strict=True):
        parts = "".join(
            _part(expense, seconds, seconds / longest) for expense, seconds in breakdown.items()
        )
        caption = f"Where the time goes: {each.label}" if len(shown) > 1 else "Where the time goes"
        bars.append(
            f'<div style="margin-top:6px">{safe(caption)}</div>'
            f'<div style="display:flex;max-width:944px;margin-bottom:6px">{parts}</div>'
        )
    return "".join(bars)


def _part(expense: Expense, seconds: float, width: float) -> str:
    name = safe(expense.title)
    colour = palette.CAUSES.get(expense.category) or palette.ACTIVITIES[expense.kind]
    return (
        f'<div title="{name}: {printing.duration(seconds)}" style="width:{width:.2%};'
        f"background:{colour};color:{palette.ink_on(colour)};overflow:hidden;white-space:nowrap;font-size:11px;"
        "text-overflow:ellipsis;text-indent:4px;line-height:18px;box-shadow:inset -1px 0 white"
        f'">{name if width > 0.05 else ""}</div>'
    )
