"""The legend of a drawn chart."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from piper.util.source_info import warn
from piper.viz.charts.options import (
    CAPACITY,
    CRITICAL_PATH,
    ENTRIES,
    OTHER_DEVICES,
    PAIR,
    ChartOptions,
)
from piper.viz.charts.page import LEADING, ChartPage
from piper.viz.drawing import Box, Line, Text
from piper.viz.wording import printable

_LINES = {OTHER_DEVICES: 1.2, CAPACITY: 1.0, CRITICAL_PATH: 2.0}
"""The entries that are lines, and their thickness."""


def listed_entries(
    options: ChartOptions, usual: Mapping[str, str], present: Collection[str]
) -> dict[str, str]:
    """Returns the text of each entry to list: the `usual` ones, or those `present` that were chosen."""
    if options.legend is None:
        return {entry: usual[entry] for entry in ENTRIES if entry in usual}
    return {
        entry: printable(text or usual.get(entry, entry))
        for entry, text in options.legend.items()
        if entry in present
    }


def warn_of_absent(options: ChartOptions, present: Collection[str], where: str) -> None:
    if absent := [entry for entry in options.legend or () if entry not in present]:
        warn(f"The legend leaves out {', '.join(map(repr, absent))}, which {where} does not show.")


class ChartLegend:
    """Collects what has been drawn in which colours, and lists it."""

    def __init__(self, page: ChartPage) -> None:
        self._page = page
        self._colours = defaultdict[str, dict[str, None]](dict)
        self._usual: dict[str, str] = {}
        self._listed: set[tuple[str, str]] = set()

    @property
    def present(self) -> Collection[str]:
        return self._colours.keys()

    def note(self, entry: str, colour: str = "", usual: bool = True, text: str = "") -> None:
        """Notes that `entry` has been drawn. Only a `usual` one is listed without being chosen."""
        self._colours[entry] |= {colour: None} if colour else {}
        if usual:
            self._usual[entry] = text or entry

    def draw(self, caption: str = "", among: Iterable[str] = ENTRIES) -> None:
        """Lists, after `caption`, those entries `among` the given ones that are not yet listed."""
        page, em, wanted = self._page, self._page.em, set(among)
        entries = listed_entries(page.options, self._usual, self.present)
        items = [item for item in entries.items() if item[0] in wanted and item not in self._listed]
        self._listed.update(items)
        if caption:
            items.insert(0, ("", caption))
        x: float = page.left
        for entry, text in items:
            colours = self._swatches(entry)
            indent = em * (len(colours) + 0.35) if colours else 0.0
            for line in page.font.wrapped(text, page.right - page.left - indent):
                if x > page.left and x + indent + page.font.width(line) > page.right:
                    x, page.y = page.left, page.y + LEADING * em
                for position, colour in enumerate(colours):
                    self._draw_swatch(entry, colour, x + position * em)
                page.add(Text(x + indent, page.y + em, line))
                x, colours = x + indent + page.font.width(line) + 0.9 * em, []
        if items:
            page.y += LEADING * em

    def _swatches(self, entry: str) -> list[str]:
        """An entry's colours, with the shade of a second stage after its own."""
        colours = self._colours.get(entry, ())
        return sorted(colours, key=lambda colour: colour != self._page.options.colour(entry))

    def _draw_swatch(self, entry: str, colour: str, x: float) -> None:
        page, em = self._page, self._page.em
        top, height = page.y + 0.25 * em, 0.8 * em
        if entry in _LINES:
            page.add(
                Line([(x, top + height / 2), (x + em, top + height / 2)], colour, _LINES[entry])
            )
        elif entry == PAIR:
            page.add(Box(x, top, em, height, None, colour, em / 9))
        else:
            page.add(Box(x, top, em, height, colour))
