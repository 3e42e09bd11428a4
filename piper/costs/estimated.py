"""Rough costs from operation counts, which are enough to choose an order."""

from dataclasses import dataclass

from piper.costs.base import Cost, Costs, Pricing
from piper.costs.symmetry import Site
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.recomputation import kernels_of
from piper.ir.regions import KernelInfo, OpCounts


@dataclass(frozen=True)
class Link:
    """A straight line through the times of a small and a large message."""

    latency: float
    seconds_per_byte: float

    def cost(self, graph: Graph, node: Node) -> Cost:
        if node.kind == "transfer":
            return Cost(node.nbytes * self.seconds_per_byte, self.latency)
        # In a ring, each of n members moves (n - 1) / n of something. The line is for n = 2.
        members = len(ir_of(graph).dag.actions[node.id].groups[0])
        moved = node.nbytes * 2 * (members - 1) / members
        return Cost(self.latency * (members - 1) + moved * self.seconds_per_byte)


def estimate(effort: OpCounts) -> float:
    """Rough seconds on one core. Only the proportions between kernels are relied on."""
    return effort.flops / 8e10 + effort.bytes_moved / 2e10 + (effort.operations + 1) * 3e-6


def weight_bytes(graph: Graph, node: Node) -> int:
    """What each device updates."""
    weights, ways = ir_of(graph).model.weights, ir_of(graph).dag.flow.division.ways
    trained = (name for name in node.weights if weights[name].trainable)
    return sum(weights[name].array.nbytes // ways.get(name, 1) for name in trained)


def kernels_run_by(graph: Graph, node: Node) -> KernelInfo:
    assert node.region is not None
    return kernels_of(ir_of(graph).trace, node.region, node.keeps)


class Estimated(Costs):
    """What `compile` assumes when it is given no costs."""

    @property
    def _is_rough(self) -> bool:
        return True

    def _unlimited(self, graph: Graph) -> Pricing:
        known: dict[object, Cost] = {}

        def price(node: Node, site: Site) -> Cost:
            if node.region is not None:
                if (key := (node.region, node.keeps, node.tags["PASS"])) not in known:
                    footprint = kernels_run_by(graph, node).footprint
                    known[key] = Cost(estimate(footprint.effort(str(node.tags["PASS"]))))
                return known[key]
            if not node.communicates:
                return Cost(weight_bytes(graph, node) * 4e-10)
            half = node.kind in ("all_gather", "reduce_scatter", "all_to_all")
            return Link(1e-4, 2.5e-10 if half else 5e-10).cost(graph, node)

        return price
