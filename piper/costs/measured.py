"""Costs that a run has measured."""

import hashlib
import math
import os
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

from piper.costs.base import Cost, Costs, Pricing
from piper.costs.estimated import estimate, kernels_run_by, weight_bytes
from piper.costs.hosts import Hosts
from piper.costs.symmetry import Site
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.regions import KernelInfo
from piper.kernel_model.regions import Target
from piper.util import printing


class LinearFit(NamedTuple):
    """A straight line through the times of a small and a large message between two devices."""

    latency: float
    seconds_per_byte: float
    launch: float
    """The host's time to start one."""
    launch_per_byte: float
    core: float
    """The share of a core that moving the bytes takes on each side."""
    load: float
    """The share of the link that one takes: below 1 if the other direction has room beside it."""


class Timing(NamedTuple):
    seconds: float
    estimate: float
    """What its operation counts would suggest."""


class Handover(NamedTuple):
    """What a kernel pays for sharded weights, which are torch's, if its framework is another."""

    taking: float = 0.0
    """Seconds for each weight, and for each accumulator."""
    returning: float = 0.0
    """For each accumulator's new sum."""
    returning_per_byte: float = 0.0


def handing_over(graph: Graph, by_part: Sequence[Handover]) -> Callable[[Node], float]:
    """The seconds of each pass or update that go to that."""
    flow, weights = ir_of(graph).dag.flow, ir_of(graph).model.weights
    lent = {
        name: (array.accumulator.nbytes, bucket)
        for bucket in flow.buckets
        if bucket.pieces > 1
        for name, array in bucket.layout.arrays.items()
    }

    def seconds(node: Node) -> float:
        action, total = flow.actions[node.id], 0.0
        for name in (name for name in node.weights if by_part and name in lent):
            own, (nbytes, bucket) = by_part[weights[name].part], lent[name]
            returning = own.taking + own.returning + nbytes * own.returning_per_byte
            if node.region is not None:
                total += own.taking * (node.tags["PASS"] != "BW")
                total += returning * (name in action.gradients)
            elif bucket.trained and not action.writes:  # the device updates its own shard
                total += (own.taking + returning) / bucket.layout.ways
        return total

    return seconds


def model_of(graph: Graph) -> str:
    """Equal for graphs of one model, however they are cut."""
    weights = [
        (name, str(w.array), w.trainable) for name, w in sorted(ir_of(graph).model.weights.items())
    ]
    return hashlib.sha1(repr(weights).encode()).hexdigest()


def family_of(graph: Graph, node: Node) -> str:
    """Equal for the regions of one layer, whatever the size of their microbatch."""
    assert node.region is not None
    region = ir_of(graph).trace.regions[node.region]
    return f"{region.part} {region.tags}"


