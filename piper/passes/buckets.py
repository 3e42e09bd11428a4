"""Groups weights into buckets, which are stored and communicated as one buffer each."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from piper.errors import StrategyError
from piper.ir.nodes import Devices, interned
from piper.ir.regions import Array, Weight
from piper.ir.sharding import Cut
from piper.ir.strategy import Replication, StrategySpec, across_replicas, neighbours
from piper.passes.param_sharding import Use
from piper.util import printing
from piper.util.source_info import blame

DEFAULT_BYTES = 8 * 2**20
ALIGNMENT = 64
"""In bytes. XLA takes no view of memory that is less aligned."""
LEAST_FROZEN_BYTES = 2**16
"""Smaller frozen weights, such as a layer's rotary table, are not worth a gather."""


@dataclass(frozen=True)
class FlatBuffer:
    """A flat buffer of weights, or of their gradients, cut into equal shards wherever that falls."""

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

    @property
    def nbytes(self) -> int:
        return self.shard_size * self.ways * self.element.itemsize

    @cached_property
    def widening(self) -> int:
        """How many times as large as the weights their gradients are."""
        return self.element.accumulator.itemsize // self.element.itemsize

    def elements(self, name: str, shard: int) -> range:
        """Which elements of the flattened weight lie in `shard`: any number, from none to all."""
        start, size = shard * self.shard_size - self.offsets[name], self.arrays[name].size
        return range(*(min(max(end, 0), size) for end in (start, start + self.shard_size)))


class ShardCoord(NamedTuple):
    """Which part of a bucket a device holds."""

    slice: int
    shard: int
    copy: int
    """Counts the devices that hold the same."""


@dataclass(frozen=True)
class Bucket:
    """The `layout` is that of one slice: some of the experts, or one device's part of a cut."""

    layout: FlatBuffer
    slices: int
    tensor: int
    cuts: Mapping[str, Cut]
    meshes: tuple[Devices, ...]
    replication: Replication
    trained: bool
    tied: bool
    """Whether each of its weights is used by several regions, which may run far apart."""
    origin: str | None
    """Of the directive that divides it."""

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(self.layout.arrays)

    @property
    def sharded(self) -> bool:
        return self.layout.ways > 1

    @property
    def pieces(self) -> int:
        return self.slices * self.layout.ways * (self.tensor if self.cuts else 1)

    def groups(self, mesh: Devices) -> tuple[Devices, ...]:
        """The devices that gather from each other, in the order of their shards."""
        return _groups(mesh, self.tensor, self.slices, self.layout.ways)

    @cached_property
    def copies(self) -> tuple[Devices, ...]:
        """For each piece in turn, the devices that sum its gradient. The first of them owns it.

        Pieces come round again for each device of a tensor-parallel group that repeats the work.
        """
        return _copies(self.meshes, self.tensor, self.slices, self.layout.ways)

    @property
    def contributors(self) -> tuple[Devices, ...]:
        """For each slice, the devices whose terms make up its gradient, however it is sharded."""
        return _copies(self.meshes, self.tensor, self.slices, 1)

    @cached_property
    def seats(self) -> dict[int, ShardCoord]:
        return {
            device: ShardCoord(
                *divmod(piece % self.pieces, self.layout.ways), copy + piece // self.pieces
            )
            for piece, holders in enumerate(self.copies)
            for copy, device in enumerate(holders)
        }


def _by_slice(mesh: Devices, tensor: int, slices: int, ways: int) -> Iterator[tuple[Devices, ...]]:
    """For each slice, the groups of devices that hold one copy of it between them."""
    for replicas in across_replicas(mesh, tensor):
        for holders in zip(*neighbours(replicas, slices), strict=True):
            yield neighbours(holders, ways)


@lru_cache(maxsize=1024)
def _groups(mesh: Devices, *division: int) -> tuple[Devices, ...]:
    return interned(tuple(group for groups in _by_slice(mesh, *division) for group in groups))


@lru_cache(maxsize=1024)
def _copies(meshes: tuple[Devices, ...], *division: int) -> tuple[Devices, ...]:
    slices = zip(*(_by_slice(mesh, *division) for mesh in meshes), strict=True)
    groups = ([group for own in by_mesh for group in own] for by_mesh in slices)
    return interned(tuple(holders for each in groups for holders in zip(*each, strict=True)))


def fill_buckets(
    work: StrategySpec, weights: Mapping[str, Weight], uses: Mapping[str, Use]
) -> list[Bucket]:
    """In the order in which the backward pass finishes with their weights."""
    trained = {name for region in work.regions for name in region.gradient_weights}
    filling: dict[object, tuple[list[str], int]] = {}
    filled: list[list[str]] = []
    # A weight that several regions use is finished by the first of them.
    for name in reversed(dict.fromkeys(name for region in work.regions for name in region.weights)):
        weight, use = weights[name], uses[name]
        replication = use.replication
        sharded, nbytes = _ways(use, weight, name in trained) > 1, weight.array.nbytes // use.parts
        if name not in trained and weight.trainable and use.parts > 1:
            with blame(use.origin):
                raise StrategyError(
                    f"The optimizer holds {name}, but no gradient reaches it.\n"
                    "Freeze it with capture(..., trainable=)."
                )
        if name not in trained and not sharded and use.parts == 1:
            continue
        # What is gathered or reduced for each microbatch follows the regions that use it.
        follows = sharded and replication.zero >= 2
        by_region = follows and (replication.bucket_bytes is None or len(use.regions) > 1)
        limit = replication.bucket_bytes or (float("inf") if follows else DEFAULT_BYTES)
        kind = (
            *map(frozenset, (use.meshes, use.stages, use.regions if by_region else ())),
            *(replication.joinable, weight.part, weight.array.dtype, name in trained),
            *(use.slices, use.tensor, use.parts, sharded),
        )
        names, held = filling.get(kind, ([], 0))
        if not names or held + nbytes > limit:
            names, held = [], 0
            filled.append(names)
        names.append(name)
        filling[kind] = names, held + nbytes

    buckets = []
    for names in filled:
        first, use = names[0], uses[names[0]]
        arrays = {name: _slice_of(weights[name].array, uses[name]) for name in names}
        layout = FlatBuffer(arrays, _ways(use, weights[first], first in trained))
        buckets.append(
            Bucket(
                layout,
                use.slices,
                use.tensor,
                {name: cut for name in names if (cut := uses[name].cut)},
                tuple(sorted(use.meshes)),
                use.replication,
                trained=first in trained,
                tied=len(use.regions) > 1,
                origin=use.origin if use.parts > 1 else use.replication.origin,
            )
        )
    return buckets


def _slice_of(array: Array, use: Use) -> Array:
    if use.cut:
        return use.cut.local(array, use.tensor)
    return array if use.slices == 1 else replace(array, shape=(array.size // use.slices,))


def _ways(use: Use, weight: Weight, trained: bool) -> int:
    """Into how many shards ZeRO cuts a weight, or each slice of it."""
    replication, mesh = use.replication, min(use.meshes)[:: use.tensor]
    ways = (replication.shard_ways or len(mesh)) if replication.zero else 1
    if len(mesh) % ways:
        with blame(replication.origin):
            raise StrategyError(
                f"shard_ways={ways} does not divide the {printing.count(len(mesh), 'replica')} on "
                f"{printing.devices(mesh)}.\nChoose a divisor of {len(mesh)}, or place the work on "
                "more devices."
            )
    large = not weight.trainable and weight.array.nbytes // use.parts >= LEAST_FROZEN_BYTES
    if trained or (large and replication.zero == 3):
        return math.gcd(ways, len(mesh) // use.slices)
    return 1
