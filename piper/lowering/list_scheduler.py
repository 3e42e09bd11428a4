"""List-schedules the whole DAG into one total order.

It settles the order of each device's kernels, and of the communication on each lane.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from operator import attrgetter
from typing import NoReturn

from piper.errors import CycleError
from piper.ir.nodes import Devices, Node
from piper.ir.ops import ControlDep
from piper.lowering.interleaving import Turns
from piper.passes.dag import Dag
from piper.util import printing
from piper.util.source_info import blame

# Where orders leave a choice, what frees memory or feeds another device goes first. BW does
# neither, so it fills the gaps.
_URGENCY: dict[object, int] = {"B": 0, "BI": 0, "F": 1, "BW": 2}


def total_order(dag: Dag, turns: Turns, seconds: Callable[[Node], float]) -> list[Node]:
    """The nodes by the time they start, if each starts as soon as it can."""
    return _Scheduler(dag, turns, seconds).run()


@dataclass(eq=False, slots=True)
class _Cohort:
    """The state of one cohort's compute."""

    queues: list["_Queue"] = field(default_factory=list)
    """The queues of the meshes that it is in."""
    busy_until: float | None = None
    next_piece: "_Task | None" = None
    """The rest of the region that it has run last, if tensor parallelism cut it."""


@dataclass(eq=False, slots=True)
class _Queue:
    """The kernels of one mesh that are ready. One that has started leaves when it comes to the top."""

    cohorts: list[_Cohort]
    heap: list[tuple[object, int, "_Task"]] = field(default_factory=list)
    number: int | None = None
    """The ticket of its first kernel. Meshes choose in this order."""


@dataclass(eq=False, slots=True)
class _Task:
    """A node to schedule. If `node` is None, it is the control dependency of this `number`."""

    number: int
    node: Node | None
    followers: list["_Task"]
    missing: int
    """How many of the tasks that it needs have yet to end."""
    queue: _Queue | None = None
    """For a kernel, once it is ready."""
    has_started: bool = False


