"""Inserts the conversions of weights and their gradients, between how they are stored and used.

Weights that are stored in shards are gathered into a buffer. Kernels add their terms to a gradient,
which is reduced into the layout that the optimizer takes. Where the optimizer is on the host, a reload
comes before the first of these, and an offload after the last.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from piper.errors import StrategyError
from piper.ir.layouts import MICROBATCH, LayoutSpec
from piper.ir.mesh import Mesh
from piper.ir.nodes import Devices, Node, common_numbers, new_node
from piper.ir.ops import Buffer, CommOp, OffloadOp, Role
from piper.ir.primitives import Conversion
from piper.ir.signatures import Declared
from piper.ir.standard_rule import standard_rule
from piper.ir.tags import Tags, common
from piper.ir.types import Type
from piper.passes.buckets import Bucket
from piper.passes.kernel_types import KernelTypes
from piper.passes.offloading import offload_node
from piper.passes.weight_casts import CastCopies
from piper.util.source_info import blame

Users = dict[tuple[str, Devices], list[Node]]
"""The nodes that use each buffer, on each mesh."""


class ParamComms:
    """The buffers and collectives of one step's weights and gradients.

    `borrow` and `accumulate` are told of every kernel. After that, `gathers` and `reductions` are
    complete. Kernels that name the same buffer share it, so its name settles how long it lives.
    """

    def __init__(
        self, buckets: Sequence[Bucket], types: KernelTypes, copies: CastCopies, trains: bool
    ) -> None:
        self._buckets, self._types, self._trains = buckets, types, trains
        self.buffers: dict[str, Buffer] = {}
        self._bucket_in: dict[str, Bucket] = {}
        self._casts_of = cache(lambda region, mesh: list(copies.borrowed_by(region, mesh)))
        self._readers: Users = defaultdict(list)
        self._adders: dict[int, Users] = defaultdict(lambda: defaultdict(list))

    def borrow(self, node: Node) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The buffers in which a kernel finds gathered or cast weights, and the nodes that fill them."""
        if not node.weights or node.activity == "BW":
            return (), ()
        [mesh] = node.meshes
        assert node.region is not None and isinstance(mesh, Mesh)
        names, fillers = [], []
        for bucket in self._types.buckets_of(node.weights):
            if bucket.is_lent:
                name = f"w{bucket.number}{self._scope(_weights_spec(bucket), bucket, node)}"
                if name not in self.buffers:
                    self._declare(name, "weights", bucket, bucket.weights_as(bucket.used))
                self._readers[name, mesh].append(node)
                names.append(name)
                fillers.append(_id("all_gather" if bucket.layout.sharded else "reload", name, mesh))
        for name, buffer in self._casts_of(node.region, mesh):
            self.buffers[name] = buffer
            names.append(name)
        return tuple(names), tuple(fillers)

    def accumulate(self, node: Node, gradients: tuple[str, ...]) -> tuple[str, ...]:
        """The buffers to which a kernel adds the gradients that the device does not hold whole."""
        if not gradients:
            return ()
        names = []
        for bucket in self._types.buckets_of(gradients):
            name = bucket.accumulator_name
            if bucket.layout.sharded:
                name = (
                    f"g{bucket.number}{self._scope(bucket.layout.storage.gradients, bucket, node)}"
                )
                if name not in self.buffers:
                    self._declare(name, "gradients", bucket, *bucket.gradients_as(bucket.term))
            self._adders[bucket.number][name, node.meshes[0]].append(node)
            if bucket.is_flat:
                names.append(name)
        return tuple(names)

    def _scope(self, spec: LayoutSpec, bucket: Bucket, node: Node) -> str:
        """The end of the name of the copy that `node` uses, which differs by `spec.per`."""
        scope = ""
        for tag in spec.per:
            # An evaluation lacks the tags that directives have added.
            if tag == MICROBATCH or not (self._trains or tag in node.tags):
                # The regions that share a tied weight may run far apart, so each gets a copy.
                is_tied = len(bucket.layout.regions) > 1
                scope += (
                    f".r{node.region}.m{node.microbatch}" if is_tied else f".m{node.microbatch}"
                )
            elif tag == "PASS":
                scope += ".F" if node.tags["PASS"] == "F" else ".B"
            elif tag in node.tags:
                scope += f".{tag}={node.tags[tag]}"
            else:
                with blame(spec.origin):
                    raise StrategyError(
                        f"per={list(spec.per)} names the tag {tag}, which {node.id} does not have.\n"
                        f"Its tags are {node.tags}. Name one of those, or {MICROBATCH!r}."
                    )
        return scope

    def _declare(self, name: str, role: Role, bucket: Bucket, holds: Declared) -> None:
        self.buffers[name] = Buffer(role, bucket.stored_name, holds)
        self._bucket_in[name] = bucket

    def gathers(self) -> Iterator[CommOp]:
        reloads = {(op.changes[0], op.node.meshes[0]): op for op in self._reloads()}
        yield from reloads.values()
        for (name, mesh), readers in self._readers.items():
            bucket = self._bucket_in[name]
            if not bucket.layout.sharded:
                continue
            conversion, spec = _on(mesh, bucket.sent, bucket.used), bucket.layout.storage.weights
            reload = reloads.get((_reloaded(name, bucket), mesh))
            yield CommOp(
                node=_node(conversion, name, bucket, readers, spec),
                needs=(reload.node.id,) if reload else (),
                reads=(reload.changes if reload else (self._shard_to_send(bucket),),),
                changes=(name,),
                conversion=conversion,
                prefetch=_prefetch(bucket),
            )

    def _shard_to_send(self, bucket: Bucket) -> str:
        """The device's own shard, or the cast of it that serves all the gathers of a step."""
        if not bucket.layout.gathered_as:
            return bucket.stored_name
        name = f"{bucket.stored_name}:cast"
        self._declare(name, "cast shard", bucket, bucket.weights_as(bucket.sent))
        return name

    def _reloads(self) -> Iterator[OffloadOp]:
        """The copies of weights from the host: into a kernel's buffer, or as the shard to be gathered."""
        served: Users = defaultdict(list)
        for (name, mesh), readers in self._readers.items():
            if (bucket := self._bucket_in[name]).layout.on_host:
                target = _reloaded(name, bucket)
                served[target, mesh] += readers
                if target not in self.buffers:
                    self._declare(target, "weight shard", bucket, bucket.weights_as(bucket.stored))
        for (name, mesh), readers in served.items():
            bucket = self._bucket_in[name]
            yield OffloadOp(
                node=_copy_node("reload", name, mesh, bucket, readers, bucket.stored),
                reads=((bucket.stored_name,),),
                changes=(name,),
                prefetch=_prefetch(bucket),
            )

    def reductions(self) -> Iterator[CommOp]:
        for bucket in self._buckets:
            if not bucket.trained:
                continue
            last = [node for nodes in self._adders[bucket.number].values() for node in nodes]
            if bucket.is_flat:
                [holds] = bucket.gradients_as(bucket.accumulated)
                self._declare(bucket.accumulator_name, "gradient shard", bucket, holds)
            if bucket.term != bucket.accumulated:
                scatters = list(self._scatters(bucket))
                yield from scatters
                last = [op.node for op in scatters]
            if bucket.accumulated != bucket.reduced:
                all_reduce = _all_reduce(bucket, last)
                yield all_reduce
                last = [all_reduce.node]
            if bucket.layout.on_host:
                yield from (_offload(bucket, mesh, last) for mesh in bucket.meshes)

    def _scatters(self, bucket: Bucket) -> Iterator[CommOp]:
        for (name, mesh), adders in self._adders[bucket.number].items():
            conversion = _on(mesh, bucket.term, bucket.accumulated)
            yield CommOp(
                node=_node(conversion, name, bucket, adders, bucket.layout.storage.gradients),
                needs=tuple(node.id for node in adders),
                reads=((name,),),
                changes=(bucket.accumulator_name,),
                conversion=conversion,
                accumulates=True,
            )

    def accumulators(self, mesh: Mesh) -> tuple[str, ...]:
        """The buffers that end up with a cohort's reduced gradients."""
        divided = (b for b in self._buckets if b.trained and b.is_flat and mesh in b.cohorts)
        return tuple(map(_updated_from, divided))


