"""Starts each attempt to cut weights where it would first differ from the one before.

A block in every layer would otherwise cost a pass over all earlier layers, for each of them.
"""

from collections import deque
from collections.abc import Collection, Sequence

from piper.frontends.partition.regions import views_of
from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.attempt import CutAttempt, CutRequest, SearchState
from piper.frontends.tensor_parallel.axes import RulesByPart

MOST_SAVED = 8
"""How many unfinished attempts are kept to resume from."""


class Attempts:
    """The attempts of one search. What its state says of a weight matters only from its first use on."""

    def __init__(
        self,
        tape: Tape,
        operations: Sequence[Operation],
        rules_by_part: RulesByPart,
        ways: int,
        request: CutRequest,
        state: SearchState,
    ) -> None:
        self._tape, self._asked = tape, (rules_by_part, ways, request)
        self._operations, self._state = operations, state
        self._first_uses = _first_uses(tape, operations)
        self._saved: deque[tuple[int, CutAttempt]] = deque(maxlen=MOST_SAVED)
        """Attempts that have visited so many operations, as the next one would."""
        self._from_start = self._said_from_start()

    def next(self, changed: Collection[str] | None) -> tuple[CutAttempt, Sequence[Operation]]:
        """A new attempt, and the operations that it has yet to visit.

        Since the last, the state has `changed` for these weights, or with None in any way.
        """
        before, self._from_start = self._from_start, self._said_from_start()
        position = min((self._first_uses.get(name, 0) for name in changed or ()), default=0)
        if before != self._from_start:
            position = 0
        while self._saved and self._saved[-1][0] > position:
            self._saved.pop()
        if not position:
            return self._begin(), self._operations
        visited, saved = self._saved[-1] if self._saved else (0, self._begin())
        if visited < position:
            saved = saved.fork()
            for operation in self._operations[visited:position]:
                saved.visit(operation)
            self._saved.append((position, saved))
        return saved.fork(), self._operations[position:]

    def _begin(self) -> CutAttempt:
        return CutAttempt(self._tape.scratch(), *self._asked, self._state)

    def _said_from_start(self) -> object:
        """The part of the state that holds from the first operation on, so a change restarts there."""
        return dict(self._state.early), self._state.vocabulary


def _first_uses(tape: Tape, operations: Sequence[Operation]) -> dict[str, int]:
    """For each weight: the position of the first operation that computes with it, or with a view of it."""
    views, names = views_of(operations, tape.meta.weight_names), dict(tape.meta.weight_names)
    first: dict[str, int] = {}
    for position, operation in enumerate(operations):
        if operation.outputs and operation.outputs[0] in views:
            names |= dict.fromkeys(operation.outputs, names[operation.inputs[0]])
        else:
            for value in operation.inputs:
                if value in names:
                    first.setdefault(names[value], position)
    return first
