"""Drafts orders for tasks, on a model that takes milliseconds where the simulator takes seconds.

A draft has two steps. Forward passes and input gradients are on each other's way, so they are ordered
first, with a bound on the microbatches that each stage has in flight. Weight gradients are on nobody's,
and are then put into the gaps.
"""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from piper.schedules.auto_schedule.task_graph import Task


class Draft(NamedTuple):
    step: float
    span: float
    held: Sequence[float]
    """By device: the most bytes that its tasks hold."""
    orders: Sequence[Sequence[int]]
    ends: Sequence[float]
    """Of each task but BW."""


class Drafter:
    def __init__(self, tasks: Sequence[Task], room: Sequence[float]) -> None:
        """`room` is each device's bytes for its tasks."""
        self._tasks, self._room = tasks, room
        self._followers: list[list[tuple[int, float]]] = [[] for _ in tasks]
        self._forward: dict[int, list[Task]] = defaultdict(list)
        self._deferred: dict[int, int] = {}
        """By BI: its BW."""
        halves = {(t.stage, t.microbatch): at for at, t in enumerate(tasks) if t.pass_ == "BI"}
        for at, task in enumerate(tasks):
            if task.pass_ == "F":
                self._forward[task.stage].append(task)
            if task.pass_ == "BW":
                self._deferred[halves[task.stage, task.microbatch]] = at
            else:
                for need, delay in task.needs.items():
                    self._followers[need].append((at, delay))

    def drafts(self) -> Iterator[Draft]:
        seen: set[object] = set()
        for leads in self._leads():
            for forward_first, spaced in ((True, False), (False, False), (True, True)):
                if spaced and not self._deferred:
                    continue
                sequence = self._sequence(leads, forward_first, spaced)
                by_device = tuple(sorted(sequence, key=lambda at: self._tasks[at].device))
                if by_device not in seen:
                    seen.add(by_device)
                    yield from self._filled(sequence)

    def least(self) -> float:
        """No order takes less: a device waits for its first task, does all, and others end after it."""
        tasks = self._tasks
        heads, tails = self._earliest(), [0.0] * len(tasks)
        for at in reversed(range(len(tasks))):
            after = (delay + tasks[to].seconds + tails[to] for to, delay in self._followers[at])
            tails[at] = max(after, default=0.0)
        own: dict[int, list[int]] = defaultdict(list)
        for at, task in enumerate(tasks):
            own[task.device].append(at)
        return max(
            min(heads[at] for at in each)
            + sum(tasks[at].seconds for at in each)
            + min(tails[at] for at in each)
            for each in own.values()
        )

    def _earliest(self) -> list[float]:
        starts: list[float] = []
        for task in self._tasks:
            ends = (
                starts[at] + self._tasks[at].seconds + delay for at, delay in task.needs.items()
            )
            starts.append(max(ends, default=0.0))
        return starts

    def _leads(self) -> Iterator[dict[int, int]]:
        """How many microbatches each stage may have in flight: those that cover its wait for the
        first gradient, at the pace of its device's forward passes or of all its work."""
        tasks, starts = self._tasks, self._earliest()
        first = {
            (t.stage, t.pass_ == "F"): starts[at] for at, t in enumerate(tasks) if t.pass_ != "BW"
        }
        paces: dict[tuple[int, bool], float] = defaultdict(float)
        for task in tasks:
            share = task.seconds / len(self._forward[task.stage])
            paces[task.device, True] += share * (task.pass_ == "F")
            paces[task.device, False] += share
        slowest = max(paces.values())
        seen: list[dict[int, int]] = []
        for forward, more in ((True, 0), (True, 1), (False, 1), (False, 2), (True, math.inf)):
            leads = {}
            for stage, own in self._forward.items():
                wait = first.get((stage, False), math.inf) - first[stage, True]
                pace = paces[own[0].device, True] if forward else slowest
                wanted = (wait / pace if pace else math.inf) + more + 1e-9
                leads[stage] = max(1, int(min(len(own), wanted)))
            if (leads := self._within_room(leads)) not in seen:
                seen.append(leads)
                yield leads

    def _within_room(self, leads: dict[int, int]) -> dict[int, int]:
        """Takes from the stage that has the most left of what it wanted."""
        fitted = dict(leads)
        for device, room in enumerate(self._room):
            sizes = {s: own[0].grows for s, own in self._forward.items() if own[0].device == device}
            while sum(fitted[stage] * size for stage, size in sizes.items()) > room:
                if not (spare := [s for s in sizes if fitted[s] > 1 and sizes[s] > 0]):
                    break
                fitted[max(spare, key=lambda stage: (fitted[stage] - 1) / leads[stage])] -= 1
        return fitted

    def _sequence(self, leads: dict[int, int], forward_first: bool, spaced: bool) -> list[int]:
        """All tasks but BW, by their start. With `spaced`, each BI leaves time for its BW."""
        tasks, sequence = self._tasks, []
        missing, arrival = [len(task.needs) for task in tasks], [0.0] * len(tasks)
        queues: dict[tuple[int, bool], deque[int]] = defaultdict(deque)
        for at in sorted(range(len(tasks)), key=lambda at: tasks[at].microbatch):
            if tasks[at].pass_ != "BW":
                queues[tasks[at].stage, tasks[at].pass_ == "F"].append(at)
        own: dict[int, list[tuple[int, bool]]] = defaultdict(list)
        for stage, forward in sorted(queues, key=lambda key: key[1] != forward_first):
            own[self._forward[stage][0].device].append((stage, forward))
        left = {
            stage: lead if (stage, False) in queues else len(tasks) for stage, lead in leads.items()
        }
        free, wakings = [0.0] * len(self._room), [(0.0, device) for device in sorted(own)]
        while wakings:
            now, device = heapq.heappop(wakings)
            if now < free[device]:
                continue
            ready = [
                (forward != forward_first, tasks[at].microbatch, at)
                for stage, forward in own[device]
                if (queue := queues[stage, forward]) and not missing[at := queue[0]]
                if arrival[at] <= now and (left[stage] or not forward)
            ]
            if not ready:
                continue
            task = tasks[at := min(ready)[2]]
            sequence.append(queues[task.stage, task.pass_ == "F"].popleft())
            left[task.stage] -= 1 if task.pass_ == "F" else -1
            end = free[device] = now + task.seconds
            free[device] += (
                tasks[self._deferred[at]].seconds if spaced and at in self._deferred else 0
            )
            heapq.heappush(wakings, (free[device], device))
            for follower, delay in self._followers[at]:
                missing[follower] -= 1
                arrival[follower] = max(arrival[follower], end + delay)
                if not missing[follower]:
                    heapq.heappush(wakings, (arrival[follower], tasks[follower].device))
        return sequence

    def _filled(self, sequence: Sequence[int]) -> Iterator[Draft]:
        """The more idle time each device puts up with, the less it delays the others."""
        yield (patient := self._fill(sequence, math.inf))
        if self._deferred:
            longest = max(self._tasks[at].seconds for at in self._deferred.values())
            work = sum(task.seconds for task in self._tasks) / len(self._room)
            for patience in (0.0, longest, (patient.span - work) / 2):
                yield self._fill(sequence, patience)
            yield self._fill(sequence, math.inf, self._latest(sequence, patient.ends))

    def _latest(self, sequence: Sequence[int], ends: Sequence[float]) -> list[float]:
        """How late each task can start, if the last of each device is still to end as in `ends`."""
        latest, following = [0.0] * len(ends), dict[int, float]()
        for at in reversed(sequence):
            task = self._tasks[at]
            end = following.get(task.device, ends[at])
            for follower, delay in self._followers[at]:
                end = min(end, latest[follower] - delay)
            latest[at] = following[task.device] = end - task.seconds
        return latest

    def _fill(
        self, sequence: Sequence[int], patience: float, latest: Sequence[float] = ()
    ) -> Draft:
        """A BW runs when memory runs out, and in a gap: if it fits, if it ends by the `latest` start
        of the next task, or once its device has been idle for `patience` seconds."""
        tasks, count, deferred = self._tasks, len(self._room), self._deferred
        orders: list[list[int]] = [[] for _ in range(count)]
        waiting: list[deque[int]] = [deque() for _ in range(count)]
        free, idle, held, most, began = ([0.0] * count for _ in range(5))
        ends = [0.0] * len(tasks)
        for at in sequence:
            task = tasks[at]
            device, ready = task.device, 0.0
            for need, delay in task.needs.items():
                if ends[need] + delay > ready:
                    ready = ends[need] + delay
            order, queue, now = orders[device], waiting[device], free[device]
            while queue and (
                ready - now >= tasks[queue[0]].seconds
                or (latest and now < ready and now + tasks[queue[0]].seconds <= latest[at])
                or (ready > now and idle[device] + ready - now > patience)
                or held[device] + task.grows > self._room[device]
            ):
                order.append(filler := queue.popleft())
                now, held[device] = now + tasks[filler].seconds, held[device] + tasks[filler].grows
            if not order:
                began[device] = now = ready
            elif ready > now:
                idle[device], now = idle[device] + ready - now, ready
            order.append(at)
            ends[at] = free[device] = now + task.seconds
            held[device] += task.grows
            most[device] = max(most[device], held[device])
            if at in deferred:
                queue.append(deferred[at])
        for device, queue in enumerate(waiting):
            orders[device] += queue
            free[device] += sum(tasks[at].seconds for at in queue)
        return Draft(
            max(free), max(b - a for a, b in zip(began, free, strict=True)), most, orders, ends
        )
