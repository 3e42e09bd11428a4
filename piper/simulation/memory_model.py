"""Follows the memory that a program holds, instruction by instruction.

Buffers come from the compute stream's memory in the program's order, so what is held does not
depend on how long anything takes. A timeline only says when.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from piper.errors import PiperError
from piper.graph import Graph, ir_of
from piper.ir.instructions import (
    COMPUTE,
    Allocate,
    AllToAll,
    Combine,
    Compute,
    Free,
    Instruction,
    Load,
    Program,
    Receive,
    ReduceScatter,
    Send,
    Update,
    Wait,
)
from piper.ir.nodes import Devices
from piper.ir.op_lists import OpList
from piper.ir.ops import Operand
from piper.kernel_model.liveness import Liveness, holding_of
from piper.kernel_model.regions import RegionOpLists, Target
from piper.simulation.memory import CATEGORIES, Memory
from piper.simulation.persistent_memory import is_resident, lasting_state, update_workspace
from piper.util import printing

if TYPE_CHECKING:
    from piper.timelines.tracks import Row

_WEIGHTS, _GRADIENTS, _, _ACTIVATIONS, _COMMUNICATION, _WORKSPACE = range(len(CATEGORIES))


@dataclass(frozen=True)
class Occupancy:
    held: NDArray[np.int64]
    """Bytes by category, after each change."""
    moments: Sequence[int]
    """Of each change: 0 is the start, 2k + 1 and 2k + 2 are the start and end of kernel k."""
    during: Sequence[Instruction]

    def over(self, row: "Row") -> Memory:
        kernels = np.array([not node.communicates for node in row.nodes])
        edges = np.stack([row.start[kernels], row.end[kernels]], axis=1).ravel()
        times = np.concatenate([[0.0], edges, [row.end.max()]])[np.array(self.moments)]
        return Memory(times, dict(zip(CATEGORIES, self.held.T, strict=True)))


def occupancy(
    graph: Graph, programs: Sequence[Program], target: Target
) -> dict[Devices, Occupancy]:
    listings, holdings = RegionOpLists(graph, target), cache(holding_of)
    return {p.devices: _Follower(graph, p, target, listings, holdings).follow() for p in programs}


@dataclass(slots=True)
class _Storage:
    nbytes: int
    category: int
    holders: int = 0


class _Follower:
    def __init__(
        self,
        graph: Graph,
        program: Program,
        target: Target,
        listings: RegionOpLists,
        holdings: Callable[[OpList, str], Liveness],
    ) -> None:
        self.graph, self.program, self.on_gpu = graph, program, target != "traced"
        self.listings, self.holdings = listings, holdings
        state = lasting_state(graph, program.devices, self.on_gpu)
        self.held = [state.get(name, 0) for name in CATEGORIES]
        self.values: dict[str, list[tuple[_Storage, bool]]] = {}
        """What each value keeps alive, and of a bundle of activations, whether BW needs it too."""
        self.kernels = self.moment = 0
        self.log = [(*self.held,)]
        self.moments, self.during = [0], [program.instructions[0]]

    def follow(self) -> Occupancy:
        for instruction in self.program.instructions:
            if isinstance(instruction, Wait):
                if instruction.lane == COMPUTE:
                    self.moment = 2 * self.kernels + 1
            elif isinstance(instruction, Free):
                for value in instruction.values:
                    for storage, _ in self.values.pop(value, ()):
                        self.release(storage)
            elif isinstance(instruction, Compute):
                self.compute(instruction)
            elif isinstance(instruction, Update):
                last = not instruction.writes
                workspace = update_workspace(self.graph, self.program.devices, self.on_gpu) * last
                self.run(instruction, workspace)
            else:
                self.move(instruction)
            self.note(instruction)
        if (most := max(map(sum, self.log))) >= 2**63:
            raise PiperError(
                f"On {printing.devices(self.program.devices)} the plan would hold {printing.size(most)}, "
                "which is more than 64 bits can count.\nUse smaller sizes."
            )
        return Occupancy(np.array(self.log, dtype=np.int64), self.moments, self.during)

    def note(self, instruction: Instruction) -> None:
        if (held := (*self.held,)) != self.log[-1]:
            self.log.append(held)
            self.moments.append(self.moment)
            self.during.append(instruction)

    def allocate(self, nbytes: int, category: int) -> _Storage:
        self.held[category] += nbytes
        return _Storage(nbytes, category)

    def hold(self, value: str, storage: _Storage, for_weights: bool = False) -> None:
        storage.holders += 1
        self.values.setdefault(value, []).append((storage, for_weights))

    def release(self, storage: _Storage) -> None:
        storage.holders -= 1
        if not storage.holders:
            self.held[storage.category] -= storage.nbytes

    def reclassify(self, storage: _Storage, category: int) -> None:
        self.held[storage.category] -= storage.nbytes
        self.held[category] += storage.nbytes
        storage.category = category

    def read(self, operand: Operand) -> list[tuple[_Storage, bool]]:
        """Several terms are added up in new memory."""
        found = [each for term in operand for each in self.values.get(term, ())]
        if len(operand) == 1 or not found:
            return found
        return [(self.allocate(max(each.nbytes for each, _ in found), _ACTIVATIONS), False)]

    def run(self, instruction: Instruction, workspace: int) -> None:
        self.moment = 2 * self.kernels + 1
        self.held[_WORKSPACE] += workspace
        self.note(instruction)
        self.held[_WORKSPACE] -= workspace
        self.kernels += 1
        self.moment += 1

    def compute(self, instruction: Compute) -> None:
        listing = self.listings.of(self.graph[instruction.node])
        fresh, passed, workspace = self.holdings(listing, instruction.pass_)
        operands, writes = list(map(self.read, instruction.reads)), instruction.writes
        for operand in operands:
            for storage, _ in operand:
                storage.holders += 1
                if storage.category == _COMMUNICATION:
                    self.reclassify(storage, _ACTIVATIONS)
        left = [(self.allocate(nbytes, _ACTIVATIONS), share) for share, nbytes in fresh.items()]
        left += [(storage, share) for at, share in passed.items() for storage, _ in operands[at]]
        for storage, (holders, for_weights) in left:
            for position in holders:
                self.hold(writes[position], storage, for_weights)
        if instruction.pass_ == "BI":
            for storage in (storage for storage, needed in operands[0] if needed):
                self.hold(writes[-1], storage)
        if listing.compiled and instruction.changes:  # XLA cannot add into memory that it is lent
            workspace += self.gradient_bytes(instruction)
        self.run(instruction, workspace)
        for operand in operands:
            for storage, _ in operand:
                self.release(storage)

    def gradient_bytes(self, instruction: Compute) -> int:
        flow, region = (
            ir_of(self.graph).dag.flow,
            ir_of(self.graph).trace.regions[instruction.region],
        )
        buckets = [flow.buckets[flow.buffers[name].bucket] for name in instruction.changes]
        return sum(
            bucket.layout.arrays[name].accumulator.nbytes
            // ((region.experts // bucket.slices) or 1)
            for bucket in buckets
            for name in instruction.gradients
            if name in bucket.layout.arrays
        )

    def move(self, instruction: Instruction) -> None:
        graph = self.graph
        match instruction:
            case Load(_, slot):
                nbytes = ir_of(graph).trace.values[slot.value].nbytes
                self.hold(str(slot), self.allocate(nbytes, _ACTIVATIONS))
            case Allocate(_, value, (role, number)):
                bucket = ir_of(graph).dag.flow.buckets[number]
                nbytes = bucket.layout.nbytes // (bucket.layout.ways if "shard" in role else 1)
                if role != "weights":
                    self.hold(value, self.allocate(nbytes * bucket.layout.widening, _GRADIENTS))
                elif not is_resident(bucket):
                    self.hold(value, self.allocate(nbytes, _WEIGHTS))
            case Receive(node, _, [value], like, codecs) if like:
                nbytes = ir_of(graph).trace.values[like.value].nbytes + graph[node].nbytes * bool(
                    codecs
                )
                self.hold(value, self.allocate(nbytes, _COMMUNICATION))
            case Send(node, _, [operand], _, codecs):
                if codecs or len(operand) > 1:
                    self.stage(operand, graph[node].nbytes)
                elif len(own := self.values.get(operand[0], [])) == 1 == own[0][0].holders:
                    self.reclassify(own[0][0], _COMMUNICATION)
            case Combine(node=node, writes=[value]):
                self.hold(value, self.allocate(graph[node].nbytes, _COMMUNICATION))
            case AllToAll(node=node, reads=[rows, _], writes=[value, *_], routing=routing):
                self.hold(value, self.allocate(graph[node].nbytes, _COMMUNICATION))
                if routing.capacity:  # rows are copied to and from their seats
                    self.stage(rows, graph[node].nbytes)
                elif routing.leg == "open" and not self.on_gpu:  # room for all of each peer's rows
                    self.stage(rows, graph[node].nbytes * (len(instruction.groups[0]) - 1))
            case ReduceScatter(node=node, reads=[whole], groups=groups) if not self.on_gpu:
                ways = len(groups[0])  # a CPU receives each peer's term before it adds them
                self.stage(whole, graph[node].nbytes * (ways - 1) // ways)

    def stage(self, operand: Operand, nbytes: int) -> None:
        """Memory that communication holds as long as what it reads."""
        self.hold(operand[0], self.allocate(nbytes, _COMMUNICATION))
