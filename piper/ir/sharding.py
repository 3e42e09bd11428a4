"""How a model's work is divided: along its weights, along its tokens, and into pieces."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate
from typing import Literal

from piper.ir.mesh import SubAxes, size_of, without
from piper.ir.regions import Array, Origin


@dataclass(frozen=True)
class Cut:
    """How tensor parallelism shards one matrix: along `axis`, each device holds an equal part of each
    section. Fused QKV has three."""

    axis: int
    sections: tuple[int, ...]

    def held(self, rank: int, ways: int) -> list[int]:
        """The indices along the axis that one device holds."""
        starts = accumulate(self.sections, initial=0)
        return [
            start + rank * size // ways + step
            for start, size in zip(starts, self.sections, strict=False)
            for step in range(size // ways)
        ]

    def local(self, array: Array, ways: int) -> Array:
        shape = list(array.shape)
        shape[self.axis] //= ways
        return replace(array, shape=tuple(shape))

    def part(self, rank: int) -> int:
        """Which of the equal runs of the elements at those indices the device holds."""
        return 0


@dataclass(frozen=True)
class DividedCut(Cut):
    """The cut of stacked experts that `shard` divides too. Its ranks and ways count both."""

    sliced: SubAxes
    """The axes of both."""
    experts: SubAxes
    """Those of them along which devices have other experts."""

    def _place(self, rank: int, axes: SubAxes) -> int:
        place, stride = 0, size_of(self.sliced)
        for axis in self.sliced:
            stride //= axis.size
            if axis in axes:
                place = place * axis.size + rank // stride % axis.size
        return place

    def part(self, rank: int) -> int:
        return self._place(rank, self.experts)

    def rank(self, rank: int) -> int:
        """The device's place among those that share the same experts."""
        return self._place(rank, without(self.sliced, self.experts))

    def held(self, rank: int, ways: int) -> list[int]:
        return super().held(self.rank(rank), ways // size_of(self.experts))

    def local(self, array: Array, ways: int) -> Array:
        shape = list(super().local(array, ways // size_of(self.experts)).shape)
        shape[self.experts_axis(array)] //= size_of(self.experts)
        return replace(array, shape=tuple(shape))

    @staticmethod
    def experts_axis(array: Array) -> int:
        """The first axis, or the second in one layer of a stack."""
        return next(axis for axis, size in enumerate(array.shape) if size > 1)


Work = Mapping[Origin, bool]
"""For each region of the captured model: whether a directive has selected it."""

Attention = Literal["ring", "ulysses", "gather"]


@dataclass(frozen=True)
class TokenShards:
    """The `ways` devices along `axis` each have a share of the tokens in some work."""

    axis: str
    ways: int
    work: Work
    attention: Attention | None
    """How queries meet the other devices' keys. None for sequence parallelism, in which the work on
    cut matrices, attention included, has all tokens."""
    origin: str


@dataclass(frozen=True)
class Pieces:
    """Some work is done in pieces, which `tag` numbers, and joined where it ends."""

    tag: str
    sizes: tuple[int, ...]
    """In proportion."""
    axis: Literal[0, 1]
    """Of the batch's arrays: their rows, or their tokens."""
    work: Work
    origin: str


@dataclass(frozen=True)
class Fold:
    """The `ways` devices along `axis` have different tokens in the layers with these experts."""

    axis: str
    ways: int
    weights: frozenset[str]


@dataclass(frozen=True)
class WeightCuts:
    """Tensor parallelism of one degree: the cut of each weight among the `ways` devices along `axis`."""

    ways: int = 1
    weights: Mapping[str, Cut] = field(default_factory=dict)
    origin: str | None = None
    """Of the directive that has cut those."""
    axis: str = "tp"
    experts: Mapping[str, Cut] = field(default_factory=dict)
    """As `weights`, for stacked experts. A fold along the same axis takes the place of these."""
    forced: frozenset[str] = frozenset()
    """The weights of the experts that the user has asked by name to cut. No fold undoes that."""
    left_whole: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The weights of the experts that were selected and could not be cut, each with the reason."""

    def of(self, name: str) -> Cut | None:
        return self.weights.get(name) or self.experts.get(name)


@dataclass(frozen=True)
class Cuts:
    """All that divides a model's regions. Axes go by the labels of their degrees."""

    matrices: tuple[WeightCuts, ...] = ()
    """For each degree of tensor parallelism. No weight is in two."""
    tokens: tuple[TokenShards, ...] = ()
    pieces: tuple[Pieces, ...] = ()
    replicas: int | None = None
    """If the trace is of the whole batch, whose rows the replicas share: how many of them there are."""
    folds: tuple[Fold, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.matrices or self.tokens or self.pieces or self.replicas)

    @property
    def weights(self) -> dict[str, Cut]:
        """The cuts of all degrees, but for those of experts."""
        return {name: cut for each in self.matrices for name, cut in each.weights.items()}

    def along(self, axis: str) -> WeightCuts | None:
        return next((each for each in self.matrices if each.axis == axis), None)

    def with_matrices(self, new: WeightCuts) -> "Cuts":
        """With `new` in the place of the cuts along its axis."""
        return replace(self, matrices=(*(m for m in self.matrices if m.axis != new.axis), new))

    @cached_property
    def in_effect(self) -> tuple[WeightCuts, ...]:
        """`matrices`, without what they say of the experts that are folded along the same axis."""

        def unfolded(own: WeightCuts) -> WeightCuts:
            folds = (fold.weights for fold in self.folds if fold.axis == own.axis)
            folded = frozenset[str]().union(*folds) - own.forced
            return replace(
                own,
                experts={name: cut for name, cut in own.experts.items() if name not in folded},
                left_whole={
                    name: why for name, why in own.left_whole.items() if name not in folded
                },
            )

        return tuple(map(unfolded, self.matrices))

    def cutting(self, name: str) -> WeightCuts | None:
        """The tensor parallelism that cuts a weight, if any does."""
        return next((each for each in self.in_effect if each.of(name)), None)
