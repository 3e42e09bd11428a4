"""A prediction beside what happened, or one strategy beside another."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from piper.costs.base import Costs
from piper.costs.replay import Replay
from piper.errors import PiperError
from piper.ir.selectors import Selectable
from piper.ir.tags import PASSES
from piper.timelines.critical_path import OVERHEAD
from piper.timelines.findings.breakdown import side_by_side
from piper.timelines.matching import stray_node
from piper.timelines.simulator import simulate
from piper.timelines.timeline import Timeline, data_of, overflow
from piper.util import printing
from piper.util.display import Displayed


class Difference(NamedTuple):
    """One figure of both timelines of a comparison: seconds, or for memory bytes, per device."""

    predicted: float
    """Of the prediction, or of the first strategy."""
    actual: float
    """Of the recording, or of the second strategy."""

    @property
    def change(self) -> float:
        """The second less the first: negative where the second strategy saves."""
        return self.actual - self.predicted

    @property
    def error(self) -> float:
        """Signed and relative: positive where the prediction was too high."""
        if not self.actual:
            return float("inf") if self.predicted else 0.0
        return self.predicted / self.actual - 1


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Two timelines side by side, as `compare` returns them.

    Printing it shows where a prediction's error comes from, or where one strategy gains on another.
    """

    predicted: Timeline
    """The prediction, or the timeline of the first strategy."""
    actual: Timeline
    """The recording, or the timeline of the second strategy."""
    names: tuple[str, str] | None = None
    """What two strategies are called. None for a prediction and a recording."""

    @property
    def speedup(self) -> float:
        """How many times as fast the second is as the first. If their batches have different numbers
        of tokens, that is by tokens per second."""
        first, second = self.predicted, self.actual
        if first.tokens_per_second and second.tokens_per_second:
            return second.tokens_per_second / first.tokens_per_second
        return 1 + self.error

    @property
    def by_cause(self) -> dict[str, Difference]:
        """`findings.breakdown` of both, the largest change first. Each side adds up to its step.

        Causes that only one of them tells apart are joined on both sides. So if only one knows what
        binds its passes, those are "compute".
        """
        sides = side_by_side([data_of(self.predicted), data_of(self.actual)])
        first, second = (
            {expense.title: seconds for expense, seconds in side.items()} for side in sides
        )
        return dict(sorted(_paired(first, second).items(), key=lambda item: -abs(item[1].change)))

    @property
    def error(self) -> float:
        """(predicted - actual) / actual, of the step time."""
        return Difference(self.predicted.step_time, self.actual.step_time).error

    @property
    def by_node(self) -> dict[str, Difference]:
        """Each node's duration, averaged over its devices. It is empty unless both have the same nodes."""
        if not has_same_nodes(self):
            return {}
        return _paired(_durations(self.predicted), _durations(self.actual))

    @property
    def by_kind(self) -> dict[str, Difference]:
        """A device's mean time in each pass and kind of node, and with its compute stream idle.

        The passes, "update" and "idle" add up to the step. Communication runs beside them.
        """
        return _paired(_totals(self.predicted), _totals(self.actual))

    @property
    def idle(self) -> dict[str, Difference]:
        """`Timeline.idle` of both."""
        return _paired(self.predicted.idle, self.actual.idle)

    @property
    def exposed(self) -> dict[str, Difference]:
        """By kind: communication while the device computes nothing."""
        return _paired(_exposed(self.predicted), _exposed(self.actual))

    @property
    def hidden(self) -> dict[str, Difference]:
        """By kind: communication under compute."""
        return _paired(_hidden(self.predicted), _hidden(self.actual))

    @property
    def critical(self) -> dict[str, Difference]:
        """The time of each critical path in each pass and kind of node. It adds up to the step."""
        return _paired(_along_path(self.predicted), _along_path(self.actual))

    @property
    def peak_memory(self) -> dict[int, Difference]:
        """For the devices whose memory both timelines have."""
        predicted, actual = self.predicted.peak_memory, self.actual.peak_memory
        return {d: Difference(peak, actual[d]) for d, peak in predicted.items() if d in actual}

    def replay(self) -> Timeline:
        """The step simulated with its actual durations. Its error is the simulator's, not the costs'.

        Of two strategies, it is the second that is replayed.

        Example:
            >>> import piper
            >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
            >>> guess, truth = (piper.simulate(plan, piper.costs.Fixed(f, 1, 1)) for f in (1, 2))
            >>> piper.compare(guess, truth).replay().step_time
            8.0
        """
        return self._simulate(Replay(self.actual))

    def what_if(self, selector: Selectable, times: float) -> Timeline:
        """The replay, had the selected nodes been `times` as fast.

        Args:
            selector: The nodes.
            times: How many times as fast. Below 1 is slower, and `math.inf` is free.

        Example:
            >>> import piper
            >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
            >>> guess, truth = (piper.simulate(plan, piper.costs.Fixed(f, 1, 1)) for f in (1, 2))
            >>> piper.compare(guess, truth).what_if(piper.where(PASS="F"), 4).step_time
            5.0
        """
        return self._simulate(Replay(self.actual).faster(selector, times))

    def _simulate(self, costs: Costs) -> Timeline:
        plan = data_of(self.actual).origin.plan
        if plan is None:
            raise PiperError(
                "Another program's trace has no plan to simulate again."
                if is_foreign(self)
                else "Neither timeline knows its plan.\nCompare with one from simulate."
            )
        return simulate(plan, costs)

    def __repr__(self) -> str:
        if self.names:
            times = (printing.duration(side.step_time) for side in (self.predicted, self.actual))
            both = ", ".join(map(" ".join, zip(self.names, times, strict=True)))
            return f"<Comparison: {both}, speedup {self.speedup:.2f}>"
        fit = f"; the prediction {words}" if (words := overflow(self.predicted)) else ""
        return (
            f"<Comparison: predicted {printing.duration(self.predicted.step_time)}, "
            f"actual {printing.duration(self.actual.step_time)}, error {self.error:+.1%}{fit}>"
        )

    def __str__(self) -> str:
        return "\n".join([printing.table(table_of(self)), *printing.wrapped(verdict(self))])


