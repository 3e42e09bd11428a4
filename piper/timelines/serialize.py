"""Timelines as JSON, in columns. A file has all that a timeline can tell, and nothing of the model."""

import json
import os
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar, get_args

import numpy as np

from piper.costs.base import Bound
from piper.errors import PiperError
from piper.ir.instructions import Lane
from piper.ir.nodes import Node, interned
from piper.ir.tags import KINDS, PASSES, Tags
from piper.simulation.memory import Memory
from piper.timelines.critical_path import ELSEWHERE, HELD, OVERHEAD, Analysis, Gap
from piper.timelines.data import Counter, Details, KernelEvent, Provenance, TimelineData
from piper.timelines.launch_holds import Hold
from piper.timelines.tracks import Span
from piper.util import io, json_schema
from piper.util.json_schema import AMOUNT, FLAG, INDEX, NUMBER, TEXT, Maybe, Rule, Values
from piper.util.limits import LARGEST_AMOUNT, bulk

FORMAT, VERSION = "piper timeline", 2
_NODE_FIELDS = ("id", "stream", "source", "region", "microbatch", "nbytes", "keeps", "label")
_IF_KNOWN = ("tokens", "device_memory", "host_memory")
"""The fields of a `Provenance` that a file may lack."""

_TAG = Rule("a tag's value", lambda value: type(value) in (int, str))
_ANY_FLOAT = Rule("a number", lambda value: type(value) is float or NUMBER.holds(value))
_BYTES = Rule("a number of bytes", lambda value: type(value) is int and abs(value) < 2**63)
_SCHEMA = {
    "label": TEXT,
    "mfu": Maybe(NUMBER),
    "origin": {
        "host_computes": FLAG,
        "target": TEXT,
        "foreign": FLAG,
        **dict.fromkeys(_IF_KNOWN, Maybe(INDEX)),
    },
    "nodes": [
        {
            **dict.fromkeys(("id", "stream", "source", "label"), TEXT),
            **dict.fromkeys(("region", "microbatch"), Maybe(INDEX)),
            "nbytes": AMOUNT,
            "keeps": Maybe(TEXT),
            "tags": Values(_TAG),
            "weights": [TEXT],
            "meshes": [INDEX],
            "numbers": Maybe([INDEX]),
        }
    ],
    "rows": [
        {
            **{name: [INDEX] for name in ("devices", "replicas", "nodes", "lanes")},
            **{name: [_ANY_FLOAT] for name in ("start", "end")},
        }
    ],
    "lanes": [(TEXT, json_schema.one_of("", "to", "from"), INDEX)],
    "many_to_many": [INDEX],
    "meshes": [[INDEX]],
    "memory": [(INDEX, INDEX)],
    "memories": [([NUMBER], Values([_BYTES]))],
    "offloaded": [(INDEX, [_BYTES])],
    "waits": [(INDEX, TEXT, NUMBER)],
    "host": [(INDEX, TEXT, NUMBER)],
    "holds": [(INDEX, TEXT, NUMBER, TEXT)],
    "bounds": [(INDEX, json_schema.one_of(*get_args(Bound)), AMOUNT)],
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
def save(data: TimelineData, path: str | os.PathLike[str]) -> Path:
    nodes = {node.id: node for row in data.rows for node in row.nodes}
    numbers = {id: number for number, id in enumerate(nodes)}
    meshes, lanes, memories = _Table[tuple[int, ...]](), _Table[Lane](), _Table[Memory]()
    origin, details, analysis = data.origin, data.details, data.analysis
    contents: dict[str, Any] = {
        "label": data.label,
        "mfu": data.mfu,
        "origin": {name: getattr(origin, name) for name in ("host_computes", "target", "foreign")},
        "nodes": [
            {name: getattr(node, name) for name in (*_NODE_FIELDS, "tags", "weights")}
            | {"meshes": [meshes[mesh] for mesh in node.meshes]}
            | ({} if node.numbers is None else {"numbers": node.numbers})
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
            for row in data.rows
        ],
        "memory": [[device, memories[each]] for device, each in data.memory.items()],
        "waits": [[*key, seconds] for key, seconds in details.waits.items()],
        "host": [[*key, seconds] for key, seconds in details.host.items()],
        "holds": [[*key, *hold] for key, hold in details.holds.items()],
        "bounds": [[device, *each] for device, own in data.bounds.items() for each in own.items()],
        "kernels": details.kernels,
        "counters": [
            [device, name, counter.times.tolist(), counter.values.tolist()]
            for device, counters in details.counters.items()
            for name, counter in counters.items()
        ],
        "gaps": analysis.gaps,
        "path": analysis.path,
        "shapes": analysis.shapes,
        "pairs": analysis.pairs,
    }
    contents["origin"] |= {name: known for name in _IF_KNOWN if (known := getattr(origin, name))}
    contents["lanes"] = [[stream, direction, meshes[peer]] for stream, direction, peer, _ in lanes]
    if many := [number for lane, number in lanes.items() if lane.many]:
        contents["many_to_many"] = many
    contents["meshes"] = list(meshes)
    contents["memories"] = [
        [memory.times.tolist(), {name: sizes.tolist() for name, sizes in memory.categories.items()}]
        for memory in memories
    ]
    if on_host := [[at, each.host.tolist()] for each, at in memories.items() if each.host.any()]:
        contents["offloaded"] = on_host
    text = json.dumps({"format": FORMAT, "version": VERSION, **contents}, separators=(",", ":"))
    return io.write(path, text.encode())


@bulk
def load(path: str | os.PathLike[str]) -> TimelineData:
    return from_json(io.read_json(path), path)


@bulk
def from_json(contents: object, path: str | os.PathLike[str]) -> TimelineData:
    if isinstance(contents, dict) and "traceEvents" in contents:
        raise PiperError(f"{path} is a profiler's trace.\nRead it with Timeline.from_trace.")
    stored = io.checked(_migrated(contents), path, FORMAT, VERSION)
    try:
        json_schema.check(stored, _SCHEMA)
        return _data(stored)
    except (LookupError, TypeError, ValueError, AttributeError, PiperError) as error:
        raise PiperError(f"{path} is damaged: {type(error).__name__}: {error}") from error


def _migrated(contents: object) -> object:
    """Version 1 has no holds, and so its gaps name no node that held a launch. A file that
    says nothing of the host's memory, or of many-to-many transfers, had no use of them. One with no
    bounds does not know what binds its passes."""
    if not isinstance(contents, dict):
        return contents
    if contents.get("version") == 1:
        contents = contents | {"version": 2, "holds": []}
    return {"offloaded": [], "bounds": [], "many_to_many": []} | contents


def _data(stored: dict[str, Any]) -> TimelineData:
    meshes = [interned(tuple(mesh)) for mesh in stored["meshes"]]
    lanes = [
        Lane(stream, direction, meshes[peer], number in stored["many_to_many"])
        for number, (stream, direction, peer) in enumerate(stored["lanes"])
    ]
    nodes = [
        Node(
            tags=Tags(entry["tags"], KIND=entry["tags"]["KIND"]),
            meshes=tuple(meshes[number] for number in entry["meshes"]),
            weights=tuple(entry["weights"]),
            numbers=None if entry.get("numbers") is None else tuple(entry["numbers"]),
            **{name: entry[name] for name in _NODE_FIELDS},
        )
        for entry in stored["nodes"]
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

    on_host = dict(stored["offloaded"])
    memories = [
        Memory(times, categories, on_host.get(number))
        for number, (times, categories) in enumerate(stored["memories"])
    ]
    bounds: dict[int, dict[Bound, float]] = {}
    for device, bound, seconds in stored["bounds"]:
        bounds.setdefault(device, {})[bound] = seconds
    data = TimelineData(
        str(stored["label"]),
        [(tuple(row["devices"]), row["replicas"], spans(row)) for row in stored["rows"]],
        Provenance(**stored["origin"], analysis=_analysis(stored, nodes)),
        {device: memories[number] for device, number in stored["memory"]},
        _details(stored, nodes),
        bounds,
    )
    _check_references(data)
    return data


def _details(stored: dict[str, Any], nodes: Sequence[Node]) -> Details:
    waits, host = ({(d, id): float(s) for d, id, s in stored[name]} for name in ("waits", "host"))
    holds = {(d, id): Hold(float(seconds), behind) for d, id, seconds, behind in stored["holds"]}
    if strangers := {hold.behind for hold in holds.values()} - {node.id for node in nodes}:
        raise ValueError(f"a launch is held behind {strangers.pop()!r}, which is no node")
    counters: dict[int, dict[str, Counter]] = {}
    for device, name, times, values in stored["counters"]:
        if not times:
            raise ValueError(f"the counter {name} has no readings")
        counters.setdefault(device, {})[name] = Counter(*np.array([times, values], dtype=float))
    return Details(
        waits, [KernelEvent(*entry) for entry in stored["kernels"]], counters, host, holds
    )


def _analysis(stored: dict[str, Any], nodes: Sequence[Node]) -> Analysis:
    path = None if stored["path"] is None else [(device, id) for device, id in stored["path"]]
    mfu = None if stored["mfu"] is None else float(stored["mfu"])
    gaps = [Gap(*entry) for entry in stored["gaps"]]
    schema = [(INDEX, TEXT, NUMBER, NUMBER, TEXT, Maybe(FLAG))]
    json_schema.check(list(map(list, gaps)), schema, ("gaps",))
    kinds = {*(node.activity for node in nodes), *(gap.cause.removeprefix(HELD) for gap in gaps)}
    if unknown := kinds - {*KINDS, *PASSES, "copy", "collective", ELSEWHERE, OVERHEAD}:
        raise ValueError(f"{unknown.pop()!r} is no kind of work")
    return Analysis(gaps, path, dict(stored["shapes"]), dict(stored["pairs"]), mfu)


def _check_references(data: TimelineData) -> None:
    """What refers to a device or a node that is not there fails now, and not in some later view."""
    if not data.rows:
        raise ValueError("it has no rows")
    if sum(len(row.devices) for row in data.rows) > len(data.row_of):
        raise ValueError("a device is in two rows")
    for gap in data.analysis.gaps:
        if gap.device not in data.row_of:
            raise ValueError(f"a gap is on device {gap.device}, which has no row")
    for device, node_id in data.analysis.path or ():
        if device not in data.row_of or node_id not in data.row_of[device].times:
            raise ValueError(
                f"the critical path has {node_id!r} on device {device}, and no row has"
            )


def _check_lane(node: Node, lane: Lane, last_replica: int) -> None:
    """A lane with a peer carries transfers, between two meshes in which the row has its places. The
    compute of a transfer's rule runs there too, on one of the two."""
    if lane.peer or lane.direction or lane.many:
        sizes = {len(mesh) for mesh in (*node.meshes, lane.peer)}
        ends = 1 if node.kind == "rule" else 2
        are_paired = len(sizes) == 1 and last_replica < len(lane.peer)
        if len(node.meshes) != ends or not (lane.many or are_paired):
            raise ValueError(f"{node.id} is no transfer of the devices that it is listed for")
