"""Timelines as JSON, in columns. A file has all that a timeline can tell, and nothing of the model."""

import json
import os
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from piper.errors import PiperError
from piper.ir.instructions import Lane
from piper.ir.nodes import Node, interned
from piper.ir.tags import KINDS, PASSES, Tags
from piper.simulation.memory import Memory
from piper.timelines.critical_path import ELSEWHERE, HELD, OVERHEAD, Findings, Gap
from piper.timelines.launch_holds import Hold
from piper.timelines.timeline import Counter, Details, Kernel, Origin, Timeline
from piper.timelines.tracks import Span
from piper.util import io, json_schema
from piper.util.json_schema import AMOUNT, FLAG, INDEX, NUMBER, TEXT, Maybe, Rule, Values
from piper.util.limits import LARGEST_AMOUNT, bulk

FORMAT, VERSION = "piper timeline", 2
_PLAIN = ("id", "stream", "source", "region", "microbatch", "nbytes", "keeps", "label")

_TAG = Rule("a tag's value", lambda value: type(value) in (int, str))
_ANY_FLOAT = Rule("a number", lambda value: type(value) is float or NUMBER.holds(value))
_BYTES = Rule("a number of bytes", lambda value: type(value) is int and abs(value) < 2**63)
_FORM = {
    "label": TEXT,
    "mfu": Maybe(NUMBER),
    "origin": {"host_computes": FLAG, "target": TEXT, "foreign": FLAG},
    "nodes": [
        {
            **dict.fromkeys(("id", "stream", "source", "label"), TEXT),
            **dict.fromkeys(("region", "microbatch"), Maybe(INDEX)),
            "nbytes": AMOUNT,
            "keeps": Maybe(TEXT),
            "tags": Values(_TAG),
            "weights": [TEXT],
            "meshes": [INDEX],
        }
    ],
    "rows": [
        {
            **{name: [INDEX] for name in ("devices", "replicas", "nodes", "lanes")},
            **{name: [_ANY_FLOAT] for name in ("start", "end")},
        }
    ],
    "lanes": [(TEXT, json_schema.one_of("", "to", "from"), INDEX)],
    "meshes": [[INDEX]],
    "memory": [(INDEX, INDEX)],
    "memories": [([NUMBER], Values([_BYTES]))],
    "waits": [(INDEX, TEXT, NUMBER)],
    "host": [(INDEX, TEXT, NUMBER)],
    "holds": [(INDEX, TEXT, NUMBER, TEXT)],
    "kernels": [(TEXT, TEXT, INDEX, NUMBER, NUMBER)],
    "counters": [(INDEX, TEXT, [NUMBER], [_ANY_FLOAT])],
    "path": Maybe([(INDEX, TEXT)]),
    "shapes": Values(TEXT),
    "pairs": Values(TEXT),
}

T = TypeVar("T", bound=Hashable)


class _Table(dict[T, int], Generic[T]):
    """Numbers things as they come, so that each is written once."""

    def __missing__(self, item: T) -> int:
        self[item] = len(self)
        return self[item]


@bulk
def save(timeline: Timeline, path: str | os.PathLike[str]) -> Path:
    nodes = {node.id: node for row in timeline._rows for node in row.nodes}
    numbers = {id: at for at, id in enumerate(nodes)}
    meshes, lanes, memories = _Table[tuple[int, ...]](), _Table[Lane](), _Table[Memory]()
    origin, details, findings = timeline._origin, timeline._details, timeline._findings
    contents: dict[str, Any] = {
        "label": timeline._label,
        "mfu": timeline.mfu,
        "origin": {name: getattr(origin, name) for name in ("host_computes", "target", "foreign")},
        "nodes": [
            {name: getattr(node, name) for name in (*_PLAIN, "tags", "weights")}
            | {"meshes": [meshes[mesh] for mesh in node.meshes]}
            for node in nodes.values()
        ],
        "rows": [
            {
                "devices": list(row.devices),
                "replicas": list(row.replicas),
                "nodes": [numbers[node.id] for node in row.nodes],
                "lanes": [lanes[lane] for lane in row.lanes],
                "start": row.start.tolist(),
                "end": row.end.tolist(),
            }
            for row in timeline._rows
        ],
        "memory": [[device, memories[each]] for device, each in timeline.memory.items()],
        "waits": [[*key, seconds] for key, seconds in details.waits.items()],
        "host": [[*key, seconds] for key, seconds in details.host.items()],
        "holds": [[*key, *hold] for key, hold in details.holds.items()],
        "kernels": details.kernels,
        "counters": [
            [device, name, each.times.tolist(), each.values.tolist()]
            for device, own in details.counters.items()
            for name, each in own.items()
        ],
        "gaps": findings.gaps,
        "path": findings.path,
        "shapes": findings.shapes,
        "pairs": findings.pairs,
    }
    contents["lanes"] = [[stream, direction, meshes[peer]] for stream, direction, peer in lanes]
    contents["meshes"] = list(meshes)
    contents["memories"] = [
        [each.times.tolist(), {name: sizes.tolist() for name, sizes in each.categories.items()}]
        for each in memories
    ]
    text = json.dumps({"format": FORMAT, "version": VERSION, **contents}, separators=(",", ":"))
    return io.write(path, text.encode())


