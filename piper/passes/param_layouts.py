"""Works out where each weight is needed, and along which axes the strategy divides it there."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from piper.errors import StrategyError
from piper.ir.layouts import UNSAID, LayoutSpec
from piper.ir.mesh import (
    STAGE_AXIS,
    Axis,
    Mesh,
    SubAxes,
    are_alike,
    axes_of,
    in_order,
    nearest,
    resolve,
    size_of,
    stacked,
    without,
)
from piper.ir.model import Model
from piper.ir.regions import Array, Region, Weight
from piper.ir.sharding import Cut, Cuts, DividedCut
from piper.ir.strategy import Placed, StrategySpec
from piper.ir.types import Owned
from piper.passes.offloading import OnHost, weights_on_host
from piper.util import printing
from piper.util.source_info import blame

LEAST_FROZEN_BYTES = 2**16
"""Smaller frozen weights, such as a layer's rotary table, are not worth a gather."""


class Storage(NamedTuple):
    """How a weight, its gradient and its optimizer state are stored."""

    weights: LayoutSpec
    gradients: LayoutSpec
    optimizer: LayoutSpec


@dataclass(frozen=True)
class ParamLayout:
    """How one weight lies on its meshes."""

    meshes: tuple[Mesh, ...]
    cohorts: tuple[Mesh, ...]
    """Those that make up its meshes."""
    regions: frozenset[int]
    stages: frozenset[object]
    trained: bool
    sliced: SubAxes
    """Along these, each device computes with a slice of its own: some experts, or its part of a cut."""
    cut: Cut | None
    sharded: SubAxes
    """Along these, each device updates a flat shard of its slice."""
    summed: SubAxes
    """Along these, each device has its own term of the slice's gradient."""
    islands: SubAxes
    """Along these, each device belongs to another island, and shares nothing."""
    storage: Storage
    origin: str | None
    """Of the directive that divides it."""
    owned: Owned | None = None
    """In the place of flat shards: the elements of its slice that each place along `sharded` has."""
    assembled_on: int | None = None
    """If its slices are put together for the update: the place along `sliced` where they are."""
    is_needed_whole: bool = False
    """Whether the optimizer cannot update it in pieces."""
    on_host: OnHost | None = None
    gathered_as: Array | None = None
    """One element of the narrower type in which its shards are gathered, if they are."""


@dataclass
class _Uses:
    """What is known so far of the work that uses one weight."""

    meshes: set[Mesh] = field(default_factory=set)
    regions: set[int] = field(default_factory=set)
    stages: set[object] = field(default_factory=set)
    specs: list[Placed] = field(default_factory=list)
    sliced: SubAxes = ()
    origin: str | None = None
    is_trained: bool = False
    shared: set[str] = field(default_factory=set)
    """The axes along which each device does a share of the work that adds to its gradient."""


def param_layouts(strategy: StrategySpec, model: Model) -> dict[str, ParamLayout]:
    """The layout of each weight that the step uses."""
    uses: dict[str, _Uses] = defaultdict(_Uses)
    distinct = dict.fromkeys(
        (each.region, each.tags.get("PP"), placed) for each, placed in strategy.distinct
    )
    for index, stage, placed in distinct:
        region = strategy.regions[index]
        sliced = _expert_axes(strategy, region, placed, model.cuts)
        for name in region.weights:
            own = uses[name]
            if placed.layouts.weights_used:
                own.origin = placed.layouts.weights_used.origin
            if own.regions and own.sliced != sliced:
                users = [strategy.regions[user] for user in (*own.regions, index)]
                with blame(own.origin):
                    raise _sliced_unevenly(name, users, own.sliced, sliced)
            own.sliced = sliced
            own.meshes.add(placed.mesh)
            own.regions.add(index)
            own.stages.add(stage)
            own.specs.append(placed)
            if name in region.gradient_weights:
                own.is_trained = True
                own.shared |= region.shared
    layouts: dict[str, ParamLayout] = {}
    settled: dict[object, ParamLayout] = {}  # the layers of a stage have the same few
    for name, own in uses.items():
        weight, cuts = model.weights[name], model.cuts.cutting(name)
        said = (*map(id, own.specs), own.sliced, own.is_trained, frozenset(own.shared))
        key = said, weight, cuts and (cuts.axis, cuts.origin, cuts.of(name))
        if key not in settled:
            settled[key] = _settled(name, own, strategy, model)
        regions, stages = frozenset(own.regions), frozenset(own.stages)
        layouts[name] = replace(settled[key], regions=regions, stages=stages)
    for name, on_host in weights_on_host(strategy).items():
        layouts[name] = _moved_to_host(name, model.weights[name], layouts[name], on_host)
    return layouts


def _moved_to_host(name: str, weight: Weight, layout: ParamLayout, on_host: OnHost) -> ParamLayout:
    with blame(on_host.spec.origin):
        if weight.trainable and not layout.trained:
            raise _without_gradient(name)
        check_apart(name, layout.meshes)
    origin = layout.origin if layout.sliced or layout.sharded else on_host.spec.origin
    return replace(layout, on_host=on_host, origin=origin)


