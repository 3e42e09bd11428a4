"""Where what one device holds lies in a whole array, which goes by the model's own name."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from piper.frontends.util.arrays import dtype_of
from piper.ir.regions import Array

OPTIMIZER = "optimizer/"
"""Goes before the keys of an optimizer's arrays, where they stand beside those of weights."""


class FlatShard(NamedTuple):
    """The part of a sharded weight that one device updates. It may be all of it, or none."""

    shard: int
    elements: range
    """Its range of the flattened weight or, under tensor parallelism, of the part that `held` takes."""
    held: tuple[tuple[int, ...], int, tuple[int, ...]] | None = None
    """The weight's shape, an axis, and indices along it."""

    def of(self, whole: Any) -> Any:
        """This shard's elements of a whole array."""
        if self.held:
            shape, axis, indices = self.held
            whole = whole.reshape(shape)[(*[slice(None)] * axis, np.array(indices))]
        return whole.reshape(-1)[self.elements.start : self.elements.stop]

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """Writes this shard's elements into a whole array."""
        if not self.held:
            self.of(whole).copy_(values.reshape(-1))
            return
        shape, axis, indices = self.held
        index: Any = (*[slice(None)] * axis, np.array(indices))
        part = whole.view(shape)[index].contiguous()
        FlatShard(self.shard, self.elements).put(part, values)
        whole.view(shape)[index] = part


class ShardMetadata(NamedTuple):
    """Where a device's tensor lies in the array `key`: all of it, a stack's row, or a shard of either."""

    key: str
    whole: Array
    row: int | None = None
    piece: FlatShard | None = None

    def under(self, prefix: str) -> "ShardMetadata":
        """The same with `prefix` before its key."""
        return self._replace(key=prefix + self.key)

    def cut(self, piece: FlatShard | None) -> "ShardMetadata":
        """The same, narrowed to a flat shard unless that is all of it."""
        is_all = piece is None or (not piece.held and len(piece.elements) == len(self.span))
        return self if is_all else self._replace(piece=piece)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.piece:
            return (len(self.piece.elements),)
        return self.whole.shape if self.row is None else (1, *self.whole.shape[1:])

    @property
    def span(self) -> range:
        """The elements of the flattened array between which it lies."""
        size = self.whole.size // (1 if self.row is None else self.whole.shape[0])
        of_row = range((self.row or 0) * size, ((self.row or 0) + 1) * size)
        if self.piece and not self.piece.held:
            return of_row[self.piece.elements.start : self.piece.elements.stop]
        return of_row

    def _row(self, whole: Any) -> Any:
        return whole if self.row is None else whole[self.row : self.row + 1]

    def of(self, whole: Any) -> Any:
        """These elements of the whole array."""
        return self.piece.of(self._row(whole)) if self.piece else self._row(whole)

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """Writes these elements into the whole array."""
        if self.piece:
            self.piece.put(self._row(whole), values)
        else:
            self._row(whole).copy_(values.reshape(self.shape))


def joined(shards: Iterable[tuple[ShardMetadata, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """Whole arrays by key, put together from shards. What no shard covers is zero."""
    wholes: dict[str, torch.Tensor] = {}
    for shard, values in shards:
        key, array = shard.key, shard.whole
        if shard.row is None and not shard.piece:
            wholes[key] = values.reshape(array.shape).to(dtype_of(array))
            continue
        if key not in wholes:
            wholes[key] = torch.zeros(array.shape, dtype=dtype_of(array))
        shard.put(wholes[key], values)
    return wholes
