"""Turns each cohort's part of the total order into instructions, with every buffer, event and free."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter

from piper.ir.cohorts import Cohorts
from piper.ir.instructions import (
    COMPUTE,
    Allocate,
    Cast,
    Clear,
    Collective,
    Compute,
    Free,
    Instruction,
    Lane,
    Load,
    Program,
    Receive,
    Record,
    RunRule,
    Send,
    SendReceive,
    Store,
    Update,
    Wait,
    values_changed,
    values_read,
    values_written,
)
from piper.ir.mesh import Mesh
from piper.ir.nodes import Node
from piper.ir.ops import (
    CAST_ROLES,
    CommOp,
    ControlDep,
    KernelOp,
    OffloadOp,
    Op,
    RuleOp,
    UpdateOp,
)
from piper.ir.primitives import Transfer
from piper.lowering.lifetimes import Lifetimes
from piper.lowering.offloading import offload_instruction, reservation
from piper.lowering.prefetch import post_receives_early
from piper.lowering.steps import LaneTrack, ProgramStep
from piper.passes.dag import Dag

_lane = lru_cache(maxsize=4096)(Lane)
"""Equal lanes as one object, which lookups find sooner."""
_POSITION = attrgetter("position")


def generate(dag: Dag, order: Iterable[Node]) -> tuple[Program, ...]:
    """The program of each cohort that takes part in any node of the total `order`."""
    cohorts = dag.flow.cohorts
    nodes_of: dict[Mesh, list[Node]] = defaultdict(list)
    for node in order:
        for cohort in cohorts.of(node.meshes):
            nodes_of[cohort].append(node)
    return tuple(
        _Generator(dag, cohort, post_receives_early(dag, nodes_of[cohort], cohort)).program()
        for cohort in cohorts.meshes
        if cohort in nodes_of
    )


def _instruction(op: Op, mesh: Mesh, cohorts: Cohorts) -> Instruction:
    """What the cohort `mesh` does for an operation."""
    node, lane = op.node, _lane(op.node.stream)
    match op:
        case KernelOp():
            assert node.region is not None and node.microbatch is not None
            return Compute(
                node=node.id,
                lane=lane,
                pass_=node.activity,
                region=node.region,
                microbatch=node.microbatch,
                keeps=node.keeps,
                reads=op.reads,
                writes=op.writes,
                borrows=op.borrows,
                changes=op.changes,
                weights=node.weights,
                gradients=op.gradients,
                signature=op.signature,
                partitioned=op.partitioned,
            )
        case UpdateOp():
            return Update(node.id, lane, op.reads, op.writes, op.borrows, op.signature, op.changes)
        case RuleOp():
            return RunRule(
                node=node.id,
                lane=_lane_of_phase(op),
                phase=op.phase,
                reads=op.reads,
                writes=op.writes,
                changes=op.changes,
                gradients=op.gradients,
                like=op.like,
                conversion=op.conversion,
                accumulates=op.accumulates,
                wire=op.wire,
            )
        case OffloadOp():
            return offload_instruction(op, mesh)
        case CommOp() if (conversion := op.conversion) and conversion.groups:
            return Collective(
                node=node.id,
                lane=lane,
                reads=op.reads,
                writes=op.writes,
                changes=op.changes,
                gradients=op.gradients,
                like=op.like,
                conversion=conversion,
                accumulates=op.accumulates,
                chunk=op.chunk,
                wire=op.wire,
            )
    assert isinstance(op, CommOp)
    (source, target), many = node.meshes, op.routes is not None
    carried = op.like, op.conversion
    if not cohorts.is_in(mesh, source):
        lane = _lane(node.stream, "from", source, many)
        return Receive(node.id, lane, op.writes, *carried, wire=op.wire, routes=op.routes)
    lane = _lane(node.stream, "to", target, many)
    if cohorts.is_in(mesh, target):
        return SendReceive(node.id, lane, op.reads, *carried, op.writes, routes=op.routes)
    return Send(node.id, lane, op.reads, *carried, wire=op.wire, routes=op.routes)


def _lane_of_phase(op: RuleOp) -> Lane:
    """The lane of a rule's phase, which is that of the rule's communication."""
    if not op.conversion or not isinstance(op.conversion.primitive, Transfer):
        return _lane(op.node.stream)
    if op.phase.is_last:
        return _lane(op.node.stream, "from", op.conversion.mesh)
    return _lane(op.node.stream, "to", op.conversion.primitive.target)


class _Generator:
    """Makes one cohort's program."""

    def __init__(self, dag: Dag, mesh: Mesh, order: Sequence[Node]) -> None:
        self.dag, self.mesh, self.state = dag, mesh, dag.flow.state(mesh)
        self.tracks = {COMPUTE: LaneTrack(COMPUTE)}
        self.computing = self.tracks[COMPUTE]
        self.steps: list[ProgramStep] = []
        self.add_steps(order)
        self.by_id = {step.event: step for step in self.steps}
        self.instructions: list[Instruction | None] = []
        """With None for each event that nothing has waited for."""
        self.changed_by: dict[str, ProgramStep] = {}
        """By value: the step that last loaded, wrote or changed it."""
        self.summed_by: dict[str, ProgramStep] = {}
        """By weight: the step that last changed its gradient."""

    def add_steps(self, order: Sequence[Node]) -> None:
        """Adds the nodes' instructions, with each buffer allocated just before it is first filled.

        Weights are cast just before their first use.
        """
        flow, computing = self.dag.flow, COMPUTE
        held = (bucket for bucket in flow.buckets if flow.trains and self.mesh in bucket.cohorts)
        whole = (bucket for bucket in held if not bucket.is_flat)
        self.add("start", Clear(tuple(name for bucket in whole for name in bucket.weights)))
        uncast = {name for name, buffer in flow.buffers.items() if buffer.role in CAST_ROLES}
        allocated = set()
        for node in order:
            op = self.dag.ops[node.id]
            main = _instruction(op, self.mesh, flow.cohorts)
            computing = computing if node.communicates else main.lane
            for value in (*op.borrows, *chain.from_iterable(op.reads)) if uncast else ():
                if value in uncast:
                    uncast.remove(value)
                    self.add(value, Cast(computing, value, flow.buffers[value]))
            for value in op.changes:
                if value in flow.buffers and value not in allocated:
                    allocated.add(value)
                    self.add(value, Allocate(computing, value, flow.buffers[value]))
            if isinstance(op, OffloadOp) and (reserve := reservation(op, self.mesh, computing)):
                self.add(reserve.writes[0], reserve)
            self.add(node.id, main, op)

    def add(self, event: str, main: Instruction, op: Op | None = None) -> None:
        track = self.tracks.get(main.lane) or self.tracks.setdefault(
            main.lane, LaneTrack(main.lane)
        )
        if not (op and op.node.communicates):
            self.computing = track
        values = values_read(main), values_written(main), values_changed(main)
        self.steps.append(
            ProgramStep(event, main, op, len(self.steps), track, self.computing, *values)
        )

    def program(self) -> Program:
        meshes = self.dag.flow.cohorts.meshes[self.mesh]
        own = {self.mesh, *meshes}
        control_deps = tuple(dep for dep in self.dag.constraints.control_deps if dep.mesh in own)
        put_first = self.put_first(control_deps)
        lifetimes = Lifetimes(self.dag, self.steps, self.state)
        for step in self.steps:
            self.wait(step.track, self.needs(step, put_first.get(step.event, ())))
            self.issue(step)
            if spent := lifetimes.freed_on_lane.get(step.position):
                self.instructions.append(Free(step.track.lane, tuple(spent), on_its_lane=True))
            if awaited := lifetimes.awaited.get(step.position):
                self.wait(step.computing, awaited)
            if freed := lifetimes.freed.get(step.position):
                self.instructions.append(Free(step.computing.lane, tuple(freed)))
        self.wait(self.tracks[COMPUTE], self.steps)
        instructions = tuple(filter(None, self.instructions))
        return Program(self.mesh, meshes, instructions, self.state, control_deps)

    def put_first(self, control_deps: Iterable[ControlDep]) -> dict[str, list[ProgramStep]]:
        """By node: the last on each lane of the steps that the user's orders put before it."""
        earlier: dict[str, list[ProgramStep]] = {}
        for dependency in control_deps:
            latest = _latest(map(self.by_id.__getitem__, dependency.before))
            for id in dependency.after:
                earlier[id] = earlier[id] + latest if id in earlier else latest
        return earlier

    def needs(self, step: ProgramStep, put_first: Iterable[ProgramStep]) -> list[ProgramStep]:
        """The steps that `step` must follow: by the orders, by the graph, and by the memory it uses.

        It also notes what `step` changes, so it is called once for each step, in their order.
        """
        main, needed, by_id, changed_by = step.main, [*put_first], self.by_id, self.changed_by
        if step.op and not isinstance(main, Receive):
            for id in step.op.needs:
                if id in by_id:
                    needed.append(by_id[id])
        for value in step.reads + step.changes:
            if value in changed_by:
                needed.append(changed_by[value])
        for value in step.writes + step.changes:
            changed_by[value] = step
        if gradients := getattr(main, "gradients", ()):
            needed += set(filter(None, map(self.summed_by.get, gradients)))
            self.summed_by.update(dict.fromkeys(gradients, step))
        if isinstance(main, Update):
            needed.append(self.steps[0])  # `Clear`, in case no kernel adds to a gradient
        return needed

    def wait(self, track: LaneTrack, needs: Sequence[ProgramStep]) -> None:
        """Makes a lane follow `needs`, where it does not yet."""
        ahead = set()
        for need in needs:
            if need.track is not track and track.waited.get(need.track, -1) < need.position:
                ahead.add(need)
        for need in _latest(needs) if len(ahead) > 1 else ahead:
            if need in ahead:
                track.waited[need.track] = need.position
                self.instructions[need.record_at] = Record(need.event, need.track.lane)
                self.instructions.append(Wait(need.event, track.lane))

    def issue(self, step: ProgramStep) -> None:
        """Emits a step, after loading the feeds that it is the first to read, and stores its reports."""
        flow, instructions, lane = self.dag.flow, self.instructions, step.track.lane
        for value in step.reads:
            if value in flow.feeds and value not in self.changed_by:
                feed, mesh = flow.feeds[value], self.dag.ops[step.event].node.meshes[0]
                instructions.append(Load(lane, feed, flow.on_host(feed, mesh), value))
                self.changed_by[value] = step
        instructions.append(step.main)
        for value in step.writes:
            if value in flow.reports:
                report, mesh = flow.reports[value], self.dag.ops[step.event].node.meshes[0]
                instructions.append(Store(lane, report, flow.on_host(report, mesh), value))
        step.record_at = len(instructions)
        instructions.append(None)


def _latest(steps: Iterable[ProgramStep]) -> list[ProgramStep]:
    """The last of `steps` on each lane."""
    return list({step.track: step for step in sorted(steps, key=_POSITION)}.values())
