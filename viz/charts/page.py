"""The page of a chart that is being drawn, from the top down."""

from piper.viz.charts.options import ChartOptions
from piper.viz.drawing import PAGE_INK, Drawing, Line, ShapeGroup, Text, time_ticks

LEADING = 1.3
"""From one line of text to the next, in ems."""


class ChartPage:
    """A drawing with a time axis from `left` to `right`. `y` is how far down it is filled.

    A `zoomable` one is for a notebook, whose script stretches all that `add_timed` has added.
    """

    def __init__(self, options: ChartOptions, margin: float, zoomable: bool) -> None:
        self.options, self.zoomable, self.font = options, zoomable, options.font
        self.em, self.y = options.font.size, 1.0
        self.left, self.right = round(margin + self.em), options.width - self.em / 2
        self.scale = (self.right - self.left) / (options.end - options.start)
        """Points to a second."""
        timed = ShapeGroup({"class": "piper-time"}, [])
        attributes = {
            "data-plot": f"{self.left:g} {self.right:g}",
            "data-seconds": f"{options.start!r} {options.end!r}",
        }
        self.drawing = Drawing(self.font, options.width, shapes=[timed], attributes=attributes)
        self.add, self.add_timed = self.drawing.shapes.append, timed.shapes.append

    def x(self, seconds: float) -> float:
        return self.left + (seconds - self.options.start) * self.scale

    def ink(self, entry: str) -> str:
        """The colour of lines that have that of the page's text, unless the user chose one."""
        return self.options.colours.get(entry, PAGE_INK)

    def write_in_margin(self, text: str, middle: float) -> None:
        self.add(Text(self.left - 0.6 * self.em, middle + 0.36 * self.em, text, "end"))

    def write(self, text: str, colour: str = PAGE_INK, bold: bool = False) -> None:
        """Adds as many lines as `text` needs."""
        for line in self.font.wrapped(text, self.right - self.left, bold):
            self.add(Text(self.left, self.y + self.em, line, colour=colour, bold=bold))
            self.y += LEADING * self.em

    def draw_time_axis(self) -> None:
        start, end, length = self.options.start, self.options.end, self.right - self.left
        for most in range(min(10, max(3, int(length / (4 * self.em)))), 2, -1):
            ticks = time_ticks(start, end, most)
            widest = max(map(self.font.width, ticks.values()), default=0.0)
            if widest + self.em < length / most:
                break
        baseline = self.y + 1.45 * self.em
        marks = ShapeGroup({"class": "piper-ticks", "data-y": f"{baseline:.1f}"}, [])
        taken = -self.em
        for seconds, text in ticks.items():
            x, half = self.x(seconds), self.font.width(text) / 2
            marks.shapes.append(Line([(x, self.y), (x, self.y + 0.35 * self.em)]))
            middle = min(max(x, half + 0.5), self.options.width - half - 0.5)  # on the page
            if middle - half >= taken + self.em / 2:
                marks.shapes.append(Text(middle, baseline, text, "middle"))
                taken = middle + half
        self.add(Line([(self.left, self.y), (self.right, self.y)]))
        self.add(marks)
        self.y = baseline + 0.5 * self.em
