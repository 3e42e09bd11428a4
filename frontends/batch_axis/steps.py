"""A trace in the few terms that decide what becomes of the batch's axis."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from piper.frontends.tape import Operation, Tape, descendants
from piper.frontends.util.slicing import ancestors

Shape = tuple[int, ...]
Labels = tuple[Hashable, ...]
"""One for each axis, as in einsum. None marks an axis whose elements act on one another."""
ReduceOp = Literal["sum", "mean", "max", "min", "other"]


@dataclass(frozen=True)
class Map:
    """A step that treats the positions along each label separately. An axis of size 1 is broadcast."""

    inputs: tuple[Labels, ...]
    outputs: tuple[Labels, ...]
    reduces: ReduceOp = "other"
    """What it does over the labels that no output has."""
    added: tuple[int, ...] = ()
    """The inputs in which it is jointly linear, as a sum is, or `where` in its two choices."""
    powers: tuple[float, ...] = ()
    """If it is a product of powers of its inputs: each one's exponent."""
    verb: str = "mixes"
    """What it does along an axis with no label, for a message."""
    normalises: Labels = ()
    """The labels over which it takes statistics that it then applies, as softmax does."""
    is_batch_norm: bool = False
    """Those statistics are BatchNorm's, which is expected to see one microbatch."""
    is_addition: bool = False
    """It is `a + b`, with which a loop over the rows adds up its results."""
    draws: bool = False
    """It makes random numbers or keys from a key among its inputs."""
    on_integers: Callable[..., Any] | None = None
    """The same function in NumPy, by which arithmetic on indices is followed."""

    @property
    def passes_on(self) -> bool:
        """Whether it is linear in its first input alone and takes no sum, as a copy or a broadcast."""
        return self.added == (0,) and self.reduces == "other"


@dataclass(frozen=True)
class Reshape:
    """Keeps the elements of its input in their order."""


@dataclass(frozen=True)
class Slice:
    """What each output takes of each axis of the input. An integer removes the axis."""

    outputs: tuple[tuple[range | int, ...], ...]


@dataclass(frozen=True)
class Join:
    """Puts its inputs end to end along an axis, which is a new one if it `stacks`."""

    axis: int
    stacks: bool = False


@dataclass(frozen=True)
class Strided:
    """Takes a view of its first input by strides, or writes its second input to that view."""

    strides: Shape
    """The strides of the first input."""
    view_shape: Shape
    view_strides: Shape
    offset: int


@dataclass(frozen=True)
class Arange:
    """Counts 0, 1, 2... along an axis."""

    axis: int = 0


@dataclass(frozen=True)
class Lookup:
    """Reads its first input at indices or, if it `writes`, puts its last input there."""

    labels: Map
    indices: tuple[tuple[int, int, int], ...]
    """For each indexed axis of the first input: that axis, the input with the indices, and the place of
    those along the input's last axis, or -1 if the input holds no others."""
    writes: Literal["set", "add"] | None = None


@dataclass(frozen=True)
class Sort:
    """Puts all its inputs in the order of the first along an axis."""

    axis: int


@dataclass(frozen=True)
class Grouped:
    """Applies weights to each row of its first input, by groups whose sizes are its second input."""


@dataclass(frozen=True, eq=False)
class Body:
    """The steps inside a loop or a branch."""

    steps: Sequence["Step"]
    inputs: Sequence[int]
    outputs: Sequence[int]


@dataclass(frozen=True)
class Loop:
    """A scan. Its inputs are constants, then what it carries, then what it takes slices of."""

    body: Body
    constants: int
    carried: int
    condition: Body | None = None
    """The test of a while loop. It takes the body's inputs."""


@dataclass(frozen=True)
class Branches:
    """Its first input picks the body that takes the others."""

    bodies: tuple[Body, ...]


@dataclass(frozen=True)
class Cotangent:
    """Stands for the gradient that arrives at its input, in a custom backward."""


@dataclass(frozen=True)
class CustomBackward:
    """A function with a backward of its own.

    Its inputs are the function's, then the gradients that the backward gives those, and then the
    function's results, which it passes on.
    """

    inputs: int
    """How many inputs the function has."""


@dataclass(frozen=True)
class Opaque:
    """An operation of which no more is known than another frontend's hints say."""

    operation: Operation | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Fill(Opaque):
    """Puts the elements of its third input, in order, where its second is true in its first.

    Those that are left over do nothing. The mask has the first input's first axis, and is broadcast
    along the others.
    """


