"""Sequence parallelism: the work that a tensor-parallel group would repeat runs on shares of the tokens."""

import math

from piper.errors import StrategyError
from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.devices import AmongDevices
from piper.frontends.experts import ExpertLayer
from piper.frontends.partition.phases import Phases
from piper.frontends.tape import Exchanging, Operation, at_line
from piper.ir.sharding import TokenShards


class SequenceParallel(AmongDevices):
    """Rewrites a tape whose weights have been cut along the same axis."""

    def __init__(self, given: DividedTape, shards: TokenShards, context: Context) -> None:
        super().__init__(given, 1, shards.work, context, shards.axis, shards.ways)
        self._shared = Phases(self.tape, self.operations, self.finder.weights).shared
        for slot, operation in enumerate(self.operations):
            if isinstance(operation.payload, ExpertLayer) and self.name in self._shared[operation]:
                self.selected[slot] = False  # experts that are cut take all the tokens

    def layout(self, length: int, operation: Operation) -> AxisLayout:
        if length % self.ways and not self.may_pad(length):
            raise StrategyError(
                f"The {length} tokens that a device has of each row in {operation.name}"
                f"{at_line(operation)} do not divide among {self.ways} devices.\n"
                f"Pad the sequences to a multiple of that, or leave out sequence_parallel."
            )
        return AxisLayout.even(length, self.ways)

    def visit_specially(self, operation: Operation) -> bool:
        if operation.payload == Exchanging("all_reduce", self.name) and self._scatter(operation):
            return True
        if self.name not in self._shared[self.operations[self.slot]]:
            return False
        read = (self.beside(v) if v in self.parts else self.whole(v) for v in operation.read)
        self.keep_whole(operation, list(read))
        return True

    def _scatter(self, all_reduce: Operation) -> bool:
        """Adds a reduce-scatter in its place, unless it sums just a number for each token."""
        [term], [result] = all_reduce.inputs, all_reduce.outputs
        shape = self.shape(term)
        along = self.finder.alongs.get(term, Along(1 if len(shape) > 2 else 0))
        features = math.prod(size for axis, size in enumerate(shape) if axis not in (0, along.axis))
        if features == 1:
            return False
        layout = self.layout(along.length(shape), all_reduce)
        padded = self.padded(self.whole(term), along, layout)
        scattered = self.exchange("reduce_scatter", self.stacked(padded, along))
        part = self.arrays().reshape(scattered, self.shape(scattered)[1:])
        self.finder.alongs[result] = along
        self.note(result, Parts(along, layout, (part,)))
        return True
