"""Joins one step of several processes' traces into a timeline, and warns of all that it leaves out."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from piper.errors import PiperError
from piper.ir.instructions import Lane
from piper.ir.nodes import Node
from piper.profiling.traces.files import File, find, read_file
from piper.profiling.traces.work import DeviceWork, TraceFile
from piper.timelines.data import Provenance, TimelineData
from piper.timelines.timeline import Timeline
from piper.timelines.tracks import Span
from piper.util import printing
from piper.util.limits import bulk
from piper.util.source_info import warn

_Devices = Mapping[int, tuple[TraceFile, list[DeviceWork]]]
"""By the number that a device has in the timeline: its file, and its work in the step."""


@bulk
def read(paths: File | Iterable[File], step: int | None) -> Timeline:
    """Reads the ranks' traces of one step as a timeline. By default it takes the last whole step."""
    files = [read_file(path) for path in find(paths)]
    step = _chosen_step(files, step)
    files = [file for file in files if any(work.step == step for work in file.work)]
    for file in files:
        if step is not None:
            _note_work_between_steps(file, step)
        if file.base is None and len(files) > 1:
            file.note("it does not tell when it began, so the hosts' clocks may not agree")
    label = "trace" if step is None else f"trace, step {step}"
    data = TimelineData(label, _rows(_devices(files, step)), Provenance(foreign=True))
    _warn_of_caveats(files, step)
    return Timeline(data)


def _chosen_step(files: Sequence[TraceFile], step: int | None) -> int | None:
    """Returns the step to read, which all ranks must have, or None if the traces mark no steps.

    A profiler that repeats writes several files for each rank.
    """
    steps: dict[object, Counter[int]] = defaultdict(Counter)
    is_one_process = _are_of_one_process(files)
    for file in files:
        counts = Counter(work.step for work in file.work if work.step is not None)
        is_known = file.rank is not None or is_one_process
        steps[file.rank if is_known and counts else file.path].update(counts)
    shared = sorted(set.intersection(*map(set, steps.values())))
    if any(steps.values()) and not shared:
        by_rank = [f"{sorted(counts)} of {rank}" for rank, counts in steps.items()]
        raise PiperError(f"The ranks have no step in common: {printing.some(by_rank)}.")
    if step is not None and step not in shared:
        known = f"the steps {printing.some(shared, 8)}"
        if not shared:
            known = "no ProfilerStep marks and no StepTraceAnnotation"
        raise PiperError(f"There is no step {step!r}: the traces have {known}.")
    if step is not None or not shared:
        return step
    # What follows the last call of profiler.step() is marked as a step too.
    amounts = [sum(counts[each] for counts in steps.values()) for each in shared[-2:]]
    return shared[-2] if amounts[-1] < amounts[0] / 2 else shared[-1]


def _are_of_one_process(files: Sequence[TraceFile]) -> bool:
    """Whether these are one process's traces of different steps."""
    steps = [step for file in files for step in {work.step for work in file.work} - {None}]
    return len(set(steps)) == len(steps)


def _note_work_between_steps(file: TraceFile, step: int) -> None:
    """Notes the work that belongs to no step, from the start of this one to that of the next."""
    starts: dict[int | None, float] = {}
    for work in file.work:
        starts[work.step] = min(work.start, starts.get(work.step, math.inf))
    later = (start for each, start in starts.items() if each is not None and start > starts[step])
    until = min(later, default=math.inf)
    if events := sum(w.step is None and starts[step] <= w.start < until for w in file.work):
        text = (
            f"work that ran during or after step {step}, but was launched in no step, is left out"
        )
        file.note(text, events)


