"""What the compiler knows of a model: regions, the values between them, and weights.

Nothing here says which framework a region came from.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal, NamedTuple, Protocol

from piper.ir.op_lists import OpList, Unpriced
from piper.ir.tags import Tags


@dataclass(frozen=True, slots=True)
class Array:
    """The shape and element type of a value, in no particular framework.

    Args:
        shape: The size of each dimension.
        dtype: The element type's name, such as "bfloat16".
        itemsize: The bytes of one element.

    Example:
        >>> import piper
        >>> piper.Array((4, 8), "bfloat16", 2).nbytes
        64
    """

    shape: tuple[int, ...]
    dtype: str
    itemsize: int

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The number of bytes."""
        return self.size * self.itemsize

    @property
    def accumulator(self) -> "Array":
        """The `Array` in which its gradients are summed: float32 for narrower floats, and else itself.

        In 16 bits, the rounding error would grow with the number of microbatches.
        """
        is_narrow = self.dtype.startswith(("float", "bfloat")) and self.itemsize < 4
        return Array(self.shape, "float32", 4) if is_narrow else self

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class Undivided(NamedTuple):
    """Why a weight that stacks several layers is not one weight for each."""

    reason: str
    """The end of a sentence."""
    is_on_one_stage: bool = False
    """Whether one region computes with all of it, and the layers get their slices of the result."""


