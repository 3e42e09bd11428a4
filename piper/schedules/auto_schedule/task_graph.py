"""A step as `auto` sees it: tasks, each one pass of one stage over one microbatch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from statistics import median

import numpy as np

from piper import Event, Graph, Memory, Selector, Timeline, where
from piper.errors import StrategyError

_Key = tuple[int | str | None, int | str, int | str]
"""A stage, a pass and a microbatch."""


@dataclass(slots=True)
class Task:
    stage: int
    """Microbatches that take different routes have different stages."""
    device: int
    """The number of its list of devices."""
    pass_: str
    microbatch: int
    seconds: float = 0.0
    grows: float = 0.0
    """How many more bytes its device holds after it than before."""
    needs: dict[int, float] = field(default_factory=dict)
    """The tasks whose results it uses, and how long those take to arrive."""


@dataclass(frozen=True)
class Tasks:
    graph: Graph
    """With the tags that `selectors` go by."""
    tasks: Sequence[Task]
    """Each comes after all that it needs."""
    selectors: Sequence[Selector]
    devices: Sequence[int]
    """The first of each list."""
    base: Sequence[float]
    """By list: the bytes at its peak that no task accounts for."""


def tasks_of(graph: Graph, compiled: Graph, timeline: Timeline) -> Tasks:
    """Learns them from the `timeline` of `graph` under any order, of which `compiled` is the DAG."""
    devices = sorted({node.meshes[0][0] for node in compiled.nodes})
    events = {device: timeline.events_on(device) for device in devices}
    seconds: dict[str, float] = defaultdict(float)
    for event in (event for own in events.values() for event in own):
        seconds[event.node] = max(seconds[event.node], event.duration)
    grows: dict[str, float] = {}
    base = [_follow(events[device], timeline.memory[device], grows) for device in devices]
    needs = _needs(compiled, seconds)
    if any(node.tags.get("PASS") == "BI" for node in compiled.nodes):
        graph = graph.split_backward(where())
    for tagged, tag in _stagings(graph):
        if found := _grouped(tagged, tag, devices, needs, seconds, grows):
            return Tasks(tagged, *found, devices, base)
    raise StrategyError(
        "No tag divides the work into stages that are each on one list of devices.\n"
        "Put stages(n, over=...) before this directive, or tag the work as it is placed."
    )


def _follow(events: Sequence[Event], memory: Memory, grows: dict[str, float]) -> float:
    """Fills in what each kernel leaves behind, and returns what else the peak holds."""
    kernels = [event for event in events if event.tags["KIND"] == "compute"]
    held, times = memory.categories["activations"], memory.times
    firsts = np.searchsorted(times, [event.end for event in kernels], "left") - 1
    lasts = np.searchsorted(times, [*(event.start for event in kernels[1:]), np.inf], "right")
    levels = [float(held[max(0, a) : b].min()) for a, b in zip(firsts, lasts, strict=True)]
    grows.update(zip((e.node for e in kernels), np.diff(levels, prepend=0).tolist(), strict=True))
    return memory.peak - max(levels)


def _needs(graph: Graph, seconds: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """For each kernel: those before it, and the time of the communication in between."""
    sources: dict[str, list[str]] = defaultdict(list)
    for source, target, kind in graph.edges:
        if kind == "data":
            sources[target].append(source)
    kernels = {node.id for node in graph.nodes if node.kind == "compute"}

    def before(id: str) -> dict[str, float]:
        found: dict[str, float] = {}
        for source in sources[id]:
            through = {source: 0.0} if source in kernels else before(source)
            for kernel, delay in through.items():
                delay += 0.0 if source in kernels else seconds[source]
                found[kernel] = max(found.get(kernel, 0.0), delay)
        return found

    return {id: before(id) for id in kernels}


def _stagings(graph: Graph) -> Iterator[tuple[Graph, str]]:
    """Tags that might be the stages. Work without one joins its neighbour, or is a stage of its own."""
    first = graph.select(where(MB=graph.values("MB")[0], PASS="F", KIND="compute"))
    tags = dict.fromkeys(tag for node in first for tag in node.tags.without("KIND", "PASS", "MB"))
    if "PP" not in tags:
        yield graph, "PP"
    for tag in sorted(tags, key=lambda tag: (tag != "PP", len(graph.values(tag)))):
        yield graph.spread_tag(tag), tag
        yield graph, tag


def _grouped(
    graph: Graph,
    tag: str,
    devices: Sequence[int],
    needs: Mapping[str, Mapping[str, float]],
    seconds: Mapping[str, float],
    grows: Mapping[str, float],
) -> tuple[list[Task], list[Selector]] | None:
    """None if a value of `tag` is on two lists of devices, or its work waits for work that needs it."""
    members: dict[_Key, list[str]] = defaultdict(list)
    homes: dict[_Key, int] = {}
    for node in graph.select(where(KIND="compute")):
        key = node.tags.get(tag), node.tags["PASS"], node.tags["MB"]
        members[key].append(node.id)
        if homes.setdefault(key, node.meshes[0][0]) != node.meshes[0][0]:
            return None
    owner = {id: key for key, ids in members.items() for id in ids}
    sources = {key: {owner[each]: 0 for id in ids for each in needs[id] if owner[each] != key}
               for key, ids in members.items()}  # fmt: skip
    try:
        numbers = {key: at for at, key in enumerate(TopologicalSorter(sources).static_order())}
    except CycleError:
        return None
    microbatches = {value: at for at, value in enumerate(graph.values("MB"))}
    stages: dict[Hashable, int] = {}
    tasks, selectors, sizes = [], [], defaultdict(list)
    for key, at in numbers.items():
        (value, pass_, microbatch), ids = key, members[key]
        stage = stages.setdefault((value, homes[key]), len(stages))
        task = Task(stage, devices.index(homes[key]), str(pass_), microbatches[microbatch])
        for id in ids:
            within = [0.0]
            for each, delay in needs[id].items():
                if (source := numbers[owner[each]]) == at:
                    within.append(delay)
                else:
                    task.needs[source] = max(task.needs.get(source, 0.0), delay)
            task.seconds += seconds[id] + max(within)
        sizes[stage, pass_].append(sum(grows[id] for id in ids))
        own = where(PASS=pass_, MB=microbatch, **({} if value is None else {tag: value}))
        selectors.append(own - where(tag) if value is None else own)
        tasks.append(task)
    # The batch of the next microbatch blurs single measurements. What a stage takes, it gives back.
    usual = {key: median(each) for key, each in sizes.items()}
    for stage, pass_ in usual:
        if pass_ in ("B", "BW"):
            usual[stage, pass_] = -usual[stage, "F"] - usual.get((stage, "BI"), 0.0)
    for task in tasks:
        has_backward = (task.stage, "B") in usual or (task.stage, "BI") in usual
        task.grows = usual[task.stage, task.pass_] * has_backward
    return tasks, selectors
