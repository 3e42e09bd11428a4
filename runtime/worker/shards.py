"""A device's share of the sharded buckets. Their memory is flat, so collectives use it as it is."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from piper.frontends.util.arrays import dtype_of
from piper.passes.buckets import FlatBuffer


@dataclass(frozen=True)
class ShardedBucket:
    """One bucket on one device, as the driver describes it."""

    layout: FlatBuffer
    index: int
    """Which of the shards the device holds."""
    resident: bool
    """Whether the shard lies within a whole copy, which every gather fills again."""
    cut: bool
    """Whether its weights are one device's parts of larger ones."""


@dataclass(frozen=True)
class FlatTensor:
    """The whole of a bucket's weights or gradients, or with `index` one shard of them."""

    tensor: torch.Tensor
    layout: FlatBuffer
    index: int | None = None

    def shard(self, index: int) -> "FlatTensor":
        return FlatTensor(self.tensor.view(self.layout.ways, -1)[index], self.layout, index)

    @cached_property
    def views(self) -> dict[str, torch.Tensor]:
        """By weight. One that is all here has its own shape; a piece of one is flat."""
        layout, views = self.layout, {}
        for name, array in layout.arrays.items():
            start, size = layout.offsets[name], array.size
            if self.index is not None:
                size = len(layout.elements(name, self.index))
                start = max(0, start - self.index * layout.shard_size) if size else 0
            view = self.tensor[start : start + size]
            views[name] = view.view(array.shape) if size == array.size else view
        return views


class Shard:
    def __init__(self, bucket: ShardedBucket, device: torch.device) -> None:
        self._layout, self._index, self._device = bucket.layout, bucket.index, device
        self._dtype = dtype_of(bucket.layout.element)
        self._whole = self._flat(None, torch.zeros, self._dtype) if bucket.resident else None
        self.weights = (
            self._whole.shard(bucket.index)
            if self._whole
            else self._flat(bucket.index, torch.zeros, self._dtype)
        )

    def _flat(self, index: int | None, make: Any, dtype: torch.dtype) -> FlatTensor:
        layout = self._layout
        size = layout.shard_size * (layout.ways if index is None else 1)
        return FlatTensor(make(size, dtype=dtype, device=self._device), layout, index)

    def allocate(self, role: str) -> FlatTensor:
        if role == "weights":
            return self._whole or self._flat(None, torch.empty, self._dtype)
        index = self._index if role == "gradient shard" else None
        return self._flat(index, torch.zeros, dtype_of(self._layout.element.accumulator))
