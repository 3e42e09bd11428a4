"""Native Perfetto traces."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from piper.errors import PiperError
from piper.ir.nodes import COMPUTE_STREAM, Node
from piper.timelines.critical_path import OVERHEAD, Gap
from piper.timelines.data import Counter, KernelEvent
from piper.timelines.timeline import data_of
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
    packets, groups = PacketWriter(), alike([each.timeline for each in shown])
    first_of = {device: group[0] for group in groups for device in group}
    sources = [_Source(packets, each, first_of) for each in shown]
    labels = list(dict.fromkeys(each.label for each in shown))

    def lanes(name: str, parent: int, among: Iterable[_Source]) -> dict[str, TrackPool]:
        present = {source.label for source in among}
        return {at: TrackPool(packets, f"{name}, {at}", parent) for at in labels if at in present}

    root = packets.track("Piper", None)
    steps = lanes("step", root, sources)
    paths = lanes("critical path", root, (each for each in sources if each.findings.path))
    for source in sources:
        source.overview(steps[source.label], paths.get(source.label))
    for devices in groups:
        group, device = packets.track(group_name(devices), root), devices[0]
        present = [source for source in sources if device in data_of(source.timeline).row_of]
        own = {source: source.streams(device) for source in present}
        computing = {name for each in own.values() for name, computes in each.items() if computes}
        others = {name for each in own.values() for name in each} - computing
        tracks: dict[str | None, dict[str, TrackPool]] = {}
        for name in (
            *sorted(computing, key=lambda n: (n != COMPUTE_STREAM, n)),
            None,
            *sorted(others),
        ):
            users = (source for source in present if name is None or name in own[source])
            tracks[name] = lanes(name or "idle", group, users)
        for source in present:
            ours = {
                name: each[source.label] for name, each in tracks.items() if source.label in each
            }
            source.slices(device, ours)
        _counters(packets, group, device, present)
    return packets.finish()


def _counters(packets: PacketWriter, group: int, device: int, sources: Sequence["_Source"]) -> None:
    """The total of memory, then NVML's readings, then in a group of their own the categories."""
    found: dict[tuple[int, str], dict[str, list[Counter]]] = defaultdict(lambda: defaultdict(list))
    for source in sources:
        own = {(1, name): each for name, each in source.timeline.counters.get(device, {}).items()}
        if (memory := source.timeline.memory.get(device)) and memory.peak:
            parts = {(2, name): sizes for name, sizes in memory.categories.items() if sizes.any()}
            for key, sizes in {(0, "memory"): memory.total, **parts}.items():
                own[key] = Counter(memory.times, sizes.astype(float))
        for key, (times, values) in own.items():
            kept = np.diff(values, prepend=np.nan) != 0
            kept[-1] = True
            shifted = np.maximum(times[kept], 0) + source.offset
            found[key][source.label].append(Counter(shifted, values[kept]))
    parent = group
    for (level, name), by_label in sorted(found.items()):
        if level == 2 and parent == group:
            parent = packets.track("memory by category", group)
        for label, steps in by_label.items():
            track = packets.counter(f"{name}, {label}", parent, level != 1 or "bytes" in name, name)
            for times, values in steps:
                packets.samples(track, np.rint(times * 1e9).astype(np.int64), values)


class _Source:
    """Writes one timeline."""

    def __init__(
        self, packets: PacketWriter, shown: LabelledTimeline, first_of: Mapping[int, int]
    ) -> None:
        self.label, self.timeline, self.offset = shown.label, shown.timeline, shown.offset
        self._packets, self._first_of, self.findings = (
            packets,
            first_of,
            data_of(shown.timeline).findings,
        )
        self._comparison = shown.comparison
        self._differences = shown.comparison.by_node if shown.comparison else {}
        self._gaps: dict[int, list[Gap]] = defaultdict(list)
        least = LEAST_OVERHEAD * self.timeline.step_time
        for gap in self.findings.gaps:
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
        """Whether each has any compute."""
        row, found = data_of(self.timeline).row_of[device], dict[str, bool]()
        used = set(zip(row.lanes, row.kinds.tolist(), strict=True))
        for lane, kind in used:
            name = lane.label(row.replica(device))
            found[name] = found.get(name, False) or kind in ("compute", "update")
        return found

    def overview(self, step: TrackPool, path: TrackPool | None) -> None:
        packets, timeline = self._packets, self.timeline
        about: dict[str, Value] = {"timeline": self.label, "summary": headline(timeline)}
        about |= {f"{waiting(cause)} (s)": seconds for cause, seconds in timeline.idle.items()}
        if self._comparison and math.isfinite(error := self._comparison.error):
            about["error"] = error
        name = packets.named(diagnosis(timeline), "step")
        step.slice(
            self.time(0), self.time(timeline.step_time), name + packets.arguments(about.items())
        )
        if not (path and self.findings.path):
            return
        for event in timeline.critical_path:
            details = packets.named(event.name, "critical") + self._place(event.device)
            details += packets.arguments([("node", event.node)])
            path.slice(self.time(event.start), self.time(event.end), details)

    def slices(self, device: int, tracks: Mapping[str | None, TrackPool]) -> None:
        packets, row, place = (
            self._packets,
            data_of(self.timeline).row_of[device],
            self._place(device),
        )
        replica, waits = row.replica(device), data_of(self.timeline).details.waits
        by_lane = {lane: tracks[lane.label(replica)] for lane in set(row.lanes)}
        for span in row.spans:
            node, start, end = span.node, self.time(span.start), self.time(span.end)
            details = place + self._describe(span)
            if waited := waits.get((device, node.id)):
                details += packets.arguments([("waited", waited)])
            if hold := data_of(self.timeline).hold(device, node.id):
                details += packets.arguments([("held", hold.seconds), ("held_behind", hold.behind)])
            if span.lane.direction == "to":
                flows = [self._flows[node.id, each] for each in self._receivers(node)[device]]
                details += fragment(flow_ids=flows)
            packets.begin(track := by_lane[span.lane].take(start, end), start, details)
            self._nest(track, self._kernels.get((device, node.id), ()), start, end, place)
            if span.lane.direction == "from":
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
        """Their clock is another, and NCCL's also wait for their peers, so they are cut to their node."""
        for kernel in kernels:
            first = max(since, self.time(max(kernel.start, 0)))
            last = min(end, self.time(max(kernel.end, 0)))
            if first < last:
                self._packets.begin(
                    track, first, self._packets.named(kernel.name, "kernel") + place
                )
                self._packets.end(track, since := last)

    def _receivers(self, node: Node) -> Mapping[int, Sequence[int]]:
        """By the device that stands for the senders: those that stand for the receivers."""
        if node.meshes not in self._routes:
            routes = self._routes[node.meshes] = defaultdict(list)
            for sender, receiver in zip(*node.meshes, strict=True):
                if self._first_of.get(receiver) == receiver:
                    routes[self._first_of.get(sender, sender)].append(receiver)
        return self._routes[node.meshes]

    def _describe(self, span: Span) -> bytes:
        node = span.node
        if (key := (node.id, span.lane.direction)) not in self._described:
            own: list[tuple[str, Value]] = [*node.tags.items(), ("bytes", node.nbytes or "")]
            if not node.label:
                own += [("node", node.id), ("source", node.source)]
                own.append(("shapes", self.findings.shapes.get(node.id, "")))
            if (difference := self._differences.get(node.id)) and difference.actual:
                own.append(("error", round(difference.error, 4)))
            name = self._packets.named(span.name, "node")
            self._described[key] = name + self._packets.arguments(own)
        return self._described[key]
