"""Checks that each region's mesh has the axes along which its work is shared, in their sizes."""

import math
from collections import defaultdict

from piper.errors import StrategyError
from piper.ir.degrees import Degree
from piper.ir.mesh import Mesh, resolve
from piper.ir.regions import RegionGraph
from piper.ir.strategy import Location, StrategySpec
from piper.util import printing
from piper.util.source_info import blame


def check_degrees(trace: RegionGraph, strategy: StrategySpec) -> None:
    """Raises if some work is divided for other groups of devices than its mesh has."""
    if not strategy.degrees:
        return
    needed: dict[tuple[Mesh, Location], set[str]] = defaultdict(set)
    selected: dict[Mesh, set[str]] = defaultdict(set)
    for instance, (mesh, location, _) in strategy.distinct:
        needed[mesh, location] |= trace.axes_in(trace.regions[instance.region])
        selected[mesh].update(map(str, instance.degrees.values()))
    for (mesh, location), labels in needed.items():
        for label, degree in reversed(list(strategy.degrees.items())):
            if label in labels and mesh.axes.get(degree.axis.name) != degree.size:
                with blame(degree.origin):
                    if isinstance(location.devices, Mesh):
                        resolve(mesh, degree.axis)
                    raise _misfit(mesh, degree, labels | selected[mesh], strategy)


def _misfit(mesh: Mesh, degree: Degree, labels: set[str], strategy: StrategySpec) -> StrategyError:
    """The error for a plain list of devices whose mesh lacks the axis of `degree`, or its size."""
    axis, all_degrees = degree.axis, strategy.degrees
    if axis.name in mesh.axes:
        other = all_degrees[strategy.label_on(mesh, axis.name)]
        return StrategyError(
            f"{axis.argument}={axis.size} differs from the {other.size} of {other.origin}, and both "
            f"divide work on {printing.devices(mesh)}.\nGive one number for each list, or place "
            "each work on a Mesh of its own."
        )
    sizes = {own.axis.name: own.size for label, own in all_degrees.items() if label in labels}
    size = math.prod((sizes | {axis.name: degree.size}).values())
    if len(mesh) % size:
        return StrategyError(
            f"Groups of {size} do not fill {printing.devices(mesh)}.\n"
            f"Place the work on lists of {size} devices, or of a multiple of that."
        )
    return StrategyError(
        f"Work on {printing.devices(mesh)} makes or reads values that are divided along "
        f"{axis.name!r}, and that list has no such axis.\nSelect that work too."
    )
