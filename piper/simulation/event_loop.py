"""Finds when each vertex of a network starts and ends, as they slow one another down."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from piper.costs.base import Cost, Pricing
from piper.errors import PiperError
from piper.simulation.event_graph import Vertex
from piper.util.limits import LARGEST_AMOUNT

LEAST_COMPUTE = 0.1
"""The share of a device that is left to compute, however much communication there is."""

_FREE = Cost(0.0)


def schedule(vertices: Sequence[Vertex], price: Pricing) -> tuple[list[float], list[float]]:
    """The starts and the ends."""
    costs = list(_costs(vertices, price))
    if any(cost.loads or cost.share for cost in costs):
        return _Contention(vertices, costs).run()
    starts: list[float] = []
    ends: list[float] = []
    for vertex, cost in zip(vertices, costs, strict=True):
        starts.append(max(map(ends.__getitem__, vertex.needs), default=0.0))
        ends.append(starts[-1] + cost.busy)
    return starts, ends


def _costs(vertices: Sequence[Vertex], price: Pricing) -> Iterator[Cost]:
    priced: tuple[object, object, Cost] = None, None, _FREE  # a node's vertices come together
    for _, role, node, site in vertices:
        if node is None or site is None:
            yield _FREE
            continue
        if priced[0] is not node or priced[1] is not site:
            priced = node, site, price(node, site)
            if not (seconds := priced[2].seconds + priced[2].launch) < LARGEST_AMOUNT:
                raise PiperError(
                    f"By these costs, {node.id} takes {seconds:.3g} seconds.\n"
                    "Check their speeds and times."
                )
        cost = priced[2]
        yield cost if role == "run" else Cost(cost.latency if role == "arrive" else cost.launch)


class _Contention:
    """Each vertex advances at a rate that changes whenever a rival starts or ends."""

    def __init__(self, vertices: Sequence[Vertex], costs: Sequence[Cost]) -> None:
        self.vertices, self.costs, self.now = vertices, costs, 0.0
        self.starts, self.ends = [0.0] * len(vertices), [0.0] * len(vertices)
        self.rates: dict[int, float] = {}
        """Of the vertices under way, whose `ends` are those that their rates would give."""
        self.due: list[tuple[float, int]] = []
        self.users: dict[Hashable, dict[int, float]] = defaultdict(dict)
        self.takers: dict[int, dict[int, float]] = defaultdict(dict)
        """By class of device: the communication that takes some of its compute."""
        self.computing: dict[int, int] = {}

    def run(self) -> tuple[list[float], list[float]]:
        missing = [len(vertex.needs) for vertex in self.vertices]
        followers: list[list[int]] = [[] for _ in missing]
        for at, vertex in enumerate(self.vertices):
            for need in vertex.needs:
                followers[need].append(at)
        ready = [at for at, count in enumerate(missing) if not count]
        while ready or self.due:
            if ready:
                at = ready.pop()
                self.starts[at] = self.ends[at] = self.now
                if self.costs[at].busy:
                    self.start(at)
                    continue
            else:
                end, at = heapq.heappop(self.due)
                runs = self.vertices[at].role == "run"
                if runs and (at not in self.rates or end != self.ends[at]):
                    continue
                self.now = end
                if runs:
                    del self.rates[at]
                    self.adjust(self.occupy(at, starting=False))
            for follower in followers[at]:
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
        return self.starts, self.ends

    def start(self, at: int) -> None:
        if self.vertices[at].role != "run":  # a mere delay
            self.ends[at] = self.now + self.costs[at].busy
            heapq.heappush(self.due, (self.ends[at], at))
            return
        rivals = self.occupy(at, starting=True)
        self.rates[at] = rate = self.rate(at)
        self.ends[at] = self.now + self.costs[at].busy / rate
        heapq.heappush(self.due, (self.ends[at], at))
        self.adjust(rivals)

    def occupy(self, at: int, starting: bool) -> set[int]:
        """Takes or gives back what a vertex uses, and returns those that it thereby affects."""
        (_, _, node, site), cost = self.vertices[at], self.costs[at]
        rivals: set[int] = set()
        claims = [(self.users[resource], load) for resource, load in cost.loads]
        for users, _ in claims:
            rivals.update(users)
        if node and site:
            if not node.communicates:
                self.computing[site.classes[0]] = at
            elif cost.share:
                claims += [(self.takers[each], cost.share) for each in site.classes]
                rivals.update(self.computing.get(each, at) for each in site.classes)
        for users, load in claims:
            if starting:
                users[at] = load
            else:
                del users[at]
        rivals.discard(at)
        return rivals

    def rate(self, at: int) -> float:
        site, cost, rate = self.vertices[at].site, self.costs[at], 1.0
        for resource, _ in cost.loads:
            rate = min(rate, 1 / max(1.0, sum(self.users[resource].values())))
        if site and self.computing.get(site.classes[0]) == at:
            left = max(LEAST_COMPUTE, 1 - sum(self.takers[site.classes[0]].values()))
            rate *= min(1.0, left / (1 - cost.share))
        return rate

    def adjust(self, rivals: set[int]) -> None:
        for at in rivals:
            if at in self.rates and (rate := self.rate(at)) != self.rates[at]:
                self.ends[at] = self.now + (self.ends[at] - self.now) * self.rates[at] / rate
                self.rates[at] = rate
                heapq.heappush(self.due, (self.ends[at], at))
