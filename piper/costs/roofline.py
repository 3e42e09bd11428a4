"""Costs from first principles: each kernel is bound by arithmetic, by memory, or by its launch."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache
from typing import Any, Literal

from piper.costs.architectures import ARCHITECTURES, Architecture, Interference
from piper.costs.base import RULE_SHARE, Bound, Bounding, BuiltInCosts, Cost, Platform, Pricing
from piper.costs.cluster import Cluster, Traffic, Wiring, peak_rate
from piper.costs.symmetry import Site, once_for_equal_work
from piper.costs.workload import (
    Evened,
    brings_counts,
    cast_traffic,
    evened,
    is_last_round,
    rule_work,
    update_traffic,
    updated_on_host,
    updated_shares,
)
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Devices, Node
from piper.ir.offloading import is_host_copy, is_point_to_point, traffic_kind
from piper.ir.op_lists import Operator, OpList
from piper.ir.ops import CommOp, OffloadOp
from piper.ir.routes import Routes
from piper.ir.streams import LINK_SMS, StreamConfig
from piper.kernel_model.regions import RegionOpLists
from piper.kernel_model.unpriced import warn_of_unpriced
from piper.util import printing
from piper.util.arguments import check_number

TILE = 128
"""The rows and columns of a matmul's result that one SM makes at a time."""
SLICE = 4096
"""A longer sum of products is split among SMs (split-K). At this length, writing a partial result and
reading it back adds a sixteenth to the bytes that an SM reads."""
SM_BANDWIDTH = 450e9 / LINK_SMS
"""The bytes per second that one SM transfers, if `LINK_SMS` of them fill an H100's NVLink."""
_FITTED: Any = None
"""The default of a constant, which the architecture's value replaces."""


def _tiles(operator: Operator) -> float:
    """Into how many pieces, each for one SM, a matmul or a fused attention is divided."""
    assert operator.shape
    matrices, rows, columns = operator.shape
    if operator.kind == "attention":  # each SM takes some queries, and all of the keys
        return matrices * rows / TILE
    elements = matrices * rows * columns
    depth = operator.flops / (2 * elements)
    return elements / TILE**2 * max(1.0, depth / SLICE)


