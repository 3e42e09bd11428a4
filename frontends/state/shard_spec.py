"""Where what one device holds lies in a whole array, which goes by the model's own name."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from piper.frontends.util.arrays import dtype_of
from piper.ir.regions import Array

OPTIMIZER = "optimizer/"
"""Goes before the keys of an optimizer's arrays, where they stand beside those of weights."""


class FlatShard(NamedTuple):
    """The part of a sharded weight that one device updates. It may be all of it, or none.

    Attributes:
        shard: Its number among the weight's shards.
        elements: Its range of the flattened weight or, under tensor parallelism, of the slice that
            `held` takes.
        held: Under tensor parallelism: the weight's shape, an axis, and the device's indices along it.
    """

    shard: int
    elements: range
    held: tuple[tuple[int, ...], int, tuple[int, ...]] | None = None

    def of(self, whole: Any) -> Any:
        """This shard's elements of a whole array, flat.

        Args:
            whole: An array with the weight's elements.
        """
        if self.held:
            shape, axis, indices = self.held
            whole = whole.reshape(shape)[(*[slice(None)] * axis, np.array(indices))]
        return whole.reshape(-1)[self.elements.start : self.elements.stop]

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """Writes this shard's elements into a whole array.

        Args:
            whole: A tensor with the weight's elements.
            values: The shard's new elements.
        """
        dense = whole.contiguous()  # otherwise, a reshape would be a copy
        if self.held:
            shape, axis, indices = self.held
            index: Any = (*[slice(None)] * axis, np.array(indices))
            part = dense.view(shape)[index]
            FlatShard(self.shard, self.elements).put(part, values)
            dense.view(shape)[index] = part
        else:
            self.of(dense).copy_(values.reshape(-1))
        if dense is not whole:
            whole.copy_(dense)


class ShardMetadata(NamedTuple):
    """Where a device's tensor lies in a whole array: all of it, one layer of a stack, or a shard of either.

    Attributes:
        key: The name of the whole array.
        whole: Its shape and type.
        row: If it stacks several layers, the index of this one.
        piece: The shard, if the device has only that.
        row_axis: The axis along which the layers lie. One layer has the shape `[1, *the other axes]`.
    """

    key: str
    whole: Array
    row: int | None = None
    piece: FlatShard | None = None
    row_axis: int = 0

    def under(self, prefix: str) -> "ShardMetadata":
        """The same shard, with a longer key.

        Args:
            prefix: The text to put before the key.
        """
        return self._replace(key=prefix + self.key)

    def cut(self, piece: FlatShard | None) -> "ShardMetadata":
        """The same, narrowed to a flat shard unless that is all of it.

        Args:
            piece: The shard, or None for all.
        """
        size = math.prod(self.shape)
        is_all = piece is None or (not piece.held and len(piece.elements) == size)
        return self if is_all else self._replace(piece=piece)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the device's tensor."""
        return (len(self.piece.elements),) if self.piece else self._row_shape

    @property
    def _row_shape(self) -> tuple[int, ...]:
        shape, axis = self.whole.shape, self.row_axis
        return shape if self.row is None else (1, *shape[:axis], *shape[axis + 1 :])

    @property
    def span(self) -> range:
        """The elements of the flattened array between which it lies."""
        if self.row_axis:
            return range(self.whole.size)
        size = math.prod(self._row_shape)
        of_row = range((self.row or 0) * size, ((self.row or 0) + 1) * size)
        if self.piece and not self.piece.held:
            return of_row[self.piece.elements.start : self.piece.elements.stop]
        return of_row

    @property
    def has_gaps(self) -> bool:
        """Whether it is only some of its `span`, as under tensor parallelism."""
        return bool(self.row_axis or (self.piece and self.piece.held))

    def may_overlap(self, other: "ShardMetadata") -> bool:
        """False only if this shard and another have no element in common.

        Args:
            other: A shard of the same array.
        """
        if self.row_axis and self.row_axis == other.row_axis and self.row != other.row:
            return False
        return max(self.span.start, other.span.start) < min(self.span.stop, other.span.stop)

    def _row(self, whole: Any) -> Any:
        """A view of this layer of the whole array, or all of it if it is no stack."""
        return (
            whole if self.row is None else whole[(*[slice(None)] * self.row_axis, self.row)][None]
        )

    def of(self, whole: Any) -> Any:
        """This shard's elements of the whole array.

        Args:
            whole: The array that `key` names.
        """
        return self.piece.of(self._row(whole)) if self.piece else self._row(whole)

    def put(self, whole: torch.Tensor, values: torch.Tensor) -> None:
        """Writes this shard's elements into the whole array.

        Args:
            whole: The tensor that `key` names.
            values: The shard's new elements.
        """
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
