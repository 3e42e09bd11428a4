"""Pairs the whole batch's steps with a microbatch's, which shows what depends on the batch's length."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from piper.frontends.batch_axis.steps import (
    Join,
    Map,
    Reshape,
    RowProgram,
    Shape,
    Slice,
    Step,
    flattened,
)


def _by_line(program: RowProgram) -> dict[tuple[str, str], list[Step]]:
    steps = defaultdict(list)
    for step in flattened(program.steps):
        steps[step.name, step.source].append(step)
    return steps


def _only_moves(step: Step) -> bool:
    """Whether a framework may leave it out for a single row."""
    is_copy = isinstance(step.rule, Map) and step.rule.added == (0,) and len(step.inputs) == 1
    return is_copy or isinstance(step.rule, Reshape | Slice | Join)


class PairedTraces:
    """The steps of the whole batch's trace, each with its counterpart in a microbatch's.

    Steps are paired in order within each line of the model.

    A line has other numbers of steps in the two traces if it loops over the rows, or if the microbatch
    has one row. A step is then paired with one that looks like it, or with none.
    """

    def __init__(
        self, whole: RowProgram, microbatch: RowProgram, rows: int, microbatch_rows: int
    ) -> None:
        self.whole, self.microbatch = whole, microbatch
        self.rows, self.microbatch_rows = rows, microbatch_rows
        self._ours, self._theirs = _by_line(whole), _by_line(microbatch)
        self.sure: set[Step] = set()
        """The steps of the lines that have equally many in both traces, whose pairing is no guess."""
        self._twins: dict[Step, Step | None] = {}
        for line, steps in self._ours.items():
            others = self._theirs.get(line, [])
            if len(steps) == len(others):
                self._twins.update(zip(steps, others, strict=True))
                self.sure.update(steps)
            else:
                self._twins.update(zip(steps, self._alike(steps, others), strict=True))

    def _alike(self, steps: Sequence[Step], others: Sequence[Step]) -> Iterator[Step | None]:
        position = 0
        for step in steps:
            if position < len(others) and self._agrees(step, others[position]):
                yield others[position]
                position += 1
                continue
            fitting = (each for each in reversed(others) if self._fits(step, each))
            agreeing = (each for each in others if self._agrees(step, each))
            yield next(agreeing, None) or next(fitting, None)

    def _fits(self, step: Step, other: Step) -> bool:
        ours, theirs = (*step.inputs, *step.outputs), (*other.inputs, *other.outputs)
        return len(ours) == len(theirs) and all(
            self._may_be(self.whole.shapes[value], self.microbatch.shapes[twin])
            for value, twin in zip(ours, theirs, strict=True)
        )

    def _may_be(self, ours: Shape, theirs: Shape) -> bool:
        sizes = zip(ours, theirs, strict=True)
        return len(ours) == len(theirs) and all(a == b or self.scales(a, b) for a, b in sizes)

    def _agrees(self, step: Step, other: Step) -> bool:
        if step.settings != other.settings or not self._fits(step, other):
            return False
        return all(
            is_same(self.whole.literals[value], self.microbatch.literals.get(twin))
            for value, twin in zip(step.inputs, other.inputs, strict=True)
            if value in self.whole.literals
        )

    def scales(self, ours: int, theirs: int) -> bool:
        """Whether two sizes are in proportion to the numbers of rows."""
        return ours % self.rows == 0 and ours * self.microbatch_rows == theirs * self.rows

    def shape(self, step: Step, output: int) -> Shape | None:
        """The shape that one of the step's outputs has in the microbatch, if it has as many axes."""
        twin = self._twins[step]
        if twin is None or len(twin.outputs) != len(step.outputs):
            return None
        shape = self.microbatch.shapes[twin.outputs[output]]
        return shape if len(shape) == len(self.whole.shapes[step.outputs[output]]) else None

    def literal(self, step: Step, position: int) -> np.ndarray[Any, Any]:
        """What the microbatch has in the place of one of the step's literals."""
        ours, twin = self.whole.literals[step.inputs[position]], self._twins[step]
        if twin is None or len(twin.inputs) != len(step.inputs):
            return ours
        return self.microbatch.literals.get(twin.inputs[position], ours)

    def counterpart(self, step: Step, position: int) -> int | None:
        """The microbatch's value for one of the step's inputs, if the step surely has a twin."""
        twin = self._twins[step]
        if step not in self.sure or twin is None or len(twin.inputs) != len(step.inputs):
            return None
        return twin.inputs[position]

    def has_other_settings(self, step: Step) -> bool:
        twin = self._twins[step]
        return step in self.sure and twin is not None and twin.settings != step.settings

    def growth(self, ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any]) -> float | None:
        """The power of the batch's length that a literal is in proportion to, if there is one."""
        if ours.shape != theirs.shape or ours.dtype.kind not in "iufV":
            return None
        rounding = _rounding(ours)
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        for power in (1, -1, 2, -2, 0.5, -0.5):
            factor = (self.rows / self.microbatch_rows) ** power
            if np.allclose(ours, theirs * factor, rtol=rounding, atol=0):
                return power
        return None

    def unpaired(self, wanted: set[Step]) -> Step | None:
        """A step that computes something in only one trace: the microbatch's, or one of `wanted`."""

        def key(step: Step) -> object:
            # For a single row, a framework may use other primitives.
            return step.source if self.microbatch_rows == 1 else (step.name, step.source)

        ours, theirs = (
            {key(steps[0]): steps[0] for steps in lines.values() if not _only_moves(steps[0])}
            for lines in (self._ours, self._theirs)
        )
        missing = (step for line, step in ours.items() if line not in theirs and step in wanted)
        extra = (step for line, step in theirs.items() if line not in ours)
        return next(missing, None) or next(extra, None)


def is_same(ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any] | None) -> bool:
    if theirs is None or (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return False
    # A scalar has no address.
    is_one_array = ours.size > 1 and _memory_of(ours) == _memory_of(theirs)
    return is_one_array or ours.tobytes() == theirs.tobytes()


def _memory_of(array: np.ndarray[Any, Any]) -> Hashable:
    """Equal for views of the same elements, as those of a mask that all layers and traces share are."""
    return array.__array_interface__["data"][0], array.strides


def _rounding(array: np.ndarray[Any, Any]) -> float:
    """The relative error with which two numbers were written into their traces."""
    if array.dtype.kind in "iu":
        return 4 * math.ulp(1.0)
    return {8: 4 * math.ulp(1.0), 4: 2.0**-22}.get(array.itemsize, 2.0**-7)
