"""A model traced for one shape of microbatch, with what the host computes before and after it."""

import copy
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import torch

from piper.errors import CaptureError
from piper.frontends.batch_axis.counts import with_counts_fed
from piper.frontends.batch_axis.reductions import NO_POOLING, InputSites, Pooling
from piper.frontends.dividing.context import Context, DividedTape
from piper.frontends.dividing.passes import divide
from piper.frontends.partition.host import HostFunction
from piper.frontends.partition.regions import cut, views_of
from piper.frontends.protocol import (
    Code,
    HasOwnStream,
    Part,
    Segment,
    SupportsModelArrays,
    SupportsOptimizerCosts,
    SupportsWholeWeights,
)
from piper.frontends.tape import DeviceFeed, Operation, Tape, ValueReads, descendants, free_values
from piper.frontends.tensor_parallel.attempt import CutRequest
from piper.frontends.tensor_parallel.auto_plan import Choice, choose
from piper.frontends.tensor_parallel.axes import RulesByPart, ShardingRules
from piper.frontends.tensor_parallel.general_rules import rules_of
from piper.frontends.tensor_parallel.within_experts import choose_in_experts
from piper.frontends.util.arrays import dtype_of, is_float
from piper.frontends.util.garbage import rare_collections
from piper.frontends.util.slicing import ancestors
from piper.frontends.util.trees import Tree
from piper.ir.regions import OptimizerCost, ParamPartition, RegionGraph, WholeWeights
from piper.ir.sharding import Cuts, WeightCuts
from piper.ir.tags import Tags

_serial = count()


@dataclass(frozen=True)
class NamedPart:
    """One part of a model, with defaults for the optional members that its frontend lacks."""

    prefix: str
    """Goes before the names of its weights. It is empty unless the model is composed."""
    part: Part

    @cached_property
    def sharding_rules(self) -> ShardingRules | None:
        return rules_of(self.part)

    @property
    def has_own_stream(self) -> bool:
        return isinstance(self.part, HasOwnStream) and self.part.has_own_stream

    def optimizer_costs(self, on_gpu: bool) -> Mapping[str, OptimizerCost]:
        if isinstance(self.part, SupportsOptimizerCosts):
            return self.part.optimizer_costs(on_gpu)
        return {}

    def whole_weights(self, division: ParamPartition) -> Sequence[WholeWeights]:
        if isinstance(self.part, SupportsWholeWeights):
            return self.part.whole_weights(division)
        return ()

    def model_arrays(self) -> Iterable[tuple[str, Any, bool]]:
        return self.part.model_arrays() if isinstance(self.part, SupportsModelArrays) else ()


@dataclass(frozen=True)
class TraceOptions:
    """What a model is traced for: training, or evaluation with or without a loss."""

    code: Callable[[int, Segment], Code]
    is_rowwise: Callable[[int, Segment], bool]
    """Whether a part's segment can be shown to treat each row on its own."""
    has_loss: bool = True
    state: tuple[str, ...] | None = None
    """For evaluation: the weights that training changes, which therefore come from the host."""


