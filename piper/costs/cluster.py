"""Hardware on paper: devices, the links between them, and what a collective puts on each link."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import numpy as np

from piper.costs.architectures import ARCHITECTURES
from piper.costs.symmetry import Topology
from piper.costs.workload import ring_share
from piper.errors import PiperError
from piper.ir.nodes import Devices
from piper.util import printing
from piper.util.arguments import check_number
from piper.util.limits import check_devices, check_printable


@dataclass(frozen=True)
class Device:
    """A GPU's peak figures, for a `Cluster`.

    Args:
        name: What it is called in summaries.
        flops: FLOPs per second in dense matmuls, by element type, as in `{"bfloat16": 312e12}`.
            "tfloat32" is float32 on tensor cores.
        bandwidth: The bandwidth of its memory, in bytes per second.
        memory: The size of its memory, in bytes.
        sms: The number of its streaming multiprocessors.
        has_grouped_matmul: Whether PyTorch multiplies for all of its experts in one kernel, as on
            Hopper and Blackwell.
        architecture: "ampere", "hopper" or "blackwell", for the constants that `Roofline` has fitted to
            those.
    """

    name: str
    flops: Mapping[str, float]
    bandwidth: float
    memory: int
    sms: int
    has_grouped_matmul: bool = True
    architecture: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.flops, Mapping) or not self.flops:
            raise PiperError(
                f"Device(flops={self.flops!r}) names no element type.\n"
                "Give FLOPs per second by type, as in {'bfloat16': 312e12}."
            )
        for dtype, rate in self.flops.items():
            check_number(f"A device's rate for {dtype}", rate)
        for name in ("bandwidth", "memory", "sms"):
            check_number(f"A device's {name}", getattr(self, name))
        if self.architecture not in list(ARCHITECTURES):
            raise PiperError(
                f"Piper has no constants for the architecture {self.architecture!r}.\n"
                f"Choose among {', '.join(filter(None, ARCHITECTURES))}, or leave it out."
            )


def peak_rate(device: Device, dtype: str) -> float:
    """The FLOPs per second of matmuls in `dtype`."""
    if dtype == "tfloat32" and dtype not in device.flops:
        dtype = "float32"
    if dtype not in device.flops:
        raise PiperError(
            f"The model has matmuls in {dtype}, and {device.name} has a rate only for "
            f"{', '.join(device.flops)}.\nAdd one to the device's flops."
        )
    return device.flops[dtype]


@dataclass(frozen=True)
class Connection:
    """One link of a `Cluster`.

    Args:
        bandwidth: Bytes per second, in each direction.
        latency: Seconds for each hop.
    """

    bandwidth: float
    latency: float

    def __post_init__(self) -> None:
        check_number("A connection's bandwidth", self.bandwidth)
        check_number("A connection's latency", self.latency, may_be_zero=True)


# NVIDIA's data sheets for the SXM parts, as tabulated at glennklockwood.com/garden/processors.
_A100 = Device(
    "A100 80GB",
    {"float64": 19.5e12, "float32": 19.5e12, "tfloat32": 156e12, "float16": 312e12, "bfloat16": 312e12},
    bandwidth=2.039e12, memory=80 * 2**30, sms=108, has_grouped_matmul=False, architecture="ampere",
)  # fmt: skip
_H100 = Device(
    "H100",
    {"float64": 66.9e12, "float32": 66.9e12, "tfloat32": 494.7e12, "float16": 989.4e12,
     "bfloat16": 989.4e12},
    bandwidth=3.35e12, memory=80 * 2**30, sms=132, architecture="hopper",
)  # fmt: skip
# The H200 is an H100 with other memory. The B200 is the HGX part, at 1,000 W. Their memory is the
# total capacity that PyTorch reports on them, rounded down; the names say 141 and 180 GB.
_H200 = replace(_H100, name="H200", bandwidth=4.8e12, memory=int(139.7 * 2**30))
_B200 = Device(
    "B200",
    {"float64": 40e12, "float32": 80e12, "tfloat32": 1100e12, "float16": 2250e12, "bfloat16": 2250e12},
    bandwidth=8e12, memory=int(178.3 * 2**30), sms=148, architecture="blackwell",
)  # fmt: skip
# A step of a ring with the low-latency protocol, in NCCL's own tuning table.
_NVLINK_HOP, _NETWORK_HOP = 0.47e-6, 2.7e-6
# Sixteen lanes of PCIe 4.0 and 5.0, which signal at 16 and 32 GT/s and carry 128 bits in 130. Beyond
# a kernel's overhead, a copy is taken to have no latency.
_PCIE_4, _PCIE_5 = (Connection(16 * rate / 8 * 128 / 130, 0.0) for rate in (16e9, 32e9))
# Two sockets with eight channels of 8 bytes each, of DDR4-3200 and of DDR5-4800.
_DDR4, _DDR5 = (2 * 8 * 8 * rate for rate in (3.2e9, 4.8e9))


@dataclass(frozen=True)
class Cluster:
    """The hardware that `Roofline` predicts for: as many equal nodes as a plan needs.

    Device d is in node `d // devices_per_node`. Start from a preset, such as `Cluster.h100`. See
    `docs/roofline.md`.

    Args:
        device: The GPU.
        within: The link from each device to the switch of its node.
        between: One link out of a node.
        devices_per_node: The number of GPUs in a node.
        devices_per_link: How many neighbouring devices share each link out of a node.
        device_speeds: The relative speeds of devices that compute at another speed. `{3: 0.5}` halves
            that of device 3.
        link_speeds: Likewise for devices whose links, within the node and out of it, have another
            speed.
        host_link: The link from each device to the memory of its host.
        host_memory_bandwidth: In bytes per second. A node's devices share it equally for updates on the
            host.
        network_speeds: For an oversubscribed network: the relative speed of the links out of a node, by
            the number of nodes that a group spans, as in `{2: 1.0, 16: 0.4}`. It is interpolated
            between those, and constant beyond them.
        host_memory: The bytes that a node has for what its devices offload. They share it equally.

    Example:
        >>> from piper.costs import Cluster, Connection
        >>> cluster = Cluster.h100(between=Connection(bandwidth=12.5e9, latency=5e-6))  # 100 Gbit/s
        >>> cluster.device.sms, cluster.devices_per_node
        (132, 8)
    """

    device: Device
    within: Connection
    between: Connection
    devices_per_node: int = 8
    devices_per_link: int = 1
    device_speeds: Mapping[int, float] = field(default_factory=dict)
    link_speeds: Mapping[int, float] = field(default_factory=dict)
    host_link: Connection = _PCIE_4
    host_memory_bandwidth: float = _DDR4
    network_speeds: Mapping[int, float] = field(default_factory=dict)
    host_memory: float = 2 * 2**40

    @staticmethod
    def a100(**changes: Any) -> "Cluster":
        """DGX A100 nodes: NVLink at 300 GB/s each way, and a network of 200 Gbit/s for each device.

        Args:
            **changes: Any fields of `Cluster` to replace.

        Example:
            >>> from piper.costs import Cluster
            >>> cluster = Cluster.a100(devices_per_link=2)
            >>> cluster.device.name, cluster.devices_per_link
            ('A100 80GB', 2)
        """
        links = Connection(300e9, _NVLINK_HOP), Connection(25e9, _NETWORK_HOP)
        return Cluster(_A100, *links)._with(changes)

    @staticmethod
    def h100(**changes: Any) -> "Cluster":
        """DGX H100 nodes: NVLink at 450 GB/s each way, and a network of 400 Gbit/s for each device.

        Args:
            **changes: Any fields of `Cluster` to replace.

        Example:
            >>> from piper.costs import Cluster
            >>> cluster = Cluster.h100(device_speeds={3: 0.5})  # device 3 is throttled
            >>> cluster.device.name, cluster.within.bandwidth / 1e9
            ('H100', 450.0)
        """
        links = Connection(450e9, _NVLINK_HOP), Connection(50e9, _NETWORK_HOP)
        return Cluster(_H100, *links, host_link=_PCIE_5, host_memory_bandwidth=_DDR5)._with(changes)

    @staticmethod
    def h200(**changes: Any) -> "Cluster":
        """DGX H200 nodes: those of `Cluster.h100`, with more and faster memory on each device.

        Args:
            **changes: Any fields of `Cluster` to replace.

        Example:
            >>> from piper.costs import Cluster
            >>> cluster = Cluster.h200()
            >>> cluster.device.name, cluster.device.memory // 2**30
            ('H200', 139)
        """
        return Cluster.h100(device=_H200)._with(changes)

    @staticmethod
    def b200(**changes: Any) -> "Cluster":
        """HGX B200 nodes: NVLink at 900 GB/s each way, and a network of 400 Gbit/s for each device.

        Args:
            **changes: Any fields of `Cluster` to replace.

        Example:
            >>> from piper.costs import Cluster
            >>> cluster = Cluster.b200(devices_per_node=4)
            >>> cluster.device.name, cluster.devices_per_node
            ('B200', 4)
        """
        return Cluster.h100(device=_B200, within=Connection(900e9, _NVLINK_HOP))._with(changes)

    def _with(self, changes: Mapping[str, Any]) -> "Cluster":
        known = [each.name for each in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise PiperError(f"A cluster has no {unknown[0]}.\nChoose among {', '.join(known)}.")
        return replace(self, **changes)

    def __post_init__(self) -> None:
        check_printable(vars(self), PiperError)
        for name in ("host_memory", "host_memory_bandwidth"):
            check_number(f"A cluster's {name}", getattr(self, name))
        links = dict.fromkeys(("within", "between", "host_link"), Connection)
        for name, kind in {"device": Device, **links}.items():
            value = getattr(self, name)
            if not isinstance(value, kind):
                raise PiperError(f"A cluster's {name} is a costs.{kind.__name__}, not {value!r}.")
        for name in ("devices_per_node", "devices_per_link"):
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise PiperError(f"{name} is a whole number of at least 1, not {value!r}.")
        check_devices(self.devices_per_link)
        if self.devices_per_node % self.devices_per_link:
            raise PiperError(
                f"devices_per_link={self.devices_per_link} does not divide the "
                f"{self.devices_per_node} devices of a node.\nChoose a divisor."
            )
        for name in ("device_speeds", "link_speeds"):
            speeds = getattr(self, name)
            if not isinstance(speeds, Mapping) or any(type(d) is not int or d < 0 for d in speeds):
                raise PiperError(
                    f"{name}={speeds!r} does not map devices to speeds.\nWrite {name}={{3: 0.5}}."
                )
            for device, speed in speeds.items():
                check_number(f"{name}[{device}]", speed)
        spans = self.network_speeds
        if not isinstance(spans, Mapping) or any(type(n) is not int or n < 2 for n in spans):
            raise PiperError(
                f"network_speeds={spans!r} does not map numbers of nodes, from 2 on, to speeds.\n"
                "Write network_speeds={2: 1.0, 16: 0.4}."
            )
        for nodes, speed in spans.items():
            check_number(f"network_speeds[{nodes}]", speed)


_DIRECTIONS = ("out", "in")
"""Of a link. A transfer takes the first at its sender, and the second at its receiver."""


class Traffic(NamedTuple):
    """What one kind of communication does in some groups at once."""

    latency: float
    within: dict[Hashable, float]
    """The seconds that each byte of the node takes on each link."""
    between: dict[Hashable, float]


def _bytes_moved(kind: str, size: int, role: tuple[int, int, int]) -> tuple[float, float]:
    """What one member of a group moves for each byte of the message: within its node, and out."""
    in_node, on_link, links = role
    if kind == "transfer":
        return (1.0, 0.0) if in_node == size else (0.0, 1.0)
    if kind == "shift":  # round a ring, on which one member of each link leaves the node
        return (1.0, 0.0) if in_node == size else (ring_share(in_node), 1 / on_link)
    if kind == "all_to_all":
        return (in_node - 1) / size, (size - in_node) / size
    moved = ring_share(size) * (2 if kind == "all_reduce" else 1)
    if in_node == size:
        return moved, 0.0
    return moved * ring_share(in_node), moved / links / on_link


class Wiring(Topology):
    """A cluster's links, and what communication puts on them.

    The only links to contend for are the devices' and the nodes' own.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def check(self, devices: Sequence[int]) -> None:
        for name in ("device_speeds", "link_speeds"):
            if strays := sorted(set(getattr(self._cluster, name)).difference(devices)):
                raise PiperError(
                    f"{name} names device {strays[0]}, but the plan runs on "
                    f"{printing.devices(devices)}.\nName only devices of the plan."
                )

    def kind(self, device: int) -> Hashable:
        return self._cluster.device_speeds.get(device, 1), self._cluster.link_speeds.get(device, 1)

    def sharing(self, device: int) -> int:
        """The number of its link out of the node."""
        return device // self._cluster.devices_per_link

    def roles(self, group: Devices) -> list[tuple[int, int, int]]:
        """How many of the group are in a device's node, and on its link; and the node's links in use."""
        size, share = self._cluster.devices_per_node, self._cluster.devices_per_link
        if len(group) == 2 and group[0] // size != group[1] // size:  # by far the most common
            return [(1, 1, 1)] * 2
        nodes, links = Counter(d // size for d in group), Counter(d // share for d in group)
        used = Counter(link * share // size for link in links)
        return [(nodes[d // size], links[d // share], used[d // size]) for d in group]

    def traffic(self, kind: str, groups: Sequence[Devices]) -> Traffic:
        """Collectives run in rings that cross between nodes on every link that their members have."""
        cluster = self._cluster
        within: dict[Hashable, float] = defaultdict(float)
        between: dict[Hashable, float] = defaultdict(float)
        for group in groups:
            network = cluster.between.bandwidth * self._network_speed(group)
            for position, (device, role) in enumerate(zip(group, self.roles(group), strict=True)):
                inside, outside = _bytes_moved(kind, len(group), role)
                speed = cluster.link_speeds.get(device, 1)
                directions = [_DIRECTIONS[position]] if kind == "transfer" else _DIRECTIONS
                for direction in directions:
                    if inside:
                        link = "within", device, direction
                        within[link] += inside / cluster.within.bandwidth / speed
                    if outside:
                        link = "between", self.sharing(device), direction
                        between[link] += outside / network / speed
        return Traffic(self._latency(kind, groups[0]), dict(within), dict(between))

    def beside(self, devices: Iterable[int]) -> set[int]:
        """These, and all that share a link with one."""
        share = self._cluster.devices_per_link
        return {
            self.sharing(device) * share + offset for device in devices for offset in range(share)
        }

    def links_of(self, devices: Iterable[int]) -> set[Hashable]:
        """The names of the links that these devices use, as `traffic` gives them."""
        links = (link for d in devices for link in (("within", d), ("between", self.sharing(d))))
        return {(*link, direction) for link in links for direction in _DIRECTIONS}

    def _nodes(self, group: Devices) -> int:
        return len({device // self._cluster.devices_per_node for device in group})

    def _network_speed(self, group: Devices) -> float:
        if not self._cluster.network_speeds:
            return 1.0
        spans, speeds = zip(*sorted(self._cluster.network_speeds.items()), strict=True)
        return float(np.interp(math.log(self._nodes(group)), list(map(math.log, spans)), speeds))

    def _latency(self, kind: str, group: Devices) -> float:
        near, far = self._cluster.within.latency, self._cluster.between.latency
        nodes = self._nodes(group)
        if kind in ("transfer", "all_to_all", "shift"):
            return far if nodes > 1 else near
        if kind == "all_reduce":  # where latency matters, NCCL takes a tree over the nodes
            return 2 * ((len(group) / nodes - 1) * near + math.ceil(math.log2(nodes)) * far)
        return (len(group) - nodes) * near + (nodes - 1) * far
