"""Mixed precision: kernels that take their weights already cast, so that no pass has to cast them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol, runtime_checkable

from piper.ir.regions import Array, KernelInfo, Region, RegionGraph

Casts = Mapping[str, Array]
"""By weight: one element of the narrower type to which it is cast."""


@runtime_checkable
class CastsWeights(Protocol):
    """Kernels that can tell which weights they read only after a cast, as under autocast."""

    @property
    def weight_casts(self) -> Mapping[int, Array]:
        """By the position of each such weight: one element of the narrower type."""

    def taking_cast(self, casts: Mapping[int, Array]) -> KernelInfo:
        """The same kernels, given some of those weights cast. Their gradients keep the wider type."""


def casts_in(region: Region) -> Casts:
    """The weights that `region` could be given already cast, with no change to any number."""
    if not isinstance(region.kernels, CastsWeights):
        return {}
    return {region.weights[at]: element for at, element in region.kernels.weight_casts.items()}


def casts_in_all(trace: RegionGraph) -> Casts:
    """The weights that every region which uses them casts, to the same type."""
    wanted: dict[str, set[Array | None]] = {}
    for region in trace.regions:
        casts = casts_in(region)
        for name in region.weights:
            wanted.setdefault(name, set()).add(casts.get(name))
    return {name: only for name, (only, *others) in wanted.items() if only and not others}


def taking_cast(trace: RegionGraph, by_region: Mapping[int, Casts]) -> RegionGraph:
    """`trace`, with kernels that take these weights already cast."""
    regions = list(trace.regions)
    for index, casts in by_region.items():
        region = regions[index]
        assert isinstance(region.kernels, CastsWeights)
        by_position = {at: casts[name] for at, name in enumerate(region.weights) if name in casts}
        regions[index] = replace(region, kernels=region.kernels.taking_cast(by_position))
    return replace(trace, regions=tuple(regions)) if by_region else trace