def is_foreign(comparison: Comparison) -> bool:
    """Whether either timeline is from another program's trace, and so has no nodes to match."""
    return any(data_of(side).origin.foreign for side in (comparison.predicted, comparison.actual))


def has_same_nodes(comparison: Comparison) -> bool:
    if is_foreign(comparison):
        return False
    sides = data_of(comparison.predicted), data_of(comparison.actual)
    return not comparison.names or not stray_node(*sides)


def verdict(comparison: Comparison) -> str:
    """Says in a few sentences which strategy is the faster and why, and what does not fit."""
    if not comparison.names:
        words = overflow(comparison.predicted)
        return f"The prediction {words}." if words else ""
    sides = dict(zip(comparison.names, (comparison.predicted, comparison.actual), strict=True))
    sentences = [_winner(comparison, *comparison.names)]
    sentences += (f"{name} {overflow(side)}." for name, side in sides.items() if overflow(side))
    if len({data_of(side).label == "predicted" for side in sides.values()}) > 1:
        sentences.append("Only one of them is a prediction, so its error is in the difference too.")
    return " ".join(sentences)


def _winner(comparison: Comparison, first: str, second: str) -> str:
    speedup, sign = comparison.speedup, 1
    if math.isclose(speedup, 1, rel_tol=0.005):
        return f"{first} and {second} are equally fast."
    if speedup < 1:
        first, second, speedup, sign = second, first, 1 / speedup if speedup else math.inf, -1
    text = f"{second} is {speedup:.2f} times as fast as {first}"
    tokens = {data_of(side).origin.tokens for side in (comparison.predicted, comparison.actual)}
    if len(tokens - {None}) > 1:
        return f"{text} by tokens per second. Their batches differ, so their step times mislead."
    savings = {title: -sign * each.change for title, each in comparison.by_cause.items()}
    best, worst = (choose(savings, key=savings.__getitem__) for choose in (max, min))
    text += f". It saves most on {best} ({printing.duration(savings[best])})"
    if -savings[worst] >= savings[best] / 10:
        text += f", and loses most on {worst} ({printing.duration(-savings[worst])})"
    return f"{text}."


def table_of(comparison: Comparison) -> list[list[str]]:
    """The cells of the table that a comparison prints, of which the first row is the header."""
    names = comparison.names
    return _change_table(comparison, names) if names else _error_table(comparison)


