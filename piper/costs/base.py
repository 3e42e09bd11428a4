"""What the compiler and the simulator ask of any cost model."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from piper.costs.symmetry import Site, Topology
from piper.errors import PiperError, SelectionError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.ops import Op
from piper.ir.selectors import Selector, check_selector, no_match
from piper.ir.streams import StreamConfig
from piper.kernel_model.regions import Target
from piper.util.limits import check_printable
from piper.util.printing import brief

if TYPE_CHECKING:
    from piper.costs.cluster import Device

H100_SMS = 132


class Cost(NamedTuple):
    """What one node takes, in seconds, if one of its groups has the hardware to itself."""

    busy: float
    """How long it occupies its stream."""
    latency: float = 0.0
    """For a transfer: how much later its result arrives."""
    launch: float = 0.0
    """How long the host spends starting it. See `Costs._host_computes` and `_stops_host`."""
    loads: tuple[tuple[Hashable, float], ...] = ()
    """The share that all its groups take of each link, core or other resource. Where the shares of
    the nodes under way add up to more than 1, all of them slow down by that sum."""
    share: float = 0.0
    """Of a device's compute: what communication takes away, or what a kernel can do without."""

    @property
    def seconds(self) -> float:
        """Until its result has arrived. Its own groups may already overload a resource."""
        return self.busy * max([1.0, *(load for _, load in self.loads)]) + self.latency


Pricing = Callable[[Node, Site], Cost]


class Costs(ABC):
    """The base of all cost models."""

    def faster(self, selector: Selector, times: float) -> "Costs":
        """These costs, with the selected nodes `times` as fast. Below 1 is slower; `math.inf` is free.

        costs.faster(where(KIND="all_to_all"), 2)
        """
        check_printable(times, PiperError)
        if isinstance(times, bool) or not isinstance(times, int | float) or not times > 0:
            raise PiperError(
                f"faster(..., {times!r}) is no speed.\n"
                "Give a number above 0: 2 for twice as fast, 0.5 for half as fast."
            )
        change = check_selector(selector), times
        if isinstance(self, _Faster):
            return _Faster(self._base, (*self._changes, change))
        return _Faster(self, (change,))

    @property
    def _host_computes(self) -> bool:
        """Whether the thread that launches communication also does the compute, as on a CPU."""
        return False

    @property
    def _is_rough(self) -> bool:
        """Whether they only guess at the hardware, so that a plan should leave room for error."""
        return False

    @property
    def _stops_host(self) -> Callable[[Op], bool] | None:
        """If a host issues work ahead of its device, and that takes time: whose results it waits for."""
        return None

    @property
    def _sms(self) -> int | None:
        """Of the device, if it is a GPU."""
        return H100_SMS

    @property
    def _target(self) -> Target:
        """Whose kernels the memory is predicted for."""
        return "traced"

    @property
    def _topology(self) -> Topology | None:
        """None if all devices are alike, and all links."""
        return None

    @property
    def _peak(self) -> "Device | None":
        """What MFU is measured against."""
        return None

    @abstractmethod
    def _unlimited(self, graph: Graph) -> Pricing:
        """As if no stream had a budget."""

    def _pricing(self, graph: Graph) -> Pricing:
        price = self._unlimited(graph)

        def within_budget(node: Node, site: Site) -> Cost:
            cost, times = price(node, site), slowdown(graph, node, self._sms)
            if times == 1:
                return cost
            loads = tuple((resource, load / times) for resource, load in cost.loads)
            share = cost.share / times if node.communicates else 1 - 1 / times
            return cost._replace(busy=cost.busy * times, loads=loads, share=share)

        return within_budget if ir_of(graph).streams else price


def slowdown(graph: Graph, node: Node, device_sms: int | None) -> float:
    return (
        ir_of(graph)
        .streams.get(node.stream, StreamConfig())
        .slowdown(node.communicates, device_sms)
    )


def check_costs(costs: object) -> Costs:
    if not isinstance(costs, Costs):
        raise PiperError(
            "Expected costs such as costs.Fixed(F=1, BI=1, BW=1), costs.Roofline(cluster) or "
            f"run.calibrate(), not {brief(costs)}."
        )
    return costs


def check_number(what: str, value: object, may_be_zero: bool = False) -> None:
    check_printable(value, PiperError)
    if isinstance(value, int | float) and not isinstance(value, bool):
        if 0 < value < math.inf or (may_be_zero and value == 0):
            return
    wanted = "0 or more" if may_be_zero else "above 0"
    raise PiperError(f"{what} is {value!r}.\nGive a finite number that is {wanted}.")


@dataclass(frozen=True, repr=False)
class _Faster(Costs):
    _base: Costs
    _changes: tuple[tuple[Selector, float], ...]

    @property
    def _host_computes(self) -> bool:
        return self._base._host_computes

    @property
    def _stops_host(self) -> Callable[[Op], bool] | None:
        return self._base._stops_host

    @property
    def _sms(self) -> None:
        return None  # the base has applied the budgets

    @property
    def _target(self) -> Target:
        return self._base._target

    @property
    def _topology(self) -> Topology | None:
        return self._base._topology

    @property
    def _peak(self) -> "Device | None":
        return self._base._peak

    def _unlimited(self, graph: Graph) -> Pricing:
        price, dag, speeds = self._base._pricing(graph), ir_of(graph).dag, dict[str, float]()
        for selector, times in self._changes:
            if not (chosen := dag.index.find(selector)):
                raise SelectionError(f"faster(...): {no_match(selector, dag.index)}")
            for id in (dag.nodes[at].id for at in chosen):
                speeds[id] = max(speeds.get(id, 1.0) * times, sys.float_info.min)

        def scaled(node: Node, site: Site) -> Cost:
            cost = price(node, site)
            if (times := speeds.get(node.id)) is None:
                return cost
            return Cost(cost.busy / times, cost.latency / times, cost.launch / times, *cost[3:])

        return scaled

    def __repr__(self) -> str:
        calls = (f".faster({selector!r}, {times!r})" for selector, times in self._changes)
        return repr(self._base) + "".join(calls)
