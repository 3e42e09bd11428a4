"""How long a step's arithmetic would take at a device's peak rate."""

from typing import TYPE_CHECKING

from piper.graph import Graph, ir_of
from piper.kernel_model.regions import RegionOpLists

if TYPE_CHECKING:
    from piper.costs.cluster import Device


def ideal_seconds(graph: Graph, device: "Device") -> float:
    """On all devices together. As in PaLM's MFU (Chowdhery et al., 2022), attention counts in full,
    and work that is repeated, by recomputation or within a tensor-parallel group, counts once."""
    listings, work = RegionOpLists(graph, "unfused"), ir_of(graph).strategy
    return work.pieces * sum(
        each.flops * each.calls / device._rate(each.dtype) * (work.tensor if region.shared else 1)
        for index, region in enumerate(ir_of(graph).trace.regions)
        for pass_ in ("F", "B")
        for each in listings.of_region(index).passes[pass_]
        if each.flops
    )
