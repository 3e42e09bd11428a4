"""Traces for Perfetto, pictures of graphs, schedule charts, and frames for pandas."""

from piper.viz.charts.schedule_chart import Chart, chart
from piper.viz.frames import to_pandas
from piper.viz.graphviz.pictures import Picture, dag, to_graphviz
from piper.viz.perfetto.traces import to_perfetto
from piper.viz.plots import Plot, plot

__all__ = [
    "Chart",
    "Picture",
    "Plot",
    "chart",
    "dag",
    "plot",
    "to_graphviz",
    "to_pandas",
    "to_perfetto",
]
