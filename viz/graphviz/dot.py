"""Writes boxes and arrows in Graphviz's language."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

import graphviz

from piper.graph import Graph
from piper.ir.tags import PASSES
from piper.util import printing
from piper.viz import palette
from piper.viz.graphviz.folding import Arrows, Box
from piper.viz.graphviz.grid import FONT_SIZE, Rectangle, frame_around, laid_out
from piper.viz.graphviz.labels import Labeller, activity, main_nodes
from piper.viz.graphviz.overview import GridPlace
from piper.viz.wording import printable, spoken

LINE = "#555555"
"""For all that is drawn straight on the page. A notebook puts its theme's colour in its place."""

_ORDER = {"style": "dashed", "color": "#d9822b"}
_MARKED = {"color": palette.ACCENT, "penwidth": "2.5"}
_TITLED = {"labeljust": "l", "labelloc": "t", "fontsize": "16", "color": LINE}
_FRAME = _TITLED | {
    "fontsize": str(FONT_SIZE),
    "style": "filled,rounded",
    "color": "#88888866",
    "fillcolor": "#88888814",
}
_RANKED = {
    "rankdir": "LR",
    "ranksep": "0.25",
    "nodesep": "0.2",
    "newrank": "true",
    # Placing the boxes is what takes long, and its last iterations gain nothing that one can see.
    "nslimit": "4",
    "mclimit": "0.5",
}
_ROUTED = {"layout": "nop", "splines": "true", "esep": "+5", "sep": "+6"}
"""The engine `nop` leaves boxes where they are, and routes the arrows around them."""


class Panel(NamedTuple):
    """One graph of a picture. Its arrows and marks name boxes by their positions."""

    title: str
    graph: Graph
    boxes: Sequence[Box]
    arrows: Arrows
    places: Sequence[GridPlace] = ()
    """In an overview: where each box lies."""
    marked: Collection[int] = ()
    marked_arrows: Collection[tuple[int, int]] = ()


def box_names(panels: Sequence[Panel], number: int) -> list[str]:
    """Returns the names that the boxes of one panel have in the DOT source."""
    prefix = f"p{number}n" if len(panels) > 1 else "n"
    return [f"{prefix}{position}" for position in range(len(panels[number].boxes))]


def _text(text: str) -> str:
    return str(graphviz.escape(printable(text).replace("&", "&amp;")))


