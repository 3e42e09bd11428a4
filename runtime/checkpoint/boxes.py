"""Stored arrays of which any box can be read: a range along each axis."""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

from piper.frontends.state import expressions
from piper.frontends.state.expressions import Expression
from piper.frontends.state.shard_spec import ShardMetadata
from piper.frontends.util.arrays import dtype_of
from piper.runtime.checkpoint.tensors import StoredArray

Box = tuple[range, ...]


class BoxedArray(StoredArray):
    """An array of which a worker reads only the rows, and the slices of them, that its shard has."""

    @abstractmethod
    def fill(self, box: Box, out: torch.Tensor) -> None:
        """Writes the box's elements into `out`, which has its shape."""

    def read(self, shard: ShardMetadata) -> torch.Tensor:
        shape, dtype = shard.whole.shape, dtype_of(shard.whole)
        axes: list[Sequence[int]] = [range(size) for size in shape]
        order = list(range(len(shape)))  # the array's axis for each of the shard's
        if shard.row is not None:
            axes[shard.row_axis] = [shard.row]
            order.insert(0, order.pop(shard.row_axis))
        own_shape, piece = tuple(len(axes[axis]) for axis in order), shard.piece
        if not piece or not shape or (piece.held and piece.held[0] != own_shape):
            selected = self._select(axes, dtype).view(own_shape)
            return piece.of(selected) if piece else selected
        if piece.held:
            axes[order[piece.held[1]]] = piece.held[2]
        first = next((axis for axis, indices in enumerate(axes) if len(indices) > 1), 0)
        elements, row_size = piece.elements, math.prod(map(len, axes[first + 1 :]))
        axes[first] = axes[first][elements.start // row_size : -(-elements.stop // row_size)]
        start = elements.start % row_size
        return self._select(axes, dtype).view(-1)[start : start + len(elements)]

    def _select(self, axes: Sequence[Sequence[int]], dtype: torch.dtype) -> torch.Tensor:
        """The elements with these indices along each axis."""
        selected = torch.empty([len(indices) for indices in axes], dtype=dtype)
        for runs in itertools.product(*map(_runs, axes)):
            box = tuple(indices for indices, _ in runs)
            self.fill(box, selected[tuple(positions for _, positions in runs)])
        return selected


def _runs(indices: Sequence[int]) -> list[tuple[range, slice]]:
    """Each run of consecutive indices, and where it stands among all."""
    runs = []
    for shift, members in itertools.groupby(range(len(indices)), lambda at: indices[at] - at):
        positions = list(members)
        start, stop = positions[0], positions[-1] + 1
        runs.append((range(start + shift, stop + shift), slice(start, stop)))
    return runs


@dataclass(frozen=True)
class ConvertedArray(BoxedArray):
    """An array that is made of tensors in files. Those that a box does not touch are not opened."""

    expression: Expression
    inputs: Mapping[str, Callable[[], torch.Tensor]]
    """Each gives a tensor, as a view of its file where the format allows."""

    def fill(self, box: Box, out: torch.Tensor) -> None:
        for offsets, block in expressions.blocks_of(self.expression):
            overlap = [
                range(max(wanted.start, start), min(wanted.stop, start + size))
                for wanted, start, size in zip(box, offsets, block.shape, strict=True)
            ]
            if all(overlap):
                values = expressions.evaluator(lambda name: self.inputs[name]())(block)
                corner = [wanted.start for wanted in box]
                out[_slices(overlap, corner)].copy_(values[_slices(overlap, offsets)])


def _slices(box: Sequence[range], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(
        slice(axis.start - at, axis.stop - at) for axis, at in zip(box, origin, strict=True)
    )
