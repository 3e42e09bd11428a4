"""Graphviz pictures of the DAG."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.selectors import Selector, check_selector, no_match
from piper.ir.tags import RESERVED
from piper.timelines.timeline import Timeline
from piper.util import io, printing
from piper.util.display import Displayed
from piper.util.limits import bulk, check_printable, listed
from piper.util.progress import announced
from piper.viz.graphviz import dot, folding

MOST_BOXES = 1500
FORMATS = ("svg", "png", "pdf", "dot")
# The wheel's Graphviz lays out in the calling process, where nothing could interrupt it.
_DRAW = (
    "import sys, pygraphviz; graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()); "
    "sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog='dot'))"
)


@dataclass(frozen=True, repr=False)
class Picture(Displayed):
    """A picture of a graph. It shows itself in a notebook, prints as DOT, and saves as a file."""

    _source: str
    _boxes: int

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The suffix chooses svg, png, pdf or dot."""
        path, format_ = io.with_format(path, FORMATS)
        source = self._source.encode()
        return io.write(path, source if format_ == "dot" else render(source, format_))

    def __str__(self) -> str:
        return self._source

    def __repr__(self) -> str:
        return f"<Picture of {printing.count(self._boxes, 'box', 'boxes')}>"


def to_graphviz(
    graph: Graph, path: str | os.PathLike[str], only: Selector | None = None, **options: Any
) -> Path:
    """Saves `dag(graph, only, **options)` as svg, png, pdf or dot, and returns the file's path."""
    return dag(graph, only, **options).save(path)


@bulk
def dag(
    graph: Graph,
    only: Selector | None = None,
    *,
    device: int | None = None,
    highlight: Selector | Timeline | None = None,
    before: Graph | None = None,
    fold: str | Sequence[str] | None = None,
) -> Picture:
    """A picture of the graph, clustered by device.

    Args:
        graph: Such as `plan.graph`, or what a directive returns.
        only: The nodes to draw. By default all.
        device: Draws only what this device takes part in.
        highlight: Marks the nodes that a selector matches, or a timeline's critical path.
        before: An earlier graph, to draw above this one with the differences marked.
        fold: Tags: nodes that differ in nothing else share a box. By default a large graph folds
            its layers, then its middle microbatches, and then its middle stages.
    """
    graphs = {"": graph} if before is None else {"before": before, "after": graph}
    for given in graphs.values():
        if not isinstance(given, Graph):
            raise PiperError(f"Expected a graph, such as plan.graph, not {type(given).__name__}.")
    if before is not None and highlight is not None:
        raise PiperError("With before=, the marks show what changed.\nLeave out highlight=.")
    check_printable([device, fold], PiperError)
    nodes = {title: _chosen(each, only, device, each is graph) for title, each in graphs.items()}
    tags: list[Any] | None = None if fold is None else [fold]
    if isinstance(fold, Iterable) and not isinstance(fold, str):
        tags = listed(fold, PiperError)
    if reserved := [tag for tag in tags or () if tag in RESERVED]:
        raise PiperError(f"A box has one {reserved[0]}, so that cannot be folded.")
    if unknown := [tag for tag in tags or () if not graph.values(tag)]:
        raise PiperError(
            f"There is no tag {unknown[0]} to fold.\nTags present: {ir_of(graph).dag.index}."
        )
    key = folding.automatic(max(nodes.values(), key=len)) if tags is None else folding.by_tags(tags)
    boxes = {title: folding.boxes(chosen, key) for title, chosen in nodes.items()}
    count = sum(map(len, boxes.values()))
    if count > MOST_BOXES:
        raise PiperError(
            f"{count:,} boxes are too many to lay out; the limit is {MOST_BOXES:,}.\n"
            "Fold more tags, or draw a part, for example with only=where(MB=range(4))."
        )
    if before is None:
        meaning, marks = _highlighted(graph, highlight)
        panels = [_panel("", graph, boxes[""], *marks)]
    else:
        meaning = "changed"
        panels = [
            _panel("before", before, boxes["before"], *_differences(before, graph)),
            _panel("after", graph, boxes["after"], *_differences(graph, before)),
        ]
    return Picture(dot.source(panels, meaning), count)


Marks = tuple[Collection[str], Collection[tuple[str, str]]]
"""Nodes and edges, by their ids."""


def _chosen(graph: Graph, only: Selector | None, device: int | None, strict: bool) -> list[Node]:
    """Returns the nodes to draw. With `strict`, it is an error if there are none."""
    nodes = list(graph.nodes if only is None else graph.select(only))
    if strict and only is not None and not nodes:
        raise no_match(only, ir_of(graph).dag.index)
    if device is not None:
        meshes = {mesh for mesh in ir_of(graph).strategy.meshes if device in mesh}
        nodes = [node for node in nodes if not meshes.isdisjoint(node.meshes)]
        if strict and not nodes:
            known = printing.devices(sorted(graph.devices()))
            raise PiperError(f"Device {device!r} has none of these nodes. The graph has {known}.")
    return nodes


def _highlighted(graph: Graph, highlight: Selector | Timeline | None) -> tuple[str, Marks]:
    """Returns the legend's words for `highlight`, and what it marks."""
    if highlight is None:
        return "", ((), ())
    if isinstance(highlight, Timeline):
        path = [event.node for event in highlight.critical_path]
        if missing := next((id for id in path if id not in ir_of(graph).dag.ops), None):
            raise PiperError(f"The timeline is of another graph: this one has no node {missing}.")
        return "critical path", (set(path), set(pairwise(path)))
    selected = graph.select(check_selector(highlight))
    if not selected:
        raise no_match(highlight, ir_of(graph).dag.index)
    return "selected", ({node.id for node in selected}, ())


def _differences(graph: Graph, other: Graph) -> Marks:
    """What `graph` has, and `other` has not or has otherwise."""
    nodes = {node.id for node in set(graph.nodes) - set(other.nodes)}
    return nodes, {edge[:2] for edge in set(graph.edges) - set(other.edges)}


def _panel(
    title: str,
    graph: Graph,
    boxes: Sequence[folding.Box],
    nodes: Collection[str],
    edges: Collection[tuple[str, str]],
) -> dot.Panel:
    box_of = {node.id: position for position, box in enumerate(boxes) for node in box}
    marked = {box_of[id] for id in nodes if id in box_of}
    between = {(box_of[a], box_of[b]) for a, b in edges if a in box_of and b in box_of}
    return dot.Panel(title, boxes, folding.arrows(graph, boxes), marked, between)


def can_render() -> bool:
    return bool(shutil.which("dot") or importlib.util.find_spec("pygraphviz"))


@announced("laying out the picture")
def render(source: bytes, format_: str) -> bytes:
    """Has Graphviz lay out DOT source, and returns the contents of the file."""
    if not can_render():
        raise PiperError(
            "Drawing needs Graphviz.\nInstall it, or Piper's extra 'pictures', or write a .dot file."
        )
    command = (
        ["dot", f"-T{format_}"] if shutil.which("dot") else [sys.executable, "-c", _DRAW, format_]
    )
    try:
        return subprocess.run(
            command, input=source, capture_output=True, check=True, timeout=120
        ).stdout
    except subprocess.TimeoutExpired:
        raise PiperError("Graphviz took over two minutes.\nDraw a part, with only=.") from None
    except subprocess.CalledProcessError as error:
        raise PiperError(f"Graphviz failed: {error.stderr.decode(errors='replace')}") from None
