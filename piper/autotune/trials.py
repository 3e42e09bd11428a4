"""Compiles and simulates the strategies of a search, and keeps the results and the clock."""

import math
import time
import warnings
from collections import Counter
from typing import Any

import numpy as np

import piper
from piper import Directive, Graph
from piper.autotune.results import Candidate, Candidates
from piper.autotune.space import Point
from piper.costs import Costs
from piper.errors import PiperError, StrategyError
from piper.util import printing
from piper.util.progress import working
from piper.util.source_info import warn

_BAR_WIDTH = 20
_TOLERANCE = 1.01
"""A strategy is ruled out if it cannot be so many times as fast as the best."""
_USUAL_PACE = 10_000.0, 1.5
"""Some nodes, and the seconds that they take. A search goes by that until it has timed its own."""
_CHEAP, _RELUCTANCE = 0.1, 0.15
"""An effort of more than this share of all the time is shunned, by this power of its excess."""


class Trials:
    """The strategies that one search has simulated, refused or ruled out so far."""

    def __init__(
        self, graph: Graph, devices: int | None, costs: Costs, limit: float, seconds: float
    ) -> None:
        self._graph, self._devices, self.costs = graph, devices, costs
        self.limit, self._seconds, self._start = limit, seconds, time.monotonic()
        self.host_limit = costs.host_memory or math.inf
        self.best = math.inf
        """The least step time of those that fit."""
        self.simulating = self.longest = 0.0
        """The seconds that all trials have taken, and that the longest has."""
        self._simulated_nodes, self._simulated_for = _USUAL_PACE
        self.candidates: list[Candidate] = []
        self.refused: list[tuple[str, str]] = []
        self.ruled_out = 0
        self._warnings: dict[Candidate, list[str]] = {}

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._start

    @property
    def to_beat(self) -> float:
        """The step time that a strategy must be able to reach, to be worth a simulation."""
        return self.best / _TOLERANCE

    def has_time(self, needed: float = 0.0) -> bool:
        return self.elapsed + needed < self._seconds

    def can_afford(self, needed: float) -> bool:
        """Until something fits, no time is too long."""
        return self.best == math.inf or self.has_time(needed)

    def seconds_for(self, nodes: Any) -> Any:
        """How long it is likely to take to compile and simulate so many nodes."""
        return nodes * self._simulated_for / self._simulated_nodes

    def reluctance(self, effort: Any) -> Any:
        """How many times as fast a strategy must look to be worth an `effort` of so many seconds."""
        return np.maximum(1, effort / (self._seconds * _CHEAP)) ** _RELUCTANCE

    def fullness(self, on_device: Any, on_host: Any) -> Any:
        """The share that is used of the fuller of the two memories, for one strategy or an array."""
        return np.maximum(on_device / self.limit, on_host / self.host_limit)

    def fits(self, candidate: Candidate) -> bool:
        on_host = candidate.timeline.peak_host_memory
        return candidate.peak_memory <= self.limit and on_host <= self.host_limit

    def attempt(
        self, name: str, strategy: Directive, point: Point | None = None, nodes: float = 0
    ) -> Candidate | None:
        """Simulates a strategy, of about so many `nodes` if that is known. None if it is refused."""
        began = time.monotonic()
        try:
            with working(self.status()), warnings.catch_warnings(record=True) as said:
                warnings.simplefilter("always", UserWarning)
                candidate = self._simulate(name, strategy, point)
        except PiperError as error:
            self.refused.append((name, str(error)))
            return None
        finally:
            self.simulating += time.monotonic() - began
            self.longest = max(self.longest, time.monotonic() - began)
        if nodes:
            self._simulated_nodes += nodes
            self._simulated_for += time.monotonic() - began
        if self.fits(candidate):
            self.best = min(self.best, candidate.step_time)
        self.candidates.append(candidate)
        self._warnings[candidate] = [str(w.message) for w in said if w.category is UserWarning]
        return candidate

    def _simulate(self, name: str, strategy: Directive, point: Point | None) -> Candidate:
        plan = piper.compile(self._graph, strategy, self.costs)
        if self._devices and len(plan.devices) > self._devices:
            raise StrategyError(f"It uses {len(plan.devices)} devices, not {self._devices}.")
        timeline = piper.simulate(plan, self.costs)
        step_time = _mean_step_time(plan, timeline, self.costs)
        peak = max(timeline.peak_memory.values())
        return Candidate(name, strategy, timeline, step_time, peak, point)

    def status(self) -> str:
        filled = min(_BAR_WIDTH, int(self.elapsed / self._seconds * _BAR_WIDTH))
        status = f"[{'#' * filled:{_BAR_WIDTH}}] {len(self.candidates)} simulated"
        return f"{status}, best {printing.duration(self.best)}" if self.best < math.inf else status

    def results(self, finished: bool) -> Candidates:
        """Raises if nothing fits. Of all warnings, it gives those of the fastest strategy."""
        if not self.candidates:
            name, why = self.refused[0] if self.refused else ("strategies", "It is empty.")
            raise StrategyError(f"No strategy compiled. For {name}:\n{why}")
        by_size = sorted(self.candidates, key=lambda each: each.peak_memory)
        fitting = list(filter(self.fits, self.candidates))
        if not fitting:
            tried = printing.count(len(by_size) + self.ruled_out, "strategy", "strategies")
            smallest, limits = by_size[0], printing.size(self.limit)
            if smallest.peak_memory <= self.limit:
                limits += f" and {printing.size(self.host_limit)} on the host"
            raise StrategyError(
                f"None of {tried} fits in {limits}. The smallest peak is "
                f"{printing.size(smallest.peak_memory)}, of {smallest.name}.\n"
                f"Use more devices or a smaller batch{'' if finished else ', or allow more seconds'}."
            )
        # Of those that are as fast, the first found has the fewest options.
        fitting.sort(key=lambda each: float(f"{each.step_time:.6g}"))
        for message in dict.fromkeys(self._warnings[fitting[0]]):
            warn(message)
        limit = None if self.limit == math.inf else self.limit
        too_large = [each for each in by_size if not self.fits(each)]
        return Candidates(fitting, too_large, self.refused, limit, finished, self.ruled_out)


def _mean_step_time(plan: piper.Plan, timeline: piper.Timeline, costs: Costs) -> float:
    """Over the steps in which periodic rules are due, and those between. `timeline` has them all."""
    period = math.lcm(*(node.every for node in plan.graph.nodes if node.every))
    if period == 1:
        return timeline.step_time
    numbers = range(1, min(period, 10**5) + 1)
    # The same rules are due in steps whose numbers have the same divisor in common with the period.
    alike = Counter(math.gcd(number, period) for number in numbers)
    seconds = (
        piper.simulate(plan.at_step(n), costs).step_time * count for n, count in alike.items()
    )
    return sum(seconds) / len(numbers)
