"""Cuts a tape into regions, and works out which values need gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from piper.errors import CaptureError, StrategyError
from piper.frontends.experts import ExpertLayer, per_expert
from piper.frontends.protocol import Code, Segment
from piper.frontends.tape import Operation, Tape, at_line, free_values
from piper.frontends.util.arrays import is_float
from piper.frontends.util.slicing import ancestors
from piper.ir.regions import Array, Region, RegionGraph
from piper.ir.tags import Tags


def cut(
    tape: Tape,
    reports: Sequence[int],
    state: set[int],
    code: Callable[[int, Segment], Code],
    trains: bool,
) -> tuple[RegionGraph, list[int]]:
    """Cuts a tape into the regions that compute `reports`, the loss first.

    It also returns the tape's value behind each feed. `state` are weights that come from the host like
    the batch. Values are renumbered in order of appearance, so that traces of one model at different
    shapes agree.
    """
    weights = {value: name for value, name in tape.meta.weight_names.items() if value not in state}
    runs = _runs(tape, ancestors(tape.operations, reports), set(weights), reports)
    needs = [free_values(operations) for _, _, operations in runs]
    used_later = {value for values in needs for value in values} | set(reports)
    flows = [set[int]() for _ in runs]
    if trains:
        flows = _gradient_flows(tape, [operations for _, _, operations in runs], reports[0])
    last_flow = {value: position for position, flow in enumerate(flows) for value in flow}
    if trains:
        last_flow[reports[0]] = len(runs)

    numbers: dict[int, int] = {}
    share_of_loss = tape.values[reports[0]] if trains else Array((), "float32", 4)
    values = [share_of_loss]
    feeds: list[int] = []

    def number(value: int) -> int:
        values.append(tape.values[value])
        numbers[value] = len(values) - 1
        return numbers[value]

    regions, tried = [], dict[object, dict[int, Code]]()
    for position, (part, tags, operations) in enumerate(runs):
        inputs = tuple(value for value in needs[position] if value not in weights)
        held = tuple(value for value in needs[position] if value in weights)
        for value in inputs:
            if value not in numbers:
                feeds.append(value)
                number(value)
        outputs = tuple(v for operation in operations for v in operation.outputs if v in used_later)
        passed = {op.outputs[0]: op.inputs[0] for op in operations if op.payload is None}
        gradient_outputs = tuple(value for value in outputs if last_flow.get(value, -1) > position)
        segment = Segment(
            tape.values,
            [operation for operation in operations if operation.payload is not None],
            inputs,
            held,
            tuple(passed.get(value, value) for value in outputs),
            tuple(value for value in inputs if value in flows[position]),
            tuple(value for value in held if value in flows[position]),
            tuple(passed.get(value, value) for value in gradient_outputs),
        )
        last = operations[-1]
        routed = isinstance(last.payload, ExpertLayer)
        sharding = tape.meta.sharding
        shared = sharding.phases.get(last.outputs[0]) in sharding.shared
        if any(sharding.sums.get(value) == "max" for value in gradient_outputs):
            raise StrategyError(
                f"A gradient flows through the maximum{at_line(last)}, which is taken across a cut.\n"
                "Leave the weights before it whole."
            )
        kernels = per_expert(segment, partial(code, part), tried) if routed else code(part, segment)
        region = Region(
            tags=tags,
            source=next((operation.source for operation in operations if operation.source), ""),
            inputs=tuple(numbers[value] for value in inputs),
            outputs=tuple(map(number, outputs)),
            weights=tuple(weights[value] for value in held),
            gradient_inputs=tuple(numbers[value] for value in segment.gradient_inputs),
            gradient_outputs=tuple(numbers[value] for value in gradient_outputs),
            gradient_weights=tuple(weights[value] for value in segment.gradient_weights),
            part=part,
            kernels=kernels,
            experts=tape.values[last.inputs[1]].size if routed else 0,
            shared=shared,
            combined=tuple((numbers[v], sharding.sums[v]) for v in outputs if v in sharding.sums),
            partial_gradients=tuple(
                numbers[v] for v in segment.gradient_inputs if shared and v not in sharding.cut
            ),
        )
        regions.append(region)
    fed = (0, *(numbers[value] for value in feeds))
    reported = tuple(numbers[value] for value in reports)
    return RegionGraph(tuple(values), tuple(regions), fed, reported), feeds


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


def _runs(
    tape: Tape, operations: list[Operation], weights: set[int], reports: Sequence[int]
) -> list[tuple[int, Tags, list[Operation]]]:
    """Longest runs with the same part and tags. A layer of experts is a run of its own.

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
                adopt(replace(maker, outputs=tuple(copies[v] for v in maker.outputs)), copies, into)
        into.append(replace(operation, inputs=tuple(copies.get(v, v) for v in operation.inputs)))

    phases = tape.meta.sharding.phases

    def key(operation: Operation) -> tuple[int, Tags, object]:
        own_run = operation if isinstance(operation.payload, ExpertLayer) else None
        phase = phases.get(operation.outputs[0])
        return tape.meta.part_of[operation], operation.tags, (own_run, phase)

    runs = []
    for (part, tags, _), run in groupby(anchored, key):
        copies: dict[int, int] = {}
        adopted: list[Operation] = []
        for operation in run:
            adopt(operation, copies, adopted)
        runs.append((part, tags, adopted))
    return runs


def _gradient_flows(tape: Tape, runs: Sequence[Sequence[Operation]], loss: int) -> list[set[int]]:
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
