"""The form that a program has before its events and frees are placed: steps, each on a lane."""

from dataclasses import dataclass, field

from piper.ir.instructions import Instruction, Lane
from piper.ir.ops import Op


@dataclass(eq=False, slots=True)
class LaneTrack:
    """A lane of the program that is being made."""

    lane: Lane
    waited: dict["LaneTrack", int] = field(default_factory=dict)
    """The position of the latest step of each other lane for which it has waited."""


@dataclass(eq=False, slots=True)
class ProgramStep:
    """An instruction that others can wait for."""

    event: str
    """The name by which they do. For the instruction of a node, it is the node's id."""
    main: Instruction
    op: Op | None
    position: int
    track: LaneTrack
    computing: LaneTrack
    """The lane that computed last. It allocates and frees, so that no memory changes streams."""
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    changes: tuple[str, ...]
    record_at: int = -1
    """The place among the instructions that is kept for its event."""
