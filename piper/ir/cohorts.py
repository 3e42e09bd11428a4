"""Cohorts: the sets of devices that belong to the same meshes, each of which runs one program."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from piper.ir.mesh import REPLICA_AXIS, Mesh, are_alike, axes_of, mesh_of
from piper.ir.nodes import Devices


class Cohorts:
    """The devices of some meshes, sorted by the meshes that they are in.

    A mesh that shares no device is its own cohort. [0], [1] and [0, 1, 2] make [0], [1] and [2].
    """

    def __init__(self, meshes: tuple[Mesh, ...]) -> None:
        memberships: dict[int, list[Mesh]] = defaultdict(list)
        for mesh in meshes:
            for device in mesh:
                memberships[device].append(mesh)
        members: dict[tuple[Mesh, ...], list[int]] = defaultdict(list)
        for device, own in memberships.items():
            members[tuple(own)].append(device)

        self.meshes: dict[Mesh, tuple[Mesh, ...]] = {}
        """For each cohort: the meshes that it is in, the smallest first."""
        self._within: dict[Devices, tuple[Mesh, ...]] = defaultdict(tuple)
        for shared, devices in members.items():
            by_size = tuple(sorted(shared, key=len))
            cohort = by_size[0]
            if len(cohort) > len(devices):
                cohort = mesh_of(tuple(devices), ((REPLICA_AXIS, len(devices)),))
            self.meshes[cohort] = by_size
            for mesh in dict.fromkeys((cohort, *shared)):
                self._within[mesh] += (cohort,)

        self.are_alike = are_alike(meshes)
        """Whether the meshes all have the same axes, and share no device."""
        self._names: dict[Devices, str] = {cohort: str(cohort[0]) for cohort in self.meshes}
        for mesh in meshes:
            name = f"{mesh[0]}-{mesh[-1]}"
            while mesh not in self._names and name in self._names.values():
                name += "'"
            self._names.setdefault(mesh, name)

    def of(self, meshes: Sequence[Devices]) -> tuple[Mesh, ...]:
        """The cohorts that make up these meshes, each once."""
        if len(meshes) == 1:  # as for most nodes
            return self._within[meshes[0]]
        return tuple(dict.fromkeys(cohort for mesh in meshes for cohort in self._within[mesh]))

    def is_in(self, cohort: Devices, mesh: Devices) -> bool:
        return cohort in self._within[mesh]

    def is_cohort(self, mesh: Devices) -> bool:
        """Whether one program is that of all the mesh's devices, in their order there."""
        return mesh in self.meshes

    def are_paired(self, source: Mesh, target: Mesh) -> bool:
        """Whether each device of one mesh has just one peer in the other: the one in its place."""
        are_cohorts = self.is_cohort(source) and self.is_cohort(target)
        return are_cohorts and axes_of(source) == axes_of(target)

    def name(self, mesh: Devices) -> str:
        """What stands for a mesh in the names of nodes and values: for a cohort, its first device."""
        return self._names[mesh]


cohorts_of = lru_cache(maxsize=64)(Cohorts)
