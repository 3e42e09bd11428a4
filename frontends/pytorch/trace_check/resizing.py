"""Guesses what a recorded call would be for a batch of fewer rows, which saves an export.

A wrong guess fails or gives other numbers than the user's code, and is then set aside.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from piper.frontends.pytorch.ops.calls import Call
from piper.frontends.tape import Operation

Shape = Sequence[int]


@dataclass(frozen=True)
class Resizing:
    """A guess at how a recorded call's sizes change for a batch of fewer rows."""

    recorded_rows: int
    rows: int
    ranges: Collection[Operation] = ()
    """The calls of `arange` that count the rows."""

    def guesses(self, operations: Sequence[Operation]) -> list["Resizing"]:
        """The guesses to try, by which calls of `arange` count the rows.

        A range as long as the batch may also count positions, if there are as many of those.
        """
        ranges = [
            operation
            for operation in operations
            if operation.name == "arange"
            and operation.payload.arguments["end"] == self.recorded_rows
        ]
        choices = dict.fromkeys([tuple(ranges), (), *((each,) for each in ranges[:4])])
        return [replace(self, ranges=choice) for choice in choices]

    def payload(self, operation: Operation, recorded: Shape, actual: Shape, result: Shape) -> Any:
        """The operation's payload, with its sizes changed for the fewer rows.

        `recorded` and `actual` are its first operand's shapes, and `result` its recorded result's.
        """
        payload = operation.payload
        if not isinstance(payload, Call):
            return payload
        name = payload.target.split(".")[1]
        if operation in self.ranges:
            return replace(payload, arguments=payload.arguments | {"end": self.rows})
        key = next((key for key in ("shape", "size") if key in payload.arguments), None)
        if key is None or not isinstance(payload.arguments[key], list) or not result:
            return payload
        if name in ("reshape", "view", "_unsafe_view"):
            shape = self._reshaped(recorded, actual, result)
        elif name == "expand":
            shape = self._expanded(recorded, actual, result)
        else:
            shape = self._new(result)
        return replace(payload, arguments=payload.arguments | {key: shape})

    def _reshaped(self, recorded: Shape, actual: Shape, result: Shape) -> list[int]:
        """The rows lie in the first axis of the result that reaches past the axes before theirs."""
        shape = list(result)
        shrunk = [axis for axis, size in enumerate(recorded) if actual[axis] != size]
        if shrunk:
            before = math.prod(recorded[: shrunk[0]])
            axis = next(at for at in range(len(shape)) if math.prod(shape[: at + 1]) > before)
            shape[axis] = shape[axis] * self.rows // self.recorded_rows
        return shape

    def _expanded(self, recorded: Shape, actual: Shape, result: Shape) -> list[int]:
        shape = self._new(result)
        for axis in range(-len(recorded), 0):
            if recorded[axis] != 1:
                shape[axis] = actual[axis]
        return shape

    def _new(self, result: Shape) -> list[int]:
        return [self.rows if result[0] == self.recorded_rows else result[0], *result[1:]]
