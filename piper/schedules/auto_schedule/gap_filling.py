"""The second step of a draft: the weight gradients go into the gaps between the other tasks."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from piper.schedules.auto_schedule.task_graph import TaskGraph


class Draft(NamedTuple):
    """An order of the tasks for each device, and what the model predicts of it."""

    step: float
    """The seconds until the last device has finished."""
    span: float
    """The most seconds between one device's first task and the end of its last."""
    held: Sequence[float]
    """By device: the most bytes that its tasks hold."""
    orders: Sequence[Sequence[int]]
    ends: Sequence[float]
    """Of each task but BW."""


@dataclass(slots=True)
class _Device:
    """One device, as far as its order has been made."""

    room: float
    order: list[int] = field(default_factory=list)
    deferred: deque[int] = field(default_factory=deque)
    """The BW tasks whose BI has run."""
    began: float = 0.0
    now: float = 0.0
    idle: float = 0.0
    held: float = 0.0
    most_held: float = 0.0


class GapFiller:
    """Goes through a sequence of the other tasks, and runs deferred BW tasks ahead of each.

    Args:
        graph: The tasks.
        room: The bytes that each device has for its tasks.
        patience: The idle seconds after which a device fills even gaps that are too short.
        latest_starts: For each task, a time up to which a BW may delay it.
    """

    def __init__(
        self,
        graph: TaskGraph,
        room: Sequence[float],
        patience: float = math.inf,
        latest_starts: Sequence[float] = (),
    ) -> None:
        self._tasks, self._weight_gradient = graph.tasks, graph.weight_gradient
        self._patience, self._latest_starts = patience, latest_starts
        self._devices = [_Device(limit) for limit in room]
        self._ends = [0.0] * len(graph.tasks)

    def run(self, sequence: Sequence[int]) -> Draft:
        tasks, devices = self._tasks, self._devices
        for number in sequence:
            device, ready = devices[tasks[number].device], self._arrival(number)
            while device.deferred and self._should_fill(device, number, ready):
                self._append(device, device.deferred.popleft())
            self._run_when_ready(device, number, ready)
        for device in devices:
            device.order += device.deferred
            device.now += sum(tasks[number].seconds for number in device.deferred)
        return Draft(
            step=max(device.now for device in devices),
            span=max(device.now - device.began for device in devices),
            held=[device.most_held for device in devices],
            orders=[device.order for device in devices],
            ends=self._ends,
        )

    def _arrival(self, number: int) -> float:
        """When the last of a task's inputs has arrived."""
        arrival = 0.0
        for need, delay in self._tasks[number].needs.items():
            arrival = max(arrival, self._ends[need] + delay)
        return arrival

    def _should_fill(self, device: _Device, number: int, ready: float) -> bool:
        """Whether the oldest deferred BW runs ahead of a task whose inputs arrive at `ready`."""
        now, seconds = device.now, self._tasks[device.deferred[0]].seconds
        fits_the_gap = ready - now >= seconds
        if fits_the_gap or device.held + self._tasks[number].grows > device.room:
            return True
        if ready <= now:
            return False
        if self._latest_starts and now + seconds <= self._latest_starts[number]:
            return True
        return device.idle + ready - now > self._patience

    def _run_when_ready(self, device: _Device, number: int, ready: float) -> None:
        if not device.order:
            device.began = device.now = ready
        elif ready > device.now:
            device.idle, device.now = device.idle + ready - device.now, ready
        self._append(device, number)
        self._ends[number] = device.now
        device.most_held = max(device.most_held, device.held)
        if number in self._weight_gradient:
            device.deferred.append(self._weight_gradient[number])

    def _append(self, device: _Device, number: int) -> None:
        device.order.append(number)
        device.now += self._tasks[number].seconds
        device.held += self._tasks[number].grows
