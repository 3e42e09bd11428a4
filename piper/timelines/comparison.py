"""A prediction beside what happened."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from piper.costs.base import Costs
from piper.costs.replay import Replay
from piper.errors import PiperError
from piper.ir.selectors import Selectable
from piper.ir.tags import PASSES
from piper.timelines.critical_path import OVERHEAD
from piper.timelines.data import Provenance, TimelineData
from piper.timelines.simulator import simulate
from piper.timelines.timeline import Timeline, data_of, overflow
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
    def error(self) -> float:
        """(predicted - actual) / actual, of the step time."""
        return Difference(self.predicted.step_time, self.actual.step_time).error

    @property
    def by_node(self) -> dict[str, Difference]:
        """Each node's duration, averaged over its devices. Another program's trace has no nodes."""
        if is_foreign(self):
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
        """The step simulated with its actual durations. Its error is the simulator's, not the costs'."""
        return self._simulate(Replay(self.actual))

    def what_if(self, selector: Selectable, times: float) -> Timeline:
        """The replay, had the selected nodes been `times` as fast."""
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
        fit = f"; the prediction {words}" if (words := overflow(self.predicted)) else ""
        return (
            f"<Comparison: predicted {printing.duration(self.predicted.step_time)}, "
            f"actual {printing.duration(self.actual.step_time)}, error {self.error:+.1%}{fit}>"
        )

    def __str__(self) -> str:
        fit = f"\nThe prediction {words}." if (words := overflow(self.predicted)) else ""
        return printing.table(error_table(self)) + fit


def is_foreign(comparison: Comparison) -> bool:
    """Whether either timeline is from another program's trace, and so has no nodes to match."""
    return any(data_of(side).origin.foreign for side in (comparison.predicted, comparison.actual))


def error_table(comparison: Comparison) -> list[list[str]]:
    """The cells of the table that shows where a prediction's error comes from."""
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


def compare(predicted: Timeline, actual: Timeline) -> Comparison:
    """Sets a predicted timeline beside a recorded one of the same plan, or of another program."""
    for timeline in (predicted, actual):
        if not isinstance(timeline, Timeline):
            raise PiperError(
                f"compare takes two timelines, not {type(timeline).__name__}.\n"
                "They come from simulate(plan, costs) and run.step(batch, profile=True).timeline."
            )
    prediction, recording = data_of(predicted), data_of(actual)
    if recording.label == "predicted" and prediction.label != "predicted":
        raise PiperError(
            "compare has a recording as its prediction, and a prediction as its recording.\n"
            "Swap them: compare(predicted, actual)."
        )
    if prediction.origin.foreign or recording.origin.foreign:
        return Comparison(predicted, actual)
    _check_same_plan(prediction, recording)
    return Comparison(
        _completed(predicted, recording.origin), _completed(actual, prediction.origin)
    )


def _completed(timeline: Timeline, other: Provenance) -> Timeline:
    data = data_of(timeline).completed_by(other)
    return timeline if data is data_of(timeline) else Timeline(data)


def _check_same_plan(prediction: TimelineData, recording: TimelineData) -> None:
    devices = sorted({*prediction.row_of, *recording.row_of}, reverse=True)
    first_device = {(prediction.row_of.get(d), recording.row_of.get(d)): d for d in devices}
    for rows, device in first_device.items():
        predicted, recorded = (set(row.times if row else ()) for row in rows)
        if predicted != recorded:
            raise PiperError(
                f"These timelines are of different plans: only one has {min(predicted ^ recorded)} "
                f"on device {device}.\nSimulate the plan that was launched, or with after_update its "
                "plan.at_step(n)."
            )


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
        share = len(row.devices) / len(data_of(timeline).row_of)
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