def _updated_from(bucket: Bucket) -> str:
    """The value in which the optimizer finds the bucket's gradients."""
    name = bucket.accumulator_name
    return f"{name}:away" if bucket.layout.on_host else name


def _weights_spec(bucket: Bucket) -> LayoutSpec:
    """How the weights are stored. Those that leave the device come back for each pass by default."""
    spec, on_host = bucket.layout.storage.weights, bucket.layout.on_host
    if not on_host or on_host.stays_on_device:
        return spec
    if not spec.axes:
        return replace(spec, per=("PASS", MICROBATCH), prefetch=on_host.spec.prefetch)
    ahead = 1 if spec.prefetch is None else spec.prefetch
    return replace(spec, prefetch=max(ahead, on_host.spec.prefetch))


def _prefetch(bucket: Bucket) -> float:
    if bucket.is_resident:
        return math.inf
    ahead = _weights_spec(bucket).prefetch
    return 1 if ahead is None else ahead


def _reloaded(buffer: str, bucket: Bucket) -> str:
    """The buffer into which the host's weights are copied, so that `buffer` can have them."""
    if not bucket.layout.sharded:
        return buffer
    on_host = bucket.layout.on_host
    return f"w{bucket.number}:shard" if on_host and on_host.stays_on_device else f"{buffer}:shard"


