"""How things show themselves in a notebook.

A view is plain HTML in the colour of the text around it, so it suits any theme. It defines no id, style
sheet or global, so any number can share a page. Its pictures are images, which a script makes
interactive where scripts may run.
"""

from functools import singledispatch

from piper.viz.notebook import charts, graphs, plans, timelines
from piper.viz.notebook.markup import listing


@singledispatch
def _content(strategy: object) -> str:
    return listing(repr(strategy).split("\n"))


_content.register(charts.chart_view)
_content.register(charts.plot_view)
_content.register(graphs.graph_view)
_content.register(graphs.picture_view)
_content.register(graphs.selection_view)
_content.register(plans.candidate_view)
_content.register(plans.candidates_view)
_content.register(plans.layer_costs_view)
_content.register(plans.plan_view)
_content.register(timelines.comparison_view)
_content.register(timelines.findings_view)
_content.register(timelines.timeline_view)


def view(thing: object) -> str:
    """Returns the HTML for any `Displayed` object."""
    # MathJax would take what lies between two dollar signs for a formula.
    classes = "piper tex2jax_ignore mathjax_ignore"
    style = "font-family:sans-serif;font-size:13px;line-height:1.5;width:100%"
    return f'<div class="{classes}" style="{style}">{_content(thing)}</div>'
