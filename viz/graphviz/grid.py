"""Turns the places of an overview into coordinates, so that Graphviz has only the arrows to route.

Its own layout keeps neither the order of a row nor a straight column.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from piper.viz.graphviz.overview import GridPlace

FONT_SIZE = 11
_CHARACTER, _LINE = 0.6 * FONT_SIZE, 1.25 * FONT_SIZE
_ACROSS, _DOWN = 20, 20
"""The room between two boxes."""
_HEADING = 24

T = TypeVar("T")


class Rectangle(NamedTuple):
    """In points, with y growing upwards as in Graphviz."""

    left: float
    bottom: float
    right: float
    top: float


def laid_out(
    places: Sequence[GridPlace],
    labels: Sequence[Sequence[str]],
    headings: Sequence[str],
    top: float,
) -> list[Rectangle]:
    """Returns the rectangle of each box, below `top`.

    Boxes are given in the order of their data, each with its lines and the heading of its frame.
    """
    widths: dict[float, float] = defaultdict(float)
    heights: dict[Hashable, float] = defaultdict(float)
    for place, lines, heading in zip(places, labels, headings, strict=True):
        needed = max(14 + max(map(_width, lines)), _width(heading) - 14)
        widths[place.column] = max(widths[place.column], needed)
        heights[place.row] = max(heights[place.row], _height(lines))
    lefts = _stacked(sorted(widths), widths, _ACROSS)
    rows = dict.fromkeys(place.row for place in sorted(places, key=lambda place: place.band))
    depths = _stacked(rows, heights, _DOWN)
    rectangles = []
    for place in places:
        left, upper = lefts[place.column], top - depths[place.row]
        rectangles.append(
            Rectangle(left, upper - heights[place.row], left + widths[place.column], upper)
        )
    return rectangles


def frame_around(rectangles: Iterable[Rectangle]) -> Rectangle:
    """Returns a rectangle around others, with room for a heading at its top."""
    lefts, bottoms, rights, tops = zip(*rectangles, strict=True)
    return Rectangle(min(lefts) - 7, min(bottoms) - 7, max(rights) + 7, max(tops) + _HEADING)


def _width(line: str) -> float:
    return _CHARACTER * sum(1 if ord(character) < 0x2E80 else 1.7 for character in line)


def _height(lines: Sequence[str]) -> float:
    return 10 + _LINE * len(lines)


def _stacked(keys: Iterable[T], sizes: Mapping[T, float], room: float) -> dict[T, float]:
    """Returns where each starts, if they follow one another with `room` in between."""
    starts, end = {}, 0.0
    for key in keys:
        starts[key] = end
        end += sizes[key] + room
    return starts
