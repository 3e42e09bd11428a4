"""Gives weights to devices: as the user's `owners` says, and whole where the optimizer needs that.

Weights that nobody has given away go, largest first, to the device that owns the least so far. No
device then owns more than an even share and the largest weight (Graham's bound for list scheduling).
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from piper.errors import StrategyError
from piper.ir.mesh import Mesh, SubAxes, groups, size_of, stacked
from piper.ir.model import Model
from piper.ir.regions import ParamPartition, WholeWeights
from piper.ir.types import Owned
from piper.passes.param_layouts import ParamLayout
from piper.util import printing
from piper.util.source_info import blame


def assign_owners(
    layouts: Mapping[str, ParamLayout], model: Model, meshes: tuple[Mesh, ...]
) -> dict[str, ParamLayout]:
    """`layouts`, with the owners of those weights that are not simply cut into flat shards."""
    divided = {
        name: pieces
        for name, layout in layouts.items()
        if (pieces := size_of(layout.sliced + layout.sharded)) > 1
    }
    sizes = {name: weight.array.size for name, weight in model.weights.items()}
    result = dict(layouts)
    for name in sorted(divided, key=lambda name: -sizes[name]):
        if layouts[name].sharded and layouts[name].storage.optimizer.owners and sizes[name]:
            result[name] = replace(layouts[name], owned=_ask(name, layouts[name], model))
    on_host = [name for name, layout in layouts.items() if layout.on_host and layout.trained]
    is_spread = len(meshes) > 1 or bool(on_host)
    if not divided and not is_spread:
        return result

    with blame(next((layouts[name].origin for name in (*divided, *on_host)), None)):
        units = model.whole_weights(ParamPartition(is_spread, divided))
    for unit in units:
        _check_host(unit, result)
        _check_together(unit, result, meshes)
    units = [unit for unit in units if unit.names[0] in divided and sizes[unit.names[0]]]
    loads = _Loads(meshes)
    for name in divided.keys() - {name for unit in units for name in unit.names}:
        loads.add_parts(result[name])
    chosen = {unit: _given_shard(unit, result) for unit in units}

    def priority(unit: WholeWeights) -> tuple[bool, int]:
        return chosen[unit] is None, -sum(sizes[name] for name in unit.names)

    for unit in sorted(units, key=priority):
        first = result[unit.names[0]]
        shard, slice_ = loads.give(first, sum(sizes[name] for name in unit.names), chosen[unit])
        for name in unit.names:
            elements = range(sizes[name] // size_of(first.sliced))
            result[name] = replace(
                result[name],
                owned=Owned(((shard, elements),)) if first.sharded else None,
                assembled_on=slice_ if first.sliced else None,
                is_needed_whole=True,
            )
    return result


def _ask(name: str, layout: ParamLayout, model: Model) -> Owned | None:
    """What the user's function says of the first group that shards the weight. The others follow it."""
    spec, array = layout.storage.optimizer, model.weights[name].array
    shape, slices = array.shape, size_of(layout.sliced)
    if layout.cut:
        shape = layout.cut.local(array, slices).shape
    elif slices > 1:
        is_by_rows = shape[0] % slices == 0
        shape = (shape[0] // slices, *shape[1:]) if is_by_rows else (array.size // slices,)
    assert spec.owners
    with blame(spec.origin):
        return spec.owners(name, shape, tuple(groups(layout.meshes[0], layout.sharded)[0]))


def _check_together(
    unit: WholeWeights, layouts: Mapping[str, ParamLayout], meshes: tuple[Mesh, ...]
) -> None:
    """Refuses weights that are updated as one, unless one device can have them all."""

    def homes(name: str) -> tuple[Mesh, ...]:
        return layouts[name].meshes if name in layouts else meshes[:1]

    def axes(name: str) -> tuple[SubAxes, SubAxes]:
        return (layouts[name].sliced, layouts[name].sharded) if name in layouts else ((), ())

    first, *others = unit.names
    for name in others:
        if homes(name) != homes(first):
            raise StrategyError(
                f"The optimizer cannot be divided among stages: {unit.reason}, and {first} and "
                f"{name} lie on different stages.\nLeave such weights to an elementwise optimizer, "
                "keep their layers on one list of devices, or give each layer arrays of its own."
            )
        if axes(name) != axes(first):
            raise StrategyError(
                f"The optimizer cannot be divided among shards: {unit.reason}, and {first} and "
                f"{name} are divided in different ways.\nReplicate and shard all those layers alike."
            )


def _check_host(unit: WholeWeights, layouts: Mapping[str, ParamLayout]) -> None:
    """Refuses weights that are updated as one, unless the host has none of them or has all whole."""
    away = {n: on_host for n in unit.names if n in layouts and (on_host := layouts[n].on_host)}
    for name, on_host in away.items():
        with blame(on_host.spec.origin):
            if layouts[name].sliced:
                raise StrategyError(
                    f"The host would have only a slice of {name}, but {unit.reason}.\n"
                    "Leave this work out of the offload, or do not cut it among devices."
                )
            if left := [other for other in unit.names if other not in away]:
                raise StrategyError(
                    f"The host would update {name} and the device {left[0]}, but {unit.reason}.\n"
                    "Offload all those layers, or none."
                )


def _given_shard(unit: WholeWeights, layouts: Mapping[str, ParamLayout]) -> int | None:
    """The owner that the user's function has chosen for these weights, if it has."""
    parts = (part for name in unit.names for part in (layouts[name].owned or Owned()).parts)
    places = {place for place, _ in parts}
    if len(places) > 1:
        with blame(layouts[unit.names[0]].storage.optimizer.origin):
            raise StrategyError(
                f"owners gives {printing.some(unit.names)} to several devices, but {unit.reason}.\n"
                "Return one device there, or None to let Piper choose."
            )
    return min(places, default=None)


class _Loads:
    """How many elements each device owns so far."""

    def __init__(self, meshes: Sequence[Mesh]) -> None:
        self._devices = tuple(sorted({device for mesh in meshes for device in mesh}))
        self._loads = np.zeros(len(self._devices))

    def add_parts(self, layout: ParamLayout) -> None:
        """Counts a weight that the user's function has given away."""
        for place, elements in layout.owned.parts if layout.owned and layout.trained else ():
            members = _members(self._devices, stacked(layout.meshes), layout.sharded)
            self._loads[members[:, place]] += len(elements)

    def give(self, layout: ParamLayout, size: int, shard: int | None) -> tuple[int, int]:
        """Adds `size` to the least loaded holder, within `shard` if given: its shard and its slice."""
        slices = size_of(layout.sliced)
        members = _members(self._devices, stacked(layout.meshes), layout.sharded + layout.sliced)
        first = 0 if shard is None else shard * slices
        candidates = members if shard is None else members[:, first : first + slices]
        place = first + int(self._loads[candidates].max(axis=0).argmin())
        self._loads[members[:, place]] += size
        return divmod(place, slices)


@lru_cache(maxsize=64)
def _members(devices: tuple[int, ...], mesh: Mesh, axes: SubAxes) -> NDArray[np.intp]:
    """A row for each group along `axes`, with its members' positions in `devices`."""
    return np.searchsorted(devices, np.array(groups(mesh, axes)))
