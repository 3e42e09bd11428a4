"""Finds when each vertex of an event graph starts and ends, as they slow one another down."""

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
    """Returns when each vertex starts, and when each ends."""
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
    """The cost of each vertex: a node's run, or the delay of its launch or its arrival."""
    last_node, last_site, cost = None, None, _FREE  # a node's vertices come together
    for _, role, node, site in vertices:
        if node is None or site is None:
            yield _FREE
            continue
        if node is not last_node or site is not last_site:
            last_node, last_site, cost = node, site, price(node, site)
            if not (seconds := cost.seconds + cost.launch) < LARGEST_AMOUNT:
                raise PiperError(
                    f"By these costs, {node.id} takes {seconds:.3g} seconds.\n"
                    "Check their speeds and times."
                )
        yield cost if role == "run" else Cost(cost.latency if role == "arrive" else cost.launch)


class _Contention:
    """The event loop for shared resources. A vertex's rate changes whenever a rival starts or ends."""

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
        for index, vertex in enumerate(self.vertices):
            for need in vertex.needs:
                followers[need].append(index)
        ready = [index for index, count in enumerate(missing) if not count]
        while ready or self.due:
            if ready:
                index = ready.pop()
                self.starts[index] = self.ends[index] = self.now
                if self.costs[index].busy:
                    self.start(index)
                    continue
            else:
                end, index = heapq.heappop(self.due)
                runs = self.vertices[index].role == "run"
                if runs and (index not in self.rates or end != self.ends[index]):
                    continue
                self.now = end
                if runs:
                    del self.rates[index]
                    self.adjust(self.occupy(index, starting=False))
            for follower in followers[index]:
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
        return self.starts, self.ends

    def start(self, index: int) -> None:
        if self.vertices[index].role != "run":  # a mere delay
            self.ends[index] = self.now + self.costs[index].busy
            heapq.heappush(self.due, (self.ends[index], index))
            return
        rivals = self.occupy(index, starting=True)
        self.rates[index] = rate = self.rate(index)
        self.ends[index] = self.now + self.costs[index].busy / rate
        heapq.heappush(self.due, (self.ends[index], index))
        self.adjust(rivals)

    def occupy(self, index: int, starting: bool) -> set[int]:
        """Takes or gives back what a vertex uses, and returns those that it thereby affects."""
        (_, _, node, site), cost = self.vertices[index], self.costs[index]
        rivals: set[int] = set()
        claims = [(self.users[resource], load) for resource, load in cost.loads]
        for users, _ in claims:
            rivals.update(users)
        if node and site:
            if not node.communicates:
                self.computing[site.classes[0]] = index
            elif cost.share:
                claims += [(self.takers[each], cost.share) for each in site.classes]
                rivals.update(self.computing.get(each, index) for each in site.classes)
        for users, load in claims:
            if starting:
                users[index] = load
            else:
                del users[index]
        rivals.discard(index)
        return rivals

    def rate(self, index: int) -> float:
        site, cost, rate = self.vertices[index].site, self.costs[index], 1.0
        for resource, _ in cost.loads:
            rate = min(rate, 1 / max(1.0, sum(self.users[resource].values())))
        if site and self.computing.get(site.classes[0]) == index:
            left = max(LEAST_COMPUTE, 1 - sum(self.takers[site.classes[0]].values()))
            rate *= min(1.0, left / (1 - cost.share))
        return rate

    def adjust(self, rivals: set[int]) -> None:
        for index in rivals:
            if index in self.rates and (rate := self.rate(index)) != self.rates[index]:
                self.ends[index] = (
                    self.now + (self.ends[index] - self.now) * self.rates[index] / rate
                )
                self.rates[index] = rate
                heapq.heappush(self.due, (self.ends[index], index))
