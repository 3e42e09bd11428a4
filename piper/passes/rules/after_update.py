"""Derives the nodes of the rules that change weights after the update, for `after_update`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from piper.errors import StrategyError
from piper.ir.layouts import REDUCE_STREAM
from piper.ir.mesh import Mesh
from piper.ir.nodes import Node
from piper.ir.ops import CommOp, Op
from piper.ir.tags import Tags, common
from piper.ir.traced_rules import Member, RuleBundle, RuleContext, Tracer
from piper.passes.buckets import Bucket
from piper.passes.dataflow import Dataflow
from piper.passes.param_layouts import check_apart
from piper.passes.rules.expansion import AppliedRule, expand, last_of
from piper.passes.rules.values import in_own_shape, own_arrays, packing
from piper.util.source_info import blame


@dataclass(frozen=True)
class AfterUpdate:
    """What one `after_update` said."""

    weights: frozenset[str]
    tracer: Tracer
    every: int
    origin: str
    after_rewrites: int
    """How many rewrites the graph had then. Those leave its collectives alone."""


def after_update_ops(
    said: Sequence[AfterUpdate],
    flow: Dataflow,
    earlier: Sequence[Op],
    rules: dict[str, AppliedRule],
) -> Iterator[CommOp]:
    """The operations that follow the `earlier` ones, which end with the update. It adds to `rules`."""
    needed = {id for op in earlier for id in op.needs}
    ends = [op.node for op in earlier if op.node.id not in needed]
    for bucket in reversed(flow.buckets):
        for mesh in bucket.meshes if bucket.trained else ():
            own = set(flow.cohorts.of([mesh]))
            needs = tuple(
                node.id for node in ends if own.intersection(flow.cohorts.of(node.meshes))
            )
            earlier_names: list[str] = []
            for number, each in enumerate(said):
                if not (weights := tuple(name for name in bucket.weights if name in each.weights)):
                    continue
                # State goes by the rule's name, so that it survives a change to the other rules.
                earlier_names.append(each.tracer.name)
                title = each.tracer.name + "'" * (earlier_names.count(each.tracer.name) - 1)
                with blame(each.origin):
                    check_apart(weights[0], bucket.meshes)
                    applied = _applied(each, title, bucket, mesh, flow)
                name = f"after_update.{number}.{weights[0]}:{mesh[0]}"
                rules[name] = applied
                node = _node(name, weights, mesh, each.every, flow)
                ops = expand(name, applied, CommOp(node=node, needs=needs, conversion=None))
                needs = (*needs, *last_of(ops))  # a step may leave out the rule before
                yield from ops


def _node(id: str, weights: tuple[str, ...], mesh: Mesh, every: int, flow: Dataflow) -> Node:
    """The node from which the rule's phases and rounds take their tags, mesh and stream."""
    users = [node for name in weights for node in flow.users[name] if mesh in node.meshes]
    return Node(
        id=id,
        tags=Tags(common(node.tags for node in users).without("PASS"), KIND="rule"),
        meshes=(mesh,),
        stream=REDUCE_STREAM,
        source=users[0].source,
        weights=weights,
        numbering=users[0].numbering,
        every=every,
    )


def _applied(
    said: AfterUpdate, title: str, bucket: Bucket, mesh: Mesh, flow: Dataflow
) -> AppliedRule:
    context = RuleContext(flow.islands, None)
    names = [name for name in bucket.weights if name in said.weights]
    if on_host := bucket.layout.on_host:
        raise StrategyError(
            f"A rule runs on the device, but {on_host.spec.origin} has the host update {names[0]}.\n"
            "Leave those weights out of one of the two."
        )
    arrays, identities = own_arrays(bucket, flow.weights), {name: name for name in names}
    if bucket.layout.sharded:
        arrays, identities = {names[0]: bucket.stored.array}, {names[0]: packing(bucket)}
    members = {
        name: Member(
            name,
            said.tracer.trace(context, arrays[name], name),
            f"{title} after the update of {identity}: ",
        )
        for name, identity in identities.items()
    }
    for name in names if bucket.pieces > 1 else ():
        on_whole = said.tracer.trace(
            context, in_own_shape(flow.weights[name], flow.weights[name].array), name
        ).elementwise_key
        on_part = members.get(name, members[names[0]]).traced.elementwise_key
        if on_whole is None or on_whole != on_part:
            raise StrategyError(
                f"The rule does not treat all elements alike and apart, whatever their weight's name "
                f"and shape, but {bucket.layout.origin} leaves each device only a part of {name}.\n"
                "Write it with elementwise operators, comm.all_reduce and comm.shift, or keep such "
                "weights whole."
            )
    return AppliedRule(
        said.tracer,
        said.origin,
        context,
        RuleBundle(tuple(members.values()), by_weight=not bucket.layout.sharded),
        mesh,
        (mesh,),
        after_rewrites=said.after_rewrites,
        stored=bucket.stored_name if bucket.layout.sharded else None,
    )
