"""Records one step of one worker: times, memory, counters, and if wanted every kernel."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

from piper.ir.instructions import Collective, Compute, Instruction, Receive, Send, Update, Wait
from piper.profiling import kineto
from piper.profiling.nvml import Counters
from piper.profiling.recording import Stamp, StepRecording
from piper.runtime.devices.base import Backend
from piper.runtime.worker.memory_tracker import MemoryTracker, Observations
from piper.runtime.worker.state import State


class Profiler:
    def __init__(self, device: Backend, state: State) -> None:
        self._device, self._state = device, state
        self._counters: Counters | None = None
        self._observed = Observations()
        self._census: MemoryTracker | None = None

    def forget(self) -> None:
        """Drops what it has observed of the shapes so far."""
        self._observed = Observations()

    @contextmanager
    def step(self, values: Mapping[str, Any], shapes: Hashable, kernels: bool) -> Iterator[None]:
        device = self._device
        self._counters = self._counters or Counters(device.uuid)
        self._upkeep, self._host = 0.0, dict[str, float]()
        self._waits: list[tuple[str, float, float]] = []
        self._waits_before: dict[str, list[tuple[str, float, float]]] = {}
        self._computed: set[str] = set()
        self._shapes, self._census = shapes, None
        if shapes not in self._observed.settled:
            self._census = MemoryTracker(device, self._state, values, self._observed, shapes)
        with ExitStack() as stack:
            on_gpu = device.where.type == "cuda"
            self._records = stack.enter_context(kineto.recording(on_gpu)) if kernels else []
            self._samples = stack.enter_context(self._counters.sampling())
            device.marks = kernels
            stack.callback(setattr, device, "marks", False)
            yield

    def run(
        self, instruction: Instruction, execute: Callable[[Instruction], None], kind: Hashable
    ) -> None:
        """The host's time goes to the communication that it starts, or else to the next kernel."""
        start = time.perf_counter()
        if isinstance(instruction, Compute | Update):
            counting = self._census.kernel(instruction, kind) if self._census else nullcontext()
            with counting, self._device.marking(instruction.node):
                began = time.perf_counter()
                execute(instruction)
                ended = time.perf_counter()
            self._computed.add(instruction.node)
            self._host[instruction.node] = self._upkeep + began - start
            self._waits_before[instruction.node], self._waits = self._waits, []
            self._upkeep = time.perf_counter() - ended
            return
        if self._census:
            self._census.note(instruction)
        if isinstance(instruction, Send | Receive | Collective):
            with self._device.marking(instruction.node):
                execute(instruction)
            self._host[instruction.node] = time.perf_counter() - start
        elif isinstance(instruction, Wait):
            execute(instruction)
            self._waits.append((instruction.event, start, time.perf_counter()))
        else:
            execute(instruction)
            self._upkeep += time.perf_counter() - start

    def recording(self, start: float, stamps: list[Stamp], repeats: bool) -> StepRecording:
        """With `repeats`, further steps of these shapes will hold the same memory."""
        if self._device.where.type == "cuda":
            passes = [stamp for stamp in stamps if stamp.node in self._computed]
            self._records = kineto.attribute_by_time(self._records, passes)
            stamps = _tightened(stamps, self._records)
        else:  # to wake up, once that which it waited for has ended, is the host's time too
            ends = {stamp.node: stamp.end for stamp in stamps}
            for node, waits in self._waits_before.items():
                self._host[node] += sum(
                    max(0.0, woke - max(began, ends.get(event, woke)))
                    for event, began, woke in waits
                )
        census, self._census = self._census, None
        counts = census.finish(repeats) if census else self._observed.settled[self._shapes]
        return StepRecording(start, stamps, counts, self._records, dict(self._samples), self._host)


def _tightened(stamps: list[Stamp], records: list[kineto.KinetoEvent]) -> list[Stamp]:
    """To each node's own kernels. Events also count the time for which the GPU waited for its host."""
    spans: dict[str, tuple[float, float]] = {}
    for _, node, start, end in records:
        first, last = spans.get(node, (start, end))
        spans[node] = min(first, start), max(last, end)
    return [Stamp(s.node, s.lane, *spans.get(s.node, (s.start, s.end))) for s in stamps]
