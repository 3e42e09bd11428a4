"""Context parallelism: every device has a share of the tokens, and attention alone needs the others'."""

import functools
from collections.abc import Iterator

import torch

from piper.errors import StrategyError
from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.attention.blocks import FusedWriter, Meeting, tokens_of, why_whole
from piper.frontends.dividing.attention.specs import TileSpec
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.devices import AmongDevices
from piper.frontends.dividing.following import Passage
from piper.frontends.partition.division_rules import FusedAttention
from piper.frontends.tape import Operation, at_line
from piper.ir.sharding import TokenShards


class _AmongTokens(AmongDevices):
    """What all kinds of context parallelism have in common."""

    runs: int
    """How many runs of tokens each device has."""

    def __init__(self, given: DividedTape, shards: TokenShards, context: Context) -> None:
        super().__init__(given, 1, shards.work, context, shards.axis, shards.ways)
        self.shards = shards

    def layout(self, length: int, operation: Operation) -> AxisLayout:
        count = self.runs * self.ways
        if length % count and not self.may_pad(length):
            each = ", each of which has an early and a late run of them" if self.runs > 1 else ""
            raise StrategyError(
                f"The {length} tokens of {operation.name}{at_line(operation)} do not divide among "
                f"{self.ways} devices{each}.\nPad the sequences to a multiple of {count}."
            )
        divide = AxisLayout.zigzag if self.runs > 1 else AxisLayout.even
        return divide(length, self.ways)

    def warn_of_mixing(self, operation: Operation) -> str:
        return (
            f"{self.shards.origin}: {why_whole(operation)}, so every device gets whole sequences for "
            "it. The result is right, but that takes more time and memory."
        )


class RingAttention(_AmongTokens):
    """Keys and values go round the devices, or with "gather" come all at once."""

    runs = 2

    def visit_specially(self, operation: Operation) -> bool:
        call = self.attention(operation)
        if writer := call and FusedWriter.of(self, operation, call):
            writer.finish(self._gathering(writer) if self._gathers else self._circling(writer))
            return True
        if meeting := not self._gathers and Meeting.of(self, operation):
            circling = self._circling_values if meeting.by_key.reduces else self._circling_scores
            meeting.finish(self, [circling(meeting)])
            return True
        return False

    @property
    def _gathers(self) -> bool:
        return self.shards.attention == "gather"

    def _blocks(self, own: int) -> Iterator[tuple[int, int]]:
        """Each step with its block. The next one sets out before the work on this one."""
        for step in range(self.ways):
            following = self.exchange("shift", own) if step + 1 < self.ways else own
            yield step, own
            own = following

    def _tiles(
        self, writer: FusedWriter, step: int, mask: int, block: int | None
    ) -> list[TileSpec]:
        """Under a causal mask, the late queries see the early keys of any other device. Of an earlier
        device's the early queries do too, and of a later one's the late queries see all."""
        whole = TileSpec(mask=None if writer.call.mask is None else mask, block=block)
        if not writer.is_causal or not step:
            return [whole._replace(is_causal=writer.call.is_causal)]
        early, late, either = self.ways, self.ways + 1, 2 * self.ways + step
        return [
            whole._replace(queries=late, keys=early),
            whole._replace(queries=either, keys=either),
        ]

    def _picks(self) -> int:
        """For each step the device whose block it has, then 0 and 1, and for each step again whether that
        is a later device."""
        places = torch.arange(self.ways)
        owners = (places[:, None] - places) % self.ways
        halves = (places > 0).expand(self.ways, -1)
        return self.feed(torch.cat([owners, halves, owners > places[:, None]], 1), "picks")

    def _circling(self, writer: FusedWriter) -> list[int]:
        carried = [writer.queries(0)]
        for step, block in self._blocks(writer.source(0)):
            tiles = self._tiles(writer, step, mask=0, block=None)
            others = [block, *writer.mask(0, writer.key_layout.shifted(step), 0)]
            others += [self._picks()] if len(tiles) > 1 else []
            carried = list(writer.step(tiles, carried, others, 0, ends=step + 1 == self.ways))
        return carried

    def _gathering(self, writer: FusedWriter) -> list[int]:
        steps, queries = range(self.ways), writer.queries(0)
        tiles = [
            tile for step in steps for tile in self._tiles(writer, step, mask=step, block=step)
        ]
        masks = [m for step in steps for m in writer.mask(0, writer.key_layout.shifted(step), 0)]
        others = [self.gather(writer.source(0)), *masks, self._picks()]
        return list(writer.step(tiles, [queries], others, 0, ends=True))

    def _circling_scores(self, meeting: Meeting) -> int:
        """Attention that is written out keeps its own softmax, on a device's queries and all keys. The
        keys go round for the scores, and then the values (Li et al., arXiv 2105.13120)."""
        [queries], (_, layout, [own]) = self.parts[meeting.queries].values, self.parts[meeting.keys]
        scores = []
        for _, block in self._blocks(own):
            scores.append(meeting.with_block(self, 0, queries, block))
            # Each step hands the queries to the next, so that their gradient is one running sum.
            queries, given = self.tape.value(self.tape.values[queries]), queries
            self.tape.add(Operation.copy(given, queries, self.tags(0)))
        arrivals = torch.cat([layout.shifted(step).positions() for step in range(self.ways)], 1)
        along = meeting.by_key.alongs[meeting.operation.outputs[0]]
        indices = self.feed(arrivals, (layout, "ring"))
        return self.put(self.concatenate(scores, along, 0), along, indices, layout.length, 0)

    def _circling_values(self, meeting: Meeting) -> int:
        """The weights are parted before the first step, so that each step saves only its own."""
        [weights], (_, layout, [own]) = self.parts[meeting.queries].values, self.parts[meeting.keys]
        along = meeting.by_key.alongs[meeting.queries]
        by_step = [
            self.take(weights, along, self.indices(layout.shifted(step)), 0)
            for step in range(self.ways)
        ]
        terms = (meeting.with_block(self, 0, by_step[at], block) for at, block in self._blocks(own))
        return functools.reduce(lambda total, term: self.arrays().add(total, term), terms)


