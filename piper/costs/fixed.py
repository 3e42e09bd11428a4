"""Costs for studying schedules: the same seconds for every layer."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields

from piper.costs.base import H100_SMS, BuiltInCosts, Cost, Platform, Pricing
from piper.costs.symmetry import Site
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.offloading import is_host_copy, is_point_to_point
from piper.ir.regions import Origin, Region
from piper.util.arguments import check_number
from piper.util.limits import check_printable


@dataclass(frozen=True)
class Fixed(BuiltInCosts):
    """The cost model of the papers on schedules: each pass of a layer takes a fixed time.

    The times are seconds for one layer and one microbatch. A whole backward pass takes `BI + BW`, and a
    recomputed one adds `F`. Collectives and the update are free. A layer is a value of the tag LAYER
    or, in a model without that tag, of a region's outermost tag.

    Microbatches of unequal sizes take these times on average, each in proportion to its size. The times
    are those of the mesh with the most replicas: one with half as many has twice the samples, and takes
    twice as long.

    Args:
        F: The forward pass.
        BI: The half of the backward pass that computes the inputs' gradients.
        BW: The half that computes the weights' gradients.
        latency: The delay of each transfer between devices. Transfers never queue.
        sms: The device's streaming multiprocessors. Compute on a stream with fewer takes longer in
            proportion.
        host_bandwidth: Bytes per second each way between a device and its host. By default
            `piper.offload` is free.

    Example:
        >>> import piper
        >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
        >>> piper.simulate(plan, piper.costs.Fixed(F=1, BI=1, BW=1, latency=0.5)).step_time
        7.0
    """

    F: float
    BI: float
    BW: float
    latency: float = 0.0
    sms: int = H100_SMS
    host_bandwidth: float | None = None

    def __post_init__(self) -> None:
        if self.host_bandwidth is not None:
            check_number("Fixed's host_bandwidth", self.host_bandwidth)
        for field in fields(Fixed):
            if field.name == "host_bandwidth":
                continue
            value = getattr(self, field.name)
            check_printable(value, PiperError)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise PiperError(f"Fixed({field.name}={value!r}): a cost is 0 or more seconds.")

    def _platform(self) -> Platform:
        return Platform(sms=self.sms)

    def _site_pricing(self, graph: Graph) -> Pricing:
        trace, strategy = ir_of(graph).trace, ir_of(graph).strategy
        sizes = strategy.sizes
        usual = sum(sizes) / len(sizes) * min(map(strategy.pieces_on, strategy.meshes))
        regions, layers = trace.regions, _layers(trace.regions)
        forward = _shares(layers, regions, range(len(regions)))
        backward = _shares(layers, regions, [i for i, r in enumerate(regions) if r.has_backward])
        seconds = {"BI": self.BI, "BW": self.BW, "B": self.BI + self.BW}

        def price(node: Node, site: Site) -> Cost:
            if self.host_bandwidth and is_host_copy(node):
                link = "host", site.groups[0][0], node.kind
                return Cost(node.nbytes / self.host_bandwidth, loads=((link, 1.0),))
            if node.region is None or layers[node.region] is None:
                return Cost(0.0, self.latency if is_point_to_point(node) else 0.0)
            pass_, size = str(node.tags["PASS"]), sizes[node.microbatch or 0] * node.pieces / usual
            if pass_ == "F":
                return Cost(self.F * forward[node.region] * size)
            busy = seconds[pass_] * backward[node.region]
            if node.keeps == "inputs" and pass_ != "BW":  # it begins with the forward pass
                busy += self.F * forward[node.region]
            return Cost(busy * size)

        return price


def _layers(regions: Sequence[Region]) -> Sequence[object]:
    """The layer of each region, or None for one that lies outside the layers."""
    if any("LAYER" in region.tags for region in regions):
        return [region.tags.get("LAYER") for region in regions]
    if any(region.origin.tags for region in regions):
        return [next(iter(region.origin.tags.items()), None) for region in regions]
    return [0] * len(regions)


def _shares(
    layers: Sequence[object], regions: Sequence[Region], chosen: Sequence[int]
) -> dict[int, float]:
    """For each of the `chosen` regions, its share of its layer's time.

    A layer's regions share that equally, and so do the smaller ones that directives make of each. The
    pieces of a `split` share it by their sizes, and what they leave whole is free.
    """
    parts = Counter((regions[index].origin, regions[index].piece) for index in chosen)
    wholes = Counter({regions[index].origin: layers[index] for index in chosen}.values())
    depths: dict[Origin, int] = defaultdict(int)
    for origin, piece in parts:
        depths[origin] = max(depths[origin], len(piece))

    def share(index: int) -> float:
        region = regions[index]
        if len(region.piece) < depths[region.origin]:
            return 0.0
        return region.fraction / (wholes[layers[index]] * parts[region.origin, region.piece])

    return {index: share(index) for index in chosen}
