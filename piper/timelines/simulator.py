"""Predicts a step by reading the same instructions that the runtime does."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from piper.costs.base import Bound, Costs, Platform, Pricing, check_costs, platform_of, pricing_of
from piper.costs.symmetry import Sites
from piper.graph import Graph, ir_of
from piper.ir.model import CountsTokens
from piper.ir.nodes import carries_data
from piper.ir.offloading import is_host_copy
from piper.plan import Plan, check_plan, programs_of
from piper.simulation.event_graph import EventGraph, Showing
from piper.simulation.event_loop import schedule
from piper.simulation.memory import Memory
from piper.simulation.memory_model import occupancy
from piper.timelines.data import Bounds, Details, Provenance, ReplayedPlatform, TimelineData
from piper.timelines.launch_holds import Hold, Launch, find_holds
from piper.timelines.timeline import Timeline
from piper.timelines.tracks import Row, Span
from piper.util.limits import bulk
from piper.util.progress import announced

_UNKNOWN: list[tuple[Bound, float]] = [("compute", 1.0)]


@bulk
@announced("simulating")
def simulate(plan: Plan, costs: Costs) -> Timeline:
    """Predicts a step: the timeline that a plan would have if every node took as long as costs say.

    It reads the same instructions that the workers run, and starts no worker.

    Args:
        plan: What `compile` returned.
        costs: How long each node takes: `costs.Fixed`, `costs.Roofline`, the result of
            `run.calibrate()`, or a `costs.Costs` of your own.

    Example:
        >>> import piper
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER")
        >>> plan = piper.compile(piper.synthetic(4), strategy)
        >>> piper.simulate(plan, piper.costs.Fixed(F=1, BI=1, BW=1))
        <Timeline, predicted: 33 s on 4 devices, bubble 27.3%>
    """
    graph = check_plan(plan).graph
    platform = platform_of(check_costs(costs))
    price, sites = pricing_of(costs, graph), Sites(graph, platform.topology)
    event_graph = EventGraph(
        graph, programs_of(plan), sites, platform.host_computes, platform.stops_host
    )
    starts, ends = schedule(event_graph.vertices, price)
    replicas = {
        device: replica
        for program in programs_of(plan)
        for replica, device in enumerate(program.devices)
    }
    rows = [
        (
            devices,
            [replicas[device] for device in devices],
            [
                Span(showing.node, showing.lane, starts[showing.first], ends[showing.last])
                for showing in shown
            ],
        )
        for devices, shown in zip(sites.classes, event_graph.shown, strict=True)
    ]

    @bulk
    def memory(row_of: Mapping[int, Row]) -> dict[int, Memory]:
        by_device: dict[int, Memory] = {}
        for mesh, held in occupancy(graph, programs_of(plan), platform.target).items():
            by_row = {
                row: held.over(row.nodes, row.start, row.end)
                for row in {row_of[device] for device in mesh}
            }
            by_device |= {device: by_row[row_of[device]] for device in mesh}
        return by_device

    origin = _origin(plan, platform)
    holds = {} if platform.host_computes else _holds(event_graph, sites, ends)
    bounds = _bounds(graph, platform, price, event_graph, sites, starts, ends)
    return Timeline(TimelineData("predicted", rows, origin, memory, Details(holds=holds), bounds))


def _bounds(
    graph: Graph,
    platform: Platform,
    price: Pricing,
    event_graph: EventGraph,
    sites: Sites,
    starts: Sequence[float],
    ends: Sequence[float],
) -> Callable[[], Bounds]:
    """Returns a function that works out what binds the passes, and does not keep the event graph.

    A pass takes its cost, then whatever contention adds, and then waits for its host's last launch.
    """
    by_row = {}
    for devices, shown in zip(sites.classes, event_graph.shown, strict=True):
        passes = [each for each in shown if each.node.kind == "compute"]
        by_row[devices[0]] = (
            [event_graph.vertices[each.first] for each in passes],
            sum(ends[each.first] - starts[each.first] for each in passes),
            sum(ends[each.last] - ends[each.first] for each in passes),
        )

    @bulk
    def bounds() -> Bounds:
        shares = platform.bounding(graph) if platform.bounding else None
        by_device = {}
        for device, (runs, running, waiting) in by_row.items():
            seconds: dict[Bound, float] = defaultdict(float)
            for _, _, node, site in runs:
                assert node and site
                busy = price(node, site).busy
                for bound, share in shares(node).items() if shares else _UNKNOWN:
                    seconds[bound] += busy * share
            seconds["contention"] = max(0.0, running - sum(seconds.values()))
            seconds["host"] += waiting
            by_device[device] = dict(seconds)
        return by_device

    return bounds


def _origin(plan: Plan, platform: Platform) -> Provenance:
    ir, tokens = ir_of(plan.graph), None
    if isinstance(platform, ReplayedPlatform):
        tokens = platform.tokens
    elif isinstance(ir.model, CountsTokens):
        tokens = ir.model.tokens(ir.strategy.pieces)
    return Provenance(
        plan,
        platform.host_computes,
        platform.peak,
        platform.target,
        tokens=tokens,
        device_memory=platform.device_memory,
        host_memory=platform.host_memory,
    )


def _holds(
    event_graph: EventGraph, sites: Sites, ends: Sequence[float]
) -> dict[tuple[int, str], Hold]:
    def launch(showing: Showing) -> Launch:
        ready = max(map(ends.__getitem__, showing.ready), default=0.0)
        return Launch(showing.node.id, showing.first, ready)

    launches = {
        devices[0]: [
            launch(each)
            for each in shown
            if carries_data(each.node) and not is_host_copy(each.node)
        ]
        for devices, shown in zip(sites.classes, event_graph.shown, strict=True)
    }
    return find_holds(launches)
