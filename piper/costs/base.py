"""`Costs`, the base of all cost models, and how the compiler and the simulator read one.

Users write `Costs.pricing`. Piper's other layers call `pricing_of` and `platform_of`.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from piper.costs.cluster import Device
from piper.costs.symmetry import Distinct, Site, Topology
from piper.errors import PiperError, SelectionError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.offloading import is_host_copy, is_point_to_point
from piper.ir.ops import Op
from piper.ir.selectors import Selectable, Selector, check_selector, no_match
from piper.ir.streams import StreamConfig
from piper.kernel_model.regions import Target
from piper.util.limits import LARGEST_AMOUNT, check_printable
from piper.util.printing import brief

H100_SMS = 132
RULE_SHARE = 0.9
"""Of a GPU's compute: what a rule's own kernels take from those beside them. They have no budget."""


class Cost(NamedTuple):
    """What one node takes on one group of devices, if it has the hardware to itself.

    The `price` function of a `Costs` returns it. Only `busy` is required.

    Args:
        busy: The seconds for which the node occupies its stream.
        latency: For a transfer: how many seconds later its result arrives. The stream is free by then.
        launch: The seconds that the host spends starting it.
        loads: Pairs of a link, core or other resource, under any name, and the share of it that the
            node takes. Where the shares of the nodes under way add up to more than 1, all slow down by
            that sum.
        share: For communication: the share of its devices' compute that it takes away. For compute: the
            share that it can do without.
        slowdowns: For communication that has a `share`, if compute is not slowed in proportion to that:
            how many times as long a matmul takes that is launched after it, and how many times any
            other kernel.
        matmuls: For compute: the share of `busy` that goes to matmuls.
        kernels: For compute: how many kernels it has, taken to be equally long.
    """

    busy: float
    latency: float = 0.0
    launch: float = 0.0
    loads: tuple[tuple[Hashable, float], ...] = ()
    share: float = 0.0
    slowdowns: tuple[float, float] | None = None
    matmuls: float = 1.0
    kernels: int = 1

    @property
    def seconds(self) -> float:
        """The seconds until the result has arrived, with any slowdown from a load of its own above 1."""
        slowdown = 1.0
        for _, load in self.loads:
            if load > slowdown:
                slowdown = load
        return self.busy * slowdown + self.latency


GroupPricing = Callable[[Node, tuple[int, ...]], Cost]
"""The cost of a node on one group of devices."""

Pricing = Callable[[Node, Site], Cost]
"""The cost of a node on groups of devices that are alike, with the loads of all of them."""

Bound = Literal[
    "matmuls", "small matmuls", "wide matmuls", "memory", "host", "contention", "compute"
]
"""What the time of a pass goes to. "small matmuls" and "wide matmuls" are the time beyond that of
large ones in bfloat16, and "compute" is time of which nothing more is known."""

Bounding = Callable[[Node], Mapping[Bound, float]]
"""For a node of compute: the shares of its cost, by what binds its kernels."""


@dataclass(frozen=True)
class Platform:
    """What a cost model says of the hardware, beside the costs of nodes."""

    host_computes: bool = False
    """Whether the thread that launches communication also does the compute, as on a CPU."""
    stops_host: Callable[[Op], bool] | None = None
    """Whose results a host that runs ahead of its GPU waits for. None if launches take no time."""
    is_rough: bool = False
    """Whether the costs only guess at the hardware, so that a plan should leave room for error."""
    sms: int | None = H100_SMS
    """A device's multiprocessors. None if a stream's budget of them has no effect."""
    target: Target = "traced"
    """Whose kernels the memory is predicted for."""
    topology: Topology | None = None
    """How devices and links differ. None if they do not."""
    peak: Device | None = None
    """The device whose peak rate MFU is measured against."""
    budgets_transfers: bool = False
    """Whether a transfer's cost, and a collective's share, already follow from the stream's SMs."""
    device_memory: int | None = None
    host_memory: int | None = None
    """The bytes of its host's memory that each device has."""
    bounding: Callable[[Graph], Bounding] | None = None
    """None if the costs know nothing of the kernels within a pass."""


