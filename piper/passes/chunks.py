"""Cuts the collectives of weights and gradients that are larger than `bucket_mb` allows."""

from collections.abc import Iterator
from dataclasses import replace

from piper.ir.flat_buffer import ALIGNMENT
from piper.ir.mesh import size_of
from piper.ir.ops import Chunk, CommOp
from piper.ir.primitives import AllGather, AllReduce, Assemble, ReduceScatter
from piper.ir.types import with_rows
from piper.passes.dataflow import Dataflow
from piper.util import printing

MOST_CHUNKS = 50_000
"""In one step. More would take minutes to compile, and longer to launch than to carry."""


def chunked(flow: Dataflow, warnings: list[str]) -> dict[str, list[CommOp]]:
    """By id: the chunks of each collective that is too large. It may add to `warnings`."""
    if not any(bucket.most_bytes for bucket in flow.buckets):
        return {}
    too_large: list[tuple[CommOp, int]] = []
    for op in flow.ops.values():
        if not (isinstance(op, CommOp) and op.conversion and op.node.weights):
            continue
        bucket = flow.bucket_of[op.node.weights[0]]
        if not bucket.most_bytes or op.node.nbytes <= bucket.most_bytes:
            continue
        if bucket.flat.owned or isinstance(op.conversion.primitive, Assemble):
            warnings.append(
                f"{bucket.layout.storage.gradients.origin}: weights that have owners are not cut, so "
                f"some collectives carry more than the {printing.size(bucket.most_bytes)} of bucket_mb."
            )
        else:
            too_large.append((op, bucket.most_bytes))
    if (count := sum(-(-op.node.nbytes // most) for op, most in too_large)) > MOST_CHUNKS:
        op, most = max(too_large, key=lambda pair: pair[0].node.nbytes)
        origin = flow.bucket_of[op.node.weights[0]].layout.storage.gradients.origin
        warnings.append(
            f"{origin}: buckets of {printing.size(most)} would make {count:,} collectives, and a step "
            f"may have {MOST_CHUNKS:,}. So no weight is cut, and the largest collective carries "
            f"{printing.size(op.node.nbytes)}. Raise bucket_mb."
        )
        return {}
    return {op.node.id: list(_chunks(op, most)) for op, most in too_large}


def _chunks(whole: CommOp, most_bytes: int) -> Iterator[CommOp]:
    """The chunks of a collective, each of which needs the one before.

    A chunk of a gather or a reduce-scatter has the same range of every shard.
    """
    conversion = whole.conversion
    assert conversion and isinstance(conversion.primitive, AllReduce | ReduceScatter | AllGather)
    primitive, array = conversion.primitive, conversion.operand.array
    parts = 1 if isinstance(primitive, AllReduce) else size_of(primitive.axes)
    total = conversion.nbytes // array.itemsize // parts
    part_bytes = most_bytes // parts
    if part_bytes > ALIGNMENT:
        part_bytes -= part_bytes % ALIGNMENT
    length, needs = max(1, part_bytes // array.itemsize), whole.needs
    for number, start in enumerate(range(0, total, length)):
        elements = range(start, min(start + length, total))
        operand = with_rows(array, len(elements) * (array.size // total))
        own = replace(conversion, operand=conversion.operand._replace(array=operand))
        node = replace(whole.node, id=f"{whole.node.id}[{number}]", nbytes=own.nbytes)
        chunk = Chunk(whole.node.id, elements, total)
        yield replace(whole, node=node, needs=needs, conversion=own, chunk=chunk)
        needs = (node.id,)