def _without_gradient(name: str) -> StrategyError:
    return StrategyError(
        f"The optimizer holds {name}, but no gradient reaches it.\n"
        "Freeze it with capture(..., trainable=)."
    )


def check_apart(name: str, meshes: tuple[Mesh, ...]) -> None:
    """Refuses what each of a weight's meshes would do to it, if a device would then do that twice."""
    if len(stacked(meshes)) < sum(map(len, meshes)):
        raise StrategyError(
            f"{name} is used on several meshes that share devices: {printing.some(meshes)}.\n"
            "Place all its uses on one of them, or leave it out of the selection."
        )


def _expert_axes(strategy: StrategySpec, region: Region, placed: Placed, cuts: Cuts) -> SubAxes:
    """The axes along which the work has only some of its experts."""
    weights, activations = placed.layouts.weights_used, placed.layouts.activations_used
    spec = weights or activations
    if spec is None:
        return ()
    with blame(spec.origin):
        axes = weights.on(placed.mesh) if weights else ()
        if axes != (activations.on(placed.mesh) if activations else ()):
            raise StrategyError(
                "Rows must go where their experts are.\nLay out the experts' weights as Shard(0) and "
                "their activations as Routed(), along the same axes."
            )
        _check_tokens_differ(axes, region, strategy, placed.mesh, cuts)
        if region.experts % size_of(axes):
            module = region.weights[0].rpartition(".")[0] or region.weights[0]
            argument = (
                spec.axes[0].argument if isinstance(spec.axes[0], Axis) else "an axis of size"
            )
            batch = strategy.batch_axes(placed.mesh)
            replicas = len(placed.mesh) if without(axes, batch) else size_of(batch)
            raise StrategyError(
                f"The {region.experts} experts of {module} do not divide among {size_of(axes)} "
                f"devices.\nGive {argument}={math.gcd(region.experts, replicas)}, or another common "
                f"divisor of {region.experts} and {replicas}."
            )
    return axes


def _check_tokens_differ(
    axes: SubAxes, region: Region, strategy: StrategySpec, mesh: Mesh, cuts: Cuts
) -> None:
    """Devices can have different experts only if they have different tokens to send to them."""
    for axis in without(axes, strategy.batch_axes(mesh)):
        label = strategy.label_on(mesh, axis.name)
        own = next((each for each in cuts.in_effect if each.axis == label), None)
        if own and (names := list(filter(own.of, region.weights))):
            raise StrategyError(
                f"{own.origin} cuts {names[0]} along {axis.name!r}, so the same devices cannot also "
                "have different experts.\nLeave it out of columns= and rows=, or divide the experts "
                "among replicas."
            )
        if label not in region.shared:
            raise StrategyError(
                f"The tokens of the experts at {region.source} cannot be divided among the devices "
                f"along {axis.name!r}.\nDivide the experts among replicas."
            )


def _check_replicas(axes: SubAxes, strategy: StrategySpec, mesh: Mesh) -> None:
    if others := without(axes, strategy.batch_axes(mesh)):
        raise StrategyError(
            f"The devices along {others[0].name!r} share the work on the same rows, so state cannot be "
            "divided among them again.\nName an axis along which the batch is divided."
        )


def _check_within_island(
    axes: SubAxes, what: str, argument: str, strategy: StrategySpec, mesh: Mesh
) -> None:
    islands = strategy.island_axes(mesh)
    # Two axes are independent if the groups along one lie whole between the steps of the other.
    if any(a.stride % b.extent and b.stride % a.extent for a in axes for b in islands):
        replicas = size_of(strategy.batch_axes(mesh)) // size_of(islands)
        raise StrategyError(
            f"The {what} would be divided among {size_of(axes)} devices that are not all in one "
            f"island, of {printing.count(replicas, 'replica')}.\nChoose for {argument} a divisor of "
            f"{replicas}, or use fewer islands."
        )


def _sliced_unevenly(
    name: str, users: Sequence[Region], old: SubAxes, new: SubAxes
) -> StrategyError:
    if whole := next((region for region in users if not region.experts), None):
        return StrategyError(
            f"{name} is also used whole, in the region that starts at {whole.source}, "
            "so it cannot be divided.\nUse it in its experts alone, or use weight decay."
        )
    return StrategyError(
        f"{name} would be divided {size_of(old)} ways for some work and {size_of(new)} for "
        "other.\nShard all the work that uses it alike, in every microbatch."
    )


