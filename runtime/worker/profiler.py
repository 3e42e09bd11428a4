"""Records one step of one worker: times, memory, counters, and if wanted every kernel."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

from piper.ir.instructions import (
    Collective,
    Compute,
    Copy,
    Instruction,
    Receive,
    RunRule,
    Send,
    Update,
    Wait,
)
from piper.profiling import kineto, xla
from piper.profiling.nvml import Counters
from piper.profiling.recording import RecordedKernel, Stamp, StepRecording
from piper.runtime.devices.base import Backend
from piper.runtime.worker.memory_tracker import MemoryTracker, Observations
from piper.runtime.worker.state import State


class _HostWait(NamedTuple):
    """A span in which the host waited for an event."""

    event: str
    began: float
    woke: float


class Profiler:
    """Wraps an executor's instructions during profiled steps, and makes each step's recording."""

    def __init__(self, device: Backend, state: State) -> None:
        self._device, self._state = device, state
        self._counters: Counters | None = None
        self._observed = Observations()
        self._memory: MemoryTracker | None = None

    def forget(self) -> None:
        """Drops what it has observed of the shapes so far."""
        self._observed = Observations()

    @contextmanager
    def step(self, values: Mapping[str, Any], shapes: Hashable, kernels: bool) -> Iterator[None]:
        """Records the step that runs in the block, and with `kernels` all that runs within its nodes.

        `values` are the executor's, and `shapes` is equal for steps with microbatches of the same
        shapes.
        """
        device = self._device
        self._counters = self._counters or Counters(device.uuid)
        self._overhead = 0.0
        """The host's seconds since the last kernel, but for communication and waits."""
        self._host_seconds: dict[str, float] = {}
        self._waits: list[_HostWait] = []
        self._waits_before: dict[str, list[_HostWait]] = {}
        self._computed: set[str] = set()
        self._shapes, self._memory = shapes, None
        if shapes not in self._observed.settled:
            self._memory = MemoryTracker(device, self._state, values, self._observed, shapes)
        with ExitStack() as stack:
            on_gpu = device.where.type == "cuda"
            self._kernel_events = stack.enter_context(kineto.recording(on_gpu)) if kernels else []
            uses_xla = any(getattr(trainer, "uses_xla", False) for trainer in self._state.trainers)
            self._records_xla = kernels and uses_xla and not on_gpu
            self._xla_kernels = stack.enter_context(xla.recording()) if self._records_xla else []
            self._counter_samples = stack.enter_context(self._counters.sampling())
            device.marks = kernels
            stack.callback(setattr, device, "marks", False)
            yield

    def run(
        self, instruction: Instruction, execute: Callable[[Instruction], None], kind: Hashable
    ) -> None:
        """Executes an instruction and times it.

        The host's time goes to the communication that it starts, or else to the next kernel.
        """
        start = time.perf_counter()
        if isinstance(instruction, Compute | Update):
            tracking = self._memory.kernel(instruction, kind) if self._memory else nullcontext()
            with tracking, self._marking(instruction.node):
                began = time.perf_counter()
                execute(instruction)
                ended = time.perf_counter()
            self._computed.add(instruction.node)
            self._host_seconds[instruction.node] = self._overhead + began - start
            self._waits_before[instruction.node], self._waits = self._waits, []
            self._overhead = time.perf_counter() - ended
            return
        if self._memory:
            self._memory.note(instruction)
        if isinstance(instruction, Send | Receive | Collective | Copy | RunRule):
            with self._marking(instruction.node):
                execute(instruction)
            self._host_seconds[instruction.node] = time.perf_counter() - start
        elif isinstance(instruction, Wait):
            execute(instruction)
            self._waits.append(_HostWait(instruction.event, start, time.perf_counter()))
        else:
            execute(instruction)
            self._overhead += time.perf_counter() - start

    def _marking(self, node: str) -> AbstractContextManager[Any]:
        """Returns a context whose kernels each running profiler attributes to this node."""
        if not self._records_xla:
            return self._device.marking(node)
        both = ExitStack()
        both.enter_context(self._device.marking(node))
        both.enter_context(xla.marking(node))
        return both

    def recording(self, start: float, stamps: list[Stamp], repeats: bool) -> StepRecording:
        """Returns the recording of the step that has just ended.

        With `repeats`, further steps of these shapes will hold the same memory.
        """
        if self._device.where.type == "cuda":
            computing = [stamp for stamp in stamps if stamp.node in self._computed]
            self._kernel_events = kineto.attribute_by_time(self._kernel_events, computing)
            stamps = _tightened(stamps, self._kernel_events)
        else:  # to wake up, once that which it waited for has ended, is the host's time too
            ends = {stamp.node: stamp.end for stamp in stamps}
            for node, waits in self._waits_before.items():
                self._host_seconds[node] += sum(
                    max(0.0, woke - max(began, ends.get(event, woke)))
                    for event, began, woke in waits
                )
        memory, self._memory = self._memory, None
        memory_samples = memory.finish(repeats) if memory else self._observed.settled[self._shapes]
        return StepRecording(
            start,
            stamps,
            memory_samples,
            sorted([*self._kernel_events, *self._xla_kernels], key=lambda kernel: kernel.start),
            dict(self._counter_samples),
            self._host_seconds,
        )


def _tightened(stamps: list[Stamp], records: list[RecordedKernel]) -> list[Stamp]:
    """Narrows each node's span to its own kernels.

    CUDA events also count the time for which the GPU waited for its host.
    """
    spans: dict[str, tuple[float, float]] = {}
    for _, node, start, end in records:
        first, last = spans.get(node, (start, end))
        spans[node] = min(first, start), max(last, end)
    return [Stamp(s.node, s.lane, *spans.get(s.node, (s.start, s.end))) for s in stamps]
