"""Costs that are one timeline's own durations."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, Protocol

from piper.costs.base import BuiltInCosts, Cost, Platform, Pricing
from piper.costs.symmetry import Site
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.offloading import is_point_to_point


class NodeTimes(Protocol):
    """When the nodes of some devices ran."""

    @property
    def times(self) -> Mapping[str, tuple[float, float]]:
        """The start and the end, by the node's id."""


class Durations(NamedTuple):
    """What `Replay` needs of a timeline."""

    platform: Platform
    row_of: Mapping[int, NodeTimes]
    """By device. Devices with the same times may share one object."""
    host: Mapping[tuple[int, str], float]
    """By device and node: the seconds of the host's own work around the node."""


class Replayable(ABC):
    """A `Timeline`, as the costs see it. Timelines are made from costs, and so lie above them."""

    @abstractmethod
    def _durations(self) -> Durations: ...


@dataclass(frozen=True)
class Replay(BuiltInCosts):
    """Every node takes as long as it did in `timeline`, device by device, but starts when it can.

    On a CPU, so does the host's work around each. What such a simulation lacks is all other time.

    Args:
        timeline: A recording, or a prediction, of the plan that is to be simulated.

    Example:
        >>> import piper
        >>> plan = piper.compile(piper.synthetic(2), piper.recipe(pp=2, over="LAYER"))
        >>> replay = piper.costs.Replay(piper.simulate(plan, piper.costs.Fixed(1, 1, 1)))
        >>> piper.simulate(plan, replay.faster(piper.where(PASS="B"), 2)).step_time
        4.0
    """

    timeline: Replayable

    def __post_init__(self) -> None:
        if not isinstance(self.timeline, Replayable):
            raise PiperError(
                f"Replay takes a timeline, not {type(self.timeline).__name__}.\n"
                "One comes from run.step(batch, profile=True).timeline."
            )

    def _platform(self) -> Platform:
        return self.timeline._durations().platform

    def _site_pricing(self, graph: Graph) -> Pricing:
        platform, row_of, host = self.timeline._durations()
        host_seconds = host if platform.host_computes else {}
        _check_same_plan(graph, row_of)

        def price(node: Node, site: Site) -> Cost:
            devices = site.groups[0]
            rows = dict.fromkeys(row_of[device] for device in devices)
            seconds = [end - start for start, end in (row.times[node.id] for row in rows)]
            launch = fmean(host_seconds.get((device, node.id), 0.0) for device in devices)
            if is_point_to_point(node):
                return Cost(min(seconds), seconds[-1] - min(seconds), launch)
            if node.communicates:  # a collective holds its lane until its last member has finished
                return Cost(max(seconds), launch=launch)
            return Cost(seconds[0] + launch)

        return price


def _check_same_plan(graph: Graph, row_of: Mapping[int, NodeTimes]) -> None:
    ir = ir_of(graph)
    cohorts = ir.dag.flow.cohorts
    for mesh in cohorts.of(ir.strategy.meshes):
        wanted = {node.id for node in ir.dag.nodes if mesh in cohorts.of(node.meshes)}
        for row in {row_of.get(device) for device in mesh}:
            if row is None or wanted != row.times.keys():
                raise PiperError(
                    "This timeline is of another plan.\nReplay it with the plan that it is of, or "
                    "with after_update its plan.at_step(n)."
                )
