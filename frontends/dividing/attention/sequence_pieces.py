"""Cuts sequences into runs of tokens, each of which attends to itself and to the runs before it."""

import functools

from piper.errors import StrategyError
from piper.frontends.dividing.attention.blocks import FusedWriter, Meeting, why_whole
from piper.frontends.dividing.attention.causality import causal_weights
from piper.frontends.dividing.attention.specs import TileSpec
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.pieces import InPieces
from piper.frontends.tape import Operation, at_line
from piper.ir.sharding import Pieces


class SequencePieces(InPieces):
    """The pieces of a causal model. Keys and values go from each to all later ones."""

    def __init__(self, given: DividedTape, pieces: Pieces, context: Context) -> None:
        super().__init__(given, pieces, context)
        self._causal: set[int] = set()
        """The weights of attention that have been shown to be 0 for every later key."""

    def warn_of_mixing(self, operation: Operation) -> str:
        return (
            f"{self.spec.origin}: {why_whole(operation)}, so it waits for all runs of a sequence. The "
            "result is right, but no run can be scheduled ahead of the others."
        )

    def visit_specially(self, operation: Operation) -> bool:
        if call := self.attention(operation):
            writer = FusedWriter.of(self, operation, call)
            if not writer and call.is_causal:
                return False
            if not writer or not writer.is_causal:
                raise _not_causal(operation)
            self._fused(writer)
            return True
        meeting = Meeting.of(self, operation)
        if meeting is None:
            return False
        if not meeting.by_key.reduces:
            [scores] = operation.outputs
            alongs = (passage.alongs[scores] for passage in (meeting.by_query, meeting.by_key))
            if not (weights := causal_weights(self, scores, *alongs)):
                raise _not_causal(operation)
            self._causal.update(weights)
        elif meeting.queries not in self._causal:
            return False
        meeting.finish(self, [self._matmul(meeting, piece) for piece in self.pieces])
        return True

    def _fused(self, writer: FusedWriter) -> None:
        sources, outputs = list[int](), list[int]()
        for piece in self.pieces:
            sources.append(writer.source(piece))
            seen = range(piece + 1)
            masks = [mask for block in seen for mask in writer.mask(piece, writer.layout, block)]
            tiles = (
                TileSpec(block, writer.call.is_causal and block == piece, block if masks else None)
                for block in seen
            )
            outputs += writer.step(
                tiles, [writer.queries(piece)], [*sources, *masks], piece, ends=True
            )
        writer.finish(outputs)

    def _matmul(self, meeting: Meeting, piece: int) -> int:
        """The scores of later keys are zeros, which the model's own mask then hides."""
        queries = self.parts[meeting.queries].values[piece]
        _, layout, blocks = self.parts[meeting.keys]
        arrays, seen = self.arrays(piece), range(piece + 1)
        if meeting.by_key.reduces:
            along = meeting.by_key.alongs[meeting.queries]
            weights = (self.slice(queries, along, layout.shares[block][0], piece) for block in seen)
            terms = [
                meeting.with_block(self, piece, w, b) for w, b in zip(weights, blocks, strict=False)
            ]
            return functools.reduce(arrays.add, terms)
        scores = [meeting.with_block(self, piece, queries, blocks[block]) for block in seen]
        along = meeting.by_key.alongs[meeting.operation.outputs[0]]
        if later := layout.length - layout.shares[piece][0].stop:
            scores.append(arrays.zeros(along.resized(self.tape.values[scores[0]], later)))
        return self.concatenate(scores, along, piece)


def _not_causal(operation: Operation) -> StrategyError:
    return StrategyError(
        f"The attention in {operation.name}{at_line(operation)} may let a token see later ones, so "
        "its sequences cannot be cut into runs.\nIt takes is_causal=True, a causal mask that does not "
        "depend on the batch, or in a fused call one that is joined to others by &. For other "
        "models, use shard_context."
    )
