"""Divides the selected operations of a tape along the rows or the tokens, one after another.

An operation that treats each position on its own runs on parts, and one that adds them up gives a term
for each part. Any other gets whole inputs and stays as it is, so the result is right whatever it does.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

from piper.errors import StrategyError
from piper.frontends.dividing.along import Along, AxisLayout, Parts
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.finding import AxisFinder, in_batch
from piper.frontends.dividing.following import Passage
from piper.frontends.dividing.writing import PartWriter
from piper.frontends.experts import ExpertLayer
from piper.frontends.partition.division_rules import FusedAttention
from piper.frontends.tape import ORIGIN, Exchanging, Operation, at_line
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Work


class Divider(PartWriter):
    """One division of a tape. A subclass says where the parts are, and how they come together."""

    pieces: range

    def __init__(self, given: DividedTape, axis: int, work: Work | None, context: Context) -> None:
        """`axis` is that of the batch's arrays. With no `work`, all of it is selected."""
        super().__init__(given.tape, ancestors(given.tape.operations, given.reports), context)
        self._given, self.axis, tape = given, axis, self.tape
        self.selected = self._selection(work)
        """For each slot: whether its operation is to be divided."""
        rows = {tape.meta.batch_leaves[value] for value in context.split}
        leaves = (value for value, leaf in tape.meta.batch_leaves.items() if leaf in rows)
        known = given.axes.get(axis) or in_batch(tape, leaves, axis)
        self.finder = AxisFinder(tape, self.operations, self.follower, known)
        self._slots_by_operation = {each: slot for slot, each in enumerate(self.operations)}
        self.parts: dict[int, Parts] = {}
        self._slot_of: dict[int, int] = {}
        """The slot in which each divided value was made."""
        self._whole: dict[int, int] = {}
        """The values that have been put together, or that simpler operations have given anew."""
        self._simplified: dict[int, int] = {}
        self._from_parts: set[int] = set()
        self._mixing: dict[int, Operation] = {}
        """By an output: the selected operations that had to be given whole activations."""

    @abstractmethod
    def layout(self, length: int, operation: Operation) -> AxisLayout:
        """For positions that `operation` is the first to divide. It raises if they do not divide."""

    @abstractmethod
    def flags(self, layout: AxisLayout, piece: int) -> int:
        """A vector that is 0 for a part's positions that the axis lacks."""

    @abstractmethod
    def join(self, parts: Parts, made_in: int) -> int:
        """The whole value. `made_in` is the slot of its parts."""

    @abstractmethod
    def total(self, terms: Sequence[int]) -> int:
        """The sum of a term from each part."""

    def visit_specially(self, operation: Operation) -> bool:
        """Rewrites an operation that a subclass has its own way for, and says whether it was one."""
        return False

    def beside(self, value: int) -> int:
        """A value that has been divided, whole, for work on the parts of another."""
        return self.whole(value)

    def in_order(self) -> list[Operation]:
        return [operation for slot in self.slots for operation in slot]

    def warn_of_mixing(self, operation: Operation) -> str | None:
        """The warning for selected work that stays whole. Work that is known to mix rows needs none."""
        is_divided = any(len(parts.layout.shares) > 1 for parts in self.parts.values())
        if self.axis or not is_divided or self.follower.is_understood(operation):
            return None
        return (
            f"{operation.name}{at_line(operation)} cannot be rewritten for a part of the rows, so it runs "
            "on all of them, on every replica. The result is right, but that takes more time and memory. "
            "The layers of a scan are divided if its body holds a tag."
        )

    def _selection(self, work: Work | None) -> list[bool]:
        """Which operations are to be divided. One that only an evaluation has goes with its neighbour."""
        selected, is_chosen = [], work is None or next(iter(work.values()))
        for operation in self.operations:
            origin = None
            if ORIGIN in operation.tags:
                origin = self.tape.meta.sharding.origins[int(operation.tags[ORIGIN])]
                is_chosen = work is None or work.get(origin, is_chosen)
            if origin and is_chosen and not self.context.dividing(origin.part):
                raise StrategyError(
                    f"The frontend of {operation.name}{at_line(operation)} cannot divide rows or "
                    "tokens.\nSelect work of PyTorch or JAX."
                )
            selected.append(bool(origin and is_chosen))
        return selected

    def run(self) -> DividedTape:
        for slot, operation in enumerate(self.operations):
            with self.at(slot):
                self._visit(operation)
        with self.at(len(self.slots) - 1):
            reports = [self.whole(self.current(v)) for v in self._given.reports]
        self.tape.operations = live = ancestors(self.in_order(), reports)
        mixing = (self._mixing.get(operation.outputs[0]) for operation in live)
        warnings = dict.fromkeys(filter(None, map(self.warn_of_mixing, filter(None, mixing))))
        axes = {value: parts.along for parts in self.parts.values() for value in parts.values}
        all_axes = {self.axis: axes or self._given.axes.get(self.axis, {})}
        return DividedTape(self.tape, reports, all_axes, [*self._given.warnings, *warnings])

    def _visit(self, operation: Operation) -> None:
        if not self._simplified.keys().isdisjoint(operation.inputs):
            inputs = tuple(map(self.current, operation.inputs))
            operation = operation.with_fields(inputs=inputs)
            self.tape.meta.part_of[operation] = self.tape.meta.part
        self.finder.visit(operation)
        if not self._from_parts.isdisjoint(operation.read):
            self._from_parts.update(operation.outputs)
        if operation.outputs[0] in self.parts:  # with the experts before it
            return
        if self.selected[self.slot]:
            if isinstance(operation.payload, ExpertLayer):
                self._divide_experts(operation)
            if self.visit_specially(operation) or self._divide(operation):
                return
            if self._is_large(operation):
                self._mixing[operation.outputs[0]] = operation
        self.keep_whole(operation, [self.whole(value) for value in operation.read])

    def current(self, value: int) -> int:
        """What stands for a value of the old tape, now that its operation may have been simplified."""
        return self._simplified.get(value, value)

    def slot_of(self, operation: Operation) -> int:
        """The slot of an operation of the old tape."""
        return self._slots_by_operation[operation]

    def attention(self, operation: Operation) -> FusedAttention | None:
        """The call's operands and options, if the operation is a fused attention."""
        original = self.operations[self.slot]
        if original.outputs != operation.outputs:  # it is one of those that simplify the original
            return None
        return self.rules.attention(original, self.finder.flow)

    def _is_large(self, operation: Operation) -> bool:
        """Whether it works on a vector for each position, as the model's layers do."""
        finder = self.finder
        is_layer = not finder.weights.keys().isdisjoint(operation.read)
        alongs = {v: finder.alongs[v] for v in operation.read if is_layer and v in finder.alongs}
        if operation.outputs[0] not in finder.activations or self.follower.is_understood(operation):
            alongs.clear()
        alongs |= {v: self.parts[v].along for v in operation.read if v in self.parts}
        return any(along.has_features(self.shape(value)) for value, along in alongs.items())

    # Whole values

    def whole(self, value: int) -> int:
        if value in self.parts and value not in self._whole:
            self._whole[value] = self.join(self.parts[value], self._slot_of[value])
            self._from_parts.add(self._whole[value])
        return self._whole.get(value, value)

    def keep_whole(self, operation: Operation, read: Sequence[int]) -> None:
        """Adds `operation` as it is, with these values in the place of those that it reads."""
        remaining, inputs = iter(read), []
        for position, value in enumerate(operation.inputs):
            if position not in operation.templates:
                inputs.append(next(remaining))
            elif value in self.parts:
                inputs.append(self.arrays().zeros(self.tape.values[value]))
            else:
                inputs.append(self.whole(value))
        self.tape.add(operation.with_fields(inputs=tuple(inputs)))

    def slot_for_part_of(self, value: int) -> int | None:
        if value in self._from_parts or value in self.finder.weights:
            return None
        slot = self.makers[value][0]
        if self.selected[slot]:
            return slot
        return self.slot if value in self.tape.meta.known_early else None

    # Parts

    def note(self, value: int, parts: Parts) -> None:
        """`value` of the old tape has been written as these parts."""
        self.parts[value], self._slot_of[value] = parts, self.slot
        self._from_parts.update((value, *parts.values))

    def divided(self, value: int, operation: Operation, along: Along | None = None) -> Parts | None:
        """The parts of a value. One that is whole is divided now, if it is known along what."""
        along = along or self.finder.alongs.get(value)
        if value in self.parts or along is None:
            return self.parts.get(value)
        layout = self.layout(along.length(self.shape(value)), operation)
        whole = self.whole(value)
        return Parts(along, layout, tuple(self.local(whole, along, layout, p) for p in self.pieces))

    def part(self, value: int, along: Along, layout: AxisLayout, piece: int) -> int | None:
        """One part of a value. None if the value has been divided otherwise."""
        if value not in self.parts:
            return self.local(self.whole(value), along, layout, piece)
        parts = self.parts[value]
        return parts.values[piece] if parts[:2] == (along, layout) else None

    def _divide(self, operation: Operation) -> bool:
        """Rewrites `operation` for parts, and says whether it could."""
        value = self.leader(operation)
        if value is None:
            return False
        parts = self.parts.get(value)
        along = parts.along if parts else self.finder.alongs[value]
        passage = self.follower.follow(operation, value, along)
        if parts and not passage and (windows := self.follower.windows(operation, along)):
            for output, window in zip(operation.outputs, windows, strict=True):
                self.note(output, parts._replace(layout=parts.layout.window(window)))
            return True
        if not parts and not self._starts(operation, passage):
            return False
        if passage and not self.follower.has_constant(passage):
            layout = (
                parts.layout if parts else self.layout(along.length(self.shape(value)), operation)
            )
            if self.apply(operation, passage, layout):
                return True
        return self.simplify(operation)

    def leader(self, operation: Operation) -> int | None:
        """The input whose parts the outputs are to follow."""
        if divided := [value for value in operation.read if value in self.parts]:
            if all(self.parts[value].along == self.finder.alongs.get(value) for value in divided):
                return self.finder.leader(operation, divided)
            return divided[0]
        if operation.outputs[0] not in self.finder.activations:
            return None
        return self.finder.leader(operation, [v for v in operation.read if v in self.finder.alongs])

    def _starts(self, operation: Operation, passage: Passage | None) -> bool:
        """Whether work on whole values is worth dividing. That on a number for each position is not."""
        if not passage or passage.reduces or isinstance(operation.payload, Exchanging):
            return False
        output = operation.outputs[0]
        return passage.alongs[output].has_features(self.shape(output))

    def apply(
        self,
        operation: Operation,
        passage: Passage,
        layout: AxisLayout,
        given: Mapping[int, int] = {},
    ) -> bool:
        """Adds `operation` for each piece, and says whether it could. `given` are inputs' stand-ins."""
        if passage.reduces and layout.pads and not passage.is_linear:
            return False
        results = []
        for piece in self.pieces:
            inputs = self._operands(operation, passage, layout, piece, given)
            local = inputs and self.resized(operation, inputs, passage, layout.size(piece), piece)
            if not local:
                return False
            results.append(local)
        if not passage.reduces:
            for output, values in zip(operation.outputs, zip(*results, strict=True), strict=True):
                self.note(output, Parts(passage.alongs[output], layout, values))
            return True
        terms = [term for [term] in results]
        if passage.reduces == "mean":
            shares = (layout.size(piece) / layout.length for piece in self.pieces)
            terms = [
                self.arrays(p).scale(t, s)
                for p, t, s in zip(self.pieces, terms, shares, strict=True)
            ]
        self.replace(operation.outputs[0], self.total(terms))
        return True

    def replace(self, value: int, whole: int) -> None:
        """`value` of the old tape has been computed from parts, as `whole`."""
        self._whole[value] = whole
        self._from_parts.update((value, whole))

    def _operands(
        self,
        operation: Operation,
        passage: Passage,
        layout: AxisLayout,
        piece: int,
        given: Mapping[int, int],
    ) -> list[int] | None:
        """One piece's inputs for `operation`. None if one has been divided in another way."""
        inputs, needs_zeros = [], passage.reduces and layout.pads
        for position, value in enumerate(operation.inputs):
            local: int | None = given.get(value, value)
            if value in given or position in operation.templates:
                pass
            elif along := passage.alongs.get(value):
                local = self.part(value, along, layout, piece)
                if local is not None and needs_zeros:
                    local = self.keep(local, along, self.flags(layout, piece), piece)
                    needs_zeros = False  # zeros in one operand keep a position out of the sum
            else:
                local = self.beside(value) if value in self.parts else self.whole(value)
            if local is None:
                return None
            inputs.append(local)
        return inputs

    def simplify(self, operation: Operation) -> bool:
        """Rewrites simpler operations in the place of one, and says whether its frontend has any."""
        if operation.payload is None or not self.follower.steps(operation):
            return False
        if isinstance(operation.payload, Exchanging | ExpertLayer):
            return False
        written, self.tape.operations = self.tape.operations, []
        results = self.rules.simplify(operation, self.tape)
        simpler, self.tape.operations = self.tape.operations, written
        if results is None:
            return False
        for each in simpler:
            with self.at(self.slot):
                self._visit(each)
        for output, result in zip(operation.outputs, results, strict=True):
            self._simplified[output] = self.current(result)
        return True

    def _divide_experts(self, layer: Operation) -> None:
        """Sorts each part of the tokens by expert, and puts the answers back in order, on its own.

        The whole sort that has been written before it is then of no use to anything, and is dropped.
        """
        flow, tape = self.finder.flow, self.tape
        rows, counts, *stacks = layer.inputs
        [answers], choices = layer.outputs, self.shape(rows)[0]
        [unsorting] = (reader for reader in flow.readers[answers] if answers in reader.read)
        tokens, chosen = flow.makers[rows].inputs[0], counts
        while self.shape(chosen) != (choices,) or chosen == counts:
            inputs = flow.makers[chosen].inputs
            known = (v for v in inputs if v in self.finder.activations or v in self.finder.alongs)
            chosen = next(known, inputs[0])
        with self.at(self.slot_of(flow.makers[rows])):
            parts = self.divided(self.current(tokens), layer)
        if parts is None or parts.along.axis != 0:
            return
        along = Along(0, parts.along.outer, parts.along.inner * choices // self.shape(tokens)[0])
        results = []
        for piece, own_tokens in zip(self.pieces, parts.values, strict=True):
            with self.at(self.slot_of(flow.makers[rows])):
                own_chosen = self.part(self.current(chosen), along, parts.layout, piece)
                if own_chosen is None:
                    return
                experts = self.shape(counts)[0]
                own_rows, own_counts, order = self.arrays(piece).sort_rows(
                    own_tokens, own_chosen, experts
                )
            result = tape.value(along.resized(tape.values[answers], parts.layout.size(piece)))
            inputs = (own_rows, own_counts, *stacks)
            tape.add(replace(layer, inputs=inputs, outputs=(result,), tags=self.tags(piece)))
            with self.at(self.slot_of(unsorting)):
                results.append(self.arrays(piece).unsort_rows(result, order))
        with self.at(self.slot_of(unsorting)):
            self.note(unsorting.outputs[0], Parts(along, parts.layout, tuple(results)))
