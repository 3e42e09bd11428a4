"""Follows the rows or the tokens through one operation, by the steps that its frontend describes it in."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from piper.frontends.batch_axis.labels import labels_of
from piper.frontends.batch_axis.steps import (
    Arange,
    Join,
    Lookup,
    Map,
    Reshape,
    RowProgram,
    Shape,
    Slice,
    Sort,
    Step,
)
from piper.frontends.dividing.along import Along
from piper.frontends.partition.division_rules import SupportsDivision
from piper.frontends.protocol import OwnRegion, Segment
from piper.frontends.tape import Exchanging, Operation, Tape

_FOLLOWED = (Map, Lookup, Reshape, Slice, Join, Sort, Arange)


@dataclass
class Passage:
    """How an operation that treats each position on its own takes and gives them."""

    alongs: dict[int, Along] = field(default_factory=dict)
    """For those of its inputs and outputs that have the positions."""
    reduces: Literal["sum", "mean"] | None = None
    """What it ends by doing over the positions, if its output has none."""
    is_linear: bool = False
    """Whether a position with zeros in any one input adds nothing to that."""


class _Mixes(Exception):
    """The positions act on one another in a step, or may."""


class _Shapes(dict[int, Shape]):
    """The shapes of a program's values, those that its tape gains later included."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def __missing__(self, value: int) -> Shape:
        return self._tape.values[value].shape


class Follower:
    """Follows an axis through any operation of one tape, also one that is added to it later."""

    def __init__(self, tape: Tape, frontends: Callable[[int], SupportsDivision | None]) -> None:
        """`frontends` gives each part's, if it describes its operations."""
        self._tape, self._frontends, self._program = tape, frontends, RowProgram(tape)
        self._program.shapes = _Shapes(tape)
        self._steps: dict[Operation, Sequence[Step]] = {}
        self._passages: dict[tuple[Operation, int, Along], Passage | None] = {}

    def steps(self, operation: Operation) -> Sequence[Step]:
        """The steps that describe an operation. There are none if nothing is known of it."""
        if operation not in self._steps:
            program, payload = self._program, operation.payload
            program.steps, program.operation = [], operation
            frontend = self._frontends(self._tape.meta.part_of[operation])
            if isinstance(payload, Exchanging) or payload is None:
                first = 0 if payload is None or payload.kind in ("all_reduce", "shift") else None
                labels = (first, *range(1, len(program.shapes[operation.inputs[0]])))
                program.add(Map((labels,), (labels,)), operation.inputs, operation.outputs)
            elif frontend and not isinstance(payload, OwnRegion):
                frontend.describe_rows(operation, program)
            self._steps[operation] = program.steps
        return self._steps[operation]

    def is_understood(self, operation: Operation) -> bool:
        """Whether its steps tell what it does with each axis, so that it is followed unless it mixes."""
        steps = self.steps(operation)
        return bool(steps) and all(isinstance(step.rule, _FOLLOWED) for step in steps)

    def is_product(self, operation: Operation) -> bool:
        """Whether it is a matmul of two arrays, with nothing added."""
        rule = self._only_rule(operation)
        return isinstance(rule, Map) and rule.powers == (1, 1) and rule.reduces == "sum"

    def applies_weights(self, operation: Operation) -> bool:
        """Whether it has a matmul, a convolution or a lookup in it."""
        rules = (step.rule for step in self.steps(operation))
        return any(
            isinstance(rule, Lookup)
            or (isinstance(rule, Map) and rule.powers and rule.reduces == "sum")
            for rule in rules
        )

    def windows(self, operation: Operation, along: Along) -> list[range] | None:
        """If it only slices its input along the positions: those that each output has."""
        rule = self._only_rule(operation)
        if not isinstance(rule, Slice) or along.outer * along.inner > 1:
            return None
        whole = list(map(range, self._program.shapes[operation.inputs[0]]))
        windows = []
        for spans in rule.outputs:
            window = spans[along.axis]
            only_that = [*whole[: along.axis], window, *whole[along.axis + 1 :]]
            if not (
                isinstance(window, range) and window and window.step == 1 and [*spans] == only_that
            ):
                return None
            windows.append(window)
        return windows

    def _only_rule(self, operation: Operation) -> object:
        steps = self.steps(operation)
        return steps[0].rule if len(steps) == 1 else None

    def follow(self, operation: Operation, value: int, along: Along) -> Passage | None:
        """From one of its inputs or outputs to all the others. None if it mixes the positions."""
        key = operation, value, along
        if key not in self._passages:
            try:
                self._passages[key] = self._follow(operation, value, along)
            except _Mixes:
                self._passages[key] = None
        return self._passages[key]

    def has_constant(self, passage: Passage) -> bool:
        """Whether an array that is written into the operation has the positions."""
        return not self._program.literals.keys().isdisjoint(passage.alongs)

    def _follow(self, operation: Operation, value: int, along: Along) -> Passage:
        passage, pending = Passage({value: along}), list(self.steps(operation))
        alongs = passage.alongs
        while step := next(
            (s for s in pending if not alongs.keys().isdisjoint(s.inputs + s.outputs)), None
        ):
            pending.remove(step)
            values = step.inputs + step.outputs
            place = next(at for at, each in enumerate(values) if each in alongs)
            by_place = list(self._through(step, place, alongs[values[place]]))
            for operand, implied in zip(values, by_place, strict=True):
                # One value may be two operands, as in a Gram matrix, and then has to fit both.
                at_first_place = by_place[values.index(operand)]
                if alongs.get(operand, implied) != implied or at_first_place != implied:
                    raise _Mixes
                if implied:
                    alongs[operand] = implied
            if not all(by_place[len(step.inputs) :]):
                _note_reduction(passage, step, operation)
        if not passage.reduces and not all(each in alongs for each in operation.outputs):
            raise _Mixes
        return passage

    def _through(self, step: Step, place: int, along: Along) -> Iterator[Along | None]:
        """For each of the step's inputs and outputs, given that of the one in this place."""
        shapes = [self._program.shapes[value] for value in step.inputs + step.outputs]
        if isinstance(step.rule, Reshape):
            other = along.reshaped(shapes[place], shapes[1 - place])
            if other is None:
                raise _Mixes
            yield from (other, along) if place else (along, other)
            return
        if (labels := labels_of(step, shapes)) is None:
            raise _Mixes
        label, size = labels[place][along.axis], shapes[place][along.axis]
        if label is None:
            raise _Mixes
        for own, shape in zip(labels, shapes, strict=True):
            axis = own.index(label) if label in own else None
            if axis is None or shape[axis] == 1 < size:
                yield None
            elif shape[axis] != size or own.count(label) > 1:
                raise _Mixes
            else:
                yield along._replace(axis=axis)


