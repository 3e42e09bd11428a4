"""`FlatBuffer`: several weights packed into one array, which collectives can use as it is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from piper.ir.regions import Array
from piper.ir.types import Owned

ALIGNMENT = 64
"""In bytes. XLA takes no view of memory that is less aligned."""


@dataclass(frozen=True)
class FlatBuffer:
    """Weights of one type, or their gradients, end to end. It is cut into `ways` equal shards,
    wherever that falls, unless its weights have owners."""

    arrays: Mapping[str, Array]
    ways: int
    owned: Mapping[str, Owned] = field(default_factory=dict)
    """For all weights or none. What one place owns must lie together."""
    cast_itemsize: int | None = None
    """If it is also cast to a narrower type, in which its weights must be aligned too."""

    @property
    def element(self) -> Array:
        first = next(iter(self.arrays.values()))
        return Array((), first.dtype, first.itemsize)

    def _aligned(self, size: int) -> int:
        return size + -size % (ALIGNMENT // (self.cast_itemsize or self.element.itemsize))

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (self._aligned(array.size) for array in self.arrays.values())
        return dict(zip(self.arrays, accumulate(sizes, initial=0), strict=False))

    @cached_property
    def shards(self) -> Owned | None:
        """With owners: the part of the buffer that each has, padding included."""
        spans: dict[int, range] = {}
        for name, owned in self.owned.items():
            offset, size = self.offsets[name], self.arrays[name].size
            for place, elements in owned.parts:
                start = spans[place].start if place in spans else offset + elements.start
                stop = self._aligned(size) if elements.stop == size else elements.stop
                spans[place] = range(start, offset + stop)
        return Owned(tuple(sorted(spans.items()))) if spans else None

    @cached_property
    def shard_size(self) -> int:
        """The number of elements in the largest shard."""
        if self.shards:
            return self.shards.largest
        total = sum(self._aligned(array.size) for array in self.arrays.values())
        return self._aligned(-(-total // self.ways))

    @property
    def size(self) -> int:
        return self.shards.size if self.shards else self.shard_size * self.ways

    def span(self, shard: int) -> range:
        """Where `shard` lies in the buffer."""
        if self.shards:
            return self._spans.get(shard, range(0))
        return range(shard * self.shard_size, (shard + 1) * self.shard_size)

    @cached_property
    def _spans(self) -> dict[int, range]:
        return dict(self.shards.parts) if self.shards else {}

    def elements(self, name: str, shard: int) -> range:
        """Which elements of the flattened weight lie in `shard`: any number, from none to all."""
        span, offset, size = self.span(shard), self.offsets[name], self.arrays[name].size
        return range(*(min(max(end - offset, 0), size) for end in (span.start, span.stop)))

    def owner(self, name: str) -> int | None:
        """The shard that has been given all of a weight, if one has."""
        parts = self.owned[name].parts if self.owned else ()
        return parts[0][0] if len(parts) == 1 else None
