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
        leaves = self.finder.alongs.keys() & self.tape.meta.batch_leaves.keys()
        self._given_lengths = {self.finder.alongs[v].length(self.shape(v)) for v in leaves}
        for slot, operation in enumerate(self.operations):
            if isinstance(operation.payload, ExpertLayer) and self.name in self._shared[operation]:
                self.selected[slot] = False  # experts that are cut take all the tokens

    def layout(self, length: int, operation: Operation) -> AxisLayout:
        """The batch's sequences must divide. Those that the model then makes of them, such as
        `hidden[:, :-1]`, are padded."""
        if length % self.ways and (not self.parts or length in self._given_lengths):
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
        layout, whole = self.layout(along.length(shape), all_reduce), self.whole(term)
        if layout.pads:
            padded = self.feed(layout.indices().reshape(1, -1), (layout, "padded"), is_common=True)
            whole = self.take(whole, along, padded, None)
        scattered = self.exchange("reduce_scatter", self.stacked(whole, along))
        part = self.arrays().reshape(scattered, self.shape(scattered)[1:])
        self.finder.alongs[result] = along
        self.note(result, Parts(along, layout, (part,)))
        return True
