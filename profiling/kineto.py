"""Kernels and operators from `torch.profiler`, each attributed to the node that launched it."""

import bisect
import json
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import torch

from piper.profiling.recording import RecordedKernel, Stamp
from piper.profiling.traces.ranges import Ranges, TraceEvent
from piper.profiling.traces.torch_profiler import kernels, operators

PREFIX = "piper:"
NO_NODE = ""
_ANCHOR = "piper anchor"


def attribute(events: Sequence[TraceEvent], prefix: str, on_gpu: bool) -> list[RecordedKernel]:
    """What ran for the annotations that start with `prefix`, in seconds of the trace's clock.

    A kernel shares a correlation id with its launch, and belongs to the range in which that launch lies,
    on whichever thread. Kineto's own annotations of the GPU would give NCCL's kernels to NCCL's ranges.
    Kineto keeps no launch for the CUDA graphs of XLA, so their kernels get no node here.
    """
    spans = [event for event in events if event.get("ph") == "X"]
    marked = (event for event in spans if event.get("cat") == "user_annotation")
    ranges = Ranges(event for event in marked if event["name"].startswith(prefix))
    attributed = []
    for event, launched in kernels(spans) if on_gpu else operators(spans):
        start, end = event["ts"] / 1e6, (event["ts"] + event["dur"]) / 1e6
        if launched is None:
            attributed.append(RecordedKernel(event["name"], NO_NODE, start, end))
        elif mark := ranges.innermost(launched):
            node = mark["name"].removeprefix(prefix)
            attributed.append(RecordedKernel(event["name"], node, start, end))
    return sorted(attributed, key=lambda record: record.start)


def attribute_by_time(
    records: Sequence[RecordedKernel], computing: Sequence[Stamp]
) -> list[RecordedKernel]:
    """Gives each kernel that has no node to the pass that the GPU was running at its middle.

    A pass's events enclose XLA's kernels, as its stream waits for them. If passes on several streams
    enclose one, it belongs to that which ends first: XLA runs one at a time.
    """
    by_end = sorted(computing, key=lambda stamp: stamp.end)
    attributed = []
    for record in records:
        if record.node != NO_NODE:
            attributed.append(record)
            continue
        middle = (record.start + record.end) / 2
        unfinished = by_end[bisect.bisect_left(by_end, middle, key=lambda stamp: stamp.end) :]
        if running := next((stamp for stamp in unfinished if stamp.start <= middle), None):
            attributed.append(record._replace(node=running.node))
    return attributed


def marking(node: str) -> AbstractContextManager[Any]:
    """Returns a context in which all that is launched is attributed to this node."""
    context: AbstractContextManager[Any] = torch.profiler.record_function(PREFIX + node)
    return context


@contextmanager
def recording(on_gpu: bool) -> Iterator[list[RecordedKernel]]:
    """Runs `torch.profiler` during the block, and gives a list of what it sees.

    The list is filled when the block ends, with times by `time.perf_counter`. It stays empty if
    CUPTI gives nothing, as when another profiler holds it.
    """
    kinds, records = torch.profiler.ProfilerActivity, list[RecordedKernel]()
    activities = [kinds.CPU, kinds.CUDA] if on_gpu else [kinds.CPU]
    with (
        warnings.catch_warnings(action="ignore"),
        torch.profiler.profile(activities=activities) as profile,
    ):
        for _ in range(2):  # the first takes long
            with torch.profiler.record_function(_ANCHOR):
                anchored = time.perf_counter()
        yield records
    with tempfile.TemporaryDirectory(prefix="piper-") as folder:
        path = Path(folder) / "trace.json"
        profile.export_chrome_trace(str(path))
        events = json.loads(path.read_bytes().decode(errors="replace"))["traceEvents"]
    anchors = (e for e in events if e.get("name") == _ANCHOR and e.get("cat") == "user_annotation")
    if middles := [event["ts"] + event["dur"] / 2 for event in anchors]:
        shift = anchored - max(middles) / 1e6
        attributed = attribute(events, PREFIX, on_gpu)
        records += (
            event._replace(start=event.start + shift, end=event.end + shift) for event in attributed
        )
