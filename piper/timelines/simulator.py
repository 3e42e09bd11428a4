"""Predicts a step by reading the same instructions that the runtime does."""

from collections.abc import Sequence

from piper.costs.base import Costs, check_costs
from piper.costs.symmetry import Sites
from piper.plan import Plan, check_plan, programs_of
from piper.simulation.event_graph import EventGraph, Showing
from piper.simulation.event_loop import schedule
from piper.simulation.memory import Memory
from piper.simulation.memory_model import occupancy
from piper.timelines.launch_holds import Hold, Launch, find_holds
from piper.timelines.timeline import Details, Origin, Timeline
from piper.timelines.tracks import Span
from piper.util.limits import bulk
from piper.util.progress import announced


@bulk
@announced("simulating")
def simulate(plan: Plan, costs: Costs) -> Timeline:
    """The timeline that `plan` would have if everything took as long as `costs` say."""
    graph = check_plan(plan).graph
    price, sites = check_costs(costs)._pricing(graph), Sites(graph, costs._topology)
    network = EventGraph(graph, programs_of(plan), sites, costs._host_computes, costs._stops_host)
    starts, ends = schedule(network.vertices, price)
    replicas = {d: at for program in programs_of(plan) for at, d in enumerate(program.devices)}
    rows = [
        (
            devices,
            [replicas[device] for device in devices],
            [Span(each.node, each.lane, starts[each.first], ends[each.last]) for each in shown],
        )
        for devices, shown in zip(sites.classes, network.shown, strict=True)
    ]

    @bulk
    def memory(timeline: Timeline) -> dict[int, Memory]:
        found: dict[int, Memory] = {}
        for mesh, held in occupancy(graph, programs_of(plan), costs._target).items():
            by_row = {row: held.over(row) for row in {timeline._row_of[d] for d in mesh}}
            found |= {device: by_row[timeline._row_of[device]] for device in mesh}
        return found

    origin = Origin(plan, costs._host_computes, costs._peak, costs._target)
    holds = {} if costs._host_computes else _holds(network, sites, ends)
    return Timeline("predicted", rows, origin, memory, Details({}, [], {}, {}, holds))


def _holds(network: EventGraph, sites: Sites, ends: Sequence[float]) -> dict[tuple[int, str], Hold]:
    def launch(showing: Showing) -> Launch:
        ready = max((ends[vertex] for vertex in showing.ready), default=0.0)
        return Launch(showing.node.id, showing.first, ready)

    launches = {
        devices[0]: [launch(each) for each in shown if each.node.communicates]
        for devices, shown in zip(sites.classes, network.shown, strict=True)
    }
    return find_holds(launches)
