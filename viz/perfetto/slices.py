"""Writes the slices of one timeline: passes, the nodes in those, kernels, arrows and waits."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

from piper.ir.nodes import Node, carries_data
from piper.timelines.critical_path import OVERHEAD, Gap
from piper.timelines.data import KernelEvent
from piper.timelines.timeline import data_of
from piper.timelines.tracks import Row, Span
from piper.viz import palette
from piper.viz.labelled import LabelledTimeline
from piper.viz.passes import DeviceStages, PassKey, model_tags
from piper.viz.perfetto.grouping import IdlePeriod, PassRun, idle_periods, in_passes
from piper.viz.perfetto.packets import PacketWriter, TrackPool, Value, fragment, nanoseconds
from piper.viz.wording import spoken, waiting

LEAST_OVERHEAD = 1e-3
"""As a share of the step. Some lies between any two kernels, and would hide the other waits."""
LONGEST_PAUSE = 1e-2
"""As a share of the step: the longest wait that the slice of a pass may hide."""

SpanWriter = Callable[[Span, int, int, int], None]
"""Writes a span as a slice, given its track, its start and its end."""


class SliceWriter:
    """Writes the slices of one timeline. `first_of` maps each device to the one shown for its group."""

    def __init__(
        self, packets: PacketWriter, shown: LabelledTimeline, first_of: Mapping[int, int]
    ) -> None:
        self.label, self.timeline, self.offset = shown.label, shown.timeline, shown.offset
        self.comparison, self.data = shown.comparison, data_of(shown.timeline)
        self.packets, self._first_of = packets, first_of
        self.longest_pause = LONGEST_PAUSE * self.timeline.step_time
        self._differences = shown.comparison.by_node if shown.comparison else {}
        self._gaps: dict[int, list[Gap]] = defaultdict(list)
        for gap in self.data.analysis.gaps:
            self._gaps[gap.device].append(gap)
        self._kernels: dict[tuple[int, str], list[KernelEvent]] = defaultdict(list)
        for kernel in self.timeline.kernels:
            self._kernels[kernel.device, kernel.node].append(kernel)
        self._stages = {row: DeviceStages(row.nodes) for row in self.data.rows}
        self._passes: dict[Row, list[PassRun | Span]] = {}
        self._waits: dict[Row, list[IdlePeriod]] = {}
        self._described: dict[tuple[str, str], bytes] = {}
        self._routes: dict[object, dict[int, list[int]]] = {}
        self._flows: dict[tuple[str, int], int] = defaultdict(lambda: next(packets.ids))

    def time(self, seconds: float) -> int:
        return nanoseconds(self.offset + seconds)

    def place(self, device: int) -> bytes:
        """Returns the arguments that all slices of a device have."""
        return self.packets.arguments([("timeline", self.label), ("device", device)])

    def streams(self, device: int) -> dict[str, bool]:
        """Returns the names of the device's streams, and whether each has any compute."""
        row, computes = self.data.row_of[device], dict[str, bool]()
        used = set(zip(row.lanes, row.kinds.tolist(), strict=True))
        for lane, kind in used:
            name = lane.label(row.replica(device))
            computes[name] = computes.get(name, False) or kind in ("compute", "update")
        return computes

    def stages(self, device: int) -> DeviceStages:
        return self._stages[self.data.row_of[device]]

    def grouped(self, spans: Iterable[Span], device: int) -> list[PassRun | Span]:
        """Groups some of the device's spans into passes."""
        return in_passes(spans, self.stages(device), self.data.analysis.pairs, self.longest_pause)

    def passes(self, device: int) -> list[PassRun | Span]:
        """Returns the passes of each of the device's lanes, and its communication outside of those."""
        row = self.data.row_of[device]
        if row not in self._passes:
            self._passes[row] = self.grouped(row.spans, device)
        return self._passes[row]

    def waits(self, device: int) -> list[IdlePeriod]:
        """Returns the device's waits, less those that are only a little overhead."""
        row, least = self.data.row_of[device], LEAST_OVERHEAD * self.timeline.step_time
        if row not in self._waits:
            self._waits[row] = [
                period
                for period in idle_periods(self._gaps[row.devices[0]])
                if period.end - period.start >= least or period.causes.keys() != {OVERHEAD}
            ]
        return self._waits[row]

    def write_streams(self, device: int, tracks: Mapping[str, TrackPool]) -> None:
        """Writes a device's passes and nodes, on the tracks of their streams."""
        packets, row, place = self.packets, self.data.row_of[device], self.place(device)
        replica, waits = row.replica(device), self.data.details.waits
        by_lane = {lane: tracks[lane.label(replica)] for lane in set(row.lanes)}

        def write_node(span: Span, track: int, start: int, end: int) -> None:
            node = span.node
            details = place + self._describe(span) + self.colour_of(node, device)
            if waited := waits.get((device, node.id)):
                details += packets.arguments([("waited", waited)])
            if hold := self.data.hold(device, node.id):
                details += packets.arguments([("held", hold.seconds), ("held_behind", hold.behind)])
            direction = span.lane.direction if carries_data(node) else ""
            if direction == "to":
                receivers = self._receivers(node)[device]
                details += fragment(flow_ids=[self._flows[node.id, each] for each in receivers])
            packets.begin(track, start, details)
            self._nest(track, self._kernels.get((device, node.id), ()), start, end, place)
            if direction == "from":
                # Both ends begin together, so an arrow between their beginnings has no direction.
                flow = fragment(terminating_flow_ids=[self._flows[node.id, device]])
                arrived = packets.named("arrived", "arrival") + self.colour_of(node, device)
                packets.instant(track, end, arrived + place + flow)
            packets.end(track, end)

        for item in self.passes(device):
            lane = item.spans[0].lane if isinstance(item, PassRun) else item.lane
            self.write_nested(item, device, "pass", by_lane[lane], write_node)

    def write_nested(
        self, item: PassRun | Span, device: int, category: str, pool: TrackPool, write: SpanWriter
    ) -> None:
        """Writes a pass with its spans in it, or a span that is in no pass.

        In another program's trace the kernels of a stream may overlap. Those go beside their pass.
        """
        beside = []
        if isinstance(item, PassRun):
            reached, last = self.time(item.start), self.time(item.end)
            track = pool.take(reached, last)
            self.packets.begin(track, reached, self.describe_pass(item.key, device, category))
            for span in item.spans:
                start, end = self.time(span.start), self.time(span.end)
                if reached <= start and end <= last:
                    write(span, track, start, end)
                    reached = end
                else:
                    beside.append(span)
            self.packets.end(track, last)
        else:
            beside.append(item)
        for span in beside:
            start, end = self.time(span.start), self.time(span.end)
            write(span, pool.take(start, end), start, end)

    def write_waits(self, device: int, waits: TrackPool, causes: TrackPool) -> None:
        """Writes a slice for each of a device's waits, and on `causes` one for each of their parts."""
        packets, place = self.packets, self.place(device)
        for period in self.waits(device):
            details = place + self.describe_wait(period, "wait")
            waits.slice(self.time(period.start), self.time(period.end), details)
        by_cause = {
            cause: packets.named(waiting(cause), "idle")
            + packets.coloured(palette.of_wait(cause))
            + place
            for cause in self.timeline.idle
        }
        for gap in self._gaps[self.data.row_of[device].devices[0]]:
            details = by_cause[gap.cause]
            if gap.behind:
                details += packets.arguments([("held_behind", gap.behind)])
            causes.slice(self.time(gap.start), self.time(gap.end), details)

    def describe_pass(self, key: PassKey, device: int, category: str) -> bytes:
        """Returns the name, the colour and the arguments of a pass's slice."""
        arguments: list[tuple[str, Value]] = [("PASS", key.activity), ("microbatch", key.number)]
        if key.stage is not None:
            arguments.append(("PP", key.stage))
        # The name has no space, as Perfetto cuts short what does not fit in its slice.
        details = self.packets.named(f"{key.activity}{key.number}", category)
        details += self.place(device) + self._colour(key, device)
        return details + self.packets.arguments(arguments)

    def describe_wait(self, period: IdlePeriod, category: str) -> bytes:
        """Returns the name and the colour of a wait's slice, and the seconds of several causes."""
        packets = self.packets
        details = packets.named(_wait_name(period), category)
        details += packets.coloured(palette.of_wait(period.main_cause))
        if len(period.causes) > 1:
            details += packets.arguments(
                (f"{waiting(cause)} (s)", round(seconds, 9))
                for cause, seconds in period.causes.items()
            )
        return details

    def colour_of(self, node: Node, device: int) -> bytes:
        """Returns a node's colour. Another program's kernels have none, and so differ by name."""
        if node.label and not node.communicates:
            return b""
        return self._colour(self.stages(device).pass_of(node), device)

    def _colour(self, key: PassKey, device: int) -> bytes:
        is_second = key.activity in palette.SECOND_STAGE and key.stage in self.stages(device).darker
        colours = palette.SECOND_STAGE if is_second else palette.ACTIVITIES
        return self.packets.coloured(colours[key.activity])

    def name_of(self, span: Span) -> str:
        """Names a node. A region goes by the tags that tell it from the rest of its pass: "L5"."""
        node = span.node
        if node.kind != "compute" or node.label:
            return span.name
        words = [
            f"{self._short_tags[tag]}{value}" if tag in self._short_tags else f"{tag} {value}"
            for tag, value in model_tags(node).items()
        ]
        return " ".join(words) or f"r{node.region}"

    @cached_property
    def _short_tags(self) -> dict[str, str]:
        """Shortens the tags that number several regions: LAYER to L, unless another also gives L."""
        regions = {
            node.region: node
            for row in self.data.rows
            for node in row.nodes
            if node.kind == "compute"
        }
        numbered = {
            (tag, value)
            for node in regions.values()
            for tag, value in model_tags(node).items()
            if isinstance(value, int)
        }
        counting = [tag for tag, count in Counter(tag for tag, _ in numbered).items() if count > 1]
        short = {tag: tag if len(tag) <= 2 else tag[0] for tag in counting}
        uses = Counter([*short.values(), "r"])  # as in the ids of regions
        return {tag: letters for tag, letters in short.items() if uses[letters] == 1}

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
                self.packets.begin(track, first, self.packets.named(kernel.name, "kernel") + place)
                self.packets.end(track, last)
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
            name = self.packets.named(self.name_of(span), "node")
            self._described[key] = name + self.packets.arguments(arguments)
        return self._described[key]


def _wait_name(period: IdlePeriod) -> str:
    """Names a wait for its causes, less the smallest: "other devices" or "transfer + overhead"."""
    least = min((period.end - period.start) / 10, period.causes[period.main_cause])
    causes = [cause for cause, seconds in period.causes.items() if seconds >= least]
    return " + ".join(map(spoken, causes))
