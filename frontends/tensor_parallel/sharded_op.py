"""What the cuts of one operation's inputs make of its other inputs and of its outputs."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

from piper.frontends.tape import Operation
from piper.frontends.tensor_parallel.axes import Axes, Labels, reshaped
from piper.frontends.tensor_parallel.sections import Bounds, bounds_of, scaled, span, with_bounds
from piper.ir.regions import Array
from piper.ir.sharding import Cut


@dataclass(frozen=True)
class ShardedOp:
    """An operation that each device does a share of."""

    operation: Operation
    axes: Axes
    label: Hashable
    given: Mapping[int, Cut]
    """By position: the cuts of its inputs."""
    results: Sequence[Cut] = ()
    """The cuts of its outputs. There are none if it `reduces`."""
    taken: Mapping[int, Cut] = field(default_factory=dict)
    """By position: whole inputs of which each device takes its own part."""
    reduces: str | None = None

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.operation.inputs

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.operation.outputs

    @property
    def cut(self) -> Cut:
        """The cut of the input that leads."""
        return next(iter(self.given.values()))

    @property
    def is_join(self) -> bool:
        return self.label in self.axes.joins

    def uneven_size(self, ways: int) -> int | None:
        """The size of one of its sections that does not divide among the devices, if there is any."""
        taken = list(self.taken.values())
        if self.operation.role == "attention":  # several devices may take the same head of keys
            taken = [cut for cut in taken if len(cut.sections) > 1 or ways % cut.sections[0]]
        cuts = (*self.given.values(), *self.results, *taken)
        return next((size for cut in cuts for size in cut.sections if size % ways), None)


@dataclass
class Stuck(Exception):
    """Raised where the cuts of `values` cannot pass through an operation."""

    values: Sequence[int]
    bounds: Bounds = field(default_factory=dict)
    """The sections with which they might."""


def shard(
    operation: Operation, axes: Axes, cuts: Mapping[int, Cut], values: Sequence[Array]
) -> ShardedOp:
    """The operation for the `cuts` of its inputs, which go by position. The first of them leads.

    Raises:
        Stuck: If they do not pass. Where they disagree, it blames those that differ from the first.
    """
    lead, cut = next(iter(cuts.items()))
    if axes.kind == "reshape":
        old, new = (values[each[0]].shape for each in (operation.inputs, operation.outputs))
        if result := reshaped(cut, old, new):
            return ShardedOp(operation, axes, None, cuts, [result])
        raise Stuck(operation.inputs[:1])
    labels = {at: (axes.inputs[at] or ())[own.axis] for at, own in cuts.items()}
    label = labels[lead]
    unlabelled = [at for at in cuts if labels[at] is None]
    if wrong := unlabelled or [at for at in cuts if labels[at] != label]:
        raise Stuck([operation.inputs[at] for at in wrong])
    if label == "sliced":
        return ShardedOp(operation, axes, label, cuts, _sliced(operation.inputs[0], cut, axes))
    if label in axes.joins:
        return _joined(operation, axes, label, cuts, values)
    return _along(operation, axes, label, cuts, values)


def _along(
    operation: Operation,
    axes: Axes,
    label: Hashable,
    cuts: Mapping[int, Cut],
    values: Sequence[Array],
) -> ShardedOp:
    """For a cut along a label at each place of which the operation does the same."""
    lead, taken = next(iter(cuts.values())), {}
    stuck = Stuck([operation.inputs[at] for at in cuts])

    def fitted(value: int, labels: Labels) -> Cut:
        axis = labels.index(label)
        sections = scaled(lead.sections, sum(lead.sections), values[value].shape[axis])
        if sections is None:
            raise stuck
        return Cut(axis, tuple(sections))

    for position, (value, labels) in enumerate(zip(operation.inputs, axes.inputs, strict=True)):
        spans_cut = labels and label in labels and values[value].shape[labels.index(label)] > 1
        if position in cuts:
            if not (labels and spans_cut):
                raise stuck
            if cuts[position] != fitted(value, labels):
                raise Stuck(stuck.values, _common_bounds(operation, cuts))
        elif labels and spans_cut:
            taken[position] = fitted(value, labels)
    if all(label in labels for labels in axes.outputs):
        pairs = zip(operation.outputs, axes.outputs, strict=True)
        return ShardedOp(operation, axes, label, cuts, [fitted(*pair) for pair in pairs], taken)
    if not axes.reduces or (axes.kind == "lookup" and len(lead.sections) > 1):
        raise stuck
    return ShardedOp(operation, axes, label, cuts, (), taken, axes.reduces)


def _common_bounds(operation: Operation, cuts: Mapping[int, Cut]) -> Bounds:
    """For each cut input: the bounds of all of them."""
    return {
        operation.inputs[position]: {
            bound
            for other in cuts.values()
            for bound in scaled(bounds_of(other), sum(other.sections), sum(cut.sections)) or ()
        }
        for position, cut in cuts.items()
    }


def _sliced(value: int, cut: Cut, axes: Axes) -> list[Cut]:
    """The outputs' cuts for a slice along the cut axis, which must keep whole sections."""
    bounds, spans = bounds_of(cut), list(map(span, axes.parts))
    wanted = {bound for each in spans for bound in (each.start, each.stop)}
    if not wanted <= set(bounds) or "sliced" not in axes.outputs[0] or not all(spans):
        raise Stuck([value], {value: {bound for bound in wanted if bound < bounds[-1]}})
    results = []
    for part, each in zip(axes.parts, spans, strict=True):
        kept = cut.sections[bounds.index(each.start) : bounds.index(each.stop)]
        if not (sections := scaled(kept, part.step, 1)):
            raise Stuck([value])
        results.append(Cut(cut.axis, tuple(sections)))
    return results


