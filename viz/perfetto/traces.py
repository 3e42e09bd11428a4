"""`to_perfetto`: timelines as a trace in Perfetto's own format."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from enum import IntEnum
from pathlib import Path

import numpy as np

from piper.errors import PiperError
from piper.ir.nodes import COMPUTE_STREAM, Node, carries_data
from piper.timelines.critical_path import OVERHEAD, Gap
from piper.timelines.data import Counter, KernelEvent
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import Span
from piper.util import io
from piper.util.limits import bulk
from piper.util.progress import announced
from piper.viz.labelled import (
    LabelledTimeline,
    Timelines,
    alike,
    diagnosis,
    flattened,
    group_name,
    headline,
    waiting,
)
from piper.viz.perfetto.packets import PacketWriter, TrackPool, Value, fragment, nanoseconds

LEAST_OVERHEAD = 1e-3
"""As a share of the step. Some lies between any two kernels, and would hide the other waits."""


def to_perfetto(timelines: Timelines, path: str | os.PathLike[str]) -> Path:
    """Writes a trace to open at https://ui.perfetto.dev, and returns its path.

    `timelines` is a timeline, a comparison, a dict of them to lie side by side under their names, or a
    list of steps to follow one another. Devices that do the same at the same times share a group.
    """
    if ".json" in [suffix.lower() for suffix in io.path_of(path).suffixes[-2:]]:
        raise PiperError(f"A trace is not JSON, so {path} would mislead.\nName it .pftrace.")
    return io.write(path, encoded(flattened(timelines)))


@bulk
@announced("writing the trace")
def encoded(shown: Sequence[LabelledTimeline]) -> bytes:
    """Returns the trace: an overview, and then a group of tracks for each set of like devices."""
    packets, groups = PacketWriter(), alike([labelled.timeline for labelled in shown])
    first_of = {device: group[0] for group in groups for device in group}
    writers = [_TimelineWriter(packets, labelled, first_of) for labelled in shown]
    labels = list(dict.fromkeys(labelled.label for labelled in shown))

    def add_tracks(
        name: str, parent: int, users: Iterable[_TimelineWriter]
    ) -> dict[str, TrackPool]:
        """Adds a track for each label among `users`, as the steps of a list share one."""
        present = {writer.label for writer in users}
        return {
            label: TrackPool(packets, f"{name}, {label}", parent)
            for label in labels
            if label in present
        }

    root = packets.track("Piper", None)
    steps = add_tracks("step", root, writers)
    paths = add_tracks("critical path", root, (w for w in writers if w.data.analysis.path))
    for writer in writers:
        writer.overview(steps[writer.label], paths.get(writer.label))
    for devices in groups:
        group, device = packets.track(group_name(devices), root), devices[0]
        streams = {w: w.streams(device) for w in writers if device in w.data.row_of}
        tracks: dict[str | None, dict[str, TrackPool]] = {}
        for name in _track_order(list(streams.values())):
            users = (writer for writer in streams if name is None or name in streams[writer])
            tracks[name] = add_tracks(name or "idle", group, users)
        for writer in streams:
            label = writer.label
            writer.slices(
                device, {n: pools[label] for n, pools in tracks.items() if label in pools}
            )
        _counters(packets, group, device, list(streams))
    return packets.finish()


def _track_order(streams: Sequence[Mapping[str, bool]]) -> list[str | None]:
    """Puts the streams that compute first, then None for the idle track, and then the others."""
    names = {name for of_timeline in streams for name in of_timeline}
    computing = {name for name in names if any(each.get(name) for each in streams)}
    default_first = sorted(computing, key=lambda name: (name != COMPUTE_STREAM, name))
    return [*default_first, None, *sorted(names - computing)]


class _CounterKind(IntEnum):
    """The kinds of counter, in the order of their tracks."""

    TOTAL_MEMORY = 0
    NVML = 1
    MEMORY_CATEGORY = 2


def _counters_of(timeline: Timeline, device: int) -> Iterator[tuple[_CounterKind, str, Counter]]:
    for name, counter in timeline.counters.get(device, {}).items():
        yield _CounterKind.NVML, name, counter
    memory = timeline.memory.get(device)
    if not memory or not memory.peak:
        return
    yield _CounterKind.TOTAL_MEMORY, "memory", Counter(memory.times, memory.total.astype(float))
    if memory.host.any():
        yield (
            _CounterKind.TOTAL_MEMORY,
            "host memory",
            Counter(memory.times, memory.host.astype(float)),
        )
    for name, sizes in memory.categories.items():
        if sizes.any():
            yield _CounterKind.MEMORY_CATEGORY, name, Counter(memory.times, sizes.astype(float))


def _counters(
    packets: PacketWriter, group: int, device: int, writers: Sequence["_TimelineWriter"]
) -> None:
    """Writes a device's counters. The categories of memory get a group of their own."""
    series: dict[tuple[_CounterKind, str], dict[str, list[Counter]]] = {}
    for writer in writers:
        for kind, name, (times, values) in _counters_of(writer.timeline, device):
            changes = np.diff(values, prepend=np.nan) != 0
            changes[-1] = True
            shifted = np.maximum(times[changes], 0) + writer.offset
            by_label = series.setdefault((kind, name), {})
            by_label.setdefault(writer.label, []).append(Counter(shifted, values[changes]))
    parent = group
    for (kind, name), by_label in sorted(series.items()):
        if kind == _CounterKind.MEMORY_CATEGORY and parent == group:
            parent = packets.track("memory by category", group)
        in_bytes = kind != _CounterKind.NVML or "bytes" in name
        for label, steps in by_label.items():
            track = packets.counter(f"{name}, {label}", parent, in_bytes, name)
            for times, values in steps:
                packets.samples(track, np.rint(times * 1e9).astype(np.int64), values)


