"""The type of a value: its array on each device, its mesh, and a placement along each axis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal, NamedTuple

from piper.errors import StrategyError
from piper.ir.mesh import Mesh, SubAxes, SubAxis, axes_of, cut_at, label
from piper.ir.regions import Array
from piper.util import printing
from piper.util.limits import LARGEST_AMOUNT


@dataclass(frozen=True)
class Replicate:
    """A placement: along this axis of a mesh, every device has the same value."""

    def __repr__(self) -> str:
        return "Replicate()"


@dataclass(frozen=True)
class Shard:
    """A placement: along this axis of a mesh, every device has an equal share of the value.

    Args:
        dim: The dimension of the array that is divided, or "flat" for a range of all its elements. For
            `Graph.partition` it is "columns" or "rows": the outputs or the inputs of a matrix, in
            whichever dimension its framework keeps them.
    """

    dim: int | Literal["flat", "columns", "rows"]

    def __post_init__(self) -> None:
        if type(self.dim) is not int and self.dim not in ("flat", "columns", "rows"):
            raise StrategyError(
                f"Shard takes a dimension, 'flat', 'columns' or 'rows', not {printing.brief(self.dim)}."
            )

    def __repr__(self) -> str:
        return f"Shard({self.dim!r})"


@dataclass(frozen=True)
class Owned:
    """A placement: along this axis of a mesh, every device has the elements that it owns, if any.

    It comes from `replicate(..., owners=)`. The `Type`'s array is that of the largest part.

    Attributes:
        parts: For each device that owns any elements, its place along the axis and its range of the
            flattened value.
    """

    parts: tuple[tuple[int, range], ...] = ()

    @property
    def largest(self) -> int:
        """The number of elements in the largest part."""
        return max(len(elements) for _, elements in self.parts)

    @property
    def size(self) -> int:
        """The number of elements in all parts together."""
        return sum(len(elements) for _, elements in self.parts)

    def is_even(self, ways: int) -> bool:
        """Whether these are the parts that `Shard("flat")` would give.

        Args:
            ways: The number of devices along the axis.
        """
        size = self.largest
        in_order = all(own == range(at * size, (at + 1) * size) for at, own in self.parts)
        return in_order and len(self.parts) == ways

    def __repr__(self) -> str:
        return f"Owned({dict(self.parts) or ''})"


@dataclass(frozen=True)
class Routed:
    """A placement: along this axis of a mesh, each token is on the device that has its chosen expert.

    Args:
        capacity: Gives each expert room for this multiple of an even share, so that shapes are fixed.
        drop: Whether a token that finds no room is left out. By default that is an error.
    """

    capacity: float | None = None
    drop: bool = False

    def __post_init__(self) -> None:
        capacity = self.capacity
        is_number = isinstance(capacity, int | float) and 0 < capacity < LARGEST_AMOUNT
        if capacity is not None and not is_number:
            raise StrategyError(
                f"capacity is a multiple of an even share, such as 1.5, not {capacity!r}."
            )
        if self.drop not in (False, True):
            raise StrategyError(f"drop is False or True, not {self.drop!r}.")
        if self.drop and capacity is None:
            raise StrategyError(
                "Nothing is dropped without a capacity.\nGive one, as in capacity=1.25."
            )

    def room(self, rows: int, experts: int) -> int:
        """Under a `capacity`, for how many of one device's tokens each expert has room.

        Args:
            rows: The number of tokens that the device routes, each counted once for each of its
                experts.
            experts: The number of experts.
        """
        assert self.capacity
        return min(rows, math.ceil(self.capacity * rows / experts))


@dataclass(frozen=True)
class Partial:
    """A placement: along this axis of a mesh, every device has one term of the value.

    Args:
        op: How the terms combine, "sum" or "max".
    """

    op: str = "sum"

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


@dataclass(frozen=True)
class Varying:
    """A placement: along this axis of a mesh, every device has a value of its own, as activations are."""

    def __repr__(self) -> str:
        return "Varying()"


Placement = Replicate | Shard | Owned | Routed | Partial | Varying
Placements = tuple[tuple[SubAxis, Placement], ...]
FLAT = Shard("flat")
OPAQUE = Array((), "opaque", 0)
"""The array of a value whose shape the graph does not know, such as a kernel's saved activations."""


