"""A prediction beside what happened."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from piper.costs.base import Costs
from piper.costs.replay import Replay
from piper.errors import PiperError
from piper.ir.selectors import Selector
from piper.ir.tags import PASSES, Tags
from piper.timelines.critical_path import OVERHEAD
from piper.timelines.simulator import simulate
from piper.timelines.timeline import Timeline
from piper.util import printing
from piper.util.display import Displayed


class Difference(NamedTuple):
    """Seconds, or for memory bytes, per device."""

    predicted: float
    actual: float

    @property
    def error(self) -> float:
        """Signed and relative: positive where the prediction was too high."""
        if not self.actual:
            return float("inf") if self.predicted else 0.0
        return self.predicted / self.actual - 1


@dataclass(frozen=True, repr=False)
class Comparison(Displayed):
    """Two timelines of one step. Printing it shows where the error comes from."""

    predicted: Timeline
    actual: Timeline

    @property
    def _foreign(self) -> bool:
        return self.predicted._origin.foreign or self.actual._origin.foreign

    @property
    def error(self) -> float:
        """(predicted - actual) / actual, of the step time."""
        return Difference(self.predicted.step_time, self.actual.step_time).error

    @property
    def by_node(self) -> dict[str, Difference]:
        """Each node's duration, averaged over its devices. Another program's trace has no nodes."""
        if self._foreign:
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
        both = self.predicted.communication, self.actual.communication
        return _paired(*({kind: each.exposed for kind, each in own.items()} for own in both))

    @property
    def hidden(self) -> dict[str, Difference]:
        """By kind: communication under compute."""
        both = self.predicted.communication, self.actual.communication
        return _paired(*({kind: each.hidden for kind, each in own.items()} for own in both))

    @property
    def critical(self) -> dict[str, Difference]:
        """The time of each critical path in each pass and kind of node. It adds up to the step."""
        return _paired(_along_path(self.predicted), _along_path(self.actual))

    @property
    def peak_memory(self) -> dict[int, Difference]:
        """For the devices whose memory both timelines have."""
        ours, theirs = self.predicted.peak_memory, self.actual.peak_memory
        return {d: Difference(peak, theirs[d]) for d, peak in ours.items() if d in theirs}

    def replay(self) -> Timeline:
        """The step simulated with its actual durations. Its error is the simulator's, not the costs'."""
        return self._simulate(Replay(self.actual))

    def what_if(self, selector: Selector, times: float) -> Timeline:
        """The replay, had the selected nodes been `times` as fast."""
        return self._simulate(Replay(self.actual).faster(selector, times))

    def _simulate(self, costs: Costs) -> Timeline:
        if self.actual._origin.plan is None:
            raise PiperError(
                "Another program's trace has no plan to simulate again."
                if self._foreign
                else "Neither timeline knows its plan.\nCompare with one from simulate."
            )
        return simulate(self.actual._origin.plan, costs)

    def __repr__(self) -> str:
        return (
            f"<Comparison: predicted {printing.duration(self.predicted.step_time)}, "
            f"actual {printing.duration(self.actual.step_time)}, error {self.error:+.1%}>"
        )

    def _table(self) -> list[list[str]]:
        both = self.predicted, self.actual
        sections = {"": {"step": Difference(*(each.step_time for each in both)), **self.by_kind}}
        sections["idle, waiting for"] = self.idle
        if all(each._findings.path for each in both):
            sections["on the critical path"] = self.critical
        nodes = sorted(self.by_node.items(), key=lambda each: -abs(each[1][0] - each[1][1]))
        sections |= {"exposed": self.exposed, "hidden": self.hidden}
        sections["the worst nodes"] = {id: each for id, each in nodes[:3] if each.error}
        rows = [["", "predicted", "actual", "error"]]
        for title, section in sections.items():
            rows += [[f"{title}:", "", "", ""]] if title and section else []
            rows += [
                ["  " * bool(title) + name, *map(printing.duration, each), _percent(each)]
                for name, each in section.items()
            ]
        rows.append(["slowest device", *(str(each.slowest_device) for each in both), ""])
        if peaks := self.peak_memory:
            most = Difference(*map(max, zip(*peaks.values(), strict=True)))
            rows.append(["peak memory", *map(printing.size, most), _percent(most)])
        return rows

    def __str__(self) -> str:
        return printing.table(self._table())


def compare(predicted: Timeline, actual: Timeline) -> Comparison:
    """Sets a predicted timeline beside a recorded one of the same plan, or of another program."""
    for timeline in (predicted, actual):
        if not isinstance(timeline, Timeline):
            raise PiperError(
                f"compare takes two timelines, not {type(timeline).__name__}.\n"
                "They come from simulate(plan, costs) and run.step(batch, profile=True).timeline."
            )
    if actual._label == "predicted" != predicted._label:
        raise PiperError(
            "compare has a recording as its prediction, and a prediction as its recording.\n"
            "Swap them: compare(predicted, actual)."
        )
    if (unlike := Comparison(predicted, actual))._foreign:
        return unlike
    devices = sorted({*predicted.devices, *actual.devices}, reverse=True)
    pairs = {(predicted._row_of.get(d), actual._row_of.get(d)): d for d in devices}
    for rows, device in pairs.items():
        ours, theirs = (set(row.times if row else ()) for row in rows)
        if ours != theirs:
            raise PiperError(
                f"These timelines are of different plans: only one has {min(ours ^ theirs)} on "
                f"device {device}.\nSimulate the plan that was launched."
            )
    return Comparison(predicted._knowing(actual._origin), actual._knowing(predicted._origin))


def _percent(difference: Difference) -> str:
    return f"{difference.error:+.1%}" if difference.actual or not difference.predicted else ""


def _paired(predicted: Mapping[str, float], actual: Mapping[str, float]) -> dict[str, Difference]:
    return {
        k: Difference(predicted.get(k, 0.0), actual.get(k, 0.0)) for k in {**predicted, **actual}
    }


def _durations(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    devices: dict[str, int] = defaultdict(int)
    for row in timeline._rows:
        for id, (start, end) in row.times.items():
            seconds[id] += (end - start) * len(row.devices)
            devices[id] += len(row.devices)
    return {id: total / devices[id] for id, total in seconds.items()}


def _kind(tags: Tags) -> str:
    return str(tags["PASS" if tags["KIND"] == "compute" else "KIND"])


def _totals(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for row in timeline._rows:
        share = len(row.devices) / len(timeline._row_of)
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
        if event.end > (start := max(reached, event.start)):
            seconds[_kind(event.tags)] += event.end - start
        reached = max(reached, event.end)
    return seconds
