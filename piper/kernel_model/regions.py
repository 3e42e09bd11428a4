"""The listing of what a node really runs: on which kind of device, recomputed, or expert by expert."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from piper.graph import Graph, ir_of
from piper.ir.expert_kernels import ExpertKernels
from piper.ir.mesh import size_of
from piper.ir.nodes import Node
from piper.ir.op_lists import Allocation, Operator, Operators, OpList, holding
from piper.ir.recomputation import Kept
from piper.ir.regions import Array, Footprint, KernelInfo
from piper.kernel_model import attention, fusion

Target = Literal["traced", "fused", "unfused"]
"""The CPU's kernels, or a GPU's with fused or unfused attention."""


class RegionOpLists:
    """Those of one graph. Regions with the same kernels get the same object."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._by_region: dict[object, OpList] = {}
        self._by_kernels: dict[object, OpList] = {}

    def of(self, node: Node) -> OpList:
        assert node.region is not None and node.microbatch is not None
        strategy = ir_of(self._graph).strategy
        routing = strategy.routing(strategy.position(node.region, node.microbatch))
        if routing is None:
            return self.of_region(node.region, node.keeps)
        ways, capacity = size_of(routing.axes), routing.routed.capacity or 1
        return self.of_region(node.region, node.keeps, ways, capacity)

    def of_region(
        self, index: int, keeps: Kept | None = None, ways: int = 1, capacity: float = 1
    ) -> OpList:
        if found := self._by_region.get((index, keeps, ways, capacity)):
            return found
        trace = ir_of(self._graph).trace
        region = trace.regions[index]
        sides = region.inputs, region.outputs, region.gradient_outputs, region.gradient_inputs
        arrays = [tuple(trace.values[value] for value in side) for side in sides]
        key = (region.kernels.key, region.part, keeps, ways, capacity, *arrays)
        if key not in self._by_kernels:
            kernels = region.kernels.keeping_matmuls() if keeps == "matmuls" else region.kernels
            if isinstance(kernels, ExpertKernels):
                rows = kernels.result.shape[0] * capacity * ways / region.experts
                size = max((each for each in kernels.tiles if each <= rows), default=0)
                size = size or min(kernels.tiles)
                share = size / kernels.result.shape[0]
                tile = self._plain(kernels.tiles[size], [side[:1] for side in arrays], share)
                listing = _tiled(tile, region.experts // ways * max(1.0, rows / size), arrays)
            else:
                listing = self._plain(kernels, arrays)
            self._by_kernels[key] = _repeated(listing) if keeps == "inputs" else listing
        self._by_region[index, keeps, ways, capacity] = self._by_kernels[key]
        return self._by_kernels[key]

    def _plain(
        self, kernels: KernelInfo, arrays: list[tuple[Array, ...]], share: float = 1
    ) -> OpList:
        listing = kernels.footprint.listing or _from_totals(kernels.footprint, arrays, share)
        if self._target != "traced":
            listing = fusion.with_fused_dropout(listing.on_gpu or listing)
            listing = (attention.fused if self._target == "fused" else attention.unfused)(listing)
        return fusion.as_compiled(listing) if listing.compiled else listing


def _add(blocks: list[Allocation], arrays: tuple[Array, ...], share: float = 1) -> tuple[int, ...]:
    blocks += [Allocation(round(array.size * share), array.itemsize) for array in arrays]
    return tuple(range(len(blocks) - len(arrays), len(blocks)))


def _from_totals(footprint: Footprint, arrays: list[tuple[Array, ...]], share: float) -> OpList:
    """For kernels of which only the sums are known. What they keep is taken to be all their own, and
    what BW needs to be a part of what F saved, as far as that goes."""
    both = min(footprint.saved_bytes, footprint.saved_for_bw_bytes)
    sizes = footprint.saved_bytes - both, both, footprint.saved_for_bw_bytes - both
    blocks, saved, rest = [Allocation(size, 1) for size in sizes], (0, 1), (1, 2)
    inputs, outputs, cotangents, gradients = (_add(blocks, side, share) for side in arrays)
    dtype = next((a.dtype for a in arrays[1] if "float" in a.dtype and a.shape), "bfloat16")

    def whole(pass_: str, reads: tuple[int, ...], writes: tuple[int, ...]) -> Operators:
        effort = footprint.effort(pass_)
        calls = max(1, effort.operations)
        counts = effort.bytes_moved // calls, effort.flops // calls
        return (Operator("other", reads, writes, *counts, dtype, calls=calls),)

    passes = {
        "F": whole("F", inputs, (*outputs, *saved)),
        "B": whole("B", (*saved, *cotangents), gradients),
        "BI": whole("BI", (*saved, *cotangents), (*gradients, rest[1])),
        "BW": whole("BW", rest, ()),
    }
    if not cotangents:
        passes = dict.fromkeys(passes, ()) | {"F": whole("F", inputs, outputs)}
    return OpList(tuple(blocks), passes, inputs, frozenset(), outputs, cotangents, gradients)


def _repeated(listing: OpList) -> OpList:
    """The backward pass runs all of the forward pass again, and holds its results to the end."""
    forward, saved = listing.passes["F"], listing.kept("F")
    again = (*forward, holding((*saved, *listing.outputs)))
    passes = {
        name: (*again, *listing.passes[name], holding((*saved, *listing.inputs)))
        for name in ("B", "BI")
    }
    return replace(listing, passes={**listing.passes, **passes, "F": again})


def _tiled(tile: OpList, calls: float, arrays: list[tuple[Array, ...]]) -> OpList:
    """Rows are copied into tiles, and the tiles' results joined and put back in the rows' order."""
    lasting = {*tile.inputs, *tile.outputs, *tile.cotangents, *tile.input_gradients}
    lasting |= tile.kept("F") | tile.kept("BI")
    blocks = [
        Allocation(round(block.elements * calls), block.itemsize) if at in lasting else block
        for at, block in enumerate(tile.blocks)
    ]
    inputs, outputs, cotangents, gradients = (_add(blocks, side) for side in arrays)

    def copy(source: int, target: int) -> Operator:
        return Operator("other", (source,), (target,), 2 * blocks[target].nbytes)

    def rewrite(pass_: str, operators: Operators) -> Iterator[Operator]:
        given, padded = (inputs, tile.inputs) if pass_ == "F" else (cotangents, tile.cotangents)
        if operators and pass_ != "BW":
            yield copy(given[0], padded[0])
        # Every tile but the last has left its results by the time that the last one peaks.
        made = {block for each in operators for block in each.writes}
        early = made.intersection((*tile.results(pass_), *tile.kept(pass_)) if calls > 1 else ())
        yield Operator("view", (), tuple(early))
        for each in operators:
            writes = tuple(block for block in each.writes if block not in early)
            yield each._replace(writes=writes, calls=each.calls * calls)
        for found in tile.results(pass_):
            blocks.append(blocks[found])
            yield copy(found, len(blocks) - 1)
            yield copy(len(blocks) - 1, (outputs if pass_ == "F" else gradients)[0])
            yield holding((found, *padded))

    passes = tile.rewritten((), rewrite).passes
    sides = outputs, cotangents, gradients
    return OpList(tuple(blocks), passes, inputs, tile.weights, *sides, compiled=tile.compiled)
