"""The rules that need a microbatch's trace: for literals, for new axes, and for opaque operations."""

from dataclasses import replace
from typing import Any

import numpy as np

from piper.frontends.batch_axis.kinds import (
    Cause,
    Fragment,
    Kind,
    Mixed,
    Pooled,
    Rows,
    Shared,
)
from piper.frontends.batch_axis.pairing import PairedTraces, is_same
from piper.frontends.batch_axis.rules import indexing
from piper.frontends.batch_axis.rules.arithmetic import follow_map, note_reuse
from piper.frontends.batch_axis.rules.visit import Visit
from piper.frontends.batch_axis.steps import Arange, Labels, Map, Opaque, Reshape, Slice, Step
from piper.frontends.tape import Operation

_UNSEEN = "gives rows to {}, of which Piper cannot tell whether it keeps them apart"


def of_literal(visit: Visit, traces: PairedTraces, position: int) -> Kind:
    """The kind of a constant input, by how it differs between the two traces."""
    ours: np.ndarray[Any, Any] = traces.whole.literals[visit.step.inputs[position]]
    theirs = traces.literal(visit.step, position)
    if is_same(ours, theirs):
        return Shared(zero=ours.size <= 2**16 and not ours.any())
    growth = traces.growth(ours, theirs)
    if growth is not None:
        return Shared(growth)
    axes = [at for at, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a != b]
    if len(axes) != 1 or ours.ndim != theirs.ndim:
        return visit.uses_length()[0]
    axis, size = axes[0], ours.shape[axes[0]]
    along, first = np.moveaxis(ours, axis, -1), np.take(theirs, [0], axis)
    if traces.scales(size, theirs.shape[axis]):
        if (along == np.arange(size)).all():
            return indexing.positions(axis, size, visit.step)
        if (ours == first).all() and (theirs == first).all():
            return Rows(axis, (size // visit.rows,), blank=True, zero=not first.any())
    return visit.uses_positions()[0]


class Numbers:
    """The values that are one number in all their elements, with that number in each trace."""

    def __init__(self, traces: PairedTraces) -> None:
        self._traces = traces
        self._known: dict[int, tuple[Any, Any]] = {}

    def of_inputs(self, step: Step) -> list[tuple[Any, Any] | None]:
        numbers = []
        for position, value in enumerate(step.inputs):
            literal = self._traces.whole.literals.get(value)
            is_number = literal is not None and literal.ndim == 0
            pair = (literal, self._traces.literal(step, position)) if is_number else None
            numbers.append(pair or self._known.get(value))
        return numbers

    def fold(self, step: Step) -> list[Kind] | None:
        """Works out a step on such numbers, so that `maximum(length, 1)` is still the length."""
        rule, given = step.rule, [each for each in self.of_inputs(step) if each]
        if not given or len(given) < len(step.inputs) or not isinstance(rule, Map | Reshape):
            return None
        if isinstance(rule, Map) and rule.on_integers:
            with np.errstate(all="ignore"):
                ours, theirs = (
                    np.asarray(rule.on_integers(*operands)) for operands in zip(*given, strict=True)
                )
        elif isinstance(rule, Reshape) or rule.passes_on:
            if len(given) > 1 or given[0][0].dtype.kind not in "iub":
                return None
            [(ours, theirs)] = given
        else:
            return None
        self._known[step.outputs[0]] = ours, theirs
        if is_same(ours, theirs):
            return [Shared(zero=not ours)]
        growth = self._traces.growth(ours, theirs)
        return None if growth is None else [Shared(growth)]


def resized(visit: Visit, traces: PairedTraces, output: int, kind: Kind) -> Kind:
    """`kind`, corrected for the output's axes whose sizes depend on the batch's length."""
    step, shape = visit.step, visit.output_shapes[output]
    if not isinstance(kind, Shared | Rows | Pooled) or not shape:
        return kind
    new, theirs = _new_axes(visit, output), traces.shape(step, output)
    if theirs is None:  # for a single row, a broadcast along the batch's axis is left out
        is_left_out = traces.microbatch_rows == 1 and isinstance(step.rule, Map) and step.rule.added
        sizes = enumerate(shape)
        theirs = tuple(1 if is_left_out and at in new and n == visit.rows else n for at, n in sizes)
    is_sure = step in traces.sure and traces.shape(step, output) is not None
    sized = [at for at, size in enumerate(shape) if size != theirs[at] and (is_sure or at in new)]
    if isinstance(kind, Rows):
        if is_sure and not traces.scales(shape[kind.axis], theirs[kind.axis]):
            return visit.mixes("slices" if isinstance(step.rule, Slice) else "regroups")[0]
        if others := set(sized) - {kind.axis}:
            if others <= set(new) and not kind.blank:
                return visit.give_up(Cause.PAIRS, "pairs every row with the others, in {}")[0]
            return visit.uses_length()[0]
        return kind
    if not sized:
        return kind
    axis = sized[0]
    if len(sized) > 1 or axis not in new or not traces.scales(shape[axis], theirs[axis]):
        return visit.uses_positions()[0]
    return _spread(visit, kind, axis, shape[axis])


def _spread(visit: Visit, kind: Shared | Pooled, axis: int, size: int) -> Kind:
    """A value without rows, broadcast to as many as the batch has."""
    rule = visit.step.rule
    if isinstance(rule, Arange) and rule.axis == axis:
        return indexing.positions(axis, size, visit.step)
    if isinstance(rule, Map) and rule.draws and not any(trail.fresh for trail in visit.trails):
        visit.note(Cause.SAME_NOISE, "draws numbers for the rows from a key of its own, with {}")
    rows = Rows(axis, (size // visit.rows,), blank=True)
    if isinstance(kind, Pooled):
        note_reuse(visit, kind)
        return rows
    return replace(rows, growth=kind.growth, zero=kind.zero)


def _new_axes(visit: Visit, output: int) -> list[int]:
    """Those along which the step makes or repeats elements."""
    rule, shape = visit.step.rule, visit.output_shapes[output]
    if isinstance(rule, Arange):
        return list(range(len(shape)))
    if not isinstance(rule, Map):
        return []
    given = {
        label
        for labels, sizes in zip(rule.inputs, visit.shapes, strict=True)
        for label, size in zip(labels, sizes, strict=True)
        if size > 1
    }
    labels = enumerate(rule.outputs[output])
    return [axis for axis, label in labels if label is not None and label not in given]


def blank_reshape(visit: Visit, traces: PairedTraces) -> list[Kind] | None:
    """The result's kind for a reshaped constant with as many elements as the rows have, or else None."""
    [kind], [shape], theirs = visit.kinds, visit.output_shapes, traces.shape(visit.step, 0)
    if not (isinstance(kind, Rows) and kind.blank and len(visit.shapes[0]) == 1 and theirs):
        return None
    sized = [at for at, size in enumerate(shape) if size != theirs[at]]
    if len(sized) != 1 or shape[sized[0]] % visit.rows:
        return None
    return [replace(kind, axis=sized[0], blocks=(shape[sized[0]] // visit.rows,))]


def follow_opaque(visit: Visit, traces: PairedTraces, rule: Opaque) -> list[Kind]:
    """The outputs' kinds for an `Opaque`. An axis whose size follows the batch's is taken to have rows."""
    hints, kinds = rule.operation, [visit.as_value(kind) for kind in visit.kinds]
    inputs: list[Labels] = []
    for kind, shape in zip(kinds, visit.shapes, strict=True):
        axis = kind.axis if isinstance(kind, Rows | Fragment) else None
        inputs.append(tuple("rows" if at == axis else None for at in range(len(shape))))
    sizes = {
        shape[axes.index("rows")]
        for axes, shape in zip(inputs, visit.shapes, strict=True)
        if "rows" in axes
    }
    outputs: list[Labels] = []
    for output, shape in enumerate(visit.output_shapes):
        theirs = traces.shape(visit.step, output) or shape
        sized = [at for at, size in enumerate(shape) if size != theirs[at]]
        if sizes and sized and (len(sized) > 1 or sizes != {shape[sized[0]]}):
            return visit.give_up(Cause.UNKNOWN, _UNSEEN)
        outputs.append(tuple("rows" if at in sized else None for at in range(len(shape))))
    labels = Map(tuple(inputs), tuple(outputs))
    if hints is not None:
        labels = _with_hints(visit, labels, hints)
    is_described = hints is not None and (
        hints.rowwise or hints.averages or labels.added or labels.powers
    )
    if sizes and not is_described and not any(isinstance(kind, Mixed) for kind in kinds):
        visit.note(Cause.UNKNOWN, _UNSEEN)
    visit.kinds = kinds
    return follow_map(visit, labels)


def _with_hints(visit: Visit, labels: Map, hints: Operation) -> Map:
    """`labels`, with what another frontend has said of its operation."""
    count = len(visit.kinds)
    if any(not isinstance(visit.kinds[position], Rows) for position in hints.injects):
        visit.note(Cause.MADE_UP_GRADIENT, "has a custom backward, {}")
    if hints.averages or hints.sums:
        labels = replace(labels, reduces="mean" if hints.averages else "sum")
    if hints.scales:
        return replace(labels, powers=tuple(1 if at in hints.scales else -1 for at in range(count)))
    if hints.gain is None and not hints.rearranges:
        return labels
    is_addition = hints.gain == count and count > 1
    return replace(labels, reduces="mean", added=tuple(range(count)), is_addition=is_addition)
