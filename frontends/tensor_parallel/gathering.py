"""Gathers the two kinds of value that are small enough for that, where their cut cannot pass.

One is what is made of weights alone, as in a penalty. The other is a small section of a fused matrix's
result, as the keys of multi-query attention are.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from piper.frontends.tape import Operation, Tape
from piper.frontends.tensor_parallel.sharded_op import ShardedOp
from piper.frontends.util.arrays import is_float
from piper.ir.sharding import Cut

SMALL_SECTION = Fraction(1, 4)
"""The largest share of a matrix's result that is gathered at once."""
MOST_GATHERED = Fraction(1, 2)
"""The largest share of it that all gathers take together."""


@dataclass(frozen=True)
class Gathering:
    """A step that gives every device all of a cut value, for the operation `user`."""

    user: Operation
    inputs: tuple[int]
    outputs: tuple[int]


class Gatherer:
    """Decides on the gathers of one `CutPropagation`, whose records it reads."""

    def __init__(
        self,
        tape: Tape,
        ways: int,
        cuts: Mapping[int, Cut],
        origins: Mapping[int, frozenset[str]],
        views: Mapping[int, Operation],
    ) -> None:
        self._tape, self._ways = tape, ways
        self._cuts, self._origins, self._views = cuts, origins, views
        self.of_weights = set(tape.meta.weight_names)
        """The values that do not depend on the batch."""
        self.shares: dict[int, Fraction] = defaultdict(lambda: Fraction(1))
        """For each cut value: the share of its matrix's result that it comes from."""
        self._gathered: dict[int, int] = {}

    def note_operation(self, operation: Operation) -> None:
        if self.of_weights.issuperset(operation.read) and not operation.random:
            self.of_weights.update(operation.outputs)

    def note_shares(self, step: ShardedOp) -> None:
        given = [self.shares[value] for value in set(step.inputs) if value in self._cuts]
        share = min(sum(given, Fraction()), Fraction(1)) if step.is_join else max(given)
        for output, cut in zip(step.outputs, step.results, strict=False):
            kept = Fraction(sum(cut.sections), sum(step.cut.sections))
            self.shares[output] = share * kept if step.label == "sliced" else share

    def allows(self, values: Sequence[int]) -> bool:
        """Whether these cut values may be gathered."""
        if not all(map(self._is_small, values)):
            return False
        totals: dict[frozenset[str], Fraction] = defaultdict(Fraction)
        for source in {*self._gathered, *map(self._source, values)} - self.of_weights:
            totals[self._origins[source]] += self.shares[source]
        return all(total <= MOST_GATHERED for total in totals.values())

    def _is_small(self, value: int) -> bool:
        if value not in self._cuts or any(size % self._ways for size in self._cuts[value].sections):
            return False
        is_minor = value in self.of_weights or self.shares[value] <= SMALL_SECTION
        return is_minor and is_float(self._tape.values[value])

    def _source(self, value: int) -> int:
        """What is gathered for a value: that before any view, such as one that repeats the keys."""
        while value in self._views and self._is_small(self._views[value].inputs[0]):
            value = self._views[value].inputs[0]
        return value

    def gather(self, value: int, user: Operation) -> tuple[int, list[Gathering | Operation]]:
        """The whole of a cut value, and the new steps that make it."""
        tape, steps = self._tape, list[Gathering | Operation]()
        if value in self._gathered:
            return self._gathered[value], steps
        result = tape.value(tape.values[value])
        if value == self._source(value):
            self._gathered[value] = result
            if value in self.of_weights:
                self.of_weights.add(result)
            return result, [Gathering(user, (value,), (result,))]
        view = self._views[value]
        source, steps = self.gather(view.inputs[0], user)
        view = replace(view, inputs=(source,), outputs=(result,), tags=user.tags)
        tape.meta.part_of[view] = tape.meta.part_of[user]
        return result, [*steps, view]
