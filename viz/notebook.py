"""How things show themselves in a notebook.

A view is plain HTML and SVG in the colour of the text around it, so it suits any theme and survives
without scripts. It defines no id, style sheet or global, so any number can share a page.
"""

import re
from collections.abc import Iterable, Sequence
from functools import singledispatch
from html import escape
from itertools import islice

from piper.autotune.results import Candidate, Candidates, ranking_table
from piper.errors import PiperError
from piper.graph import Graph
from piper.ir.nodes import Selection, carries_data
from piper.ir.offloading import is_point_to_point
from piper.plan import Plan, costs_of, programs_of
from piper.timelines.comparison import Comparison
from piper.timelines.comparison import table_of as error_table
from piper.timelines.layer_costs import LayerCosts, layer_table
from piper.timelines.simulator import simulate
from piper.timelines.timeline import Timeline, data_of
from piper.util import printing
from piper.viz import palette, plots
from piper.viz.charts.schedule_chart import Chart, chart, drawing_of, timelines_of
from piper.viz.graphviz import dot, pictures
from piper.viz.graphviz.pictures import Picture, dag
from piper.viz.labelled import LabelledTimeline, diagnosis, flattened, group_name, waiting
from piper.viz.perfetto import handover
from piper.viz.perfetto.traces import encoded
from piper.viz.plots import Plot, plot

MOST_LINES = 200
MOST_SLICES = 50_000
"""For the button, whose trace is stored in the notebook."""

_RULE = "1px solid #8886"
_BUTTON = f"color:inherit;background:#8882;border:{_RULE};border-radius:4px;padding:3px 10px;cursor:pointer"
# Without scripts, the browser shows the same titles after a pause.
_ON_HOVER = """
const tip = this.lastElementChild, link = event.target.closest('a');
const title = event.target.querySelector(':scope > title');
tip.textContent = (link ? link.getAttribute('xlink:title') : title && title.textContent) || '';
tip.style.display = tip.textContent.trim() ? 'block' : 'none';
const box = this.getBoundingClientRect(), x = event.clientX - box.left, y = event.clientY - box.top;
tip.style.left = Math.max(0, Math.min(x + 12, box.width - tip.offsetWidth)) + 'px';
const below = y + 16 + tip.offsetHeight < box.height;
tip.style.top = (below ? y + 16 : Math.max(0, y - 8 - tip.offsetHeight)) + 'px';
"""
_TIP = (
    "display:none;position:absolute;pointer-events:none;white-space:pre-wrap;width:max-content;"
    "max-width:420px;font-size:12px;line-height:1.35;padding:4px 8px;border-radius:4px;z-index:9;"
    "background:#222;color:#fff;border:1px solid #888"
)


def view(thing: object) -> str:
    """Returns the HTML for any `Displayed` object."""
    # MathJax would take what lies between two dollar signs for a formula.
    style = "font-family:sans-serif;font-size:13px;line-height:1.5;width:100%"
    return f'<div class="piper tex2jax_ignore mathjax_ignore" style="{style}">{_view(thing)}</div>'


def _safe(text: object) -> str:
    return "\n".join(escape(palette.printable(line, 2000)) for line in str(text).split("\n"))


def _title(thing: object) -> str:
    return f'<div style="font-weight:bold">{_safe(repr(thing)[1:-1])}</div>'


def _note(text: object) -> str:
    return f'<div style="margin:2px 0;white-space:pre-line">{_safe(text)}</div>'


def _listing(lines: Iterable[str]) -> str:
    first = list(islice(lines, MOST_LINES + 1))
    if len(first) > MOST_LINES:
        first[-1] = "... print() lists it all"
    text = "\n".join(first)
    style = "margin:4px 0;padding:6px;background:#8881;color:inherit;overflow:auto;max-height:360px"
    return f'<pre style="{style};white-space:pre;font-family:monospace">{_safe(text)}</pre>'


def _folded(summary: str, content: str) -> str:
    return f'<details><summary style="cursor:pointer">{_safe(summary)}</summary>{content}</details>'


def _table(rows: Sequence[Sequence[str]], hints: Sequence[str] = ()) -> str:
    """Makes a table whose first row is its header. `hints` are the tooltips of the others."""

    def line(position: int, row: Sequence[str]) -> str:
        tag = "th" if position == 0 else "td"
        hint = _safe(hints[position - 1]) if position > 0 and hints else ""
        style = f"text-align:left;white-space:pre;padding:1px 12px 1px 0;border-bottom:{_RULE}"
        cells = "".join(f'<{tag} style="{style}">{_safe(cell)}</{tag}>' for cell in row)
        return f'<tr title="{hint}" style="background:none">{cells}</tr>'

    body = "".join(line(position, row) for position, row in enumerate(rows))
    table = f'<table style="border-collapse:collapse;margin:4px 0;color:inherit">{body}</table>'
    return f'<div style="max-height:420px;overflow:auto">{table}</div>'


def _hovering(svg: str) -> str:
    """Wraps an SVG so that its shapes' titles show at once under the pointer."""
    leave = "this.lastElementChild.style.display = 'none'"
    return (
        f'<div style="position:relative" onmousemove="{escape(_ON_HOVER)}" onmouseleave="{leave}">'
        f'<div style="overflow:auto">{svg}</div><div role="tooltip" style="{_TIP}"></div></div>'
    )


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
    caption = f"<b>{_safe(shown.label.capitalize())}.</b> {_safe(diagnosis(timeline))}"
    return (
        f'<div style="margin-top:4px">{caption}</div>'
        f'<div style="display:flex;max-width:944px">{bar}</div>'
    )


