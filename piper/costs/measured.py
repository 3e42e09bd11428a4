"""Costs that a run has measured."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

from piper.costs import serialize
from piper.costs.base import RULE_SHARE, BuiltInCosts, Cost, Platform, Pricing
from piper.costs.estimated import estimate
from piper.costs.hosts import Hosts, Route
from piper.costs.symmetry import Site
from piper.costs.workload import (
    is_last_round,
    kernels_run_by,
    pass_key,
    ring_of,
    rule_work,
    update_traffic,
    updated_on_host,
    weight_bytes,
)
from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.nodes import Node
from piper.ir.offloading import OFFLOAD_KINDS, is_host_copy, is_point_to_point, traffic_kind
from piper.ir.regions import KernelInfo, OpCounts
from piper.util import printing
from piper.util.source_info import warn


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
    """The measured time of a layer's pass, beside the estimate from its operation counts."""

    seconds: float
    estimate: float


class Handover(NamedTuple):
    """What a kernel pays for sharded weights, which are torch's, if its framework is another."""

    taking: float = 0.0
    """Seconds for each weight, and for each accumulator."""
    returning: float = 0.0
    """For each accumulator's new sum."""
    returning_per_byte: float = 0.0


def handing_over(graph: Graph, by_part: Sequence[Handover]) -> Callable[[Node], float]:
    """For each pass or update: the seconds spent handing sharded weights between frameworks."""
    if not by_part:
        return lambda node: 0.0
    ir = ir_of(graph)
    sharded = {
        name: (array.accumulator.nbytes, bucket)
        for bucket in ir.dag.flow.buckets
        if bucket.is_flat
        for name, array in bucket.flat.arrays.items()
    }

    def seconds(node: Node) -> float:
        total = 0.0
        for name in filter(sharded.__contains__, node.weights):
            handover = by_part[ir.model.weights[name].part]
            nbytes, bucket = sharded[name]
            returning = handover.taking + handover.returning + nbytes * handover.returning_per_byte
            if node.region is not None:
                if node.tags["PASS"] != "BW":
                    total += handover.taking
                if name in ir.dag.ops[node.id].gradients:
                    total += returning
            elif bucket.trained and is_last_round(graph, node):  # each updates its own shard
                total += (handover.taking + returning) / bucket.flat.ways
        return total

    return seconds


WITHIN_HOST = "within host"
"""Beside "offload" and "reload": a copy from the host's memory to the host's memory."""


def host_update_seconds(
    graph: Graph, node: Node, device: int, host_copies: Mapping[str, LinearFit]
) -> float:
    """The part of a GPU's round of the update that its host does, at the speed at which that copies."""
    if not updated_on_host(graph, node):
        return 0.0
    per_byte = _host_line(host_copies, WITHIN_HOST).seconds_per_byte / 2  # a copy reads and writes
    return update_traffic(graph, node, device, on_host=True) * per_byte


def _host_line(host_copies: Mapping[str, LinearFit], kind: str) -> LinearFit:
    if kind not in host_copies:
        raise PiperError(
            "These costs have no times for the link to the host, which offload uses.\n"
            "Calibrate again."
        )
    return host_copies[kind]


def model_of(graph: Graph) -> str:
    """A fingerprint of the model's weights, which no strategy changes."""
    weights = [
        (name, str(w.array), w.trainable) for name, w in sorted(ir_of(graph).model.weights.items())
    ]
    return hashlib.sha1(repr(weights).encode()).hexdigest()


def family_of(graph: Graph, node: Node) -> str:
    """A key for the layer that a node computes, whatever the size of its microbatch."""
    assert node.region is not None
    region = ir_of(graph).trace.regions[node.region]
    return f"{region.part} {region.tags}"


