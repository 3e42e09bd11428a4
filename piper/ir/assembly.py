"""`Assembly`: weights that are computed with in slices, and put together on one device to be updated."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from piper.ir.regions import Array
from piper.ir.sharding import Cut


class AssembledWeight(NamedTuple):
    """One such weight, and the device that updates it."""

    array: Array
    """The whole weight's shape and type."""
    cut: Cut | None
    """None for experts, whose slices lie one after another."""
    shard: int
    """The place, along the axes of ZeRO's shards, of the group that stores its slices."""
    slice: int
    """The place of its owner within that group."""


@dataclass(frozen=True, eq=False)
class Assembly:
    """The weights of one type that travel in one all-to-all, within groups of `ways` devices."""

    weights: Mapping[str, AssembledWeight]
    ways: int

    def stored_elements(self, shard: int) -> int:
        """How many elements each device of one group has in slices."""
        return sum(self.owned_elements(shard, place) for place in range(self.ways)) // self.ways

    def owned_elements(self, shard: int, slice_: int) -> int:
        """How many elements one device has in whole weights."""
        return self._owned[shard, slice_]

    @property
    def most_elements(self) -> int:
        """The most elements that any device has, in slices or in whole weights."""
        return max(self._owned.values())

    @cached_property
    def _owned(self) -> Counter[tuple[int, int]]:
        owned: Counter[tuple[int, int]] = Counter()
        for weight in self.weights.values():
            owned[weight.shard, weight.slice] += weight.array.size
        return owned
