"""A second graph over a plan's weights: forward passes only, wherever their weights already are."""

from dataclasses import replace

from piper.errors import StrategyError
from piper.graph import Graph, ir_of
from piper.ir.regions import Model, Region
from piper.ir.strategy import RegionInstance, StrategySpec
from piper.ir.tags import Tags
from piper.passes.graph_ir import GraphIR
from piper.util import printing


def beside(training: Graph, model: Model) -> Graph:
    """`model` has the weights of `training`'s, but may have other regions, and has no backward.

    Orders, codecs and the capacity of experts belong to training, and are left out.
    """
    work, regions = ir_of(training).strategy, model.divided(ir_of(training).strategy.pieces).regions
    parents = [_parent(region, work) for region in regions]
    homes, tasks = ir_of(training).dag.flow.homes, []
    for microbatch in range(work.microbatches):
        for index, (region, parent) in enumerate(zip(regions, parents, strict=True)):
            task = RegionInstance(index, microbatch, Tags(region.tags))
            if region.weights:
                position = microbatch * len(work.regions) + parent
                placement, replication = work.placed[position]
                if unknown := [name for name in region.weights if name not in homes]:
                    raise StrategyError(
                        f"In evaluation the model uses {printing.some(unknown)} in a way that it does "
                        "not in training.\nUse a stack of layers one layer at a time in both."
                    )
                meshes = (placement.mesh, *work.meshes)
                able = [m for m in meshes if all(m in homes[name] for name in region.weights)]
                if not able:
                    raise StrategyError(
                        f"In evaluation, the region that starts at {region.source} uses weights that "
                        f"no device holds together: {printing.some(region.weights)}.\n"
                        "Put piper.annotate around the work on each."
                    )
                sharding = work.tasks[position].sharding if region.experts else None
                task = replace(
                    task,
                    placement=replace(placement, mesh=able[0]),
                    replication=replication or work.placed[0][1],
                    sharding=sharding and replace(sharding, capacity=None, drop=False),
                )
            elif not any(each.weights for each in regions):
                task = replace(task, placement=work.placed[0][0], replication=work.placed[0][1])
            tasks.append(task)
    _check_experts(regions, training)
    return Graph(
        GraphIR(model, StrategySpec(regions, tasks, work.tensor), training=ir_of(training).dag.flow)
    )


def _parent(region: Region, work: StrategySpec) -> int:
    """The region of training that is most like it."""
    weights = set(region.weights)

    def likeness(at: int) -> tuple[int, bool]:
        other = work.regions[at]
        return len(weights.intersection(other.weights)), other.tags == region.tags

    return max(range(len(work.regions)), key=likeness)


def _check_experts(regions: tuple[Region, ...], training: Graph) -> None:
    divided = {name for b in ir_of(training).dag.flow.buckets if b.slices > 1 for name in b.weights}
    for region in regions:
        if not region.experts and (names := sorted(divided.intersection(region.weights))):
            raise StrategyError(
                f"In evaluation, the region that starts at {region.source} uses {names[0]} whole, but "
                "it is divided among devices.\nUse it in its experts alone."
            )
