"""The weights that a device stores in flat memory, which collectives use as it is."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from piper.frontends.util.arrays import dtype_of
from piper.ir.flat_buffer import FlatBuffer
from piper.ir.ops import Buffer
from piper.runtime.devices.host_memory import host_empty
from piper.runtime.messages import ShardSpec


@dataclass(frozen=True)
class FlatTensor:
    """A flat buffer of weights or gradients, or with `index` one shard of them."""

    tensor: torch.Tensor
    layout: FlatBuffer
    index: int | None = None

    def shard(self, index: int) -> "FlatTensor":
        span = self.layout.span(index)
        return FlatTensor(self.tensor[span.start : span.stop], self.layout, index)

    @cached_property
    def views(self) -> dict[str, torch.Tensor]:
        """By weight. One that is all here has its own shape; a piece of one is flat."""
        layout, views = self.layout, {}
        for name, array in layout.arrays.items():
            start, size = layout.offsets[name], array.size
            if self.index is not None:
                size = len(layout.elements(name, self.index))
                start = max(0, start - layout.span(self.index).start) if size else 0
            view = self.tensor[start : start + size]
            views[name] = view.view(array.shape) if size == array.size else view
        return views


class StoredShard:
    """The weights that a device updates of one flat buffer. It makes the buffers that are packed alike."""

    def __init__(self, spec: ShardSpec, device: torch.device) -> None:
        self._flat, self._index, self._device = spec.flat, spec.index, device
        self._dtype = dtype_of(spec.flat.element)
        self.on_host = spec.on_host
        self.whole = self._make(None, torch.zeros, self._dtype) if spec.is_resident else None
        if spec.on_host:
            memory = host_empty(len(spec.flat.span(spec.index)), self._dtype, device).zero_()
            self.weights = FlatTensor(memory, spec.flat, spec.index)
        elif self.whole:
            self.weights = self.whole.shard(spec.index)
        else:
            self.weights = self._make(spec.index, torch.zeros, self._dtype)

    def _make(self, index: int | None, make: Any, dtype: torch.dtype) -> FlatTensor:
        size = self._flat.size if index is None else len(self._flat.span(index))
        return FlatTensor(make(size, dtype=dtype, device=self._device), self._flat, index)

    def allocate(self, buffer: Buffer) -> FlatTensor:
        role, dtype = buffer.role, dtype_of(buffer.holds.type.array)
        if role == "weights":
            return self.whole or self._make(None, torch.empty, dtype)
        if role == "cast shard":
            return replace(self.weights, tensor=self.weights.tensor.to(dtype))
        if role == "weight shard":
            if self.whole:
                return self.whole.shard(self._index)
            return self._make(self._index, torch.empty, dtype)
        return self._make(self._index if role == "gradient shard" else None, torch.zeros, dtype)
