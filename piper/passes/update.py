"""Derives the nodes of the optimizer's step: local statistics and their sum, as often as it needs,
and then the change to the weights."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from piper.ir.cohorts import Cohorts
from piper.ir.layouts import REDUCE_STREAM
from piper.ir.mesh import Mesh, SubAxes, axes_of, stacked, without
from piper.ir.nodes import Devices, Node, runs_by_meshes
from piper.ir.ops import CommOp, Op, Operand, UpdateOp
from piper.ir.regions import Array
from piper.ir.signatures import Declared, Signature
from piper.ir.standard_rule import standard_rule
from piper.ir.tags import Tags, common
from piper.ir.types import Partial, Replicate, Type, Varying, axes_where, placing, type_of
from piper.passes.buckets import Bucket
from piper.passes.param_comms import ParamComms

STATISTICS = Array((1,), "float64", 8)
"""The array that a round is taken to yield, for its cost. Some rounds yield a few more numbers."""


def statistics_axes(cohorts: Cohorts, buckets: Sequence[Bucket], islands: SubAxes) -> SubAxes:
    """On the stack of all cohorts: the axes along which an island's devices hold every gradient."""
    meshes = tuple(cohorts.meshes)
    everything = axes_of(stacked(meshes))
    if not cohorts.are_alike or any(bucket.is_flat for bucket in buckets):
        return without(everything, islands)
    return without(everything, axes_of(meshes[0]))


def statistics_type(
    cohorts: Cohorts, buckets: Sequence[Bucket], islands: SubAxes, is_common: bool
) -> Type:
    """The type of one round's statistics. Each island sums its own, unless the round `is_common`."""
    own, everything = statistics_axes(cohorts, buckets, islands), stacked(tuple(cohorts.meshes))
    between = Partial() if is_common else Varying()
    return type_of(STATISTICS, everything, (own, Partial()), (islands, between))


def update_ops(
    earlier: Iterable[Op],
    holders: Mapping[str, tuple[Mesh, ...]],
    cohorts: Cohorts,
    buckets: Sequence[Bucket],
    params: ParamComms,
    rounds: Sequence[Type],
) -> Iterator[Op]:
    """The update after the `earlier` operations, whose `rounds` sum statistics of these types.

    Each cohort has one, for all the weights of which it is among the `holders`.
    """
    meshes = tuple(cohorts.meshes)
    needs: dict[Devices, list[str]] = {mesh: [] for mesh in meshes}
    computed: dict[Devices, list[Node]] = {mesh: [] for mesh in meshes}
    for own, nodes in runs_by_meshes(op.node for op in earlier):
        for mesh in cohorts.of(own):
            computed[mesh] += [node for node in nodes if node.kind == "compute"]
            needs[mesh] += [node.id for node in nodes if node.weights]
    numbering = computed[meshes[0]][0].numbering
    tags = {m: common(node.tags for node in computed[m]).without("PASS", "KIND") for m in meshes}

    totals = [placing(term, axes_where(term, Partial), Replicate()) for term in rounds]
    summed: tuple[str, ...] = ()
    for round_ in range(len(rounds) + 1):
        reads: tuple[Operand, ...] = (summed,) if summed else ()
        writes = (f"statistics.{round_}",) if round_ < len(rounds) else ()
        for mesh in meshes:
            held = tuple(name for name, at in holders.items() if mesh in at)
            node = Node(
                id=f"update.{round_}:{mesh[0]}",
                tags=Tags(tags[mesh], KIND="update"),
                meshes=(mesh,),
                weights=held,
                numbering=numbering,
            )
            signature = Signature(
                takes=tuple(Declared.of(name, totals[round_ - 1]) for name in summed),
                gives=tuple(Declared.of(name, rounds[round_]) for name in writes),
                uses=() if round_ else _gradients(buckets, mesh),
            )
            yield UpdateOp(
                node=node,
                needs=tuple(needs[mesh]),
                reads=reads,
                writes=writes,
                borrows=params.accumulators(mesh),
                signature=signature,
            )
            needs[mesh] = [node.id]
        if writes and rounds[round_] != totals[round_]:
            conversion = standard_rule(rounds[round_], totals[round_])
            node = Node(
                id=f"all_reduce:{writes[0]}",
                tags=Tags(KIND=conversion.primitive.kind),
                meshes=meshes,
                stream=REDUCE_STREAM,
                nbytes=conversion.nbytes,
                numbering=numbering,
            )
            updates = tuple(ids[0] for ids in needs.values())
            yield CommOp(node=node, needs=updates, changes=writes, conversion=conversion)
            needs = {mesh: [node.id] for mesh in meshes}
        summed = writes


def _gradients(buckets: Sequence[Bucket], mesh: Mesh) -> tuple[Declared, ...]:
    trained = (bucket for bucket in buckets if bucket.trained and mesh in bucket.cohorts)
    return tuple(each for b in trained for each in b.gradients_as(b.where_updated(b.reduced)))