@bulk
def load(path: str | os.PathLike[str]) -> Timeline:
    return from_json(io.read_json(path), path)


@bulk
def from_json(contents: object, path: str | os.PathLike[str]) -> Timeline:
    if isinstance(contents, dict) and "traceEvents" in contents:
        raise PiperError(f"{path} is a profiler's trace.\nRead it with Timeline.from_trace.")
    own = io.checked(_migrated(contents), path, FORMAT, VERSION)
    try:
        json_schema.check(own, _FORM)
        return _timeline(own)
    except (LookupError, TypeError, ValueError, AttributeError, PiperError) as error:
        raise PiperError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _migrated(contents: object) -> object:
    """Version 1 has no holds, and so its gaps name no node that held a launch."""
    if isinstance(contents, dict) and contents.get("version") == 1:
        return contents | {"version": 2, "holds": []}
    return contents


def _timeline(own: dict[str, Any]) -> Timeline:
    meshes = [interned(tuple(mesh)) for mesh in own["meshes"]]
    lanes = [Lane(stream, direction, meshes[peer]) for stream, direction, peer in own["lanes"]]
    nodes = [
        Node(
            tags=Tags(each["tags"], KIND=each["tags"]["KIND"]),
            meshes=tuple(meshes[at] for at in each["meshes"]),
            weights=tuple(each["weights"]),
            **{name: each[name] for name in _PLAIN},
        )
        for each in own["nodes"]
    ]

    def spans(row: dict[str, Any]) -> Iterable[Span]:
        if not row["nodes"] or not row["devices"] or len(row["devices"]) != len(row["replicas"]):
            raise ValueError("a row lacks events or devices")
        last_replica = max(row["replicas"])
        columns = (row[name] for name in ("nodes", "lanes", "start", "end"))
        for node, lane, start, end in zip(*columns, strict=True):
            if not 0 <= start <= end < LARGEST_AMOUNT:
                raise ValueError(f"{nodes[node].id} runs from {start} to {end}")
            _check_lane(nodes[node], lanes[lane], last_replica)
            yield Span(nodes[node], lanes[lane], start, end)

    waits, host = ({(d, id): float(s) for d, id, s in own[name]} for name in ("waits", "host"))
    holds = {(d, id): Hold(float(seconds), behind) for d, id, seconds, behind in own["holds"]}
    if strangers := {hold.behind for hold in holds.values()} - {node.id for node in nodes}:
        raise ValueError(f"a launch is held behind {strangers.pop()!r}, which is no node")
    details = Details(waits, [Kernel(*each) for each in own["kernels"]], {}, host, holds)
    for device, name, *series in own["counters"]:
        if not series[0]:
            raise ValueError(f"the counter {name} has no readings")
        details.counters.setdefault(device, {})[name] = Counter(*np.array(series, dtype=float))
    path = own["path"] and [(device, id) for device, id in own["path"]]
    gaps, mfu = [Gap(*each) for each in own["gaps"]], own["mfu"] and float(own["mfu"])
    json_schema.check(list(map(list, gaps)), [(INDEX, TEXT, NUMBER, NUMBER, TEXT)], ("gaps",))
    findings = Findings(gaps, path, dict(own["shapes"]), dict(own["pairs"]), mfu)
    kinds = {*(node.activity for node in nodes), *(gap.cause.removeprefix(HELD) for gap in gaps)}
    if unknown := kinds - {*KINDS, *PASSES, "copy", "collective", ELSEWHERE, OVERHEAD}:
        raise ValueError(f"{unknown.pop()!r} is no kind of work")
    memories = [Memory(*each) for each in own["memories"]]
    timeline = Timeline(
        str(own["label"]),
        [(tuple(row["devices"]), row["replicas"], spans(row)) for row in own["rows"]],
        Origin(**own["origin"], findings=findings),
        {device: memories[at] for device, at in own["memory"]},
        details,
    )
    if len(timeline.devices) > len(set(timeline.devices)):
        raise ValueError("a device is in two rows")
    # What refers to a device or a node that is not there fails now, and not in some later view.
    _ = timeline.step_time, timeline.idle, path and timeline.critical_path
    return timeline


def _check_lane(node: Node, lane: Lane, last_replica: int) -> None:
    """A lane with a peer carries transfers, between two meshes in which the row has its places."""
    if lane.peer or lane.direction:
        sizes = {len(mesh) for mesh in (*node.meshes, lane.peer)}
        if len(node.meshes) != 2 or len(sizes) != 1 or last_replica >= len(lane.peer):
            raise ValueError(f"{node.id} is no transfer of the devices that it is listed for")
