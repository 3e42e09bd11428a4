"""The routes of a many-to-many transfer: which device sends which piece of a microbatch to which."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from piper.ir.mesh import Mesh, SubAxes, axes_of, groups, size_of, without
from piper.ir.nodes import Devices, interned


class End(NamedTuple):
    """How a value lies on the mesh that sends it, or on the one that receives it."""

    mesh: Mesh
    replicas: SubAxes
    """Along these axes, each device has the next few pieces."""
    shared: SubAxes = ()
    """Along these, each has its own part of those. Along all others, devices have the same."""

    def holders(self) -> list[list[Devices]]:
        """By replica and by part: the devices that have it."""
        copies = without(axes_of(self.mesh), self.replicas + self.shared)
        [devices] = groups(self.mesh, self.replicas + self.shared + copies)
        count, parts = size_of(copies), size_of(self.shared)
        alike = [devices[start : start + count] for start in range(0, len(devices), count)]
        return [alike[start : start + parts] for start in range(0, len(alike), parts)]


class Delivery(NamedTuple):
    """One piece, on its way to one device. The two may be the same device."""

    sender: int
    receiver: int
    sent: int
    """Which of the sender's pieces it is."""
    received: int
    """And which of the receiver's."""


@dataclass(frozen=True)
class Routes:
    """How the `pieces` of a microbatch get from the replicas of one mesh to those of another.

    It names axes, so it does not grow with the meshes. From 2 replicas to 3, six pieces go so:

        piece      0  1  2  3  4  5
        sender     0  0  0  1  1  1
        receiver   0  0  1  1  2  2
    """

    source: End
    target: End
    pieces: int

    @staticmethod
    def of_signal(source: Mesh, target: Mesh) -> "Routes":
        """The routes by which each device of `target` hears from its share of those of `source`."""
        pieces = math.lcm(len(source), len(target))
        return Routes(End(source, axes_of(source)), End(target, axes_of(target)), pieces)

    @property
    def groups(self) -> tuple[Devices, ...]:
        """The sets of devices that deliveries connect. Each is one exchange, beside the others."""
        return _tables(self).groups

    def group_of(self, device: int) -> Devices:
        return _tables(self).group_of[device]

    def sent_by(self, device: int) -> list[Delivery]:
        """What a device sends, in the order of the pieces. `received_by` has that order too."""
        return _tables(self).sent.get(device, [])

    def received_by(self, device: int) -> list[Delivery]:
        return _tables(self).received.get(device, [])

    def links(self, group: Devices) -> list[Devices]:
        """The sender and the receiver of each piece that leaves a device of `group`."""
        sent = (each for device in group for each in self.sent_by(device))
        return [(each.sender, each.receiver) for each in sent if each.sender != each.receiver]

    @property
    def most_pieces(self) -> int:
        """The most that any one device sends to others, or receives from them."""
        return _tables(self).most_pieces


class _Tables(NamedTuple):
    sent: dict[int, list[Delivery]]
    received: dict[int, list[Delivery]]
    groups: tuple[Devices, ...]
    group_of: dict[int, Devices]
    most_pieces: int


@lru_cache(maxsize=256)
def _tables(routes: Routes) -> _Tables:
    sent: dict[int, list[Delivery]] = defaultdict(list)
    received: dict[int, list[Delivery]] = defaultdict(list)
    peers: dict[int, set[int]] = {d: set() for d in (*routes.source.mesh, *routes.target.mesh)}
    for delivery in _deliveries(routes):
        sent[delivery.sender].append(delivery)
        received[delivery.receiver].append(delivery)
        peers[delivery.sender].add(delivery.receiver)
        peers[delivery.receiver].add(delivery.sender)
    connected = _connected(peers)
    loads = (
        sum(each.sender != each.receiver for each in own)
        for own in (*sent.values(), *received.values())
    )
    group_of = {device: group for group in connected for device in group}
    return _Tables(dict(sent), dict(received), connected, group_of, max(loads))


def _deliveries(routes: Routes) -> list[Delivery]:
    """A device takes a piece from itself if it can. Otherwise its holders take turns."""
    sources, targets = routes.source.holders(), routes.target.holders()
    deliveries = []
    for piece in range(routes.pieces):
        source, sent = divmod(piece, routes.pieces // len(sources))
        target, received = divmod(piece, routes.pieces // len(targets))
        for holders, receivers in zip(sources[source], targets[target], strict=True):
            for turn, receiver in enumerate(receivers):
                sender = receiver if receiver in holders else holders[turn % len(holders)]
                deliveries.append(Delivery(sender, receiver, sent, received))
    return deliveries


def _connected(peers: dict[int, set[int]]) -> tuple[Devices, ...]:
    """The connected components, each in ascending order."""
    components, seen = [], set[int]()
    for start in peers:
        if start in seen:
            continue
        component, frontier = {start}, {start}
        while frontier := {peer for device in frontier for peer in peers[device]} - component:
            component |= frontier
        seen |= component
        components.append(interned(tuple(sorted(component))))
    return interned(tuple(components))
