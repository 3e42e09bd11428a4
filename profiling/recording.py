"""Joins what each worker recorded into one timeline."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from piper.graph import ir_of
from piper.ir.instructions import Communication, Lane
from piper.ir.offloading import is_host_copy
from piper.plan import Plan, programs_of
from piper.simulation.memory import CATEGORIES, Memory
from piper.timelines.data import Counter, Details, KernelEvent, Provenance, TimelineData
from piper.timelines.launch_holds import Hold, Launch, find_holds
from piper.timelines.timeline import Timeline
from piper.timelines.tracks import Span


class Stamp(NamedTuple):
    """When a node was issued and when it ended, by its host's `time.perf_counter`."""

    node: str
    lane: Lane
    start: float
    end: float


class RecordedKernel(NamedTuple):
    """A kernel or operator that a framework's profiler saw, and the node that launched it."""

    name: str
    node: str
    start: float
    end: float


class MemorySample(NamedTuple):
    """A device's bytes by category while a node ran, or with no node after the step."""

    node: str | None
    held: Mapping[str, int]


class StepRecording(NamedTuple):
    """All that one worker measured in one step, with times by its host's `time.perf_counter`."""

    start: float
    stamps: Sequence[Stamp]
    memory: Sequence[MemorySample] = ()
    kernels: Sequence[RecordedKernel] = ()
    counters: Mapping[str, Sequence[tuple[float, float]]] = {}
    host: Mapping[str, float] = {}
    """By node: the host's seconds for starting communication, or for upkeep before a kernel."""


def timeline_of(
    plan: Plan,
    recordings: Mapping[int, StepRecording],
    offsets: Mapping[int, float],
    kind: str,
    tokens: int | None = None,
) -> Timeline:
    """Joins the recordings of "cpu" or "cuda" devices, whose clocks are ahead by `offsets`.

    Communication starts when its last participant has issued it and has finished what came before
    it in the lane. On GPUs, their earlier launches must be as far too. Until then it only waits.
    """
    graph = plan.graph
    replicas = {
        d: replica for program in programs_of(plan) for replica, d in enumerate(program.devices)
    }
    first = min(recording.start - offsets[device] for device, recording in recordings.items())

    def meeting(id: str, device: int) -> tuple[str, int]:
        """Returns a key that is equal for the devices that do this communication together."""
        groups = ir_of(graph).dag.ops[id].groups
        return id, next((group[0] for group in groups if device in group), replicas[device])

    starts: dict[Hashable, float] = defaultdict(float)
    launches: dict[int, list[Launch]] = {}
    readiness: dict[int, dict[str, float]] = {}
    for program in programs_of(plan):
        launched = [each.node for each in program.instructions if isinstance(each, Communication)]
        for device in recordings.keys() & program.devices:
            ready = readiness[device] = _ready(recordings[device].stamps, first + offsets[device])
            launches[device] = [Launch(id, meeting(id, device), ready[id]) for id in launched]
            for launch in launches[device]:
                starts[launch.meeting] = max(starts[launch.meeting], launch.ready)
    expected = {} if kind == "cpu" else find_holds(launches)

    holds: dict[tuple[int, str], Hold] = {}
    rows, memory, details = [], dict[int, Memory](), Details(holds=holds)
    for device, recording in sorted(recordings.items()):
        zero, spans = first + offsets[device], {}
        for id, lane, issued, end in recording.stamps:
            node, start = graph[id], issued - zero
            if node.kind == "rule":
                start = min(readiness[device][id], end - zero)
            elif node.communicates and not is_host_copy(node):
                start = min(starts[meeting(id, device)], end - zero)
                hold = expected.get((device, id))
                # What ended before the earlier launch was ready has evidently not waited for it.
                if hold and start + hold.seconds <= end - zero:
                    holds[device, id] = hold
                    start += hold.seconds
                details.waits[device, id] = max(0.0, start - (issued - zero))
            spans[id] = Span(node, lane, start, end - zero)
        rows.append(([device], [replicas[device]], spans.values()))
        if recording.memory:
            memory[device] = _memory(recording.memory, spans)
        details.host.update({(device, id): seconds for id, seconds in recording.host.items()})
        details.kernels.extend(
            KernelEvent(name, id, device, start - zero, end - zero)
            for name, id, start, end in recording.kernels
        )
        for name, samples in recording.counters.items():
            times, values = np.array(samples).T
            details.counters.setdefault(device, {})[name] = Counter(times - zero, values)
    on_cpu = kind == "cpu"
    origin = Provenance(plan, on_cpu, target="traced" if on_cpu else "fused", tokens=tokens)
    return Timeline(TimelineData("actual", rows, origin, memory, details))


def _ready(stamps: Sequence[Stamp], zero: float) -> dict[str, float]:
    """Returns for each node how long after `zero` it had been issued and its lane was free."""
    ready: dict[str, float] = {}
    free: dict[Lane, float] = {}
    for id, lane, issued, end in sorted(stamps, key=lambda stamp: stamp.start):
        ready[id] = max(issued, free.get(lane, issued)) - zero
        free[lane] = end
    return ready


def _memory(samples: Sequence[MemorySample], spans: Mapping[str, Span]) -> Memory:
    """Turns samples at kernels into memory over time.

    Between two kernels, a device holds what it does at the start of the second.
    """
    times, entries, since = [], [], 0.0
    for node, held in samples:
        times.append(since)
        entries.append({**held, "workspace": 0})
        if node:
            times.append(max(since, spans[node].start))
            entries.append(dict(held))
            since = max(times[-1], spans[node].end)
    categories = {n: [entry.get(n, 0) for entry in entries] for n in (*CATEGORIES, "other")}
    return Memory(times, categories, [entry.get("host", 0) for entry in entries])
