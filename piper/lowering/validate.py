"""Refuses placements that the directives allow one by one but that together make no plan."""

from collections import defaultdict

from piper.errors import StrategyError
from piper.ir.mesh import REPLICA_AXIS, Mesh, are_alike, size_of, without
from piper.ir.strategy import Placed, RegionInstance, StrategySpec
from piper.passes.graph_ir import GraphIR
from piper.passes.mesh_fit import check_degrees
from piper.util import printing
from piper.util.limits import check_devices
from piper.util.source_info import blame, warn

MOST_PIECES = 4
"""Of a microbatch on each device of the mesh with the most replicas, before `compile` warns."""


def check_placement(ir: GraphIR) -> None:
    """Raises `StrategyError` if the placement makes no plan, and warns of what it leaves undivided."""
    strategy = ir.strategy
    check_degrees(ir.placed_model.whole, strategy)
    origins: dict[Mesh, str | None] = {}
    examples: dict[Placed, RegionInstance] = {}
    for instance, placed in strategy.distinct:
        examples.setdefault(placed, instance)
    for placed, instance in examples.items():
        origins.setdefault(placed.mesh, placed.location.origin)
        _check_batch(strategy, placed, instance)
    check_devices(sum(map(len, strategy.cohorts.meshes)))
    if not strategy.cohorts.are_alike:
        _check_unlike_meshes(strategy, origins)
    if not ir.training:
        _warn_of_no_effect(ir)
        _warn_of_unsharded_state(ir)
        _warn_of_whole_experts(ir)


def _check_batch(strategy: StrategySpec, placed: Placed, instance: RegionInstance) -> None:
    """Along every axis of its mesh, work is either partitioned or given other rows of the batch."""
    mesh, spec = placed.mesh, placed.layouts.batch_used
    with blame(spec.origin if spec else None):
        divided = spec.on(mesh) if spec else ()
        if both := without(divided, strategy.batch_axes(mesh)):
            raise StrategyError(
                f"The devices along {both[0].name!r} share the work on the same rows, so the batch "
                "cannot be divided along it.\nName another axis."
            )
    if not (unsaid := without(strategy.batch_axes(mesh), divided)):
        return
    what = f"the work tagged {instance.tags}" if instance.tags else "untagged work"
    axis = unsaid[0].name
    if axis == REPLICA_AXIS:
        advice = "it.\nAdd replicate(where()) to give each its own part of the batch."
    else:
        advice = (
            f"it along the axis {axis!r}.\nreplicate divides the batch along 'dp' and 'ep', "
            "shard_tensor partitions along 'tp', and shard_context along 'cp'. Use graph.lay_out for "
            "any other."
        )
    with blame(placed.location.origin):
        raise StrategyError(
            f"This puts {what} on {printing.devices(mesh)}, but nothing says how they share {advice}"
        )


def _check_unlike_meshes(strategy: StrategySpec, origins: dict[Mesh, str | None]) -> None:
    """Refuses what needs all meshes to be alike, and warns of replica counts that fit badly."""
    replicas = {mesh: size_of(strategy.batch_axes(mesh)) for mesh in origins}
    fewest, most = (choose(replicas, key=replicas.__getitem__) for choose in (min, max))
    with blame(origins[most]):
        if strategy.shares_batch and replicas[fewest] != replicas[most]:
            raise StrategyError(
                f"{list(most)} and {list(fewest)}, from {origins[fewest] or 'the default'}, have "
                f"{replicas[most]} and {replicas[fewest]} replicas, but across_rows='batch' shares one "
                "trace of the whole batch among them.\nGive every mesh the same number."
            )
        if any(strategy.island_axes(mesh) for mesh in origins):
            raise StrategyError(
                "Islands need meshes that all have the same axes and share no device, and these are "
                f"{printing.some([repr(mesh) for mesh in origins])}.\nLeave islands out, or place alike."
            )
    if strategy.pieces_on(most) > MOST_PIECES:
        counts = " and ".join(map(str, sorted(set(replicas.values()))))
        warn(
            f"{origins[most]}: meshes of {counts} replicas cut each microbatch into "
            f"{strategy.replicas} pieces, so even the largest runs every kernel "
            f"{strategy.pieces_on(most)} times on few rows. Choose numbers with a common divisor."
        )


def _warn_of_no_effect(ir: GraphIR) -> None:
    """Names each `replicate` and `shard` that divides nothing."""
    strategy, buckets = ir.strategy, ir.dag.flow.buckets
    pairs = [(instance.region, placed) for instance, placed in strategy.distinct]
    shared = {placed.mesh for index, placed in pairs if strategy.regions[index].shared}
    sharded = [bucket for bucket in buckets if bucket.layout.sharded]
    in_effect = {bucket.layout.storage.optimizer.origin for bucket in sharded}
    reached: dict[str | None, dict[Mesh, None]] = defaultdict(dict)
    for _, (mesh, _, layouts) in pairs:
        batch, experts = layouts.batch_used, layouts.weights_used
        for spec in filter(None, (batch, experts)):
            if spec.axes:
                reached[spec.origin][mesh] = None
            if spec.on(mesh):
                in_effect.add(spec.origin)
    for origin, meshes in reached.items():
        idle = [mesh for mesh in meshes if mesh not in shared and strategy.partition_axes(mesh)]
        if idle and not strategy.batch_axes(idle[0]):
            warn(
                f"{origin}: {printing.devices(idle[0])} are one replica, and all repeat the same work, "
                f"as they are {idle[0]!r} and nothing on them is divided. Place that work on a Mesh "
                "of replicas, or on fewer devices."
            )
        elif origin not in in_effect:
            mesh = max(meshes, key=len)
            replicas = printing.count(size_of(strategy.batch_axes(mesh)), "replica")
            warn(
                f"{origin} has no effect: {mesh!r} has {replicas}, and it divides nothing among them. "
                "Leave it out, or place the work on more devices."
            )


def _warn_of_unsharded_state(ir: GraphIR) -> None:
    """Names the weights that ZeRO was asked to shard and could not."""
    for bucket in ir.dag.flow.buckets:
        spec = bucket.layout.storage.optimizer
        if spec.axes and bucket.trained and not are_alike(bucket.meshes):
            warn(
                f"{spec.origin}: every device keeps all of {printing.some(bucket.weights)}, with the "
                "optimizer's state, as meshes that differ or overlap use it. To shard it, place all "
                "its uses on one mesh."
            )


def _warn_of_whole_experts(ir: GraphIR) -> None:
    """Names the experts that tensor parallelism could not cut, and that no fold has divided."""
    for cuts in ir.model.cuts.in_effect:
        if names := sorted(name for name in cuts.left_whole if not cuts.of(name)):
            warn(
                f"{cuts.origin}: the {cuts.ways} devices of a group all repeat the work of the experts "
                f"{printing.some(names)}. {cuts.left_whole[names[0]]} To share it, divide the experts "
                f"among them with shard(where('EP'), along={ir.strategy.axis_name(cuts.axis)!r})."
            )
