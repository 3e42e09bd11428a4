"""Groups weights into buckets, which are stored and communicated as one value each."""

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import NamedTuple

from piper.ir.flat_buffer import ALIGNMENT, FlatBuffer
from piper.ir.mesh import STAGE_AXIS, Mesh, SubAxes, axes_of, coordinate, size_of, stacked, without
from piper.ir.regions import Array, Region, Weight
from piper.ir.sharding import Cut
from piper.ir.signatures import Declared, gradient_of
from piper.ir.types import FLAT, Partial, Type, Varying, placing, type_of, with_rows
from piper.passes.param_layouts import ParamLayout
from piper.util import printing

DEFAULT_BYTES = 8 * 2**20


class ShardCoord(NamedTuple):
    """Which part of a bucket a device holds."""

    slice: int
    shard: int
    copy: int
    """Counts the devices that hold the same in one island. The first speaks for them all."""


@dataclass(frozen=True)
class Bucket:
    """Weights that are laid out alike, with the types that they and their gradients go through.

    This is the one definition of what a device holds. The worker and the memory model both read it.
    """

    number: int
    flat: FlatBuffer
    """Of one slice: all of each weight, some of its experts, or one device's part of its cut."""
    layout: ParamLayout
    """That of its first weight."""
    cuts: Mapping[str, Cut]
    is_resident: bool
    """Whether a device keeps a whole copy, which each gather or reload fills again. Its shard lies
    within that, unless it is on the host."""
    assembled_on: Mapping[str, int]
    """For each weight whose slices are put together for the update: the slice's place where they are."""
    needed_whole: frozenset[str]
    """The weights that the optimizer cannot update in pieces."""

    @cached_property
    def weights(self) -> tuple[str, ...]:
        return tuple(self.flat.arrays)

    @property
    def meshes(self) -> tuple[Mesh, ...]:
        return self.layout.meshes

    @property
    def cohorts(self) -> tuple[Mesh, ...]:
        return self.layout.cohorts

    @property
    def trained(self) -> bool:
        return self.layout.trained

    @cached_property
    def pieces(self) -> int:
        """Into how many parts each weight is divided for its update."""
        return size_of(self.layout.sliced) * self.flat.ways

    @cached_property
    def is_flat(self) -> bool:
        """Whether Piper stores it as one flat array. If not, the frontend holds each weight whole."""
        return self.pieces > 1 or self.layout.on_host is not None

    @property
    def is_lent(self) -> bool:
        """Whether kernels find its weights in a buffer, which a gather or a reload fills."""
        return bool(self.layout.sharded or self.layout.on_host)

    @property
    def most_bytes(self) -> int | None:
        """What `bucket_mb` lets one collective carry. Too little to cut by means one weight each."""
        most = self.layout.storage.gradients.bucket_bytes
        return most if most and most >= ALIGNMENT else None

    @property
    def stored_name(self) -> str:
        """In a device's state, if the bucket is divided: the name of the part that the device updates."""
        return f"p{self.number}"

    @property
    def accumulator_name(self) -> str:
        """The name of the buffer that ends up with the reduced gradients of that part."""
        return f"s{self.number}"

    @property
    def is_uneven(self) -> bool:
        """Whether its devices update different amounts of it."""
        return bool(self.flat.owned or self.assembled_on)

    def is_updated_whole(self, name: str) -> bool:
        """Whether a divided weight has one owner, which updates all of it."""
        is_given_whole = not self.layout.sliced and self.flat.owner(name) is not None
        return is_given_whole or name in self.assembled_on

    def updated_shares(self, device: int) -> dict[str, Fraction]:
        """How much of each weight `device` updates. For flat shards, the mean over the devices."""
        shares = dict.fromkeys(self.weights, Fraction(1, self.pieces))
        if not self.is_uneven:
            return shares
        place, slices = self.coordinates(device), size_of(self.layout.sliced)
        for name in self.flat.owned:
            elements = self.flat.elements(name, place.shard)
            shares[name] = Fraction(len(elements), self.flat.arrays[name].size * slices)
        for name, slice_ in self.assembled_on.items():
            shares[name] *= slices if slice_ == place.slice else 0
        return shares

    def shard_size(self, device: int) -> int:
        """How many elements of the flat buffer `device` stores."""
        if not self.flat.owned:
            return self.stored.array.size
        return len(self.flat.span(self.coordinates(device).shard))

    def weight_bytes(self, device: int) -> int:
        """What `device` holds of the weights from step to step."""
        if self.layout.on_host and not self.is_resident:
            return 0
        size = self.used.array.size if self.is_resident else self.shard_size(device)
        return size * self.flat.element.itemsize

    @property
    def gradient_bytes(self) -> int:
        """What a device holds of the gradients from step to step. A flat bucket's last for one step."""
        return self.term.array.nbytes if self.trained and not self.is_flat else 0

    def coordinates(self, device: int) -> ShardCoord:
        mesh, sliced, sharded = self.used.mesh, self.layout.sliced, self.layout.sharded
        copies = without(axes_of(mesh), sliced + sharded + self.layout.islands)
        return ShardCoord(*(coordinate(mesh, device, axes) for axes in (sliced, sharded, copies)))

    # Types

    @cached_property
    def used(self) -> Type:
        """The type of the weights that kernels compute with."""
        return self._as_gathered(self._whole)

    @cached_property
    def sent(self) -> Type:
        """The type of the shards that a gather takes."""
        return self._as_gathered(self.stored)

    def _as_gathered(self, type_: Type) -> Type:
        element = self.layout.gathered_as
        return type_._replace(array=replace(element, shape=type_.array.shape)) if element else type_

    @cached_property
    def _whole(self) -> Type:
        if not self.is_flat:
            size = sum(array.size for array in self.flat.arrays.values())
        else:
            size = self.flat.size
        array = replace(self.flat.element, shape=(size,))
        varying = self.layout.sliced + (self.layout.islands if self.trained else ())
        return type_of(array, stacked(self.meshes), (varying, Varying()))

    @cached_property
    def stored(self) -> Type:
        """The type of the weights that the optimizer updates."""
        return self._sharded(self._whole)

    @cached_property
    def term(self) -> Type:
        """The type of the gradients that kernels add to."""
        stages = tuple(axis for axis in axes_of(self.used.mesh) if axis.name == STAGE_AXIS)
        summed: SubAxes = stages + self.layout.summed
        return placing(self.used._replace(array=self._whole.array.accumulator), summed, Partial())

    @cached_property
    def accumulated(self) -> Type:
        """The type of the gradients that collect over the step's microbatches."""
        return self._sharded(self.term)

    @cached_property
    def reduced(self) -> Type:
        """The type of the gradients that the optimizer takes."""
        return self.stored._replace(array=self.stored.array.accumulator)

    def where_updated(self, type_: Type) -> Type:
        """`type_` in the memory in which the optimizer works."""
        return type_._replace(memory="host") if self.layout.on_host else type_

    def _sharded(self, whole: Type) -> Type:
        if owned := self.flat.shards:
            array = with_rows(whole.array, owned.largest)
            return placing(whole, self.layout.sharded, owned)._replace(array=array)
        array = with_rows(whole.array, whole.array.size // self.flat.ways)
        return placing(whole, self.layout.sharded, FLAT)._replace(array=array)

    def weights_as(self, type_: Type) -> Declared:
        return Declared.of(f"the weights of {printing.some(self.weights, 1)}", type_)

    def gradients_as(self, type_: Type, weights: tuple[str, ...] | None = None) -> list[Declared]:
        """Its gradients: one value if it is flat, and else one for each weight, or each of `weights`."""
        if self.is_flat:
            return [Declared.of(f"the gradients of {printing.some(self.weights, 1)}", type_)]
        names = self.weights if weights is None else [n for n in weights if n in self.flat.arrays]
        return [Declared.of(gradient_of(name), type_) for name in names]


def fill_buckets(
    regions: tuple[Region, ...],
    weights: Mapping[str, Weight],
    layouts: Mapping[str, ParamLayout],
    apart: Sequence[Set[str]] = (),
) -> list[Bucket]:
    """Packs the weights into buckets, in the order in which the backward pass finishes with them.

    A sharded bucket has all its weights, or none, in each of the sets `apart`.
    """
    filling: dict[object, tuple[list[str], int]] = {}
    filled: list[list[str]] = []
    # A weight that several regions use is finished by the first of them.
    for name in reversed(dict.fromkeys(name for region in regions for name in region.weights)):
        weight, layout = weights[name], layouts[name]
        if not (layout.trained or layout.sliced or layout.sharded or layout.on_host):
            continue
        if layout.owned and len(layout.owned.parts) > 1:  # alone, each owner's rows lie together
            filled.append([name])
            continue
        kind = _Kind.of(weight, layout), tuple(name in names for names in apart if layout.sharded)
        nbytes = weight.array.nbytes // size_of(layout.sliced)
        names, held = filling.get(kind, ([], 0))
        if not names or held + nbytes > _most_bytes(layout):
            names, held = [], 0
            filled.append(names)
        names.append(name)
        filling[kind] = names, held + nbytes

    buckets = []
    for number, names in enumerate(filled):
        owned = {name: own for name in names if (own := layouts[name].owned)}
        if owned:
            owned = dict(sorted(owned.items(), key=lambda entry: entry[1].parts[0][0]))
            names = list(owned)
        assembled_on = {n: at for n in names if (at := layouts[n].assembled_on) is not None}
        needed_whole = frozenset(name for name in names if layouts[name].is_needed_whole)
        arrays = {name: _slice_of(weights[name].array, layouts[name]) for name in names}
        cuts = {name: cut for name in names if (cut := layouts[name].cut)}
        layout = layouts[names[0]]
        is_resident = not (layout.sharded and layout.storage.weights.axes)
        if layout.on_host and not layout.on_host.stays_on_device:
            is_resident = False
        cast_itemsize = layout.gathered_as.itemsize if layout.gathered_as else None
        flat = FlatBuffer(arrays, size_of(layout.sharded), owned, cast_itemsize)
        buckets.append(Bucket(number, flat, layout, cuts, is_resident, assembled_on, needed_whole))
    return buckets


def _follows_regions(layout: ParamLayout) -> bool:
    """Whether its whole weights or gradients exist only around the regions that use them."""
    if layout.on_host:
        return True
    return bool(layout.sharded and (layout.storage.weights.axes or layout.storage.gradients.axes))


def _most_bytes(layout: ParamLayout) -> float:
    usual = math.inf if _follows_regions(layout) else DEFAULT_BYTES
    return layout.storage.gradients.bucket_bytes or usual


class _Kind(NamedTuple):
    """What weights must have in common to share a bucket."""

    users: object
    axes: object
    options: object
    part: int
    dtypes: object
    trained: bool
    has_owner: bool

    @staticmethod
    def of(weight: Weight, layout: ParamLayout) -> "_Kind":
        has_size = layout.storage.gradients.bucket_bytes is not None
        by_region = _follows_regions(layout) and (not has_size or len(layout.regions) > 1)
        return _Kind(
            users=(layout.meshes, layout.stages, layout.regions if by_region else None),
            axes=(layout.sliced, layout.sharded, layout.summed),
            options=(*(spec.options for spec in layout.storage), layout.on_host),
            part=weight.part,
            dtypes=(weight.array.dtype, layout.gathered_as),
            trained=layout.trained,
            has_owner=layout.owned is not None,
        )


def _slice_of(array: Array, layout: ParamLayout) -> Array:
    slices = size_of(layout.sliced)
    if layout.cut:
        return layout.cut.local(array, slices)
    return array if slices == 1 else replace(array, shape=(array.size // slices,))
