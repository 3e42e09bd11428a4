"""What the reader of each profiler's format makes of a file."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import EllipsisType
from typing import NamedTuple

from piper.ir.tags import Tags
from piper.profiling.traces.ranges import TraceEvent

_COLLECTIVES = ("reduce_scatter", "all_reduce", "all_gather", "all_to_all")
_LIBRARIES = ("nccl", "rccl", "void nccl", "void rccl", "hccl", "xccl", "oneccl", "gloo:")

NO_LAUNCH = (
    "some kernels have no record of their launch, so each is given the step and the pass of the "
    "kernel before it on its stream"
)


class DeviceWork(NamedTuple):
    """One kernel or operator of a trace. Times are in microseconds."""

    name: str
    tags: Tags
    device: int | str | None
    """As its file numbers it."""
    stream: str
    start: float
    duration: float
    nbytes: int
    step: int | None


class Caveat(NamedTuple):
    """Something that a file lacks, or that its reader left out or had to guess."""

    text: str
    step: int | EllipsisType | None
    """The step that it concerns, None for the work outside all steps, or `...` for the whole file."""


@dataclass
class TraceFile:
    """One process's trace, as it has been read."""

    path: Path
    rank: int | None = None
    base: int | None = None
    """The Unix time, in nanoseconds, that its own times count from, if the file tells."""
    work: list[DeviceWork] = field(default_factory=list)
    caveats: Counter[Caveat] = field(default_factory=Counter)
    """Each with the number of events that it concerns, or 0 if that is unknown."""

    def note(self, text: str, events: int = 0, step: int | EllipsisType | None = ...) -> None:
        self.caveats[Caveat(text, step)] += events

    def add(
        self,
        event: TraceEvent,
        activity: str,
        device: object,
        stream: str,
        step: int | None,
        nbytes: int = 0,
    ) -> None:
        """Adds an event, whose `activity` is "F", "B", "update" or a kind of communication."""
        name, start, duration = str(event["name"]), float(event["ts"]), float(event["dur"])
        if not 0 <= duration < 1e15 or not abs(start) < 1e18:
            raise ValueError(f"{name} starts at {start} and takes {duration}")
        if not 0 <= nbytes < 2**63 or not isinstance(device, int | str | None):
            raise ValueError(f"{name} has impossible arguments")
        self.work.append(
            DeviceWork(name, _tags(activity), device, stream, start, duration, nbytes, step)
        )


@functools.cache
def _tags(activity: str) -> Tags:
    return Tags(PASS=activity, KIND="compute") if activity in ("F", "B") else Tags(KIND=activity)


def is_collective_kernel(name: str) -> bool:
    """Whether a kernel is one of NCCL's, or of another such library's."""
    return name.lower().startswith(_LIBRARIES)


def collective_kind(*hints: str | None) -> str:
    """Returns the kind of communication that the first telling hint names, or else "collective"."""
    for hint in filter(None, hints):
        letters = hint.lower().replace("_", "").replace("-", "")
        for kind in _COLLECTIVES:
            if kind.replace("_", "") in letters:
                return kind
        if any(word in letters for word in ("send", "recv", "permute")):
            return "transfer"
    return "collective"


def with_launches(
    kernels: Sequence[tuple[TraceEvent, float | None]], stream_of: Callable[[TraceEvent], Hashable]
) -> Iterator[tuple[TraceEvent, float, bool]]:
    """Yields each kernel, the time of its launch, and whether that had to be guessed.

    A device runs behind its host, so a kernel's own start says little of its launch. The launch of
    the kernel before it on its stream says more. Those that come before a stream's first known
    launch were launched before the trace began.
    """
    latest = {stream_of(event): -math.inf for event, launched in kernels if launched is not None}
    for event, launched in sorted(kernels, key=lambda kernel: kernel[0]["ts"]):
        if launched is None:
            yield event, latest.get(stream_of(event), float(event["ts"])), True
        else:
            latest[stream_of(event)] = launched
            yield event, launched, False
