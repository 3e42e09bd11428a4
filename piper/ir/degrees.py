"""The axes along which devices share a replica's work, and the size that each has on each list."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from piper.ir.mesh import REPLICA_AXIS, Axis, Mesh, mesh_of
from piper.ir.nodes import Devices


class Degree(NamedTuple):
    """An axis with one of its sizes, as `graph.partition` was given it."""

    axis: Axis
    origin: str
    """Of the directive that first named it."""

    @property
    def size(self) -> int:
        return self.axis.size or 1


Degrees = Mapping[str, Degree]
"""By label, outermost first. A trace names axes by these labels, so that each of them has one size."""


def label_for(axis: Axis, degrees: Degrees) -> str:
    """The label of an axis among `degrees`: its name for its first size, and as "tp=4" for later ones."""
    rivals = {own.axis: label for label, own in degrees.items() if own.axis.name == axis.name}
    return rivals.get(axis, f"{axis.name}={axis.size}" if rivals else axis.name)


@dataclass
class PlacedList:
    """What is known of the work on one plain list of devices."""

    shared: set[str] = field(default_factory=set)
    """The labels of the degrees along which it is shared."""
    selected: set[str] = field(default_factory=set)
    """The labels of the degrees whose directives have selected it."""
    weights: set[str] = field(default_factory=set)
    is_free: bool = False
    """Whether it may have more replicas than other lists of its length."""


def meshes_of(lists: Mapping[Devices, PlacedList], degrees: Degrees) -> dict[Devices, Mesh]:
    """Each list as replicas, each of as many neighbours as share the work that is placed on it.

    Where nothing is shared along an axis, a list takes that axis from another with which it has a weight
    in common or, unless it is free, its length. Its devices then repeat the work.
    """
    sizes = {devices: _sizes(own, degrees) for devices, own in lists.items()}
    names = list(dict.fromkeys(degree.axis.name for degree in degrees.values()))
    pending = list(lists)
    while pending:
        source = pending.pop()
        for devices, own in lists.items():
            wider = sizes[source] | sizes[devices]
            if wider == sizes[devices] or len(devices) % math.prod(wider.values()):
                continue
            is_alike = len(devices) == len(source) and not own.is_free
            if is_alike or not own.weights.isdisjoint(lists[source].weights):
                sizes[devices] = wider
                pending.append(devices)
    return {devices: _mesh(devices, names, own) for devices, own in sizes.items()}


def _sizes(placed: PlacedList, degrees: Degrees) -> dict[str, int]:
    def among(labels: Collection[str]) -> dict[str, int]:
        chosen = (degree for label, degree in degrees.items() if label in labels)
        return {degree.axis.name: degree.size for degree in chosen}

    return among(placed.selected) | among(placed.shared)


def _mesh(devices: Devices, names: Sequence[str], sizes: Mapping[str, int]) -> Mesh:
    """The mesh of a list. One that its groups do not fill stays all replicas, and is refused later."""
    replicas, rest = divmod(len(devices), math.prod(sizes.values()))
    if rest:
        return mesh_of(devices, ((REPLICA_AXIS, len(devices)),))
    shape = ((name, sizes[name]) for name in names if name in sizes)
    return mesh_of(devices, ((REPLICA_AXIS, replicas), *shape))