def _fill(name: str) -> str:
    """Returns an activity's colour. That of communication is made paler, to carry lines of text."""
    colour = palette.ACTIVITIES[name]
    if name in (*PASSES, "update"):
        return colour
    return "#" + bytes((3 * part + 2 * 255) // 5 for part in bytes.fromhex(colour[1:])).hex()


def _frames(panel: Panel) -> dict[Hashable, list[int]]:
    """Groups the boxes by stage or mesh. What passes between those is under None, and has no frame."""
    frames: dict[Hashable, list[int]] = defaultdict(list)
    for position, box in enumerate(panel.boxes):
        if panel.places:
            frames[panel.places[position].stage].append(position)
        elif any(len(node.meshes) > 1 for node in box):
            frames[None].append(position)
        else:
            frames[frozenset(node.meshes[0] for node in box)].append(position)
    return frames


def _devices(panel: Panel, members: Sequence[int]) -> str:
    """Names the devices of a frame."""
    nodes = [node for position in members for node in panel.boxes[position]]
    meshes = {node.meshes[0] for node in main_nodes(nodes)}
    devices = sorted({device for mesh in meshes for device in mesh})
    if len(meshes) == 1:
        return printing.device_group(devices)
    return f"{len(devices)} devices" if panel.places else f"{len(devices)} more devices"


def _pinned_box(rectangle: Rectangle) -> dict[str, str]:
    """Returns the attributes that fix a box. Graphviz takes a position in points and a size in inches."""
    left, bottom, right, top = rectangle
    return {
        "pos": f"{(left + right) / 2:.1f},{(bottom + top) / 2:.1f}",
        "width": f"{(right - left) / 72:.2f}",
        "height": f"{(top - bottom) / 72:.2f}",
    }


def _pinned_frame(rectangle: Rectangle) -> dict[str, str]:
    """Returns the attributes that fix a frame and its heading."""
    return {
        "bb": ",".join(f"{side:.1f}" for side in rectangle),
        "lp": f"{(rectangle.left + rectangle.right) / 2:.1f},{rectangle.top - 12:.1f}",
    }


def _draw_boxes(dot: Any, panel: Panel, names: Sequence[str], top: float) -> list[Rectangle]:
    """Draws a panel's boxes in their frames. For an overview, it returns their rectangles."""
    labels = list(map(Labeller(panel.graph.nodes).lines, panel.boxes))
    frames, rectangles = _frames(panel), []
    headings = {key: _devices(panel, frames[key]) for key in frames if key is not None}
    if panel.places:
        above = [headings.get(place.stage, "") for place in panel.places]
        rectangles = laid_out(panel.places, labels, above, top)
    for key, members in frames.items():
        with dot.subgraph(name=None if key is None else f"cluster_{names[members[0]]}") as frame:
            if key is not None:
                frame.attr(label=headings[key], tooltip=headings[key], **_FRAME)
                if rectangles:
                    frame.attr(**_pinned_frame(frame_around(rectangles[at] for at in members)))
            for position in members:
                box = panel.boxes[position]
                first, ids = main_nodes(box)[0], printing.some([node.id for node in box])
                frame.node(
                    names[position],
                    graphviz.nohtml("\\n".join(map(_text, labels[position]))),
                    fillcolor=_fill(activity(box)),
                    tooltip=graphviz.nohtml(_text(f"{ids} on {first.stream} {first.source}")),
                    **(_MARKED if position in panel.marked else {}),
                    **(_pinned_box(rectangles[position]) if rectangles else {}),
                )
    return rectangles


def _draw_arrows(dot: Any, panel: Panel, names: Sequence[str]) -> None:
    for (source, target), kind in panel.arrows.items():
        style = {"tooltip": kind}
        if kind == "order":
            style |= _ORDER
        if (source, target) in panel.marked_arrows:
            style |= _MARKED
        dot.edge(names[source], names[target], **style)


def _legend(panels: Sequence[Panel], meaning: str, remark: str) -> str:
    present = {activity(box) for panel in panels for box in panel.boxes}
    cells = [
        f'<td bgcolor="{_fill(name)}"><font color="{palette.INK}"> {spoken(name)} </font></td>'
        for name in palette.ACTIVITIES
        if name in present
    ]
    notes = {"solid: data": LINE}
    if any("order" in panel.arrows.values() for panel in panels):
        notes["dashed: order"] = _ORDER["color"]
    if meaning:
        notes[f"bold: {meaning}"] = palette.ACCENT
    cells += [f'<td><font color="{colour}"> {note} </font></td>' for note, colour in notes.items()]
    rows = f"<tr>{''.join(cells)}</tr>"
    if remark:
        rows += f'<tr><td colspan="{len(cells) + 1}" align="left">{remark}</td></tr>'
    return f'<<table border="0" cellspacing="4">{rows}</table>>'


def source(panels: Sequence[Panel], meaning: str, remark: str) -> str:
    """Returns the DOT source of a picture.

    `meaning` is what its marks stand for, and `remark` goes below the legend.
    """
    font = {"fontname": "Helvetica", "fontsize": str(FONT_SIZE)}
    is_overview = any(panel.places for panel in panels)
    layout = _ROUTED if is_overview else _RANKED
    dot = graphviz.Digraph(
        graph_attr={**font, **layout, "fontcolor": LINE, "tooltip": " "},
        node_attr={**font, "shape": "box", "style": "filled,rounded", "color": LINE},
        edge_attr={"color": LINE, "arrowsize": "0.6"},
    )
    if is_overview:
        dot.node_attr["margin"] = "0.04"
    numbered, top = list(enumerate(panels)), 0.0
    for number, panel in numbered if is_overview else reversed(numbered):  # Graphviz stacks upwards
        names = box_names(panels, number)
        with dot.subgraph(name=f"cluster_{panel.title}" if panel.title else None) as frame:
            rectangles = _draw_boxes(frame, panel, names, top)
            _draw_arrows(frame, panel, names)
            if panel.title:
                frame.attr(label=panel.title, **_TITLED)
            if panel.title and rectangles:
                outline = frame_around([frame_around(rectangles)])
                frame.attr(**_pinned_frame(outline))
                top = outline.bottom - 60
    dot.attr(label=_legend(panels, meaning, remark), labeljust="l")
    return str(dot.source)
