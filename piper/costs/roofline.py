"""Costs from first principles: each kernel is bound by arithmetic, by memory, or by its launch."""

from collections.abc import Callable, Hashable
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Literal

from piper.costs.base import Cost, Costs, Pricing, check_number
from piper.costs.cluster import Cluster, Device, Traffic, Wiring
from piper.costs.symmetry import Site
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.op_lists import Operator, OpList
from piper.ir.ops import Op
from piper.ir.streams import LINK_SMS
from piper.kernel_model.regions import RegionOpLists, Target
from piper.util import printing

TILE = 128
"""The rows and columns of a matmul's result that one SM makes at a time."""


def _brings_counts(action: Op) -> bool:
    """Without a capacity, the host has to read how many rows each expert was sent."""
    return bool(action.routing and action.routing.leg == "open" and not action.routing.capacity)


@dataclass(frozen=True)
class Roofline(Costs):
    """Predicts a step on `cluster` from the traced operations alone.

    The six constants default to a fit to published runs on A100s (see the benchmarks).
    """

    cluster: Cluster
    _: KW_ONLY
    attention: Literal["fused", "unfused"] = "fused"
    """Whether attention is one kernel, or matmuls around a softmax, however the model writes it."""
    matmul_efficiency: float = 0.8
    """The share of the peak FLOPs that a large matmul reaches."""
    memory_efficiency: float = 0.75
    within_efficiency: float = 0.87
    """The share of the bandwidth of a link within a node that communication reaches."""
    between_efficiency: float = 0.91
    kernel_overhead: float = 14e-6
    """Seconds that every kernel takes on the device, beyond its work."""
    dispatch: float = 45e-6
    """Seconds that the host takes to launch a kernel. It runs ahead, unless it is the slower."""

    def __post_init__(self) -> None:
        if not isinstance(self.cluster, Cluster):
            raise PiperError(
                f"Roofline takes a cluster, not {printing.brief(self.cluster)}.\n"
                "Give one such as costs.Cluster.h100()."
            )
        if self.attention not in ("fused", "unfused"):
            raise PiperError(f"attention is 'fused' or 'unfused', not {self.attention!r}.")
        for part in ("matmul", "memory", "within", "between"):
            check_number(name := f"{part}_efficiency", value := getattr(self, name))
            if value > 1:
                raise PiperError(f"{name}={value!r} is above the peak.\nGive a share, up to 1.")
        for name in ("kernel_overhead", "dispatch"):
            check_number(name, getattr(self, name), may_be_zero=True)

    @property
    def _sms(self) -> int:
        return self.cluster.device.sms

    @property
    def _target(self) -> Target:
        return self.attention

    @property
    def _topology(self) -> Wiring:
        return Wiring(self.cluster)

    @property
    def _peak(self) -> Device:
        return self.cluster.device

    @property
    def _stops_host(self) -> Callable[[Op], bool]:
        return _brings_counts

    def _streaming(self, nbytes: float) -> float:
        return nbytes / (self.cluster.device.bandwidth * self.memory_efficiency)

    def _kernel(self, operator: Operator) -> float:
        seconds = self._streaming(operator.moved)
        if operator.flops:
            rate = self.cluster.device._rate(operator.dtype) * self.matmul_efficiency
            if operator.shape:
                matrices, rows, columns = operator.shape
                # A fused attention kernel gives each SM some queries, and all of the keys.
                across = 1 if operator.kind == "attention" else columns / TILE
                tiles = matrices * rows / TILE * across
                rate *= tiles / (tiles + self._sms / 2)  # the last wave is half empty, on average
            seconds = max(seconds, operator.flops / (2 if operator.causal else 1) / rate)
        return seconds + self.kernel_overhead

    def _pass(self, listing: OpList, pass_: str) -> tuple[float, float]:
        """Seconds of the device, and of the host."""
        kernels = [each for each in listing.passes[pass_] if each.kind != "view"]
        calls = [each.calls for each in kernels]
        launches = max(calls, default=0) if listing.compiled else sum(calls)
        return sum(self._kernel(each) * each.calls for each in kernels), launches * self.dispatch

    def _update(self, graph: Graph, node: Node) -> float:
        """The first round clears and measures the gradients, and the last applies them."""
        action, weights, flow = (
            ir_of(graph).dag.actions[node.id],
            ir_of(graph).model.weights,
            ir_of(graph).dag.flow,
        )
        upkeep, moved = ir_of(graph).optimizer_costs(on_gpu=True), 0.0
        for name in (name for name in node.weights if weights[name].trainable):
            nbytes = weights[name].array.nbytes
            applying = upkeep[name].moved if name in upkeep else 3 * nbytes
            own = 2 * nbytes * (not action.reads) + applying * (not action.writes)
            moved += own / flow.division.ways.get(name, 1)
        return self._streaming(moved) + self.kernel_overhead if moved else 0.0

    def _unlimited(self, graph: Graph) -> Pricing:
        listings, wiring = RegionOpLists(graph, self.attention), self._topology
        passes = cache(self._pass)
        share = min(0.5, LINK_SMS / self._sms)

        def seconds_per_byte(traffic: Traffic) -> dict[Hashable, float]:
            within = {link: each / self.within_efficiency for link, each in traffic.within.items()}
            return within | {
                k: each / self.between_efficiency for k, each in traffic.between.items()
            }

        @cache
        def links(kind: str, site: Site) -> tuple[float, float, dict[Hashable, float]]:
            """The time is that of one group alone. The groups beside it add to the loads."""
            alone = wiring.traffic(kind, site.groups[:1])
            wanted, near = wiring.links_of(site.watched), wiring.beside(site.watched)
            groups = [group for group in site.groups if not near.isdisjoint(group)]
            loads = seconds_per_byte(wiring.traffic(kind, groups))
            watched = {link: load for link, load in loads.items() if link in wanted}
            return alone.latency, max(seconds_per_byte(alone).values(), default=0.0), watched

        @cache
        def communication(kind: str, nbytes: int, site: Site) -> Cost:
            latency, slowest, per_byte = links(kind, site)
            delay = latency if kind == "transfer" else 0.0
            busy = nbytes * slowest + self.kernel_overhead + (latency - delay)
            loads = tuple((link, nbytes * each / busy) for link, each in per_byte.items() if nbytes)
            return Cost(busy, delay, self.dispatch, loads, share)

        def price(node: Node, site: Site) -> Cost:
            if node.communicates:
                return communication(node.kind, node.nbytes, site)
            speed = self.cluster.device_speeds.get(site.groups[0][0], 1)
            if node.region is None:
                return Cost(self._update(graph, node) / speed)
            device, host = passes(listings.of(node), node.tags["PASS"])
            return Cost(device / speed, launch=host)

        return price