@dataclass(frozen=True, repr=False)
class Measured(BuiltInCosts):
    """The cost model that `Run.calibrate` returns: measured times of kernels and links.

    It serves any plan of the same model. A kernel that was not timed, because its microbatch has
    another size, it is sharded among devices, or its backward pass is split or recomputed another way,
    is scaled from its layer's by their operation counts. See `docs/prediction.md`.

    Attributes:
        hardware: A description of what the times were measured on.
    """

    hardware: Mapping[str, Any]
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
    _host_copies: Mapping[str, LinearFit] = field(default_factory=dict)
    """From a device to its host, back, and within the host."""
    _rails: float | None = None
    """How many times one pair's bandwidth a host has to the others. None if that was not timed."""

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the costs as JSON, and returns the file's path.

        Args:
            path: The file to write.

        Example:
            >>> import piper, torch
            >>> model = torch.nn.Linear(8, 8)
            >>> def loss(model, x):
            ...     return model(x).square().mean()
            >>> optimizer = torch.optim.SGD(model.parameters())
            >>> plan = piper.compile(piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer))
            >>> with piper.launch(plan, "cpu") as run:
            ...     path = run.calibrate().save("costs.json")
            >>> piper.simulate(plan, piper.costs.Measured.load(path))
            <Timeline, predicted: ... on 1 device, ...>
        """
        contents = {each.name.lstrip("_"): getattr(self, each.name) for each in fields(Measured)}
        for name in ("families", "links", "network", "host_copies"):
            contents[name] = {key: record._asdict() for key, record in contents[name].items()}
        contents["handovers"] = [handover._asdict() for handover in self._handovers]
        return serialize.write(contents, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Measured":
        """Reads what `Measured.save` wrote. It needs neither the hardware nor a run.

        Args:
            path: The file to read.
        """
        return serialize.read(path, cls._from_json)

    @classmethod
    def _from_json(cls, stored: Mapping[str, Any]) -> "Measured":
        hardware = stored["hardware"]
        at_least_one = {name: max(1, hardware[name]) for name in ("cores", "threads")}
        return cls(
            hardware | at_least_one | {"sms": hardware["sms"]},
            stored["model"],
            stored["kernels"],
            {key: Timing(**timing) for key, timing in stored["families"].items()},
            tuple(stored["update_seconds_per_byte"]),
            stored["dispatch"],
            stored["unevenness"],
            {kind: LinearFit(**line) for kind, line in stored["links"].items()},
            tuple(Handover(**handover) for handover in stored["handovers"]),
            stored["jitter"],
            {kind: LinearFit(**line) for kind, line in stored["network"].items()},
            tuple(map(tuple, stored["hosts"])),
            {kind: LinearFit(**line) for kind, line in stored["host_copies"].items()},
            None if stored["rails"] is None else max(1.0, stored["rails"]),
        )

    @property
    def _on_cpu(self) -> bool:
        return bool(self.hardware["device"] == "cpu")

    @property
    def _topology(self) -> Hosts | None:
        return Hosts(self._hosts) if len(self._hosts) > 1 else None

    def _platform(self) -> Platform:
        return Platform(
            host_computes=self._on_cpu,
            sms=self.hardware["sms"],
            target="traced" if self._on_cpu else "gpu",
            topology=self._topology,
            device_memory=self.hardware.get("memory"),
        )

    def _kernel(self, family: str, kernels: KernelInfo, pass_: str) -> float:
        """The seconds of a pass: as timed, or else scaled from the most similar one that was."""

        def rough(name: str) -> float:
            return estimate(kernels.footprint.effort(name))

        timed = {
            name: self._kernels.get(f"{name} {kernels.key}") for name in (pass_, "B", "BI", "BW")
        }
        if seconds := timed[pass_]:
            return seconds
        backward = timed["B"] or (timed["BI"] or 0) + (timed["BW"] or 0)
        if backward and pass_ == "B":
            return backward
        if backward and pass_ != "F":
            return backward * (rough(pass_) / (rough("BI") + rough("BW")))
        like = self._families.get(f"{pass_[0]} {family}")
        if not like:
            raise PiperError(
                "These costs were measured on a model with other tags.\nCalibrate a run of this one."
            )
        return like.seconds / like.estimate * rough(pass_) if like.estimate else like.seconds

    def _site_pricing(self, graph: Graph) -> Pricing:
        if model_of(graph) != self._model:
            raise PiperError(
                "These costs were measured on another model.\nCalibrate a run of this one."
            )
        devices = len(graph.devices())
        handover = handing_over(graph, self._handovers)
        # CPU workers are taken to share one host, with as many threads each as were measured.
        share = self.hardware["threads"] / self.hardware["cores"] if self._on_cpu else 0.0
        crowding = share * devices
        pace, hosts = self._pace(graph), self._topology
        known: dict[object, float] = {}
        self._warn_if_beyond_host(max(graph.devices()))

        @cache
        def slowdown(site: Site, route: Route) -> float | None:
            """None if its groups stay within their hosts."""
            if not hosts or not any(map(hosts.crosses, site.groups)):
                return None
            return hosts.slowdown(site.groups, route, self._rails) if self._rails else 1.0

        def price(node: Node, site: Site) -> Cost:
            if node.kind == "rule":
                return self._rule(graph, node, stealing=crowding >= 1)
            if is_host_copy(node):
                return self._host_copy(node, site.groups[0][0])
            if node.communicates:
                on_network = slowdown(site, self._route(node))
                return self._communication(graph, node, on_network, stealing=crowding >= 1)
            if node.region is None:
                last, earlier = self._update_seconds_per_byte
                rate = last if is_last_round(graph, node) else earlier
                device = site.groups[0][0]
                seconds = weight_bytes(graph, node, device, self._on_cpu) * rate + handover(node)
                if not self._on_cpu:
                    seconds += host_update_seconds(graph, node, device, self._host_copies)
            else:
                pass_ = str(node.tags["PASS"])
                key = pass_key(graph, node)
                if key not in known:
                    alone = self._kernel(family_of(graph, node), kernels_run_by(graph, node), pass_)
                    known[key] = (alone + handover(node)) * node.pieces
                seconds = known[key] * pace
            loads = (("cores", share * len(site.groups)),) if crowding > 1 else ()
            return Cost(seconds + self._dispatch, loads=loads)

        return price

    def _warn_if_beyond_host(self, last_device: int) -> None:
        gpus = self.hardware.get("gpus") or 0
        if gpus == 1 and self._hosts:  # each worker may see only its own, as under Slurm
            gpus = len(self._hosts[0])
        if not self._topology and 1 < gpus <= last_device:
            warn(
                f"These costs were measured on one host with {gpus} GPUs, and the "
                "plan needs more. Its links between hosts are priced as if they lay within one. "
                "Calibrate a run on two hosts, or use Roofline."
            )

    def _route(self, node: Node) -> Route:
        if is_point_to_point(node) or node.kind == "shift":
            return "link"
        if node.kind == "all_to_all":
            return "pairs"
        if self._on_cpu:
            return "link" if node.kind == "all_reduce" else "pairs"
        return "rings"

    def _rule(self, graph: Graph, node: Node, stealing: bool) -> Cost:
        """A rule's own compute: as timed, or else at the rates of the update and of the kernels."""
        work = rule_work(graph, node)
        seconds = self._kernels.get(work.key)
        if seconds is None:
            ir, counts = ir_of(graph), work.counts
            optimizer = ir.optimizer_costs(on_gpu=not self._on_cpu)
            moved = sum(cost.moved for cost in optimizer.values())
            updated = sum(ir.model.weights[name].array.nbytes for name in optimizer)
            per_byte = self._update_seconds_per_byte[0] * (updated / moved if moved else 1 / 3)
            timed, rough = map(sum, zip(*self._families.values(), strict=True))
            rest = estimate(OpCounts(counts.flops, 0, counts.operations))
            seconds = counts.bytes_moved * per_byte + rest * (timed / rough if rough else 1)
        if not self._on_cpu:
            return Cost(seconds, share=RULE_SHARE)
        return Cost(seconds, launch=seconds if stealing else 0.0)  # it has a thread of its own

    def _pace(self, graph: Graph) -> float:
        """How many times as long kernels take because all workers wait for the slowest.

        The more often replicas meet, the less of their jitter evens out in between.
        """
        kinds = Counter(node.kind for node in graph.nodes if node.microbatch is not None)
        meetings = kinds.total() - kinds["compute"] - kinds["transfer"] - kinds["rule"]
        meetings -= sum(kinds[kind] for kind in OFFLOAD_KINDS)
        often = min(1.0, meetings / kinds["compute"])
        passing = math.sqrt(often * max(0.0, self._jitter**2 - self._unevenness**2))
        devices, widest = len(graph.devices()), max(map(len, ir_of(graph).strategy.meshes))
        return 1 + math.hypot(
            self._unevenness * _expected_maximum(devices), passing * _expected_maximum(widest)
        )

    def _host_copy(self, node: Node, device: int) -> Cost:
        line = _host_line(self._host_copies, node.kind)
        moving = node.nbytes * line.seconds_per_byte
        busy = line.latency + moving
        if self._on_cpu:  # the thread that computes makes the copy
            return Cost(busy, launch=busy)
        loads = ((("host", device, node.kind), moving / busy),) if moving else ()
        return Cost(busy, launch=line.launch, loads=loads)

    def _communication(
        self, graph: Graph, node: Node, on_network: float | None, stealing: bool
    ) -> Cost:
        """`on_network` is how many times as long as a pair's its bytes take, if it crosses hosts."""
        lines = self._links if on_network is None else self._network
        line = lines.get(kind := "all_to_all" if node.kind == "shift" else traffic_kind(node))
        if not line:
            raise PiperError(
                "These costs were measured on one device, so they know nothing of links.\n"
                "Calibrate a run on two devices or more."
            )
        if is_point_to_point(node):
            moved, latency, hops = float(node.nbytes), line.latency, 0
        else:
            hops, moved = ring_of(graph, node, pairwise=self._on_cpu)
            latency = 0.0
        per_byte = line.seconds_per_byte * (on_network or 1)
        if on_network and on_network < 1:  # the links within a host may now be the slower
            per_byte = max(per_byte, self._links.get(kind, line).seconds_per_byte)
        moving = moved * per_byte
        busy = moving + line.latency * hops
        link = frozenset(node.meshes), lines is self._network
        loads = ((link, line.load * moving / busy),) if moving else ()
        launch = line.launch + moved * line.launch_per_byte
        if stealing:  # with no core to spare, all that moving the bytes takes is lost to compute
            launch = max(launch, line.core * (busy + latency) / self.hardware["threads"])
        return Cost(busy, latency, launch, loads)

    def __repr__(self) -> str:
        links = {**self._links, **{f"{k} between hosts": v for k, v in self._network.items()}}
        links |= {kind: line for kind, line in self._host_copies.items() if kind in OFFLOAD_KINDS}
        parts = [f"{printing.count(len(self._kernels), 'kernel')} on {self.hardware['name']}"] + [
            f"{kind} {printing.duration(link.latency)} + "
            f"{printing.duration(link.seconds_per_byte * 2**20)}/MiB"
            for kind, link in links.items()
        ]
        parts += [f"{self._rails:.1f} rails"] if self._rails else []
        return f"<Measured costs: {'; '.join(parts)}>"


def _expected_maximum(draws: int) -> float:
    """Blom's estimate of the largest of so many standard normal draws."""
    return NormalDist().inv_cdf((draws - 0.375) / (draws + 0.25))
