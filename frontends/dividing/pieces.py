"""Divides some of a tape's work into pieces, which the same devices run one after another."""

import functools
from collections.abc import Sequence
from itertools import groupby

from piper.errors import StrategyError
from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.divider import Divider
from piper.frontends.tape import ORIGIN, Operation, at_line
from piper.ir.sharding import Pieces
from piper.ir.tags import Tags
from piper.util import printing


class InPieces(Divider):
    """A division in which every operation is written once for each piece, under that piece's tag."""

    def __init__(self, given: DividedTape, pieces: Pieces, context: Context) -> None:
        super().__init__(given, pieces.axis, pieces.work, context)
        self.spec, self.pieces = pieces, range(len(pieces.sizes))
        for piece, size in enumerate(pieces.sizes):
            self.tape.meta.sharding.fractions[pieces.tag, piece] = size / sum(pieces.sizes)

    def tags(self, piece: int | None) -> Tags:
        tags = self.operations[self.slot].tags
        return tags if piece is None else Tags(tags, **{self.spec.tag: piece})

    def layout(self, length: int, operation: Operation) -> AxisLayout:
        if length < len(self.pieces):
            what = printing.count(length, "token" if self.axis else "row")
            raise StrategyError(
                f"The {what} of {operation.name}{at_line(operation)} cannot be cut into "
                f"{len(self.pieces)} pieces.\nUse fewer pieces, or a larger batch."
            )
        return AxisLayout.in_proportion(length, self.spec.sizes)

    def flags(self, layout: AxisLayout, piece: int) -> int:
        return self.tape.indices(layout.positions(piece) == layout.indices(piece))

    def select(self, value: int, along: Along, layout: AxisLayout, piece: int) -> int:
        if layout.pads:
            return self.take(value, along, self.tape.indices(layout.indices(piece)), piece)
        return self.slice(value, along, layout.shares[piece][0], piece)

    def total(self, terms: Sequence[int]) -> int:
        return functools.reduce(self.arrays().add, terms)

    def join(self, parts: Parts, made_in: int) -> int:
        """Where it is needed, so that each piece can travel there as soon as it is ready."""
        along, layout, values = parts
        can_write = self.context.dividing(self.tape.meta.part)
        with self.at(self.slot if can_write else made_in):
            whole, start = self.concatenate(values, along, None), -layout.shares[0][0].start
            if layout.pads:
                whole = self.slice(whole, along, range(start, start + layout.length), None)
        return whole

    def in_order(self) -> list[Operation]:
        """Within a region of the model, a piece goes as far as it can before the next one starts."""

        def region(operation: Operation) -> object:
            return operation.tags.without(self.spec.tag) if ORIGIN in operation.tags else None

        ordered = []
        for _, run in groupby(super().in_order(), region):
            stages: dict[int, int] = {}
            """By value. Whole work has even stages, and pieces odd ones."""
            keys = {}
            for operation in run:
                piece = operation.tags.get(self.spec.tag)
                stage = max((stages.get(value, 0) for value in operation.inputs), default=0)
                stage += stage % 2 == (piece is None)
                stages.update(dict.fromkeys(operation.outputs, stage))
                keys[operation] = stage, piece or 0
            ordered += sorted(keys, key=keys.__getitem__)
        return ordered
