"""Costs for studying schedules: the same seconds for every layer."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, fields

from piper.costs.base import H100_SMS, Cost, Costs, Pricing
from piper.costs.symmetry import Site
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.util.limits import check_printable


@dataclass(frozen=True)
class Fixed(Costs):
    """Seconds per layer and microbatch. A fused backward is `BI + BW`, and a repeated forward adds F.

    `latency` delays each hop between devices, and hops never queue. All else is free. A layer is a
    value of the tag LAYER or, in a model without that tag, of a region's outermost tag.
    """

    F: float
    BI: float
    BW: float
    latency: float = 0.0
    sms: int = H100_SMS
    """Of the device. Compute on a stream with fewer takes longer in proportion."""

    @property
    def _sms(self) -> int:
        return self.sms

    def __post_init__(self) -> None:
        for field in fields(self):
            check_printable(value := getattr(self, field.name), PiperError)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise PiperError(f"Fixed({field.name}={value!r}): a cost is 0 or more seconds.")

    def _unlimited(self, graph: Graph) -> Pricing:
        regions = ir_of(graph).trace.regions
        layers: list[object] = [region.tags.get("LAYER") for region in regions]
        if all(layer is None for layer in layers):
            layers = [next(iter(region.tags.items()), None) for region in regions]
        if all(layer is None for layer in layers):
            layers = [0] * len(regions)
        uncut = ir_of(graph).trace.uncut
        forward = _divisors(layers, uncut, range(len(regions)))
        backward = _divisors(layers, uncut, [i for i, r in enumerate(regions) if r.has_backward])
        seconds = {"F": self.F, "BI": self.BI, "BW": self.BW, "B": self.BI + self.BW}

        def price(node: Node, site: Site) -> Cost:
            if node.region is None or layers[node.region] is None:
                return Cost(0.0, self.latency if node.kind == "transfer" else 0.0)
            pass_ = str(node.tags["PASS"])
            repeats = node.keeps == "inputs" and pass_ in ("B", "BI")
            own = seconds[pass_] / (forward if pass_ == "F" else backward)[node.region]
            return Cost(own + self.F / forward[node.region] if repeats else own)

        return price


def _divisors(
    layers: Sequence[object], uncut: Sequence[int], regions: Sequence[int]
) -> dict[int, int]:
    """For each of `regions`, what its layer's time is divided by. A layer's regions share it equally,
    and so do the pieces that tensor parallelism makes of one."""
    pieces = Counter(uncut[region] for region in regions)
    wholes = Counter({uncut[region]: layers[region] for region in regions}.values())
    return {region: wholes[layers[region]] * pieces[uncut[region]] for region in regions}
