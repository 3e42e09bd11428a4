"""Reads a graph as pipelines of stages, and turns a schedule's steps into orders.

As in the papers, p counts the stages or the devices, v the stages on a device, and m the microbatches.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from piper import Graph, Node, Selector, together, where
from piper.errors import StrategyError
from piper.schedules.placement import StagePlacement, check_stage_placement
from piper.util.limits import listed
from piper.util.printing import brief
from piper.util.source_info import warn

Step = tuple[str, int]
"""A pass, and which of a device's chunks. Each takes its chunk's next microbatch for that pass."""

Steps = Iterable[Step | list[Step]]
"""One device's steps, in order. Those of a list are done `together`."""

Chunk = Sequence[Selector]
"""One stage's work on each of its microbatches."""


@dataclass(frozen=True)
class Pipeline:
    """The microbatches that pass through the same devices. `piper.schedules.pipelines` finds them.

    Attributes:
        route: The devices of each stage.
        stages: For each stage, a selector for its work on each microbatch.
    """

    route: tuple[tuple[int, ...], ...]
    stages: Sequence[Chunk]

    @property
    def microbatches(self) -> int:
        """The number of microbatches that take this route."""
        return len(self.stages[0])


def pipelines(graph: Graph) -> tuple[Graph, list[Pipeline]]:
    """Reads a graph as pipelines of stages, for a schedule to order.

    Work that is spread over several stages' devices, as a vocabulary may be, gets the tag SPREAD and is
    in no stage. It runs as soon as it is ready.

    Args:
        graph: A graph that is placed and split into microbatches.

    Returns:
        The graph with all of its other work in some stage, and a `Pipeline` for each route that
        microbatches take. Usually there is one, and under DualPipe there are two.

    Example:
        >>> import piper
        >>> graph = piper.recipe(pp=2, dp=2, microbatches=4, over="LAYER")(piper.synthetic(2))
        >>> graph, [pipeline] = piper.schedules.pipelines(graph)
        >>> pipeline.route, pipeline.microbatches
        (((0, 1), (2, 3)), 4)
    """
    microbatches = [where(MB=value) for value in microbatches_of(graph)]
    if graph.values("PP"):
        graph = graph.spread_tag("PP")
        stages = [where(PP=stage) for stage in graph.values("PP")]
        if spread := _spread_work(graph):
            graph = graph.tag(spread, SPREAD=0)
            stages = [stage - where("SPREAD") for stage in stages]
    elif len({node.devices for node in graph.select(microbatches[0] & where(KIND="compute"))}) > 1:
        raise StrategyError(
            "The work is on several lists of devices, but no node has the tag PP.\n"
            "Put stages(n, over=...) before this directive."
        )
    else:
        stages = [~where("PP")]
    by_route: dict[tuple[tuple[int, ...], ...], list[Selector]] = {}
    for microbatch in microbatches:
        route = tuple(graph.devices(stage & microbatch) for stage in stages)
        by_route.setdefault(route, []).append(microbatch)
    return graph, [
        Pipeline(route, [[stage & microbatch for microbatch in members] for stage in stages])
        for route, members in by_route.items()
    ]


def meeting_place(node: Node) -> str:
    """Names the work in which the microbatches meet, by its line if it has one."""
    return f"the work at {node.source}" if node.source else "the loss"


def work_across_microbatches(graph: Graph) -> Node | None:
    """The last work in which microbatches meet, as under `across_rows="batch"`. Usually there is none."""
    nodes = (
        graph.select(where(KIND="compute", PASS="F") - where("MB")) if graph.values("MB") else ()
    )
    return max(nodes, key=lambda node: node.region or 0, default=None)


def _spread_work(graph: Graph) -> list[Node]:
    """The forward passes that run both on the devices of the rest of their stage and on another's."""
    nodes = graph.select(where(KIND="compute", PASS="F"))
    lists: dict[object, set[frozenset[int]]] = defaultdict(set)
    for stage, mesh in {(node.tags["PP"], node.meshes[0]) for node in nodes}:
        lists[stage].add(frozenset(mesh))
    spread = {
        (stage, wide)
        for stage, own in lists.items()
        for wide in own
        if any(narrow < wide for narrow in own)
        and any(each < wide for other in lists.keys() - {stage} for each in lists[other] - own)
    }
    return [
        node for node in nodes if spread and (node.tags["PP"], frozenset(node.devices)) in spread
    ]


