"""Reads the JSON that `torch.profiler` exports, from torch 1.8 on."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from piper.errors import PiperError
from piper.profiling.traces.ranges import Ranges, TraceEvent, outermost_first
from piper.profiling.traces.work import (
    NO_LAUNCH,
    TraceFile,
    collective_kind,
    is_collective_kernel,
    with_launches,
)

_OLDER_CATEGORIES = {
    "Kernel": "kernel",
    "Memcpy": "gpu_memcpy",
    "Memset": "gpu_memset",
    "Runtime": "cuda_runtime",
    "Operator": "cpu_op",
}
# Each accelerator has categories of its own, such as cuda_runtime and xpu_runtime, which end alike.
_ON_DEVICE = ("kernel", "_memcpy", "_memset")
_LAUNCHES = ("_runtime", "_driver")
_ON_HOST = ("cpu_op", "user_annotation")
_NO_WORK = (
    *("_user_annotation", "_sync", "_event", "_counters", "_profiler_range", "_scope_profiler"),
    *("python_function", "overhead", "mtia_insight", "external_correlation", "Trace"),
)

_STEP = re.compile(r"ProfilerStep#(\d+)$")
_KERNEL_LAUNCH = re.compile(r"(cuda|cu|hip)(Module|ExtModule)?LaunchKernel")
_UPDATE = "Optimizer.step"
_ENGINE = "autograd::engine::evaluate_function"
_AUTOGRAD_NODE = re.compile(r"(?!.*[Ff]orward)\w+Backward\d*$|torch::autograd::")


def _category(event: TraceEvent) -> str:
    return str(event.get("cat"))


def _correlation(event: TraceEvent) -> object:
    return event.get("args", {}).get("correlation", id(event))


def kernels(
    spans: Sequence[TraceEvent], categories: tuple[str, ...] = _ON_DEVICE
) -> list[tuple[TraceEvent, float | None]]:
    """Returns all that ran on a device, each with the time of the launch with its correlation id."""
    launches = {
        _correlation(event): event["ts"] for event in spans if _category(event).endswith(_LAUNCHES)
    }
    return [
        (event, launches.get(_correlation(event)))
        for event in spans
        if _category(event).endswith(categories)
    ]


def operators(spans: Sequence[TraceEvent]) -> Iterator[tuple[TraceEvent, float]]:
    """Yields the CPU's outermost operators, each with its start. The others lie within them."""
    busy_until: dict[object, float] = {}
    for event in outermost_first(event for event in spans if event.get("cat") == "cpu_op"):
        if event["ts"] + event["dur"] / 2 >= busy_until.get(event["tid"], -math.inf):
            busy_until[event["tid"]] = event["ts"] + event["dur"]
            yield event, event["ts"]


def read_trace(path: Path, trace: Mapping[str, Any]) -> TraceFile:
    """Reads a device's kernels or, in a trace that has none, the CPU's operators and gloo's work."""
    rank = trace.get("distributedInfo", {}).get("rank")
    base = int(trace.get("baseTimeNanoseconds", 0))
    if not 0 <= base < 2**63 or not 0 <= int(rank or 0) < 2**63:
        raise ValueError("its rank or its baseTimeNanoseconds is out of range")
    file = TraceFile(path, None if rank is None else int(rank), base)
    spans = []
    for event in trace["traceEvents"]:
        category = event["cat"] = _OLDER_CATEGORIES.get(event.get("cat"), event.get("cat"))
        if event.get("ph") == "X":
            spans.append(event)
        elif event.get("ph") in ("B", "b") and _category(event).endswith(_ON_DEVICE):
            file.note(f"events of the category {category} that have no duration are left out", 1)
    host = _Host([event for event in spans if event["cat"] in _ON_HOST])
    if len(host.processes) > 1:
        raise PiperError(
            f"{path} has the operators of {len(host.processes)} processes, as a merged trace does.\n"
            "Give each rank's own file."
        )
    on_device = kernels(spans, _device_categories(file, spans, host))
    _note_lost_kernels(file, spans, host, bool(on_device))
    if on_device:
        _add_kernels(file, on_device, host)
    else:
        _add_operators(file, host)
    return file


class _Host:
    """What the host was doing at each moment: the step, the pass, and the call of a collective."""

    def __init__(self, events: Sequence[TraceEvent]) -> None:
        self.events = events
        self.processes = {event.get("pid") for event in events if event["cat"] == "cpu_op"}
        self._steps = Ranges(event for event in events if _STEP.match(event["name"]))
        updates = [event for event in events if event["name"].startswith(_UPDATE)]
        self._passes = Ranges([*updates, *_backward_operators(events)])
        self._calls = Ranges(event for event in events if is_collective_kernel(event["name"]))

    def step(self, moment: float) -> int | None:
        mark = self._steps.innermost(moment)
        return int(mark["name"].partition("#")[2]) if mark else None

    def pass_(self, moment: float) -> str:
        within = self._passes.innermost(moment)
        if within is None:
            return "F"
        return "update" if within["name"].startswith(_UPDATE) else "B"

    def call(self, moment: float) -> str | None:
        call = self._calls.innermost(moment)
        return call["name"] if call else None


