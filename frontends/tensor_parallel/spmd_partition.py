"""Rewrites a tape as what one device of a tensor-parallel group computes.

Every device of the group runs the same tape. They differ in their weights, and in the vectors of
indices that tell each which part of an axis is its own.
"""

import functools
from collections.abc import Sequence

import torch

from piper.frontends.tape import Exchanging, Operation, Tape
from piper.frontends.tensor_parallel.axes import RulesByPart
from piper.frontends.tensor_parallel.gathering import Gathering
from piper.frontends.tensor_parallel.general_rules import GeneralRules
from piper.frontends.tensor_parallel.propagation import Blocked, CutPropagation
from piper.frontends.tensor_parallel.sharded_op import ShardedOp
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Cut, WeightCuts


class SpmdPartition:
    """The tape of one device in a tensor-parallel group, with local shapes and the sums that it needs."""

    def __init__(
        self, tape: Tape, reports: Sequence[int], rules_by_part: RulesByPart, cuts: WeightCuts
    ) -> None:
        self.tape, self._rules_by_part, self._ways = tape.scratch(), rules_by_part, cuts.ways
        self._propagation = propagation = CutPropagation(
            self.tape, rules_by_part, cuts.ways, cuts.weights
        )
        try:
            propagation.run(ancestors(tape.operations, reports), reports)
            if uneven := propagation.uneven():
                raise uneven[0]
        except Blocked as blocked:
            repair = "That is at this shape of microbatch: try larger ones."
            if blocked.at_result:
                repair = "Return a value computed from it, such as a loss, or leave it out of shard_tensor."
            raise blocked.refusal(repair) from None

        tape = self.tape
        self._axis = cuts.axis
        self._vectors: dict[tuple[int, ...], int] = {}
        self._renamed: dict[int, int] = {}
        for value, name in tape.meta.weight_names.items():
            if name in cuts.weights:
                tape.meta.sharding.cut_weights[value] = cuts.axis
                tape.meta.sharding.ways[cuts.axis] = cuts.ways
        for value, cut in propagation.cuts.items():
            tape.values[value] = cut.local(tape.values[value], cuts.ways)
        tape.operations = []
        for step in propagation.steps:
            if isinstance(step, ShardedOp):
                self._add_share(step)
            elif isinstance(step, Gathering):
                self._add_gather(step)
            else:
                self._add(step)
        renamed = (propagation.renamed.get(value, value) for value in reports)
        self.reports = [self._renamed.get(value, value) for value in renamed]

    def _add(self, operation: Operation) -> None:
        self.tape.meta.part = self.tape.meta.part_of[operation]
        self.tape.add(
            operation.with_fields(inputs=tuple(self._renamed.get(v, v) for v in operation.inputs))
        )

    def _held(self, cut: Cut) -> int:
        """The value for the vector of indices that a device holds under `cut`."""
        if cut.sections not in self._vectors:
            size, ranks = sum(cut.sections), range(self._ways)
            if size < self._ways:  # heads of keys, each of which serves several devices
                table = torch.tensor([[rank * size // self._ways] for rank in ranks])
            else:
                table = torch.tensor([cut.held(rank, self._ways) for rank in ranks])
            self._vectors[cut.sections] = self.tape.indices(table, self._axis)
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
            self.tape.add(view.with_fields(inputs=(value,), outputs=(output,), tags=user.tags))
            value = output
        return value

    def _add_gather(self, step: Gathering) -> None:
        """Adds a gather, as the sum of the devices' parts, each in its place among zeros."""
        tape, [value], [result] = self.tape, step.inputs, step.outputs
        tape.meta.part, cut = tape.meta.part_of[step.user], self._propagation.cuts[value]
        rules = self._rules_by_part(tape.meta.part)
        assert isinstance(rules, GeneralRules)
        term = rules.arrays(step.user, tape).put(
            self._renamed.get(value, value), cut.axis, self._held(cut), sum(cut.sections)
        )
        self._renamed[result] = tape.exchange(step.user, term, Exchanging("all_reduce", self._axis))

    def _add_share(self, step: ShardedOp) -> None:
        """Adds one device's share of a sharded operation."""
        tape, operation = self.tape, step.operation
        tape.meta.part = tape.meta.part_of[operation]
        rules = self._rules_by_part(tape.meta.part)
        inputs = [self._entering(v, operation) for v in operation.inputs]
        for position, cut in step.taken.items():
            assert rules
            inputs[position] = rules.take(
                operation, tape, inputs[position], cut.axis, self._held(cut)
            )
        operation = operation.with_fields(inputs=tuple(inputs))
        if rules and operation.payload is not None:
            held = functools.partial(self._held, step.cut)
            results = rules.localise(operation, tape, self._ways, step.label, held)
        else:
            tape.add(operation)
            results = operation.outputs
        if step.reduces:
            how = Exchanging("all_reduce", self._axis, step.reduces)
            results = [tape.exchange(operation, value, how) for value in results]
        self._renamed.update(zip(operation.outputs, results, strict=True))
