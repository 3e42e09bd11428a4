"""What a click on a box shows: its source lines, its tags and its neighbours."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypedDict

from piper.ir.nodes import Node
from piper.ir.offloading import is_point_to_point
from piper.util import printing
from piper.util.source_line import SourceLine
from piper.viz.graphviz import dot, folding, labels
from piper.viz.wording import printable

_MOST_SOURCES = 5


class BoxDetails(TypedDict):
    """What the script knows of a box, beside the words in it."""

    sources: list[tuple[str, str]]
    """Places in the model's code, each with the text of its line if that can be read."""
    facts: dict[str, str]
    needs: dict[str, str]
    """By name, each box that it waits for, and whether for "data" or by an "order"."""


def box_details(panels: Sequence[dot.Panel]) -> dict[str, BoxDetails]:
    """Returns the details of each box, by its name in the picture."""
    details = {}
    for number, panel in enumerate(panels):
        names = dot.box_names(panels, number)
        undrawn = _undrawn_neighbours(panel)
        for position, box in enumerate(panel.boxes):
            facts = _facts(box) | {"Neighbours not drawn": _some(undrawn[position])}
            details[names[position]] = BoxDetails(
                sources=_sources(box),
                facts={name: printable(text, 400) for name, text in facts.items() if text},
                needs={},
            )
        for (source, target), kind in folding.links(panel.graph, panel.boxes).items():
            details[names[target]]["needs"][names[source]] = kind
    return details


def devices_of(node: Node) -> str:
    """Says where a node runs, as in "devices 0, 1 to devices 2, 3"."""
    return (" to " if is_point_to_point(node) else " and ").join(
        map(printing.device_group, node.meshes)
    )


def _some(texts: Iterable[str]) -> str:
    return printing.some(list(dict.fromkeys(texts)))


def _facts(box: folding.Box) -> dict[str, str]:
    nodes = labels.main_nodes(box)
    values = labels.tag_values(node.tags for node in nodes)
    on_each_mesh = {node.meshes: node for node in nodes}.values()
    return {
        "Tags": "  ".join(f"{tag}={labels.span(taken)}" for tag, taken in values.items()),
        "Runs on": _some(map(devices_of, on_each_mesh)),
        "Stream": _some(node.stream for node in box),
        "Weights": _some(weight for node in nodes for weight in node.weights),
        "Node" if len(box) == 1 else "Nodes": _some(node.id for node in box),
    }


def _sources(box: folding.Box) -> list[tuple[str, str]]:
    """Returns the lines at which the nodes of a box begin, in the model's order."""
    nodes = sorted(labels.main_nodes(box), key=lambda node: node.region or 0)
    # Lines of two notebook cells can have the same place, and differ in their text.
    lines = {id(node.source): node.source for node in nodes if node.source}
    sources = list(dict.fromkeys((printable(line), _text_of(line)) for line in lines.values()))
    if (more := len(sources) - _MOST_SOURCES) > 0:
        sources[_MOST_SOURCES:] = [(f"and {more} more", "")]
    return sources


def _text_of(line: str) -> str:
    return printable(line.text()) if isinstance(line, SourceLine) else ""


def _undrawn_neighbours(panel: dot.Panel) -> dict[int, list[str]]:
    """Returns the ids of the nodes next to each box that `only=` or `device=` have left out."""
    box_of = folding.positions(panel.boxes)
    undrawn: dict[int, list[str]] = defaultdict(list)
    for source, target, _ in panel.graph.edges:
        for own, other in [(source, target), (target, source)]:
            if own in box_of and other not in box_of:
                undrawn[box_of[own]].append(other)
    return undrawn
