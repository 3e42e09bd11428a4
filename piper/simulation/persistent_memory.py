"""The memory that a device holds from step to step, and that its update needs beside it."""

from collections.abc import Iterator

from piper.graph import Graph, ir_of
from piper.ir.nodes import Devices
from piper.ir.regions import OptimizerCost
from piper.passes.buckets import Bucket


def is_resident(bucket: Bucket) -> bool:
    """Whether a device keeps room for all shards of the bucket between steps."""
    return bucket.replication.zero < 3


def _updated(
    graph: Graph, mesh: Devices, on_gpu: bool
) -> Iterator[tuple[OptimizerCost, float, float]]:
    """For each weight that trains: a device's mean share of it, and the largest piece in a shard."""
    upkeep, weights = ir_of(graph).optimizer_costs(on_gpu), ir_of(graph).model.weights
    for bucket in reversed(ir_of(graph).dag.flow.buckets):
        if bucket.trained and mesh in bucket.meshes:
            for name, array in reversed(list(bucket.layout.arrays.items())):
                piece = min(array.size, bucket.layout.shard_size) / max(1, weights[name].array.size)
                yield upkeep.get(name, OptimizerCost()), 1 / bucket.pieces, piece


def lasting_state(graph: Graph, mesh: Devices, on_gpu: bool) -> dict[str, int]:
    flow, weights = ir_of(graph).dag.flow, ir_of(graph).model.weights
    whole = {name: weights[name].array.nbytes for name, at in flow.homes.items() if mesh in at}
    shards = gradients = 0
    for bucket in (bucket for bucket in flow.buckets if mesh in bucket.meshes):
        if bucket.pieces > 1:
            shards += bucket.layout.nbytes // (1 if is_resident(bucket) else bucket.layout.ways)
            whole |= dict.fromkeys(bucket.weights, 0)
        elif bucket.trained:
            gradients += sum(whole[name] for name in bucket.weights) * bucket.layout.widening
    optimizer = sum(each.state * share for each, share, _ in _updated(graph, mesh, on_gpu))
    held = sum(whole.values()) + shards
    return {"weights": held, "gradients": gradients, "optimizer": round(optimizer)}


def update_workspace(graph: Graph, mesh: Devices, on_gpu: bool) -> int:
    together = most = lingering = 0.0
    for each, share, piece in _updated(graph, mesh, on_gpu):
        together += each.together * share
        most, lingering = max(most, lingering + each.scratch * piece), each.lingering * piece
    return round(together + most)
