"""`auto`: a schedule for the graph, the costs and the memory at hand."""

import math
from typing import Literal, NamedTuple

import piper
from piper import Directive, Graph, Timeline, directive, where
from piper.errors import PiperError, StrategyError
from piper.schedules.auto_schedule.gap_filling import Draft
from piper.schedules.auto_schedule.heuristic import drafts, lower_bound
from piper.schedules.auto_schedule.task_graph import TaskGraph, task_graph
from piper.schedules.classic import gpipe, interleaved, layer_major, one_f_one_b
from piper.schedules.dual import dualpipe, dualpipe_v
from piper.schedules.pipeline import meeting_place, microbatches_of, work_across_microbatches
from piper.schedules.zero_bubbles import zero_bubble, zero_bubble_h2, zero_bubble_v
from piper.util import printing

_SMALL = 1000
"""Up to so many nodes, simulating is cheap enough to let it choose among several drafts."""


class _Trial(NamedTuple):
    """An ordered graph, with its prediction. `seconds` is the objective."""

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
    """Searches for the fastest order of a graph that is already placed and split into microbatches.

    It takes any placement, with uneven stages and branches, and is never predicted to be slower than a
    built-in schedule that fits. The result is not proven to be the best. See `docs/search.md`.

    Args:
        costs: The cost model by which orders are simulated. Give `piper.compile` the same.
        memory_limit: The bytes that each device has. If no order fits, a `StrategyError` names the
            smallest peak found. By default there is no limit.
        objective: "step" lowers `Timeline.step_time`, and "span" lowers `Timeline.span_bubble`.

    Example:
        >>> import piper
        >>> costs = piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> for schedule in ("one_f_one_b", piper.schedules.auto(costs)):
        ...     strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        ...     print(piper.simulate(piper.compile(piper.synthetic(4), strategy, costs), costs).step_time)
        33.0
        27.0
    """
    if objective not in ("step", "span"):
        raise StrategyError(f"objective is 'step' or 'span', not {objective!r}.")
    limit = math.inf if memory_limit is None else memory_limit
    if isinstance(limit, bool) or not isinstance(limit, int | float) or not limit > 0:
        raise StrategyError(f"memory_limit is a number of bytes above 0, not {memory_limit!r}.")
    microbatches_of(graph)
    if meeting := work_across_microbatches(graph):
        raise StrategyError(
            f"The microbatches meet in {meeting_place(meeting)}, so all forward passes come "
            "before the first backward pass, and there is no order to find.\nUse gpipe()."
        )
    contest = _Contest(graph, costs, limit, objective)
    fused = contest.learn(one_f_one_b(), graph)
    split = contest.learn(zero_bubble(), graph.split_backward(where()))
    for schedule in (zero_bubble_h2, zero_bubble_v, dualpipe_v, dualpipe):
        contest.enter(schedule())
    contest.enter_drafts(split)
    if contest.could_gain(fused):
        for schedule in (gpipe, interleaved, layer_major):
            contest.enter(schedule())
        contest.enter_drafts(fused)
    if contest.best is None:
        raise StrategyError(
            f"No order fits memory_limit={printing.size(limit)}: the smallest peak found is "
            f"{printing.size(contest.smallest_peak)}.\nUse recompute(...), smaller microbatches, more "
            "stages or a higher ZeRO level."
        )
    return contest.best.graph


class _Contest:
    """Simulates built-in schedules and drafts, and keeps the fastest that fits."""

    def __init__(self, graph: Graph, costs: "piper.costs.Costs", limit: float, objective: str):
        self._graph, self._costs, self._limit, self._objective = graph, costs, limit, objective
        self.best: _Trial | None = None
        self.smallest_peak = math.inf

    def _judge(self, graph: Graph) -> _Trial:
        timeline = piper.simulate(piper.compile(graph, costs=self._costs), self._costs)
        seconds = timeline.step_time
        if self._objective == "span" and timeline.span_bubble < 1:
            seconds *= (1 - timeline.bubble) / (1 - timeline.span_bubble)
        trial = _Trial(graph, timeline, seconds, max(timeline.peak_memory.values()))
        self.smallest_peak = min(self.smallest_peak, trial.peak)
        is_faster = self.best is None or seconds < self.best.seconds * (1 - 1e-9)
        if is_faster and trial.peak <= self._limit:
            self.best = trial
        return trial

    def enter(self, schedule: Directive) -> _Trial | None:
        """Tries a schedule. None if the placement, or an earlier order, rules it out."""
        try:
            return self._judge(schedule(self._graph))
        except PiperError:
            return None

    def learn(self, schedule: Directive, unordered: Graph) -> TaskGraph:
        """Tries a schedule, or failing that no order at all, and reads the tasks off its timeline."""
        trial = self.enter(schedule) or self._judge(unordered)
        return task_graph(self._graph, trial.graph, trial.timeline)

    def could_gain(self, graph: TaskGraph) -> bool:
        """Whether some order of these tasks might beat the best so far."""
        if self.best is None or len(self.best.graph.nodes) <= _SMALL:
            return True
        # The bound holds for a span only if one device has both the first task and the last.
        sources = {task.device for task in graph.tasks if not task.needs}
        needed = {need for task in graph.tasks for need in task.needs}
        sinks = {task.device for number, task in enumerate(graph.tasks) if number not in needed}
        is_bound = self._objective == "step" or (len(sources) == 1 and sources == sinks)
        return not is_bound or lower_bound(graph) < self.best.seconds

    def enter_drafts(self, graph: TaskGraph) -> None:
        """Tries the best drafts. If one needs more memory than the model said, drafts again in less."""
        other_bytes = list(graph.other_bytes)
        for _ in range(4):
            observed = self._try_drafts(graph, [self._limit - other for other in other_bytes])
            if observed is None:
                return
            corrected = list(map(max, other_bytes, observed))
            if corrected == other_bytes:
                return
            other_bytes = corrected

    def _try_drafts(self, graph: TaskGraph, room: list[float]) -> list[float] | None:
        """Stops at a draft that does not fit, and returns each device's bytes beyond its tasks'."""
        count = 4 if len(graph.tagged.nodes) <= _SMALL else 1
        for draft in self._ranked_drafts(graph, room)[:count]:
            trial = self._enter_draft(graph, draft)
            if trial is None:
                break
            if trial.peak > self._limit:
                peaks = trial.timeline.peak_memory
                return [peaks[d] - held for d, held in zip(graph.devices, draft.held, strict=True)]
            if math.isclose(trial.timeline.step_time, draft.step):
                break  # the model is exact, and so the rest are worse
        return None

    def _ranked_drafts(self, graph: TaskGraph, room: list[float]) -> list[Draft]:
        def rank(draft: Draft) -> tuple[float, ...]:
            excess = max(0.0, *(held - limit for held, limit in zip(draft.held, room, strict=True)))
            step, span = (float(f"{seconds:.9g}") for seconds in (draft.step, draft.span))
            times = (step, span) if self._objective == "step" else (span, step)
            return excess, *times, max(draft.held)

        by_rank = {rank(draft): draft for draft in drafts(graph, room)}
        return [by_rank[key] for key in sorted(by_rank)]

    def _enter_draft(self, graph: TaskGraph, draft: Draft) -> _Trial | None:
        """None if it contradicts an order that the graph already had."""
        ordered = graph.tagged
        try:
            for order in filter(None, draft.orders):
                ordered = ordered.order(*(graph.tasks[number].selector for number in order))
            return self._judge(ordered)
        except StrategyError:
            return None
