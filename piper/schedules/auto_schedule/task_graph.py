"""A step as `auto` sees it: tasks, each one pass of one stage over one microbatch."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from statistics import median
from typing import NamedTuple

import numpy as np

from piper import Event, Graph, Memory, Selector, Timeline, where
from piper.errors import StrategyError


@dataclass(slots=True)
class Task:
    """One pass of one stage over one microbatch."""

    stage: int
    """Microbatches that take different routes have different stages."""
    device: int
    """The number of its list of devices."""
    pass_: str
    microbatch: int
    selector: Selector
    seconds: float = 0.0
    grows: float = 0.0
    """How many more bytes its device holds after it than before."""
    needs: dict[int, float] = field(default_factory=dict)
    """The tasks whose results it uses, and how long those take to arrive."""

    @property
    def direction(self) -> str:
        return "forward" if self.pass_ == "F" else "backward"


@dataclass(frozen=True)
class TaskGraph:
    """The tasks of one step, which go by their numbers, and the memory that lies outside them."""

    tagged: Graph
    """The graph with the tags that the tasks' selectors go by."""
    tasks: Sequence[Task]
    """Each comes after all that it needs."""
    devices: Sequence[int]
    """The first of each list."""
    other_bytes: Sequence[float]
    """By list: the bytes at its peak that no task accounts for."""

    @cached_property
    def followers(self) -> list[list[tuple[int, float]]]:
        """For each task: those but BW that use its results, and how long these take to arrive."""
        followers: list[list[tuple[int, float]]] = [[] for _ in self.tasks]
        for number, task in enumerate(self.tasks):
            if task.pass_ != "BW":
                for need, delay in task.needs.items():
                    followers[need].append((number, delay))
        return followers

    @cached_property
    def forwards(self) -> dict[int, list[Task]]:
        """Each stage's forward passes."""
        forwards: dict[int, list[Task]] = defaultdict(list)
        for task in self.tasks:
            if task.pass_ == "F":
                forwards[task.stage].append(task)
        return forwards

    @cached_property
    def weight_gradient(self) -> dict[int, int]:
        """For each BI: its BW."""
        numbers = {(t.stage, t.microbatch, t.pass_): number for number, t in enumerate(self.tasks)}
        return {
            numbers[stage, microbatch, "BI"]: number
            for (stage, microbatch, pass_), number in numbers.items()
            if pass_ == "BW"
        }


class _Kernels(NamedTuple):
    """What a timeline tells of the nodes of compute, by their ids."""

    seconds: Mapping[str, float]
    grows: Mapping[str, float]
    needs: Mapping[str, Mapping[str, float]]


class _Key(NamedTuple):
    """The tags that the nodes of one task share."""

    stage: int | str | None
    pass_: int | str
    microbatch: int | str


def task_graph(graph: Graph, compiled: Graph, timeline: Timeline) -> TaskGraph:
    """The tasks of `graph`, learnt from its `timeline` under any order, whose DAG is `compiled`."""
    devices = sorted({node.meshes[0][0] for node in compiled.nodes})
    seconds: dict[str, float] = defaultdict(float)
    grows: dict[str, float] = {}
    other_bytes = []
    for device in devices:
        events, memory = timeline.events_on(device), timeline.memory[device]
        for event in events:
            seconds[event.node] = max(seconds[event.node], event.duration)
        levels = _activations_after(events, memory)
        grows.update(zip(levels, np.diff([0, *levels.values()]).tolist(), strict=True))
        other_bytes.append(memory.peak - max(levels.values()))
    kernels = _Kernels(seconds, grows, _needs(compiled, seconds))
    if any(node.tags.get("PASS") == "BI" for node in compiled.nodes):
        graph = graph.split_backward(where())
    for tagged, tag in _stagings(graph):
        if tasks := _tasks(tagged, tag, devices, kernels):
            return TaskGraph(tagged, tasks, devices, other_bytes)
    raise StrategyError(
        "No tag divides the work into stages that are each on one list of devices.\n"
        "Put stages(n, over=...) before this directive, or tag the work as it is placed."
    )


def _activations_after(events: Sequence[Event], memory: Memory) -> dict[str, float]:
    """For each kernel of a device, in order: the fewest bytes of activations until the next."""
    kernels = [event for event in events if event.tags["KIND"] == "compute"]
    held, times = memory.categories["activations"], memory.times
    firsts = np.searchsorted(times, [event.end for event in kernels], "left") - 1
    lasts = np.searchsorted(times, [*(event.start for event in kernels[1:]), np.inf], "right")
    return {
        kernel.node: float(held[max(0, first) : last].min())
        for kernel, first, last in zip(kernels, firsts, lasts, strict=True)
    }


