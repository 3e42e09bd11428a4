"""When offloads and reloads start, their instructions, and when compute waits for them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

from piper.ir.instructions import (
    Collective,
    Computation,
    Copy,
    Instruction,
    Lane,
    ReceiveSaved,
    Reserve,
    SendSaved,
    Update,
    values_read,
)
from piper.ir.mesh import Mesh
from piper.ir.nodes import Devices, Node
from piper.ir.ops import OffloadOp
from piper.passes.dag import Dag


def delay_reloads(dag: Dag, order: Sequence[Node]) -> Sequence[Node]:
    """Holds each reload of activations back until `prefetch` kernels before its backward pass.

    It may involve two meshes, so this changes the total order, which stays one of the DAG.
    """
    reloads = {id: op for id, op in dag.ops.items() if isinstance(op, OffloadOp) and op.restores}
    if not reloads:
        return order
    positions = {node.id: position for position, node in enumerate(order)}
    followers: dict[str, list[str]] = defaultdict(list)
    for dependency in dag.constraints.control_deps:
        for id in filter(reloads.__contains__, dependency.before):
            followers[id] += dependency.after

    due: dict[str, int] = {}
    kernels: dict[Devices, list[int]] = defaultdict(list)
    for position, node in enumerate(order):
        if node.kind == "compute":
            so_far = kernels[node.meshes[0]]
            so_far.append(position)
            for id in filter(reloads.__contains__, dag.ops[node.id].needs):
                due[id] = so_far[max(0, len(so_far) - 1 - reloads[id].overlap)]

    keys = {id: (position, position) for id, position in positions.items()}
    for id in sorted(reloads, key=positions.__getitem__, reverse=True):  # a follower may move too
        latest = min([due[id], *(keys[follower][0] for follower in followers[id])])
        keys[id] = max(latest, positions[id]), positions[id]
    return sorted(order, key=lambda node: keys[node.id])


def offload_instruction(op: OffloadOp, mesh: Mesh) -> Instruction:
    """What `mesh` does for an offload or a reload."""
    node = op.node
    if len(node.meshes) == 1:
        return Copy(node.id, Lane(node.stream), op.reads, op.writes, op.changes)
    assert op.saved_by
    (source, target), saved_by = node.meshes, op.saved_by
    if mesh == source:
        lane = Lane(node.stream, "to", target)
        return SendSaved(node.id, lane, op.reads, None, None, op.writes, saved_by)
    lane, reads = Lane(node.stream, "from", source), op.reads if op.restores else ()
    return ReceiveSaved(node.id, lane, op.writes, None, None, reads, op.changes, saved_by)


def offload_ends(dag: Dag, mains: Sequence[Instruction]) -> Iterator[tuple[int, int]]:
    """The position of each instruction that moves a value, and that of the one after which compute
    waits for it, so that its operand can be freed."""
    if {Copy, SendSaved}.isdisjoint(map(type, mains)):
        return
    first_reader: dict[str, int] = {}
    kernels: list[int] = []
    """The positions of those that are still to come, the next one last."""
    for position in reversed(range(len(mains))):
        main = mains[position]
        if isinstance(main, Copy | ReceiveSaved) and main.changes:
            yield position, first_reader[main.changes[0]]
        elif isinstance(main, Copy | SendSaved):
            op = dag.ops[main.node]
            assert isinstance(op, OffloadOp)
            # A mesh that gives back what it has held does not stop for that.
            overlap, end = 1 if op.restores else op.overlap, position
            for kernel in islice(reversed(kernels), overlap):
                if isinstance(mains[kernel], Update):
                    end = kernel - 1
                    break
                end = kernel
            needed = [first_reader[value] for value in main.writes if value in first_reader]
            yield position, min([end, *(reader - 1 for reader in needed)])
        elif isinstance(main, Collective) and main.changes and _gathers_a_reload(dag, main):
            yield position, first_reader[main.changes[0]]
        if isinstance(main, Computation):
            kernels.append(position)
        first_reader.update(dict.fromkeys(values_read(main), position))


def reservation(op: OffloadOp, mesh: Mesh, lane: Lane) -> Reserve | None:
    """What makes room for a reload of activations, on the devices that get them back."""
    if op.restores and (len(op.node.meshes) == 1 or op.node.meshes[-1] == mesh):
        return Reserve(lane, op.reads, op.changes)
    return None


def _gathers_a_reload(dag: Dag, collective: Collective) -> bool:
    buffers = dag.flow.buffers
    operands = (buffers[value] for value in values_read(collective) if value in buffers)
    return any(buffer.role == "weight shard" for buffer in operands)
