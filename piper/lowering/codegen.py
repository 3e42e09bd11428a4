"""Projects the total order onto one mesh, and makes every buffer, event, copy and free explicit."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from piper.ir.instructions import (
    COMPUTE,
    AllGather,
    Allocate,
    AllReduce,
    AllToAll,
    Clear,
    Combine,
    Communication,
    Compute,
    Free,
    Instruction,
    Lane,
    Load,
    Program,
    Receive,
    Record,
    ReduceScatter,
    Send,
    Store,
    Update,
    Wait,
    lane_of,
    values_changed,
    values_read,
    values_written,
)
from piper.ir.nodes import Devices, Node
from piper.ir.ops import Op
from piper.lowering.declarations import Declarations
from piper.lowering.prefetch import WINDOW, delay_gathers, post_receives_early
from piper.passes.dag import Dag


@dataclass(eq=False)
class _Step:
    """An instruction that others can wait for, with those that surround it."""

    event: str
    main: Instruction
    lane: Lane
    position: int
    computing: Lane
    """The lane that computed last. It allocates and frees, so that no memory changes streams."""
    before: list[Instruction] = field(default_factory=list)
    stores: list[Instruction] = field(default_factory=list)
    recorded: bool = False
    after: list[Instruction] = field(default_factory=list)


def project(dag: Dag, declarations: Declarations, order: Sequence[Node], mesh: Devices) -> Program:
    """`order` holds the nodes in which `mesh` takes part."""
    order = post_receives_early(delay_gathers(dag, order), mesh)
    return _Projection(dag, declarations, mesh, order).program()


def _instruction(action: Op, declarations: Declarations, mesh: Devices) -> Instruction:
    node, lane = action.node, Lane(action.node.stream)
    if node.kind == "compute":
        assert node.region is not None and node.microbatch is not None
        work = (str(node.tags["PASS"]), node.region, node.microbatch, node.keeps)
        values = (action.reads, action.writes, action.borrows, action.changes)
        weights = (node.weights, action.gradients)
        return Compute(node.id, lane, *work, *values, *weights, declarations.signature(node))
    if node.kind == "update":
        totals = declarations.totals(action)
        return Update(node.id, lane, action.reads, action.writes, action.borrows, totals)
    if action.how:
        return Combine(node.id, lane, action.groups, (), action.reads, action.writes, action.how)
    if node.kind == "all_reduce":
        return AllReduce(node.id, lane, action.groups, action.changes, action.gradients)
    if node.kind == "all_gather":
        return AllGather(node.id, lane, action.groups, action.changes)
    if node.kind == "reduce_scatter":
        return ReduceScatter(node.id, lane, action.groups, action.changes, action.reads)
    if action.routing and action.like:
        rows = (action.reads, action.writes, action.like, action.routing)
        return AllToAll(node.id, lane, action.groups, (), *rows)
    source, target = node.meshes
    carried = (action.like, action.codecs)
    if mesh == source:
        return Send(node.id, Lane(node.stream, "to", target), action.reads, *carried)
    return Receive(node.id, Lane(node.stream, "from", source), action.writes, *carried)


class _Projection:
    def __init__(
        self, dag: Dag, declarations: Declarations, mesh: Devices, order: Sequence[Node]
    ) -> None:
        self.dag, self.declarations, self.mesh = dag, declarations, mesh
        self.steps: list[_Step] = []
        computing = COMPUTE
        for event, main in self.mains(order):
            computing = computing if isinstance(main, Communication) else lane_of(main)
            self.steps.append(_Step(event, main, lane_of(main), len(self.steps), computing))
        self.by_id = {step.event: step for step in self.steps}
        self.waited: dict[tuple[Lane, Lane], int] = {}

    def mains(self, order: Sequence[Node]) -> Iterator[tuple[str, Instruction]]:
        """The nodes' instructions, with each buffer allocated just before it is first filled."""
        flow, computing = self.dag.flow, COMPUTE
        whole = [b for b in flow.buckets if flow.trains and self.mesh in b.meshes and b.pieces == 1]
        yield "start", Clear(tuple(name for bucket in whole for name in bucket.weights))
        allocated = set()
        for node in order:
            action = self.dag.actions[node.id]
            computing = computing if node.communicates else Lane(node.stream)
            for value in action.changes:
                if value in flow.buffers and value not in allocated:
                    allocated.add(value)
                    yield value, Allocate(computing, value, flow.buffers[value])
            yield node.id, _instruction(action, self.declarations, self.mesh)

    def program(self) -> Program:
        ordered: dict[str, list[_Step]] = defaultdict(list)
        gates = tuple(gate for gate in self.dag.constraints.gates if gate.mesh == self.mesh)
        for gate in gates:
            latest = _latest(self.by_id[id] for id in gate.before)
            for id in gate.after:
                ordered[id] += latest
        finished_at = dict(
            [*self.finishing_sends(), *self.finishing_reductions(), *self.finishing_exchanges()]
        )
        finishing: dict[_Step, list[_Step]] = defaultdict(list)
        for launch, step in finished_at.items():
            finishing[step].append(launch)
        users: dict[str, list[_Step]] = defaultdict(list)
        for step in self.steps:
            for value in (*values_read(step.main), *_altered(step.main)):
                users[value].append(step)
        frees: dict[int, list[str]] = defaultdict(list)
        for value, steps in users.items():
            frees[max(finished_at.get(step, step).position for step in steps)].append(value)

        changed_by: dict[object, _Step] = {}
        for step in self.steps:
            needs = [*ordered[step.event], *self.needs(step, changed_by)]
            step.before += self.waits(step.lane, needs)
            self.copy(step, changed_by)
            freed = frees[step.position]
            last = finishing[step] + [user for value in freed for user in users[value]]
            step.after += self.waits(step.computing, last)
            step.after += [Free(step.computing, tuple(freed))] if freed else []
        self.steps[-1].after += self.waits(COMPUTE, self.steps)

        instructions: list[Instruction] = []
        for step in self.steps:
            instructions += [*step.before, step.main, *step.stores]
            instructions += [Record(step.event, step.lane)] if step.recorded else []
            instructions += step.after
        return Program(self.mesh, tuple(instructions), gates)

    def needs(self, step: _Step, changed_by: dict[object, _Step]) -> list[_Step]:
        """Those that the graph gives, and whichever step last changed the memory that this uses."""
        main = step.main
        if isinstance(main, Receive | Clear | Allocate):
            found = []
        else:
            ids = self.dag.actions[step.event].needs
            found = [self.by_id[id] for id in ids if id in self.by_id]
        sums = [("gradient", name) for name in getattr(main, "gradients", ())]
        used = (*values_read(main), *values_changed(main), *sums)
        found += [changed_by[each] for each in used if each in changed_by]
        changed_by.update(dict.fromkeys((*_altered(main), *sums), step))
        return [*found, self.steps[0]] if isinstance(main, Update) else found

    def waits(self, lane: Lane, needs: Iterable[_Step]) -> list[Instruction]:
        """What makes `lane` follow `needs`, where it does not yet."""
        waits: list[Instruction] = []
        for need in _latest(needs):
            if need.lane != lane and self.waited.get((lane, need.lane), -1) < need.position:
                self.waited[lane, need.lane] = need.position
                need.recorded = True
                waits.append(Wait(need.event, lane))
        return waits

    def copy(self, step: _Step, changed_by: dict[object, _Step]) -> None:
        """Loads a value from the host just before its first use; stores one as soon as it exists."""
        flow = self.dag.flow
        for value in values_read(step.main):
            if value in flow.feeds and value not in changed_by:
                step.before.append(Load(step.lane, flow.feeds[value]))
                changed_by[value] = step
        for value in values_written(step.main):
            if value in flow.reports:
                step.stores.append(Store(step.lane, flow.reports[value]))

    def finishing_sends(self) -> Iterator[tuple[_Step, _Step]]:
        """Each send, and the step after which it is waited for, so that its value can be freed.

        An activation has surely arrived by the time that its microbatch comes back.
        """
        unfinished: dict[Lane, dict[tuple[object, bool], list[_Step]]] = defaultdict(dict)
        for step in self.steps:
            main = step.main
            if isinstance(main, Send):
                node, batches = self.dag.actions[step.event].node, unfinished[step.lane]
                batches.setdefault((node.microbatch, node.tags.get("PASS") == "F"), []).append(step)
                if len(batches) > WINDOW:
                    yield from ((send, step) for send in batches.pop(next(iter(batches))))
            elif isinstance(main, Compute) and main.pass_ != "F":
                for batches in unfinished.values():
                    yield from ((send, step) for send in batches.pop((main.microbatch, True), ()))
        for batches in unfinished.values():
            yield from ((send, self.steps[-1]) for sends in batches.values() for send in sends)

    def finishing_reductions(self) -> Iterator[tuple[_Step, _Step]]:
        """A reduce-scatter overlaps the next pass, unless that needs the same memory again."""
        buffers = self.dag.flow.buffers
        unfinished: dict[_Step, object] = {}
        for previous, step in zip(self.steps, self.steps[1:], strict=False):
            main = step.main
            if isinstance(main, ReduceScatter):
                unfinished[step] = buffers[main.reads[0][0]]
            for launch, buffer in list(unfinished.items()):
                again = isinstance(main, Allocate) and main.buffer == buffer
                if again or isinstance(main, Compute | Update):
                    del unfinished[launch]
                    yield launch, step if isinstance(main, Compute) else previous

    def finishing_exchanges(self) -> Iterator[tuple[_Step, _Step]]:
        """A collective of activations is waited for only by the first step that needs its result."""
        unfinished: dict[str, _Step] = {}
        for step in self.steps:
            arrived = (value for value in values_read(step.main) if value in unfinished)
            yield from ((unfinished.pop(value), step) for value in arrived)
            if isinstance(step.main, AllToAll | Combine):
                unfinished[step.main.writes[0]] = step


def _altered(instruction: Instruction) -> tuple[str, ...]:
    return *values_written(instruction), *values_changed(instruction)


def _latest(steps: Iterable[_Step]) -> list[_Step]:
    """The last of `steps` on each lane."""
    by_position = sorted(steps, key=lambda step: step.position)
    return list({step.lane: step for step in by_position}.values())