class Costs(ABC):
    """A cost model: how long each node takes. It guides `piper.compile` and drives `piper.simulate`.

    To write one, subclass this or one of the built-in models, and define `pricing`. See
    `docs/costs.md`.

    Example:
        >>> import piper
        >>> class SlowLinks(piper.costs.Costs):
        ...     def pricing(self, graph):
        ...         def price(node, devices):
        ...             return piper.costs.Cost(node.nbytes / 100 if node.communicates else 1)
        ...         return price
        >>> plan = piper.compile(piper.synthetic(2, boundary_bytes=500), piper.recipe(pp=2, over="LAYER"))
        >>> piper.simulate(plan, SlowLinks()).step_time
        15.0
    """

    uniform = False
    """For a subclass that defines `pricing`: True promises that it gives all replicas the same
    costs, so that only one of them has to be priced and simulated."""

    @abstractmethod
    def pricing(self, graph: Graph) -> GroupPricing:
        """Returns a function `price(node, devices)` that gives the `Cost` of any node of a graph.

        `devices` is one device for compute and for a copy to or from its host, the sender and the
        receiver for a transfer, and one group for a collective. `price` must give the same answer each
        time. Piper itself slows the nodes of a stream that has a budget of SMs.

        Args:
            graph: The graph that is about to be compiled or simulated.

        Example:
            >>> import piper
            >>> graph = piper.synthetic(1)
            >>> price = piper.costs.Fixed(F=1, BI=2, BW=3).pricing(graph)
            >>> [(node.name, price(node, node.devices).busy) for node in graph.nodes]
            [('F 0', 1.0), ('B 0', 5.0), ('update', 0.0)]
        """

    @property
    def device_memory(self) -> int | None:
        """The bytes that each device has, if the model knows."""
        return platform_of(self).device_memory

    @property
    def host_memory(self) -> int | None:
        """The bytes of its host's memory to which each device can offload, if the model knows."""
        return platform_of(self).host_memory

    def faster(self, selector: Selectable, times: float) -> "Costs":
        """Returns these costs with some nodes faster or slower, to ask what that would gain.

        Args:
            selector: The nodes.
            times: How many times as fast they are. Below 1 is slower, and `math.inf` is free.

        Example:
            >>> import piper
            >>> plan, costs = piper.compile(piper.synthetic(2)), piper.costs.Fixed(1, 1, 1)
            >>> piper.simulate(plan, costs.faster(piper.where(PASS="B"), 2)).step_time
            4.0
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


class BuiltInCosts(Costs):
    """A cost model that knows its platform, and so can price groups that are alike all at once."""

    @abstractmethod
    def _platform(self) -> Platform: ...

    @abstractmethod
    def _site_pricing(self, graph: Graph) -> Pricing:
        """As if no stream had a budget."""

    def pricing(self, graph: Graph) -> GroupPricing:
        price, site_of = self._site_pricing(graph), cache(Site.alone)
        return lambda node, devices: price(node, site_of(tuple(devices)))


def platform_of(costs: Costs) -> Platform:
    """The hardware that `costs` describe. A user's model has that of the class it extends."""
    platform = costs._platform() if isinstance(costs, BuiltInCosts) else Platform()
    if not _has_own_pricing(costs):
        return platform
    platform = replace(platform, bounding=None)  # its passes may cost something else
    if not platform.host_computes and not platform.stops_host:  # so that `Cost.launch` counts
        platform = replace(platform, stops_host=lambda op: False)
    return platform if costs.uniform else replace(platform, topology=Distinct(platform.topology))


def pricing_of(costs: Costs, graph: Graph) -> Pricing:
    """The costs of the nodes of `graph`, within their streams' budgets."""
    price, platform = _unbudgeted(costs, graph), platform_of(costs)

    def within_budget(node: Node, site: Site) -> Cost:
        cost, times = price(node, site), slowdown(graph, node, platform.sms)
        if times == 1 or (platform.budgets_transfers and is_point_to_point(node)):
            return cost
        loads = tuple((resource, load / times) for resource, load in cost.loads)
        if not node.communicates:
            share = 1 - 1 / times
        else:
            share = cost.share if platform.budgets_transfers else cost.share / times
        return cost._replace(busy=cost.busy * times, loads=loads, share=share)

    return within_budget if ir_of(graph).streams else price


def slowdown(graph: Graph, node: Node, device_sms: int | None) -> float:
    """How many times as long `node` takes for the budget of its stream."""
    if is_host_copy(node) or node.kind == "rule":  # only NCCL keeps to the budget
        return 1.0
    stream = ir_of(graph).streams.get(node.stream, StreamConfig())
    return stream.slowdown(node.communicates, device_sms)


def check_costs(costs: object) -> Costs:
    if not isinstance(costs, Costs):
        raise PiperError(
            "Expected costs such as costs.Fixed(F=1, BI=1, BW=1), costs.Roofline(cluster) or "
            f"run.calibrate(), not {brief(costs)}."
        )
    return costs


def _has_own_pricing(costs: Costs) -> bool:
    return type(costs).pricing is not BuiltInCosts.pricing


