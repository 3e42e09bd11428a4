"""The strategies of the arrangements that have been profiled, in the order in which to simulate them."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from piper.autotune.corrections import Corrections
from piper.autotune.forecast import Figures, forecast
from piper.autotune.forecast.family import Family
from piper.autotune.runners_up import RunnersUp
from piper.autotune.space import Point, Savings, Space
from piper.autotune.trials import Trials

_LEAST_GAIN = 1.002
"""A strategy that is so many times as fast as the best before it has its variations queued."""
_PATIENCE, _WORTH_VARYING = 1.03, 1.1
"""Those wait for strategies that are so many times as slow, and lapse if it is so far behind."""
_PRICE_OF_EXCESS = 20
"""In a score: 5% more memory than there is counts as e times the step time."""


class QueuedStrategy(NamedTuple):
    """A strategy whose arrangement has been profiled. A lower score is more promising."""

    score: float
    ticket: int
    point: Point
    figures: Figures
    nodes: float


def score(trials: Trials, seconds: Any, fullness: Any, effort: float) -> Any:
    """Returns the score of a strategy that takes `effort` seconds to try, or of an array of them."""
    seconds = seconds * trials.reluctance(effort)
    return np.log(seconds + 1e-30) + _PRICE_OF_EXCESS * np.maximum(0, fullness - 1)


class StrategyQueue:
    """A priority queue of strategies, whose scores each simulation corrects."""

    def __init__(self, space: Space, trials: Trials, runners_up: RunnersUp) -> None:
        self._space, self._trials, self._runners_up = space, trials, runners_up
        self._corrections = Corrections()
        self._heap: list[QueuedStrategy] = []
        self._tickets = count()
        self._tried: dict[Point, bool] = {}
        """Whether each compiled."""
        self._savings_tried: dict[Point, list[tuple[Savings, float]]] = defaultdict(list)
        """By a point without savings: those with which it was simulated, and the step times."""

    def entries_of(self, families: Iterable[Family], nodes: float) -> Iterator[QueuedStrategy]:
        """Yields the strategies of one arrangement, which has about so many `nodes` with no savings.

        Their scores are the least that they can be, until `best` looks at them.
        """
        for family in families:
            for point, figures in forecast(family):
                # ZeRO-2 adds reductions to each microbatch, ZeRO-3 gathers too, and offloading copies.
                extras = max(0, point.zero - 1) + len(point.savings.offloaded)
                least_score, ticket = math.log(figures.time + 1e-30), next(self._tickets)
                yield QueuedStrategy(least_score, ticket, point, figures, nodes * (1 + extras / 2))

    def push(self, entry: QueuedStrategy) -> None:
        heapq.heappush(self._heap, entry)

    def pop(self) -> None:
        heapq.heappop(self._heap)

    def best(self) -> QueuedStrategy | None:
        """Brings the most promising strategy to the front, and returns it."""
        while self._heap:
            entry = self._heap[0]
            if self.has_tried(entry):
                self.pop()
            elif self._is_ruled_out(entry):
                self.pop()
                self._trials.ruled_out += 1
                if self._fullness_of(entry) <= 1:
                    self._runners_up.note_slower(entry.figures.time, entry.point.arrangement)
            elif (corrected := self.score_of(entry)) > entry.score:
                heapq.heapreplace(self._heap, entry._replace(score=corrected))
            else:
                return entry
        return None

    def best_that_fits(self) -> QueuedStrategy | None:
        """Returns the most promising of those that are estimated to fit."""
        fitting = (
            entry
            for entry in self._untried()
            if not self._is_ruled_out(entry) and self._fullness_of(entry) <= 1
        )
        return min(fitting, key=self.score_of, default=None)

    def count_ruled_out(self) -> int:
        """Counts those still in the queue that no longer need a simulation."""
        return sum(map(self._is_ruled_out, self._untried()))

    def has_tried(self, entry: QueuedStrategy) -> bool:
        return entry.point in self._tried

    def is_likely_gain(self, entry: QueuedStrategy) -> bool:
        """Whether it is estimated to fit, and to beat the best."""
        corrections = self._corrections
        expected = corrections.time(entry.point, entry.figures) * min(1, corrections.common)
        return expected < self._trials.to_beat and self._fullness_of(entry) <= 1

    def score_of(self, entry: QueuedStrategy) -> float:
        seconds = self._corrections.time(entry.point, entry.figures)
        effort = self._trials.seconds_for(entry.nodes)
        return float(score(self._trials, seconds, self._fullness_of(entry), effort))

    def simulate(self, entry: QueuedStrategy) -> bool:
        """Simulates a strategy, and learns from it. Returns False if it is refused."""
        trials, point, to_beat = self._trials, entry.point, self._trials.best / _LEAST_GAIN
        if point in self._tried:
            return self._tried[point]
        strategy = self._space.strategy(point)
        candidate = trials.attempt(point.name, strategy, point, entry.nodes)
        self._tried[point] = candidate is not None
        self._corrections.learn(point, entry.figures, candidate)
        seconds = candidate.step_time if candidate else math.inf
        self._savings_tried[point._replace(savings=Savings())].append((point.savings, seconds))
        if candidate is None:
            return False
        if trials.fits(candidate):
            self._runners_up.note_shown(point.arrangement)
            if candidate.step_time < to_beat:
                self._push_variations(entry, candidate.step_time)
        return True

    def _untried(self) -> Iterator[QueuedStrategy]:
        return (entry for entry in self._heap if not self.has_tried(entry))

    def _fullness_of(self, entry: QueuedStrategy) -> float:
        return float(self._trials.fullness(*self._corrections.memory(entry.point, entry.figures)))

    def _is_ruled_out(self, entry: QueuedStrategy) -> bool:
        """By its bound, or as it has been too slow or refused with fewer savings."""
        point, to_beat = entry.point, self._trials.to_beat
        if entry.figures.time_bound > to_beat:
            return True
        tried = self._savings_tried.get(point._replace(savings=Savings()), ())
        return any(point.savings.includes(fewer) and seconds >= to_beat for fewer, seconds in tried)

    def _push_variations(self, entry: QueuedStrategy, seconds: float) -> None:
        later = self.score_of(entry) + math.log(_PATIENCE)
        figures = entry.figures._replace(time_bound=seconds / _WORTH_VARYING)
        for point in self._space.variations(entry.point):
            self.push(QueuedStrategy(later, next(self._tickets), point, figures, entry.nodes))
