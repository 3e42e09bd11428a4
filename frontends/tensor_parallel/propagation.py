"""Follows the cuts of weights through a tape, operation by operation."""

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from piper.errors import StrategyError
from piper.frontends.tape import Exchanging, Operation, Tape, at_line
from piper.frontends.tensor_parallel.axes import Axes, RulesByPart
from piper.frontends.tensor_parallel.fused_heads import slice_first
from piper.frontends.tensor_parallel.gathering import Gatherer, Gathering
from piper.frontends.tensor_parallel.general_rules import GeneralRules
from piper.frontends.tensor_parallel.sections import bounds_of
from piper.frontends.tensor_parallel.sharded_op import ShardedOp, Stuck, shard, traced_back
from piper.frontends.util.slicing import ancestors
from piper.ir.sharding import Cut
from piper.util import printing


@dataclass
class Blocked(Exception):
    """Raised where a cut cannot pass. `weights` are those whose cuts it comes from."""

    weights: frozenset[str]
    problem: str
    bounds: Mapping[str, set[int]] = field(default_factory=dict)
    """If cutting weights in more sections may help: where those begin."""
    reduces: bool = False
    """Whether it would have ended in a sum or a choice over the cut axis, as a router's does."""
    in_statistic: bool = False
    """Whether that is a sum and no matmul, as in a norm."""
    lacks_heads: bool = False
    """Whether it is at an attention with fewer heads than devices."""
    is_uneven: bool = False
    """Whether it would pass, if only an axis divided among the devices."""
    at_result: bool = False
    """Whether it is at what the model's function returns."""

    @property
    def reason(self) -> str:
        """A sentence that says where the cut is blocked."""
        return f"The cut of {printing.some(sorted(self.weights))} {self.problem}."

    def refusal(self, repair: str) -> StrategyError:
        """The error for the user, which ends in `repair` unless an axis does not divide."""
        if self.is_uneven:
            repair = "Choose a number of ways that divides the heads and the MLP's width."
        return StrategyError(f"{self.reason}\n{repair}")


def cannot_pass(operation: Operation) -> str:
    """The `problem` of a cut that is blocked there."""
    return f"cannot pass through {operation.name}{at_line(operation)}"


