"""How tensor parallelism divides an array among the devices of a group."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate

from piper.ir.regions import Array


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


@dataclass(frozen=True)
class Cuts:
    """A model's tensor parallelism: the cut of each weight, among `ways` devices with the same rows."""

    ways: int = 1
    weights: Mapping[str, Cut] = field(default_factory=dict)
    origin: str | None = None
