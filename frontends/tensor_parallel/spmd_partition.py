"""Rewrites a tape as what one device of a tensor-parallel group computes.

Every device of the group runs the same tape. They differ in their weights, and in the vectors of
indices that tell each which part of an axis is its own.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace

import torch

from piper.frontends.partition.regions import views_of
from piper.frontends.tape import Operation, Tape, TapeSharding, descendants
from piper.frontends.tensor_parallel.auto_plan import indivisible
from piper.frontends.tensor_parallel.axes import RulesByPart
from piper.frontends.tensor_parallel.propagation import Blocked, CutPropagation, ShardedOp
from piper.frontends.tensor_parallel.search import refusal
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Array
from piper.ir.sharding import Cut, Cuts


class SpmdPartition:
    """The tape of one device in a tensor-parallel group, with local shapes and the sums that it needs."""

    def __init__(
        self, tape: Tape, reports: Sequence[int], rules_by_part: RulesByPart, cuts: Cuts
    ) -> None:
        self.tape, self._rules_by_part, self._ways = tape.scratch(), rules_by_part, cuts.ways
        self._propagation = propagation = CutPropagation(
            self.tape, rules_by_part, cuts.ways, cuts.weights
        )
        try:
            propagation.run(ancestors(tape.operations, reports), reports)
        except Blocked as blocked:
            raise refusal(
                blocked, " at this shape of microbatch.\nTry larger microbatches."
            ) from None
        if propagation.uneven:
            raise indivisible(propagation.uneven[0], cuts.ways)

        tape = self.tape
        self.indices: dict[int, torch.Tensor] = {}
        """For each vector of indices: every device's own, one in each row."""
        self._vectors: dict[tuple[int, ...], int] = {}
        self._renamed: dict[int, int] = {}
        self._shared: set[Operation] = set()
        self._sharding = tape.meta.sharding = TapeSharding(cut=set(propagation.cuts))
        for value, cut in propagation.cuts.items():
            tape.values[value] = cut.local(tape.values[value], cuts.ways)
        tape.operations = []
        for step in propagation.steps:
            if isinstance(step, ShardedOp):
                self._add_share(step)
            else:
                self._add(step)
        self.reports = [self._reported(propagation.renamed.get(value, value)) for value in reports]
        self._number_phases()

    def _add(self, operation: Operation) -> None:
        self.tape.meta.part = self.tape.meta.part_of[operation]
        self.tape.add(
            replace(operation, inputs=tuple(self._renamed.get(v, v) for v in operation.inputs))
        )

    def _held(self, cut: Cut) -> int:
        """The value for the vector of indices that a device holds under `cut`."""
        if cut.sections not in self._vectors:
            table = torch.tensor([cut.held(rank, self._ways) for rank in range(self._ways)]).int()
            vector = self.tape.value(Array((table.shape[1],), "int32", 4))
            self._vectors[cut.sections], self.indices[vector] = vector, table
        return self._vectors[cut.sections]

    def _entering(self, value: int, user: Operation) -> int:
        """Takes the views of a whole value again, so that all its users share one sum of its gradient."""
        source, views = self._propagation.behind(value)
        parts = self.tape.meta.part_of
        if value in self._propagation.cuts or any(parts[view] != parts[user] for view in views):
            return self._renamed.get(value, value)
        value = self._renamed.get(source, source)
        for view in views:
            output = self.tape.value(self.tape.values[view.outputs[0]])
            self.tape.add(replace(view, inputs=(value,), outputs=(output,), tags=user.tags))
            value = output
        return value

    def _add_share(self, step: ShardedOp) -> None:
        """Adds one device's share of a sharded operation."""
        tape, operation, start = self.tape, step.operation, len(self.tape.operations)
        tape.meta.part = tape.meta.part_of[operation]
        rules = self._rules_by_part(tape.meta.part)
        inputs = [self._entering(v, operation) for v in operation.inputs]
        assert step.cut
        for position, cut in step.taken.items():
            assert rules
            inputs[position] = rules.take(
                operation, tape, inputs[position], cut.axis, self._held(cut)
            )
        operation = replace(operation, inputs=tuple(inputs))
        if rules and operation.payload is not None:
            held = functools.partial(self._held, step.cut)
            results = rules.localise(operation, tape, self._ways, step.label, held)
        else:
            tape.add(operation)
            results = operation.outputs
        self._renamed.update(zip(operation.outputs, results, strict=True))
        self._shared.update(tape.operations[start:])
        if step.reduces:
            self._sharding.sums.update(dict.fromkeys(results, step.reduces))
        else:
            self._sharding.cut.update(results)
        self._sharding.cut.update(
            value
            for added in tape.operations[start:]
            for value in added.outputs
            if value not in results
        )

    def _reported(self, value: int) -> int:
        """The value that the host is given for `value`.

        A sum is copied, so that a region after it reports it.
        """
        value = self._renamed.get(value, value)
        if value not in self._sharding.sums:
            return value
        tape = self.tape
        maker = next(each for each in tape.operations if value in each.outputs)
        copy = Operation.copy(value, tape.value(tape.values[value]), maker.tags)
        tape.operations.insert(tape.operations.index(maker) + 1, copy)
        tape.meta.part_of[copy] = tape.meta.part_of[maker]
        return copy.outputs[0]

    def _number_phases(self) -> None:
        """Divides the tape into phases, which no region goes beyond.

        A phase ends with each sum, and wherever shared work meets work that every device repeats. What
        has no gradient and draws no random numbers can go in either.
        """
        tape, sharding = self.tape, self._sharding
        live = ancestors(tape.operations, self.reports)
        learned, of_weights = (
            descendants(live, tape.meta.trained),
            views_of(live, tape.meta.weight_names),
        )
        phase = 0
        is_phase_shared: bool | None = None  # until an operation settles it
        for operation in live:
            is_shared = operation in self._shared
            is_repeated = operation.random or not learned.isdisjoint(operation.outputs)
            is_view_of_weight = not of_weights.keys().isdisjoint(operation.outputs)
            if (is_shared or is_repeated) and not is_view_of_weight:
                if is_phase_shared not in (None, is_shared):
                    phase += 1
                is_phase_shared = is_shared
                if is_shared:
                    sharding.shared.add(phase)
            sharding.phases.update(dict.fromkeys(operation.outputs, phase))
            if not sharding.sums.keys().isdisjoint(operation.outputs):
                phase, is_phase_shared = phase + 1, None
