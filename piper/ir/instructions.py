"""The instruction set: everything that a device does in a step.

A device's host thread issues its instructions in order. Each goes to a lane, which is a stream that
runs its own instructions in order and is tied to other lanes only by events.
"""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

from piper.ir.mesh import Mesh, SubAxes
from piper.ir.nodes import COMPUTE_STREAM, Devices, Node
from piper.ir.ops import Buffer, Chunk, ControlDep, Operand, ValueId, Wire
from piper.ir.primitives import AllReduce, Assemble, Conversion
from piper.ir.recomputation import Kept
from piper.ir.routes import Routes
from piper.ir.signatures import Declared, Signature
from piper.ir.traced_rules import Phase
from piper.util import printing
from piper.util.speed import classes_in, immutable


class Lane(NamedTuple):
    """A stream of a device.

    A named stream has a lane for each peer and direction. Were they one, a receive that is posted
    early would hold back the sends behind it.
    """

    stream: str
    direction: str = ""
    peer: Devices = ()
    many: bool = False
    """Whether it carries many-to-many transfers, in which a device may have several peers."""

    def label(self, replica: int = 0) -> str:
        if self.many:
            return f"{self.stream} {self.direction} {printing.some(self.peer)}"
        return f"{self.stream} {self.direction} {self.peer[replica]}" if self.peer else self.stream


COMPUTE = Lane(COMPUTE_STREAM)


def _sums(operands: tuple[Operand, ...]) -> str:
    return ", ".join(" + ".join(operand) for operand in operands)


def _beside(borrows: tuple[str, ...], changes: tuple[str, ...] = ()) -> str:
    named = (("with", borrows), ("into", changes))
    return "".join(f" {word} {printing.some(values)}" for word, values in named if values)


def _assigned(writes: tuple[str, ...]) -> str:
    return f"{', '.join(writes)} = " if writes else ""


@immutable()
class Clear:
    """Zeroes the accumulators of the gradients that the device holds whole."""

    gradients: tuple[str, ...]
    lane: ClassVar[Lane] = COMPUTE

    def __str__(self) -> str:
        return f"clear {printing.count(len(self.gradients), 'gradient')}"


@immutable()
class Allocate:
    """Makes a buffer. One for gradients starts as zeros."""

    lane: Lane
    value: str
    buffer: Buffer

    def __str__(self) -> str:
        return f"{self.value} = allocate {self.buffer.role}"


@immutable()
class Cast(Allocate):
    """Makes a buffer with the device's weights, or its shard of some, in a narrower type."""

    def __str__(self) -> str:
        source = self.buffer.stored or printing.some(self.buffer.weights, 1)
        return f"{self.value} = cast {source} to {self.buffer.holds.type.array.dtype}"


@immutable()
class Load:
    """Copies a value from the host."""

    lane: Lane
    slot: ValueId
    holds: Declared
    value: str

    def __str__(self) -> str:
        return f"{self.value} = load"


@immutable()
class Store:
    """Copies a value to the host."""

    lane: Lane
    slot: ValueId
    holds: Declared
    value: str

    def __str__(self) -> str:
        return f"store {self.value}"


@immutable()
class Compute:
    """Runs one of a region's kernels. A bundle of saved activations is read first, written last."""

    node: str
    lane: Lane
    pass_: str
    region: int
    microbatch: int
    keeps: Kept | None
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]
    borrows: tuple[str, ...]
    changes: tuple[str, ...]
    weights: tuple[str, ...]
    gradients: tuple[str, ...]
    signature: Signature
    partitioned: SubAxes
    """The axes along which devices with the same rows draw other random numbers."""

    def __str__(self) -> str:
        call = f"{_assigned(self.writes)}{self.node}({_sums(self.reads)})"
        keeping = f", keeping {self.keeps}" if self.keeps and self.pass_ == "F" else ""
        pieces = self.signature.first.pieces
        repeats = f", for each of {pieces} pieces" if pieces > 1 else ""
        return call + _beside(self.borrows, self.changes) + keeping + repeats


@immutable()
class Update:
    """Advances the update: to its next local statistics, or if it writes none, to its end."""

    node: str
    lane: Lane
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]
    borrows: tuple[str, ...]
    signature: Signature
    changes: tuple[str, ...] = ()
    """The assembled weights that it updates, beside those in the device's state."""

    def __str__(self) -> str:
        call = f"{_assigned(self.writes)}{self.node}({_sums(self.reads)})"
        return call + _beside(self.borrows, self.changes)


