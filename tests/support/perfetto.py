"""Reads a trace as Perfetto does: in order of time, with an end closing the latest beginning."""

import sqlite3
from collections import defaultdict
from contextlib import closing
from types import SimpleNamespace

from perfetto.protos.perfetto.trace.perfetto_trace_pb2 import Trace, TrackEvent


def read(data):
    tracks, texts, events = {}, {}, []
    for packet in Trace.FromString(data).packet:
        assert packet.trusted_packet_sequence_id
        for entry in (
            *packet.interned_data.event_names,
            *packet.interned_data.debug_annotation_names,
        ):
            texts[entry.iid] = entry.name
        if packet.HasField("track_descriptor"):
            tracks[packet.track_descriptor.uuid] = packet.track_descriptor
        elif packet.HasField("track_event"):
            events.append((packet.timestamp, packet.track_event))
    found = SimpleNamespace(slices=[], flows=defaultdict(list), counters=defaultdict(list))
    found.tracks = [track.name for track in tracks.values()]
    found.descriptors, found.samples = tracks, []
    stacks = defaultdict(list)
    for time, event in sorted(events, key=lambda each: each[0]):
        track, stack = tracks[event.track_uuid], stacks[event.track_uuid]
        group = tracks[track.parent_uuid].name
        if event.type == TrackEvent.TYPE_COUNTER:
            found.counters[group, track.name].append((time, event.double_counter_value))
            found.samples.append((track.uuid, event.double_counter_value))
        elif event.type == TrackEvent.TYPE_SLICE_END:
            stack.pop().end = time
        else:
            arguments = {
                texts[each.name_iid]: getattr(each, each.WhichOneof("value"))
                for each in event.debug_annotations
            }
            new = SimpleNamespace(group=group, track=track.name, start=time, end=time)
            vars(new).update(name=texts[event.name_iid], category=event.categories[0])
            vars(new).update(arguments=arguments, parent=stack[-1] if stack else None)
            new.colour = event.correlation_id_str
            found.slices.append(new)
            for flow in (*event.flow_ids, *event.terminating_flow_ids):
                found.flows[flow].append(new)
            stack += [new] * (event.type == TrackEvent.TYPE_SLICE_BEGIN)
    assert not any(stacks.values())
    found.of = lambda category: [each for each in found.slices if each.category == category]
    return found


def first_view(trace):
    """The names of the tracks that show as a trace opens: Perfetto expands a lone group at the top."""
    [root] = [track for track in trace.descriptors.values() if not track.parent_uuid]
    shown = [track for track in trace.descriptors.values() if track.parent_uuid == root.uuid]
    return list(dict.fromkeys(t.name for t in sorted(shown, key=lambda t: t.sibling_order_rank)))


def query(trace, sql):
    """Runs SQL on the columns of Perfetto's tables that the manual uses. Its engine is SQLite too."""
    tables = {
        "slice(name, category, dur, arg_set_id)": [
            (s.name, s.category, s.end - s.start, at) for at, s in enumerate(trace.slices)
        ],
        "track(id, name, parent_id)": [
            (t.uuid, t.name, t.parent_uuid) for t in trace.descriptors.values()
        ],
        "counter(track_id, value)": trace.samples,
    }
    with closing(sqlite3.connect(":memory:")) as database:
        for table, rows in tables.items():
            database.execute(f"create table {table}")
            marks = ", ".join("?" * len(rows[0]))
            database.executemany(f"insert into {table} values ({marks})", rows)
        database.create_function(
            "extract_arg",
            2,
            lambda at, key: trace.slices[at].arguments.get(key.removeprefix("debug.")),
        )
        return database.execute(sql).fetchall()


def hue_and_lightness(correlation_id):
    """What Perfetto's interface makes of a slice's correlation id, or of its name less the digits."""

    def hashed(text, modulus):
        state = 0x011C9DC5
        for character in text:
            product = int(float(state ^ ord(character)) * 16777619)
            state = (product + 2**31) % 2**32 - 2**31
        return abs(state) % modulus

    return hashed(correlation_id, 360), 40 + hashed(correlation_id + "x", 40)