def _change_table(comparison: Comparison, names: tuple[str, str]) -> list[list[str]]:
    """Shows where the time of two strategies goes. What is small in both shares a row."""
    sides = comparison.predicted, comparison.actual

    def row(name: str, both: Difference, show: Callable[[float], str]) -> list[str]:
        if math.isclose(*both, rel_tol=1e-4):
            return [name, *map(show, both), ""]
        return [
            name,
            *map(show, both),
            f"{'+' if both.change > 0 else '-'}{show(abs(both.change))}",
        ]

    step = Difference(*(side.step_time for side in sides))
    causes = comparison.by_cause
    small = [title for title, both in causes.items() if max(both) < max(step) / 200]
    if len(small) > 1:
        causes["all else"] = Difference(*map(sum, zip(*map(causes.pop, small), strict=True)))
    rows = [["", *names, "change"], row("step", step, printing.duration)]
    rows += [row(f"  {title}", both, printing.duration) for title, both in causes.items()]
    for name, show, figures in (
        ("tokens per second", "{:,.0f}".format, [side.tokens_per_second for side in sides]),
        ("MFU", "{:.1%}".format, [side.mfu for side in sides]),
        ("peak memory", printing.size, [max(s.peak_memory.values(), default=0) for s in sides]),
    ):
        first, second = figures
        if first and second:
            rows.append(row(name, Difference(first, second), show))
    if sides[0].devices != sides[1].devices:
        rows.append(["devices", *(f"{len(side.devices):,}" for side in sides), ""])
    return rows


def _error_table(comparison: Comparison) -> list[list[str]]:
    """Shows where a prediction's error comes from."""
    predicted, actual = comparison.predicted, comparison.actual
    sections = {"idle, waiting for": comparison.idle}
    if data_of(predicted).analysis.path and data_of(actual).analysis.path:
        sections["on the critical path"] = comparison.critical
    sections |= {"exposed": comparison.exposed, "hidden": comparison.hidden}
    by_node = comparison.by_node
    worst = sorted(by_node, key=lambda id: -abs(by_node[id].predicted - by_node[id].actual))[:3]
    sections["the worst nodes"] = {id: by_node[id] for id in worst if by_node[id].error}

    def row(name: str, difference: Difference) -> list[str]:
        return [name, *map(printing.duration, difference), _percent(difference)]

    rows = [["", "predicted", "actual", "error"]]
    rows.append(row("step", Difference(predicted.step_time, actual.step_time)))
    rows += [row(kind, difference) for kind, difference in comparison.by_kind.items()]
    for title, section in sections.items():
        if section:
            rows.append([f"{title}:", "", "", ""])
            rows += [row(f"  {name}", difference) for name, difference in section.items()]
    rows.append(["slowest device", str(predicted.slowest_device), str(actual.slowest_device), ""])
    if peaks := comparison.peak_memory:
        most = Difference(*map(max, zip(*peaks.values(), strict=True)))
        rows.append(["peak memory", *map(printing.size, most), _percent(most)])
    return rows


def _percent(difference: Difference) -> str:
    return f"{difference.error:+.1%}" if difference.actual or not difference.predicted else ""


def _paired(predicted: Mapping[str, float], actual: Mapping[str, float]) -> dict[str, Difference]:
    return {
        k: Difference(predicted.get(k, 0.0), actual.get(k, 0.0)) for k in {**predicted, **actual}
    }


def _exposed(timeline: Timeline) -> dict[str, float]:
    return {kind: overlap.exposed for kind, overlap in timeline.communication.items()}


def _hidden(timeline: Timeline) -> dict[str, float]:
    return {kind: overlap.hidden for kind, overlap in timeline.communication.items()}


def _durations(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    devices: dict[str, int] = defaultdict(int)
    for row in data_of(timeline).rows:
        for id, (start, end) in row.times.items():
            seconds[id] += (end - start) * len(row.devices)
            devices[id] += len(row.devices)
    return {id: total / devices[id] for id, total in seconds.items()}


def _totals(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for row in data_of(timeline).rows:
        share = data_of(timeline).share(row)
        for node, duration in zip(row.nodes, (row.end - row.start).tolist(), strict=True):
            seconds[node.activity] += duration * share
    computing = {kind: seconds.pop(kind) for kind in (*PASSES, "update") if kind in seconds}
    return {**computing, "idle": sum(timeline.idle.values()), **seconds}


def _along_path(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    reached = 0.0
    for event in timeline.critical_path:
        if event.start > reached:
            seconds[OVERHEAD] += event.start - reached
        start = max(reached, event.start)
        if event.end > start:
            activity = event.tags["PASS" if event.tags["KIND"] == "compute" else "KIND"]
            seconds[str(activity)] += event.end - start
        reached = max(reached, event.end)
    return seconds
