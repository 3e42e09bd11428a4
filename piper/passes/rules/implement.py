"""Puts a rule in the place of transfers and collectives, for `implement`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from piper.errors import StrategyError
from piper.ir.nodes import Devices
from piper.ir.ops import CommOp, Op, RuleOp
from piper.ir.primitives import (
    AllGather,
    AllReduce,
    AllToAll,
    Assemble,
    EvenAllToAll,
    Primitive,
    Transfer,
    owners_of,
)
from piper.ir.regions import Array, RegionGraph
from piper.ir.traced_rules import Member, RuleBundle, RuleContext
from piper.ir.types import Owned, axes_where, with_rows
from piper.passes.buckets import Bucket
from piper.passes.dataflow import Dataflow
from piper.passes.rewrites import Implementation
from piper.passes.rules.expansion import AppliedRule, expand, last_of
from piper.passes.rules.values import own_arrays, packing
from piper.util import printing


@dataclass
class Implementer:
    """Applies one `implement`. It adds to `rules` and to `warnings`, which are those of the DAG."""

    rewrite: Implementation
    flow: Dataflow
    rules: dict[str, AppliedRule]
    warnings: list[str]

    def replacements(self, selected: Sequence[Op]) -> dict[str, list[CommOp]]:
        """By id: the operations that take the place of each of `selected`."""
        replacements: dict[str, list[CommOp]] = {}
        latest: dict[tuple[Devices, str], tuple[str, ...]] = {}
        """For each state that several nodes share: the phases that changed it last."""
        for whole, ids in self._wholes(self._replaceable(selected)):
            name, applied = whole.node.id, self._applied(whole)
            while name in self.rules:  # an outer rule's only round has the id of what that replaced
                name += "'"
            self.rules[name] = applied
            states = [(mesh, state) for mesh in applied.meshes for state in applied.states(mesh)]
            earlier = dict.fromkeys(id for state in states for id in latest.get(state, ()))
            ops = expand(name, applied, replace(whole, needs=(*whole.needs, *earlier)))
            latest |= dict.fromkeys(states, last_of(ops))
            replacements |= dict.fromkeys(ids, ops)
            self._warn_if_larger_than_buckets(whole, ops)
        return replacements

    def _replaceable(self, selected: Sequence[Op]) -> list[CommOp]:
        """The selected operations that a rule can replace. It refuses the others, or warns of them.

        A node that an earlier rule has replaced selects that rule's phases too, which stay.
        """
        with_rounds = {op.wire.rule for op in selected if isinstance(op, CommOp) and op.wire}
        ops, left = [], dict[str, list[str]]()
        for op in selected:
            if isinstance(op, RuleOp) and op.phase.rule in with_rounds:
                continue
            if isinstance(op, RuleOp) or not isinstance(op, CommOp) or not op.conversion:
                raise StrategyError(
                    f"{op.node.id} is no transfer or collective, so no rule can take its place.\n"
                    "Name the KIND of node, as in where(KIND='all_reduce')."
                )
            if reason := _reason_to_leave(op, op.conversion.primitive):
                left.setdefault(reason, []).append(op.node.id)
            else:
                ops.append(op)
        for reason, ids in left.items():
            if not ops:
                raise StrategyError(
                    f"No rule can take the place of {printing.some(ids)}: {reason}."
                )
            self.warnings.append(
                f"{self.rewrite.origin} leaves {printing.some(ids)} as it is: {reason}. To select only "
                "the gradients' collectives, use strategies.gradient_all_reduces(graph)."
            )
        return ops

    def _wholes(self, ops: Sequence[CommOp]) -> list[tuple[CommOp, list[str]]]:
        """Each collective as it was before `bucket_mb` cut it, with the ids of the nodes that it is now."""
        wholes: dict[str, tuple[CommOp, list[str]]] = {}
        covered = Counter[str]()
        for op in ops:
            whole = op
            if op.chunk:
                uncut = self.flow.ops[op.chunk.whole]
                assert isinstance(uncut, CommOp)
                node = replace(uncut.node, stream=op.node.stream)
                whole = replace(uncut, node=node, needs=op.needs)
                covered[op.chunk.whole] += len(op.chunk.elements)
            wholes.setdefault(whole.node.id, (whole, []))[1].append(op.node.id)
        for op in ops:
            if op.chunk and covered[op.chunk.whole] < op.chunk.total:
                raise StrategyError(
                    f"{op.node.id} is only one part of {op.chunk.whole}, and a rule takes whole "
                    "weights.\nSelect all of its parts."
                )
        return list(wholes.values())

    def _applied(self, whole: CommOp) -> AppliedRule:
        assert whole.conversion
        primitive, node = whole.conversion.primitive, whole.node
        is_routed = isinstance(primitive, AllToAll)
        if isinstance(primitive, AllToAll):  # with a capacity, it sends equal parts
            primitive = EvenAllToAll(primitive.axes)
        context = RuleContext(() if isinstance(primitive, Transfer) else primitive.axes, primitive)
        outer = self.rules[whole.wire.rule] if whole.wire else None
        bucket = self.flow.bucket_of[node.weights[0]] if node.weights else None
        operand_in = self._operand_in(whole)
        trace = self.flow.traces[whole.like.microbatch if whole.like else 0]
        operand = operand_in(trace) if operand_in else whole.conversion.operand.array

        def member(name: str, array: Array, identity: str) -> Member:
            traced = self.rewrite.tracer.trace(context, array, name)
            return Member(name, traced, f"{primitive.kind} of {identity}: ")

        by_weight = False
        if outer and whole.wire:
            identity = f"round {whole.wire.round} in {whole.wire.rule}"
            members = [member(outer.bundle.members[0].name, operand, identity)]
        elif bucket is None:
            members = [member(whole.writes[0], operand, whole.writes[0])]
        elif isinstance(primitive, AllReduce) and not bucket.layout.sharded:
            by_weight, arrays = True, own_arrays(bucket, self.flow.weights)
            members = [member(name, array.accumulator, name) for name, array in arrays.items()]
        else:
            members = [member(bucket.weights[0], operand, _flat_name(whole, bucket))]
        return AppliedRule(
            self.rewrite.tracer,
            self.rewrite.origin,
            context,
            RuleBundle(tuple(members), by_weight),
            whole.conversion.mesh,
            node.meshes,
            operand_in=operand_in,
            by_largest=outer.by_largest if outer else is_routed,
        )

    def _operand_in(self, whole: CommOp) -> Callable[[RegionGraph], Array] | None:
        if whole.like is None:
            return None
        assert whole.conversion
        value, primitive = whole.like.value, whole.conversion.primitive
        if whole.wire:
            outer, number = self.rules[whole.wire.rule], whole.wire.round
            return lambda trace: outer.bundle_in(trace).rounds[number].call.operand
        if isinstance(primitive, AllToAll):
            layers = (region for region in self.flow.trace.regions if region.experts)
            experts = next(r.experts for r in layers if value in (r.inputs[0], r.outputs[0]))
            return lambda trace: _seated(trace.values[value], experts, primitive)
        return lambda trace: trace.values[value]

    def _warn_if_larger_than_buckets(self, whole: CommOp, ops: Sequence[CommOp]) -> None:
        if whole.node.weights and not whole.wire:
            most = self.flow.bucket_of[whole.node.weights[0]].most_bytes
            if most and max(op.node.nbytes for op in ops) > most:
                self.warnings.append(
                    f"{self.rewrite.origin}: a rule takes whole weights, so some of its collectives "
                    f"carry more than the {printing.size(most)} of bucket_mb."
                )


def _reason_to_leave(op: CommOp, primitive: Primitive) -> str | None:
    """Why no rule can take the place of `op`, if none can. Raises where the user has a repair."""
    if isinstance(primitive, AllToAll) and not primitive.routed.capacity:
        raise StrategyError(
            f"How many rows {op.node.id} carries is known only at run time, so no rule can take its "
            "place.\nGive shard a capacity, or leave it out of the selection."
        )
    assert op.conversion
    if (
        isinstance(primitive, Assemble)
        or owners_of(primitive)
        or axes_where(op.conversion.operand, Owned)
    ):
        raise StrategyError(
            f"{op.node.id} carries weights that have owners, of which each device has another "
            "amount, so no rule can take its place.\nLeave it out of the selection."
        )
    if op.routes:
        return "between meshes that differ or overlap, a device may have several peers"
    if op.node.pieces > 1:
        return "its mesh has fewer replicas than others, so each device has several values for it"
    if not (op.like or op.node.weights):
        return "the update's statistics, such as the gradients' norm, are always summed exactly"
    if isinstance(primitive, AllReduce) and primitive.op != "sum" and not op.wire:
        return "a rule for an all-reduce gives a sum, and this is a maximum"
    return None


def _flat_name(whole: CommOp, bucket: Bucket) -> str:
    """The name that a flat value's state goes by. Each gather has its own; reductions share one."""
    assert whole.conversion
    if isinstance(whole.conversion.primitive, AllGather):
        return f"{packing(bucket)} into {whole.changes[0]}"
    return packing(bucket)


def _seated(rows: Array, experts: int, primitive: AllToAll) -> Array:
    return with_rows(rows, experts * primitive.routed.room(rows.shape[0], experts))
