"""The first step of a draft: an order for all tasks but the weight gradients."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Mapping

from piper.schedules.auto_schedule.task_graph import TaskGraph


class ListScheduler:
    """An event loop in which each device, whenever it is free, starts the best task that is ready.

    Args:
        graph: The tasks.
        in_flight: For each stage, the most microbatches between their forward and backward passes.
        forward_first: Whether a forward pass is better than a backward pass, or the reverse.
        leaves_time_for_bw: Whether a device rests after each BI for as long as its BW takes.
    """

    def __init__(
        self,
        graph: TaskGraph,
        in_flight: Mapping[int, int],
        forward_first: bool,
        leaves_time_for_bw: bool = False,
    ) -> None:
        tasks = graph.tasks
        self._graph, self._tasks = graph, tasks
        self._forward_first, self._leaves_time_for_bw = forward_first, leaves_time_for_bw
        self._missing = [len(task.needs) for task in tasks]
        self._arrival = [0.0] * len(tasks)
        self._queues: dict[int, dict[tuple[int, str], deque[int]]] = defaultdict(dict)
        """By device, stage and direction: the tasks still to start, in the order of microbatches."""
        for number in sorted(range(len(tasks)), key=lambda number: tasks[number].microbatch):
            task = tasks[number]
            if task.pass_ != "BW":
                queues = self._queues[task.device]
                queues.setdefault((task.stage, task.direction), deque()).append(number)
        trained = {task.stage for task in tasks if task.pass_ != "F"}
        self._vacancies = {s: bound if s in trained else math.inf for s, bound in in_flight.items()}
        """By stage: how many more microbatches it may take in."""
        self._free = dict.fromkeys(self._queues, 0.0)
        self._wakeups = [(0.0, device) for device in sorted(self._queues)]

    def run(self) -> list[int]:
        """The tasks, in the order of their starts."""
        sequence = []
        while self._wakeups:
            now, device = heapq.heappop(self._wakeups)
            if now >= self._free[device] and (ready := self._ready(device, now)):
                sequence.append(min(ready, key=self._priority))
                self._start(sequence[-1], now)
        return sequence

    def _ready(self, device: int, now: float) -> list[int]:
        """The first task of each queue, if its inputs have arrived and its stage has room."""
        return [
            queue[0]
            for (stage, direction), queue in self._queues[device].items()
            if queue and not self._missing[queue[0]] and self._arrival[queue[0]] <= now
            if direction == "backward" or self._vacancies[stage]
        ]

    def _priority(self, number: int) -> tuple[bool, int, int]:
        """Lower is better."""
        task = self._tasks[number]
        is_preferred = (task.pass_ == "F") == self._forward_first
        return not is_preferred, task.microbatch, number

    def _start(self, number: int, now: float) -> None:
        task = self._tasks[number]
        self._queues[task.device][task.stage, task.direction].popleft()
        self._vacancies[task.stage] += -1 if task.pass_ == "F" else 1
        end = self._free[task.device] = now + task.seconds
        if self._leaves_time_for_bw and number in self._graph.weight_gradient:
            self._free[task.device] += self._tasks[self._graph.weight_gradient[number]].seconds
        heapq.heappush(self._wakeups, (self._free[task.device], task.device))
        for follower, delay in self._graph.followers[number]:
            self._deliver(follower, end + delay)

    def _deliver(self, number: int, time: float) -> None:
        """One of a task's inputs arrives at `time`. With the last, its device is woken."""
        self._missing[number] -= 1
        self._arrival[number] = max(self._arrival[number], time)
        if not self._missing[number]:
            heapq.heappush(self._wakeups, (self._arrival[number], self._tasks[number].device))