class Specialization:
    """A model traced for one shape of microbatch.

    State that the forward pass changes, such as batch statistics, stays on the host. Devices report what
    they observed, and the host folds that in microbatch by microbatch, as a plain loop would.
    """

    @staticmethod
    def of(
        parts: Sequence[NamedPart],
        batch: Tree,
        split: Sequence[bool],
        trace_options: TraceOptions,
        reads: ValueReads | None = None,
    ) -> "Specialization":
        """Traces the parts on a microbatch. `split` says which of its arrays are split."""
        tape = Tape()
        tape.meta.reads = reads
        result = _trace(tape, parts, batch)
        if trace_options.has_loss:
            _check_loss(tape, result)
        elif not result.leaves:
            raise CaptureError("outputs= returned no array.")
        if trace_options.state is not None:
            tape.meta.changes.clear()
        return Specialization(
            tape,
            result,
            [v for v, at in tape.meta.batch_leaves.items() if split[at]],
            trace_options,
        )

    def __init__(
        self,
        traced: Tape,
        result: Tree,
        split: Collection[int],
        trace_options: TraceOptions,
        pooling: Pooling = NO_POOLING,
    ) -> None:
        self.serial = next(_serial)
        self._trace_options = trace_options
        self._code, self.has_loss = trace_options.code, trace_options.has_loss
        self.traced, self.split, self.pooling = traced, split, pooling
        self.size_arrays = frozenset(traced.meta.reads.read if traced.meta.reads else ())
        """The batch's arrays for whose present values alone the trace holds."""
        tape, self.counts = with_counts_fed(traced, pooling)
        self._tape = tape
        self.result = result
        """The function's result, the loss first, with values of the tape for leaves."""
        self.result_shapes = [tape.values[value].shape for value in self.result.leaves]
        self.values, self.weights = tape.values, tape.meta.weights
        self.leaves = tape.meta.batch_leaves
        """For each value that is an array of the batch: its position among the batch's leaves."""
        self.names = tape.meta.weight_names
        """The name of each value that is a weight."""
        self.keys = tape.meta.key_parts
        """For each value that is a random key: the part that asked for it."""
        places = InputSites(traced)
        self.metrics = {
            position: [(places.value(place), reduction) for place, reduction in sources]
            for position, sources in pooling.metrics
        }
        """For each result that the host computes: the reported values that it follows from."""
        self._functions: dict[tuple[int, ...], HostFunction] = {}
        on_host = trace_options.state or tape.meta.changes
        self.state = {
            value: name for value, name in tape.meta.weight_names.items() if name in on_host
        }
        stateful = descendants(tape.operations, self.state)
        self.reads_state = bool(tape.meta.changes) and not stateful.isdisjoint(self.result.leaves)
        """Whether each microbatch would need the state that the one before it left."""
        observed = self._plan_folds(set() if self.reads_state else stateful)

        sources = (value for own in self.metrics.values() for value, _ in own)
        self.reported = list(dict.fromkeys([*self.result.leaves, *observed, *sources]))
        """The tape's value behind each of the trace's reports."""
        self._reports = [self._produced(value) for value in self.reported]
        self.device_feeds: Mapping[int, DeviceFeed] = {}
        """The feeds that the rewrites for shared work have added, by the tape's values."""
        self.by_rank: dict[int, DeviceFeed] = {}
        """The same, by the trace's numbers."""
        self.warnings: Sequence[str] = ()
        live = ancestors(tape.operations, self._reports)
        self.random = next((operation for operation in live if operation.random), None)
        self.uses_key = not self.keys.keys().isdisjoint(free_values(live))
        self.float_types = {
            array.dtype
            for operation in live
            for array in (tape.values[value] for value in operation.outputs)
            if is_float(array)
        }

    @cached_property
    def _regions(self) -> tuple[RegionGraph, list[int]]:
        return self._cut(self._tape, self._reports)

    @property
    def trace(self) -> RegionGraph:
        return self._regions[0]

    @property
    def fed(self) -> list[int]:
        """The tape's value behind each of the trace's feeds but the first."""
        return self._regions[1]

    def _cut(self, tape: Tape, reports: Sequence[int]) -> tuple[RegionGraph, list[int]]:
        is_rowwise = self._trace_options.is_rowwise
        return cut(tape, reports, set(self.state), self._code, is_rowwise, self._trains)

    @property
    def _trains(self) -> bool:
        return self._trace_options.state is None

    def pooled(self, pooling: Pooling) -> "Specialization":
        """The same trace with the whole batch's counts fed, and its metrics' sources reported."""
        return Specialization(self.traced, self.result, self.split, self._trace_options, pooling)

    def choose_cuts(
        self, rules_by_part: RulesByPart, before: WeightCuts, request: CutRequest
    ) -> Choice:
        """`before`, with the cuts of matrices and of experts that `request` adds."""
        experts = {name for each in self.trace.regions if each.experts for name in each.weights}
        cuts = choose_in_experts(self._tape, self._reports, rules_by_part, before, request)
        return choose(self._tape, self._reports, rules_by_part, cuts, request.without(experts))

    def under(
        self,
        cuts: Cuts,
        parts: Sequence[NamedPart],
        arrays: Callable[[], Mapping[str, torch.Tensor]],
    ) -> "Specialization":
        """The same trace with the regions that one device runs, once `cuts` have divided them.

        `arrays` gives the model's own, of which its masks may be needed.
        """
        frontends = [named.part for named in parts]
        context = Context(frontends, self.split, set(self.state), self._trains, self._code, arrays)
        with rare_collections():
            local = divide(DividedTape(self._tape, self._reports), cuts, context)
        specialization, meta = copy.copy(self), local.tape.meta
        specialization.serial, specialization.warnings = next(_serial), local.warnings
        specialization.values, specialization.leaves = local.tape.values, meta.batch_leaves
        specialization.device_feeds = feeds = meta.sharding.feeds
        specialization._regions = self._cut(local.tape, local.reports)
        numbers = zip(specialization.fed, specialization.trace.feeds[1:], strict=True)
        specialization.by_rank = {
            number: feeds[value] for value, number in numbers if value in feeds
        }
        return specialization

    def compute(
        self, value: int, given: Mapping[int, torch.Tensor], others: Callable[[int], torch.Tensor]
    ) -> torch.Tensor:
        """Computes a value of the tape on the host. `others` reads any operand that is not `given`."""
        key, known_early = (value, *given), self.traced.meta.known_early
        if key not in self._functions:
            operations, at_hand = self.traced.operations, set(given)
            if value in known_early:  # so of any later value, it can use only the shape
                templates = {each.inputs[at] for each in operations for at in each.templates}
                at_hand |= templates - known_early
            self._functions[key] = HostFunction(
                self.traced, ancestors(operations, [value], at_hand), [value], self._code
            )

        def read(operand: int) -> torch.Tensor:
            array = self.values[operand]
            if operand in given:
                exact = given[operand] if is_float(array) else given[operand].double().round()
                return exact.to(dtype_of(array))
            if operand in known_early:
                return others(operand)
            return torch.zeros(array.shape, dtype=dtype_of(array))  # only its shape is used

        return self._functions[key](read)[0]

    def outline(self) -> Hashable:
        """A value that is equal for traces that compute the same, on the devices and on the host."""
        regions = tuple(
            (region.tags, region.inputs, region.outputs, region.weights, region.kernels.key)
            for region in self.trace.regions
        )
        counted = [count.value for count in self.counts.values()]
        counting = ancestors(self.traced.operations, counted)
        on_host = [HostFunction(self.traced, counting, counted, self._code)]
        on_host += (function for function, _ in self.folds)
        return regions, tuple(function.key for function in on_host), self.result.structure

    def label(self, position: int) -> str:
        """The name of one of the results, for a message."""
        name = self.result.names[position]
        return f"aux{name[1:]}" if self.has_loss else name or "of outputs="

    def _plan_folds(self, stateful: set[int]) -> list[int]:
        """Sets `folds`, the host's share of changing the state, and returns the values that those need."""
        tape = self._tape
        self.changes = dict(tape.meta.changes)
        self.folds: list[tuple[HostFunction, list[int]]] = []
        needed = ancestors(tape.operations, self.changes.values())
        folding = [operation for operation in needed if not stateful.isdisjoint(operation.inputs)]
        for part in sorted({tape.meta.part_of[operation] for operation in folding}):
            operations = [
                operation for operation in folding if tape.meta.part_of[operation] == part
            ]
            made = {value for operation in operations for value in operation.outputs}
            outputs = [value for value in self.changes.values() if value in made]
            self.folds.append((HostFunction(tape, operations, outputs, self._code), outputs))
        folded = {value for _, outputs in self.folds for value in outputs} | set(self.state)
        wanted = [*free_values(folding), *self.changes.values()]
        return [value for value in wanted if value not in folded]

    def _produced(self, value: int) -> int:
        """`value`, or a copy at the end of the tape if no operation makes it."""
        tape = self._tape
        if any(value in operation.outputs for operation in reversed(tape.operations)):
            return value
        return _copy(tape, value, tape.operations)


