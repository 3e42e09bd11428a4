"""Cuts a tape into regions, and works out which values need gradients."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from math import prod
from typing import NamedTuple

from piper.errors import CaptureError, StrategyError
from piper.frontends.experts import ExpertLayer, per_expert
from piper.frontends.partition.phases import Phases
from piper.frontends.protocol import Code, OwnRegion, SavesInputs, Segment
from piper.frontends.tape import ORIGIN, Exchanging, Operation, Tape, at_line, free_values
from piper.frontends.util.arrays import is_float
from piper.frontends.util.garbage import rare_collections
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Array, Exchange, KernelInfo, Origin, Region, RegionGraph
from piper.ir.tags import Tags


class _Run(NamedTuple):
    """The operations of one region, or a single exchange."""

    origin: Origin
    tags: Tags
    shared: frozenset[str]
    operations: list[Operation]

    @property
    def exchange(self) -> Exchanging | None:
        payload = self.operations[-1].payload
        return payload if isinstance(payload, Exchanging) else None


def cut(
    tape: Tape,
    reports: Sequence[int],
    state: set[int],
    code: Callable[[int, Segment], Code],
    is_rowwise: Callable[[int, Segment], bool],
    trains: bool,
) -> tuple[RegionGraph, list[int]]:
    """Cuts a tape into the regions that compute `reports`, the loss first.

    It also returns the tape's value behind each feed. `state` are weights that come from the host like
    the batch. Values are renumbered in order of appearance, so that traces of one model at different
    shapes agree. `code` and `is_rowwise` take the number of a part, and one of its segments.
    """
    with rare_collections():
        cutter = _Cutter(tape, reports, state, code, is_rowwise, trains)
        return cutter.trace(), cutter.feeds


class _Cutter:
    """Makes the regions of one tape, in order."""

    def __init__(
        self,
        tape: Tape,
        reports: Sequence[int],
        state: set[int],
        code: Callable[[int, Segment], Code],
        is_rowwise: Callable[[int, Segment], bool],
        trains: bool,
    ) -> None:
        self._tape, self._reports, self._code = tape, reports, code
        self._is_rowwise = is_rowwise
        self._weights = {v: name for v, name in tape.meta.weight_names.items() if v not in state}
        live = ancestors(tape.operations, reports)
        self._phases = Phases(tape, live, views_of(live, self._weights, but=reports))
        self._runs = _runs(tape, live, set(self._weights), reports, self._phases)
        self._needs = [free_values(run.operations) for run in self._runs]
        self._used_later = {value for values in self._needs for value in values} | set(reports)
        self._flows = [set[int]() for _ in self._runs]
        if trains:
            self._flows = gradient_flows(tape, [run.operations for run in self._runs], reports[0])
        self._last_flow = {value: at for at, flow in enumerate(self._flows) for value in flow}
        if trains:
            self._last_flow[reports[0]] = len(self._runs)
        share_of_loss = tape.values[reports[0]] if trains else Array((), "float32", 4)
        self._values, self._numbers = [share_of_loss], dict[int, int]()
        self.feeds: list[int] = []
        self._repeatable: set[int] = set()
        """The results of the gathers and the shifts."""
        self._tried: dict[object, dict[int, Code]] = {}

    def trace(self) -> RegionGraph:
        regions: list[Region] = []
        for position, run in enumerate(self._runs):
            if run.exchange:
                exchanges = (*regions[-1].exchanges, self._exchange(position, run.exchange))
                regions[-1] = replace(regions[-1], exchanges=exchanges)
            else:
                regions.append(self._region(position))
        numbers, varying = self._numbers, self._phases.varying
        return RegionGraph(
            tuple(self._values),
            tuple(regions),
            (0, *(numbers[value] for value in self.feeds)),
            tuple(numbers[value] for value in self._reports),
            {number: varying[value] for value, number in numbers.items() if varying.get(value)},
            frozenset(self._tape.meta.sharding.written_attention),
        )

    def _number(self, value: int) -> int:
        self._values.append(self._tape.values[value])
        self._numbers[value] = len(self._values) - 1
        return self._numbers[value]

    def _exchange(self, position: int, how: Exchanging) -> Exchange:
        [operation] = self._runs[position].operations
        [operand], [result] = operation.inputs, operation.outputs
        if how.op == "max" and operand in self._flows[position]:
            raise StrategyError(
                f"A gradient flows through the maximum{at_line(operation)}, which is taken across a "
                "cut.\nLeave the weights before it whole."
            )
        if how.kind in ("all_gather", "shift"):
            self._repeatable.add(result)
        return Exchange(how.kind, how.axis, self._numbers[operand], self._number(result), how.op)

    def _region(self, position: int) -> Region:
        tape, numbers, run = self._tape, self._numbers, self._runs[position]
        segment, outputs, gradient_outputs = self._segment(position)
        for value in segment.inputs:
            if value not in numbers:
                self.feeds.append(value)
                self._number(value)
        # Only a product needs an input for its gradients, and it has two values with gradients.
        may_save = len(segment.gradient_inputs) + len(segment.gradient_weights) > 1
        regathered = [v for v in segment.inputs if v in self._repeatable and may_save]
        last, piece = run.operations[-1], run.tags.without(*run.origin.tags)
        is_experts = isinstance(last.payload, ExpertLayer)
        return Region(
            tags=run.tags,
            source=next((each.source for each in run.operations if each.source), ""),
            inputs=tuple(numbers[value] for value in segment.inputs),
            outputs=tuple(map(self._number, outputs)),
            weights=tuple(self._weights[value] for value in segment.weights),
            gradient_inputs=tuple(numbers[value] for value in segment.gradient_inputs),
            gradient_outputs=tuple(numbers[value] for value in gradient_outputs),
            gradient_weights=tuple(self._weights[value] for value in segment.gradient_weights),
            part=run.origin.part,
            kernels=self._kernels(run, segment, saves_inputs=bool(regathered)),
            experts=tape.values[last.inputs[1]].size if is_experts else 0,
            shared=run.shared,
            regathered=tuple(numbers[value] for value in regathered),
            occurrence=run.origin.occurrence,
            piece=piece,
            fraction=prod(tape.meta.sharding.fractions[tag, int(at)] for tag, at in piece.items()),
        )

    def _segment(self, position: int) -> tuple[Segment, tuple[int, ...], tuple[int, ...]]:
        """A run's segment, its outputs and those of them that have gradients."""
        operations, flow = self._runs[position].operations, self._flows[position]
        # Whether indices are used before their array may depend on a size being 1, so they come last.
        needs = sorted(self._needs[position], key=self._tape.meta.sharding.feeds.__contains__)
        inputs = tuple(value for value in needs if value not in self._weights)
        held = tuple(value for value in self._needs[position] if value in self._weights)
        outputs = tuple(v for each in operations for v in each.outputs if v in self._used_later)
        passed: dict[int, int] = {}
        """The results of copies, each with its original."""
        for copy in (each for each in operations if each.payload is None):
            passed[copy.outputs[0]] = passed.get(copy.inputs[0], copy.inputs[0])
        gradient_outputs = tuple(v for v in outputs if self._last_flow.get(v, -1) > position)

        def originals(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(passed.get(value, value) for value in values)

        computing = [each for each in operations if each.payload is not None]
        if passed:
            computing = [each.with_fields(inputs=originals(each.inputs)) for each in computing]
        segment = Segment(
            self._tape.values,
            computing,
            inputs,
            held,
            originals(outputs),
            tuple(value for value in inputs if value in flow),
            tuple(value for value in held if value in flow),
            originals(gradient_outputs),
        )
        return segment, outputs, gradient_outputs

    def _kernels(self, run: _Run, segment: Segment, saves_inputs: bool) -> KernelInfo:
        payload, code = run.operations[-1].payload, partial(self._code, run.origin.part)
        if isinstance(payload, ExpertLayer):
            return per_expert(
                segment, code, partial(self._is_rowwise, run.origin.part), self._tried
            )
        kernels = payload.code(segment) if isinstance(payload, OwnRegion) else code(segment)
        if saves_inputs and isinstance(kernels, SavesInputs):
            again = [at for at, value in enumerate(segment.inputs) if value in self._repeatable]
            return kernels.regathering(again)
        return kernels


def views_of(
    operations: Iterable[Operation], weights: Iterable[int], but: Sequence[int] = ()
) -> dict[int, Operation | None]:
    """`weights`, and their views and casts other than `but`, each with what makes it."""
    makers: dict[int, Operation | None] = dict.fromkeys(weights)
    for operation in operations:
        if operation.rearranges and operation.inputs[0] in makers:
            if set(but).isdisjoint(operation.outputs):
                makers.update(dict.fromkeys(operation.outputs, operation))
    return makers


def by_origin(tape: Tape, anchored: Iterable[Operation]) -> list[tuple[Origin, list[Operation]]]:
    """Longest runs with the same part and tags. A layer of experts is a run of its own."""

    def key(operation: Operation) -> tuple[int, Tags, object]:
        own_run = operation if isinstance(operation.payload, ExpertLayer) else None
        return tape.meta.part_of[operation], operation.tags, own_run

    seen, runs = Counter[Origin](), []
    for (part, tags, layer), run in groupby(anchored, key):
        origin = Origin(part, tags, layer is not None, 0)
        if ORIGIN in tags:  # the tape has been rewritten since it was captured
            runs.append((tape.meta.sharding.origins[int(tags[ORIGIN])], list(run)))
        else:
            runs.append((origin._replace(occurrence=seen[origin]), list(run)))
        seen[origin] += 1
    return runs


def _runs(
    tape: Tape,
    operations: list[Operation],
    weights: set[int],
    reports: Sequence[int],
    phases: Phases,
) -> list[_Run]:
    """The runs of `by_origin`, cut again where phases end.

    A view or cast of a weight is left out where it was traced and made again by each run that uses
    it, so that the weight lives where it is really needed.
    """
    of_weights = views_of(operations, weights, but=reports)
    anchored = [each for each in operations if of_weights.keys().isdisjoint(each.outputs)]

    def adopt(operation: Operation, copies: dict[int, int], into: list[Operation]) -> None:
        for value in operation.inputs:
            maker = of_weights.get(value)
            if maker and value not in copies:
                copies.update({output: tape.value(tape.values[output]) for output in maker.outputs})
                adopt(
                    maker.with_fields(outputs=tuple(copies[v] for v in maker.outputs)), copies, into
                )
        into.append(operation.with_fields(inputs=tuple(copies.get(v, v) for v in operation.inputs)))

    runs = []
    for origin, whole in by_origin(tape, anchored):
        for shared, phase in phases.of(whole):
            copies: dict[int, int] = {}
            adopted: list[Operation] = []
            for operation in phase:
                adopt(operation, copies, adopted)
            runs.append(_Run(origin, whole[0].tags.without(ORIGIN), shared, adopted))
    return runs


def gradient_flows(tape: Tape, runs: Sequence[Sequence[Operation]], loss: int) -> list[set[int]]:
    """For each run, the values to which its backward pass gives a gradient."""
    varying = set(tape.meta.trained)
    for operation in (operation for run in runs for operation in run):
        if not varying.isdisjoint(operation.varied):
            varying.update(value for value in operation.outputs if is_float(tape.values[value]))
    if loss not in varying:
        raise CaptureError(
            "The loss does not depend on any weight that the optimizer trains.\n"
            "Give the optimizer this model's parameters, and do not detach the loss."
        )
    useful = {loss}
    flows: list[set[int]] = []
    for run in reversed(runs):
        flows.append(set())
        for operation in reversed(run):
            if not useful.isdisjoint(operation.outputs):
                flows[-1].update(varying.intersection(operation.varied))
                useful.update(varying.intersection(operation.varied))
    return flows[::-1]
