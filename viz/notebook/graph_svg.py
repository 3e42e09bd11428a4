"""Rewrites Graphviz's SVG for a page: in the page's colours, smaller, and with names for the script."""

from collections.abc import Iterable, Iterator
from xml.etree import ElementTree

from piper.viz.graphviz import dot

_PIXELS_PER_POINT = 4 / 3
_KEEP_SPACES = "{http://www.w3.org/XML/1998/namespace}space"


def for_a_page(rendered: bytes) -> str:
    """Returns the SVG with `data-box` on each box, and `data-arrow` on each arrow with both its ends."""
    root = ElementTree.fromstring(rendered)
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    [drawing] = root
    groups = [_simplified(child) for child in drawing if "class" in child.attrib]
    _page, *legend = _shapes(child for child in drawing if "class" not in child.attrib)
    drawing[:] = [*legend, *groups]
    drawing.attrib = {
        "transform": drawing.attrib["transform"],
        "font-family": "Helvetica,Arial,sans-serif",
    }
    *_, width, height = map(float, root.attrib["viewBox"].split())
    root.attrib = {
        "xmlns": "http://www.w3.org/2000/svg",
        "viewBox": f"0 0 {width:g} {height:g}",
        "width": f"{width * _PIXELS_PER_POINT:.0f}",
        "height": f"{height * _PIXELS_PER_POINT:.0f}",
    }
    root.text = drawing.text = drawing.tail = None
    return ElementTree.tostring(root, encoding="unicode")


def _simplified(group: ElementTree.Element) -> ElementTree.Element:
    """Returns a box, an arrow or a frame without its ids, links and tooltips."""
    name, simple = group.findtext("title", ""), ElementTree.Element("g")
    match group.get("class"):
        case "node":
            simple.set("data-box", name)
        case "edge":
            simple.set("data-arrow", name.replace("->", " "))
    simple.extend(list(_shapes(group)))
    return simple


def _shapes(elements: Iterable[ElementTree.Element]) -> Iterator[ElementTree.Element]:
    """Yields the shapes and texts among `elements` and within their links, in the page's colour."""
    for element in elements:
        if element.tag in ("g", "a"):
            yield from _shapes(element)
        elif element.tag != "title":
            element.tail, is_padded = None, (element.text or "").startswith(" ")
            element.attrib = {
                name: "currentColor" if value == dot.LINE else value
                for name, value in element.items()
                if name != "font-family" and (name != _KEEP_SPACES or is_padded)
            }
            yield element
