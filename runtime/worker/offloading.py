"""Moves values out of a device's memory and back: to its host, or to a device of another mesh."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from piper.frontends.util.arrays import keeping_imports
from piper.ir.instructions import Copy, ReceiveSaved, Reserve, SendSaved
from piper.runtime.devices.base import Backend, ProcessGroupKey
from piper.runtime.devices.host_memory import host_empty
from piper.runtime.worker.bundles import ALIGNMENT, BundleOutline, Extent, take_apart
from piper.runtime.worker.shards import FlatTensor
from piper.runtime.worker.state import State

Values = dict[str, Any]


@dataclass(frozen=True)
class _Away:
    """Saved activations that have left the device."""

    outline: BundleOutline
    blocks: Sequence[torch.Tensor] = ()
    """Their copies on the host. There are none if another device has them."""


class Offloader:
    """Runs one program's offloads and reloads. Each is issued to the current lane.

    Only the device that has saved some activations knows their sizes, as it makes its own kernels. It
    tells them to the holder once for each shape of microbatch, or for experts every time.
    """

    def __init__(
        self, device: Backend, groups: Mapping[str, ProcessGroupKey], state: State
    ) -> None:
        self._device, self._groups, self._state = device, groups, state
        self._reserved: dict[str, list[torch.Tensor]] = {}
        """The blocks of each value that a reload has yet to fill."""
        self._reading: dict[str, tuple[Callable[[], None], object]] = {}
        """By value: what waits until a lane has read it, and its memory. Compute's waiting is not
        enough where that memory is another framework's, or the communication library keeps it."""
        self._agreed: dict[int, dict[str, list[int]]] = {}
        """By shape of microbatch and node: the bytes of each message, as both devices know them."""

    def forget(self, binding: int) -> None:
        self._agreed.pop(binding, None)

    def start(
        self, instruction: Copy | SendSaved | ReceiveSaved, values: Values, bindings: Sequence[int]
    ) -> None:
        if isinstance(instruction, Copy):
            return self._copy(instruction, values)
        saved_by, group = instruction.saved_by, self._groups[instruction.node]
        assert saved_by.microbatch is not None
        agreed = (
            {} if saved_by.experts else self._agreed.setdefault(bindings[saved_by.microbatch], {})
        )
        match instruction:
            case SendSaved(reads=[[saved]], writes=[away]):
                with keeping_imports():  # the blocks keep them, until `release`
                    outline, blocks = take_apart(values[saved], self._device.where)
                values[away] = _Away(outline)
                blocks = self._at_least_one(blocks)
                self._announce(instruction.node, [block.nbytes for block in blocks], agreed)
                self._send(saved, blocks, group)
            case ReceiveSaved(writes=[held]):
                if instruction.node not in agreed:
                    [count] = self._receive_numbers(1, group)
                    agreed[instruction.node] = self._receive_numbers(count, group)
                sizes = agreed[instruction.node]
                values[held] = [self._device.empty((size,), torch.uint8) for size in sizes]
                self._receive(values[held], group)
            case SendSaved(reads=[[held]]):
                self._send(held, values[held], group)
            case ReceiveSaved(changes=[back]):
                self._receive(self._at_least_one(self._reserved.pop(back)), group)

    def reserve(self, reserve: Reserve, values: Values) -> None:
        """The memory is the compute stream's, like that which the offload has given back."""
        [[away]], [back] = reserve.reads, reserve.writes
        outline, where = values[away].outline, self._device.where
        blocks = [torch.empty(size, dtype=dtype, device=where) for size, dtype in outline.extents]
        self._reserved[back], values[back] = blocks, outline.around(blocks)

    def release(self, names: Iterable[str]) -> None:
        """Is told of the values that are freed, so that their memory is given back now."""
        for name in names if self._reading else ():
            if name in self._reading:
                self._reading.pop(name)[0]()
                # JAX takes back what it has lent only at a collection, or at its next call.
                gc.collect(0)

    # To the host and back

    def _copy(self, copy: Copy, values: Values) -> None:
        [[name]], shards = copy.reads, self._state.shards
        source = shards[name].weights if name in shards else values[name]
        if isinstance(source, _Away):
            self._device.copy(zip(self._reserved.pop(copy.changes[0]), source.blocks, strict=True))
        elif copy.changes:
            self._device.copy([(values[copy.changes[0]].tensor, source.tensor)])
        elif isinstance(source, FlatTensor):
            on_host = host_empty(len(source.tensor), source.tensor.dtype, self._device.where)
            self._device.copy([(on_host, source.tensor)])
            values[copy.writes[0]] = replace(source, tensor=on_host)
        else:
            with keeping_imports() as imported:
                outline, blocks = take_apart(source, self._device.where)
            copies = self._host_blocks(outline.extents)
            self._device.copy(zip(copies, blocks, strict=True))
            values[copy.writes[0]] = _Away(outline, copies)
            if imported:
                self._reading[name] = self._device.fence(), imported

    def _host_blocks(self, extents: Sequence[Extent]) -> list[torch.Tensor]:
        """Parts of one allocation, as each costs a call to the system."""
        padded = (extent.nbytes + -extent.nbytes % ALIGNMENT for extent in extents)
        *starts, total = accumulate(padded, initial=0)
        memory = host_empty(total, torch.uint8, self._device.where)
        return [
            memory[start : start + extent.nbytes].view(extent.dtype)
            for start, extent in zip(starts, extents, strict=True)
        ]

    # To another device and back

    def _at_least_one(self, blocks: list[torch.Tensor]) -> list[torch.Tensor]:
        """The two devices meet even if nothing was saved, as the plan's order relies on that."""
        return blocks or [torch.zeros(1, dtype=torch.uint8, device=self._device.where)]

    def _announce(self, node: str, sizes: list[int], agreed: dict[str, list[int]]) -> None:
        if node not in agreed:
            agreed[node] = sizes
            for numbers in ([len(sizes)], sizes):
                self._device.send(self._device.load(torch.tensor(numbers)), self._groups[node])
        elif agreed[node] != sizes:
            raise RuntimeError(
                "The kernel has saved arrays of other sizes than for an earlier microbatch of the "
                "same shape, so another device cannot hold them.\nOffload this work to the host."
            )

    def _receive_numbers(self, count: int, group: ProcessGroupKey) -> list[int]:
        numbers = self._device.empty((count,), torch.int64)
        self._device.receive(numbers, group)
        self._device.fence()()
        return numbers.tolist()

    def _send(self, name: str, blocks: Sequence[torch.Tensor], group: ProcessGroupKey) -> None:
        for block in blocks:
            self._device.send(block, group)
        self._reading[name] = self._device.fence(), blocks

    def _receive(self, blocks: Sequence[torch.Tensor], group: ProcessGroupKey) -> None:
        for block in blocks:
            self._device.receive(block, group)
