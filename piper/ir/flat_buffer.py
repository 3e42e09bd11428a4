"""`FlatBuffer`: several weights packed into one array, which collectives can use as it is."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from piper.ir.regions import Array

ALIGNMENT = 64
"""In bytes. XLA takes no view of memory that is less aligned."""


@dataclass(frozen=True)
class FlatBuffer:
    """Weights of one type, or their gradients, end to end. It is cut into `ways` equal shards,
    wherever that falls."""

    arrays: Mapping[str, Array]
    ways: int

    @property
    def element(self) -> Array:
        first = next(iter(self.arrays.values()))
        return Array((), first.dtype, first.itemsize)

    def _aligned(self, size: int) -> int:
        return size + -size % (ALIGNMENT // self.element.itemsize)

    @cached_property
    def offsets(self) -> dict[str, int]:
        sizes = (self._aligned(array.size) for array in self.arrays.values())
        return dict(zip(self.arrays, accumulate(sizes, initial=0), strict=False))

    @cached_property
    def shard_size(self) -> int:
        total = sum(self._aligned(array.size) for array in self.arrays.values())
        return self._aligned(-(-total // self.ways))

    def elements(self, name: str, shard: int) -> range:
        """Which elements of the flattened weight lie in `shard`: any number, from none to all."""
        start, size = shard * self.shard_size - self.offsets[name], self.arrays[name].size
        return range(*(min(max(end, 0), size) for end in (start, start + self.shard_size)))
