"""One application of a rule, and the nodes that it consists of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from piper.errors import StrategyError
from piper.ir.mesh import Mesh, axes_of
from piper.ir.nodes import Devices, Node
from piper.ir.ops import CommOp, RuleOp, Wire
from piper.ir.primitives import Conversion
from piper.ir.regions import Array, RegionGraph
from piper.ir.tags import Tags
from piper.ir.traced_rules import RuleBundle, RuleContext, Tracer, phase_of, result_name
from piper.ir.types import Varying, type_of
from piper.util.source_info import blame


@dataclass(frozen=True)
class AppliedRule:
    """A rule on the values of one node, or after the update on the weights of one bucket."""

    tracer: Tracer
    origin: str
    context: RuleContext
    bundle: RuleBundle
    """For the example batch."""
    mesh: Mesh
    """That of its collectives. For a tied weight's gradient, the stack of several."""
    meshes: tuple[Devices, ...]
    """Those that run it. For a transfer, the sender and the receiver."""
    after_rewrites: int = 0
    """How many of the graph's first rewrites were given before it, and so cannot mean its rounds."""
    stored: str | None = None
    """After the update, for a divided bucket: its name in a device's state."""
    operand_in: Callable[[RegionGraph], Array] | None = None
    """If the operand's shape follows the batch: that shape, in the trace of a microbatch."""
    by_largest: bool = False
    """Whether that is the largest microbatch of the step, and not the value's own."""

    def bundle_in(self, trace: RegionGraph) -> RuleBundle:
        """The bundle for a microbatch of another shape. Raises unless the plan can run it."""
        if not self.operand_in:
            return self.bundle
        [member], operand = self.bundle.members, self.operand_in(trace)
        if operand == member.traced.operand:
            return self.bundle
        with blame(self.origin):
            traced = self.tracer.trace(self.context, operand, member.name)
            bundle = replace(self.bundle, members=(member._replace(traced=traced),))
            if bundle.structure != self.bundle.structure:
                raise StrategyError(
                    f"For {member.name} as {operand}, the rule makes other calls on comm, or has other "
                    f"state, than for the example's {member.traced.operand}.\nGive it batches of one "
                    "shape."
                )
        return bundle

    def states(self, mesh: Devices) -> dict[str, Array]:
        """What each device of `mesh` keeps for it from step to step."""
        if mesh not in self.meshes:
            return {}
        return self.bundle.states(on_receiver=self.bundle.is_transfer and mesh == self.meshes[1])


def expand(name: str, applied: AppliedRule, whole: CommOp) -> list[CommOp]:
    """The phases and rounds of the application `name`, in the place of `whole`."""
    bundle, rounds = applied.bundle, applied.bundle.rounds
    ops: list[CommOp] = []
    needs, sends = whole.needs, list[str]()
    for number in range(len(rounds) + 1):
        meshes = applied.meshes
        if bundle.is_transfer and number == len(rounds):
            meshes, needs = meshes[1:], tuple(sends)
        elif bundle.is_transfer:
            meshes = meshes[:1]
        phases = [_phase(name, applied, whole, number, mesh, needs) for mesh in meshes]
        ops += phases
        needs = tuple(phase.node.id for phase in phases)
        if number < len(rounds):
            ops.append(_round(name, applied, whole, phases[0], needs))
            sends.append(ops[-1].node.id)
            if not bundle.is_transfer:
                needs = (ops[-1].node.id,)
    return ops


def _node(whole: Node, applied: AppliedRule, kind: str, step: int, **fields: Any) -> Node:
    return replace(
        whole,
        tags=Tags(whole.tags, KIND=kind),
        rule=applied.tracer.name,
        rule_step=(*whole.rule_step, step),
        replaces=whole.replaces or whole.kind,
        **fields,
    )


def _phase(
    name: str, applied: AppliedRule, whole: CommOp, number: int, mesh: Devices, needs: Sequence[str]
) -> RuleOp:
    bundle, microbatch = applied.bundle, whole.node.microbatch
    phase = phase_of(name, bundle, number)
    is_shared = len(applied.meshes) > 1 and not bundle.is_transfer
    node = _node(
        whole.node,
        applied,
        "rule",
        2 * number,
        id=f"{name}/rule.{number}" + (f":{mesh[0]}" if is_shared else ""),
        meshes=(mesh,),
        nbytes=0,
        label=applied.tracer.name + ("" if microbatch is None else f" {microbatch}"),
    )
    reads_operand = number < bundle.operand_phases
    # With nothing to read, `whole` reduces in place, so its memory is its operand too.
    uses_memory = phase.is_last or (reads_operand and not whole.reads)
    route = whole.reads[1:] if phase.is_last else ()
    return RuleOp(
        node=node,
        phase=phase,
        needs=tuple(needs),
        reads=whole.reads if reads_operand else route,
        writes=whole.writes if phase.is_last else (),
        changes=whole.changes if uses_memory else (),
        gradients=whole.gradients if uses_memory else (),
        conversion=whole.conversion,
        like=whole.like,
        accumulates=whole.accumulates and phase.is_last,
        prefetch=whole.prefetch,
        wire=whole.wire,
    )


def _round(
    name: str, applied: AppliedRule, whole: CommOp, before: RuleOp, needs: Sequence[str]
) -> CommOp:
    """The communication that follows the phase `before`. A rule's only round keeps the id of `whole`."""
    number, mesh, rounds = before.phase.number, applied.mesh, applied.bundle.rounds
    primitive, operand = rounds[number].call
    conversion = Conversion(primitive, mesh, type_of(operand, mesh, (axes_of(mesh), Varying())))
    id = whole.node.id if len(rounds) == 1 else f"{name}/{number}"
    assert before.phase.sends
    return CommOp(
        node=_node(
            whole.node, applied, primitive.kind, 2 * number + 1, id=id, nbytes=conversion.nbytes
        ),
        needs=tuple(needs),
        reads=((before.phase.sends,),),
        writes=(result_name(name, number),),
        conversion=conversion,
        like=whole.like,
        prefetch=whole.prefetch,
        wire=Wire(name, number),
    )


def last_of(ops: Sequence[CommOp]) -> tuple[str, ...]:
    """The ids of those that none of the others needs."""
    needed = {id for op in ops for id in op.needs}
    return tuple(op.node.id for op in ops if op.node.id not in needed)


def doubts(rules: Mapping[str, AppliedRule]) -> list[str]:
    """The warnings of the rules' traces, each once."""
    warnings = (
        f"{applied.origin}: {member.traced.doubt}"
        for applied in rules.values()
        for member in applied.bundle.members
        if member.traced.doubt
    )
    return list(dict.fromkeys(warnings))
