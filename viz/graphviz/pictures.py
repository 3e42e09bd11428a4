"""Graphviz pictures of the DAG."""

import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.selectors import Selectable, check_selector, no_match
from piper.ir.tags import RESERVED
from piper.timelines.timeline import Timeline
from piper.util import io, printing
from piper.util.display import Displayed
from piper.util.limits import bulk, check_printable, listed
from piper.util.progress import announced
from piper.viz.graphviz import dot, folding
from piper.viz.graphviz.overview import places

MOST_BOXES = 1500
LONGEST_PATH = 20
"""The most boxes side by side before a plan gets an overview."""
FORMATS = ("svg", "png", "pdf", "dot")
_NO_ORDER = "For the order of the work, use overview=False, or --no-overview."
# The wheel's Graphviz lays out in the calling process, where nothing could interrupt it.
_DRAW = (
    "import sys, pygraphviz; graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()); "
    "sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog='dot'))"
)


@dataclass(frozen=True, repr=False)
class Picture(Displayed):
    """A picture of a graph, as `dag` returns it.

    It shows itself in a notebook, prints as DOT source, and saves as a file.

    Example:
        >>> import piper
        >>> picture = piper.viz.dag(piper.synthetic(2))
        >>> picture
        <Picture of 5 boxes>
        >>> print(picture)
        digraph {...
    """

    _source: str
    _panels: Sequence[dot.Panel] = field(compare=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the picture to a file.

        Args:
            path: The file. Its suffix chooses the format: svg, png, pdf or dot. All but dot need
                Graphviz, or Piper's extra `pictures`.

        Returns:
            The file's path.

        Example:
            >>> import piper
            >>> piper.viz.dag(piper.synthetic(2)).save("step.dot").name
            'step.dot'
        """
        path, format_ = io.with_format(path, FORMATS)
        source = self._source.encode()
        return io.write(path, source if format_ == "dot" else render(source, format_))

    @property
    def _boxes(self) -> int:
        return sum(len(panel.boxes) for panel in self._panels)

    def __str__(self) -> str:
        return self._source

    def __repr__(self) -> str:
        return f"<Picture of {printing.count(self._boxes, 'box', 'boxes')}>"


def panels_of(picture: Picture) -> Sequence[dot.Panel]:
    return picture._panels


def to_graphviz(
    graph: Graph, path: str | os.PathLike[str], only: Selectable | None = None, **options: Any
) -> Path:
    """Draws a graph into a file, as `dag(graph, only, **options).save(path)` does.

    Args:
        graph: The graph to draw, such as `plan.graph`.
        path: The file. Its suffix chooses the format: svg, png, pdf or dot.
        only: The nodes to draw. By default all.
        **options: The other arguments of `dag`.

    Returns:
        The file's path.

    Example:
        >>> import piper
        >>> graph = piper.recipe(pp=2, microbatches=2, over="LAYER")(piper.synthetic(4))
        >>> piper.viz.to_graphviz(graph, "forward.dot", piper.where(PASS="F")).name
        'forward.dot'
    """
    return dag(graph, only, **options).save(path)


@bulk
def dag(
    graph: Graph,
    only: Selectable | None = None,
    *,
    device: int | None = None,
    highlight: Selectable | Timeline | None = None,
    before: Graph | None = None,
    fold: str | Sequence[str] | None = None,
    overview: bool | None = None,
) -> Picture:
    """Draws a graph as boxes and arrows, with a frame around the work of each mesh.

    Args:
        graph: The graph to draw: what `capture` or a directive returns, or `plan.graph`.
        only: The nodes to draw. By default all.
        device: Draws only what this device takes part in.
        highlight: Marks the nodes that a selector matches, or a timeline's critical path.
        before: An earlier graph, to draw next to this one with the differences marked.
        fold: A tag or several. Nodes that differ in nothing else share a box, so `()` folds nothing.
            By default a large graph folds by itself.
        overview: True draws a column for each stage or layer, with all microbatches in one box.
            False draws the order of the microbatches from left to right. By default, a captured
            model and a plan that would be too wide to read get an overview.

    Returns:
        A picture, which shows itself in a notebook and has `save`.

    Example:
        >>> import piper
        >>> graph = piper.recipe(pp=4, microbatches=16, over="LAYER")(piper.synthetic(32))
        >>> piper.viz.dag(graph)
        <Picture of 18 boxes>
        >>> piper.viz.dag(graph, overview=False)
        <Picture of 228 boxes>
    """
    graphs = {"": graph} if before is None else {"before": before, "after": graph}
    for given in graphs.values():
        if not isinstance(given, Graph):
            raise PiperError(f"Expected a graph, such as plan.graph, not {type(given).__name__}.")
    if before is not None and highlight is not None:
        raise PiperError("With before=, the marks show what changed.\nLeave out highlight=.")
    check_printable([device, fold], PiperError)
    if not isinstance(overview, bool | None):
        raise PiperError(f"overview is True, False or None, not {printing.brief(overview)}.")
    if overview and fold is not None:
        raise PiperError("An overview chooses what to fold.\nLeave out fold= or overview=.")
    nodes = {title: _chosen(each, only, device, each is graph) for title, each in graphs.items()}
    if overview is None:
        is_free = before is None and fold is None
        overview = is_free and _needs_overview(graph, nodes[""], highlight)
    if before is None:
        meaning, highlighted = _highlighted(graph, highlight)
        marks = {"": highlighted}
    else:
        meaning = "changed"
        marks = {"before": _differences(before, graph), "after": _differences(graph, before)}
    if overview:
        panels = [_overview(title, graphs[title], nodes[title]) for title in graphs]
    else:
        key = _key(graph, max(nodes.values(), key=len), fold)
        panels = _in_order(graphs, {title: folding.boxes(nodes[title], key) for title in graphs})
    panels = [_marked(panel, *marks[panel.title]) for panel in panels]
    hides_order = overview and any(edge.kind == "order" for edge in graph.edges)
    return Picture(dot.source(panels, meaning, _NO_ORDER if hides_order else ""), panels)


def _has_microbatches(nodes: Iterable[Node]) -> bool:
    """Whether they belong to several microbatches, or to several pieces of one."""
    return len({node.number for node in nodes} - {""}) > 1


def _needs_overview(
    graph: Graph, nodes: Sequence[Node], highlight: Selectable | Timeline | None
) -> bool:
    if not _has_microbatches(nodes):
        is_captured = len(graph.devices()) == 1 and not any(node.communicates for node in nodes)
        return is_captured or len(nodes) > folding.UNFOLDED
    if highlight is not None:  # its marks may tell microbatches apart
        return False
    if len(nodes) <= folding.UNFOLDED and len(nodes) < len(graph.nodes):  # a few chosen nodes
        return False
    passes = folding.boxes(nodes, folding.automatic(nodes))
    if len(passes) > folding.UNFOLDED:
        return True
    return folding.longest_path(folding.links(graph, passes)) > LONGEST_PATH


def _key(graph: Graph, nodes: Sequence[Node], fold: str | Sequence[str] | None) -> folding.Key:
    """Returns the key by which nodes share a box, for the argument `fold`."""
    if fold is None:
        return folding.automatic(nodes)
    tags: list[Any] = [fold]
    if isinstance(fold, Iterable) and not isinstance(fold, str):
        tags = listed(fold, PiperError)
    if reserved := [tag for tag in tags if tag in RESERVED]:
        raise PiperError(f"A box has one {reserved[0]}, so that cannot be folded.")
    if unknown := [tag for tag in tags if not graph.values(tag)]:
        raise PiperError(
            f"There is no tag {unknown[0]} to fold.\nTags present: {ir_of(graph).dag.index}."
        )
    return folding.by_tags(tags)


def _check_size(boxes: int) -> None:
    if boxes > MOST_BOXES:
        raise PiperError(
            f"{boxes:,} boxes are too many to lay out; the limit is {MOST_BOXES:,}.\n"
            "Fold more tags, or draw a part, for example with only=where(MB=range(4))."
        )


def _in_order(
    graphs: Mapping[str, Graph], boxes: Mapping[str, Sequence[folding.Box]]
) -> list[dot.Panel]:
    """Returns a panel for each graph, in which all arrows point to the right."""
    _check_size(sum(map(len, boxes.values())))
    return [
        dot.Panel(title, graph, boxes[title], folding.arrows(graph, boxes[title]))
        for title, graph in graphs.items()
    ]


def _overview(title: str, graph: Graph, nodes: Sequence[Node]) -> dot.Panel:
    nodes = [node for node in nodes if node.name != "signal"] or nodes  # those only keep an order
    place_of = places(graph, nodes)
    boxes = folding.boxes(nodes, lambda node: place_of[node.id])
    _check_size(len(boxes))
    # Between boxes that hold all microbatches, the order would run both ways.
    links = {pair: kind for pair, kind in folding.links(graph, boxes).items() if kind == "data"}
    arrows = folding.without_implied(links, boxes)
    return dot.Panel(title, graph, boxes, arrows, [place_of[box[0].id] for box in boxes])


Marks = tuple[Collection[str], Collection[tuple[str, str]]]
"""Nodes and edges, by their ids."""


def _chosen(graph: Graph, only: Selectable | None, device: int | None, strict: bool) -> list[Node]:
    """Returns the nodes to draw. With `strict`, it is an error if there are none."""
    nodes = list(graph.nodes if only is None else graph.select(only))
    if strict and only is not None and not nodes:
        raise no_match(check_selector(only), ir_of(graph).dag.index)
    if device is not None:
        meshes = {mesh for mesh in ir_of(graph).strategy.meshes if device in mesh}
        nodes = [node for node in nodes if not meshes.isdisjoint(node.meshes)]
        if strict and not nodes:
            known = printing.devices(sorted(graph.devices()))
            raise PiperError(f"Device {device!r} has none of these nodes. The graph has {known}.")
    return nodes


def _highlighted(graph: Graph, highlight: Selectable | Timeline | None) -> tuple[str, Marks]:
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
        raise no_match(check_selector(highlight), ir_of(graph).dag.index)
    return "selected", ({node.id for node in selected}, ())


def _differences(graph: Graph, other: Graph) -> Marks:
    """What `graph` has, and `other` has not or has otherwise."""
    nodes = {node.id for node in set(graph.nodes) - set(other.nodes)}
    return nodes, {edge[:2] for edge in set(graph.edges) - set(other.edges)}


def _marked(
    panel: dot.Panel, nodes: Collection[str], edges: Collection[tuple[str, str]]
) -> dot.Panel:
    box_of = folding.positions(panel.boxes)
    return panel._replace(
        marked={box_of[id] for id in nodes if id in box_of},
        marked_arrows={(box_of[a], box_of[b]) for a, b in edges if a in box_of and b in box_of},
    )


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
