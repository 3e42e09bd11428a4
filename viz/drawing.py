"""Flat shapes, and the two ways to show them: SVG for pages, and matplotlib for PDF and PNG."""

import io
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Literal, NamedTuple

from piper.viz.fonts import DEFAULT_FAMILIES, Typeface, pictures_module
from piper.viz.palette import INK
from piper.viz.wording import printable

PAGE_INK = "currentColor"
"""That of the text around the drawing, so that it suits any theme."""

_CJK_FAMILIES = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "PingFang SC")
_LEAST_PIXELS = 1920
"""Across a PNG, so that a narrow one is still sharp in print."""


class Box(NamedTuple):
    """A rectangle, from its top left corner. `hint` is its tooltip."""

    x: float
    y: float
    width: float
    height: float
    fill: str | None
    stroke: str | None = None
    stroke_width: float = 0.5
    opacity: float = 1.0
    hint: str = ""


class Text(NamedTuple):
    """A line of text. `y` is its baseline, and without a `size` it has that of the drawing."""

    x: float
    y: float
    text: str
    anchor: Literal["start", "middle", "end"] = "start"
    colour: str = PAGE_INK
    bold: bool = False
    size: float | None = None
    room: float = 0.0
    """For the label of a cell: the cell's width."""
    needs: float = 0.0
    """For the label of a cell: the room without which it is hidden."""


class Line(NamedTuple):
    """A line through points, or with `fill` a polygon. `hint` is its tooltip."""

    points: Sequence[tuple[float, float]]
    stroke: str | None = PAGE_INK
    width: float = 0.5
    fill: str | None = None
    opacity: float = 1.0
    hint: str = ""


Drawn = Box | Text | Line


class ShapeGroup(NamedTuple):
    """Shapes that a notebook's script treats alike. It finds them by these SVG attributes."""

    attributes: Mapping[str, str]
    shapes: list[Drawn]


def ticks(start: float, end: float, most: int) -> list[float]:
    """Returns the round numbers from `start` to `end`, with at most `most` intervals between them."""
    least = (end - start) / most
    unit = 10.0 ** math.floor(math.log10(least))
    step = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= least)
    first, last = math.ceil(start / step - 1e-9), math.floor(end / step + 1e-9)
    return [count * step for count in range(first, last + 1)]


def time_ticks(start: float, end: float, most: int) -> dict[float, str]:
    """Returns round times and their labels, which have one unit and enough digits to differ."""
    scale, unit = (1, "s") if end >= 1 else (1e3, "ms") if end >= 1e-3 else (1e6, "us")
    return {t: f"{t * scale:.12g} {unit}" if t else "0" for t in ticks(start, end, most)}


def size_ticks(nbytes: float, most: int) -> dict[float, str]:
    """Returns round sizes from 0 to `nbytes`, and their labels."""
    units = ("B", "KiB", "MiB", "GiB")
    power = min(len(units) - 1, max(0, int(math.log(nbytes, 1024))))
    return {
        tick * 1024**power: f"{tick:g} {units[power]}" if tick else "0"
        for tick in ticks(0, nbytes / 1024**power, most)
    }


