"""Counts a worker's memory by what it is for, during a step that is profiled."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from piper.ir.instructions import Allocate, Collective, Compute, Instruction, Receive, Update
from piper.profiling.recording import MemorySample
from piper.runtime.devices.base import Backend
from piper.runtime.worker.shards import FlatTensor
from piper.runtime.worker.state import State

WATCHED_TIMES = 2
"""To ask the allocator takes up to tens of milliseconds, and it answers the same every time."""


def blocks(value: Any, on_cpu: bool) -> Iterator[tuple[Hashable, int]]:
    """The memory that `value` keeps alive: where each block is, and its bytes."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        yield storage.data_ptr(), storage.nbytes()
    elif isinstance(value, FlatTensor):
        yield from blocks(value.tensor, on_cpu)
    elif isinstance(value, list | tuple):
        for each in value:
            yield from blocks(each, on_cpu)
    elif hasattr(value, "__dlpack__"):
        # On a GPU, to ask for the address would be to wait for the array.
        address = getattr(value, "unsafe_buffer_pointer", None) if on_cpu else None
        yield address() if address else id(value), value.nbytes
    elif dataclasses.is_dataclass(value):
        yield from blocks(list(vars(value).values()), on_cpu)


@dataclasses.dataclass
class Observations:
    """What the allocator has told, in this step and in earlier ones."""

    workspaces: dict[Hashable, list[int]] = dataclasses.field(default_factory=dict)
    steps: Counter[Hashable] = dataclasses.field(default_factory=Counter)
    """By the shapes of their microbatches."""
    others: dict[int, int] = dataclasses.field(default_factory=dict)
    """What it held beyond the step's values, by their total."""
    updates: Counter[Hashable] = dataclasses.field(default_factory=Counter)
    """The steps that changed the weights. The optimizer has its state from the second on."""
    settled: dict[Hashable, list[MemorySample]] = dataclasses.field(default_factory=dict)
    """The counts that every further step of those shapes would give."""


class MemoryTracker:
    """Near the peak, what the allocator has beyond the step's values counts as "other"."""

    def __init__(
        self,
        device: Backend,
        state: State,
        values: Mapping[str, Any],
        observed: Observations,
        shapes: Hashable,
    ) -> None:
        self._device, self._values, self._workspaces = device, values, observed.workspaces
        self._observed, self._shapes = observed, shapes
        observed.steps[shapes] += 1
        self._others, self._asks = observed.others, observed.steps[shapes] <= WATCHED_TIMES
        self._on_cpu = device.where.type == "cpu"
        self._blocks: dict[Hashable, list[Any]] = {}
        """Each one's category, bytes, and number of holders."""
        self._held: dict[str, list[Hashable]] = {}
        self._roles: dict[str, str] = {}
        self._bytes: Counter[str] = Counter()
        self._most, self._asked = 0, set[int]()
        self.counts: list[MemorySample] = []
        for category, arrays in state.lasting().items():
            self._hold(arrays, category)
        self._offset = ((device.in_use() or 0) if self._asks else 0) - self._bytes.total()

    def _hold(self, value: Any, category: str) -> list[Hashable]:
        found = dict(blocks(value, self._on_cpu))
        for address, nbytes in found.items():
            block = self._blocks.setdefault(address, [category, nbytes, 0])
            self._bytes[block[0]] += 0 if block[2] else nbytes
            block[2] += 1
        return list(found)

    def _release(self, name: str) -> None:
        for address in self._held.pop(name):
            block = self._blocks[address]
            block[2] -= 1
            if not block[2]:
                self._bytes[block[0]] -= self._blocks.pop(address)[1]

    def note(self, instruction: Instruction) -> None:
        """What the values of any instruction other than a kernel are for."""
        if isinstance(instruction, Allocate):
            is_weights = instruction.buffer.role == "weights"
            self._roles[instruction.value] = "weights" if is_weights else "gradients"
        elif isinstance(instruction, Receive | Collective):
            self._roles |= dict.fromkeys(getattr(instruction, "writes", ()), "communication")

    def _count(self, workspace: int = 0) -> dict[str, int]:
        for name in self._held.keys() - self._values.keys():
            self._release(name)
        for name in self._values.keys() - self._held.keys():
            self._held[name] = self._hold(self._values[name], self._roles.get(name, "activations"))
        self._most = max(self._most, total := self._bytes.total() + workspace)
        if self._asks and total > 0.95 * self._most and total not in self._asked:
            self._asked.add(total)
            if (in_use := self._device.in_use()) is not None:
                self._others[total] = max(0, in_use - self._offset - self._bytes.total())
        return {**self._bytes, "other": self._others.get(total, 0)}

    @contextmanager
    def kernel(self, instruction: Compute | Update, kind: Hashable) -> Iterator[None]:
        """`kind` is equal for kernels that need the same workspace."""
        for name in (name for operand in instruction.reads for name in operand):
            for block in map(self._blocks.__getitem__, self._held.get(name, ())):
                if block[0] == "communication":
                    self._bytes.update({"communication": -block[1], "activations": block[1]})
                    block[0] = "activations"
            self._roles.pop(name, None)
        seen = self._workspaces.setdefault(kind, [])
        before = self._count(seen[-1] if seen else 0)
        if len(seen) < WATCHED_TIMES:
            start = self._device.in_use() or 0
            with self._device.watching_memory() as most:
                yield
            # A first call also compiles, and an optimizer's makes its state.
            seen[:] = [max(0, most() - start)] * (len(seen) + 1)
        else:
            yield
        self.counts.append(MemorySample(instruction.node, before | {"workspace": seen[-1]}))

    def finish(self, repeats: bool) -> list[MemorySample]:
        """`repeats`: whether the step updated the weights, and no size in it depends on the data."""
        counts, observed = [*self.counts, MemorySample(None, self._count())], self._observed
        observed.updates[self._shapes] += repeats
        if observed.updates[self._shapes] >= WATCHED_TIMES:
            observed.settled[self._shapes] = counts
        return counts
