"""Moves communication relative to compute, in ways that keep the global order."""

from collections import defaultdict
from collections.abc import Sequence

from piper.ir.nodes import Devices, Node
from piper.ir.ops import CommOp, RuleOp
from piper.passes.dag import Dag

WINDOW = 2
"""A lane posts receives, and leaves sends unfinished, for at most this many microbatches ahead."""


def delay_gathers(dag: Dag, order: Sequence[Node]) -> list[Node]:
    """Holds each gather back to its prefetch distance. It needs nothing, so all would start at once.

    A gather involves one mesh only, and the distance counts that mesh's kernels that need gathers.
    """
    waiting = {
        id: op.prefetch
        for id, op in dag.ops.items()
        if isinstance(op, CommOp) and op.prefetch is not None
    }
    if not waiting:
        return list(order)
    positions = {node.id: position for position, node in enumerate(order)}
    latest: dict[str, int] = {}  # by gather: the first position that an order puts after it
    for dependency in dag.constraints.control_deps:
        for id in filter(waiting.__contains__, dependency.before):
            followers = (positions[each] for each in dependency.after if each in positions)
            latest[id] = min(latest.get(id, len(order)), min(followers, default=len(order)))

    held: dict[str, tuple[int, int]] = {}
    """By node: the position before which it is due, and that of its user."""

    def hold_back(id: str, due: int, user: int) -> None:
        """Moves a gather with all that it needs: earlier chunks or steps of a rule, and a reload."""
        pending = [(id, due)]
        while pending:
            step, due = pending.pop()
            due = max(positions[step], min(due, latest.get(step, due)))
            key = (due, user) if due > positions[step] else (due, len(order))
            held[step] = min(key, held.get(step, key))
            pending += [(need, due) for need in dag.ops[step].needs]

    users_on: dict[Devices, list[int]] = defaultdict(list)
    for position, node in enumerate(order):
        if node.communicates or waiting.keys().isdisjoint(needs := dag.ops[node.id].needs):
            continue
        wanted, users = [id for id in needs if id in waiting], users_on[node.meshes[0]]
        users.append(position)
        for id in wanted:
            ahead = min(waiting.pop(id), len(users) - 1)  # the distance may be infinite
            hold_back(id, users[-1 - int(ahead)], position)
    keys = [held.get(id) or (position, len(order)) for id, position in positions.items()]
    return [order[position] for position in sorted(range(len(order)), key=keys.__getitem__)]


def post_receives_early(dag: Dag, order: Sequence[Node], mesh: Devices) -> list[Node]:
    """Moves each receive up past the own work of the cohort `mesh`, so that its data can arrive meanwhile.

    It never passes communication with another cohort, which would break the global order. For NCCL,
    `order_launches` then puts it back behind any collective that it would hold up. A rule's work on
    what is received stays right behind it, or it would wait for the later receives of its lane.
    """
    own: list[Node] = []
    launches: dict[int, list[Node]] = defaultdict(list)  # by how much own work comes before them
    floor = 0  # how much own work the next launch has to follow
    # By lane: each microbatch that it receives, and how much own work came before that in `order`.
    received: dict[object, list[tuple[int | None, int]]] = defaultdict(list)
    decoding = _decoding(dag, order) if dag.rules else {}
    decoders = {node.id for node in decoding.values()}
    cohorts, alone = dag.flow.cohorts, (mesh,)
    for node in order:
        if not node.communicates or node.meshes == alone or cohorts.of(node.meshes) == alone:
            if node.id not in decoders:
                own.append(node)
            continue
        if node.kind == "transfer" and not cohorts.is_in(mesh, node.meshes[0]):
            earlier = received[node.stream, node.meshes]
            if not earlier or earlier[-1][0] != node.microbatch:
                earlier.append((node.microbatch, len(own)))
            if len(earlier) > WINDOW:
                floor = max(floor, earlier[-1 - WINDOW][1])
        else:
            floor = len(own)
        launches[floor].append(node)
        while node.id in decoding:
            node = decoding[node.id]
            launches[floor].append(node)
    moved = list(launches[0])
    for done, node in enumerate(own, 1):
        moved += (node, *launches.get(done, ()))
    return moved


def _decoding(dag: Dag, order: Sequence[Node]) -> dict[str, Node]:
    """The phases that end a transfer's rule on its receiver, each by the last node that it needs."""
    positions = {node.id: position for position, node in enumerate(order)}
    phases = (op for node in order if isinstance(op := dag.ops[node.id], RuleOp))
    return {
        max(op.needs, key=positions.__getitem__): op.node
        for op in phases
        if op.phase.is_last and dag.rules[op.phase.rule].bundle.is_transfer
    }
