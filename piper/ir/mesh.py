"""Device meshes with named axes, and the groups of devices along those axes."""

import math
import operator
from collections.abc import Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

from piper.errors import StrategyError
from piper.ir.nodes import Devices, interned
from piper.util import printing
from piper.util.arguments import positive
from piper.util.limits import check_devices, listed

REPLICA_AXIS = "dp"
"""The axis of a plain list of devices."""
_OPTIONAL = (REPLICA_AXIS, "ep")
"""The axes that a mesh may lack, if they are named together with one that it has."""
STAGE_AXIS = "stages"
"""The outermost axis of several meshes that hold the same value, such as a tied weight."""

Shape = tuple[tuple[str, int], ...]


class Mesh(tuple[int, ...]):
    """Devices arranged along named axes. It is also the tuple of its devices.

    `piper.place` takes a mesh wherever it takes a list. A list of n devices is `Mesh(devices, dp=n)`,
    of which `piper.shard_tensor` makes the innermost part an axis "tp". See `docs/layouts.md`.

        Mesh(range(8), dp=4, tp=2)   # devices 0 and 1 are one replica
        Mesh(range(8), tp=2, dp=4)   # devices 0 and 4 are

    Args:
        devices: The devices' numbers.
        **axes: The size of each axis, outermost first. The sizes multiply to the number of devices. The
            built-in directives use "dp", "ep", "cp" and "tp", and your own may use any others.

    Example:
        >>> import piper
        >>> mesh = piper.Mesh(range(4), dp=2, tp=2)
        >>> tuple(mesh), dict(mesh.axes)
        ((0, 1, 2, 3), {'dp': 2, 'tp': 2})
    """

    _shape: Shape
    _hash: int

    def __new__(cls, devices: Iterable[int], /, **axes: int) -> "Mesh":
        numbers = device_list(devices, "devices")
        shape = tuple((name, positive(size, f"The axis {name}")) for name, size in axes.items())
        if STAGE_AXIS in axes:
            raise StrategyError(
                f"Piper keeps the axis {STAGE_AXIS!r} for itself.\nGive each stage a mesh of its own."
            )
        if shape and (needed := math.prod(size for _, size in shape)) != len(numbers):
            raise StrategyError(
                f"A mesh of {_written(shape)} has {printing.count(needed, 'device')}, but "
                f"{len(numbers):,} are given.\nThe sizes of its axes must multiply to that."
            )
        return mesh_of(numbers, shape or ((REPLICA_AXIS, len(numbers)),))

    @property
    def axes(self) -> Mapping[str, int]:
        """The size of each axis, outermost first."""
        return MappingProxyType(dict(self._shape))

    # Meshes are the keys of most lookups, so these take the same time for any number of devices.

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if isinstance(other, Mesh) and (
            self._hash != other._hash or axes_of(self) != axes_of(other)
        ):
            return False
        return tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[Any, ...]:
        return mesh_of, (tuple(self), self._shape)

    def __repr__(self) -> str:
        return f"Mesh({list(self)}, {_written(self._shape)})"


def _written(shape: Shape) -> str:
    return ", ".join(f"{name}={size}" for name, size in shape)


@lru_cache(maxsize=4096)
def mesh_of(devices: Devices, shape: Shape) -> Mesh:
    """A mesh of arguments that have been checked. Equal ones give the same object."""
    mesh = tuple.__new__(Mesh, devices)
    mesh._shape, mesh._hash = shape, hash(devices)
    return mesh


def device_list(given: Any, argument: str) -> Devices:
    """`given` as a tuple of distinct device numbers. One number is a list of one."""
    try:
        check_devices(len(given) if isinstance(given, Sized) else 1)
        several = listed(given) if isinstance(given, Iterable) else [given]
        devices = tuple(map(operator.index, several))
    except (TypeError, OverflowError):
        devices = ()
    are_distinct = len(set(devices)) == len(devices)
    if not (devices and are_distinct and 0 <= min(devices) <= max(devices) < 2**63):
        raise StrategyError(
            f"{argument}={given!r} is no list of devices. Give distinct numbers from 0, as in "
            f"{argument}=[0, 1]."
        )
    return interned(devices)


@lru_cache(maxsize=1024)
def are_alike(meshes: tuple[Mesh, ...]) -> bool:
    """Whether these all have the same axes, and share no device."""
    devices = {device for mesh in meshes for device in mesh}
    return len(set(map(axes_of, meshes))) == 1 and len(devices) == sum(map(len, meshes))


