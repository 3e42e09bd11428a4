"""The kernels of a region of experts, as the compiler sees them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Protocol, cast

from piper.ir.casts import CastsWeights
from piper.ir.op_lists import Operator, Operators, OpList
from piper.ir.regions import Array, Footprint, KernelInfo, OpCounts


class GroupedInfo(Protocol):
    """Kernels that run all of a device's experts in one call, for any number of experts and rows."""

    @property
    def key(self) -> str: ...

    @property
    def is_ragged(self) -> bool:
        """Whether each expert has its own number of rows, as in a grouped matmul. Otherwise all
        have the same number, as in a batched one."""

    @property
    def footprint(self) -> Callable[[int, int], Footprint | None]:
        """Given a number of experts, and the rows of each. None if the expert cannot be grouped."""

    def keeping_matmuls(self) -> "GroupedInfo": ...

    def taking_cast(self, casts: Mapping[int, Array]) -> "GroupedInfo":
        """The same, given the stacks at these positions in a narrower type."""


def with_looped_matmuls(grouped: OpList, experts: int) -> OpList:
    """The operators of grouped experts where no kernel groups them: a matmul for each expert."""

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        for each in operators:
            if each.kind == "matmul" and each.shape and each.shape[0] == experts:
                moved, flops = each.moved // experts, each.flops // experts
                shape = (1, *each.shape[1:])
                each = each._replace(shape=shape, calls=experts, moved=moved, flops=flops)
            yield each

    return grouped.rewritten(grouped.blocks, rewrite)


@dataclass(frozen=True)
class ExpertKernels:
    """A layer of experts: one expert's kernels for a few fixed numbers of rows, which are run tile by
    tile, and kernels for all experts at once, which a GPU prefers."""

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
    grouped: GroupedInfo | None = None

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
        tiles = {size: tile.keeping_matmuls() for size, tile in self.tiles.items()}
        return replace(self, tiles=tiles, grouped=self.grouped and self.grouped.keeping_matmuls())

    @property
    def weight_casts(self) -> Mapping[int, Array]:
        """The casts that the tiles of all sizes make."""
        first, *others = (
            tile.weight_casts if isinstance(tile, CastsWeights) else {}
            for tile in self.tiles.values()
        )
        return {at: own for at, own in first.items() if all(o.get(at) == own for o in others)}

    def taking_cast(self, casts: Mapping[int, Array]) -> "ExpertKernels":
        tiles = {
            size: cast(CastsWeights, tile).taking_cast(casts) for size, tile in self.tiles.items()
        }
        return replace(self, tiles=tiles, grouped=self.grouped and self.grouped.taking_cast(casts))
