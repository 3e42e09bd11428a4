"""What a search found, as time against memory."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from piper.autotune.results import Candidate, Candidates
from piper.errors import PiperError
from piper.timelines.timeline import overflow
from piper.util import io, printing
from piper.util.display import Displayed
from piper.viz import palette
from piper.viz.drawing import PAGE_INK, Box, Drawing, Line, Text, size_ticks, time_ticks
from piper.viz.fonts import typeface
from piper.viz.wording import printable

FORMATS = ("svg", "pdf", "png")
_FITS, _TOO_LARGE = palette.SECOND_STAGE["F"], "#b4b4b4"


@dataclass(frozen=True, repr=False, eq=False)
class Plot(Displayed):
    """A plot of what a search found, which `plot` returns.

    It shows itself in a notebook, and saves as a file.

    Example:
        >>> import piper
        >>> strategies = [piper.recipe(pp=2, microbatches=n, over="LAYER") for n in (2, 4)]
        >>> graph, costs = piper.synthetic(4), piper.costs.Fixed(1, 1, 1)
        >>> found = piper.search(graph, costs=costs, strategies=strategies)
        >>> piper.viz.plot(found)
        <Plot of time against memory>
    """

    _drawing: Drawing

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the plot to a file.

        Args:
            path: The file. Its suffix chooses the format: .svg, .pdf or .png. The last two need
                the extra `pictures`.

        Returns:
            The path of the file.

        Example:
            >>> import piper
            >>> strategies = [piper.recipe(pp=2, microbatches=n, over="LAYER") for n in (2, 4)]
            >>> graph, costs = piper.synthetic(4), piper.costs.Fixed(1, 1, 1)
            >>> found = piper.search(graph, costs=costs, strategies=strategies)
            >>> piper.viz.plot(found).save("search.svg").name
            'search.svg'
        """
        path, format_ = io.with_format(path, FORMATS)
        return io.write(path, self._drawing.file(format_))

    def __repr__(self) -> str:
        return "<Plot of time against memory>"


def drawing_of(plot: Plot) -> Drawing:
    return plot._drawing


def plot(
    candidates: Candidates,
    *,
    width: float = 660,
    font: str | os.PathLike[str] | None = None,
    font_size: float | None = None,
) -> Plot:
    """Plots each strategy's step time against its peak memory.

    A line joins the strategies that no other beats in both.

    Args:
        candidates: What `search` returned.
        width: The width in points. A paper's column has about 240, and its page 480.
        font: The name of an installed family or the path of a font file, as for `chart`.
        font_size: The size of all text, in points. The default is 7 to 10, by the width.

    Returns:
        A plot to save, or to show in a notebook.

    Example:
        >>> import piper
        >>> strategies = [piper.recipe(pp=2, microbatches=n, over="LAYER") for n in (2, 4)]
        >>> graph, costs = piper.synthetic(4), piper.costs.Fixed(1, 1, 1)
        >>> found = piper.search(graph, costs=costs, strategies=strategies)
        >>> piper.viz.plot(found, width=240, font_size=8)
        <Plot of time against memory>
    """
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

    drawing = Drawing(typeface(font, font_size, width), width)
    add, em = drawing.shapes.append, drawing.font.size
    _write(drawing, printable(f"Fastest{_misfit(best)}: {best.name}"), bold=True)
    _write(drawing, "step time")
    times = time_ticks(0, tallest, 5)
    left, right = max(map(drawing.font.width, times.values())) + em, width - 2.5 * em
    top = drawing.height + 0.7 * em
    bottom = top + max(0.4 * width, 12 * em)

    def point(nbytes: float, seconds: float) -> tuple[float, float]:
        return left + nbytes / widest * (right - left), bottom - seconds / tallest * (bottom - top)

    add(Line([(left, top), (left, bottom), (right, bottom)]))
    sizes = size_ticks(widest, min(6, int((right - left) / (5.5 * em))))
    _draw_ticks(
        drawing,
        across={point(nbytes, 0): text for nbytes, text in sizes.items()},
        up={point(0, seconds): text for seconds, text in times.items()},
    )
    add(Text(width / 2, bottom + 3 * em, "peak memory of the fullest device", "middle"))
    drawing.height = bottom + 3.5 * em
    if limit and limit <= widest:
        add(Line([point(limit, 0), point(limit, tallest)], palette.ACCENT, 1))
        add(Text(point(limit, 0)[0] - em / 2, bottom - em / 2, "limit", "end", palette.ACCENT))
    front: list[Candidate] = []
    for candidate in sorted(shown, key=lambda each: (each.peak_memory, each.step_time)):
        if not front or candidate.step_time < front[-1].step_time:
            front.append(candidate)
    add(Line([point(each.peak_memory, each.step_time) for each in front], opacity=0.5, width=1))
    for candidate in shown:
        x, y = point(candidate.peak_memory, candidate.step_time)
        if candidate is best:
            side, colour = em, palette.ACCENT
        else:
            side, colour = 0.6 * em, _TOO_LARGE if candidate in too_large else _FITS
        seconds, peak = printing.duration(candidate.step_time), printing.size(candidate.peak_memory)
        hint = f"{candidate.name}: {seconds}, peak {peak}{_misfit(candidate)}"
        add(Box(x - side / 2, y - side / 2, side, side, colour, PAGE_INK, 0.4, hint=hint))
    note = "Red is the fastest. Blue fits"
    if too_large:
        note += ", and grey does not"
    if len(shown) < len(every):
        note += f"; {len(every) - len(shown)} lie beyond the axes"
    _write(drawing, note)
    drawing.height = round(drawing.height + 1)
    return Plot(drawing)


def _misfit(candidate: Candidate) -> str:
    words = overflow(candidate.timeline)
    return f", which {words}" if words else ""


def _write(drawing: Drawing, text: str, bold: bool = False) -> None:
    """Adds lines of text at the foot of the drawing."""
    em = drawing.font.size
    for line in drawing.font.wrapped(text, drawing.width - em, bold):
        drawing.shapes.append(Text(em / 2, drawing.height + 1.1 * em, line, bold=bold))
        drawing.height += 1.4 * em


def _draw_ticks(
    drawing: Drawing,
    across: Mapping[tuple[float, float], str],
    up: Mapping[tuple[float, float], str],
) -> None:
    """Draws a mark and a label at each of these points on the two axes."""
    em = drawing.font.size
    for (x, y), text in across.items():
        drawing.shapes += [Line([(x, y), (x, y + 0.4 * em)]), Text(x, y + 1.6 * em, text, "middle")]
    for (x, y), text in up.items():
        label = Text(x - 0.7 * em, y + 0.36 * em, text, "end")
        drawing.shapes += [Line([(x - 0.4 * em, y), (x, y)]), label]
