"""What a step of a Piper run asks of each GPU, in figures that need no real one."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from nullgpu import counts, library
from piper.ir.instructions import Clear, Update
from piper.runtime.driver.run import Run, workers_of


class Call(NamedTuple):
    """One thing that the host asked of CUDA or NCCL."""

    kind: str
    """One of "kernel", "copy", "nccl", "host wait", or for a communicator "connect" or "disconnect"."""
    name: str
    stream: int
    """0 is the default stream."""
    priority: int
    sms: int
    """The most that it may take, or 0 for all."""
    communicator: int
    bytes: int
    """Those that it copies or sends. For "connect", those of the GPU's memory that torch holds."""


@dataclass
class Figures:
    """What one process asked of its GPU while it was recorded."""

    calls: list[Call] = field(default_factory=list, repr=False)
    peak_bytes: int = 0
    """The most that torch's allocator had handed out."""
    operators: list[counts.Counted] = field(default_factory=list, repr=False)

    def of_kind(self, *kinds: str) -> list[Call]:
        return [call for call in self.calls if call.kind in kinds]

    @property
    def launches(self) -> int:
        return len(self.of_kind("kernel", "copy", "nccl"))

    @property
    def host_waits(self) -> int:
        return len(self.of_kind("host wait"))

    @property
    def bytes_sent(self) -> int:
        """To other GPUs, as NCCL's rings would send them."""
        return sum(call.bytes for call in self.of_kind("nccl"))

    @property
    def seconds_by_count(self) -> float | None:
        """The time that `counts` gives the operators. None if Triton launched kernels, whose bytes
        and FLOPs cannot be seen."""
        if any(call.name.startswith("triton_") for call in self.of_kind("kernel")):
            return None
        return counts.Work.of(self.operators).seconds


def _start(is_updating: Callable[[], bool]) -> None:
    counts.COUNTER.start(is_updating)
    torch.cuda.reset_peak_memory_stats()
    library.start_recording()


def _stop() -> Figures:
    count = ctypes.c_size_t()
    recorded = library.stop_recording(count)[: count.value]
    calls = [
        Call(c.kind.decode(), c.name.decode(), c.stream, c.priority, c.sms, c.communicator, c.bytes)
        for c in recorded
    ]
    return Figures(calls, torch.cuda.max_memory_allocated(), counts.COUNTER.stop())


def of_this_process(action: Callable[[], Any], update: Callable[[], Any] | None = None) -> Figures:
    """The figures of `action` and then `update`, such as plain PyTorch's passes and its optimizer."""
    is_updating = False
    _start(lambda: is_updating)
    action()
    if update:
        is_updating = True
        update()
    return _stop()


def _start_in(worker: Any) -> None:
    def is_updating() -> bool:
        executors = worker.executors.values()  # there is none while a checkpoint loads
        return any(isinstance(each._running, Clear | Update) for each in executors)

    _start(is_updating)


@contextmanager
def of_workers(run: Run) -> Iterator[dict[int, Figures]]:
    """The figures of all that `run` does inside the block, by device. They are there when it ends."""
    figures: dict[int, Figures] = {}
    workers = workers_of(run)
    workers.visit(_start_in)
    yield figures
    figures |= sorted(workers.visit(lambda worker: _stop()).items())