def _copy(tape: Tape, value: int, after: Sequence[Operation]) -> int:
    twin = tape.value(tape.values[value])
    tape.add(Operation.copy(value, twin, after[-1].tags if after else Tags()))
    return twin


def _trace(tape: Tape, parts: Sequence[NamedPart], batch: Tree) -> Tree:
    result: Tree | None = None
    for index, named in enumerate(parts):
        tape.meta.part, tape.meta.prefix, start = index, named.prefix, len(tape.operations)
        result = named.part.trace(tape, batch, result)
        if index + 1 < len(parts):
            _check_crossing(tape, result, named, parts[index + 1])
            result = _without_weights(tape, result, tape.operations[start:])
        if named.prefix:
            _tag_part(tape, start, index)
    assert result is not None
    return result


def _check_crossing(tape: Tape, result: Tree, sender: NamedPart, receiver: NamedPart) -> None:
    if type(sender.part) is type(receiver.part):
        return
    learned = descendants(tape.operations, tape.meta.trained)
    for name, value in zip(result.names, result.leaves, strict=True):
        if value in learned and tape.values[value].dtype.startswith("complex"):
            raise CaptureError(
                f"The part {sender.prefix[:-1]} passes {name or 'its result'} on to "
                f"{receiver.prefix[:-1]} as {tape.values[value].dtype}, and frameworks disagree on "
                "whether a complex gradient is conjugated.\n"
                "Pass its real and imaginary parts as two arrays."
            )


def _without_weights(tape: Tape, result: Tree, operations: Sequence[Operation]) -> Tree:
    """Copies the results that are weights or views of them, which only their own part can hold."""
    weights = (
        value for value, name in tape.meta.weight_names.items() if name not in tape.meta.changes
    )
    held = views_of(operations, weights)
    return result.holding(_copy(tape, v, operations) if v in held else v for v in result.leaves)


def _tag_part(tape: Tape, start: int, index: int) -> None:
    """Adds PART, and lets every other tag count on from where the parts before left it."""
    counts: dict[str, int] = {}
    for operation in tape.operations[:start]:
        for tag, value in operation.tags.items():
            counts[tag] = max(counts.get(tag, 0), int(value) + 1)
    for position, operation in enumerate(tape.operations[start:], start):
        tags = {tag: int(value) + counts.get(tag, 0) for tag, value in operation.tags.items()}
        tape.operations[position] = replace(operation, tags=Tags({"PART": index, **tags}))
        tape.meta.part_of[tape.operations[position]] = index


class _Placeholder(int):
    """Stands for an array where only the structure around it matters."""


def _check_loss(tape: Tape, result: Tree) -> None:
    returned: Any = result.build(map(_Placeholder, result.leaves))
    loss = returned[0] if isinstance(returned, tuple | list) and len(returned) == 2 else returned
    if not isinstance(loss, _Placeholder):
        raise CaptureError(
            f"The loss function returned {type(loss).__name__}.\n"
            "Return a scalar array, or (scalar, aux)."
        )
    array = tape.values[loss]
    if array.size != 1 or not is_float(array):
        raise CaptureError(
            f"The loss is {array}, not a floating-point scalar.\nReduce it, for example to its mean."
        )
