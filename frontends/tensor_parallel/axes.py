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

    A cut passes from an input's axis to the outputs' axes of the same label. A matmul is
    `Axes([("i", "k"), ("k", "j")], [("i", "j")], "sum", "product")`.
    """

    inputs: Sequence[Labels | None]
    """None for an input whose elements and shape do not matter."""
    outputs: Sequence[Labels]
    reduces: Literal["sum", "max"] | None = None
    """How the devices' results combine, if the cut's label is in no output."""
    kind: Literal["plain", "product", "lookup", "reshape", "wrapper"] = "plain"
    """A product is a matmul. A lookup indexes its first input. A wrapper is always spelled out."""
    parts: Sequence[range] = ()
    """If it slices its first input along the label "sliced": what each output takes of that axis."""
    spelled_out: Sequence[Hashable] = ()
    """The labels through which a cut passes only once the operation is written as simpler ones."""
    joins: Sequence[Hashable] = ()
    """The labels along which its output is its inputs end to end, once or several times over."""

    @staticmethod
    def elementwise(inputs: Sequence[Array], output: Array) -> "Axes":
        """The rule of an operation whose inputs broadcast against one another."""
        return Axes([trailing(array, len(output.shape)) for array in inputs], [trailing(output)])


def trailing(array: Array, rank: int | None = None) -> tuple[int, ...]:
    """Numbers the axes as broadcasting to `rank` axes would line them up."""
    axes = len(array.shape)
    return tuple(range((rank or axes) - axes, rank or axes))


class ShardingRules(Protocol):
    """How a frontend's operations are cut for tensor parallelism, and rewritten for one device."""

    def axes(self, operation: Operation, values: Sequence[Array]) -> Axes | None:
        """The operation's rule, or None if no cut can pass through it. `values` are the tape's."""

    def spell_out(self, operation: Operation, tape: Tape) -> Sequence[int]:
        """Adds simpler operations that compute the same, and returns their results.

        It is called only for a wrapper, and for a cut along a label in `Axes.spelled_out`.
        """

    def localise(
        self, operation: Operation, tape: Tape, ways: int, label: Hashable, held: Callable[[], int]
    ) -> Sequence[int]:
        """Adds one device's share of it, for a cut along `label`, and returns the results.

        The tape has the local shapes of its inputs and outputs. `held()` is a vector of the indices
        along that axis which the device holds.
        """

    def take(self, like: Operation, tape: Tape, value: int, axis: int, indices: int) -> int:
        """Adds and returns a selection of `indices` along an axis of `value`, tagged as `like`."""


@runtime_checkable
class SupportsTensorParallel(Protocol):
    """A `Part` whose weights `shard_tensor` can cut."""

    @property
    def sharding_rules(self) -> ShardingRules: ...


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