@dataclass(frozen=True)
class Roofline(BuiltInCosts):
    """Costs for GPUs that you do not have, from their specifications and the traced operations.

    A constant that is left out takes the value that was fitted to published runs on GPUs of the
    device's architecture.

    Example:
        >>> import piper
        >>> graph = piper.synthetic(4, weight_bytes=2**30)
        >>> plan = piper.compile(graph, piper.recipe(dp=16))
        >>> costs = piper.costs.Roofline(piper.costs.Cluster.h100(), between_efficiency=0.5)
        >>> piper.simulate(plan, costs).findings[0].title
        'exposed all-reduce of gradients'
    """

    cluster: Cluster
    """The devices and the links between them, such as `Cluster.h100()`."""
    _: KW_ONLY
    attention: Literal["fused", "unfused"] | None = None
    """By default, attention is priced as a GPU runs the model's. To ask what another would take, give
    "fused" for one kernel, or "unfused" for matmuls around a softmax."""
    matmul_efficiency: float = _FITTED
    """The share of the peak FLOPs that a large matmul reaches."""
    attention_efficiency: float = _FITTED
    """The share of such a matmul's rate that fused attention reaches."""
    memory_efficiency: float = _FITTED
    """The share of the memory's bandwidth that a kernel reaches."""
    within_efficiency: float = _FITTED
    """The share of the bandwidth of a link within a node that communication reaches."""
    between_efficiency: float = _FITTED
    """The same for a link between nodes."""
    kernel_overhead: float = _FITTED
    """Seconds that every kernel takes on the device, beyond its work."""
    dispatch: float = _FITTED
    """Seconds that the host takes to launch a kernel. It runs ahead, unless it is the slower."""

    def __post_init__(self) -> None:
        if not isinstance(self.cluster, Cluster):
            raise PiperError(
                f"Roofline takes a cluster, not {printing.brief(self.cluster)}.\n"
                "Give one such as costs.Cluster.h100()."
            )
        if self.attention not in (None, "fused", "unfused"):
            raise PiperError(
                f"attention is 'fused' or 'unfused', not {self.attention!r}.\n"
                "Leave it out to price attention as the model runs it."
            )
        for name, fitted in self._architecture.constants._asdict().items():
            if getattr(self, name) is _FITTED:
                object.__setattr__(self, name, fitted)
        for part in ("matmul", "attention", "memory", "within", "between"):
            name = f"{part}_efficiency"
            value = getattr(self, name)
            check_number(name, value)
            if value > 1:
                raise PiperError(f"{name}={value!r} is above the peak.\nGive a share, up to 1.")
        for name in ("kernel_overhead", "dispatch"):
            check_number(name, getattr(self, name), may_be_zero=True)

    @property
    def _architecture(self) -> Architecture:
        return ARCHITECTURES[self.cluster.device.architecture]

    def _platform(self) -> Platform:
        return Platform(
            stops_host=brings_counts,
            sms=self.cluster.device.sms,
            target=self.attention or "gpu",
            topology=Wiring(self.cluster),
            peak=self.cluster.device,
            budgets_transfers=True,
            device_memory=int(self.cluster.device.memory),
            host_memory=int(self.cluster.host_memory / self.cluster.devices_per_node),
            bounding=self._bounding,
        )

    def _streaming(self, nbytes: float) -> float:
        """The seconds that it takes to read or write so many bytes of memory."""
        return nbytes / (self.cluster.device.bandwidth * self.memory_efficiency)

    def _rate(self, operator: Operator, dtype: str) -> float:
        """The FLOPs per second of a large operator of this kind."""
        rate = peak_rate(self.cluster.device, dtype) * self.matmul_efficiency
        return rate * self.attention_efficiency if operator.kind == "attention" else rate

    def _kernel(self, operator: Operator) -> float:
        """The seconds of one call: those of its memory traffic or of its arithmetic, if more."""
        seconds = self._streaming(operator.moved)
        if operator.flops:
            rate = self._rate(operator, operator.dtype)
            if operator.shape:
                tiles = _tiles(operator)
                idle = self.cluster.device.sms / 2  # the last wave is half empty, on average
                rate *= tiles / (tiles + idle)
            seconds = max(seconds, operator.flops_run / rate)
        return seconds + self.kernel_overhead

    def _pass(self, op_list: OpList, pass_: str, pieces: int, speed: float) -> Cost:
        """A pass over so many pieces, on a device of that speed."""
        kernels = [operator for operator in op_list.passes[pass_] if operator.kind != "view"]
        calls = [kernel.calls for kernel in kernels]
        launches = max(calls, default=0) if op_list.compiled else sum(calls)
        seconds = matmuls = squares = 0.0
        for kernel in kernels:
            once = self._kernel(kernel)
            seconds += once * kernel.calls
            squares += once * once * kernel.calls
            if kernel.flops and kernel.kind != "attention":
                matmuls += once * kernel.calls
        cost = Cost(seconds * pieces / speed, launch=launches * pieces * self.dispatch)
        if not squares:
            return cost
        # Communication starts during a long kernel more often than during a short one.
        equal_kernels = round(pieces * seconds * seconds / squares)
        return cost._replace(matmuls=matmuls / seconds, kernels=max(1, equal_kernels))

    def _bounding(self, graph: Graph) -> Bounding:
        device = self.cluster.device
        op_lists = RegionOpLists(graph, self._platform().target, device.has_grouped_matmul)

        @cache
        def shares(op_list: OpList, pass_: str) -> dict[Bound, float]:
            totals: dict[Bound, float] = defaultdict(float)
            for operator in op_list.passes[pass_]:
                if operator.kind != "view":
                    for bound, seconds in self._kernel_by_bound(operator).items():
                        totals[bound] += seconds * operator.calls
            whole = sum(totals.values())
            return {bound: seconds / whole for bound, seconds in totals.items() if whole}

        return lambda node: shares(op_lists.of(node), node.activity)

    def _kernel_by_bound(self, operator: Operator) -> dict[Bound, float]:
        """The seconds of one call, by what they go to. Starting it counts as the host's."""
        work = self._kernel(operator) - self.kernel_overhead
        if not operator.flops:
            return {"host": self.kernel_overhead, "memory": work}
        large = narrow = operator.flops_run / self._rate(operator, operator.dtype)
        if "bfloat16" in self.cluster.device.flops:
            narrow = min(large, operator.flops_run / self._rate(operator, "bfloat16"))
        is_streaming = work <= self._streaming(operator.moved) * (1 + 1e-9)
        return {
            "host": self.kernel_overhead,
            "matmuls": narrow,
            "wide matmuls": large - narrow,
            "memory" if is_streaming else "small matmuls": work - large,
        }

    def _update(self, graph: Graph, node: Node, device: int) -> float:
        """The seconds of one round of the update, which but for any matmuls is bound by memory."""
        optimizer, multiplying = ir_of(graph).optimizer_costs(on_gpu=True), 0.0
        shares, on_host = updated_shares(graph, node, device), updated_on_host(graph, node)
        for name, share in shares.items() if is_last_round(graph, node) else ():
            if (cost := optimizer.get(name)) and cost.flops and name not in on_host:
                rate = peak_rate(self.cluster.device, cost.dtype) * self.matmul_efficiency
                multiplying += cost.flops * share / rate
        total = update_traffic(graph, node, device, on_host=False)
        total += cast_traffic(graph, node, device)
        return self._streaming(total) + multiplying + self.kernel_overhead if total else 0.0

    def _host_update(self, graph: Graph, node: Node, device: int) -> float:
        """The seconds of the same round on the host, which follows the device's."""
        bandwidth = self.cluster.host_memory_bandwidth / self.cluster.devices_per_node
        return update_traffic(graph, node, device, on_host=True) / (
            bandwidth * self.memory_efficiency
        )

    def _host_copy(self, kind: str, nbytes: float, device: int) -> Cost:
        """A copy engine does it, so it takes nothing from compute. Each direction has its own link."""
        link = self.cluster.host_link
        moving = nbytes / (link.bandwidth * self.within_efficiency)
        busy = moving + link.latency + self.kernel_overhead
        loads = ((("host", device, kind), moving / busy),) if nbytes else ()
        return Cost(busy, launch=self.dispatch, loads=loads)

    def _site_pricing(self, graph: Graph) -> Pricing:
        target = self._platform().target
        op_lists = RegionOpLists(graph, target, self.cluster.device.has_grouped_matmul)
        warn_of_unpriced(graph, op_lists)
        wiring, passes = Wiring(self.cluster), cache(self._pass)

        def seconds_per_byte(traffic: Traffic) -> dict[Hashable, float]:
            within = {link: s / self.within_efficiency for link, s in traffic.within.items()}
            between = {link: s / self.between_efficiency for link, s in traffic.between.items()}
            return within | between

        @cache
        def links(
            kind: str, site: Site, routes: Routes | None
        ) -> tuple[float, float, dict[Hashable, float]]:
            """The latency and the seconds per byte of one group alone, and the seconds per byte on
            each link when the groups beside it run too."""

            def traffic(groups: Sequence[Devices]) -> Traffic:
                if routes:
                    groups = [link for group in groups for link in routes.links(group)]
                return wiring.traffic(kind, groups) if groups else Traffic(0.0, {}, {})

            alone = traffic(site.groups[:1])
            wanted, near = wiring.links_of(site.watched), wiring.beside(site.watched)
            groups = [group for group in site.groups if not near.isdisjoint(group)]
            loads = seconds_per_byte(traffic(groups))
            watched = {link: load for link, load in loads.items() if link in wanted}
            return alone.latency, max(seconds_per_byte(alone).values(), default=0.0), watched

        @cache
        def communication(
            kind: str, launches: int, nbytes: float, site: Site, budget: int, routes: Routes | None
        ) -> Cost:
            """With `routes`, `nbytes` are those of one piece. `budget` is in SMs, or 0 for any number."""
            latency, slowest, per_byte = links(kind, site, routes)
            usual, slowdowns = self._architecture.interference.get(kind, Interference())
            sms = budget if kind == "transfer" else min(budget or usual, usual)
            if kind == "transfer" and sms < LINK_SMS:
                pieces = routes.most_pieces if routes else 1
                slowest = max(slowest, pieces / (sms * SM_BANDWIDTH * self.within_efficiency))
            share = min(0.5, sms / self.cluster.device.sms)
            delay = latency if kind == "transfer" else 0.0
            busy = nbytes * slowest + launches * self.kernel_overhead + launches * (latency - delay)
            loads = tuple((link, nbytes * each / busy) for link, each in per_byte.items() if nbytes)
            return Cost(busy, delay, launches * self.dispatch, loads, share, slowdowns)

        def carried(node: Node) -> Evened:
            """A GPU's kernels may save other activations than the traced ones."""
            op = ir_of(graph).dag.ops[node.id]
            if isinstance(op, OffloadOp) and op.saved_by:
                op_list = op_lists.of(op.saved_by)
                return Evened(1, op_list.nbytes(op_list.kept("F")) * op.saved_by.pieces)
            if isinstance(op, CommOp) and op.routes and op.conversion:
                return Evened(1, op.conversion.piece_bytes)
            return evened(graph, node)

        def price(node: Node, site: Site) -> Cost:
            first = site.groups[0][0]
            speed = self.cluster.device_speeds.get(first, 1)
            if node.kind == "rule":
                operators = rule_work(graph, node).operators
                busy, host = sum(map(self._kernel, operators)), len(operators) * self.dispatch
                return Cost(busy / speed, launch=host, share=RULE_SHARE)
            if is_host_copy(node):
                return self._host_copy(node.kind, carried(node).nbytes, first)
            if node.communicates:
                stream = ir_of(graph).streams.get(node.stream, StreamConfig())
                sms = stream.for_transfers().sms if is_point_to_point(node) else stream.sms
                op = ir_of(graph).dag.ops[node.id]
                routes = op.routes if isinstance(op, CommOp) else None
                return communication(traffic_kind(node), *carried(node), site, sms, routes)
            if node.region is None:
                on_host = self._host_update(graph, node, first)
                return Cost(self._update(graph, node, first) / speed + on_host, matmuls=0.0)
            return passes(op_lists.of(node), node.tags["PASS"], node.pieces, speed)

        return once_for_equal_work(graph, price)
