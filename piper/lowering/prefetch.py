"""Moves one mesh's communication relative to its compute, in ways that keep the global order."""

from collections import defaultdict
from collections.abc import Sequence

from piper.ir.nodes import Devices, Node
from piper.passes.dag import Dag

WINDOW = 2
"""A lane posts receives, and leaves sends unfinished, for at most this many microbatches ahead."""


def delay_gathers(dag: Dag, order: Sequence[Node]) -> list[Node]:
    """A gather needs nothing, so all would start at once. Holds each back to its prefetch distance.

    It involves one mesh only, so no other can tell.
    """
    positions = {node.id: position for position, node in enumerate(order)}
    waiting = {node.id for node in order if node.kind == "all_gather"}
    if not waiting:
        return list(order)
    latest: dict[str, int] = {}
    for gate in dag.constraints.gates:
        for id in waiting.intersection(gate.before):
            followers = (positions[each] for each in gate.after if each in positions)
            latest[id] = min(latest.get(id, len(order)), min(followers, default=len(order)))

    users: list[int] = []
    keys = {id: (position, len(order)) for id, position in positions.items()}
    for position, node in enumerate(order):
        wanted = [id for id in dag.actions[node.id].needs if id in waiting]
        users += [position] if wanted else []
        waiting.difference_update(wanted)
        for id in wanted:
            ahead = dag.actions[id].prefetch
            due = users[0 if ahead is None else max(0, len(users) - 1 - ahead)]
            due = min(due, latest.get(id, due))
            keys[id] = (due, position) if due > positions[id] else keys[id]
    return sorted(order, key=lambda node: keys[node.id])


def post_receives_early(order: Sequence[Node], mesh: Devices) -> list[Node]:
    """Moves each receive up past the mesh's own work, so that its data can arrive meanwhile.

    It never passes communication with another mesh, which would break the global order. For NCCL,
    `order_launches` then puts it back behind any collective that it would hold up.
    """
    own: list[Node] = []
    launches: dict[int, list[Node]] = defaultdict(list)  # by how much own work comes before them
    floor = 0
    due: dict[object, list[tuple[int | None, int]]] = defaultdict(list)
    for node in order:
        if node.meshes == (mesh,):
            own.append(node)
            continue
        if node.kind == "transfer" and node.meshes[1] == mesh:
            earlier = due[node.stream, node.meshes]
            if not earlier or earlier[-1][0] != node.microbatch:
                earlier.append((node.microbatch, len(own)))
            if len(earlier) > WINDOW:
                floor = max(floor, earlier[-1 - WINDOW][1])
        else:
            floor = len(own)
        launches[floor].append(node)
    moved = list(launches[0])
    for done, node in enumerate(own, 1):
        moved += [node, *launches[done]]
    return moved