class CutPropagation:
    """Follows the cuts of weights through a tape, and notes each operation that they shard.

    Shapes stay those of the whole arrays. `tape` is a scratch copy, which gains values.
    """

    def __init__(
        self, tape: Tape, rules_by_part: RulesByPart, ways: int, cuts: Mapping[str, Cut]
    ) -> None:
        self.tape, self._rules_by_part, self.ways = tape, rules_by_part, ways
        names = tape.meta.weight_names
        self.cuts = {value: cuts[name] for value, name in names.items() if name in cuts}
        self.origins = {value: frozenset([names[value]]) for value in self.cuts}
        """For each cut value: the weights that its cut comes from."""
        self.steps: list[ShardedOp | Gathering | Operation] = []
        self.views: dict[int, Operation] = {}
        """For each value that only rearranges another: the operation that makes it."""
        self.renamed: dict[int, int] = {}
        """For each result of an operation that was written as simpler ones: the value in its place."""
        self.may_gather = True
        self._makers: dict[int, ShardedOp] = {}
        self._gatherer = Gatherer(tape, ways, self.cuts, self.origins, self.views)
        self.of_weights = self._gatherer.of_weights
        self.sizes = {name: tape.values[value].size for value, name in names.items()}

    def fork(self) -> Self:
        """A copy that goes on from the same operation, and leaves this one as it is."""
        twin = copy.copy(self)
        twin._gatherer = copy.copy(self._gatherer)
        # Each record is copied once, by its identity, as the gatherer reads the same ones.
        copies: dict[int, object] = {id(self.tape): self.tape.scratch()}
        for fields in (vars(twin), vars(twin._gatherer)):
            for name, record in fields.items():
                if isinstance(record, dict | list | set) and id(record) not in copies:
                    copies[id(record)] = copy.copy(record)
                fields[name] = copies.get(id(record), record)
        return twin

    def run(self, operations: Sequence[Operation], whole: Sequence[int]) -> None:
        """Visits the operations in order. `whole` are values that must not be cut."""
        for operation in operations:
            self.visit(operation)
        results = [self.renamed.get(value, value) for value in whole]
        for value in results:
            if value in self.cuts:
                problem = "reaches a result, or state, that must be whole"
                raise Blocked(self.origins[value], problem, at_result=True)
        self.steps = ancestors(self.steps, results)

    @property
    def weight_cuts(self) -> dict[str, Cut]:
        names = self.tape.meta.weight_names
        return {names[value]: cut for value, cut in self.cuts.items() if value in names}

    def uneven(self) -> list[Blocked]:
        """The cuts that have passed so far, but only would if an axis divided among the devices."""
        return [
            Blocked(
                self._weights_behind(step.inputs),
                f"meets an axis of {size} in {step.operation.name}{at_line(step.operation)}, which "
                f"does not divide among {self.ways} devices",
                is_uneven=True,
            )
            for step in self.steps
            if isinstance(step, ShardedOp) and (size := step.uneven_size(self.ways))
        ]

    def before(self, operation: Operation, axes: Axes) -> None:
        """Called before each operation, so that a subclass can cut more weights."""

    def may_reduce(self, operation: Operation, axes: Axes, weights: frozenset[str]) -> bool:
        """Whether the cuts of `weights` may end here, in a sum or a maximum over the devices."""
        return True

    def axes(self, operation: Operation) -> Axes | None:
        values, inputs = self.tape.values, operation.inputs
        if isinstance(operation.payload, Exchanging):  # of another degree
            return None
        if operation.payload is None:
            return Axes.elementwise([values[inputs[0]]], values[operation.outputs[0]])
        rules = self._rules_by_part(self.tape.meta.part_of[operation])
        axes = rules.axes(operation, values) if rules else None
        if axes or not isinstance(rules, GeneralRules):
            return axes
        may_be_matmul = len(inputs) == 2 and len(self.of_weights.intersection(inputs)) == 1
        if may_be_matmul or any(value in self.cuts for value in inputs):
            return rules.described_axes(operation, values)
        return None

    def visit(self, operation: Operation) -> None:
        """Passes the cuts of an operation's inputs on to its outputs, or raises `Blocked`."""
        if not self.renamed.keys().isdisjoint(operation.inputs):
            operation = self._with_inputs(operation, self.renamed)
        if operation.rearranges:
            self.views[operation.outputs[0]] = operation
        self._gatherer.note_operation(operation)
        axes = self.axes(operation)
        if axes and axes.kind == "wrapper":
            self._spell_out(operation)
            return
        if axes:
            self.before(operation, axes)
        cut_inputs = {
            position: value
            for position, value in enumerate(operation.inputs)
            if value in self.cuts and not (axes and axes.inputs[position] is None)
        }
        if not cut_inputs:
            self.steps.append(operation)
            return
        try:
            if axes is None:
                raise Stuck(list(cut_inputs.values()))
            self._pass(operation, axes, cut_inputs)
        except Stuck as stuck:
            if not self._gather(operation, stuck.values):
                raise self._blocked(operation, stuck) from None

    def _pass(self, operation: Operation, axes: Axes, cut_inputs: Mapping[int, int]) -> None:
        """Adds the operation for the cuts of these inputs, which go by position."""
        positions = sorted(cut_inputs, key=lambda at: -self._importance(cut_inputs[at]))
        cuts, given = {at: self.cuts[cut_inputs[at]] for at in positions}, [*cut_inputs.values()]
        if any((axes.inputs[at] or ())[cut.axis] in axes.spelled_out for at, cut in cuts.items()):
            try:
                self._spell_out(operation)
            except Blocked as within:  # the user knows a norm, and not the sum within it
                raise replace(within, problem=cannot_pass(operation)) from None
            return
        if axes.parts and self._slice_first(operation, axes):
            return
        step, rules = shard(operation, axes, cuts, self.tape.values), self._general_rules(operation)
        if rules and not rules.can_localise(step, self.tape.values, self.ways):
            raise Stuck(given)
        if step.reduces == "max" and self.of_weights.issuperset(given):
            raise Stuck(given)  # a maximum across devices has no gradient
        weights = self._weights_behind(given)
        if step.reduces and not self.may_reduce(operation, axes, weights):
            in_statistic = step.reduces == "sum" and axes.kind == "plain"
            blocked = self._blocked(operation, Stuck(given))
            raise replace(blocked, reduces=True, in_statistic=in_statistic)
        if step.uneven_size(self.ways) and self._gather(operation, given):
            return
        self._gatherer.note_shares(step)
        for output, cut in zip(operation.outputs, step.results, strict=False):
            self.cuts[output], self.origins[output], self._makers[output] = cut, weights, step
        self.steps.append(step)

    def _blocked(self, operation: Operation, stuck: Stuck) -> Blocked:
        names, new_bounds = self.tape.meta.weight_names, {}
        if stuck.bounds:
            steps = [step for step in self.steps if isinstance(step, ShardedOp)]
            bounds = traced_back(stuck.bounds, steps, self.tape.values)
            for weight in bounds.keys() & names.keys():
                if new := bounds[weight].difference(bounds_of(self.cuts[weight])):
                    new_bounds[names[weight]] = new
        heads = min(math.prod(self.tape.values[value].shape[-3:-2]) for value in stuck.values)
        return Blocked(
            self._weights_behind(stuck.values),
            cannot_pass(operation),
            new_bounds,
            reduces=operation.role == "choice",
            lacks_heads=operation.role == "attention" and heads < self.ways,
        )

    def _weights_behind(self, values: Iterable[int]) -> frozenset[str]:
        return frozenset[str]().union(*(self.origins.get(value, ()) for value in values))

    def _importance(self, value: int) -> float:
        """The number of elements of weights that stay whole if the value's cut is given up."""
        elements = sum(self.sizes[name] for name in self.origins[value])
        return elements * float(self._gatherer.shares[value])

    def _general_rules(self, operation: Operation) -> GeneralRules | None:
        rules = self._rules_by_part(self.tape.meta.part_of[operation])
        return rules if isinstance(rules, GeneralRules) else None

    def _with_inputs(self, operation: Operation, others: Mapping[int, int]) -> Operation:
        changed = operation.with_fields(inputs=tuple(others.get(v, v) for v in operation.inputs))
        self.tape.meta.part_of[changed] = self.tape.meta.part_of[operation]
        return changed

    def _gather(self, operation: Operation, values: Sequence[int]) -> bool:
        """Visits the operation with these inputs made whole, if that is allowed, and says so."""
        can_gather = self._general_rules(operation) and operation.payload is not None
        if not (can_gather and self.may_gather and self._gatherer.allows(values)):
            return False
        whole = {}
        for value in values:
            whole[value], steps = self._gatherer.gather(value, operation)
            for step in steps:
                if isinstance(step, Gathering):
                    self.steps.append(step)
                else:
                    self.visit(step)
        self.visit(self._with_inputs(operation, whole))
        return True

    def _slice_first(self, operation: Operation, axes: Axes) -> bool:
        """Visits a slice of heads that do not divide as a slice of columns, if it is one, and says so."""
        tape, rules = self.tape, self._general_rules(operation)
        cut = self.cuts.get(operation.inputs[0])
        if not (rules and cut and any(size % self.ways for size in cut.sections)):
            return False
        if (axes.inputs[0] or ())[cut.axis] != "sliced" or "sliced" not in axes.outputs[0]:
            return False
        tape.meta.part, tape.operations = tape.meta.part_of[operation], []
        results = slice_first(operation, axes, self._makers, rules, tape)
        if results:
            self._replace(operation, results)
        return bool(results)

    def _spell_out(self, operation: Operation) -> None:
        tape = self.tape
        tape.meta.part, tape.operations = tape.meta.part_of[operation], []
        rules = self._rules_by_part(tape.meta.part)
        assert rules
        self._replace(operation, rules.spell_out(operation, tape))

    def _replace(self, operation: Operation, results: Sequence[int]) -> None:
        """Visits the operations that were just written in its place."""
        for simpler in self.tape.operations:
            self.visit(simpler)
        for old, new in zip(operation.outputs, results, strict=True):
            self.renamed[old] = self.renamed.get(new, new)

    def behind(self, value: int) -> tuple[int, list[Operation]]:
        """What `value` is a view or a cast of, and the operations in between, first to last."""
        chain: list[Operation] = []
        while value in self.views:
            chain.insert(0, self.views[value])
            value = chain[0].inputs[0]
        return value, chain
