"""What a search found, as time against memory."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from piper.autotune.results import Candidate, Candidates
from piper.errors import PiperError
from piper.timelines.timeline import overflow
from piper.util import io, printing
from piper.util.display import Displayed
from piper.viz import palette
from piper.viz.drawing import PAGE_INK, Box, Drawing, Line, Text, ticks

FORMATS = ("svg", "pdf", "png")
_WIDTH, _HEIGHT, _LEFT, _TOP = 560, 260, 70, 40
_FITS, _TOO_LARGE = palette.SECOND_STAGE["F"], palette.WAITS["other devices"]


@dataclass(frozen=True, repr=False)
class Plot(Displayed):
    """A plot of what a search found. It shows itself in a notebook, and saves as a file."""

    _drawing: Drawing

    def save(self, path: str | os.PathLike[str]) -> Path:
        """The suffix chooses svg, pdf or png."""
        path, format_ = io.with_format(path, FORMATS)
        return io.write(path, self._drawing.file(format_))

    def __repr__(self) -> str:
        return "<Plot of time against memory>"


def drawing_of(plot: Plot) -> Drawing:
    return plot._drawing


def plot(candidates: Candidates) -> Plot:
    """Each strategy's step time against its peak memory. A line joins those that none beats in both."""
    if not isinstance(candidates, Candidates):
        raise PiperError(f"plot takes what search returns, not {type(candidates).__name__}.")
    every = [*candidates.too_large, *candidates[::-1]]
    best = candidates[0]
    # The limit may be above the device's memory.
    too_large = {*candidates.too_large, *(each for each in candidates if overflow(each.timeline))}
    limit = candidates.memory_limit
    most = max(each.peak_memory for each in every) or 1
    # A few that are far off would squeeze all others into a corner.
    widest = 1.05 * (min(most, 2 * limit) if limit else most)
    tallest = 1.05 * min(max(each.step_time for each in every), 3 * best.step_time) or 1.0
    shown = [each for each in every if each.peak_memory <= widest and each.step_time <= tallest]

    def point(nbytes: float, seconds: float) -> tuple[float, float]:
        return _LEFT + nbytes / widest * _WIDTH, _TOP + (1 - seconds / tallest) * _HEIGHT

    drawing = Drawing(_LEFT + _WIDTH + 30, _TOP + _HEIGHT + 56, list(_axes(point, widest, tallest)))
    add = drawing.shapes.append
    if limit and limit <= widest:
        add(Line([point(limit, 0), point(limit, tallest)], palette.ACCENT, 1))
        add(Text(point(limit, 0)[0] - 4, _TOP + _HEIGHT - 6, "limit", 10, "end", palette.ACCENT))
    front: list[Candidate] = []
    for candidate in sorted(shown, key=lambda each: (each.peak_memory, each.step_time)):
        if not front or candidate.step_time < front[-1].step_time:
            front.append(candidate)
    add(Line([point(each.peak_memory, each.step_time) for each in front], opacity=0.5, width=1))
    for candidate in shown:
        x, y = point(candidate.peak_memory, candidate.step_time)
        if candidate is best:
            side, colour = 10, palette.ACCENT
        else:
            side, colour = 6, _TOO_LARGE if candidate in too_large else _FITS
        seconds, peak = printing.duration(candidate.step_time), printing.size(candidate.peak_memory)
        hint = f"{candidate.name}: {seconds}, peak {peak}{_misfit(candidate)}"
        add(Box(x - side / 2, y - side / 2, side, side, colour, PAGE_INK, 0.4, hint=hint))
    add(Text(_LEFT, 14, f"Fastest{_misfit(best)}: {best.name}", 11, bold=True))
    note = "Red is the fastest. Blue fits"
    if too_large:
        note += ", and grey does not"
    if len(shown) < len(every):
        note += f"; {len(every) - len(shown)} lie beyond the axes"
    add(Text(_LEFT, _TOP + _HEIGHT + 48, note, 10))
    return Plot(drawing)


def _misfit(candidate: Candidate) -> str:
    words = overflow(candidate.timeline)
    return f", which {words}" if words else ""


def _axes(
    point: Callable[[float, float], tuple[float, float]], widest: float, tallest: float
) -> Iterator[Box | Text | Line]:
    yield Line([point(0, tallest), point(0, 0), point(widest, 0)])
    unit = 1024 ** max(0, int(math.log(widest, 1024)))
    for tick in ticks(widest / unit, 6):
        x, y = point(tick * unit, 0)
        yield from (
            Line([(x, y), (x, y + 4)]),
            Text(x, y + 16, printing.size(tick * unit), 10, "middle"),
        )
    for tick in ticks(tallest, 5):
        x, y = point(0, tick)
        yield from (
            Line([(x - 4, y), (x, y)]),
            Text(x - 7, y + 3.5, printing.duration(tick), 10, "end"),
        )
    yield Text(
        _LEFT + _WIDTH / 2, _TOP + _HEIGHT + 32, "peak memory of the fullest device", 10, "middle"
    )
    yield Text(_LEFT - 7, _TOP - 8, "step time", 10, "end")
