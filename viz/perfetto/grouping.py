"""Groups what a timeline has into the larger slices of a trace: nodes into passes, gaps into waits."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from piper.ir.instructions import Lane
from piper.timelines.critical_path import Gap
from piper.timelines.tracks import Span
from piper.viz.passes import DeviceStages, PassKey


@dataclass(slots=True)
class PassRun:
    """A stage's pass over one microbatch, from its first region to its last."""

    key: PassKey
    start: float
    end: float
    spans: list[Span]
    """Its regions, and any communication that lies between them on their stream."""

    def extend(self, spans: Iterable[Span], end: float) -> None:
        self.spans += spans
        self.end = max(self.end, end)

    def resumes_at(self, start: float, longest_pause: float) -> bool:
        """Whether more of the same work, from `start`, still belongs to this pass.

        The update has no microbatch to go by, nor has another program's kernel. A long pause ends those.
        """
        return bool(self.key.number) or start - self.end <= longest_pause

    @property
    def computing(self) -> float:
        """The seconds in which any of its regions runs."""
        seconds, reached = 0.0, self.start
        for span in sorted(self.spans, key=attrgetter("start")):
            if not span.node.communicates and span.end > reached:
                seconds += span.end - max(span.start, reached)
                reached = span.end
        return seconds


@dataclass(slots=True)
class _LaneState:
    """What `in_passes` remembers of one lane."""

    pair: str | None = None
    """The `together` that its last region belongs to."""
    open: dict[PassKey, PassRun] = field(default_factory=dict)
    """The passes that may go on: the last one, or those of the pair."""
    communication: list[Span] = field(default_factory=list)
    """What it has run since its last region."""


def in_passes(
    spans: Iterable[Span], stages: DeviceStages, pairs: Mapping[str, str], longest_pause: float
) -> list[PassRun | Span]:
    """Groups a device's spans into the passes of each lane. Communication outside of any stays as it is.

    A pass ends where its lane turns to another, unless the two are an overlapped pair. `pairs` has
    the pair of each node that is in one.
    """
    grouped: list[PassRun | Span] = []
    lanes: dict[Lane, _LaneState] = defaultdict(_LaneState)
    for span in spans:
        node, lane = span.node, lanes[span.lane]
        if node.communicates:
            lane.communication.append(span)
            continue
        key, pair = stages.pass_of(node), pairs.get(node.id)
        run = lane.open.get(key)
        if run and run.resumes_at(span.start, longest_pause):
            run.extend([*lane.communication, span], span.end)
        else:
            run = PassRun(key, span.start, span.end, [span])
            grouped += [*lane.communication, run]
        if pair is None or pair != lane.pair:
            lane.open.clear()
        lane.pair, lane.open[key] = pair, run
        lane.communication.clear()
    for lane in lanes.values():
        grouped += lane.communication
    return sorted(grouped, key=attrgetter("start"))


def across_lanes(runs: Iterable[PassRun], longest_pause: float) -> list[PassRun]:
    """Joins the parts of a pass that run on several lanes, at once or one straight after another."""
    joined: list[PassRun] = []
    latest: dict[PassKey, PassRun] = {}
    for run in runs:
        earlier = latest.get(run.key)
        if earlier and (
            run.start <= earlier.end
            or (earlier is joined[-1] and earlier.resumes_at(run.start, longest_pause))
        ):
            earlier.extend(run.spans, run.end)
        else:
            latest[run.key] = PassRun(run.key, run.start, run.end, list(run.spans))
            joined.append(latest[run.key])
    return joined


class IdlePeriod(NamedTuple):
    """One wait of a device, from the end of some compute to the start of the next."""

    start: float
    end: float
    causes: dict[str, float]
    """The seconds that go to each cause, the largest first."""

    @property
    def main_cause(self) -> str:
        return next(iter(self.causes))


def idle_periods(gaps: Sequence[Gap]) -> Iterable[IdlePeriod]:
    """Joins the gaps of one device that follow each other with no compute in between."""
    first = 0
    for position, gap in enumerate(gaps, 1):
        if position == len(gaps) or gaps[position].start > gap.end:
            yield _period(gaps[first:position])
            first = position


def _period(gaps: Sequence[Gap]) -> IdlePeriod:
    causes: dict[str, float] = {}
    for gap in gaps:
        causes[gap.cause] = causes.get(gap.cause, 0.0) + gap.end - gap.start
    if len(causes) > 1:
        causes = dict(sorted(causes.items(), key=lambda cause: -cause[1]))
    return IdlePeriod(gaps[0].start, gaps[-1].end, causes)
