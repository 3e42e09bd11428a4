"""The schedule chart as text."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from piper.timelines.timeline import data_of
from piper.util import printing
from piper.viz.charts import cells
from piper.viz.charts.cells import Cell
from piper.viz.labelled import LabelledTimeline, group_name, headline
from piper.viz.palette import printable

_FILLS = {"F": "░", "B": "▓", "BI": "▓", "BW": "▒", "update": "U"}
_LETTERS = {"F": "F", "B": "B", "BI": "B", "BW": "W", "update": ""}
_PAIR, _COMMUNICATION = "█", "~"
_LEVELS = " ▁▂▃▄▅▆▇█"
_LEGEND = {
    "░": "F",
    "▓": "B",
    "▒": "BW",
    _PAIR: "overlapped pair",
    "U": "update",
    _COMMUNICATION: "communication alone",
}


def as_text(
    shown: Sequence[LabelledTimeline], devices: Sequence[int] | None, memory: bool, width: int
) -> str:
    """Draws the chart in lines of `width` characters."""
    seconds = max(labelled.timeline.step_time for labelled in shown) or 1.0
    rows = [cells.chosen_rows(labelled.timeline, devices) for labelled in shown]
    margin = max(len(group_name(members)) for chosen in rows for _, members in chosen)
    columns, lines, used = max(20, width - margin - 3), list[str](), set[str]()
    for labelled, chosen in zip(shown, rows, strict=True):
        timeline, slack = labelled.timeline, seconds / columns / 2
        lines.append(f"{printable(labelled.label)}: {headline(timeline)}")
        for row, members in chosen:
            work = cells.computing(row, data_of(timeline).analysis.pairs, slack)
            by_column = cells.at_columns(
                [*cells.communicating(row, slack), *work], seconds, columns
            )
            used.update(_fill(cell) for cell in by_column if cell)
            lines.append(f"{group_name(members):{margin}} |{''.join(_letters(by_column))}|")
        by_device = {
            members[0]: timeline.memory[members[0]]
            for _, members in chosen
            if members[0] in timeline.memory
        }
        most = max((usage.peak for usage in by_device.values()), default=0)
        if memory and most:
            lines.append(f"memory, up to {printing.size(most)}")
            step_columns = max(1, round(timeline.step_time / seconds * columns))
            for _, members in chosen:
                if usage := by_device.get(members[0]):
                    sizes = usage.total[cells.peaks(usage, seconds, columns)][
                        :step_columns
                    ].tolist()
                    levels = "".join(_LEVELS[-(-size * 8 // most)] for size in sizes)
                    lines.append(f"{group_name(members):{margin}} |{levels:{columns}}|")
    lines.append(f"{'':{margin}} 0{printing.duration(seconds):>{columns + 1}}")
    lines.append("  ".join(f"{fill} {name}" for fill, name in _LEGEND.items() if fill in used))
    return "\n".join(lines)


def _fill(cell: Cell) -> str:
    return _PAIR if len(cell.passes) > 1 else _FILLS.get(cell.passes[0].activity, _COMMUNICATION)


def _letters(columns: Sequence[Cell | None]) -> Iterator[str]:
    """Yields each cell's characters: the longest label that fits, and then its fill."""
    for _, run in groupby(columns, key=id):
        cell, *rest = run
        width = 1 + len(rest)
        if cell is None:
            yield " " * width
            continue
        numbered = [each for each in cell.passes if each.number]
        full = "+".join(_LETTERS[each.activity] + each.number for each in numbered)
        short = "+".join(each.number for each in numbered)
        yield next(text for text in (full, short, "") if len(text) < width).ljust(
            width, _fill(cell)
        )