@immutable()
class Send:
    """Sends an operand to the lane's peer. With no conversion, it is a signal and sends one byte."""

    node: str
    lane: Lane
    reads: tuple[Operand, ...]
    like: ValueId | None
    conversion: Conversion | None
    wire: Wire | None = field(default=None, kw_only=True)
    routes: Routes | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return f"send {_sums(self.reads) or 'signal'}"


@immutable()
class Receive:
    """Receives what the lane's peer sends."""

    node: str
    lane: Lane
    writes: tuple[str, ...]
    like: ValueId | None
    conversion: Conversion | None
    wire: Wire | None = field(default=None, kw_only=True)
    routes: Routes | None = field(default=None, kw_only=True)

    def __str__(self) -> str:
        return f"{_assigned(self.writes)}receive" + ("" if self.writes else " signal")


@immutable()
class SendReceive(Send):
    """Both ends of a many-to-many transfer, on devices that are in both of its meshes."""

    writes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{_assigned(self.writes)}send and receive {_sums(self.reads) or 'signal'}"


@immutable()
class SendSaved(Send):
    """Sends saved activations to the device that is to hold them, or back to their owner.

    The owner writes a value that remembers how they were arranged, and has none of their memory.
    """

    writes: tuple[str, ...]
    saved_by: Node

    def __str__(self) -> str:
        return f"{_assigned(self.writes)}send {_sums(self.reads)}"


@immutable()
class ReceiveSaved(Receive):
    """Receives what `SendSaved` sends: into new memory on the holder, and reserved on the owner."""

    reads: tuple[Operand, ...]
    changes: tuple[str, ...]
    saved_by: Node

    def __str__(self) -> str:
        return f"{_assigned(self.writes)}receive{_beside((), self.changes)}"


@immutable()
class Copy:
    """Copies a value to new memory on the host, which it writes, or from there into what it changes."""

    node: str
    lane: Lane
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]
    changes: tuple[str, ...]

    def __str__(self) -> str:
        verb = "offload" if self.writes else "reload"
        return f"{_assigned(self.writes)}{verb} {_sums(self.reads)}{_beside((), self.changes)}"


@immutable()
class Reserve:
    """Makes room for the offloaded activations that it reads, which a reload then fills."""

    lane: Lane
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]

    def __str__(self) -> str:
        return f"{_assigned(self.writes)}reserve for {_sums(self.reads)}"


@immutable()
class Collective:
    """Applies a primitive within each group of devices along its axes.

    Its operand is the first that it reads. Its result is the first value that it writes. Where it has
    no such operand or result, that is the memory that it changes: a value, or the whole `gradients` of
    some weights as one flat array.
    """

    node: str
    lane: Lane
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]
    changes: tuple[str, ...]
    gradients: tuple[str, ...]
    like: ValueId | None
    conversion: Conversion
    accumulates: bool
    """Whether the result is added to the memory that it changes."""
    chunk: Chunk | None = None
    wire: Wire | None = field(default=None, kw_only=True)

    @property
    def groups(self) -> tuple[Devices, ...]:
        return self.conversion.groups

    def __str__(self) -> str:
        primitive = self.conversion.primitive
        verb = primitive.kind.replace("_", "-")
        memory = _memory(self.changes, self.gradients)
        operands = _sums(self.reads) or memory
        if self.writes and isinstance(primitive, AllReduce):
            text = f"{_assigned(self.writes)}{verb} {primitive.op} of {operands}"
        elif self.writes:
            text = f"{_assigned(self.writes)}{verb} {operands}"
        elif self.accumulates or isinstance(primitive, Assemble):
            text = f"{verb} {operands} into {memory}"
        else:
            text = f"{verb} {memory}"
        if self.chunk:
            text += f" [{self.chunk.elements.start}:{self.chunk.elements.stop}]"
        return text


def _memory(changes: tuple[str, ...], gradients: tuple[str, ...]) -> str:
    return f"gradients of {printing.some(gradients, 1)}" if gradients else ", ".join(changes)