@dataclass
class Drawing:
    """A page of shapes, in points from its top left corner. Later shapes lie on top."""

    font: Typeface
    width: float
    height: float = 0.0
    shapes: list[Drawn | ShapeGroup] = field(default_factory=list)
    attributes: Mapping[str, str] = field(default_factory=dict)
    """Those of the SVG's root that a notebook's script reads."""

    def visible(self) -> Iterator[Drawn]:
        """Yields the shapes of all groups, but for labels that have no room."""
        for each in self.shapes:
            for shape in each.shapes if isinstance(each, ShapeGroup) else [each]:
                if not isinstance(shape, Text) or shape.needs <= shape.room:
                    yield shape

    def svg(self, standalone: bool) -> str:
        """Returns the SVG. A `standalone` one has a white page; in a notebook it takes the theme's."""
        chosen = [f"'{self.font.family}'"] if self.font.family else []
        unit = "pt" if standalone else ""
        root = {
            "xmlns": "http://www.w3.org/2000/svg",
            "viewBox": f"0 0 {self.width:g} {self.height:g}",
            "width": f"{self.width:g}{unit}",
            "height": f"{self.height:g}{unit}",
            "font-family": ",".join([*chosen, *DEFAULT_FAMILIES, "sans-serif"]),
            "font-size": f"{self.font.size:g}",
            # Or a browser would round the widths of small letters to whole pixels.
            "text-rendering": "geometricPrecision",
        }
        if standalone:
            root["color"] = INK
            paper = '<rect width="100%" height="100%" fill="white"/>'
            elements = [self._embedded_font(), paper, *map(_element, self.visible())]
        else:
            root |= {"style": "max-width:100%;height:auto", **self.attributes}
            elements = list(map(_element, self.shapes))
        return f"<svg{_attributes(root)}>{''.join(elements)}</svg>"

    def _embedded_font(self) -> str:
        if not self.font.family:
            return ""
        texts = [shape for shape in self.visible() if isinstance(shape, Text)]
        rules = (
            self.font.embedded("".join(text.text for text in texts if text.bold == bold), bold)
            for bold in sorted({text.bold for text in texts})
        )
        return f"<style>{''.join(rules)}</style>"

    def file(self, format_: str) -> bytes:
        """Returns the contents of an svg, pdf or png file."""
        if format_ == "svg":
            return self.svg(standalone=True).encode()
        matplotlib = pictures_module("matplotlib", f"Unlike .svg, .{format_}")
        from matplotlib import font_manager, patches
        from matplotlib.collections import PatchCollection
        from matplotlib.figure import Figure

        def ink(colour: str | None) -> str:
            return INK if colour == PAGE_INK else colour or "none"

        installed = set(font_manager.get_font_names())
        families = [name for name in (*DEFAULT_FAMILIES, *_CJK_FAMILIES) if name in installed]
        figure = Figure(figsize=(self.width / 72, self.height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        axes.set_axis_off()
        flat: list[patches.Patch] = []
        for shape in self.visible():
            if isinstance(shape, Text):
                font = font_manager.FontProperties(
                    family=families,
                    weight="bold" if shape.bold else "normal",
                    size=shape.size or self.font.size,
                    fname=self.font.file(shape.bold) or None,
                )
                side = {"start": "left", "middle": "center", "end": "right"}[shape.anchor]
                text = axes.text(shape.x, shape.y, printable(shape.text), parse_math=False)
                text.set(fontproperties=font, ha=side, color=ink(shape.colour), usetex=False)
                continue
            if isinstance(shape, Box):
                flat.append(patches.Rectangle(shape[:2], *shape[2:4], lw=shape.stroke_width))
            else:
                flat.append(patches.Polygon(list(shape.points), closed=False, lw=shape.width))
            flat[-1].set(
                facecolor=ink(shape.fill), edgecolor=ink(shape.stroke), alpha=shape.opacity
            )
        # Snapped to pixels, a narrow box would be wider than it is, or gone.
        axes.add_collection(PatchCollection(flat, match_original=True, snap=False), autolim=False)
        file, dpi = io.BytesIO(), max(144, 72 * _LEAST_PIXELS / self.width)
        # Type 42 keeps text as text, and is what publishers accept.
        with matplotlib.rc_context({"pdf.fonttype": 42, "savefig.bbox": "standard"}):
            figure.savefig(file, format=format_, dpi=dpi, facecolor="white")
        return file.getvalue()


def _attributes(attributes: Mapping[str, str]) -> str:
    return "".join(f' {name}="{value}"' for name, value in attributes.items())


def _number(value: float) -> str:
    """Spells a coordinate along time, finely enough for a zoom of some thousand times."""
    return f"{value:.4f}".rstrip("0").rstrip(".")


def _element(shape: Drawn | ShapeGroup) -> str:
    if isinstance(shape, ShapeGroup):
        return f"<g{_attributes(shape.attributes)}>{''.join(map(_element, shape.shapes))}</g>"
    if isinstance(shape, Text):
        return _text_element(shape)
    if isinstance(shape, Box):
        name, thickness = "rect", shape.stroke_width
        attributes = {
            "x": _number(shape.x),
            "y": _number(round(shape.y, 2)),
            "width": _number(shape.width),
            "height": _number(round(shape.height, 2)),
        }
    else:
        name, thickness = "polyline", shape.width
        attributes = {"points": " ".join(f"{_number(x)},{y:.1f}" for x, y in shape.points)}
    attributes["fill"] = shape.fill or "none"
    if shape.stroke:
        attributes |= {"stroke": shape.stroke, "stroke-width": f"{thickness:.2g}"}
    if shape.opacity < 1:
        attributes["opacity"] = f"{shape.opacity:g}"
    if not shape.hint:
        return f'<{name}{_attributes(attributes)} pointer-events="none"/>'
    hint = "\n".join(escape(printable(line)) for line in shape.hint.split("\n"))
    return f"<{name}{_attributes(attributes)}><title>{hint}</title></{name}>"


def _text_element(text: Text) -> str:
    attributes = {
        "x": _number(text.x),
        "y": f"{text.y:.1f}",
        "text-anchor": text.anchor,
        "fill": text.colour,
        "pointer-events": "none",
    }
    if text.size:
        attributes["font-size"] = f"{text.size:g}"
    if text.bold:
        attributes["font-weight"] = "bold"
    if text.needs:
        attributes |= {"data-room": _number(text.room), "data-needs": _number(text.needs)}
    if text.needs > text.room:
        attributes["visibility"] = "hidden"
    return f"<text{_attributes(attributes)}>{escape(printable(text.text))}</text>"
