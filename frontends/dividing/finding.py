"""Finds the rows or the tokens in every value of a tape, from where they are in the batch.

What it finds only decides where a division starts. Any axis can be divided with the right result, so it
may guess.
"""

from collections.abc import Iterable, Mapping, Sequence

from piper.frontends.dividing.along import Along
from piper.frontends.dividing.following import Follower
from piper.frontends.partition.regions import views_of
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Exchanging, Operation, Tape
from piper.frontends.util.arrays import is_float


def in_batch(tape: Tape, leaves: Iterable[int], axis: int) -> dict[int, Along]:
    """For the batch's arrays that have this axis. Tokens are integers, or a sequence of vectors."""

    def has_axis(value: int) -> bool:
        array = tape.values[value]
        rank = len(array.shape)
        return axis == 0 or (rank == 3 if is_float(array) else rank > 1)

    return {value: Along(axis) for value in leaves if has_axis(value)}


class AxisFinder:
    """Finds the divided axis in each value, as it is shown a tape's operations in order."""

    def __init__(
        self,
        tape: Tape,
        operations: Sequence[Operation],
        follower: Follower,
        known: Mapping[int, Along],
    ) -> None:
        self._tape, self._follower = tape, follower
        self.flow = UseDef(operations, tape.values, ())
        self.alongs = {v: a for v, a in known.items() if a.length(tape.values[v].shape) > 1}
        self.weights = views_of(operations, tape.meta.weight_names)
        self.activations: set[int] = set()
        """The values that come from the model's layers, unlike its masks, positions and labels."""
        self._trained = set(views_of(operations, tape.meta.trained))

    def visit(self, operation: Operation) -> None:
        if operation.outputs[0] in self.weights:
            return
        if self._is_activation(operation):
            self.activations.update(operation.outputs)
        value = self.leader(operation, [v for v in operation.read if v in self.alongs])
        if value is None:
            return
        passage = self._follower.follow(operation, value, self.alongs[value])
        for output in operation.outputs:
            along = passage.alongs.get(output) if passage else self._guess(operation, value, output)
            if along and along.length(self._tape.values[output].shape) > 1:
                self.alongs.setdefault(output, along)

    def _is_activation(self, operation: Operation) -> bool:
        read = operation.read
        if not self.activations.isdisjoint(read) or not self._trained.isdisjoint(read):
            return True
        arrays = (self._tape.values[value] for value in read if value in self.weights)
        has_matrix = any(len(array.shape) > 1 and is_float(array) for array in arrays)
        return has_matrix and self._follower.applies_weights(operation)

    def leader(self, operation: Operation, candidates: Sequence[int]) -> int | None:
        """The input whose positions the outputs are to have.

        Where every position of one operand meets every position of the other, those are the queries'. If
        both are mixed later, as in a contrastive loss, neither leads.
        """
        candidates = [v for v in candidates if v in self.activations] or candidates
        if len(candidates) < 2 or not self._follower.is_product(operation):
            return next(iter(candidates), None)
        passages = {v: self._follower.follow(operation, v, self.alongs[v]) for v in candidates}
        kept = {v: passage for v, passage in passages.items() if passage and not passage.reduces}
        if len(kept) < 2 or all(v in kept[candidates[0]].alongs for v in candidates):
            return next(iter(kept), candidates[0])
        [output] = operation.outputs
        return next((v for v in kept if self._stay_apart(output, kept[v].alongs[output])), None)

    def _stay_apart(self, scores: int, along: Along) -> bool:
        """Whether nothing mixes these positions of the scores until a matmul weights values by them."""
        pending, seen, is_applied = [(scores, along)], {scores}, False
        while pending:
            value, along = pending.pop()
            for reader in (each for each in self.flow.readers[value] if value in each.read):
                passage = self._follower.follow(reader, value, along)
                if passage is None or passage.reduces:
                    return False
                if self._follower.is_product(reader):
                    is_applied = True
                    continue
                pending += [(v, passage.alongs[v]) for v in reader.outputs if v not in seen]
                seen.update(reader.outputs)
        return is_applied

    def _guess(self, operation: Operation, value: int, output: int) -> Along | None:
        """Work that mixes the positions mostly leaves them on their axis, if perhaps more or fewer."""
        along = self.alongs[value]
        before, after = self._tape.values[value].shape, self._tape.values[output].shape
        if len(before) != len(after) or isinstance(operation.payload, Exchanging):
            return None
        is_plain = along.outer == along.inner == 1
        return along if is_plain or before[along.axis] == after[along.axis] else None
