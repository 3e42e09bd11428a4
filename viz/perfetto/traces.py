"""`to_perfetto`: timelines as a trace in Perfetto's own format."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from piper.errors import PiperError
from piper.ir.nodes import COMPUTE_STREAM
from piper.util import io, printing
from piper.util.limits import bulk
from piper.util.progress import announced
from piper.viz.labelled import LabelledTimeline, Timelines, alike, flattened
from piper.viz.perfetto.counters import write_counters
from piper.viz.perfetto.overview import labelled_tracks, write_overview
from piper.viz.perfetto.packets import PacketWriter, TrackPool
from piper.viz.perfetto.slices import SliceWriter


def to_perfetto(timelines: Timelines, path: str | os.PathLike[str]) -> Path:
    """Writes timelines as a trace, to open with `piper open` or at https://ui.perfetto.dev.

    The trace opens on the passes of every stage. Below them each device has a group with its streams,
    its waits and its memory. Devices that do the same at the same times share a group.

    Args:
        timelines: A timeline, a comparison, a dict of them to lie side by side under their names, or
            a list of steps to follow one another.
        path: The file to write, by convention a `.pftrace`. It is compressed if it ends in `.gz`.

    Returns:
        The file's path.

    Example:
        >>> import piper
        >>> strategy = piper.recipe(pp=2, microbatches=4, over="LAYER")
        >>> plan = piper.compile(piper.synthetic(4), strategy)
        >>> timeline = piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
        >>> piper.viz.to_perfetto(timeline, "step.pftrace").name
        'step.pftrace'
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
    writers = [SliceWriter(packets, labelled, first_of) for labelled in shown]
    # Perfetto expands a group by itself only if it is the only one at the top.
    root = packets.track("Piper", None)
    write_overview(packets, root, writers)
    for devices in groups:
        present = [writer for writer in writers if devices[0] in writer.data.row_of]
        _write_device(
            packets, packets.track(printing.device_group(devices), root), devices[0], present
        )
    return packets.finish()


def _write_device(
    packets: PacketWriter, group: int, device: int, writers: Sequence[SliceWriter]
) -> None:
    """Fills a device's group: the streams that compute, its waits, the others, and its counters."""
    streams = {writer: writer.streams(device) for writer in writers}
    names = {name for of_writer in streams.values() for name in of_writer}
    computing = {name for name in names if any(each.get(name) for each in streams.values())}
    tracks: dict[SliceWriter, dict[str, TrackPool]] = defaultdict(dict)

    def add_stream(name: str) -> None:
        users = [writer for writer in writers if name in streams[writer]]
        for writer, track in labelled_tracks(packets, name, group, users):
            tracks[writer][name] = track

    for name in sorted(computing, key=lambda name: (name != COMPUTE_STREAM, name)):
        add_stream(name)
    waits = dict(labelled_tracks(packets, "idle", group, writers))
    for name in sorted(names - computing):
        add_stream(name)
    causes = dict(labelled_tracks(packets, "cause", packets.track("idle by cause", group), writers))
    for writer in writers:
        writer.write_streams(device, tracks[writer])
        writer.write_waits(device, waits[writer], causes[writer])
    write_counters(packets, group, device, writers)