class _Scheduler:
    """Runs the DAG in estimated time. Whenever a cohort is free, it starts its most urgent kernel.

    The other cohorts of that kernel's mesh run it next, so that all have their kernels in one order.
    """

    def __init__(self, dag: Dag, turns: Turns, seconds: Callable[[Node], float]) -> None:
        self.dag, self.turns, self.seconds = dag, turns, seconds
        self.pieces = [tuple(region.piece.values()) for region in dag.flow.trace.regions]
        self.tasks = tasks = {
            id: _Task(number, op.node, [], len(op.needs))
            for number, (id, op) in enumerate(dag.ops.items())
        }
        for op, task in zip(dag.ops.values(), tasks.values(), strict=True):
            for id in op.needs:
                tasks[id].followers.append(task)
        self.dependencies: list[_Task] = []
        for number, dependency in enumerate(dag.constraints.control_deps):
            after = sorted(map(tasks.__getitem__, dependency.after), key=attrgetter("number"))
            self.dependencies.append(task := _Task(number, None, after, len(dependency.before)))
            for id in dependency.before:
                tasks[id].followers.append(task)
            for follower in after:
                follower.missing += 1

        cohorts = dag.flow.cohorts
        states = {cohort: _Cohort() for cohort in cohorts.meshes}
        self.queues: dict[Devices, _Queue] = {}
        for cohort, meshes in cohorts.meshes.items():
            for mesh in dict.fromkeys((cohort, *meshes)):
                if mesh not in self.queues:
                    self.queues[mesh] = _Queue([states[each] for each in cohorts.of([mesh])])
                states[cohort].queues.append(self.queues[mesh])
        self.may_start: dict[int, _Queue] = {}
        """By their numbers: the queues that have just got a kernel, or a free cohort."""
        self.running: list[tuple[float, int, _Task | _Cohort]] = []
        """When nodes end, and when cohorts are free."""
        self.order: list[Node] = []
        self.ticket = count()
        self.now = 0.0

    def run(self) -> list[Node]:
        running, may_start = self.running, self.may_start
        ready = [task for task in (*self.tasks.values(), *self.dependencies) if not task.missing]
        for task in ready:
            self.release(task)
        while True:
            # Everything that ends now, up to rounding, does so before any device chooses.
            horizon = self.now * (1 + 1e-12)
            while running and running[0][0] <= horizon:
                ended = heappop(running)[2]
                if isinstance(ended, _Task):
                    self.finish(ended)
                elif ended.busy_until is not None and ended.busy_until <= horizon:
                    self.free(ended)
            for number in sorted(may_start):
                queue = may_start.pop(number)
                for cohort in queue.cohorts:
                    if queue.heap and cohort.busy_until is None:
                        self.compute(self.choose(cohort))
            if not running:
                break
            self.now = running[0][0]
        if len(self.order) < len(self.tasks):
            _refuse(self.cycle(), self.dag.constraints.control_deps)
        return self.order

    def release(self, task: _Task) -> None:
        """Starts a task whose needs have ended, or if it is a kernel, puts it in its mesh's queue."""
        if (node := task.node) is None:
            self.finish(task)
        elif node.communicates:
            self.order.append(node)
            # A rule's round is issued with the phase before it. After the next kernel, it would wait
            # for that wherever the host computes.
            seconds = 0.0 if node.kind == "rule" else self.seconds(node)
            heappush(self.running, (self.now + seconds, next(self.ticket), task))
        else:
            turn = self.turns.turn.get(node.id, (0.0, 0))
            urgency = _URGENCY.get(node.tags.get("PASS"), len(_URGENCY))
            piece = () if node.region is None else self.pieces[node.region]
            rank, ticket = (turn, urgency, node.microbatch or 0, piece), next(self.ticket)
            queue = task.queue = self.queues[node.meshes[0]]
            heappush(queue.heap, (rank, ticket, task))
            if queue.number is None:
                queue.number = ticket
            self.may_start[queue.number] = queue

    def choose(self, cohort: _Cohort) -> _Task:
        """The most urgent kernel that is ready, unless the region under way can go on."""
        piece = cohort.next_piece
        if piece and not piece.missing and not piece.has_started:
            return piece
        return min([queue.heap[0] for queue in cohort.queues if queue.heap])[2]

    def compute(self, task: _Task) -> None:
        """Starts a kernel on each cohort of its mesh, as soon as that cohort is free."""
        node, queue, task.has_started = task.node, task.queue, True
        assert node and queue
        while queue.heap and queue.heap[0][2].has_started:
            heappop(queue.heap)
        self.order.append(node)
        seconds, next_id = self.seconds(node), self.turns.next_piece.get(node.id)
        next_piece = self.tasks[next_id] if next_id else None
        end = self.now + seconds
        for cohort in queue.cohorts:
            free = (self.now if cohort.busy_until is None else cohort.busy_until) + seconds
            cohort.busy_until, cohort.next_piece = free, next_piece
            heappush(self.running, (free, next(self.ticket), cohort))
            if free > end:
                end = free
        heappush(self.running, (end, next(self.ticket), task))

    def finish(self, task: _Task) -> None:
        for follower in task.followers:
            follower.missing -= 1
            if not follower.missing:
                self.release(follower)

    def free(self, cohort: _Cohort) -> None:
        cohort.busy_until = None
        for queue in cohort.queues:
            if queue.number is not None:
                self.may_start[queue.number] = queue

    def cycle(self) -> list[_Task]:
        """Some of the tasks that never became ready, each of which the next one needs."""
        control_deps, tasks = self.dag.constraints.control_deps, self.tasks
        needs = {tasks[id]: [tasks[need] for need in op.needs] for id, op in self.dag.ops.items()}
        for task, dependency in zip(self.dependencies, control_deps, strict=True):
            needs[task] = [tasks[id] for id in dependency.before]
            for id in dependency.after:
                needs[tasks[id]].append(task)
        task = next(task for task in needs if task.missing)
        path: dict[_Task, None] = {}
        while task not in path:
            path[task] = None
            task = next(need for need in needs[task] if need.missing)
        walked = list(path)
        return walked[walked.index(task) :][::-1]


def _refuse(cycle: list[_Task], control_deps: Sequence[ControlDep]) -> NoReturn:
    """Blames the latest of the orders in a cycle, and describes the cycle so that it ends with that."""
    closing = max((task for task in cycle if not task.node), key=attrgetter("number"))
    start = cycle.index(closing) + 1
    links: list[tuple[Node, ControlDep | None]] = []  # each node, and any order that leads on
    for task in cycle[start:] + cycle[:start]:
        if not task.node:
            links[-1] = (links[-1][0], control_deps[task.number])
        elif task.node.kind != "transfer" or not links:
            links.append((task.node, None))
    lines = ["This order closes a cycle, so the step could never finish:"]
    for position, (node, dependency) in enumerate(links):
        previous, previous_dependency = links[position - 1]
        is_same_pass = (previous.name, previous.meshes) == (node.name, node.meshes)
        if dependency:
            lines.append(f"  {_describe(node)}, which {dependency.origin} puts before")
        elif previous_dependency or not is_same_pass:
            lines.append(f"  {_describe(node)}, whose result is needed for")
    lines += [f"  {_describe(links[0][0])}.", "Drop or turn round one of these orders."]
    with blame(control_deps[closing.number].origin):
        raise CycleError("\n".join(lines))


def _describe(node: Node) -> str:
    tags = node.tags.without("KIND", "PASS")
    return f"{node.activity}{f' of {tags}' if tags else ''} on {printing.devices(node.devices)}"
