"""Derives the collectives that weights and their gradients need.

Partial gradients give an all-reduce, or a reduce-scatter if their weights are sharded. Sharded
weights give an all-gather.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from piper.ir.nodes import Devices, Node
from piper.ir.ops import Buffer, Op
from piper.ir.tags import Tags, common
from piper.passes.buckets import Bucket

Users = dict[tuple[str, Devices], list[Node]]
"""The nodes that use each buffer, on each mesh."""


class Collectives:
    """`lend` takes every compute action. After that, `gathers` and `reductions` are complete."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._bucket_of = {name: at for at, bucket in enumerate(buckets) for name in bucket.weights}
        self.buffers: dict[str, Buffer] = {}
        self._readers: Users = defaultdict(list)
        self._adders: dict[int, Users] = defaultdict(lambda: defaultdict(list))

    def _holding(self, weights: Sequence[str]) -> Iterator[tuple[int, Bucket]]:
        found = dict.fromkeys(self._bucket_of[name] for name in weights if name in self._bucket_of)
        return ((number, self._buckets[number]) for number in found)

    def lend(self, action: Op) -> Op:
        """`action`, with the buffers in which it finds sharded weights and leaves their gradients.

        Nodes that name the same buffer share it, so its name settles how long it lives.
        """
        node, borrows, changes = action.node, [], []
        pass_, mesh = str(node.tags["PASS"]), node.meshes[0]

        def once(bucket: Bucket) -> str:
            return f".r{node.region}" * bucket.tied + f".m{node.microbatch}"

        for number, bucket in self._holding(node.weights if pass_ != "BW" else ()):
            if bucket.sharded:
                kept = bucket.replication.zero < 3 or bucket.replication.keep_weights
                scope = "" if kept is True else f".{pass_[0]}" + ("" if kept else once(bucket))
                borrows.append(name := f"w{number}{scope}")
                self.buffers[name] = Buffer("weights", number)
                self._readers[name, mesh].append(node)
        for number, bucket in self._holding(action.gradients):
            kept = bucket.replication.zero < 2 or bucket.replication.keep_gradients
            name = f"g{number}" + ("" if kept else once(bucket))
            self._adders[number][name, mesh].append(node)
            if bucket.sharded:
                changes.append(name)
                self.buffers[name] = Buffer("gradients", number)
            elif bucket.pieces > 1:
                changes.append(f"s{number}")
        if not borrows and not changes:
            return action
        needs = (*action.needs, *(_id("all_gather", name, mesh) for name in borrows))
        return replace(action, needs=needs, borrows=tuple(borrows), changes=tuple(changes))

    def gathers(self) -> Iterator[Op]:
        for (name, mesh), readers in self._readers.items():
            bucket = self._buckets[self.buffers[name].bucket]
            replication = bucket.replication
            node = _within("all_gather", name, mesh, bucket, readers, replication.gather_stream)
            prefetch = replication.prefetch if replication.zero == 3 else None
            yield Op(node, changes=(name,), groups=bucket.groups(mesh), prefetch=prefetch)

    def reductions(self) -> Iterator[Op]:
        for number, bucket in enumerate(self._buckets):
            if not bucket.trained:
                continue
            adders = self._adders[number]
            partial = [node for nodes in adders.values() for node in nodes]
            shard = f"s{number}" if bucket.pieces > 1 else None
            if shard:
                self.buffers[shard] = Buffer("gradient shard", number)
            if shard and bucket.sharded:
                scatters = list(_scatters(bucket, adders, shard))
                yield from scatters
                partial = [action.node for action in scatters]
            yield from _all_reduce(bucket, partial, shard)

    def shards(self, mesh: Devices) -> tuple[str, ...]:
        """The buffers that hold `mesh`'s reduced gradients."""
        return tuple(
            name
            for name, buffer in self.buffers.items()
            if buffer.role == "gradient shard" and mesh in self._buckets[buffer.bucket].meshes
        )


def _id(kind: str, buffer: str, mesh: Devices) -> str:
    return f"{kind}.{buffer}:{mesh[0]}"


def _within(
    kind: str, buffer: str, mesh: Devices, bucket: Bucket, users: Sequence[Node], stream: str
) -> Node:
    microbatches = {node.microbatch for node in users}
    return Node(
        id=_id(kind, buffer, mesh),
        tags=Tags(common(node.tags for node in users), KIND=kind),
        meshes=(mesh,),
        stream=stream,
        source=users[0].source,
        microbatch=microbatches.pop() if len(microbatches) == 1 else None,
        weights=bucket.weights,
        nbytes=bucket.layout.nbytes * (1 if kind == "all_gather" else bucket.layout.widening),
    )


def _scatters(
    bucket: Bucket, adders: Mapping[tuple[str, Devices], Sequence[Node]], shard: str
) -> Iterator[Op]:
    for (name, mesh), nodes in adders.items():
        node = _within(
            "reduce_scatter", name, mesh, bucket, nodes, bucket.replication.reduce_stream
        )
        needs = tuple(each.id for each in nodes)
        yield Op(node, needs, ((name,),), changes=(shard,), groups=bucket.groups(mesh))


def _all_reduce(bucket: Bucket, partial: Sequence[Node], shard: str | None) -> Iterator[Op]:
    """Sums the copies of a whole bucket, or of each of its shards, if there are several."""
    layout = bucket.layout
    if len(bucket.copies[0]) == 1:
        return
    whole_bytes = sum(array.nbytes for array in layout.arrays.values())
    node = Node(
        id=f"all_reduce.{bucket.weights[0]}",
        tags=Tags(common(each.tags for each in partial), KIND="all_reduce"),
        meshes=bucket.meshes,
        stream=bucket.replication.reduce_stream,
        source=partial[0].source,
        weights=bucket.weights,
        nbytes=(layout.nbytes // layout.ways if shard else whole_bytes) * layout.widening,
    )
    yield Op(
        node,
        needs=tuple(each.id for each in partial),
        changes=(shard,) if shard else (),
        gradients=() if shard else bucket.weights,
        groups=bucket.copies,
    )
