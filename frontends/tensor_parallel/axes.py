"""What a frontend says of its operations, so that a cut can be followed through them."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from piper.frontends.tape import Operation, Tape
from piper.ir.regions import Array
from piper.ir.sharding import Cut

Labels = tuple[Hashable, ...]
"""One for each axis, as in einsum. None marks an axis that must be whole."""


@dataclass(frozen=True)
class Axes:
    """An operation's sharding rule, with a label for each axis as in einsum.

    If an input is sharded along an axis, the outputs are sharded along their axes of the same label. A
    matmul is `Axes([("i", "k"), ("k", "j")], [("i", "j")], "sum", "product")`.

    Args:
        inputs: The labels of each input's axes. None stands for an input whose elements and shape do
            not matter.
        outputs: The labels of each output's axes.
        reduces: How the devices' results combine if the sharded label is in no output: "sum" or "max".
        kind: A "product" is a matmul, and a "lookup" indexes its first input. A "reshape" keeps the
            order of its elements. A "wrapper" is always written as simpler operations. All else is
            "plain".
        parts: If it slices its first input along the label "sliced", what each output takes of that
            axis.
        spelled_out: The labels along which it can be sharded only once it is written as simpler
            operations.
        joins: The labels along which its output is its inputs end to end, once or several times over.
    """

    inputs: Sequence[Labels | None]
    outputs: Sequence[Labels]
    reduces: Literal["sum", "max"] | None = None
    kind: Literal["plain", "product", "lookup", "reshape", "wrapper"] = "plain"
    parts: Sequence[range] = ()
    spelled_out: Sequence[Hashable] = ()
    joins: Sequence[Hashable] = ()

    @staticmethod
    def elementwise(inputs: Sequence[Array], output: Array) -> "Axes":
        """The rule of an operation whose inputs broadcast against one another.

        Args:
            inputs: The shape of each input.
            output: The shape of its one output.
        """
        return Axes([trailing(array, len(output.shape)) for array in inputs], [trailing(output)])


def trailing(array: Array, rank: int | None = None) -> tuple[int, ...]:
    """Numbers the axes as broadcasting to `rank` axes would line them up."""
    axes = len(array.shape)
    return tuple(range((rank or axes) - axes, rank or axes))


class ShardingRules(Protocol):
    """How a frontend's operations are sharded for tensor parallelism, and rewritten for one device."""

    def axes(self, operation: Operation, values: Sequence[Array]) -> Axes | None:
        """An operation's rule, or None if it cannot work on shards.

        Args:
            operation: One of the frontend's operations.
            values: The shape and type of each value of the tape.
        """

    def spell_out(self, operation: Operation, tape: Tape) -> Sequence[int]:
        """Adds simpler operations that compute the same as one, and returns their results.

        It is called only for a wrapper, and for sharding along a label in the rule's `spelled_out`.

        Args:
            operation: The operation to replace.
            tape: The tape to add to.
        """

    def localise(
        self, operation: Operation, tape: Tape, ways: int, label: Hashable, held: Callable[[], int]
    ) -> Sequence[int]:
        """Adds one device's share of an operation, and returns the results.

        Args:
            operation: The operation to replace.
            tape: The tape to add to. It has the local shapes of the inputs and outputs.
            ways: The number of shards.
            label: The label of the sharded axis.
            held: A function that returns a value: the vector of the indices along that axis which the
                device holds.
        """

    def take(self, like: Operation, tape: Tape, value: int, axis: int, indices: int) -> int:
        """Adds a selection from a whole value, by which that meets a sharded one, and returns the result.

        Args:
            like: The operation whose tags it takes.
            tape: The tape to add to.
            value: The whole value.
            axis: The axis to select along.
            indices: The value that holds the indices to take.
        """


@runtime_checkable
class SupportsTensorParallel(Protocol):
    """A `Part` whose weights `piper.shard_tensor` can shard."""

    @property
    def sharding_rules(self) -> ShardingRules:
        """How each of the part's operations is sharded."""


RulesByPart = Callable[[int], ShardingRules | None]
"""Gives the rules of the part with this number, if it has any."""


def reshaped(cut: Cut, old: Sequence[int], new: Sequence[int]) -> Cut | None:
    """The cut that gives each device the same elements in the new shape, if there is one."""
    outer, inner = math.prod(old[: cut.axis]), math.prod(old[cut.axis + 1 :])
    even = len(set(cut.sections)) == 1
    blocks = outer * len(cut.sections) if even else outer
    for axis, size in enumerate(new):
        before, after = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        if before * size <= blocks:
            continue
        count = blocks // before
        if even and blocks % before == 0 and size % count == 0:
            return Cut(axis, (size // count,) * count)
        if before == outer and all(each * inner % after == 0 for each in cut.sections):
            return Cut(axis, tuple(each * inner // after for each in cut.sections))
        break
    return None
