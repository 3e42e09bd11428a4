"""The schedule chart as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np

from piper.timelines.timeline import data_of
from piper.util import printing
from piper.util.source_info import warn
from piper.viz.charts.cells import Cell, covering
from piper.viz.charts.crowding import in_ranges
from piper.viz.charts.legend import listed_entries, warn_of_absent
from piper.viz.charts.options import CRITICAL_PATH, EXPOSED, IDLE, LABELS, PAIR, ChartOptions
from piper.viz.charts.panels import ChartPanel, ChartRow, fullest_moments

_FILLS = {
    "F": "░",
    "B": "▓",
    "BI": "▓",
    "BW": "▒",
    "update": "U",
    IDLE: " ",
    PAIR: "█",
    CRITICAL_PATH: "^",
}
_COMMUNICATION, _BRIEF = "~", "·"
_LETTERS = {"F": "F", "B": "B", "BI": "B", "BW": "W", "update": "U"}
_LEVELS = " ▁▂▃▄▅▆▇█"


def as_text(panels: Sequence[ChartPanel], options: ChartOptions, width: int) -> str:
    """Draws the chart in lines of `width` characters."""
    drawn_only = {
        "font": options.font.family,
        "font_size": options.has_font_size,
        "colors": options.colours,
    }
    if given := [f"{name}=" for name, value in drawn_only.items() if value]:
        warn(f"A chart as text cannot show {', '.join(given)}. Save it as .svg, .pdf or .png.")
    return "\n".join(_TextChart(panels, options, width).lines())


class _TextChart:
    """Each column shows what is under way in its middle."""

    def __init__(self, panels: Sequence[ChartPanel], options: ChartOptions, width: int) -> None:
        self._panels, self._options = panels, options
        rows = [row for panel in panels for row in panel.rows]
        names = [name for row in rows for name in (row.name, *self._strips(row))]
        self._margin = max(map(len, names))
        self._columns = max(20, width - self._margin - 3)
        self._edges = np.linspace(options.start, options.end, self._columns + 1)
        self._column = (options.end - options.start) / self._columns
        self._present, self._has_brief = {IDLE}, False

    def lines(self) -> Iterator[str]:
        for panel in self._panels:
            yield f"{panel.title}: {panel.summary}" if panel.summary else panel.title
            for row in panel.rows:
                yield self._line(row.name, "".join(self._row(row)))
                if row.critical_path:
                    yield self._line("", self._marks(row.critical_path))
                for name, cells in self._strips(row).items():
                    yield self._line(name, self._strip(cells))
            if panel.memory:
                yield from self._memory(panel)
        start = printing.duration(self._options.start) if self._options.start else "0"
        end = printing.duration(self._options.end)
        yield f"{'':{self._margin}} {start}{end:>{self._columns + 2 - len(start)}}"
        if legend := self._legend():
            yield legend

    def _line(self, name: str, characters: str) -> str:
        return f"{name:{self._margin}} |{characters:{self._columns}}|"

    def _strips(self, row: ChartRow) -> dict[str, list[Cell]]:
        if not self._options.asks_for_strips:
            return {}
        return {f"  {name}": cells for name, cells in row.strips.items()}

    def _by_column(self, cells: Sequence[Cell]) -> list[Cell | None]:
        middles = (self._edges[:-1] + self._edges[1:]) / 2
        found = covering([cell.start for cell in cells], [cell.end for cell in cells], middles)
        return [cells[index] if index >= 0 else None for index in found.tolist()]

    def _fill(self, cell: Cell | None) -> str:
        entry = IDLE if cell is None else PAIR if cell.pair else cell.entry
        self._present.add(entry)
        return _FILLS.get(entry, _COMMUNICATION)

    def _marks(self, cells: Sequence[Cell]) -> str:
        return "".join(map(self._fill, self._by_column(cells)))

    def _strip(self, cells: Sequence[Cell]) -> str:
        """Marks communication, and with a dot each column in which some that is shorter starts."""
        marks = list(self._marks([cell for cell in cells if cell.duration >= self._column]))
        for cell in cells:
            column = min(self._columns - 1, int((cell.start - self._options.start) / self._column))
            if cell.duration < self._column and marks[column] == " ":
                marks[column], self._has_brief = _BRIEF, True
                self._present.add(cell.entry)
        return "".join(marks)

    def _row(self, row: ChartRow) -> Iterator[str]:
        """Yields each cell's characters: its fill and stalls, and over them a label if one fits."""
        passes = list(
            in_ranges(
                row.passes,
                lambda cell: round(cell.duration / self._column, 6) >= len(cell.label) + 1,
            )
        )
        levels = range(1 + max((cell.level for cell in passes), default=0))
        by_level = [self._by_column([c for c in passes if c.level == i]) for i in levels]
        columns = zip(self._by_column(row.stalls), *by_level, strict=True)
        for _, group in groupby(columns, key=lambda cells: list(map(id, cells[1:]))):
            run = list(group)
            cells = [cell for cell in run[0][1:] if cell and cell.label]
            fills = "".join(self._fill(stall or cell) for stall, cell, *_ in run)
            if any(stall and stall.exposed for stall, *_ in run):
                self._present.add(EXPOSED)
            full = "+".join(_LETTERS[cell.entry] + cell.label for cell in cells)
            short = "+".join(cell.label for cell in cells)
            choices = (short, "") if self._options.tags is None else (full, short, "")
            label = next(text for text in choices if len(text) < len(run))
            if label:
                self._present.add(LABELS)
            yield label + fills[len(label) :]

    def _memory(self, panel: ChartPanel) -> Iterator[str]:
        capacity = data_of(panel.timeline).origin.device_memory
        heading = f"memory, up to {printing.size(panel.peak)}"
        if capacity and not self._options.summary:
            heading += f" of {printing.size(capacity)}"
        yield f"{heading}; {panel.peak_note}" if panel.peak_note else heading
        columns = max(1, int(((self._edges[:-1] + self._edges[1:]) / 2 <= panel.end).sum()))
        for row in panel.rows:
            for device in panel.memory.keys() & row.devices:
                memory = panel.memory[device]
                sizes = memory.total[fullest_moments(memory, self._edges)][:columns].tolist()
                levels = (_LEVELS[-(-size * 8 // panel.peak)] for size in sizes)
                yield self._line(row.name, "".join(levels))

    def _legend(self) -> str:
        options, present = self._options, self._present
        usual = {entry: entry for entry in present & _FILLS.keys() - {IDLE}}
        if "BI" in usual and options.legend is None:  # it has the fill and the letter of B
            del usual["BI"]
            usual["B"] = "B"
        if present - {*_FILLS, LABELS}:
            usual[EXPOSED] = "communication" if options.asks_for_strips else "communication alone"
        if LABELS in present and (options.tags != ["MB"] or options.legend):
            usual[LABELS] = options.label_note
        warn_of_absent(options, present, "this chart as text")
        entries = listed_entries(options, usual, present)
        labels = entries.pop(LABELS, "")
        parts = [f"{_FILLS.get(entry, _COMMUNICATION)} {text}" for entry, text in entries.items()]
        if self._has_brief and options.legend is None:
            parts.append(f"{_BRIEF} brief communication")
        return "  ".join([*parts, labels]).rstrip()