def _settled(name: str, uses: _Uses, strategy: StrategySpec, model: Model) -> ParamLayout:
    """The layout of a weight, given all its uses."""
    mesh, weight, cuts = min(uses.meshes), model.weights[name], model.cuts.cutting(name)
    cut = cuts.of(name) if cuts else None
    trained = uses.is_trained
    sliced, origin = uses.sliced, uses.origin
    islands = strategy.island_axes(mesh)
    with blame(origin):
        _check_within_island(sliced, "experts", "shard's ways", strategy, mesh)
    if cuts and cut:
        sliced = in_order((*uses.sliced, *strategy.shared_axes(mesh, {cuts.axis})))
        cut = DividedCut(cut.axis, cut.sections, sliced, uses.sliced) if uses.sliced else cut
        origin = cuts.origin
    # A whole weight in shared work, such as a bias, gets a term from every share.
    summed = without(without(strategy.varying_axes(mesh, uses.shared), islands), sliced)
    if weight.trainable and sliced and not trained:
        with blame(origin):
            raise _without_gradient(name)

    storage = _latest_storage(uses.specs)
    sharded = _shard_axes(storage, strategy, mesh, summed)
    if not trained and not _is_worth_a_gather(weight, sliced, storage):
        sharded = ()
    meshes = tuple(sorted(uses.meshes))
    if not are_alike(meshes):
        common = _common_axes(name, uses, strategy, sliced)
        summed, sharded = without(summed, without(axes_of(mesh), common)), ()
    return ParamLayout(
        meshes,
        strategy.cohorts.of(meshes),
        frozenset(uses.regions),
        frozenset(uses.stages),
        trained,
        sliced,
        cut,
        sharded,
        summed,
        islands,
        storage,
        origin if sliced else storage.optimizer.origin,
    )


def _common_axes(name: str, uses: _Uses, strategy: StrategySpec, sliced: SubAxes) -> SubAxes:
    """For a weight on meshes that are not alike: the axes that they keep when they are taken as one.

    Only their replicas may differ. Those have no shards in common, so each keeps the weight whole.
    """
    meshes = tuple(sorted(uses.meshes))
    common = tuple(axis for axis in axes_of(stacked(meshes)) if axis.name != STAGE_AXIS)
    for placed in uses.specs:
        if without(strategy.partition_axes(placed.mesh) + sliced, common):
            other = next(mesh for mesh in meshes if mesh != placed.mesh)
            with blame(placed.location.origin):
                raise StrategyError(
                    f"{name} is used both on {placed.mesh!r} and on {other!r}, whose devices share "
                    "work in different ways.\nMeshes with a weight in common may differ only in their "
                    "number of replicas. Place all its uses on one mesh, or partition them alike."
                )
    return common


def _latest_storage(users: Sequence[Placed]) -> Storage:
    """A weight that several layouts reach takes the last of them."""

    def latest(field: str) -> LayoutSpec:
        said = (getattr(layouts, field) for layouts in (UNSAID, *(user.layouts for user in users)))
        spec: LayoutSpec = max(filter(None, said), key=lambda spec: spec.serial)
        return spec

    return Storage(*(latest(f"{what}_stored") for what in Storage._fields))


def _shard_axes(storage: Storage, strategy: StrategySpec, mesh: Mesh, summed: SubAxes) -> SubAxes:
    """The axes along which the optimizer's state is sharded. Weights and gradients may only follow it.

    Shards lie among the devices that have terms of the same gradient: fewer than the replicas for
    experts, and more for a whole weight in shared work.
    """
    with blame(storage.optimizer.origin):
        axes = storage.optimizer.on(mesh)
        _check_replicas(axes, strategy, mesh)
        if not any(_takes_all(axis, mesh) for axis in storage.optimizer.axes):
            _check_within_island(axes, "shards", "shard_ways", strategy, mesh)
    for what, spec in (("weights", storage.weights), ("gradients", storage.gradients)):
        with blame(spec.origin):
            if spec.on(mesh) not in ((), axes):
                raise StrategyError(
                    f"A device updates the shard that it stores, so {what} can be sharded only as the "
                    "optimizer's state is.\nLay out 'optimizer' with the same stored=."
                )
    match storage.optimizer.axes:
        case [Axis(name=name, size=size, of=among)] if among and name not in mesh.axes:
            names = {axis.name for axis in resolve(mesh, among) + strategy.partition_axes(mesh)}
            holders = tuple(axis for axis in summed if axis.name in names)
            return nearest(holders, size) if size else holders
    with blame(storage.optimizer.origin):
        return without(axes, without(axes_of(mesh), summed))


def _takes_all(axis: object, mesh: Mesh) -> bool:
    """Whether an axis has no size of its own, and so means all the devices that can share."""
    return isinstance(axis, Axis) and bool(axis.of) and not axis.size and axis.name not in mesh.axes


def _is_worth_a_gather(weight: Weight, sliced: SubAxes, storage: Storage) -> bool:
    """Whether a weight with no gradient is sharded."""
    is_large = weight.array.nbytes // size_of(sliced) >= LEAST_FROZEN_BYTES
    return not weight.trainable and is_large and bool(storage.weights.axes)