def order_each_stage(graph: Graph, steps: Callable[[int, int, int], Steps]) -> Graph:
    """Orders each stage of a pipeline by a list of steps, wherever the stages are placed.

    Args:
        graph: A graph that is placed and split into microbatches.
        steps: A function `steps(stage, p, m)` that returns the `Steps` of one of p stages, for m
            microbatches. Each step's chunk is 0.

    Example:
        >>> import piper
        >>> def gpipe(graph):
        ...     def steps(stage, p, m):
        ...         return [("F", 0)] * m + [("B", 0)] * m
        ...     return piper.schedules.order_each_stage(graph, steps)
        >>> strategy = piper.recipe(pp=2, microbatches=4, over="LAYER", schedule=gpipe)
        >>> plan = piper.compile(piper.synthetic(2), strategy)
        >>> piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).step_time
        15.0
    """
    graph, all_pipelines = pipelines(graph)
    return order_devices(
        graph,
        [
            ([chunk], steps(stage, len(pipeline.stages), pipeline.microbatches))
            for pipeline in all_pipelines
            for stage, chunk in enumerate(pipeline.stages)
        ],
    )


def order_each_device(
    graph: Graph, placement: StagePlacement, steps: Callable[[int, int, int, int], Steps]
) -> Graph:
    """Orders the stages that share each device by a list of steps.

    Args:
        graph: A graph that is placed and split into microbatches.
        placement: How the stages must lie. If they do not, a `StrategyError` says where they are.
        steps: A function `steps(device, p, v, m)` that returns the `Steps` of one of p pipeline ranks,
            for m microbatches. The rank's v stages are its chunks, numbered from 0 in the model's
            order.

    Example:
        >>> import piper
        >>> from piper.schedules import INTERLEAVED, order_each_device
        >>> def steps(device, p, v, m):  # breadth first, for two chunks
        ...     return [("F", 0)] * m + [("F", 1)] * m + [("B", 1)] * m + [("B", 0)] * m
        >>> def schedule(graph):
        ...     return order_each_device(graph, INTERLEAVED, steps)
        >>> strategy = piper.recipe(pp=2, chunks=2, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(4), strategy)
        >>> piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).step_time
        51.0
    """
    check_stage_placement(placement)
    if placement.bidirectional:
        raise StrategyError(
            "order_each_device orders one pipeline, and a bidirectional placement makes two.\n"
            "Use pipelines and order_devices."
        )
    graph, [pipeline, *others] = pipelines(graph)
    held = Counter(pipeline.route)
    p = len(held)
    ranks = placement.stage_ranks(p, max(held.values()) if placement.any_chunks else None)
    devices_of = dict(zip(ranks, pipeline.route, strict=False))
    if others or tuple(map(devices_of.get, ranks)) != pipeline.route:
        raise misplaced(pipeline, placement)
    devices = []
    for device in range(p):
        chunks = [pipeline.stages[stage] for stage, rank in enumerate(ranks) if rank == device]
        devices.append((chunks, steps(device, p, len(chunks), pipeline.microbatches)))
    return order_devices(graph, devices)


