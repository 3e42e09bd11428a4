"""`search`: climbs from each arrangement of the devices, always on from the most promising so far."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import piper
from piper import Directive, Graph
from piper.autotune.results import Candidate, Candidates
from piper.autotune.space import Point, Space
from piper.costs.base import Costs, check_costs
from piper.errors import PiperError, StrategyError
from piper.synthetic_model import is_synthetic
from piper.util import printing
from piper.util.arguments import check_number, positive
from piper.util.limits import check_devices
from piper.util.progress import working
from piper.util.source_info import blame, origin_of

_WORTH_A_LOOK = 1.3
"""A strategy that is so many times as slow as the best has its neighbours left untried."""
_BAR = 20


def search(
    graph: Graph,
    devices: int | None = None,
    costs: Costs | None = None,
    memory_limit: float | None = None,
    *,
    seconds: float = 60.0,
    over: str = "LAYER",
    strategies: Iterable[Directive] = (),
) -> Candidates:
    """Simulates strategies for `graph`, and returns those that fit, the fastest first.

    It varies the degrees of parallelism, the stages' sizes, the schedule, the microbatches, the ZeRO level,
    recomputation, buckets and streams.

    Args:
        graph: As `capture` returns it.
        devices: How many to use. Without it, only `strategies` are tried.
        costs: As for `simulate`. Give `compile` the same.
        memory_limit: The bytes that each device has.
        seconds: It starts no simulation that is likely to end after so long, other than the first.
        over: The tag of the layers to group into stages.
        strategies: Your own, which are tried first.
    """
    with blame(origin_of("search")):
        if not isinstance(graph, Graph):
            raise StrategyError(
                f"Expected a Graph, as capture returns, not {type(graph).__name__}."
            )
        check_number("seconds", seconds)
        if memory_limit is not None:
            check_number("memory_limit, the bytes that each device has,", memory_limit)
        if not isinstance(strategies, Iterable):
            raise StrategyError("strategies is a list of directives.\nPut this one in brackets.")
        if devices is None and not strategies:
            raise StrategyError("There is nothing to try.\nGive devices=, strategies= or both.")
        if devices is not None:
            check_devices(positive(devices, "devices, the number of them,"))
            if graph.values("MB") or graph.devices() != (0,):
                raise StrategyError("This graph is already placed or split.\nGive it as captured.")
            if isinstance(costs, piper.costs.Fixed) or is_synthetic(graph):
                raise StrategyError(
                    "With Fixed costs or a synthetic graph, a smaller microbatch takes no less time, so "
                    "one microbatch would always win.\nCapture a model and use Roofline or measured "
                    "costs, or leave out devices= and give strategies=."
                )
            if over != "LAYER" and not graph.values(over):
                raise StrategyError(f"No node has the tag {over}; the graph is {graph!r}.")
        climb = _Climb(graph, devices, check_costs(costs), memory_limit, seconds)
        with working("searching"):
            finished = climb.own(strategies) and (
                not devices or climb.run(Space(graph, devices, over))
            )
        return climb.results(finished)


@dataclass
class _Foothold:
    candidate: Candidate
    moves: Iterator[Point]
    tried: int = 0


class _Climb:
    def __init__(
        self, graph: Graph, devices: int | None, costs: Costs, limit: float | None, seconds: float
    ) -> None:
        self.graph, self.devices, self.costs, self.seconds = graph, devices, costs, seconds
        self.limit, self.start = limit or math.inf, time.monotonic()
        self.traced: set[object] = set()
        self.longest = {True: 0.0, False: 0.0}
        """Of the attempts that had the model traced at a new shape, and of the others."""
        self.found: list[Candidate] = []
        self.refused: list[tuple[str, str]] = []
        self.best = math.inf

    def has_time(self, traces: bool = False) -> bool:
        return not self.found or time.monotonic() - self.start + self.longest[traces] < self.seconds

    def attempt(
        self, name: str, strategy: Directive, space: Space | None = None, traces: bool = False
    ) -> Candidate | None:
        began = time.monotonic()
        done = min(_BAR, int((began - self.start) / self.seconds * _BAR))
        status = f"[{'#' * done:{_BAR}}] {len(self.found)} tried"
        status += f", best {printing.duration(self.best)}" if self.best < math.inf else ""
        try:
            with working(status):
                plan = piper.compile(self.graph, strategy, self.costs)
                if self.devices and len(plan.devices) > self.devices:
                    raise StrategyError(f"It uses {len(plan.devices)} devices, not {self.devices}.")
                timeline = piper.simulate(plan, self.costs)
                peak = max(timeline.peak_memory.values())
        except PiperError as error:
            self.refused.append((name, str(error)))
            return None
        finally:
            self.longest[traces] = max(self.longest[traces], time.monotonic() - began)
        if space:
            space.learn(plan.graph, timeline)
        self.found.append(Candidate(name, strategy, timeline, timeline.step_time, peak))
        self.best = min(self.best, timeline.step_time if peak <= self.limit else math.inf)
        return self.found[-1]

    def own(self, strategies: Iterable[Directive]) -> bool:
        for number, strategy in enumerate(strategies):
            if not self.has_time():
                return False
            piper.chain(strategy)  # what is no directive is an error, and no mere refusal
            self.attempt(getattr(strategy, "__name__", f"strategies[{number}]"), strategy)
        return True

    def promise(self, foothold: _Foothold) -> float:
        """Lower is better. Until something fits, only memory counts."""
        candidate = foothold.candidate
        excess = max(1.0, candidate.peak_memory / self.limit)
        own = candidate.step_time * excess**0.5 if self.best < math.inf else excess
        return float(own * 1.01**foothold.tried)

    def is_due(self, start: Point) -> bool:
        """Where tracing takes much of the time, a start that needs it waits until nothing else helps."""
        is_stuck = self.best == math.inf and time.monotonic() - self.start > self.seconds / 2
        return start.shape in self.traced or self.longest[True] < self.seconds / 10 or is_stuck

    def run(self, space: Space) -> bool:
        starts, footholds, seen = deque(space.starts()), list[_Foothold](), set[str]()
        skipped = False
        while self.has_time():
            footholds = [f for f in footholds if f.candidate.step_time <= self.best * _WORTH_A_LOOK]
            if is_start := bool(starts and (not footholds or self.is_due(starts[0]))):
                point = starts.popleft()
            elif footholds:
                foothold = min(footholds, key=self.promise)
                if (move := next(foothold.moves, None)) is None:
                    footholds.remove(foothold)
                    continue
                point = move
            else:
                return not skipped
            if (name := space.name(point)) in seen:
                continue
            if not self.has_time(traces := point.shape not in self.traced):
                skipped = True
                continue
            seen.add(name)
            self.traced.add(point.shape)
            if not is_start:
                foothold.tried += 1
            if candidate := self.attempt(name, space.strategy(point), space, traces):
                moves = space.around(point, candidate.peak_memory <= self.limit)
                footholds.append(_Foothold(candidate, moves))
            elif is_start and point.microbatches > 1:  # the batch may be too small for so many
                starts.appendleft(point._replace(microbatches=point.microbatches // 2))
        return False

    def results(self, finished: bool) -> Candidates:
        if not self.found:
            name, why = self.refused[0] if self.refused else ("strategies", "It is empty.")
            raise StrategyError(f"No strategy compiled. For {name}:\n{why}")
        by_size = sorted(self.found, key=lambda each: each.peak_memory)
        if not (fitting := [each for each in self.found if each.peak_memory <= self.limit]):
            raise StrategyError(
                f"None of {printing.count(len(by_size), 'strategy', 'strategies')} fits memory_limit="
                f"{printing.size(self.limit)}. The smallest peak is "
                f"{printing.size(by_size[0].peak_memory)}, of {by_size[0].name}.\n"
                f"Use more devices or a smaller batch{'' if finished else ', or allow more seconds'}."
            )
        # Of those that are as fast, the first found has the fewest options.
        fitting.sort(key=lambda each: float(f"{each.step_time:.6g}"))
        limit = None if self.limit == math.inf else self.limit
        return Candidates(fitting, by_size[len(fitting) :], self.refused, limit, finished)
