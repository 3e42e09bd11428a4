"""Flat shapes, and the two ways to show them: SVG for pages, and matplotlib for PDF and PNG."""

import io
import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import Literal, NamedTuple

from piper.errors import PiperError
from piper.viz.palette import INK, printable

PAGE_INK = "currentColor"
"""That of the text around the drawing, so that it suits any theme."""

_FONTS = ("Helvetica", "Arial", "Liberation Sans", "DejaVu Sans")
_WIDE_FONTS = ("Noto Sans CJK JP", "Noto Sans CJK SC", "Arial Unicode MS", "PingFang SC")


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
    """A line of text. `y` is its baseline."""

    x: float
    y: float
    text: str
    size: float = 11
    anchor: Literal["start", "middle", "end"] = "start"
    colour: str = PAGE_INK
    bold: bool = False
    room: float | None = None
    """The width of the cell that it labels. It shows only if it fits in that."""

    @property
    def fits(self) -> bool:
        return self.room is None or text_width(self.text, self.size) <= self.room


class Line(NamedTuple):
    """A line through points, or with `fill` a polygon. `hint` is its tooltip."""

    points: Sequence[tuple[float, float]]
    stroke: str | None = PAGE_INK
    width: float = 0.5
    fill: str | None = None
    opacity: float = 1.0
    hint: str = ""


class Group(NamedTuple):
    """Shapes that a notebook's script treats as one, under the SVG `attributes` that it looks for."""

    attributes: dict[str, str]
    shapes: list[Box | Text | Line]


def text_width(text: str, size: float = 11) -> float:
    """Estimates the width of `text`, erring on the wide side."""
    return size * sum(0.56 if ord(character) < 0x2E80 else 1.0 for character in text)


def ticks(end: float, most: int) -> list[float]:
    """Returns round numbers from 0 to `end`, with at most `most` intervals between them."""
    unit = 10.0 ** math.floor(math.log10(end / most))
    step = unit * next(factor for factor in (1, 2, 5, 10, 20) if unit * factor >= end / most)
    return [count * step for count in range(int(end / step * (1 + 1e-9)) + 1)]


@dataclass
class Drawing:
    """A page of shapes, in points from its top left corner. Later shapes lie on top."""

    width: float
    height: float = 0.0
    shapes: list[Box | Text | Line | Group] = field(default_factory=list)
    attributes: dict[str, str] = field(default_factory=dict)

    def svg(self, standalone: bool) -> str:
        """Returns the SVG. A `standalone` one has a white page; in a notebook it takes the theme's."""
        size = f'viewBox="0 0 {self.width:g} {self.height:g}" width="{self.width:g}"'
        page = f'color="{INK}"' if standalone else 'style="max-width:100%;height:auto"'
        font = f'font-family="{",".join(_FONTS)},sans-serif"'
        paper = '<rect width="100%" height="100%" fill="white"/>' if standalone else ""
        page += "".join(f' {name}="{value}"' for name, value in self.attributes.items())
        head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} height="{self.height:g}" {page} {font}>'
        return "".join([head, paper, *self._elements(self.shapes), "</svg>"])

    def _elements(self, shapes: Sequence[Box | Text | Line | Group]) -> Iterator[str]:
        for shape in shapes:
            if isinstance(shape, Group):
                pairs = "".join(f' {name}="{value}"' for name, value in shape.attributes.items())
                yield from (f"<g{pairs}>", *self._elements(shape.shapes), "</g>")
                continue
            if isinstance(shape, Text):
                x, y, text, size, anchor, colour, bold, room = shape
                style = f'font-size="{size:g}" text-anchor="{anchor}" fill="{colour}"'
                if bold:
                    style += ' font-weight="bold"'
                if room is not None:
                    style += f' data-room="{room:.3f}" data-needs="{text_width(text, size):.1f}"'
                if not shape.fits:
                    style += ' visibility="hidden"'
                style += ' pointer-events="none"'
                yield f'<text x="{x:.3f}" y="{y:.1f}" {style}>{escape(printable(text))}</text>'
                continue
            if isinstance(shape, Box):
                name, thickness = "rect", shape.stroke_width
                place = 'x="{:.3f}" y="{:.1f}" width="{:.3f}" height="{:.1f}"'.format(*shape)
            else:
                name, thickness = "polyline", shape.width
                place = 'points="{}"'.format(" ".join(f"{x:.1f},{y:.1f}" for x, y in shape.points))
            style = f'fill="{shape.fill or "none"}"'
            if shape.stroke:
                style += f' stroke="{shape.stroke}" stroke-width="{thickness:g}"'
            if shape.opacity < 1:
                style += f' opacity="{shape.opacity:g}"'
            hint = "\n".join(escape(printable(line)) for line in shape.hint.split("\n"))
            if hint:
                yield f"<{name} {place} {style}><title>{hint}</title></{name}>"
            else:
                yield f"<{name} {place} {style}/>"

    def file(self, format_: str) -> bytes:
        """Returns the contents of an svg, pdf or png file."""
        if format_ == "svg":
            return self.svg(standalone=True).encode()
        try:
            import matplotlib
            from matplotlib import font_manager, patches
            from matplotlib.collections import PatchCollection
            from matplotlib.figure import Figure
        except ImportError:
            raise PiperError(
                f".{format_} needs matplotlib.\nInstall Piper's extra 'pictures', or write .svg."
            ) from None

        def ink(colour: str | None) -> str:
            return INK if colour == PAGE_INK else colour or "none"

        installed = set(font_manager.get_font_names())
        fonts = [name for name in (*_FONTS, *_WIDE_FONTS) if name in installed]
        figure = Figure(figsize=(self.width / 72, self.height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        axes.set_axis_off()
        flat: list[patches.Patch] = []
        groups = (each.shapes if isinstance(each, Group) else [each] for each in self.shapes)
        for shape in (shape for group in groups for shape in group):
            if isinstance(shape, Text):
                if not shape.fits:
                    continue
                side = {"start": "left", "middle": "center", "end": "right"}[shape.anchor]
                style = {"color": ink(shape.colour), "weight": "bold" if shape.bold else "normal"}
                text = axes.text(shape.x, shape.y, printable(shape.text), parse_math=False)
                text.set(size=shape.size, ha=side, family=fonts, **style)
                continue
            if isinstance(shape, Box):
                flat.append(patches.Rectangle(shape[:2], *shape[2:4], lw=shape.stroke_width))
            else:
                flat.append(patches.Polygon(list(shape.points), closed=False, lw=shape.width))
            flat[-1].set(
                facecolor=ink(shape.fill), edgecolor=ink(shape.stroke), alpha=shape.opacity
            )
        axes.add_collection(PatchCollection(flat, match_original=True), autolim=False)
        file = io.BytesIO()
        # Type 42 keeps text as text, and is what publishers accept.
        with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")
            figure.savefig(file, format=format_, dpi=144)
        return file.getvalue()
