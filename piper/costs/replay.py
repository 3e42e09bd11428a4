"""Costs that are one timeline's own durations."""

from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING

from piper.costs.base import Cost, Costs, Pricing
from piper.costs.symmetry import Site, Topology
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.kernel_model.regions import Target
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import ByRow

if TYPE_CHECKING:
    from piper.costs.cluster import Device


@dataclass(frozen=True)
class Replay(Costs):
    """Every node takes as long as it did in `timeline`, device by device, but starts when it can.

    On a CPU, so does the host's work around each. What such a simulation lacks is all other time.
    """

    timeline: Timeline

    def __post_init__(self) -> None:
        if not isinstance(self.timeline, Timeline):
            raise PiperError(
                f"Replay takes a timeline, not {type(self.timeline).__name__}.\n"
                "One comes from run.step(batch, profile=True).timeline."
            )

    @property
    def _host_computes(self) -> bool:
        return data_of(self.timeline).origin.host_computes

    @property
    def _sms(self) -> None:
        return None  # the durations are already those within the budgets

    @property
    def _target(self) -> Target:
        return data_of(self.timeline).origin.target

    @property
    def _topology(self) -> Topology:
        return ByRow(data_of(self.timeline).row_of)

    @property
    def _peak(self) -> "Device | None":
        return data_of(self.timeline).origin.peak

    def _unlimited(self, graph: Graph) -> Pricing:
        timeline = self.timeline
        known = data_of(timeline).details.host if self._host_computes else {}
        for mesh in ir_of(graph).strategy.meshes:
            wanted = {node.id for node in ir_of(graph).dag.nodes if mesh in node.meshes}
            for row in {data_of(timeline).row_of.get(device) for device in mesh}:
                if row is None or wanted != row.times.keys():
                    raise PiperError(
                        "This timeline is of another plan.\nReplay it with the plan that it is of."
                    )

        def price(node: Node, site: Site) -> Cost:
            rows = dict.fromkeys(data_of(timeline).row_of[device] for device in site.groups[0])
            seconds = [end - start for start, end in (row.times[node.id] for row in rows)]
            host = fmean(known.get((device, node.id), 0.0) for device in site.groups[0])
            if node.kind == "transfer":
                return Cost(min(seconds), seconds[-1] - min(seconds), host)
            # A collective holds its lane until its last member has finished.
            return Cost(max(seconds), launch=host) if node.communicates else Cost(seconds[0] + host)

        return price
