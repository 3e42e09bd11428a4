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
"""The axis of a plain list of devices. Every mesh has it, with size 1 unless it says otherwise."""
STAGE_AXIS = "stages"
"""The outermost axis of several meshes that hold the same value, such as a tied weight."""

Shape = tuple[tuple[str, int], ...]


class Mesh(tuple[int, ...]):
    """Devices arranged along named axes, outermost first.

    `place` takes a mesh wherever it takes a list. A list of n devices is `Mesh(devices, dp=n)`, of
    which `shard_tensor` makes the innermost part an axis "tp". A mesh is also the tuple of its devices.

        Mesh(range(8), dp=4, tp=2)   # devices 0 and 1 are one replica
        Mesh(range(8), tp=2, dp=4)   # devices 0 and 4 are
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
        if isinstance(other, Mesh) and (self._hash, spans(self)) != (other._hash, spans(other)):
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
def stacked(meshes: tuple[Mesh, ...]) -> Mesh:
    """Meshes with the same axes as one, with a new outermost axis."""
    if len(meshes) == 1:
        return meshes[0]
    # Directives may look at a graph whose meshes do not fit together yet. `compile` refuses it.
    alike = [mesh for mesh in meshes if spans(mesh) == spans(meshes[0])]
    devices = tuple(device for mesh in alike for device in mesh)
    return mesh_of(devices, ((STAGE_AXIS, len(alike)), *meshes[0].axes.items()))


@dataclass(frozen=True)
class Axis:
    """An axis of whichever mesh the work is placed on, before or after it is named.

    It is the mesh's own axis `name`. If the mesh has none, it is made of `size` neighbours along the
    axes `of`, or of all of them if `size` is None.

        Axis("shard", 8, of="dp")   # groups of 8 replicas

    Errors call the size `argument`, which a directive sets to the name that its user knows.
    """

    name: str
    size: int | None = None
    of: str | tuple[str, ...] = ()
    argument: str = field(default="size", compare=False, repr=False)

    def __post_init__(self) -> None:
        for name in (self.name, *names_in(self.of)):
            if not isinstance(name, str) or not name:
                raise StrategyError(f"An axis has a name such as 'dp', not {printing.brief(name)}.")
        if self.size is not None:
            object.__setattr__(self, "size", positive(self.size, self.argument))


AxisNames = str | tuple[str, ...]
"""One axis, or several taken as one, outermost first. A mesh need not have them all."""


def names_in(names: AxisNames) -> tuple[str, ...]:
    return names if isinstance(names, tuple) else (names,)


class Span(NamedTuple):
    """An axis of one mesh, or a part of it: `size` devices that lie `stride` apart in the mesh."""

    axis: str
    stride: int
    size: int

    @property
    def extent(self) -> int:
        return self.stride * self.size

    def contains(self, other: "Span") -> bool:
        return self.stride <= other.stride and other.extent <= self.extent


Spans = tuple[Span, ...]
"""Several spans taken as one axis, outermost first. None has size 1."""


def spans(mesh: Mesh) -> Spans:
    """All the axes of `mesh`."""
    return _spans(mesh._shape)


@lru_cache(maxsize=1024)
def _spans(shape: Shape) -> Spans:
    inner_first, stride = [], 1
    for name, size in reversed(shape):
        if size > 1:
            inner_first.append(Span(name, stride, size))
        stride *= size
    return tuple(reversed(inner_first))


def size_of(axes: Spans) -> int:
    return math.prod(span.size for span in axes)


def resolve(mesh: Mesh, axis: Axis | AxisNames) -> Spans:
    """What `axis` means on `mesh`. Raises if the mesh has no such axis."""
    if not isinstance(axis, Axis):
        names = names_in(axis)
        if not any(name in mesh.axes or name == REPLICA_AXIS for name in names):
            raise StrategyError(
                f"The mesh of {printing.devices(mesh)} has no axis {' or '.join(map(repr, names))}, "
                f"only {_written(mesh._shape)}.\nPlace the work on a Mesh that has it."
            )
        return tuple(span for name in names for span in spans(mesh) if span.axis == name)
    if axis.name in mesh.axes or not axis.of:
        own = resolve(mesh, axis.name)
        if axis.size not in (None, size_of(own)):
            raise StrategyError(
                f"{axis.argument}={axis.size} differs from the {axis.name}={size_of(own)} of the mesh "
                f"of {printing.devices(mesh)}.\nGive both the same size."
            )
        return own
    whole = resolve(mesh, axis.of)
    if size_of(whole) % (axis.size or 1):
        raise StrategyError(
            f"{axis.argument}={axis.size} does not divide the "
            f"{printing.count(size_of(whole), 'replica')} on {printing.devices(mesh)}.\n"
            f"Choose a divisor of {size_of(whole)}, or place the work on more devices."
        )
    return within(whole, axis.size or size_of(whole))


def within(axes: Spans, count: int) -> Spans:
    """The innermost part of `axes`, of `count` neighbours."""
    inner_first, needed = [], count
    for span in reversed(axes):
        taken = min(span.size, needed)
        if span.size % taken or needed % taken:
            break
        if taken > 1:
            inner_first.append(span._replace(size=taken))
        needed //= taken
    if needed > 1:
        sizes = " x ".join(str(span.size) for span in axes) or "1"
        raise StrategyError(
            f"Groups of {count} neighbours do not fit evenly into axes of {sizes} devices."
        )
    return tuple(reversed(inner_first))


def without(axes: Spans, removed: Spans) -> Spans:
    """What is left of `axes` beside `removed`."""
    parts = (part for span in axes for part in cut_at(span, removed))
    return tuple(part for part in parts if not any(span.contains(part) for span in removed))


def cut_at(span: Span, others: Iterable[Span]) -> Spans:
    """`span` in parts, outermost first, each of which lies wholly inside or outside each of `others`."""
    edges = {edge for other in others for edge in (other.stride, other.extent)}
    parts, extent = [], span.extent
    for edge in sorted((e for e in edges if span.stride < e < extent), reverse=True):
        if extent % edge or edge % span.stride:
            raise StrategyError(
                f"The axis {span.axis} would be cut into groups that do not fit into each other.\n"
                "Choose sizes of which one divides the other."
            )
        parts.append(Span(span.axis, edge, extent // edge))
        extent = edge
    return (*parts, Span(span.axis, span.stride, extent // span.stride))


def _offsets(axes: Spans) -> Sequence[int]:
    offsets = [0]
    for span in axes:
        offsets = [start + step * span.stride for start in offsets for step in range(span.size)]
    return offsets


@lru_cache(maxsize=1024)
def groups(mesh: Mesh, axes: Spans) -> tuple[Devices, ...]:
    """The sets of devices that differ only along `axes`, each in the order of their coordinates."""
    members, starts = _offsets(axes), _offsets(without(spans(mesh), axes))
    return interned(
        tuple(interned(tuple(mesh[start + member] for member in members)) for start in starts)
    )


def coordinate(mesh: Mesh, device: int, axes: Spans) -> int:
    """The place of `device` in its group along `axes`."""
    position, place = mesh.index(device), 0
    for span in axes:
        place = place * span.size + position // span.stride % span.size
    return place


def label(mesh: Mesh, span: Span) -> str:
    """A span as a rule would name it: "dp", "dp.within(8)" or "dp.across(8)"."""
    [whole] = resolve(mesh, span.axis)
    name = span.axis
    if span.stride > whole.stride:
        name += f".across({span.stride // whole.stride})"
    if span.extent < whole.extent:
        name += f".within({span.size})"
    return name
