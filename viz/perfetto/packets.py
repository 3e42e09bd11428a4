"""Writes Perfetto's packets.

Serialised messages merge when they are joined, so each name and argument is encoded once, and a slice
is little more than a concatenation.
"""

from collections.abc import Iterable
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import (
    CounterDescriptor,
    Trace,
    TracePacket,
    TrackDescriptor,
    TrackEvent,
)

from piper.errors import PiperError
from piper.viz.perfetto.colours import correlation_id

Value = int | float | str

_SEQUENCE = {"trusted_packet_sequence_id": 1}
_FLUSH_ABOVE = 10_000
_PACKET = Trace.PACKET_FIELD_NUMBER << 3 | 2
_TIMESTAMP = TracePacket.TIMESTAMP_FIELD_NUMBER << 3


def nanoseconds(seconds: float) -> int:
    time = round(seconds * 1e9)
    if not 0 <= time < 2**63:
        raise PiperError(f"A trace holds times from 0 to 292 years, not {seconds:.4g} seconds.")
    return time


def fragment(**fields: Any) -> bytes:
    """Encodes some fields of a `TrackEvent`, to be joined with others."""
    return bytes(TracePacket(track_event=fields).SerializeToString())


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()


class PacketWriter:
    """Builds a trace out of tracks, slices and counters. Times are in nanoseconds.

    The `details` of a slice are fragments, such as `named`, `coloured` and `arguments` return.
    """

    def __init__(self) -> None:
        self.ids = count(1)
        self._chunks: list[bytes] = []
        self._trace = Trace()
        self._packets = self._trace.packet
        self._packets.add(sequence_flags=TracePacket.SEQ_INCREMENTAL_STATE_CLEARED, **_SEQUENCE)
        self._interned: dict[tuple[str, str], int] = {}
        self._names: dict[tuple[str, str], bytes] = {}
        self._colours: dict[str, bytes] = {}
        self._arguments: dict[tuple[str, Value, type], bytes] = {}
        self._marks: dict[tuple[int, int], bytes] = {}

    def _intern(self, table: str, text: str) -> int:
        if (table, text) not in self._interned:
            iid = len(self._interned) + 1
            self._interned[table, text] = iid
            entry = {"iid": iid, "name": _encodable(text)}
            self._packets.add(interned_data={table: [entry]}, **_SEQUENCE)
        return self._interned[table, text]

    def named(self, name: str, category: str) -> bytes:
        if (name, category) not in self._names:
            iid = self._intern("event_names", name)
            self._names[name, category] = fragment(name_iid=iid, categories=[category])
        return self._names[name, category]

    def coloured(self, colour: str) -> bytes:
        """Returns the fragment that has Perfetto draw a slice in about this colour."""
        if colour not in self._colours:
            self._colours[colour] = fragment(correlation_id_str=correlation_id(colour))
        return self._colours[colour]

    def arguments(self, given: Iterable[tuple[str, Value]]) -> bytes:
        known = self._arguments
        return b"".join(
            [known.get((n, v, type(v))) or self._argument(n, v) for n, v in given if v != ""]
        )

    def _argument(self, name: str, value: Value) -> bytes:
        annotation: dict[str, Value] = {"name_iid": self._intern("debug_annotation_names", name)}
        if isinstance(value, float):
            annotation["double_value"] = value
        elif isinstance(value, int) and abs(value) < 2**63:
            annotation["int_value"] = int(value)
        else:
            annotation["string_value"] = _encodable(str(value))
        encoded = fragment(debug_annotations=[annotation])
        self._arguments[name, value, type(value)] = encoded
        return encoded

    def track(self, name: str, parent: int | None, counter: Any = None) -> int:
        """Adds a track below those that `parent` has so far, and returns its id."""
        uuid = next(self.ids)
        track = TrackDescriptor(
            uuid=uuid,
            parent_uuid=parent,
            name=_encodable(name),
            sibling_order_rank=uuid,
            child_ordering=TrackDescriptor.EXPLICIT,
            counter=counter,
        )
        self._packets.add(track_descriptor=track, **_SEQUENCE)
        return uuid

    def counter(self, name: str, parent: int, in_bytes: bool, scale: str) -> int:
        """Adds a counter's track. Counters with the same `scale` share their vertical axis."""
        unit = CounterDescriptor.UNIT_SIZE_BYTES if in_bytes else None
        return self.track(
            name, parent, CounterDescriptor(unit=unit, y_axis_share_key=_encodable(scale))
        )

    def _add(self, track: int, type_: int, time: int, details: bytes) -> None:
        mark = self._marks.get((track, type_))
        if mark is None:
            packet = TracePacket(track_event={"track_uuid": track, "type": type_}, **_SEQUENCE)
            mark = self._marks[track, type_] = packet.SerializeToString()
        if len(self._packets) > _FLUSH_ABOVE:
            self._flush()
        packet = self._packets.add()
        packet.MergeFromString(mark + details)
        packet.timestamp = time

    def begin(self, track: int, time: int, details: bytes) -> None:
        self._add(track, TrackEvent.TYPE_SLICE_BEGIN, time, details)

    def end(self, track: int, time: int) -> None:
        self._add(track, TrackEvent.TYPE_SLICE_END, time, b"")

    def instant(self, track: int, time: int, details: bytes) -> None:
        self._add(track, TrackEvent.TYPE_INSTANT, time, details)

    def samples(self, track: int, times: NDArray[np.int64], values: NDArray[np.float64]) -> None:
        """Adds a counter's values.

        numpy encodes them all at once, as packets of one length: a varint may be padded, as
        Perfetto's own are.
        """
        event = {"track_uuid": track, "type": TrackEvent.TYPE_COUNTER, "double_counter_value": 1.0}
        packet = TracePacket(track_event=event, **_SEQUENCE)
        head = packet.SerializeToString()[:-8]  # less the value
        head = bytes([_PACKET, len(head) + 8 + 1 + 9]) + head
        digits = (times[:, None] >> np.arange(0, 63, 7)) & 0x7F
        digits[:, :-1] |= 0x80
        columns = [
            np.tile(np.frombuffer(head, np.uint8), (len(times), 1)),
            values.astype("<f8").view(np.uint8).reshape(-1, 8),
            np.full((len(times), 1), _TIMESTAMP, np.uint8),
            digits.astype(np.uint8),
        ]
        self._flush()
        self._chunks.append(np.hstack(columns).tobytes())

    def _flush(self) -> None:
        self._chunks.append(self._trace.SerializeToString())
        self._trace = Trace()
        self._packets = self._trace.packet

    def finish(self) -> bytes:
        return b"".join([*self._chunks, self._trace.SerializeToString()])


class TrackPool:
    """Tracks of one name, as many as it takes for no two slices to overlap on one.

    Perfetto silently swaps the ends of slices that overlap. Its interface shows these tracks as
    one.
    """

    def __init__(self, packets: PacketWriter, name: str, parent: int) -> None:
        self._packets, self._name, self._parent = packets, name, parent
        self._free = {packets.track(name, parent): 0}

    def take(self, start: int, end: int) -> int:
        """Returns a track that is free from `start`, and books it until `end`."""
        for track, since in self._free.items():  # noqa: B007
            if since <= start:
                break
        else:
            track = self._packets.track(self._name, self._parent)
        self._free[track] = end
        return track

    def slice(self, start: int, end: int, details: bytes) -> None:
        track = self.take(start, end)
        self._packets.begin(track, start, details)
        self._packets.end(track, end)
