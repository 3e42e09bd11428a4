"""Writes attention to keys that come in blocks: as Piper's own steps, or as the model's own matmuls."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.attention.causality import hides_later_keys
from piper.frontends.dividing.attention.specs import TileSpec
from piper.frontends.dividing.attention.steps import AttentionStep
from piper.frontends.dividing.divider import Divider
from piper.frontends.dividing.following import Passage
from piper.frontends.partition.division_rules import FusedAttention
from piper.frontends.tape import Operation, at_line

_SWAP = (0, 2, 1, 3)
"""The transpose that swaps the axes of the heads and the tokens."""


def tokens_of(call: FusedAttention) -> Along:
    return Along(1 if call.tokens_first else 2)


def why_whole(operation: Operation) -> str:
    """The start of the warning for work that a cut of the tokens could not divide."""
    if operation.role == "attention":
        return (
            f"The attention in {operation.name}{at_line(operation)} has a mask that is learned, or "
            "sequences that the model has sliced or lengthened so that they do not divide evenly"
        )
    return f"{operation.name}{at_line(operation)} is not known to treat each token on its own"


class FusedWriter:
    """Writes the steps that take the place of one call of attention."""

    def __init__(
        self,
        divider: Divider,
        operation: Operation,
        call: FusedAttention,
        operands: Sequence[Parts],
    ) -> None:
        self._divider, self._operation, self.call = divider, operation, call
        self._queries, self._keys, self._values = operands
        self.layout, self.key_layout = self._queries.layout, self._keys.layout
        is_square = call.mask is not None and self.layout == self.key_layout
        self.is_causal = call.is_causal or (is_square and hides_later_keys(divider, call.mask))
        """Whether no query sees a later key, by the call's flag or by its mask."""
        self._dtype = divider.tape.values[operation.outputs[0]].dtype

    @staticmethod
    def of(divider: Divider, operation: Operation, call: FusedAttention) -> "FusedWriter | None":
        """None if the call's operands are not all divided by their tokens, or its mask is learned."""
        given = map(divider.current, call[:3])
        operands = [divider.divided(value, operation, tokens_of(call)) for value in given]
        fitting = [
            each
            for each in operands
            if each and each.along == tokens_of(call) and not each.layout.pads
        ]
        if len(fitting) < 3 or fitting[1].layout != fitting[2].layout:
            return None
        if call.mask in divider.finder.activations:
            return None
        if call.is_causal and fitting[0].layout != fitting[1].layout:
            return None
        return FusedWriter(divider, operation, call, fitting)

    def _operand(self, values: Sequence[int], piece: int) -> int:
        """The values side by side, with the heads first, in the type that the call computes in."""
        arrays, tape = self._divider.arrays(piece), self._divider.tape
        cast = [
            v if tape.values[v].dtype == self._dtype else arrays.cast(v, self._dtype)
            for v in values
        ]
        joined = arrays.concatenate(cast, 3) if len(cast) > 1 else cast[0]
        return arrays.transpose(joined, _SWAP) if self.call.tokens_first else joined

    def queries(self, piece: int) -> int:
        return self._operand(
            [self._divider.apart_from_weights(self._queries.values[piece], piece)], piece
        )

    def source(self, piece: int) -> int:
        return self._operand([self._keys.values[piece], self._values.values[piece]], piece)

    def mask(self, piece: int, keys: AxisLayout, key_piece: int) -> list[int]:
        """The part of the mask for one piece's queries and one block of keys, if there is a mask."""
        divider, mask = self._divider, self.call.mask
        if mask is None:
            return []
        mask = divider.whole(divider.current(mask))
        rank = len(shape := divider.shape(mask))
        if shape[-2] > 1:
            mask = divider.local(mask, Along(rank - 2), self.layout, piece)
        if shape[-1] > 1:
            mask = divider.local(mask, Along(rank - 1), keys.of_one(key_piece, piece), piece)
        return [divider.apart_from_weights(mask, piece)]

    def step(
        self,
        tiles: Iterable[TileSpec],
        carried: Sequence[int],
        others: Sequence[int],
        piece: int,
        ends: bool,
    ) -> Sequence[int]:
        """Adds a step. `carried` is what the step before it gave, or for the first the queries."""
        tape, call = self._divider.tape, self.call
        payload = AttentionStep(
            tuple(tiles), call.scale, call.dropout, self.is_causal, len(carried) == 1, ends
        )
        arrays = payload.results(tape.values[carried[0]], tape.values[call.values].shape[-1])
        inputs, outputs = (*carried, *others), tuple(map(tape.value, arrays))
        tags, source = self._divider.tags(piece), self._operation.source
        tape.add(
            Operation("attention", inputs, outputs, payload, tags, source, random=call.dropout > 0)
        )
        if not ends or call.tokens_first:
            return outputs
        return [self._divider.arrays(piece).transpose(outputs[0], _SWAP)]

    def finish(self, outputs: Sequence[int]) -> None:
        self._divider.note(
            self._operation.outputs[0], Parts(tokens_of(self.call), self.layout, tuple(outputs))
        )


class Meeting(NamedTuple):
    """A matmul in which each of one operand's positions meets all of the other's.

    Written out, attention has two: of the queries with the keys, and of the weights with the values.
    """

    operation: Operation
    queries: int
    keys: int
    by_query: Passage
    by_key: Passage

    @staticmethod
    def of(divider: Divider, operation: Operation) -> "Meeting | None":
        if not divider.follower.is_product(operation) or len(set(operation.inputs)) != 2:
            return None
        queries = divider.leader(operation)
        if queries is None or not all(value in divider.parts for value in operation.inputs):
            return None
        [keys] = set(operation.inputs) - {queries}
        by_query, by_key = (
            divider.follower.follow(operation, value, divider.parts[value].along)
            for value in (queries, keys)
        )
        if not by_query or not by_key or by_query.reduces or keys in by_query.alongs:
            return None
        if divider.parts[keys].layout.pads:
            return None
        if not by_key.reduces:
            divider.tape.meta.sharding.written_attention.add(operation.source)
        return Meeting(operation, queries, keys, by_query, by_key)

    def with_block(self, divider: Divider, piece: int, queries: int, block: int) -> int:
        """The matmul of one piece's operand with one block of the other."""
        [output] = self.operation.outputs
        layout, array = divider.parts[self.queries].layout, divider.tape.values[output]
        array = self.by_query.alongs[output].resized(array, layout.size(piece))
        if not self.by_key.reduces:
            length = self.by_key.alongs[self.keys].length(divider.shape(block))
            array = self.by_key.alongs[output].resized(array, length)
        inputs = [queries if value == self.queries else block for value in self.operation.inputs]
        results = divider.rewritten(self.operation, inputs, [array], piece)
        assert results
        return results[0]

    def finish(self, divider: Divider, results: Sequence[int]) -> None:
        [output], layout = self.operation.outputs, divider.parts[self.queries].layout
        divider.note(output, Parts(self.by_query.alongs[output], layout, tuple(results)))