def _copy_node(
    kind: str, buffer: str, mesh: Devices, bucket: Bucket, served: Sequence[Node], type_: Type
) -> Node:
    node = offload_node(kind, f"{buffer}:{mesh[0]}", (mesh,), served, type_.array.nbytes)
    return replace(node, weights=bucket.weights)


def _offload(bucket: Bucket, mesh: Mesh, last: Sequence[Node]) -> OffloadOp:
    """Takes the bucket's finished gradients to the host."""
    assert bucket.layout.on_host
    name, here = bucket.accumulator_name, [node for node in last if mesh in node.meshes]
    return OffloadOp(
        node=_copy_node("offload", name, mesh, bucket, here, bucket.reduced),
        needs=tuple(node.id for node in here),
        reads=((name,),),
        writes=(_updated_from(bucket),),
        overlap=bucket.layout.on_host.spec.prefetch,
    )


@lru_cache(maxsize=2**12)
def _on(mesh: Mesh, given: Type, wanted: Type) -> Conversion:
    """A conversion on one of the meshes that hold the value."""
    return replace(standard_rule(given, wanted), mesh=mesh)


def _id(kind: str, buffer: str, mesh: Devices) -> str:
    return f"{kind}.{buffer}:{mesh[0]}"


def _node(
    conversion: Conversion, buffer: str, bucket: Bucket, users: Sequence[Node], spec: LayoutSpec
) -> Node:
    """The node that fills or empties one mesh's `buffer`."""
    kind, microbatches = conversion.primitive.kind, {node.microbatch for node in users}
    assert spec.stream
    return new_node(
        id=_id(kind, buffer, conversion.mesh),
        tags=Tags(common(node.tags for node in users), KIND=kind),
        meshes=(conversion.mesh,),
        stream=spec.stream,
        source=users[0].source,
        microbatch=microbatches.pop() if len(microbatches) == 1 else None,
        weights=bucket.weights,
        nbytes=conversion.nbytes,
        numbering=users[0].numbering,
        numbers=common_numbers(users),
    )


def _all_reduce(bucket: Bucket, last: Sequence[Node]) -> CommOp:
    """Sums what the devices with the same part of the bucket have collected, on all its meshes."""
    conversion = standard_rule(bucket.accumulated, bucket.reduced)
    stream = bucket.layout.storage.gradients.stream
    assert stream
    node = Node(
        id=f"all_reduce.{bucket.weights[0]}",
        tags=Tags(common(node.tags for node in last), KIND=conversion.primitive.kind),
        meshes=bucket.meshes,
        stream=stream,
        source=last[0].source,
        weights=bucket.weights,
        nbytes=conversion.nbytes,
        numbering=last[0].numbering,
    )
    needs = tuple(node.id for node in last)
    if not bucket.is_flat:
        return CommOp(node=node, needs=needs, gradients=bucket.weights, conversion=conversion)
    return CommOp(node=node, needs=needs, changes=(bucket.accumulator_name,), conversion=conversion)