class Ulysses(_AmongTokens):
    """For attention, an all-to-all gives each device all tokens of some heads. Another undoes that."""

    runs = 1

    def __init__(self, given: DividedTape, shards: TokenShards, context: Context) -> None:
        super().__init__(given, shards, context)
        self._by_heads: set[int] = set()
        """The values of attention that is written out, from its scores to its weights."""

    def visit_specially(self, operation: Operation) -> bool:
        if call := self.attention(operation):
            return self._fused(operation, call)
        if scores := [value for value in operation.read if value in self._by_heads]:
            return self._after_scores(operation, scores[0])
        meeting = Meeting.of(self, operation)
        return bool(meeting and not meeting.by_key.reduces and self._scores(meeting))

    def _heads(self, count: int, operation: Operation) -> AxisLayout:
        if count % self.ways:
            raise StrategyError(
                f"The {count} heads that a device has in {operation.name}{at_line(operation)} do not "
                f"divide among {self.ways} devices.\nChoose a divisor of the number of heads, those of "
                'keys and values too, or attention="ring".'
            )
        return AxisLayout.even(count, self.ways)

    def _traded(self, value: int, has: Along, wants: Along) -> int:
        """A part along one axis becomes a part along the other."""
        return self.merged(self.exchange("all_to_all", self.stacked(value, wants)), has)

    def _by_head(self, value: int, heads: Along, layout: AxisLayout) -> int | None:
        """All tokens of a device's heads."""
        parts = self.parts.get(value)
        if parts is None or value in self._by_heads:
            return self.part(value, heads, layout, 0)
        if parts.layout.pads or parts.along.axis == heads.axis:
            return None
        return self._traded(parts.values[0], parts.along, heads)

    def _back(
        self, output: int, local: int, heads: Along, tokens: Along, operation: Operation
    ) -> None:
        layout = self.layout(tokens.length(self.shape(output)), operation)
        local = self.padded(local, tokens, layout)
        self.note(output, Parts(tokens, layout, (self._traded(local, heads, tokens),)))

    def _fused(self, operation: Operation, call: FusedAttention) -> bool:
        inputs, axis = [], -2 if call.tokens_first else -3
        for value in operation.inputs:
            shape = self.shape(value)
            if len(shape) < 3 or (value == call.mask and shape[axis] == 1):
                inputs.append(self.beside(value) if value in self.parts else self.whole(value))
                continue
            local = self._by_head(
                value, Along(len(shape) + axis), self._heads(shape[axis], operation)
            )
            if local is None:
                return False
            inputs.append(local)
        [output], heads = operation.outputs, Along(4 + axis)
        array = heads.resized(self.tape.values[output], self.shape(output)[axis] // self.ways)
        results = self.rewritten(operation, inputs, [array], 0)
        assert results
        self._back(output, results[0], heads, tokens_of(call), operation)
        return True

    def _scores(self, meeting: Meeting) -> bool:
        """The heads are the innermost axis that the queries and the keys both have, but for the rows'."""
        operation, [output] = meeting.operation, meeting.operation.outputs
        shape = self.shape(output)
        passages = (
            self.follower.follow(operation, output, Along(a))
            for a in range(len(shape))
            if shape[a] > 1
        )
        common = [each for each in passages if each and set(operation.inputs) <= each.alongs.keys()]
        passage = common[-1] if common else None
        heads = shape[passage.alongs[output].axis] if passage else 1
        if len(shape) > 3 and passage and passage.alongs[meeting.queries].axis == 0:
            heads = 1  # those are the rows
        layout = self._heads(heads, operation)
        assert passage
        return self._on_heads(operation, passage, layout)

    def _after_scores(self, operation: Operation, scores: int) -> bool:
        along, layout, _ = self.parts[scores]
        passage = self.follower.follow(operation, scores, along)
        if not passage or passage.reduces:
            return False
        if self.follower.has_constant(passage):
            return self.simplify(operation)
        if not self._on_heads(operation, passage, layout):
            return False
        [output, *_] = operation.outputs
        if self.follower.is_product(operation) and (tokens := self.finder.alongs.get(output)):
            heads, _, [local] = self.parts[output]
            self._by_heads.remove(output)
            self._back(output, local, heads, tokens, operation)
        return True

    def _on_heads(self, operation: Operation, passage: Passage, layout: AxisLayout) -> bool:
        given = {}
        for value in (value for value in operation.read if value in passage.alongs):
            if (local := self._by_head(value, passage.alongs[value], layout)) is None:
                return False
            given[value] = local
        if not self.apply(operation, passage, layout, given):
            return False
        self._by_heads.update(operation.outputs)
        return True