def order_devices(graph: Graph, devices: Iterable[tuple[Sequence[Chunk], Steps]]) -> Graph:
    """Orders any stages by any steps. The other helpers for schedules are written with this.

    A step beyond a chunk's last microbatch is left out, so a schedule that needs some number of them
    can be written for that many. So is the backward pass of a frozen stage, which has none.

    Where microbatches meet, as under `across_rows="batch"`, their data settles the order: all forward
    passes come first. Steps that ask for another order bring a warning.

    Args:
        graph: The graph that `piper.schedules.pipelines` returned.
        devices: A pair for each device: its chunks, which are entries of `Pipeline.stages`, and its
            `Steps`.

    Example:
        >>> import piper
        >>> graph, [pipeline] = piper.schedules.pipelines(piper.synthetic(1).split(2))
        >>> steps = [("F", 0), ("F", 0), ("B", 0), ("B", 0)]
        >>> plan = piper.compile(piper.schedules.order_devices(graph, [(pipeline.stages, steps)]))
        >>> [event.name for event in piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events]
        ['F 0', 'F 1', 'B 0', 'B 1', 'update']
    """
    orders, starts_backward_early = [], False
    for chunks, steps in devices:
        if not isinstance(steps, Iterable):
            raise StrategyError(f"A device's steps are a list or a generator, not {brief(steps)}.")
        progress, order = _Progress(graph, chunks), []
        for group in listed(steps):
            selectors = map(progress.take, group if isinstance(group, list) else [group])
            if members := [selector for selector in selectors if selector is not None]:
                order.append(together(*members))
        orders.append(order)
        starts_backward_early |= progress.starts_backward_early
    if meeting := work_across_microbatches(graph):
        if starts_backward_early:
            warn(
                f"The microbatches meet in {meeting_place(meeting)}, so all forward passes come "
                "before the first backward pass, as in gpipe, and not as this schedule asks. To hold "
                "fewer activations, use recompute."
            )
        return graph
    for order in filter(None, orders):
        graph = graph.order(*order)
    return graph


class _Progress:
    """How far each of one device's chunks has got with each pass."""

    def __init__(self, graph: Graph, chunks: Sequence[Chunk]) -> None:
        backward = where(PASS="B", KIND="compute")
        self._chunks = chunks
        self._trains = [bool(graph.select(chunk[0] & backward)) for chunk in chunks]
        self._forwards, self._backwards = [0] * len(chunks), [0] * len(chunks)
        self._awaiting_bw: list[deque[int]] = [deque() for _ in chunks]
        self.starts_backward_early = False
        """Whether a forward pass has come after a backward pass."""

    def take(self, step: Step) -> Selector | None:
        """The work of the next such step, or None if there is none."""
        match step:
            case ("F" | "B" | "BI" | "BW" as pass_, chunk) if chunk in range(len(self._chunks)):
                microbatch = self._next_microbatch(pass_, int(chunk))
            case _:
                raise StrategyError(
                    f"{brief(step)} is no step.\nGive a pass (F, B, BI or BW) and a chunk, here "
                    f"from 0 to {len(self._chunks) - 1}, as in ('F', 0)."
                )
        if microbatch >= len(self._chunks[chunk]) or (pass_ != "F" and not self._trains[chunk]):
            return None
        self.starts_backward_early |= pass_ == "F" and any(self._backwards)
        return self._chunks[chunk][microbatch] & where(PASS=pass_)

    def _next_microbatch(self, pass_: str, chunk: int) -> int:
        if pass_ == "BW":
            if not self._awaiting_bw[chunk]:
                raise StrategyError(
                    f"The step ('BW', {chunk}) has no microbatch.\nPut a ('BI', {chunk}) before each."
                )
            return self._awaiting_bw[chunk].popleft()
        started = self._forwards if pass_ == "F" else self._backwards
        microbatch = started[chunk]
        started[chunk] += 1
        if pass_ == "BI":
            self._awaiting_bw[chunk].append(microbatch)
        return microbatch


def microbatches_of(graph: Graph) -> tuple[int | str, ...]:
    """The values of the tag MB, without which there is nothing to schedule."""
    microbatches = graph.values("MB")
    if not microbatches:
        raise StrategyError("No node has the tag MB yet.\nPut split(n) before this directive.")
    return microbatches


def misplaced(pipeline: Pipeline, placement: StagePlacement) -> StrategyError:
    route = ", ".join(str(list(devices)) for devices in pipeline.route)
    return StrategyError(
        f"This schedule needs {placement.description}, but the first microbatch's stages are on "
        f"{route}.\nPlace them before it, or let recipe(..., schedule=...) do so."
    )
