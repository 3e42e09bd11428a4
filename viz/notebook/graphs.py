"""The views of graphs, of their pictures and of selections."""

from piper.errors import PiperError
from piper.graph import Graph
from piper.ir.nodes import Selection, carries_data
from piper.util import printing
from piper.viz.graphviz import pictures
from piper.viz.graphviz.pictures import Picture, dag, panels_of
from piper.viz.notebook.box_details import box_details, devices_of
from piper.viz.notebook.graph_svg import for_a_page
from piper.viz.notebook.markup import MOST_LINES, folded, listing, note, rest, table, title
from piper.viz.notebook.viewer import viewer


def picture_view(picture: Picture) -> str:
    if not pictures.can_render():
        return note("For a picture, install Graphviz or Piper's extra 'pictures'.")
    svg = for_a_page(pictures.render(str(picture).encode(), "svg"))
    return viewer(svg, picture, "graph", box_details(panels_of(picture)))


def graph_view(graph: Graph) -> str:
    try:
        nodes = listing(str(graph.nodes[: MOST_LINES + 1]).split("\n"))
        return title(graph) + picture_view(dag(graph)) + folded("Nodes", nodes)
    except PiperError as error:  # half way through a strategy, there may be no DAG yet
        return title(graph) + note(error)


def selection_view(selection: Selection) -> str:
    rows, hints = [["id", "name", "tags", "on", "stream", "bytes"]], []
    for node in selection[:MOST_LINES]:
        tags = node.tags.without("KIND", "PASS")
        size = printing.size(node.nbytes) if carries_data(node) else ""
        rows.append([node.id, node.name, str(tags), devices_of(node), node.stream, size])
        hints.append("\n".join(filter(None, [node.source, printing.some(node.weights)])))
    left_out = rest(len(selection) - MOST_LINES, "node")
    return note(printing.count(len(selection), "node")) + table(rows, hints) + left_out
