"""What each device did, or is predicted to do, and when."""

import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from piper.costs.mfu import ideal_seconds
from piper.errors import PiperError
from piper.ir.tags import Tags
from piper.kernel_model.regions import Target
from piper.simulation.memory import Memory
from piper.timelines.critical_path import Findings, explain, guess
from piper.timelines.launch_holds import Hold
from piper.timelines.tracks import ByRow, Row, Span
from piper.util import printing
from piper.util.display import Displayed, above
from piper.util.limits import bulk

if TYPE_CHECKING:
    from piper.costs.cluster import Device
    from piper.plan import Plan


class Origin(NamedTuple):
    """What a timeline is of, as far as that is known."""

    plan: "Plan | None" = None
    host_computes: bool = False
    """Whether the thread that launches communication also does the compute, as on a CPU."""
    peak: "Device | None" = None
    target: Target = "traced"
    foreign: bool = False
    """Whether it is from another program's trace."""
    findings: Findings | None = None


class Overlap(NamedTuple):
    """Seconds of communication on the mean device: while it computes nothing, and while it does."""

    exposed: float
    hidden: float


class Kernel(NamedTuple):
    """One kernel on a GPU, or one of torch's operators on a CPU."""

    name: str
    node: str
    device: int
    start: float
    end: float


class Counter(NamedTuple):
    times: NDArray[np.float64]
    values: NDArray[np.float64]


class Details(NamedTuple):
    """What a timeline has beside its spans. All but the holds come only from a recording."""

    waits: dict[tuple[int, str], float]
    kernels: list[Kernel]
    counters: dict[int, dict[str, Counter]]
    host: dict[tuple[int, str], float]
    holds: Mapping[tuple[int, str], Hold] = {}
    """By device and node. The first device of a row stands for the others."""


@dataclass(frozen=True, slots=True)
class Event:
    """One node on one device. Times are in seconds from the start of the step."""

    name: str
    node: str
    """The node's id in `plan.graph`."""
    tags: Tags
    device: int
    stream: str
    start: float
    end: float
    waited: float = 0.0
    """For recorded communication: how long before its start it was issued, and waited for a peer."""
    held: float = 0.0
    """For communication on GPUs: how long before its start all its devices were ready for it, while
    NCCL's launch order held it behind an earlier launch that was not."""
    held_behind: str | None = None
    """The id of that launch's node. It may be on another of the devices that take part."""

    @property
    def duration(self) -> float:
        return self.end - self.start