@immutable()
class RunRule:
    """Runs one phase of a rule's own compute.

    Its operand, result and memory are named as for the `Collective`, or the `Send` and `Receive`, that
    the rule has replaced. With no `conversion`, the rule comes after the update and changes weights.
    """

    node: str
    lane: Lane
    phase: Phase
    reads: tuple[Operand, ...]
    writes: tuple[str, ...]
    changes: tuple[str, ...]
    gradients: tuple[str, ...]
    like: ValueId | None
    conversion: Conversion | None
    accumulates: bool
    wire: Wire | None
    """Of an outer rule, if this one has replaced a round of it."""

    def __str__(self) -> str:
        operands = (*self.reads, *((name,) for name in self.phase.takes))
        call = f"{_assigned((*self.phase.gives, *self.writes))}{self.node}({_sums(operands)})"
        memory = _memory(self.changes, self.gradients)
        return f"{call} on {memory}" if memory else call


@immutable()
class Record:
    """Marks the point that its lane has reached."""

    event: str
    lane: Lane

    def __str__(self) -> str:
        return f"record {self.event}"


@immutable()
class Wait:
    """Holds its lane until the event has happened."""

    event: str
    lane: Lane

    def __str__(self) -> str:
        return f"wait {self.event}"


@immutable()
class Free:
    """Drops values that nothing uses any more."""

    lane: Lane
    values: tuple[str, ...]
    on_its_lane: bool = False
    """For a rule's own values: the lane has made them, and has not been waited for."""

    def __str__(self) -> str:
        return f"free {', '.join(self.values)}"


Communication = Send | Receive | Collective
Computation = Compute | Update
NodeInstruction = Computation | Communication | Copy | RunRule
"""The instructions that stand for a node of the graph."""
Synchronisation = Record | Wait
Instruction = Clear | Allocate | Reserve | Load | Store | NodeInstruction | Synchronisation | Free

_COMMUNICATIONS = classes_in(Communication)


def routes_of(instruction: Instruction) -> Routes | None:
    """The routes of an instruction, if it is an end of a many-to-many transfer."""
    return instruction.routes if isinstance(instruction, Send | Receive) else None


def values_read(instruction: Instruction) -> tuple[str, ...]:
    if type(instruction) is Store:
        return (instruction.value,)
    values: tuple[str, ...] = sum(getattr(instruction, "reads", ()), ())
    if type(instruction) is RunRule:
        return values + instruction.phase.takes
    return values + getattr(instruction, "borrows", ())


def values_changed(instruction: Instruction) -> tuple[str, ...]:
    return getattr(instruction, "changes", ())


def values_written(instruction: Instruction) -> tuple[str, ...]:
    if type(instruction) is RunRule:
        return *instruction.phase.gives, *instruction.writes
    if (writes := getattr(instruction, "writes", None)) is not None:
        return writes  # type: ignore[no-any-return]
    return (instruction.value,) if isinstance(instruction, Load | Allocate) else ()


@dataclass(frozen=True, repr=False)
class Program:
    """What every device of one cohort does: of a mesh, or of a part that is in the same other meshes."""

    devices: Mesh
    meshes: tuple[Mesh, ...]
    """The meshes that its devices are in."""
    instructions: tuple[Instruction, ...]
    state: Mapping[str, Declared]
    """The values that a device has before the first instruction, and keeps."""
    control_deps: tuple[ControlDep, ...] = ()
    """What the user's orders ask of it."""

    @cached_property
    def launches(self) -> dict[int, Communication]:
        """Its sends, receives and collectives, by their positions."""
        numbered = enumerate(self.instructions)
        return {at: each for at, each in numbered if type(each) in _COMMUNICATIONS}  # type: ignore[misc]

    def without(self, nodes: Set[str]) -> "Program":
        """The program of a step in which these nodes are not due. Their events still happen."""
        omitted = [each for each in self.instructions if getattr(each, "node", None) in nodes]
        unmade = {value for each in omitted for value in values_written(each)}
        instructions: list[Instruction] = []
        for instruction in self.instructions:
            if isinstance(instruction, Free):
                if values := tuple(value for value in instruction.values if value not in unmade):
                    instructions.append(replace(instruction, values=values))
            elif getattr(instruction, "node", None) not in nodes:
                instructions.append(instruction)
        control_deps = tuple(dependency.without(nodes) for dependency in self.control_deps)
        return replace(self, instructions=tuple(instructions), control_deps=control_deps)

    def __repr__(self) -> str:
        length = printing.count(len(self.instructions), "instruction")
        return f"<Program: {length} on {printing.devices(self.devices)}>"

    def __str__(self) -> str:
        rows = ([" ", each.lane.label(), str(each)] for each in self.instructions)
        return f"{printing.devices(self.devices)}:\n{printing.table(rows)}"