def _time_bars(shown: Sequence[LabelledTimeline]) -> str:
    longest = max(each.timeline.step_time for each in shown) or 1.0
    return "".join(_time_bar(each, longest) for each in shown)


def _button(shown: Sequence[LabelledTimeline]) -> str:
    """Makes the button that opens these timelines in Perfetto, unless they are too large."""
    timelines = [each.timeline for each in shown]
    slices = sum(
        len(each.kernels) + sum(len(row.nodes) for row in data_of(each).rows) for each in timelines
    )
    if slices > MOST_SLICES:
        return _note(f"For all {slices:,} slices, write a trace with piper.viz.to_perfetto.")
    title = palette.printable(", ".join(dict.fromkeys(each.label for each in shown)))
    return f"<div>{handover.button(encoded(shown), title, _BUTTON)}</div>"


@singledispatch
def _view(strategy: object) -> str:
    return _listing(repr(strategy).split("\n"))


@_view.register
def _(drawn: Chart) -> str:
    return _hovering(drawing_of(drawn).svg(standalone=False)) + _button(timelines_of(drawn))


@_view.register
def _(timeline: Timeline) -> str:
    return _time_bars(flattened(timeline)) + _view(chart(timeline))


@_view.register
def _(comparison: Comparison) -> str:
    table = _folded("Where the error comes from", _table(error_table(comparison)))
    return _title(comparison) + _time_bars(flattened(comparison)) + _view(chart(comparison)) + table


@_view.register
def _(picture: Picture) -> str:
    if not pictures.can_render():
        return _note("For a picture, install Graphviz or Piper's extra 'pictures'.")
    svg = pictures.render(str(picture).encode(), "svg").decode()
    svg = re.sub(r"<title>.*?</title>|<!--.*?-->", "", svg[svg.index("<svg") :], flags=re.DOTALL)

    def themed(tag: re.Match[str]) -> str:
        recoloured = tag[0].replace(f'="{dot.LINE}"', '="currentColor"')
        return re.sub(r' id="[^"]*"', "", recoloured.replace('fill="white"', 'fill="none"'))

    # It shrinks to fit, until its text would be too small to read. Then it scrolls.
    points = float(re.findall(r'width="([\d.]+)pt"', svg)[0])
    fitting = f'<svg style="max-width:100%;min-width:{points * 0.65:.0f}px;height:auto"'
    return _hovering(re.sub(r"<[^>]*>", themed, svg).replace("<svg", fitting, 1))


@_view.register
def _(graph: Graph) -> str:
    try:
        return _title(graph) + _view(dag(graph)) + _folded("Nodes", _nodes(graph.nodes))
    except PiperError as error:  # half way through a strategy, there may be no DAG yet
        return _title(graph) + _note(error)


@_view.register
def _(selection: Selection) -> str:
    return _note(printing.count(len(selection), "node")) + _nodes(selection)


def _nodes(selection: Selection) -> str:
    rows, hints = [["id", "name", "tags", "on", "stream", "bytes"]], []
    for node in selection[:MOST_LINES]:
        on = (" to " if is_point_to_point(node) else " and ").join(map(group_name, node.meshes))
        tags = node.tags.without("KIND", "PASS")
        size = printing.size(node.nbytes) if carries_data(node) else ""
        rows.append([node.id, node.name, str(tags), on, node.stream, size])
        hints.append("\n".join(filter(None, [node.source, printing.some(node.weights)])))
    more = len(selection) - MOST_LINES
    return _table(rows, hints) + (_note(f"and {more:,} more") if more > 0 else "")


@_view.register
def _(plan: Plan) -> str:
    name = type(costs_of(plan)).__name__.strip("_").lower()
    expected = chart({f"by {name} costs": simulate(plan, costs_of(plan))})
    programs = [
        _folded(
            f"{printing.count(len(program.instructions), 'instruction')} "
            f"of {group_name(program.devices)}",
            _listing(map(str, program.instructions)),
        )
        for program in programs_of(plan)[:16]
    ]
    return _title(plan) + _hovering(drawing_of(expected).svg(standalone=False)) + "".join(programs)


@_view.register
def _(drawn: Plot) -> str:
    return _hovering(plots.drawing_of(drawn).svg(standalone=False))


@_view.register
def _(costs: LayerCosts) -> str:
    return _title(costs) + _table(layer_table(costs)[:MOST_LINES])


@_view.register
def _(candidate: Candidate) -> str:
    return _listing(str(candidate).split("\n")) + _view(candidate.timeline)


@_view.register
def _(candidates: Candidates) -> str:
    refusals = [["strategy", "why"], *([name, why] for name, why in candidates.refused)]
    refused = _folded("Refused", _table(refusals[:MOST_LINES])) if candidates.refused else ""
    winner = _folded("The fastest, as Python", _listing(str(candidates[0]).split("\n")))
    return (
        _title(candidates)
        + _view(plot(candidates))
        + _table(ranking_table(candidates))
        + winner
        + refused
    )
