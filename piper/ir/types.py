"""The type of a value: its array on each device, its mesh, and a placement along each axis."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from piper.errors import StrategyError
from piper.ir.mesh import Mesh, Span, Spans, cut_at, label, spans
from piper.ir.regions import Array
from piper.util import printing
from piper.util.limits import LARGEST_AMOUNT


@dataclass(frozen=True)
class Replicate:
    """Along this axis, every device has the same value."""

    def __repr__(self) -> str:
        return "Replicate()"


@dataclass(frozen=True)
class Shard:
    """Along this axis, every device has an equal part of the value.

    `dim` is a dimension of the array, or "flat" for a range of all its elements. For
    `graph.partition` it is "columns" or "rows": the outputs or the inputs of a matrix, in whichever
    dimension its framework keeps them.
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
class Routed:
    """Along this axis, each row is on the device that the model has chosen for it, with its expert.

    With a `capacity`, each destination has room for that multiple of an even share, so that shapes
    are fixed. A row that finds no room is an error, or with `drop` is left out.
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


@dataclass(frozen=True)
class Partial:
    """Along this axis, every device has one term, and the value is their "sum" or their "max"."""

    op: str = "sum"

    def __repr__(self) -> str:
        return f"Partial({self.op!r})"


@dataclass(frozen=True)
class Varying:
    """Along this axis, every device has a value of its own, as replicas have their activations."""

    def __repr__(self) -> str:
        return "Varying()"


Placement = Replicate | Shard | Routed | Partial | Varying
FLAT = Shard("flat")
OPAQUE = Array((), "opaque", 0)
"""The array of a value whose shape the graph does not know, such as a kernel's saved activations."""


class Type(NamedTuple):
    """How a value lies on a mesh."""

    array: Array
    """What each device holds."""
    mesh: Mesh
    placements: tuple[tuple[Span, Placement], ...]
    """For every part of the mesh's axes. Flat shards come last, in the order in which they were cut."""

    @property
    def layout(self) -> dict[str, Placement]:
        """The placement along each axis, or part of one, that has more than one device."""
        outermost_first = sorted(self.placements, key=lambda entry: -entry[0].stride)
        return {label(self.mesh, span): placement for span, placement in outermost_first}

    def __repr__(self) -> str:
        layout = "".join(f", {axis}: {placement}" for axis, placement in self.layout.items())
        return f"<{self.array} on {printing.devices(self.mesh)}{layout}>"


def type_of(array: Array, mesh: Mesh, *placed: tuple[Spans, Placement]) -> Type:
    """A type that is replicated but along the `placed` axes. A later placement overrides an earlier."""
    result = Type(array, mesh, tuple((span, Replicate()) for span in spans(mesh)))
    for axes, placement in placed:
        result = placing(result, axes, placement)
    return result


def placing(type_: Type, axes: Spans, placement: Placement) -> Type:
    """`type_` with `placement` along `axes`."""
    entries = [entry for entry in _cut(type_, axes) if not _is_inside(entry[0], axes)]
    entries += [(span, placement) for span in axes]
    ordered = sorted((e for e in entries if e[1] != FLAT), key=lambda entry: -entry[0].stride)
    ordered += [entry for entry in entries if entry[1] == FLAT]
    return type_._replace(placements=_joined(ordered))


def lie_alike(first: Type, second: Type) -> bool:
    """Whether the two have the same mesh and layout, whatever their arrays."""
    return first is second or (first.mesh == second.mesh and first.placements == second.placements)


def placements_along(type_: Type, axes: Spans) -> set[Placement]:
    return {placement for span, placement in _cut(type_, axes) if _is_inside(span, axes)}


def axes_where(type_: Type, placement: Placement | type[Placement]) -> Spans:
    """The axes along which `type_` has this placement, or one of this class."""
    return tuple(span for span, own in type_.placements if placement in (own, type(own)))


def with_rows(array: Array, rows: int) -> Array:
    return replace(array, shape=(rows, *array.shape[1:]))


def _cut(type_: Type, axes: Spans) -> list[tuple[Span, Placement]]:
    return [(part, own) for span, own in type_.placements for part in cut_at(span, axes)]


def _is_inside(span: Span, axes: Spans) -> bool:
    return any(axis.contains(span) for axis in axes)


def _joined(entries: Iterable[tuple[Span, Placement]]) -> tuple[tuple[Span, Placement], ...]:
    """With neighbouring parts of an axis as one where they are placed alike, so that types compare."""
    joined: list[tuple[Span, Placement]] = []
    for span, placement in entries:
        if joined:
            outer, outer_placement = joined[-1]
            if (outer.axis, outer.stride, outer_placement) == (span.axis, span.extent, placement):
                joined.pop()
                span = span._replace(size=span.size * outer.size)
        joined.append((span, placement))
    return tuple(joined)