@dataclass(frozen=True, slots=True)
class Weight:
    """A parameter or a buffer, as `Tape.weight` declares it.

    Args:
        array: Its shape and type.
        trainable: Whether it trains.
        part: The number of the part of a composed model that owns it. The tape sets this.
        is_stacked: Whether it is one layer of a stack, whose axis it keeps in front with a length of 1.
        undivided: If it stacks several layers and is not one weight for each, the reason.
    """

    array: Array
    trainable: bool
    part: int = 0
    is_stacked: bool = field(default=False, repr=False)
    undivided: Undivided | None = field(default=None, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class OpCounts:
    """The arithmetic and the memory traffic of one kernel. Counts can be added with `+`.

    Args:
        flops: Its floating-point operations.
        bytes_moved: The bytes that it reads from memory and writes to it.
        operations: The number of operators in it.
    """

    flops: int = 0
    bytes_moved: int = 0
    operations: int = 0

    def __add__(self, other: "OpCounts") -> "OpCounts":
        return OpCounts(
            self.flops + other.flops,
            self.bytes_moved + other.bytes_moved,
            self.operations + other.operations,
        )


@dataclass(frozen=True, slots=True)
class Footprint:
    """What a region's kernels compute and hold, for predictions.

    Args:
        forward: The counts of the forward pass.
        backward_inputs: Those of the half of the backward pass that computes the inputs' gradients
            (BI).
        backward_weights: Those of the half that computes the weights' gradients (BW).
        saved_bytes: What is held from the forward pass until BI.
        saved_for_bw_bytes: What is held from BI until BW.
        listing: The same operator by operator, which the built-in frontends give. Without it,
            predictions rest on the sums alone.
    """

    forward: OpCounts
    backward_inputs: OpCounts
    backward_weights: OpCounts
    saved_bytes: int
    saved_for_bw_bytes: int
    listing: OpList | None = field(default=None, compare=False, repr=False)

    def effort(self, pass_: str) -> OpCounts:
        """The counts of one pass.

        Args:
            pass_: "F", "BI", "BW", or "B" for both halves.
        """
        if pass_ == "B":
            return self.backward_inputs + self.backward_weights
        return {"F": self.forward, "BI": self.backward_inputs, "BW": self.backward_weights}[pass_]


class KernelInfo(Protocol):
    """A region's kernels, of which the compiler sees only the outside."""

    @property
    def key(self) -> str:
        """Equal for regions that run the same kernels on the same shapes."""

    @property
    def footprint(self) -> Footprint: ...

    def keeping_matmuls(self) -> "KernelInfo":
        """Kernels that save only inputs and the results of matmuls, and work out the rest again."""


ExchangeKind = Literal["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "shift"]


class Exchange(NamedTuple):
    """A collective of activations among the devices that share some work. It starts after its region.

    It works along the first dimension, and a shift goes to the next device. The backward pass has its
    transpose: a gather for a reduce-scatter and the reverse, a shift the other way, and for an
    all-reduce nothing.
    """

    kind: ExchangeKind
    axis: str
    operand: int
    result: int
    op: str = "sum"
    """For an all-reduce: "sum" or "max"."""


class Origin(NamedTuple):
    """Which region of the captured model a region is a part of. Directives divide those, and never join."""

    part: int
    tags: Tags
    has_experts: bool
    occurrence: int


@dataclass(frozen=True, slots=True)
class Region:
    """A longest run of operations with the same tags: the unit that a strategy places and orders.

    Values are indices into `RegionGraph.values`.
    """

    tags: Tags
    source: str = field(compare=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    weights: tuple[str, ...]
    gradient_inputs: tuple[int, ...]
    gradient_outputs: tuple[int, ...]
    gradient_weights: tuple[str, ...]
    part: int
    kernels: KernelInfo = field(compare=False)
    experts: int = 0
    """If it is a layer of experts, how many. It then takes rows sorted by expert and how many each
    has, gives a row for each, and each of its weights is their equal parts one after another."""
    shared: frozenset[str] = frozenset()
    """The axes along which each device does a share of it, rather than all of it."""
    exchanges: tuple[Exchange, ...] = ()
    regathered: tuple[int, ...] = ()
    """The inputs that it does not save. The exchanges that gave them run again for its backward pass."""
    occurrence: int = 0
    """How many earlier regions of the captured model have the same tags."""
    piece: Tags = Tags()  # noqa: RUF009
    """If `split` has divided its work within a microbatch: those of its tags that say which piece."""
    fraction: float = field(default=1.0, compare=False)
    """That piece's share of the work."""

    @property
    def origin(self) -> Origin:
        tags = self.tags.without(*self.piece)
        return Origin(self.part, tags, bool(self.experts), self.occurrence)

    @property
    def has_backward(self) -> bool:
        return bool(self.gradient_outputs)


@dataclass(frozen=True, slots=True)
class RegionGraph:
    """One microbatch's forward pass, cut into regions in the order they were traced."""

    values: tuple[Array, ...]
    regions: tuple[Region, ...]
    feeds: tuple[int, ...]
    """The values that come from the host. The first, the microbatch's share of the whole loss,
    seeds the backward pass."""
    reports: tuple[int, ...]
    """The values that go back to the host. The first is the loss."""
    varying: Mapping[int, frozenset[str]] = field(default_factory=dict, hash=False)
    """By value, if it has any: the axes of shared work along which each device has another."""
    written_attention: frozenset[str] = frozenset()
    """The lines of the attention that is written out as matmuls, and lies in several regions."""

    @property
    def wiring(self) -> object:
        """Equal for traces that one plan can run: they differ only in shapes and kernels."""
        return self.regions, self.feeds, self.reports, self.varying

    @property
    def uncut(self) -> list[int]:
        """For each region: its number before devices came to share its work, which cut it smaller."""
        runs = groupby(self.regions, lambda region: (region.part, region.tags, region.experts))
        return [number for number, (_, pieces) in enumerate(runs) for _ in pieces]

    def axes_in(self, region: Region) -> frozenset[str]:
        """Those along which the devices of a region share its work, or have other values for it."""
        values = (self.varying.get(value, ()) for value in (*region.inputs, *region.outputs))
        return region.shared.union((each.axis for each in region.exchanges), *values)

    @property
    def exchanges(self) -> list[Exchange]:
        return [exchange for region in self.regions for exchange in region.exchanges]


@dataclass(frozen=True, slots=True)
class OptimizerCost:
    """What the optimizer needs for one weight. A shard of the weight needs its share of that.

    Args:
        state: The bytes of its state.
        moved: The bytes that go to and from memory in an update.
        scratch: The bytes that are held while this weight is updated.
        lingering: Of those, the bytes that are still held while the next one is.
        together: The bytes that are held for all weights at once.
        flops: The arithmetic of an update's matmuls, such as Muon's.
        dtype: The type in which those are done.
        unpriced: The operators of an update whose work these figures leave out, such as Shampoo's
            factorisations.
    """

    state: int = 0
    moved: int = 0
    scratch: int = 0
    lingering: int = 0
    together: int = 0
    flops: int = 0
    dtype: str = "float32"
    unpriced: tuple[Unpriced, ...] = ()


@dataclass(frozen=True)
class ParamPartition:
    """How a plan divides the weights, as far as an optimizer could tell.

    Attributes:
        spread: Whether they are on several meshes, so that none need hold them all.
        ways: For each weight that is divided among devices, the number of shards in which it is
            updated. That is 1 where a single device owns all of it.
    """

    spread: bool = False
    ways: Mapping[str, int] = field(default_factory=dict)


class WholeWeights(NamedTuple):
    """A group of weights that one device has to update, whole and together.

    Args:
        names: The weights.
        reason: Why, for errors, as in "Muon needs all of it at once".
    """

    names: tuple[str, ...]
    reason: str
