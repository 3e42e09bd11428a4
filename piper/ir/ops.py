"""What each node reads, writes and needs: the part of the DAG that only lowering sees."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from piper.ir.codecs import Codec
from piper.ir.nodes import Devices, Node
from piper.ir.regions import Array

Operand = tuple[str, ...]
"""The sum of these values. Gradients have several terms where the forward pass fans out."""


class ValueId(NamedTuple):
    """A value of the trace, in one microbatch."""

    value: int
    microbatch: int

    def __str__(self) -> str:
        return f"v{self.value}.m{self.microbatch}"


class Buffer(NamedTuple):
    """Memory laid out like a bucket, which nodes fill in place."""

    role: Literal["weights", "gradients", "gradient shard"]
    bucket: int


Leg = Literal["open", "to experts", "to tokens"]


class Routing(NamedTuple):
    """Which all-to-all of a layer of experts. The first opens the route that the others follow."""

    leg: Leg
    capacity: float | None
    drop: bool


@dataclass(frozen=True, slots=True)
class Op:
    """A node, with its place in the flow of data."""

    node: Node
    needs: tuple[str, ...] = ()
    """The ids of the nodes whose results it uses."""
    reads: tuple[Operand, ...] = ()
    writes: tuple[str, ...] = ()
    borrows: tuple[str, ...] = ()
    """The buffers in which it finds weights or gradients."""
    changes: tuple[str, ...] = ()
    """The values that it fills, adds to or reduces in place."""
    gradients: tuple[str, ...] = ()
    """The weights whose gradients it adds to or reduces."""
    like: ValueId | None = None
    """For communication of activations or their gradients: the value whose shape it has."""
    array: Array | None = None
    """For a transfer: that shape, in the example batch."""
    codecs: tuple[Codec, ...] = ()
    """For a transfer: what the value passes through before it travels, first to last."""
    groups: tuple[Devices, ...] = ()
    """For a collective: the sets of devices within which it runs, all at once."""
    routing: Routing | None = None
    how: str = ""
    """For an all-reduce within tensor-parallel groups: "sum" or "max"."""
    prefetch: int | None = None
    """For a gather: how many users of gathers it starts ahead of its own. None for all."""
    round: int = 0
    """For an update: how many sums of statistics come before it."""
