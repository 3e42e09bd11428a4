"""The closed set of primitives that turn one type into another, each with its typing rule.

They are all that the verifier, the simulator and the runtime know of communication. A primitive names
axes, never devices, so a plan does not grow with its mesh.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from piper.errors import StrategyError
from piper.ir.assembly import Assembly
from piper.ir.mesh import Mesh, SubAxes, axes_of, groups, label, size_of, without
from piper.ir.nodes import Devices
from piper.ir.regions import Array
from piper.ir.routes import Routes
from piper.ir.types import (
    FLAT,
    Owned,
    Partial,
    Placement,
    Replicate,
    Routed,
    Type,
    Varying,
    axes_where,
    placements_along,
    placing,
    type_of,
    with_rows,
)


class TypeMismatch(StrategyError):
    """A primitive was given a value of a type that it does not take."""


@dataclass(frozen=True)
class AllReduce:
    """Partial -> Replicate."""

    kind: ClassVar[str] = "all_reduce"
    axes: SubAxes
    op: str = "sum"

    def describe(self, array: Array) -> Array:
        return array

    def result(self, operand: Type) -> Type:
        _require(self, operand, Partial(self.op))
        return placing(operand, self.axes, Replicate())


@dataclass(frozen=True)
class ReduceScatter:
    """Partial -> Shard("flat"), or `owned`. Each device gets its part of the first dimension."""

    kind: ClassVar[str] = "reduce_scatter"
    axes: SubAxes
    owned: Owned | None = None

    def describe(self, array: Array) -> Array:
        if self.owned:
            return with_rows(array, self.owned.largest)
        _check_rows(self, array)
        return with_rows(array, array.shape[0] // size_of(self.axes))

    def result(self, operand: Type) -> Type:
        _require(self, operand, Partial())
        scattered = placing(operand, self.axes, self.owned or FLAT)
        return scattered._replace(array=self.describe(operand.array))


@dataclass(frozen=True)
class AllGather:
    """Shard("flat"), or `owned` -> Replicate. The parts are joined along the first dimension."""

    kind: ClassVar[str] = "all_gather"
    axes: SubAxes
    owned: Owned | None = None

    def describe(self, array: Array) -> Array:
        if self.owned:
            return with_rows(array, self.owned.size)
        if not array.shape:
            raise TypeMismatch(f"all_gather joins along the first dimension, which {array} lacks.")
        return with_rows(array, array.shape[0] * size_of(self.axes))

    def result(self, operand: Type) -> Type:
        _require(self, operand, self.owned or FLAT)
        gathered = placing(operand, self.axes, Replicate())
        if placing(gathered, self.axes, self.owned or FLAT) != operand:
            raise TypeMismatch(
                "all_gather would join the shards in another order than they were cut in.\n"
                "Gather first along the axis that was scattered last."
            )
        return gathered._replace(array=self.describe(operand.array))


@dataclass(frozen=True)
class AllToAll:
    """Varying <-> Routed: an all-to-all of as many rows as the model has chosen for each device.

    The leg "open" takes the counts of rows too, and gives a route. "along" sends other rows by that
    route, and "back" returns rows by it.
    """

    kind: ClassVar[str] = "all_to_all"
    axes: SubAxes
    routed: Routed
    leg: Literal["open", "along", "back"]

    def describe(self, array: Array) -> Array:
        return array  # on average

    def result(self, operand: Type) -> Type:
        if self.leg == "back":
            _require(self, operand, self.routed)
            return placing(operand, self.axes, Varying())
        _require(self, operand, Varying())
        return placing(operand, self.axes, self.routed)


@dataclass(frozen=True)
class EvenAllToAll:
    """Varying -> Varying. Each device sends an equal part of the first dimension to every member."""

    kind: ClassVar[str] = "all_to_all"
    axes: SubAxes

    def describe(self, array: Array) -> Array:
        _check_rows(self, array)
        return array

    def result(self, operand: Type) -> Type:
        _require(self, operand, Varying())
        return operand


@dataclass(frozen=True)
class Shift:
    """Varying -> Varying. Each device gets the value of the member `by` places before it, in a ring."""

    kind: ClassVar[str] = "shift"
    axes: SubAxes
    by: int

    def describe(self, array: Array) -> Array:
        return array

    def result(self, operand: Type) -> Type:
        _require(self, operand, Varying())
        return operand


@dataclass(frozen=True)
class Assemble:
    """Varying <-> Owned: an all-to-all of the slices of weights, or of their gradients.

    The leg "in" reads several buckets, and gives each device the whole weights that it owns. The leg
    "back" returns their slices to the buckets.
    """

    kind: ClassVar[str] = "all_to_all"
    axes: SubAxes
    assembly: Assembly
    leg: Literal["in", "back"]

    def describe(self, array: Array) -> Array:
        return array  # of the device that has the most

    def result(self, operand: Type) -> Type:
        if self.leg == "back":
            _require(self, operand, Owned())
            return placing(operand, self.axes, Varying())
        _require(self, operand, Varying())
        return placing(operand, self.axes + axes_where(operand, Owned), Owned())


@dataclass(frozen=True)
class Transfer:
    """The same layout on another mesh: each device sends to the one in its place there."""

    kind: ClassVar[str] = "transfer"
    target: Mesh

    def describe(self, array: Array) -> Array:
        return array

    def result(self, operand: Type) -> Type:
        if axes_of(self.target) != axes_of(operand.mesh):
            raise TypeMismatch(f"A transfer to {self.target!r} pairs no devices with {operand}.")
        return operand._replace(mesh=self.target)


@dataclass(frozen=True)
class ManyToMany(Transfer):
    """The same value on a mesh with other axes: each piece goes to all devices that are to have it."""

    routes: Routes

    def result(self, operand: Type) -> Type:
        source, target, pieces = self.routes.source, self.routes.target, self.routes.pieces
        copies = without(axes_of(source.mesh), source.replicas + source.shared)
        rows = placements_along(operand, source.replicas) or {Varying()}
        fits = (
            (operand.mesh, self.target) == (source.mesh, target.mesh)
            and operand.pieces * size_of(source.replicas) == pieces
            and pieces % size_of(target.replicas) == 0
            and [axis.size for axis in source.shared] == [axis.size for axis in target.shared]
            and placements_along(operand, copies) <= {Replicate()}
            and placements_along(operand, source.shared) <= {Varying(), FLAT}
            and rows in ({Varying()}, {Replicate()}, {FLAT})
        )
        if not fits:
            raise TypeMismatch(f"The routes of this transfer are not those of {operand}.")
        result = type_of(operand.array, target.mesh, (target.replicas, rows.pop()))
        for ours, theirs in zip(source.shared, target.shared, strict=True):
            result = placing(result, (theirs,), *placements_along(operand, (ours,)))
        return result._replace(pieces=pieces // size_of(target.replicas))


CollectivePrimitive = (
    AllReduce | ReduceScatter | AllGather | AllToAll | Assemble | EvenAllToAll | Shift
)
Primitive = CollectivePrimitive | Transfer


def owners_of(primitive: Primitive) -> Owned | None:
    """For a gather or a reduce-scatter whose parts go by ownership: those parts."""
    return primitive.owned if isinstance(primitive, AllGather | ReduceScatter) else None


def _require(primitive: CollectivePrimitive, operand: Type, placement: Placement) -> None:
    if placements_along(operand, primitive.axes) != {placement}:
        axes = ", ".join(label(operand.mesh, axis) for axis in primitive.axes)
        raise TypeMismatch(
            f"{primitive.kind} takes a value that is {placement} along {axes}, not {operand}."
        )


def _check_rows(primitive: CollectivePrimitive, array: Array) -> None:
    members = size_of(primitive.axes)
    if not array.shape or array.shape[0] % members:
        raise TypeMismatch(
            f"{primitive.kind} cannot cut the first dimension of {array} into {members} equal "
            "parts.\nFlatten the tensor, and pad it to a multiple of comm.size."
        )


@dataclass(frozen=True, eq=False)
class Conversion:
    """One primitive, applied to a value of some type. It is one node."""

    primitive: Primitive
    mesh: Mesh
    """The devices that take part. For a transfer, the senders."""
    operand: Type

    @cached_property
    def groups(self) -> tuple[Devices, ...]:
        """For a collective: the sets of devices within which it runs, all at once."""
        if isinstance(self.primitive, Transfer):
            return ()
        return groups(self.mesh, self.primitive.axes)

    @cached_property
    def nbytes(self) -> int:
        """What each device communicates. For a gather or a reduce-scatter, the size of the whole."""
        if isinstance(self.primitive, ManyToMany):  # that of the device with the most
            return self.piece_bytes * self.primitive.routes.most_pieces
        return self.piece_bytes * self.operand.pieces

    @property
    def piece_bytes(self) -> int:
        """What each device communicates for one piece of a microbatch."""
        array = self.operand.array
        if isinstance(self.primitive, AllToAll):
            return round(array.nbytes * (self.primitive.routed.capacity or 1))
        return max(array.nbytes, self.result_bytes)

    @cached_property
    def result_bytes(self) -> int:
        """The bytes that each device gets, for one piece of a microbatch."""
        return self.primitive.describe(self.operand.array).nbytes

    def result(self, given: Type) -> Type:
        """What it makes of a value of the type `given`. Raises `TypeMismatch` if it cannot take that."""
        return self._usual_result if given == self.operand else self.primitive.result(given)

    @cached_property
    def _usual_result(self) -> Type:
        return self.primitive.result(self.operand)
