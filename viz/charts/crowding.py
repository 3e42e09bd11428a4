"""What stands in for cells that are too narrow to be drawn, or to be labelled, one by one."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from piper.viz.charts.cells import Cell
from piper.viz.charts.options import IDLE


def bursts(cells: Sequence[Cell], narrow: float, gap: float, longest: float) -> list[list[Cell]]:
    """Groups the cells that last under `narrow` seconds with such neighbours within `gap` seconds."""
    groups: list[list[Cell]] = []
    reached = None
    for cell in cells:
        if cell.duration >= narrow:
            reached = None
            continue
        if (
            reached is None
            or cell.start - reached > gap
            or cell.end - groups[-1][0].start > longest
        ):
            groups.append([])
            reached = cell.end
        groups[-1].append(cell)
        reached = max(reached, cell.end)
    return groups


def shares(burst: Sequence[Cell]) -> list[Cell]:
    """Returns for each entry in a burst one cell with all its nodes, as long as they run in all.

    They lie end to end from the burst's start. If some run at once, all shrink to the time covered.
    """
    by_entry, covered, reached = defaultdict(list), 0.0, burst[0].start
    for cell in burst:
        by_entry[cell.entry].append(cell)
        covered += max(0.0, cell.end - max(cell.start, reached))
        reached = max(reached, cell.end)
    seconds = {entry: sum(cell.busy for cell in cells) for entry, cells in by_entry.items()}
    shrinking = covered / max(covered, sum(seconds.values()))
    merged, start = [], burst[0].start
    for entry in sorted(by_entry, key=lambda entry: (entry == IDLE, entry)):
        spans = {span.node.id: span for cell in by_entry[entry] for span in cell.spans}
        end, first = start + seconds[entry] * shrinking, by_entry[entry][0]
        merged.append(replace(first, start=start, end=end, spans=list(spans.values()), pair=None))
        start = end
    return merged


def in_ranges(cells: Sequence[Cell], fits: Callable[[Cell], bool]) -> Iterator[Cell]:
    """Merges neighbours whose numbers count up or down, and mostly do not fit, as in "0..7"."""
    for run in _counting_runs(cells):
        merged, size = run, 1
        while size < len(run) and 2 * sum(map(fits, merged)) <= len(merged):
            size *= 2
            parts = groupby(run, lambda cell: int(cell.label) // size)  # noqa: B023
            merged = [_range(list(part)) for _, part in parts]
        yield from merged if any(map(fits, merged)) else run


def _counting_runs(cells: Sequence[Cell]) -> list[list[Cell]]:
    runs: list[list[Cell]] = []
    for cell in cells:
        if runs and _continues(runs[-1], cell):
            runs[-1].append(cell)
        else:
            runs.append([cell])
    return runs


def _continues(run: Sequence[Cell], cell: Cell) -> bool:
    last = run[-1]
    if last.pair or cell.pair or (last.entry, last.stage) != (cell.entry, cell.stage):
        return False
    if not (last.label.isdecimal() and cell.label.isdecimal()):
        return False
    step = int(cell.label) - int(last.label)
    goes_on = len(run) == 1 or step == int(last.label) - int(run[-2].label)
    return abs(step) == 1 and goes_on and cell.start - last.end <= 2 * last.duration


def _range(cells: Sequence[Cell]) -> Cell:
    first, last = cells[0], cells[-1]
    if first is last:
        return first
    spans = [span for cell in cells for span in cell.spans]
    return replace(first, end=last.end, spans=spans, label=f"{first.label}..{last.label}")