class _TimelineWriter:
    """Writes the slices of one timeline. `first_of` maps each device to the one shown for its group."""

    def __init__(
        self, packets: PacketWriter, shown: LabelledTimeline, first_of: Mapping[int, int]
    ) -> None:
        self.label, self.timeline, self.offset = shown.label, shown.timeline, shown.offset
        self.data = data_of(shown.timeline)
        self._packets, self._first_of = packets, first_of
        self._comparison = shown.comparison
        self._differences = shown.comparison.by_node if shown.comparison else {}
        self._gaps: dict[int, list[Gap]] = defaultdict(list)
        least = LEAST_OVERHEAD * self.timeline.step_time
        for gap in self.data.analysis.gaps:
            if gap.cause != OVERHEAD or gap.end - gap.start >= least:
                self._gaps[gap.device].append(gap)
        self._kernels: dict[tuple[int, str], list[KernelEvent]] = defaultdict(list)
        for kernel in self.timeline.kernels:
            self._kernels[kernel.device, kernel.node].append(kernel)
        self._described: dict[tuple[str, str], bytes] = {}
        self._routes: dict[object, dict[int, list[int]]] = {}
        self._flows: dict[tuple[str, int], int] = defaultdict(lambda: next(packets.ids))

    def time(self, seconds: float) -> int:
        return nanoseconds(self.offset + seconds)

    def _place(self, device: int) -> bytes:
        return self._packets.arguments([("timeline", self.label), ("device", device)])

    def streams(self, device: int) -> dict[str, bool]:
        """Returns the names of the device's streams, and whether each has any compute."""
        row, computes = self.data.row_of[device], dict[str, bool]()
        used = set(zip(row.lanes, row.kinds.tolist(), strict=True))
        for lane, kind in used:
            name = lane.label(row.replica(device))
            computes[name] = computes.get(name, False) or kind in ("compute", "update")
        return computes

    def overview(self, step: TrackPool, path: TrackPool | None) -> None:
        """Writes the slice of the whole step, and those of its critical path."""
        packets, timeline = self._packets, self.timeline
        about: dict[str, Value] = {"timeline": self.label, "summary": headline(timeline)}
        about |= {f"{waiting(cause)} (s)": seconds for cause, seconds in timeline.idle.items()}
        if self._comparison and math.isfinite(self._comparison.error):
            about["error"] = self._comparison.error
        name = packets.named(diagnosis(timeline), "step")
        step.slice(
            self.time(0), self.time(timeline.step_time), name + packets.arguments(about.items())
        )
        if not (path and self.data.analysis.path):
            return
        for event in timeline.critical_path:
            details = packets.named(event.name, "critical") + self._place(event.device)
            details += packets.arguments([("node", event.node)])
            path.slice(self.time(event.start), self.time(event.end), details)

    def slices(self, device: int, tracks: Mapping[str | None, TrackPool]) -> None:
        """Writes a device's nodes on the tracks of their streams, and its gaps on that under None."""
        packets, row, place = self._packets, self.data.row_of[device], self._place(device)
        replica, waits = row.replica(device), self.data.details.waits
        by_lane = {lane: tracks[lane.label(replica)] for lane in set(row.lanes)}
        for span in row.spans:
            node, start, end = span.node, self.time(span.start), self.time(span.end)
            details = place + self._describe(span)
            if waited := waits.get((device, node.id)):
                details += packets.arguments([("waited", waited)])
            if hold := self.data.hold(device, node.id):
                details += packets.arguments([("held", hold.seconds), ("held_behind", hold.behind)])
            direction = span.lane.direction if carries_data(node) else ""
            if direction == "to":
                flows = [
                    self._flows[node.id, receiver] for receiver in self._receivers(node)[device]
                ]
                details += fragment(flow_ids=flows)
            track = by_lane[span.lane].take(start, end)
            packets.begin(track, start, details)
            self._nest(track, self._kernels.get((device, node.id), ()), start, end, place)
            if direction == "from":
                # Both ends begin together, so an arrow between their beginnings has no direction.
                flow = fragment(terminating_flow_ids=[self._flows[node.id, device]])
                packets.instant(track, end, packets.named("arrived", "arrival") + place + flow)
            packets.end(track, end)
        for gap in self._gaps[row.devices[0]]:
            details = packets.named(waiting(gap.cause), "idle") + place
            if gap.behind:
                details += packets.arguments([("held_behind", gap.behind)])
            tracks[None].slice(self.time(gap.start), self.time(gap.end), details)

    def _nest(
        self, track: int, kernels: Sequence[KernelEvent], since: int, end: int, place: bytes
    ) -> None:
        """Writes a node's kernels within its slice.

        Their clock is another, and NCCL's also wait for their peers, so they are cut to fit.
        """
        for kernel in kernels:
            first = max(since, self.time(max(kernel.start, 0)))
            last = min(end, self.time(max(kernel.end, 0)))
            if first < last:
                self._packets.begin(
                    track, first, self._packets.named(kernel.name, "kernel") + place
                )
                self._packets.end(track, last)
                since = last

    def _receivers(self, node: Node) -> Mapping[int, Sequence[int]]:
        """Maps the device shown for the senders of a transfer to those shown for its receivers.

        A receiver has one arrow. If it has several senders, that comes from the first.
        """
        if node.meshes not in self._routes:
            routes = self._routes[node.meshes] = defaultdict(list)
            source, target = node.meshes
            for position, receiver in enumerate(target):
                sender = source[position * len(source) // len(target)]
                if self._first_of.get(receiver) == receiver and receiver not in source:
                    routes[self._first_of.get(sender, sender)].append(receiver)
        return self._routes[node.meshes]

    def _describe(self, span: Span) -> bytes:
        node = span.node
        key = node.id, span.lane.direction
        if key not in self._described:
            arguments: list[tuple[str, Value]] = [*node.tags.items(), ("bytes", node.nbytes or "")]
            if not node.label or node.kind == "rule":
                arguments += [("node", node.id), ("source", node.source)]
                arguments.append(("shapes", self.data.analysis.shapes.get(node.id, "")))
            difference = self._differences.get(node.id)
            if difference and difference.actual:
                arguments.append(("error", round(difference.error, 4)))
            name = self._packets.named(span.name, "node")
            self._described[key] = name + self._packets.arguments(arguments)
        return self._described[key]