def keeps_rows_apart(segment: Segment, frontend: SupportsDivision) -> bool:
    """Whether its operations' descriptions show that each row of its one output follows from that row
    of its one input, and from no other."""
    tape = Tape()
    tape.values = list(segment.values)
    for operation in segment.operations:
        tape.add(operation)
    follower, alongs = Follower(tape, lambda _: frontend), {segment.inputs[0]: Along(0)}
    for operation in segment.operations:
        given = {value: alongs[value] for value in operation.read if value in alongs}
        if not given:
            continue
        passage = follower.follow(operation, *next(iter(given.items())))
        if not passage or passage.reduces or not given.items() <= passage.alongs.items():
            return False
        alongs |= {value: passage.alongs[value] for value in operation.outputs}
    return alongs.get(segment.outputs[0]) == Along(0)


def _note_reduction(passage: Passage, step: Step, operation: Operation) -> None:
    """Only a sum or a mean that is the operation's result can be put together from parts."""
    rule = step.rule
    if not isinstance(rule, Map) or step.outputs != operation.outputs or len(step.outputs) > 1:
        raise _Mixes
    if rule.reduces != "sum" and rule.reduces != "mean":
        raise _Mixes
    passage.reduces = rule.reduces
    is_product = bool(rule.powers) and math.prod(rule.powers) == min(rule.powers) == 1
    passage.is_linear = is_product or (rule.added == (0,) and len(step.inputs) == 1)