def _needs(graph: Graph, seconds: Mapping[str, float]) -> dict[str, dict[str, float]]:
    """For each kernel: those whose results it uses, and the time of the communication in between."""
    sources: dict[str, list[str]] = defaultdict(list)
    for source, target, kind in graph.edges:
        if kind == "data":
            sources[target].append(source)
    kernels = {node.id for node in graph.nodes if node.kind == "compute"}

    def kernels_before(id: str) -> dict[str, float]:
        delays: dict[str, float] = {}
        for source in sources[id]:
            if source in kernels:
                delays.setdefault(source, 0.0)
                continue
            for kernel, delay in kernels_before(source).items():
                delays[kernel] = max(delays.get(kernel, 0.0), delay + seconds[source])
        return delays

    return {id: kernels_before(id) for id in kernels}


def _stagings(graph: Graph) -> Iterator[tuple[Graph, str]]:
    """Tags that might be the stages. Work without one joins its neighbour, or is a stage of its own."""
    first = graph.select(where(MB=graph.values("MB")[0], PASS="F", KIND="compute"))
    tags = dict.fromkeys(tag for node in first for tag in node.tags.without("KIND", "PASS", "MB"))
    if "PP" not in tags:
        yield graph, "PP"
    for tag in sorted(tags, key=lambda tag: (tag != "PP", len(graph.values(tag)))):
        yield graph.spread_tag(tag), tag
        yield graph, tag


def _tasks(graph: Graph, tag: str, devices: Sequence[int], kernels: _Kernels) -> list[Task] | None:
    """The tasks if each value of `tag` is a stage.

    None if one is on two lists of devices, or its work waits for work that needs it.
    """
    members: dict[_Key, list[str]] = defaultdict(list)
    device_of: dict[_Key, int] = {}
    for node in graph.select(where(KIND="compute")):
        key = _Key(node.tags.get(tag), node.tags["PASS"], node.tags["MB"])
        members[key].append(node.id)
        device = node.meshes[0][0]
        if device_of.setdefault(key, device) != device:
            return None
    keys = _in_order_of_data(members, kernels)
    if keys is None:
        return None
    number_of = {id: number for number, key in enumerate(keys) for id in members[key]}
    microbatches = {value: number for number, value in enumerate(graph.values("MB"))}
    stages: dict[Hashable, int] = {}
    tasks = []
    for number, key in enumerate(keys):
        stage = stages.setdefault((key.stage, device_of[key]), len(stages))
        device, microbatch = devices.index(device_of[key]), microbatches[key.microbatch]
        task = Task(stage, device, str(key.pass_), microbatch, _selector(key, tag))
        for id in members[key]:
            own_communication = 0.0
            for need, delay in kernels.needs[id].items():
                source = number_of[need]
                if source == number:
                    own_communication = max(own_communication, delay)
                else:
                    task.needs[source] = max(task.needs.get(source, 0.0), delay)
            task.seconds += kernels.seconds[id] + own_communication
        task.grows = sum(kernels.grows[id] for id in members[key])
        tasks.append(task)
    _even_out_memory(tasks)
    return tasks


def _in_order_of_data(
    members: Mapping[_Key, Sequence[str]], kernels: _Kernels
) -> list[_Key] | None:
    """The keys, each after those that it needs. None if they need one another."""
    key_of = {id: key for key, ids in members.items() for id in ids}
    sorter: TopologicalSorter[_Key] = TopologicalSorter()
    for key, ids in members.items():
        sources = dict.fromkeys(key_of[need] for id in ids for need in kernels.needs[id])
        sorter.add(key, *(source for source in sources if source != key))
    try:
        return list(sorter.static_order())
    except CycleError:
        return None


def _selector(key: _Key, tag: str) -> Selector:
    if key.stage is None:
        return where(PASS=key.pass_, MB=key.microbatch) - where(tag)
    return where(PASS=key.pass_, MB=key.microbatch, **{tag: key.stage})


def _even_out_memory(tasks: Sequence[Task]) -> None:
    """Gives all microbatches the median of `grows`, and has each stage give back what it takes.

    The batch of the next microbatch blurs single measurements.
    """
    measured: dict[tuple[int, str], list[float]] = defaultdict(list)
    for task in tasks:
        measured[task.stage, task.pass_].append(task.grows)
    usual = {key: median(sizes) for key, sizes in measured.items()}
    trained = {task.stage for task in tasks if task.pass_ != "F"}
    for task in tasks:
        if task.stage not in trained:
            task.grows = 0.0
        elif task.pass_ in ("B", "BW"):
            task.grows = -usual[task.stage, "F"] - usual.get((task.stage, "BI"), 0.0)
        else:
            task.grows = usual[task.stage, task.pass_]