def _joined(
    operation: Operation,
    axes: Axes,
    label: Hashable,
    cuts: Mapping[int, Cut],
    values: Sequence[Array],
) -> ShardedOp:
    """For a cut along the axis on which the inputs are put end to end. They become its sections."""
    sections, taken = list[int](), {}
    for position, (value, labels) in enumerate(zip(operation.inputs, axes.inputs, strict=True)):
        if labels is None:
            continue
        if position not in cuts:
            axis = labels.index(label)
            taken[position] = Cut(axis, (values[value].shape[axis],))
        sections += (cuts.get(position) or taken[position]).sections
    axis = axes.outputs[0].index(label)
    repeats = values[operation.outputs[0]].shape[axis] // sum(sections)
    result = Cut(axis, tuple(sections * repeats))
    return ShardedOp(operation, axes, label, cuts, [result], taken)


def traced_back(bounds: Bounds, steps: Sequence[ShardedOp], values: Sequence[Array]) -> Bounds:
    """`bounds`, and those that the values before them must have for that."""
    wanted = {value: set(own) for value, own in bounds.items()}
    for step in reversed(steps):
        for number, output in enumerate(step.outputs):
            for position in step.given if output in wanted else ():
                before = _bounds_before(step, position, number, wanted[output], values)
                wanted.setdefault(step.inputs[position], set()).update(before)
    return wanted


def _bounds_before(
    step: ShardedOp, position: int, number: int, bounds: set[int], values: Sequence[Array]
) -> Sequence[int]:
    """The places in the input at `position` that become `bounds` in the output of this number."""
    cut, result = step.given[position], step.results[number]
    if step.axes.kind == "reshape":
        old, new = (values[each[0]].shape for each in (step.inputs, step.outputs))
        # Where both axes start at the same place in the shape, their bounds only scale, as below.
        if math.prod(old[: cut.axis]) != math.prod(new[: result.axis]):
            before = reshaped(with_bounds(result, bounds), new, old)
            return bounds_of(before) if before and before.axis == cut.axis else ()
    if step.label == "sliced":
        part = step.axes.parts[number]
        return [span(part).start + bound * part.step for bound in bounds]
    if step.is_join:
        joined = {**step.given, **step.taken}
        start = sum(sum(each.sections) for at, each in joined.items() if at < position)
        return [bound - start for bound in bounds if 0 < bound - start < sum(cut.sections)]
    return scaled(list(bounds), sum(result.sections), sum(cut.sections)) or ()
