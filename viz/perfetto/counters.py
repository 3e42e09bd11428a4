"""Writes a device's counters: its memory, and NVML's readings."""

from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np

from piper.timelines.data import Counter
from piper.timelines.timeline import Timeline
from piper.viz.perfetto.packets import PacketWriter
from piper.viz.perfetto.slices import SliceWriter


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


def write_counters(
    packets: PacketWriter, group: int, device: int, writers: Sequence[SliceWriter]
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