def _backward_operators(events: Sequence[TraceEvent]) -> list[TraceEvent]:
    """Returns the events during which autograd runs.

    Before torch 1.10, the engine left no event of its own around each node. The nodes are then told
    by their arguments or names. What the engine does between them, such as summing two gradients, is
    told by its thread: for a GPU, autograd has one to itself.
    """
    if engine := [event for event in events if event["name"].startswith(_ENGINE)]:
        return engine

    def is_node(event: TraceEvent) -> bool:
        has_forward = event.get("args", {}).get("Fwd thread id", 0) != 0
        return event["cat"] == "cpu_op" and (
            has_forward or bool(_AUTOGRAD_NODE.match(event["name"]))
        )

    first_on_thread: dict[object, TraceEvent] = {}
    for event in outermost_first(events):
        first_on_thread.setdefault(event["tid"], event)
    autograds = {thread for thread, first in first_on_thread.items() if is_node(first)}
    autograds -= {e["tid"] for e in events if e["name"].startswith((_UPDATE, "ProfilerStep#"))}
    return [event for event in events if event["tid"] in autograds or is_node(event)]


def _device_categories(
    file: TraceFile, spans: Sequence[TraceEvent], host: _Host
) -> tuple[str, ...]:
    """Returns the categories to read as the device's work, and notes each that is unknown.

    Beside known kernels, an unknown category may be another view of the same work, and is left out.
    """
    known = (*_ON_DEVICE, *_LAUNCHES, *_ON_HOST, *_NO_WORK)
    unknown = [event for event in spans if not _category(event).endswith(known)]
    on_device = {
        _category(event)
        for event in unknown
        if event.get("args", {}).keys() & {"stream", "device"}
        or (host.processes and event.get("pid") not in host.processes)
    }
    if any(_category(event).endswith("kernel") for event in spans):
        on_device &= {"collective_comm"}
    for category, events in Counter(map(_category, unknown)).items():
        if category not in on_device:
            file.note(f"the category {category} is unknown, and is left out", events)
        elif category != "collective_comm":
            text = f"the category {category} is unknown, and is read as kernels, any waits included"
            file.note(text, events)
    return (*_ON_DEVICE, *on_device)


def _note_lost_kernels(
    file: TraceFile, spans: Sequence[TraceEvent], host: _Host, has_kernels: bool
) -> None:
    """Notes the launches whose kernels are missing. The profiler leaves no other sign of them."""
    if has_kernels:
        text = (
            "some launches have no kernel, so the device seems idler than it was. The profiler's "
            "buffer was full, it stopped before they ran, or they were captured in a CUDA graph"
        )
    else:
        text = (
            "it has launches but no kernels, so the timeline shows the host's operators and not the "
            "device. CUPTI gave nothing, as when another profiler holds it"
        )
    recorded = {_correlation(e) for e in spans if not _category(e).endswith(_LAUNCHES)}
    for event in spans:
        if _category(event).endswith(_LAUNCHES) and _correlation(event) not in recorded:
            if _KERNEL_LAUNCH.match(event["name"]):
                file.note(text, 1, host.step(event["ts"]))


def _stream_of(event: TraceEvent) -> tuple[object, str]:
    arguments = event.get("args", {})
    stream = arguments.get("stream", event.get("tid"))
    return arguments.get("device", event.get("pid")), f"stream {stream}"


def _add_kernels(
    file: TraceFile, on_device: Sequence[tuple[TraceEvent, float | None]], host: _Host
) -> None:
    if not host.processes:
        file.note("it has no operators of the CPU to tell the passes by, so all compute is F")
    for event, launched, is_guessed in with_launches(on_device, _stream_of):
        step = host.step(launched)
        if event["ts"] == event["dur"] == 0 and launched > 0:
            file.note("kernels that the profiler could not time are left out", 1, step)
            continue
        activity = _communication_kind(event, host.call(launched)) or host.pass_(launched)
        nbytes = int(event.get("args", {}).get("bytes", 0))
        file.add(event, activity, *_stream_of(event), step, nbytes)
        if is_guessed:
            file.note(NO_LAUNCH, 1, step)


def _add_operators(file: TraceFile, host: _Host) -> None:
    marks = ("c10d::", "ProfilerStep#", "record_param_comms", "gloo:")
    computing = operators([event for event in host.events if not event["name"].startswith(marks)])
    activities = [(event, host.pass_(start)) for event, start in computing]
    activities += (
        (event, collective_kind(event["name"]))
        for event in host.events
        if event["name"].startswith("gloo:")
    )
    for event, activity in activities:
        file.add(event, activity, None, f"thread {event['tid']}", host.step(event["ts"]))


def _communication_kind(event: TraceEvent, call: str | None) -> str | None:
    """Returns the kind of communication that a kernel is, or None if it is none.

    NCCL's kernels have names such as SendRecv whatever they were called for, so the `call` counts
    too.
    """
    name = event["name"]
    if event["cat"] == "collective_comm" or is_collective_kernel(name):
        return collective_kind(event.get("args", {}).get("Collective name"), call, name)
    if _category(event).endswith("_memcpy") and not re.search("DtoD|D2D", name):
        return "transfer" if re.search("PtoP|P2P", name) else "copy"
    return None
