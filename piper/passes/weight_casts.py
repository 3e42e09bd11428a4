"""Decides which weights are cast once a step, in the place of a cast in every pass.

Under mixed precision, a weight that is not sharded gets one 16-bit copy, which all its kernels borrow.
Of a sharded one, each device casts its shard, and the gathers move that.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from piper.ir.casts import Casts, casts_in, casts_in_all
from piper.ir.mesh import Mesh
from piper.ir.ops import Buffer
from piper.ir.regions import Array, RegionGraph, Weight
from piper.ir.signatures import Declared
from piper.ir.types import type_of
from piper.passes.buckets import Bucket
from piper.passes.param_layouts import ParamLayout
from piper.util import printing


def with_casts(layouts: Mapping[str, ParamLayout], trace: RegionGraph) -> dict[str, ParamLayout]:
    """`layouts`, in which a sharded weight is gathered in the type that all its kernels cast it to."""
    casts = casts_in_all(trace)
    return {
        name: replace(own, gathered_as=casts.get(name)) if own.sharded and not own.on_host else own
        for name, own in layouts.items()
    }


def for_evaluation(buckets: Sequence[Bucket], trace: RegionGraph) -> list[Bucket]:
    """Training's buckets. One of which `trace` reads a weight with no cast is gathered as it is stored."""
    casts = casts_in_all(trace)
    used = {name for region in trace.regions for name in region.weights}

    def fitted(bucket: Bucket) -> Bucket:
        element = bucket.layout.gathered_as
        if not element or all(casts.get(name) == element for name in used & {*bucket.weights}):
            return bucket
        return replace(bucket, layout=replace(bucket.layout, gathered_as=None))

    return list(map(fitted, buckets))


def casts_by_region(trace: RegionGraph, buckets: Sequence[Bucket]) -> dict[int, Casts]:
    """For each region that has any: the weights that its kernels are given already cast."""
    as_stored = {
        name
        for bucket in buckets
        if bucket.is_lent and not bucket.layout.gathered_as
        for name in bucket.weights
    }
    by_region = {
        index: {
            name: element for name, element in casts_in(region).items() if name not in as_stored
        }
        for index, region in enumerate(trace.regions)
    }
    return {index: casts for index, casts in by_region.items() if casts}


class CastCopies:
    """The buffers with the cast copies of weights that are not sharded.

    Weights share one if the same regions use them, so that it is made just before its first use.
    """

    def __init__(
        self, casts: Mapping[int, Casts], buckets: Sequence[Bucket], weights: Mapping[str, Weight]
    ) -> None:
        self._arrays = {name: weight.array for name, weight in weights.items()}
        self._arrays |= {
            name: own for bucket in buckets for name, own in bucket.flat.arrays.items()
        }
        lent = {name for bucket in buckets if bucket.is_lent for name in bucket.weights}
        users: dict[tuple[str, Array], list[int]] = defaultdict(list)
        for index, of_region in casts.items():
            for name, element in of_region.items():
                if name not in lent:
                    users[name, element].append(index)
        groups: dict[tuple[tuple[int, ...], Array], list[str]] = defaultdict(list)
        for (name, element), regions in users.items():
            groups[tuple(regions), element].append(name)
        self._of_region: dict[int, list[tuple[int, Array, list[str]]]] = defaultdict(list)
        for number, ((sharing, element), names) in enumerate(groups.items()):
            for index in sharing:
                self._of_region[index].append((number, element, names))

    def borrowed_by(self, region: int, mesh: Mesh) -> Iterator[tuple[str, Buffer]]:
        """The buffers in which a region's kernels find their copies, each with its name."""
        for number, element, names in self._of_region.get(region, ()):
            array = replace(element, shape=(sum(self._arrays[name].size for name in names),))
            title = f"the weights of {printing.some(names, 1)} in {element.dtype}"
            holds = Declared.of(title, type_of(array, mesh))
            yield f"cast{number}", Buffer("cast weights", "", holds, tuple(names))