class Timeline(Displayed):
    """One step on every device. `simulate` and `run.step(batch, profile=True)` return the same type."""

    def __init__(
        self,
        label: str,
        rows: Iterable[tuple[Sequence[int], Sequence[int], Iterable[Span]]],
        origin: Origin = Origin(),  # noqa: B008
        memory: "Mapping[int, Memory] | Callable[[Timeline], Mapping[int, Memory]] | None" = None,
        details: Details | None = None,
    ) -> None:
        self._details = details or Details({}, [], {}, {})
        self._label, self._origin, self._memory = label, origin, memory or {}
        self._rows = [Row(*row) for row in rows]
        self._row_of = {device: row for row in self._rows for device in row.devices}
        self._topology = ByRow(self._row_of)

    @property
    def devices(self) -> tuple[int, ...]:
        return tuple(sorted(device for row in self._rows for device in row.devices))

    @property
    def step_time(self) -> float:
        """Seconds from the start of the step until the last device has finished."""
        return max(float(row.end.max()) for row in self._rows)

    @property
    def bubble(self) -> float:
        """1 - mean compute time / step time. Compute is the forward and backward passes."""
        return self._idle_share(self.step_time)

    @property
    def span_bubble(self) -> float:
        """The Zero Bubble paper's rate: as `bubble`, but of the longest span of a device's compute."""
        return self._idle_share(max(row.compute_span for row in self._rows))

    def _idle_share(self, seconds: float) -> float:
        busy = sum(row.covered("compute") * len(row.devices) for row in self._rows)
        return 1 - busy / len(self._row_of) / seconds if seconds else 0.0

    @cached_property
    def mfu(self) -> float | None:
        """The model's FLOPs, as a share of what the devices could do in the step. None if their
        peak rate is unknown."""
        plan, peak = self._origin.plan, self._origin.peak
        if plan is None or peak is None:
            return self._origin.findings.mfu if self._origin.findings else None
        ideal = ideal_seconds(plan.graph, peak)
        return ideal / (self.step_time * len(self.devices)) if self.step_time else 0.0

    @cached_property
    def memory(self) -> dict[int, Memory]:
        """Each device's memory through the step. It is empty if none was recorded."""
        found = self._memory(self) if callable(self._memory) else self._memory
        return dict(sorted(found.items()))

    @property
    def peak_memory(self) -> dict[int, int]:
        """The most bytes in use, by device."""
        peaks = {each: each.peak for each in set(self.memory.values())}
        return {device: peaks[each] for device, each in self.memory.items()}

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        """What ran within the nodes, if the step was run with `profile="kernels"`."""
        return tuple(self._details.kernels)

    @property
    def counters(self) -> dict[int, dict[str, Counter]]:
        """NVML's readings during a recorded step, by device and name. It is empty with no driver."""
        return self._details.counters

    @property
    def slowest_device(self) -> int:
        """The one that spends longest in its passes and its update; of several, the first."""
        busy = {row: row.covered("compute", "update") for row in self._rows}
        most = max(busy.values()) * (1 - 1e-9)
        return min(min(row.devices) for row, seconds in busy.items() if seconds >= most)

    @property
    def communication(self) -> dict[str, Overlap]:
        """By kind: for how long it is under way, exposed and hidden."""
        kinds = {kind for row in self._rows for kind in set(row.kinds.tolist())}
        return {kind: self._overlap({kind}) for kind in sorted(kinds - {"compute", "update"})}

    def _overlap(self, kinds: set[str]) -> Overlap:
        seconds = np.zeros(2)
        for row in self._rows:
            exposed = row.covered("compute", "update", *kinds) - row.covered("compute", "update")
            seconds += np.array([exposed, row.covered(*kinds) - exposed]) * len(row.devices)
        seconds /= len(self._row_of)
        return Overlap(*np.where(seconds > self.step_time * 1e-12, seconds, 0.0).tolist())

    @cached_property
    @bulk
    def _findings(self) -> Findings:
        plan = self._origin.plan
        return self._origin.findings or (explain(self, plan) if plan else guess(self))

    @cached_property
    def idle(self) -> dict[str, float]:
        """The mean device's seconds without compute, by what it was waiting for: a kind of
        communication, the compute of "other devices", "overhead" that lies in no node, or a launch
        that is "held behind transfer" or behind another kind."""
        causes: dict[str, float] = defaultdict(float)
        for gap in self._findings.gaps:
            devices = self._row_of[gap.device].devices
            causes[gap.cause] += (gap.end - gap.start) * len(devices) / len(self._row_of)
        return dict(sorted(causes.items(), key=lambda cause: -cause[1]))

    @cached_property
    def critical_path(self) -> tuple[Event, ...]:
        """The events of which each waited for the one before, up to the last of the step."""
        if (path := self._findings.path) is None:
            raise PiperError(
                "This timeline does not know its plan, and so not what waited for what.\n"
                "Its idle and communication tell where the time went."
            )
        spans = {row: {span.node.id: span for span in row.spans} for row in self._rows}
        return tuple(
            self._event(
                spans[self._row_of[device]][id], device, self._row_of[device].replica(device)
            )
            for device, id in path
        )

    def _event(self, span: Span, device: int, replica: int) -> Event:
        node, lane, start, end = span
        waited = self._details.waits.get((device, node.id), 0.0)
        held, behind = self._hold(device, node.id) or (0.0, None)
        stream = lane.label(replica)
        return Event(
            span.name, node.id, node.tags, device, stream, start, end, waited, held, behind
        )

    def _hold(self, device: int, node: str) -> Hold | None:
        return self._details.holds.get((self._row_of[device].devices[0], node))

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes JSON, compressed if the name ends in .gz, with all but the plan and its model."""
        from piper.timelines import serialize

        return serialize.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Timeline":
        """Reads what `save` wrote. It needs no model, no framework and no GPU."""
        from piper.timelines import serialize

        return serialize.load(path)

    @staticmethod
    def from_trace(
        paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], step: int | None = None
    ) -> "Timeline":
        """Reads `torch.profiler`'s traces of any program: a file for each rank, or a folder of them.

        Each kernel is an event. If the traces mark their steps, `step` is the profiler's number for
        one of them, by default the last.
        """
        return cast(Timeline, above("profiling.traces").read(paths, step))

    def _knowing(self, origin: Origin) -> "Timeline":
        """This timeline, with what it does not know of itself taken from `origin`."""
        plan, peak = self._origin.plan or origin.plan, self._origin.peak or origin.peak
        if plan is self._origin.plan and peak is self._origin.peak:
            return self
        own = self._origin._replace(plan=plan, peak=peak)
        twin = Timeline(self._label, (), own, lambda _: self.memory, self._details)
        twin._rows, twin._row_of, twin._topology = self._rows, self._row_of, self._topology
        return twin

    def __getstate__(self) -> dict[str, object]:
        """A copy leaves behind the plan, and with it the model. `compare` can supply one again."""
        origin = self._origin._replace(plan=None, findings=self._findings)
        return {**vars(self), "_memory": self.memory, "_origin": origin}

    @cached_property
    def events(self) -> tuple[Event, ...]:
        """Every node on every device that takes part in it, by device and then by start."""
        events = [
            self._event(span, device, replica)
            for row in self._rows
            for device, replica in zip(row.devices, row.replicas, strict=True)
            for span in row.spans
        ]
        return tuple(sorted(events, key=lambda event: event.device))

    def events_on(self, device: int) -> tuple[Event, ...]:
        """One device's, by start. Unlike `events`, this takes no longer with more replicas."""
        if not isinstance(device, Hashable) or (row := self._row_of.get(device)) is None:
            known = printing.devices(self.devices)
            raise PiperError(f"There is no device {printing.brief(device)}, only {known}.")
        replica = row.replica(device)
        return tuple(self._event(span, device, replica) for span in row.spans)

    def __repr__(self) -> str:
        return (
            f"<Timeline, {self._label}: {printing.duration(self.step_time)} on "
            f"{printing.count(len(self.devices), 'device')}, bubble {self.bubble:.1%}"
            f"{'' if (mfu := self.mfu) is None else f', MFU {mfu:.1%}'}>"
        )
