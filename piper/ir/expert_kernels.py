"""The kernels of a region of experts, as the compiler sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from piper.ir.regions import Array, Footprint, KernelInfo, OpCounts


@dataclass(frozen=True)
class ExpertKernels:
    """One expert's kernels, for a few fixed numbers of rows, which are run tile by tile.

    So neither framework needs a grouped matmul or a shape that is known only at run time.
    """

    tiles: Mapping[int, KernelInfo]
    """By their number of rows."""
    shapes: tuple[tuple[int, ...], ...]
    """Of one expert's part of each of the region's weights."""
    trained: tuple[int, ...]
    """The positions of the weights that have gradients."""
    result: Array
    """For all the rows of one microbatch."""
    passes_back: bool
    """Whether the rows have a gradient."""

    @property
    def key(self) -> str:
        return f"{self.result.shape[0]} rows in {' '.join(t.key for t in self.tiles.values())}"

    @property
    def footprint(self) -> Footprint:
        size = max(self.tiles)
        tile, times = self.tiles[size].footprint, self.result.shape[0] / size

        def scaled(effort: OpCounts) -> OpCounts:
            counts = (effort.flops, effort.bytes_moved, effort.operations)
            return OpCounts(*(round(count * times) for count in counts))

        efforts = map(scaled, (tile.forward, tile.backward_inputs, tile.backward_weights))
        forward, inputs, weights = efforts
        held = round(tile.saved_bytes * times), round(tile.saved_for_bw_bytes * times)
        return Footprint(forward, inputs, weights, *held)

    def keeping_matmuls(self) -> "ExpertKernels":
        return replace(self, tiles={size: t.keeping_matmuls() for size, t in self.tiles.items()})
