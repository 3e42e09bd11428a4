"""`auto`: a schedule for the graph, the costs and the memory at hand."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

import piper
from piper import Directive, Graph, Timeline, directive, where
from piper.errors import PiperError, StrategyError
from piper.schedules.auto_schedule.heuristic import Draft, Drafter
from piper.schedules.auto_schedule.task_graph import Tasks, tasks_of
from piper.schedules.classic import gpipe, interleaved, layer_major, one_f_one_b
from piper.schedules.dual import dualpipe, dualpipe_v
from piper.schedules.zero_bubbles import zero_bubble, zero_bubble_h2, zero_bubble_v
from piper.util import printing

_SMALL = 1000
"""Up to so many nodes, simulating is cheap enough to let it choose among several drafts."""


class _Trial(NamedTuple):
    graph: Graph
    timeline: Timeline
    seconds: float
    peak: int


@directive
def auto(
    graph: Graph,
    costs: "piper.costs.Costs",
    memory_limit: float | None = None,
    objective: Literal["step", "span"] = "step",
) -> Graph:
    """The fastest order that it finds within `memory_limit` bytes on each device.

    It takes any placement, with uneven stages and branches, and is never predicted to be slower than a
    built-in schedule that fits. Give `compile` the same costs.

    Args:
        graph: Placed, and split into microbatches.
        costs: As for `simulate`.
        memory_limit: As for `compile`.
        objective: "step" for `step_time`, or "span" for `span_bubble`.
    """
    if objective not in ("step", "span"):
        raise StrategyError(f"objective is 'step' or 'span', not {objective!r}.")
    limit = math.inf if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit > 0:
        raise StrategyError(f"memory_limit is a number of bytes above 0, not {memory_limit!r}.")
    if not graph.values("MB"):
        raise StrategyError("No node has the tag MB yet.\nPut split(n) before this directive.")
    contest = _Contest(graph, costs, limit, objective)
    fused = contest.learn(one_f_one_b(), graph)
    split = contest.learn(zero_bubble(), graph.split_backward(where()))
    for schedule in (zero_bubble_h2, zero_bubble_v, dualpipe_v, dualpipe):
        contest.enter(schedule())
    contest.draft(split)
    if contest.could_gain(fused):
        for schedule in (gpipe, interleaved, layer_major):
            contest.enter(schedule())
        contest.draft(fused)
    if contest.best is None:
        raise StrategyError(
            f"No order fits memory_limit={printing.size(limit)}: the smallest peak found is "
            f"{printing.size(contest.smallest)}.\nUse recompute(...), smaller microbatches, more "
            "stages or a higher ZeRO level."
        )
    return contest.best.graph


class _Contest:
    """Whatever the drafts promise, the simulator decides."""

    def __init__(self, graph: Graph, costs: "piper.costs.Costs", limit: float, objective: str):
        self._graph, self._costs, self._limit, self._objective = graph, costs, limit, objective
        self.best: _Trial | None = None
        self.smallest = math.inf

    def _judge(self, graph: Graph) -> _Trial:
        timeline = piper.simulate(piper.compile(graph, costs=self._costs), self._costs)
        seconds = timeline.step_time
        if self._objective == "span" and timeline.span_bubble < 1:
            seconds *= (1 - timeline.bubble) / (1 - timeline.span_bubble)
        trial = _Trial(graph, timeline, seconds, max(timeline.peak_memory.values()))
        self.smallest = min(self.smallest, trial.peak)
        if trial.peak <= self._limit and (
            not self.best or seconds < self.best.seconds * (1 - 1e-9)
        ):
            self.best = trial
        return trial

    def enter(self, schedule: Directive) -> _Trial | None:
        """None if the placement, or an earlier order, rules it out."""
        try:
            return self._judge(schedule(self._graph))
        except PiperError:
            return None

    def learn(self, schedule: Directive, unordered: Graph) -> Tasks:
        trial = self.enter(schedule) or self._judge(unordered)
        return tasks_of(self._graph, trial.graph, trial.timeline)

    def could_gain(self, tasks: Tasks) -> bool:
        if self.best is None or len(self.best.graph.nodes) <= _SMALL:
            return True
        # That bounds a span only if one device has both the first task and the last.
        sources = {task.device for task in tasks.tasks if not task.needs}
        needed = {need for task in tasks.tasks for need in task.needs}
        sinks = {task.device for at, task in enumerate(tasks.tasks) if at not in needed}
        is_bound = self._objective == "step" or (len(sources) == 1 and sources == sinks)
        return not is_bound or Drafter(tasks.tasks, ()).least() < self.best.seconds

    def draft(self, tasks: Tasks) -> None:
        """What a draft holds beyond the model's account is taken from the room of the next."""
        base, wanted = list(tasks.base), 4 if len(tasks.graph.nodes) <= _SMALL else 1
        for _ in range(4):
            drafts = self._drafts(tasks, [self._limit - each for each in base])
            for draft in islice(drafts, wanted):
                if not (trial := self._ordered(tasks, draft)):
                    return
                if trial.peak > self._limit:
                    break
                if math.isclose(trial.timeline.step_time, draft.step):
                    return  # the model is exact, and so the rest are worse
            else:
                return
            peaks = (trial.timeline.peak_memory[device] for device in tasks.devices)
            found = [peak - held for peak, held in zip(peaks, draft.held, strict=True)]
            if (corrected := list(map(max, base, found))) == base:
                return
            base = corrected

    def _drafts(self, tasks: Tasks, room: list[float]) -> Iterator[Draft]:
        def rank(draft: Draft) -> tuple[float, ...]:
            excess = max(0.0, *(held - own for held, own in zip(draft.held, room, strict=True)))
            times = (draft.step, draft.span)[:: 1 if self._objective == "step" else -1]
            return excess, *(float(f"{seconds:.9g}") for seconds in times), max(draft.held)

        ranked = {rank(draft): draft for draft in Drafter(tasks.tasks, room).drafts()}
        return (ranked[key] for key in sorted(ranked))

    def _ordered(self, tasks: Tasks, draft: Draft) -> _Trial | None:
        graph = tasks.graph
        try:
            for order in filter(None, draft.orders):
                graph = graph.order(*(tasks.selectors[at] for at in order))
            return self._judge(graph)
        except StrategyError:  # it contradicts an order that the graph already had
            return None