Rule = (
    Map | Reshape | Slice | Join | Strided | Arange | Lookup | Sort | Grouped | Loop | Branches
    | Cotangent | CustomBackward | Opaque
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Step:
    """One operation or a part of it, with the rule that says what it does with each axis."""

    name: str
    source: str
    rule: Rule
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    settings: Hashable = ()
    """Its other arguments, none of which may depend on the batch's length."""
    operation: Operation | None = None
    """The tape's operation that it belongs to, unless it is nested in one."""

    @property
    def at(self) -> str:
        """For a message: the user's line, if it is known."""
        return f" at {self.source}" if self.source else ""


class RowProgram:
    """The steps of one tape. Its values are the tape's, and further ones with negative numbers."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.steps: list[Step] = []
        self.shapes: dict[int, Shape] = {at: array.shape for at, array in enumerate(tape.values)}
        self.literals: dict[int, np.ndarray[Any, Any]] = {}
        self.learned = descendants(tape.operations, tape.meta.trained)
        self.name, self.source = "", ""
        self.operation: Operation | None = None
        """With `name` and `source`: what the steps that are added now belong to."""
        self._numbers = itertools.count(-1, -1)

    def value(self, shape: Iterable[int]) -> int:
        value = next(self._numbers)
        self.shapes[value] = tuple(shape)
        return value

    def literal(self, constant: Any) -> int:
        """A value for a number or an array that is written into the trace."""
        array = np.asarray(constant)
        value = self.value(array.shape)
        self.literals[value] = array
        return value

    def add(
        self, rule: Rule, inputs: Iterable[int], outputs: Iterable[int], settings: Hashable = ()
    ) -> None:
        values = tuple(inputs), tuple(outputs)
        self.steps.append(Step(self.name, self.source, rule, *values, settings, self.operation))

    def copy(self, value: int, output: int) -> None:
        """Adds a step that passes `value` on, or broadcasts it."""
        is_same = self.shapes[value] == self.shapes[output]
        rule = Reshape() if is_same else self.elementwise([value], [output], added=(0,))
        self.add(rule, [value], [output])

    def elementwise(self, inputs: Iterable[int], outputs: Sequence[int], **traits: Any) -> Map:
        """The rule for values that broadcast against one another."""
        labels = tuple(range(len(self.shapes[outputs[0]])))
        given = tuple(last(labels, len(self.shapes[value])) for value in inputs)
        return Map(given, (labels,) * len(outputs), **traits)

    def repeat(self, value: int, output: int, interleaved: bool) -> None:
        """Adds steps that repeat each axis, or each element of it, up to the size of `output`."""
        after = self.shapes[output]
        before = (1,) * (len(after) - len(self.shapes[value])) + self.shapes[value]
        counts = [new // max(old, 1) for old, new in zip(before, after, strict=True)]

        def paired(repeats: Sequence[int]) -> int:
            pairs = (before, repeats) if interleaved else (repeats, before)
            return self.value(size for pair in zip(*pairs, strict=True) for size in pair)

        apart, repeated = paired([1] * len(after)), paired(counts)
        self.add(Reshape(), [value], [apart])
        self.add(self.elementwise([apart], [repeated], added=(0,)), [apart], [repeated])
        self.add(Reshape(), [repeated], [output])

    @contextmanager
    def nested(self) -> Iterator[list[Step]]:
        """Collects the steps that are added inside the block, for a `Body`."""
        outside = self.steps, self.name, self.source, self.operation
        self.steps, self.operation = [], None
        yield self.steps
        self.steps, self.name, self.source, self.operation = outside


def last(labels: Labels, count: int) -> Labels:
    """The labels of an operand with `count` axes, as broadcasting lines it up with `labels`."""
    return (None,) * (count - len(labels)) + labels[max(0, len(labels) - count) :]


def apart_from(axis: int, rank: int) -> Labels:
    """The labels of a value with `rank` axes, for a step that acts along one of them."""
    return tuple(None if other == axis else other for other in range(rank))


def flattened(steps: Iterable[Step]) -> Iterator[Step]:
    """`steps`, each after those that are nested in it."""
    for step in steps:
        match step.rule:
            case Loop(body=body, condition=condition):
                yield from flattened([*body.steps, *(condition.steps if condition else ())])
            case Branches(bodies):
                yield from flattened(inner for body in bodies for inner in body.steps)
        yield step


def behind(steps: Sequence[Step], values: Iterable[int]) -> set[Step]:
    """The steps that computing `values` takes."""
    return set(flattened(ancestors(steps, values)))
