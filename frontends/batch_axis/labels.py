"""The axes along which a step treats each position on its own, as labels."""

from collections.abc import Sequence

from piper.frontends.batch_axis.steps import (
    Arange,
    Join,
    Labels,
    Lookup,
    Map,
    Reshape,
    Shape,
    Slice,
    Sort,
    Step,
    apart_from,
)


def labels_of(step: Step, shapes: Sequence[Shape]) -> list[Labels] | None:
    """For each of the step's inputs and outputs, as a `Map` has them. None if labels cannot say it."""
    match step.rule:
        case (Map(draws=False) as rule) | Lookup(labels=rule):
            return [
                tuple(None if label in rule.normalises else label for label in own)
                for own in (*rule.inputs, *rule.outputs)
            ]
        case Reshape() if shapes[0] == shapes[1]:
            return [tuple(range(len(shape))) for shape in shapes]
        case Sort(axis) | Arange(axis) | Join(axis, stacks=False):
            return [apart_from(axis, len(shape)) for shape in shapes]
        case Join(axis):
            joined = apart_from(axis, len(shapes[-1]))
            return [*[joined[:axis] + joined[axis + 1 :]] * len(step.inputs), joined]
        case Slice(outputs):
            whole = tuple(
                axis if all(spans[axis] == range(size) for spans in outputs) else None
                for axis, size in enumerate(shapes[0])
            )
            kept = (
                tuple(
                    label
                    for label, span in zip(whole, spans, strict=True)
                    if isinstance(span, range)
                )
                for spans in outputs
            )
            return [whole, *kept]
    return None