def _unbudgeted(costs: Costs, graph: Graph) -> Pricing:
    if isinstance(costs, BuiltInCosts) and not _has_own_pricing(costs):
        return costs._site_pricing(graph)
    model, price = type(costs).__name__, costs.pricing(graph)
    if not callable(price):
        raise PiperError(
            f"{model}.pricing returned {brief(price)}.\nReturn a function price(node, devices)."
        )

    def checked(node: Node, site: Site) -> Cost:
        devices = site.groups[0]
        cost = price(node, devices)
        if fault := _fault(cost, node):
            raise PiperError(f"For {node.id} on devices {brief(list(devices))}, {model} {fault}")
        loads = tuple((resource, float(load)) for resource, load in cost.loads)
        slowdowns = cost.slowdowns and (float(cost.slowdowns[0]), float(cost.slowdowns[1]))
        return Cost(
            float(cost.busy), float(cost.latency), float(cost.launch), loads, float(cost.share),
            slowdowns, float(cost.matmuls), int(cost.kernels),
        )  # fmt: skip

    return checked


def _fault(cost: object, node: Node) -> str | None:
    """What is wrong with a cost that a user's model has returned, if anything is."""
    if not isinstance(cost, Cost):
        return f"returned {brief(cost)}.\nReturn a piper.costs.Cost, as in Cost(busy=0.001)."
    for name, seconds in (("busy", cost.busy), ("latency", cost.latency), ("launch", cost.launch)):
        if not _is_amount(seconds):
            return f"gave {name}={brief(seconds)}.\nGive a finite number of seconds, 0 or more."
    if cost.latency and not is_point_to_point(node):
        return f"gave latency={cost.latency!r}, which only a transfer has.\nAdd it to busy."
    if not _is_amount(cost.share) or cost.share >= 1:
        return f"gave share={brief(cost.share)}.\nGive a number that is 0 or more, and below 1."
    if cost.slowdowns is not None and not _are_slowdowns(cost.slowdowns):
        return f"gave slowdowns={brief(cost.slowdowns)}.\nGive two numbers, each 1 or more."
    if cost.slowdowns and not node.communicates:
        return (
            f"gave slowdowns={brief(cost.slowdowns)}, which only communication has.\nLeave it out."
        )
    if not _is_amount(cost.matmuls) or cost.matmuls > 1:
        return f"gave matmuls={brief(cost.matmuls)}.\nGive a share from 0 to 1."
    if not _is_amount(cost.kernels) or cost.kernels < 1 or cost.kernels % 1:
        return f"gave kernels={brief(cost.kernels)}.\nGive a whole number of at least 1."
    if not _are_loads(cost.loads):
        return (
            f"gave loads={brief(cost.loads)}.\nGive pairs of a resource's name and a share of it, "
            "each resource once, as in loads=(('switch', 0.5),)."
        )
    return None


def _is_amount(value: object) -> bool:
    if isinstance(value, np.integer | np.floating):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    return 0 <= value < LARGEST_AMOUNT


def _are_slowdowns(pair: object) -> bool:
    is_pair = isinstance(pair, Sequence) and len(pair) == 2
    return is_pair and all(_is_amount(times) and times >= 1 for times in pair)  # type: ignore[attr-defined]


def _are_loads(loads: object) -> bool:
    if not isinstance(loads, Sequence):
        return False
    try:
        shares = dict(loads)
    except (TypeError, ValueError):
        return False
    return len(shares) == len(loads) and all(map(_is_amount, shares.values()))


@dataclass(frozen=True, repr=False)
class _Faster(BuiltInCosts):
    """What `faster` returns: other costs, with some nodes' times divided."""

    _base: Costs
    _changes: tuple[tuple[Selector, float], ...]

    def _platform(self) -> Platform:
        return platform_of(self._base)

    def _site_pricing(self, graph: Graph) -> Pricing:
        price, dag = _unbudgeted(self._base, graph), ir_of(graph).dag
        speeds: dict[str, float] = {}
        for selector, times in self._changes:
            positions = dag.index.find(selector)
            if not positions:
                raise SelectionError(f"faster(...): {no_match(selector, dag.index)}")
            for node in (dag.nodes[position] for position in positions):
                speeds[node.id] = max(speeds.get(node.id, 1.0) * times, sys.float_info.min)

        def scaled(node: Node, site: Site) -> Cost:
            cost, times = price(node, site), speeds.get(node.id)
            if times is None:
                return cost
            return cost._replace(
                busy=cost.busy / times, latency=cost.latency / times, launch=cost.launch / times
            )

        return scaled

    def __repr__(self) -> str:
        calls = (f".faster({selector!r}, {times!r})" for selector, times in self._changes)
        return repr(self._base) + "".join(calls)
