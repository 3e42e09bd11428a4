"""Drafts orders for tasks, on a model that takes milliseconds where the simulator takes seconds.

A draft has two steps. Forward passes and input gradients wait for one another, so `ListScheduler`
orders them first, with a bound on the microbatches that each stage has in flight. Nothing waits for
a weight gradient, so `GapFiller` then puts those into the gaps. Tasks go by their numbers.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from piper.schedules.auto_schedule.gap_filling import Draft, GapFiller
from piper.schedules.auto_schedule.list_scheduling import ListScheduler
from piper.schedules.auto_schedule.task_graph import TaskGraph


def drafts(graph: TaskGraph, room: Sequence[float]) -> Iterator[Draft]:
    """Orders that are worth comparing. `room` is the bytes that each device has for its tasks."""
    policies = [{"forward_first": True}, {"forward_first": False}]
    if graph.weight_gradient:
        policies.append({"forward_first": True, "leaves_time_for_bw": True})
    seen: set[tuple[int, ...]] = set()
    for in_flight in _in_flight_bounds(graph, room):
        for policy in policies:
            sequence = ListScheduler(graph, in_flight, **policy).run()
            by_device = tuple(sorted(sequence, key=lambda number: graph.tasks[number].device))
            if by_device not in seen:
                seen.add(by_device)
                yield from _fillings(graph, room, sequence)


def lower_bound(graph: TaskGraph) -> float:
    """Seconds that no order beats: a device waits for its first task, does all, and others follow."""
    tasks = graph.tasks
    before, after = _earliest_starts(graph), [0.0] * len(tasks)
    for number in reversed(range(len(tasks))):
        paths = (delay + tasks[to].seconds + after[to] for to, delay in graph.followers[number])
        after[number] = max(paths, default=0.0)
    by_device: dict[int, list[int]] = defaultdict(list)
    for number, task in enumerate(tasks):
        by_device[task.device].append(number)
    return max(
        min(before[number] for number in numbers)
        + sum(tasks[number].seconds for number in numbers)
        + min(after[number] for number in numbers)
        for numbers in by_device.values()
    )


def _earliest_starts(graph: TaskGraph) -> list[float]:
    """When each task could start if it had a device to itself."""
    tasks = graph.tasks
    starts: list[float] = []
    for task in tasks:
        ends = (starts[need] + tasks[need].seconds + delay for need, delay in task.needs.items())
        starts.append(max(ends, default=0.0))
    return starts


def _in_flight_bounds(graph: TaskGraph, room: Sequence[float]) -> Iterator[dict[int, int]]:
    """Choices of how many microbatches each stage may have in flight.

    A stage wants those that cover its wait for the first gradient, at the pace of its device's
    forward passes or at that of the busiest device's whole work, and perhaps a few more.
    """
    forward_start: dict[int, float] = {}
    backward_start: dict[int, float] = {}
    forward_pace: dict[int, float] = defaultdict(float)
    whole_pace: dict[int, float] = defaultdict(float)
    for task, start in zip(graph.tasks, _earliest_starts(graph), strict=True):
        share = task.seconds / len(graph.forwards[task.stage])
        whole_pace[task.device] += share
        if task.pass_ == "F":
            forward_pace[task.device] += share
            forward_start[task.stage] = start
        elif task.pass_ != "BW":
            backward_start[task.stage] = start
    slowest = dict.fromkeys(whole_pace, max(whole_pace.values()))

    seen: list[dict[int, int]] = []
    choices = (forward_pace, 0), (forward_pace, 1), (slowest, 1), (slowest, 2), (slowest, math.inf)
    for paces, extra in choices:
        wanted = {}
        for stage, forwards in graph.forwards.items():
            wait = backward_start.get(stage, math.inf) - forward_start[stage]
            pace = paces[forwards[0].device]
            covering = wait / pace if pace else math.inf
            wanted[stage] = max(1, int(min(len(forwards), covering + extra + 1e-9)))
        bounds = _within_room(graph, room, wanted)
        if bounds not in seen:
            seen.append(bounds)
            yield bounds


def _within_room(graph: TaskGraph, room: Sequence[float], wanted: dict[int, int]) -> dict[int, int]:
    """`wanted`, lowered until it fits. Each cut hits the stage with the most left of what it wanted."""
    bounds = dict(wanted)
    for device, limit in enumerate(room):
        sizes = {
            s: tasks[0].grows for s, tasks in graph.forwards.items() if tasks[0].device == device
        }
        while sum(bounds[stage] * size for stage, size in sizes.items()) > limit:
            spare = [stage for stage, size in sizes.items() if bounds[stage] > 1 and size > 0]
            if not spare:
                break
            bounds[max(spare, key=lambda stage: (bounds[stage] - 1) / wanted[stage])] -= 1
    return bounds


def _fillings(graph: TaskGraph, room: Sequence[float], sequence: Sequence[int]) -> Iterator[Draft]:
    """Ways to add the BW tasks. The more idle time a device puts up with, the less it delays others."""
    patient = GapFiller(graph, room).run(sequence)
    yield patient
    if not graph.weight_gradient:
        return
    longest = max(graph.tasks[number].seconds for number in graph.weight_gradient.values())
    mean_work = sum(task.seconds for task in graph.tasks) / len(room)
    for patience in (0.0, longest, (patient.span - mean_work) / 2):
        yield GapFiller(graph, room, patience).run(sequence)
    latest = _latest_starts(graph, sequence, patient.ends)
    yield GapFiller(graph, room, latest_starts=latest).run(sequence)


def _latest_starts(graph: TaskGraph, sequence: Sequence[int], ends: Sequence[float]) -> list[float]:
    """How late each task can start, if the last of each device is still to end as in `ends`."""
    latest = [0.0] * len(ends)
    next_start: dict[int, float] = {}
    for number in reversed(sequence):
        task = graph.tasks[number]
        end = next_start.get(task.device, ends[number])
        for follower, delay in graph.followers[number]:
            end = min(end, latest[follower] - delay)
        latest[number] = next_start[task.device] = end - task.seconds
    return latest