@lru_cache(maxsize=1024)
def stacked(meshes: tuple[Mesh, ...]) -> Mesh:
    """Several meshes as one, with a new outermost axis.

    Of meshes that are not alike, only the innermost axes that they have in common remain.
    """
    if len(meshes) == 1:
        return meshes[0]
    devices = tuple(dict.fromkeys(device for mesh in meshes for device in mesh))
    if are_alike(meshes):
        return mesh_of(devices, ((STAGE_AXIS, len(meshes)), *meshes[0].axes.items()))
    inner: SubAxes = ()
    for axis in reversed(axes_of(meshes[0])):
        wider = (axis, *inner)
        if any(axis not in axes_of(mesh) for mesh in meshes):
            break
        distinct = {group for mesh in meshes for group in groups(mesh, wider)}
        if len(distinct) * size_of(wider) > len(devices):  # they overlap in part
            break
        inner = wider
    shape = ((axis.name, axis.size) for axis in inner)
    return mesh_of(devices, ((STAGE_AXIS, len(devices) // size_of(inner)), *shape))


@dataclass(frozen=True)
class Axis:
    """An axis of whichever mesh some work is placed on, for `Graph.lay_out` and `Graph.partition`.

    It is looked up when the graph is derived, so an edit that uses it may come before the `place`.

        Axis("shard", 8, of="dp")                # groups of 8 replicas
        Axis("island", 2, of="dp", outer=True)   # the two halves of the replicas

    Args:
        name: If the mesh has an axis of this name, it is that one.
        size: Otherwise it is made of this many neighbours along the axes `of`, or of all of them if
            this is None.
        of: The name of the axis from which to take those neighbours, or a tuple of names.
        argument: What errors call the size. A directive sets it to the name that its user knows.
        outer: Whether the axis runs across `size` equal groups of neighbours, and not within one.
    """

    name: str
    size: int | None = None
    of: str | tuple[str, ...] = ()
    argument: str = field(default="size", compare=False, repr=False)
    outer: bool = False

    def __post_init__(self) -> None:
        for name in (self.name, *names_in(self.of)):
            if not isinstance(name, str) or not name:
                raise StrategyError(f"An axis has a name such as 'dp', not {printing.brief(name)}.")
        if self.name == STAGE_AXIS:
            raise StrategyError(f"Piper keeps the axis {STAGE_AXIS!r} for itself.")
        if self.size is not None:
            object.__setattr__(self, "size", positive(self.size, self.argument))


AxisNames = str | tuple[str, ...]
"""One axis, or several taken as one."""


def names_in(names: AxisNames) -> tuple[str, ...]:
    return names if isinstance(names, tuple) else (names,)


class SubAxis(NamedTuple):
    """An axis of one mesh, or a part of it: `size` devices that lie `stride` apart in the mesh."""

    name: str
    stride: int
    size: int

    @property
    def extent(self) -> int:
        return self.stride * self.size

    def contains(self, other: "SubAxis") -> bool:
        return self.stride <= other.stride and other.extent <= self.extent


SubAxes = tuple[SubAxis, ...]
"""Several sub-axes taken as one axis, outermost first. None has size 1."""


def axes_of(mesh: Mesh) -> SubAxes:
    """All the axes of `mesh`."""
    return _axes_of(mesh._shape)


@lru_cache(maxsize=1024)
def _axes_of(shape: Shape) -> SubAxes:
    inner_first, stride = [], 1
    for name, size in reversed(shape):
        if size > 1:
            inner_first.append(SubAxis(name, stride, size))
        stride *= size
    return tuple(reversed(inner_first))


def size_of(axes: SubAxes) -> int:
    return math.prod(axis.size for axis in axes)


def resolve(mesh: Mesh, axis: Axis | AxisNames) -> SubAxes:
    """What `axis` means on `mesh`. Raises if the mesh has no such axis."""
    if not isinstance(axis, Axis):
        names = names_in(axis)
        missing = [name for name in names if name not in mesh.axes]
        if len(missing) < len(names):
            missing = [name for name in missing if name not in _OPTIONAL]
        if missing or not names:
            raise StrategyError(
                f"The mesh of {printing.devices(mesh)} has no axis {' or '.join(map(repr, missing))}, "
                f"only {_written(mesh._shape)}.\nPlace the work on a Mesh that has it."
            )
        return tuple(own for own in axes_of(mesh) if own.name in names)
    if axis.name in mesh.axes or not axis.of:
        named = resolve(mesh, axis.name)
        if axis.size not in (None, size_of(named)):
            raise StrategyError(
                f"{axis.argument}={axis.size} differs from the {axis.name}={size_of(named)} of the mesh "
                f"of {printing.devices(mesh)}.\nGive both the same size."
            )
        return named
    whole = resolve(mesh, axis.of)
    if size_of(whole) % (axis.size or 1):
        raise StrategyError(
            f"{axis.argument}={axis.size} does not divide the "
            f"{printing.count(size_of(whole), 'replica')} on {printing.devices(mesh)}.\n"
            f"Choose a divisor of {size_of(whole)}, or place the work on more devices."
        )
    size = axis.size or size_of(whole)
    return (
        without(whole, within(whole, size_of(whole) // size)) if axis.outer else within(whole, size)
    )


def within(axes: SubAxes, count: int) -> SubAxes:
    """The innermost part of `axes`, of `count` neighbours."""
    inner_first, needed = [], count
    for axis in reversed(axes):
        taken = min(axis.size, needed)
        if axis.size % taken or needed % taken:
            break
        if taken > 1:
            inner_first.append(axis._replace(size=taken))
        needed //= taken
    if needed > 1:
        sizes = " x ".join(str(axis.size) for axis in axes) or "1"
        raise StrategyError(
            f"Groups of {count} neighbours do not fit evenly into axes of {sizes} devices."
        )
    return tuple(reversed(inner_first))


def nearest(axes: SubAxes, most: int) -> SubAxes:
    """The largest part of `axes` whose size divides `most`, taken from the innermost on."""
    inner_first = []
    for axis in reversed(axes):
        if (taken := math.gcd(axis.size, most)) > 1:
            inner_first.append(axis._replace(size=taken))
            most //= taken
    return tuple(reversed(inner_first))


def in_order(axes: Iterable[SubAxis]) -> SubAxes:
    """The axes in the order of their mesh, outermost first."""
    return tuple(sorted(axes, key=lambda axis: -axis.stride))


@lru_cache(maxsize=4096)
def without(axes: SubAxes, removed: SubAxes) -> SubAxes:
    """What is left of `axes` beside `removed`."""
    parts = (part for axis in axes for part in cut_at(axis, removed))
    return tuple(part for part in parts if not any(axis.contains(part) for axis in removed))


def cut_at(axis: SubAxis, others: Iterable[SubAxis]) -> SubAxes:
    """`axis` in parts, outermost first, each of which lies wholly inside or outside each of `others`."""
    edges = {edge for other in others for edge in (other.stride, other.extent)}
    parts, extent = [], axis.extent
    for edge in sorted((e for e in edges if axis.stride < e < extent), reverse=True):
        if extent % edge or edge % axis.stride:
            raise StrategyError(
                f"The axis {axis.name} would be cut into groups that do not fit into each other.\n"
                "Choose sizes of which one divides the other."
            )
        parts.append(SubAxis(axis.name, edge, extent // edge))
        extent = edge
    return (*parts, SubAxis(axis.name, axis.stride, extent // axis.stride))


def _offsets(axes: SubAxes) -> Sequence[int]:
    offsets = [0]
    for axis in axes:
        offsets = [start + step * axis.stride for start in offsets for step in range(axis.size)]
    return offsets


@lru_cache(maxsize=1024)
def groups(mesh: Mesh, axes: SubAxes) -> tuple[Devices, ...]:
    """The sets of devices that differ only along `axes`, each in the order of their coordinates."""
    members, starts = _offsets(axes), _offsets(without(axes_of(mesh), axes))
    return interned(
        tuple(interned(tuple(mesh[start + member] for member in members)) for start in starts)
    )


def coordinate(mesh: Mesh, device: int, axes: SubAxes) -> int:
    """The place of `device` in its group along `axes`."""
    position, place = mesh.index(device), 0
    for axis in axes:
        place = place * axis.size + position // axis.stride % axis.size
    return place


def label(mesh: Mesh, axis: SubAxis) -> str:
    """A sub-axis as a rule would name it: "dp", "dp.within(8)" or "dp.across(8)"."""
    [whole] = resolve(mesh, axis.name)
    name = axis.name
    if axis.stride > whole.stride:
        name += f".across({axis.stride // whole.stride})"
    if axis.extent < whole.extent:
        name += f".within({axis.size})"
    return name
