"""The types of a graph's values, one by one, for `graph.types`."""

from collections.abc import Iterator
from dataclasses import replace

from piper.errors import StrategyError
from piper.ir.mesh import size_of, stacked
from piper.ir.ops import KernelOp
from piper.ir.recomputation import kernels_of
from piper.ir.regions import Array
from piper.ir.sharding import DividedCut
from piper.ir.types import OPAQUE, Owned, Shard, Type, placing, type_of
from piper.passes.buckets import Bucket
from piper.passes.graph_ir import GraphIR
from piper.util import printing


def value_types(ir: GraphIR, what: str) -> dict[str, Type]:
    """The types of one kind of value. Those that only a framework can look into are arrays of bytes."""
    flow = ir.dag.flow
    trained = [bucket for bucket in ir.dag.buckets if bucket.trained]
    match what:
        case "activations":
            return dict(flow.activations)
        case "saved":
            return dict(_saved(ir))
        case "weights":
            weights = ir.model.weights.items()
            types = {name: type_of(each.array, stacked(flow.homes[name])) for name, each in weights}
            for bucket in ir.dag.buckets:
                by_weight = _by_weight(bucket, is_sharded=not bucket.is_resident)
                if bucket.layout.on_host and not bucket.layout.on_host.stays_on_device:
                    by_weight = {name: bucket.where_updated(own) for name, own in by_weight.items()}
                types |= by_weight
            return types
        case "gradients":
            return {
                name: own._replace(array=own.array.accumulator)
                for bucket in trained
                for name, own in _by_weight(
                    bucket, bool(bucket.layout.storage.gradients.axes)
                ).items()
            }
        case "optimizer":
            costs = ir.optimizer_costs(on_gpu=False)
            return {
                name: bucket.where_updated(_optimizer_state(bucket, name, own, costs[name].state))
                for bucket in trained
                for name, own in _by_weight(bucket, is_sharded=True).items()
                if name in costs
            }
    raise StrategyError(
        f"There are no values {printing.brief(what)}.\n"
        "Choose 'weights', 'gradients', 'optimizer', 'activations' or 'saved'."
    )


def _by_weight(bucket: Bucket, is_sharded: bool) -> dict[str, Type]:
    """The type of each weight of a bucket. Flat shards end anywhere, so a weight has its mean share."""
    types = {}
    for name, array in bucket.flat.arrays.items():
        sliced = Shard(bucket.cuts[name].axis if name in bucket.cuts else 0)
        own = placing(bucket.stored if is_sharded else bucket.used, bucket.layout.sliced, sliced)
        if isinstance(cut := bucket.cuts.get(name), DividedCut):
            own = placing(own, cut.experts, Shard(0))
        if is_sharded and (owned := bucket.flat.owned.get(name)):
            own = placing(own, bucket.layout.sharded, owned)
            array = array if len(owned.parts) == 1 else replace(array, shape=(owned.largest,))
        elif is_sharded and bucket.layout.sharded:
            array = replace(array, shape=(-(-array.size // size_of(bucket.layout.sharded)),))
        types[name] = own._replace(array=array)
    return types


def _optimizer_state(bucket: Bucket, name: str, stored: Type, nbytes: int) -> Type:
    """The type of the `nbytes` of state that a weight has, which is `stored` so."""
    size, slices = bucket.flat.arrays[name].size, size_of(bucket.layout.sliced)
    if name in bucket.assembled_on:
        owned = Owned(((bucket.assembled_on[name], range(size * slices)),))
        return placing(stored, bucket.layout.sliced, owned)._replace(array=_bytes(nbytes))
    if bucket.flat.owned:
        return stored._replace(array=_bytes(nbytes * stored.array.size // (size * slices)))
    return stored._replace(array=_bytes(nbytes // bucket.pieces))


def _saved(ir: GraphIR) -> Iterator[tuple[str, Type]]:
    """The types of what kernels save, with the share of an input that stays to be gathered again."""
    exchanged = {each.result: each.operand for each in ir.trace.exchanges}
    sources: dict[object, int] = {
        (each.operand, microbatch): trace.values[each.operand].nbytes
        for each in ir.trace.exchanges
        if each.kind == "all_gather"
        for microbatch, trace in enumerate(ir.traces)
    }
    for op in ir.dag.flow.ops.values():
        if isinstance(op, KernelOp) and op.writes and op.signature.gives[-1].type.array == OPAQUE:
            assert op.node.region is not None and op.node.microbatch is not None
            trace = ir.traces[op.node.microbatch]
            footprint = kernels_of(trace, op.node.region, op.node.keeps).footprint
            is_forward = op.node.activity == "F"
            nbytes = footprint.saved_bytes if is_forward else footprint.saved_for_bw_bytes
            for value in ir.trace.regions[op.node.region].regathered if is_forward else ():
                nbytes += sources.pop((exchanged[value], op.node.microbatch), 0)
            yield op.writes[-1], op.signature.gives[-1].type._replace(array=_bytes(nbytes))


def _bytes(count: int) -> Array:
    return Array((count,), "uint8", 1)