def _devices(files: Sequence[TraceFile], step: int | None) -> _Devices:
    """Numbers the devices: by their rank, as the only file does, or else in the order of the files."""
    devices: dict[int, tuple[TraceFile, list[DeviceWork]]] = {}
    for file in files:
        by_device = _by_device(file, step)
        if file.rank is not None and len(files) > 1:
            by_device = _busiest(file, by_device)
        if file.rank is not None and len(by_device) == 1:
            numbers = [file.rank]
        elif len(files) == 1 < len(by_device) and all(type(each) is int for each in by_device):
            numbers = [int(each or 0) for each in by_device]
        else:
            numbers = list(range(len(devices), len(devices) + len(by_device)))
        for number, work in zip(numbers, by_device.values(), strict=True):
            if number in devices:
                raise PiperError(
                    f"{devices[number][0].path} and {file.path} are both of rank {number}.\n"
                    "Give one file for each rank."
                )
            devices[number] = file, work
    if repeated := [path for path, n in Counter(file.path for file in files).items() if n > 1]:
        raise PiperError(f"{repeated[0]} is given twice.\nGive one file for each process.")
    return devices


def _by_device(file: TraceFile, step: int | None) -> dict[int | str | None, list[DeviceWork]]:
    """Returns the work of each of a file's devices in the step, in the order of their numbers."""
    in_order = sorted({work.device for work in file.work}, key=lambda each: f"{each!s:>20}")
    by_device: dict[int | str | None, list[DeviceWork]] = {device: [] for device in in_order}
    for work in file.work:
        if work.step == step:
            by_device[work.device].append(work)
    for device in in_order:
        if not by_device[device]:
            file.note(f"its device {device} has no work in step {step}, and is left out")
            del by_device[device]
    return by_device


def _busiest(
    file: TraceFile, by_device: Mapping[int | str | None, list[DeviceWork]]
) -> dict[int | str | None, list[DeviceWork]]:
    """Keeps one device of a rank that is read beside others, as the timeline numbers them by rank."""
    kept = max(by_device, key=lambda device: sum(work.duration for work in by_device[device]))
    for device in by_device.keys() - {kept}:
        text = f"its work on GPU {device} is left out, as a rank stands for its busiest GPU"
        file.note(
            f"{text}. To see all of a rank's GPUs, read its file alone", len(by_device[device])
        )
    return {kept: by_device[kept]}


def _rows(devices: _Devices) -> Iterator[tuple[list[int], list[int], list[Span]]]:
    """Yields each device's row of the timeline, with all on one clock."""
    base = min((file.base for file, _ in devices.values() if file.base is not None), default=0)
    shifts = {
        device: 0.0 if file.base is None else (file.base - base) / 1e3
        for device, (file, _) in devices.items()
    }
    firsts = {d: shifts[d] + min(w.start for w in work) for d, (_, work) in devices.items()}
    lasts = {d: shifts[d] + max(w.start + w.duration for w in ws) for d, (_, ws) in devices.items()}
    early, late = min(lasts, key=lasts.__getitem__), max(firsts, key=firsts.__getitem__)
    apart = firsts[late] - lasts[early]
    if apart > 1e6 and devices[late][0] is not devices[early][0]:
        raise PiperError(
            f"{devices[late][0].path} starts {printing.duration(apart / 1e6)} after "
            f"{devices[early][0].path} ends.\nThey are of different runs, or their hosts' clocks differ."
        )
    for device, (_, work) in sorted(devices.items()):
        zero, meshes, spans = min(firsts.values()) - shifts[device], ((device,),), []
        for position, (name, tags, _, stream, start, duration, nbytes, _) in enumerate(work):
            node = Node(f"{device}.{position}", tags, meshes, stream, nbytes=nbytes, label=name)
            since = max(0.0, start - zero)
            spans.append(Span(node, Lane(stream), since / 1e6, (since + duration) / 1e6))
        yield [device], [0], spans


def _warn_of_caveats(files: Sequence[TraceFile], step: int | None) -> None:
    """Warns once of each caveat that concerns this step, however many ranks have it."""
    paths: dict[str, list[Path]] = defaultdict(list)
    events: Counter[str] = Counter()
    for file in files:
        for caveat, count in file.caveats.items():
            if caveat.step in (..., step):
                paths[caveat.text].append(file.path)
                events[caveat.text] += count
    for text, concerned in paths.items():
        amount = f" ({printing.count(events[text], 'event')})" if events[text] else ""
        warn(f"{printing.some(concerned, 2)}{amount}: {text}.")