@dataclass(frozen=True, repr=False)
class Measured(Costs):
    """Kernel and link times from `run.calibrate()`. They serve any plan of the same model.

    A kernel that was not timed, because its microbatch has another size, it is cut among devices, or its
    backward is split or recomputed another way, is scaled from its layer's by their operation counts.
    """

    hardware: Mapping[str, Any]
    """What they were measured on."""
    _model: str
    _kernels: Mapping[str, float]
    """Seconds, by pass and the kernels' key."""
    _families: Mapping[str, Timing]
    """Of each layer's forward and of its backward."""
    _update_seconds_per_byte: Sequence[float]
    """Of the last round, which changes the weights, and of one before it."""
    _dispatch: float
    """The host's seconds around each kernel."""
    _unevenness: float
    """The relative standard deviation of the workers' pace within a step."""
    _links: Mapping[str, LinearFit]
    """Within a host, by kind of communication."""
    _handovers: Sequence[Handover]
    """By part. The kernels' own times are without them."""
    _jitter: float
    """The relative standard deviation of one kernel's time within a step."""
    _network: Mapping[str, LinearFit] = field(default_factory=dict)
    """As `_links`, between two hosts. It is empty if the run had only one."""
    _hosts: Sequence[Sequence[int]] = ()
    """The run's devices, by host."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes them as JSON."""
        from piper.costs import serialize

        return serialize.save(self, path)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Measured":
        """Reads what `save` wrote. It needs neither the hardware nor a run."""
        from piper.costs import serialize

        return serialize.load(path)

    @property
    def _host_computes(self) -> bool:
        return bool(self.hardware["device"] == "cpu")

    @property
    def _target(self) -> Target:
        return "traced" if self._host_computes else "fused"

    @property
    def _sms(self) -> int | None:
        return self.hardware["sms"]  # type: ignore[no-any-return]

    @property
    def _topology(self) -> Hosts | None:
        return Hosts(self._hosts) if len(self._hosts) > 1 else None

    def _kernel(self, family: str, kernels: KernelInfo, pass_: str) -> float:
        def rough(name: str) -> float:
            return estimate(kernels.footprint.effort(name))

        timed = {
            name: self._kernels.get(f"{name} {kernels.key}") for name in (pass_, "B", "BI", "BW")
        }
        if seconds := timed[pass_]:
            return seconds
        if pass_ != "F" and (whole := timed["B"] or (timed["BI"] or 0) + (timed["BW"] or 0)):
            return whole * (1 if pass_ == "B" else rough(pass_) / (rough("BI") + rough("BW")))
        if not (like := self._families.get(f"{pass_[0]} {family}")):
            raise PiperError(
                "These costs were measured on a model with other tags.\nCalibrate a run of this one."
            )
        return like.seconds / like.estimate * rough(pass_) if like.estimate else like.seconds

    def _unlimited(self, graph: Graph) -> Pricing:
        if model_of(graph) != self._model:
            raise PiperError(
                "These costs were measured on another model.\nCalibrate a run of this one."
            )
        work, known = ir_of(graph).strategy, dict[object, float]()
        handover = handing_over(graph, self._handovers)
        # CPU workers are taken to share one host, with as many threads each as were measured.
        share = self.hardware["threads"] / self.hardware["cores"] if self._host_computes else 0.0
        crowding = share * sum(map(len, work.meshes))
        pace, hosts = self._pace(graph), self._topology
        if not hosts and sum(map(len, work.meshes)) > (self.hardware.get("gpus") or math.inf) > 1:
            warnings.warn(
                f"These costs were measured on one host with {self.hardware['gpus']} GPUs, and the "
                "plan needs more. Its links between hosts are priced as if they lay within one. "
                "Calibrate a run on two hosts, or use Roofline.",
                stacklevel=2,
            )

        def price(node: Node, site: Site) -> Cost:
            if node.communicates:
                crosses = hosts and any(map(hosts.crosses, site.groups))
                lines = self._network if crosses else self._links
                return self._communication(graph, node, lines, stealing=crowding >= 1)
            if node.region is None:
                changes = not ir_of(graph).dag.actions[node.id].writes
                last, earlier = self._update_seconds_per_byte
                rate = last if changes else earlier
                seconds = weight_bytes(graph, node) * rate + handover(node)
            else:
                if (key := (node.region, node.keeps, pass_ := str(node.tags["PASS"]))) not in known:
                    alone = self._kernel(family_of(graph, node), kernels_run_by(graph, node), pass_)
                    known[key] = alone + handover(node)
                seconds = known[key] * pace
            loads = (("cores", share * len(site.groups)),) if crowding > 1 else ()
            return Cost(seconds + self._dispatch, loads=loads)

        return price

    def _pace(self, graph: Graph) -> float:
        """All go at that of the slowest. The more often replicas meet, the less evens out between."""
        kinds = Counter(node.kind for node in graph.nodes if node.microbatch is not None)
        meetings = kinds.total() - kinds["compute"] - kinds["transfer"]
        often = min(1.0, meetings / kinds["compute"])
        passing = math.sqrt(often * max(0.0, self._jitter**2 - self._unevenness**2))
        sizes = [len(mesh) for mesh in ir_of(graph).strategy.meshes]
        return 1 + math.hypot(self._unevenness * _most(sum(sizes)), passing * _most(sizes[0]))

    def _communication(
        self, graph: Graph, node: Node, lines: Mapping[str, LinearFit], stealing: bool
    ) -> Cost:
        if not (line := lines.get(node.kind)):
            raise PiperError(
                "These costs were measured on one device, so they know nothing of links.\n"
                "Calibrate a run on two devices or more."
            )
        if node.kind == "transfer":
            moved, latency, steps = float(node.nbytes), line.latency, 0.0
        else:
            # In a ring, each of n members moves (n - 1) / n of something. The line is for n = 2.
            members = len(ir_of(graph).dag.actions[node.id].groups[0])
            moved = node.nbytes * 2 * (members - 1) / members
            latency, steps = 0.0, line.latency * (members - 1)
        busy = (moving := moved * line.seconds_per_byte) + steps
        link = frozenset(node.meshes), lines is self._network
        loads = ((link, line.load * moving / busy),) if moving else ()
        launch = line.launch + moved * line.launch_per_byte
        if stealing:  # with no core to spare, all that moving the bytes takes is lost to compute
            launch = max(launch, line.core * (busy + latency) / self.hardware["threads"])
        return Cost(busy, latency, launch, loads)

    def __repr__(self) -> str:
        links = {**self._links, **{f"{k} between hosts": v for k, v in self._network.items()}}
        parts = [f"{printing.count(len(self._kernels), 'kernel')} on {self.hardware['name']}"] + [
            f"{kind} {printing.duration(link.latency)} + "
            f"{printing.duration(link.seconds_per_byte * 2**20)}/MiB"
            for kind, link in links.items()
        ]
        return f"<Measured costs: {'; '.join(parts)}>"


def _most(draws: int) -> float:
    """Blom's estimate of the largest of so many standard normal draws."""
    return NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))