class Type(NamedTuple):
    """How a value lies on a mesh, as `Graph.types` gives it.

    Attributes:
        array: The shape and element type of what each device holds.
        mesh: The devices.
        placements: The placement along every part of the mesh's axes, with flat shards last, in the
            order in which they were made. `layout` is easier to read.
        memory: "device", or "host" if each device's host keeps its array.
        pieces: How many such arrays each device has. That is more than 1 on a mesh with fewer replicas
            than others.
    """

    array: Array
    mesh: Mesh
    placements: Placements
    memory: Literal["device", "host"] = "device"
    pieces: int = 1

    @property
    def layout(self) -> dict[str, Placement]:
        """The placement along each axis, or part of one, that has more than one device."""
        outermost_first = sorted(self.placements, key=lambda entry: -entry[0].stride)
        return {label(self.mesh, axis): placement for axis, placement in outermost_first}

    def __repr__(self) -> str:
        layout = "".join(f", {axis}: {placement}" for axis, placement in self.layout.items())
        hosts = "the host of " if self.memory == "host" else ""
        pieces = f"{self.pieces} x " if self.pieces > 1 else ""
        return f"<{pieces}{self.array} on {hosts}{printing.devices(self.mesh)}{layout}>"


def type_of(array: Array, mesh: Mesh, *placed: tuple[SubAxes, Placement]) -> Type:
    """A type that is replicated but along the `placed` axes. A later placement overrides an earlier."""
    result = Type(array, mesh, tuple((axis, Replicate()) for axis in axes_of(mesh)))
    for axes, placement in placed:
        result = placing(result, axes, placement)
    return result


def placing(type_: Type, axes: SubAxes, placement: Placement) -> Type:
    """`type_` with `placement` along `axes`."""
    array, mesh, placements, memory, pieces = type_
    return Type(array, mesh, _placed(placements, axes, placement), memory, pieces)


@lru_cache(maxsize=4096)
def _placed(before: Placements, axes: SubAxes, placement: Placement) -> Placements:
    entries = [entry for entry in _cut(before, axes) if not _is_inside(entry[0], axes)]
    entries += [(axis, placement) for axis in axes]
    ordered = sorted((e for e in entries if e[1] != FLAT), key=lambda entry: -entry[0].stride)
    ordered += [entry for entry in entries if entry[1] == FLAT]
    return _joined(ordered)


def lie_alike(first: Type, second: Type) -> bool:
    """Whether the two have the same mesh, layout, memory and pieces, whatever their arrays."""
    return first is second or first[1:] == second[1:]


def placements_along(type_: Type, axes: SubAxes) -> set[Placement]:
    return {placement for axis, placement in _cut(type_.placements, axes) if _is_inside(axis, axes)}


def axes_where(type_: Type, placement: Placement | type[Placement]) -> SubAxes:
    """The axes along which `type_` has this placement, or one of this class."""
    return tuple(axis for axis, own in type_.placements if placement in (own, type(own)))


def with_rows(array: Array, rows: int) -> Array:
    return replace(array, shape=(rows, *array.shape[1:]))


def _cut(placements: Placements, axes: SubAxes) -> list[tuple[SubAxis, Placement]]:
    return [(part, own) for axis, own in placements for part in cut_at(axis, axes)]


def _is_inside(part: SubAxis, axes: SubAxes) -> bool:
    return any(axis.contains(part) for axis in axes)


def _joined(entries: Iterable[tuple[SubAxis, Placement]]) -> Placements:
    """With neighbouring parts of an axis as one where they are placed alike, so that types compare."""
    joined: list[tuple[SubAxis, Placement]] = []
    for axis, placement in entries:
        if joined:
            outer, outer_placement = joined[-1]
            if (outer.name, outer.stride, outer_placement) == (axis.name, axis.extent, placement):
                joined.pop()
                axis = axis._replace(size=axis.size * outer.size)
        joined.append((axis, placement))
    return tuple(joined)
