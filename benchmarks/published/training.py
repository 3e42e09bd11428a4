"""A published run, how it was trained, and what Piper predicts for it."""

import csv
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import piper
from piper.costs import Cluster, Costs, Roofline
from piper.graph import Graph


class Run(NamedTuple):
    """One row of a source."""

    settings: Hashable
    """With a method `training()`."""
    seconds: float
    tokens: int
    """Of a step, for each GPU."""
    table: str
    """The line of the report that it counts in."""
    job: Hashable
    """Runs are ranked against those of the same job."""
    is_fitted: bool
    peak_bytes: float | None = None


def rows_of(path):
    with path.open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


class Synchronising(Roofline):
    """For trainers whose host waits for the GPU after it receives from another stage."""

    def _platform(self):
        platform = super()._platform()
        return replace(
            platform, stops_host=lambda op: op.node.kind == "transfer" or platform.stops_host(op)
        )


@dataclass
class Training:
    """A run in Piper's terms."""

    graph: Graph
    strategy: Callable[[int], piper.Directive]
    """For a number of microbatches."""
    microbatches: int
    period: int
    """The microbatches after which its pipeline is full, and each as many more take equally long."""
    cluster: Cluster
    costs: Callable[..., Costs] = Roofline
    """Takes the cluster, and constants by name."""
    attention_speed: float = 1.0
    """Of its attention kernel, beside the one that the constants are for."""
    network_speeds: Mapping[int, float] = field(default_factory=dict)
    """As its authors measured them apart."""
    extra_bytes: int = 0
    """What the trainer holds on a device, and Piper would not."""

    @property
    def amends_presets(self):
        return self.attention_speed != 1 or bool(self.network_speeds)

    def amended_costs(self, **constants):
        usual = Roofline(self.cluster, **constants).attention_efficiency
        constants["attention_efficiency"] = usual * self.attention_speed
        return self.costs(replace(self.cluster, network_speeds=self.network_speeds), **constants)

    @cached_property
    def plans(self):
        """By their microbatches: the run's own plan, or two shorter ones that it follows from."""
        period = max(2, self.period)
        counts = (period, 2 * period) if self.microbatches > 3 * period else (self.microbatches,)
        costs = self.amended_costs()
        return {count: piper.compile(self.graph, self.strategy(count), costs) for count in counts}

    def seconds(self, costs):
        times = {count: piper.simulate(plan, costs).step_time for count, plan in self.plans.items()}
        if self.microbatches in times:
            return times[self.microbatches]
        (few, short), (more, long) = times.items()
        return long + (long - short) / (more - few) * (self.microbatches - more)

    def peak_bytes(self):
        """Up to the last backward pass. Megatron then reduces and updates in place, unlike Piper."""
        timeline = piper.simulate(self.plans[max(self.plans)], self.amended_costs())
        peaks = []
        for device, memory in timeline.memory.items():
            last = max(e.end for e in timeline.events_on(device) if e.tags["KIND"] == "compute")
            peaks.append(memory.total[memory.times < last].max())
        return int(max(peaks)) + self.extra_bytes
