"""Divides a tape among the devices along one axis. All run the same operations, on their own parts."""

import math
from collections.abc import Sequence

import torch

from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.divider import Divider
from piper.frontends.dividing.following import Passage
from piper.frontends.tape import DeviceFeed, Exchanging, Operation
from piper.ir.mesh import REPLICA_AXIS
from piper.ir.regions import ExchangeKind
from piper.ir.sharding import Work
from piper.ir.tags import Tags

_NOT_SUMMED = ("bool", "int16", "uint16")
"""The types that collectives cannot add up."""


class AmongDevices(Divider):
    """A division whose parts come together by collectives."""

    pieces = range(1)

    def __init__(
        self,
        given: DividedTape,
        axis: int,
        work: Work | None,
        context: Context,
        name: str,
        ways: int,
    ) -> None:
        super().__init__(given, axis, work, context)
        self.name, self.ways = name, ways
        self.tape.meta.sharding.ways[name] = ways
        self._feeds: dict[object, int] = {}
        self._gathered: dict[object, int] = {}
        leaves = self.finder.alongs.keys() & self.tape.meta.batch_leaves.keys()
        self._given_lengths = {self.finder.alongs[v].length(self.shape(v)) for v in leaves}

    def may_pad(self, length: int) -> bool:
        """Whether the model has made this length of one that was divided, as by `hidden[:, :-1]`.

        No padding of the batch could make both divide.
        """
        return bool(self.parts) and length not in self._given_lengths

    def tags(self, piece: int | None) -> Tags:
        return self.operations[self.slot].tags

    def feed(self, table: torch.Tensor, purpose: object, is_common: bool = False) -> int:
        """The vector of which each device gets its own row of `table`, or all the only one."""
        if purpose not in self._feeds:
            self._feeds[purpose] = self.tape.indices(table, None if is_common else self.name)
        return self._feeds[purpose]

    def indices(self, layout: AxisLayout) -> int:
        return self.feed(layout.indices(), (layout, "indices"))

    def flags(self, layout: AxisLayout, piece: int) -> int:
        return self.feed(layout.positions() == layout.indices(), (layout, "flags"))

    def select(self, value: int, along: Along, layout: AxisLayout, piece: int) -> int:
        meta = self.tape.meta
        is_plain = along.outer == along.inner == 1 and value not in meta.sharding.feeds
        if value not in meta.batch_leaves or not is_plain:
            return self.take(value, along, self.indices(layout), piece)
        part = self.tape.batch(
            meta.batch_leaves[value], along.resized(self.tape.values[value], layout.size(0))
        )
        meta.sharding.feeds[part] = DeviceFeed(self.name, layout.indices(), along.axis)
        return part

    # Collectives

    def exchange(self, kind: ExchangeKind, value: int) -> int:
        return self.tape.exchange(self.like(None), value, Exchanging(kind, self.name))

    def total(self, terms: Sequence[int]) -> int:
        return self.exchange("all_reduce", terms[0])

    def join(self, parts: Parts, made_in: int) -> int:
        """As a sum of each device's part among zeros, so that the backward pass needs no collective."""
        along, layout, [value] = parts
        with self.at(made_in):
            dtype, indices = self.tape.values[value].dtype, self.indices(layout)
            value = self.arrays().cast(value, "int32") if dtype in _NOT_SUMMED else value
            value = self.keep(value, along, self.flags(layout, 0), 0) if layout.pads else value
            whole = self.total([self.put(value, along, indices, layout.length, 0)])
        if dtype not in _NOT_SUMMED:
            return whole
        return self.arrays().cast(whole, dtype)

    def beside(self, value: int) -> int:
        """By an all-gather, whose transpose adds up the devices' terms of the gradient."""
        key = value, self.tags(None)  # a region that is far away would have to save it
        if key not in self._gathered:
            along, layout, _ = self.parts[value]
            whole = self.merged(self.gather(self.parts[value].values[0]), along)
            if layout.pads or len(layout.shares[0]) > 1:
                whole = self.take(whole, along, self.places(layout), None)
            self._gathered[key] = whole
        return self._gathered[key]

    def gather(self, part: int) -> int:
        """All devices' parts, along a new first axis."""
        return self.exchange("all_gather", self.arrays().reshape(part, (1, *self.shape(part))))

    def places(self, layout: AxisLayout) -> int:
        """Where each position is among all devices' parts, one after another."""
        return self.feed(
            places_in(layout.positions().flatten(), layout.length)[None], (layout, "places"), True
        )

    def padded(self, value: int, along: Along, layout: AxisLayout) -> int:
        """A value with all positions of an even layout, those that its axis lacks included."""
        if not layout.pads:
            return value
        indices = self.feed(layout.indices().reshape(1, -1), (layout, "padded"), is_common=True)
        return self.take(value, along, indices, None)

    def merged(self, stacked: int, along: Along) -> int:
        """Puts the parts on the first axis end to end along the positions."""
        ways, *shape = self.shape(stacked)
        before, arrays = math.prod(shape[: along.axis]) * along.outer, self.arrays()
        moved = arrays.transpose(
            arrays.reshape(stacked, (ways, before, math.prod(shape) // before)), (1, 0, 2)
        )
        shape[along.axis] *= ways
        return arrays.reshape(moved, shape)

    def stacked(self, value: int, along: Along) -> int:
        """The reverse of `merged`."""
        shape, arrays = list(self.shape(value)), self.arrays()
        shape[along.axis] //= self.ways
        before = math.prod(shape[: along.axis]) * along.outer
        apart = arrays.reshape(value, (before, self.ways, math.prod(shape) // before))
        return arrays.reshape(arrays.transpose(apart, (1, 0, 2)), (self.ways, *shape))


def places_in(positions: torch.Tensor, length: int) -> torch.Tensor:
    """Where in `positions` each of 0, 1, ... up to `length` is."""
    is_real = (positions >= 0) & (positions < length)
    return is_real.nonzero().flatten()[positions[is_real].argsort()]


class AmongReplicas(AmongDevices):
    """The whole batch's rows, for `across_rows="batch"`. The last replicas may have padding."""

    def __init__(self, given: DividedTape, replicas: int, context: Context) -> None:
        super().__init__(given, 0, None, context, REPLICA_AXIS, replicas)

    def layout(self, length: int, operation: Operation) -> AxisLayout:
        return AxisLayout.even(length, self.ways, may_pad=True)

    def resized(
        self, operation: Operation, inputs: Sequence[int], passage: Passage, length: int, piece: int
    ) -> Sequence[int] | None:
        """One replica must get the same regions as several, so it leaves whole what they would."""
        if self.ways == 1 and not self._takes_other_rows(operation, passage, 2 * length):
            return None
        return super().resized(operation, inputs, passage, length, piece)

    def _takes_other_rows(self, operation: Operation, passage: Passage, length: int) -> bool:
        tape, alongs = self.tape, passage.alongs
        inputs = [
            tape.value(alongs[v].resized(tape.values[v], length)) if v in alongs else v
            for v in operation.inputs
        ]
        written, tape.operations = tape.operations, []
        results = super().resized(operation, inputs, passage, length, 0)
        tape.operations = written
        return results is not None
