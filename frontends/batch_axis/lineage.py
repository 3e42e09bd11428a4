"""Follows, position by position, which entries of the batch's arrays each value is computed from.

`RowPropagation` needs rows that lie evenly along an axis. This walk also follows those that do not,
such as the patches of images of several sizes. It holds only for the batch that was traced.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from piper.frontends.batch_axis.steps import (
    CustomBackward,
    Fill,
    Join,
    Lookup,
    Map,
    Opaque,
    Reshape,
    RowProgram,
    Shape,
    Slice,
    Step,
    Strided,
    apart_from,
)

Integers = np.ndarray[Any, Any]
NO_ENTRY = np.iinfo(np.int64).max
"""The `first` of a position that is computed from no entry. Its `last` is -1."""


class Lineage(NamedTuple):
    """For each position along one axis of a value: the first and the last entry that went into it."""

    axis: int | None
    """With None, there is one position for the whole value."""
    first: Integers
    last: Integers

    @staticmethod
    def of_entries(numbers: Integers) -> "Lineage":
        """That of an array of the batch, whose entries have these numbers."""
        return Lineage(0, numbers, numbers)

    @staticmethod
    def blank(axis: int | None, size: int) -> "Lineage":
        return Lineage(axis, np.full(size, NO_ENTRY), np.full(size, -1))

    @property
    def whole(self) -> "Lineage":
        """The same for the value as one position."""
        first, last = self.first.min(initial=NO_ENTRY), self.last.max(initial=-1)
        return Lineage(None, np.array([first]), np.array([last]))

    @property
    def varies(self) -> bool:
        """Whether its positions differ."""
        return bool((self.first != self.first[:1]).any() or (self.last != self.last[:1]).any())

    @property
    def is_mixed(self) -> bool:
        """Whether any position is computed from several entries."""
        return bool((self.first < self.last).any())

    def block(self, entries: int) -> int | None:
        """How many positions each of so many entries has, if they lie evenly and in order."""
        block, rest = divmod(len(self.first), entries)
        even = np.repeat(np.arange(entries), block)
        if self.axis is None or rest or not block:
            return None
        return block if (self.first == even).all() and (self.last == even).all() else None

    def at(self, positions: Any, axis: int | None) -> "Lineage":
        return Lineage(axis, self.first[positions], self.last[positions])

    def union(self, other: "Lineage") -> "Lineage":
        """`other` lies along the same axis, or has one position."""
        first, last = np.minimum(self.first, other.first), np.maximum(self.last, other.last)
        return Lineage(self.axis, first, last)

    def along(self, axis: int, size: int) -> "Lineage":
        """A copy with a position for each along that axis."""
        return Lineage.blank(axis, size).union(self if self.axis == axis else self.whole)

    def merged(self, groups: Integers, axis: int, size: int) -> "Lineage":
        """With its position i in the place `groups[i]` of another axis."""
        merged = Lineage.blank(axis, size)
        np.minimum.at(merged.first, groups, self.first)
        np.maximum.at(merged.last, groups, self.last)
        return merged


Known = Callable[[int], Integers | None]
"""The contents of a value, if the host can have them."""


def follow(
    program: RowProgram,
    steps: Iterable[Step],
    given: Mapping[int, Lineage],
    indices: Known,
    masks: Known,
) -> dict[int, Lineage]:
    """The lineage of all values that these steps compute from the `given` ones.

    `indices` tells the values that follow from the batch's shape, and `masks` those that follow from
    the batch. Where a step cannot be followed, all its positions count as computed from all.
    """
    known = dict(given)
    for step in steps:
        inputs = [known.get(value) for value in step.inputs]
        if any(inputs):
            results = _Transfer(program, step, inputs, indices, masks).results()
            known.update((v, each) for v, each in zip(step.outputs, results, strict=True) if each)
    return known


def taken(step: Step, shapes: Mapping[int, Shape], mask: Integers) -> Integers:
    """How many elements of its source a `Fill` has taken before each position of its first axis."""
    counts = np.count_nonzero(mask.reshape(len(mask), -1), axis=1)
    repeats = math.prod(shapes[step.outputs[0]]) // max(mask.size, 1)
    return np.concatenate([[0], np.cumsum(counts * repeats)])


def in_runs(source: Lineage, shape: Shape, ends: Integers) -> Lineage:
    """That of the runs of a value's elements between these `ends`, one for each position of a new axis."""
    if source.axis is None or math.prod(shape[: source.axis]) > 1:
        source, width = source.whole, math.prod(shape)
    else:
        width = math.prod(shape[source.axis + 1 :])
    runs = Lineage.blank(0, len(ends) - 1)
    for position in np.flatnonzero(np.diff(ends)):
        run = source.at(slice(ends[position] // width, -(-ends[position + 1] // width)), 0).whole
        runs.first[position], runs.last[position] = run.first[0], run.last[0]
    return runs


class _Transfer:
    """Takes the lineage of one step's inputs to that of its outputs."""

    def __init__(
        self,
        program: RowProgram,
        step: Step,
        inputs: Sequence[Lineage | None],
        indices: Known,
        masks: Known,
    ) -> None:
        self._program, self._step, self._inputs = program, step, inputs
        self._indices, self._masks = indices, masks
        self._shapes = [program.shapes[value] for value in step.inputs]
        self._results = [program.shapes[value] for value in step.outputs]

    def results(self) -> Sequence[Lineage | None]:
        rule, source = self._step.rule, self._inputs[0]
        match rule:
            case Map():
                return self._map(rule)
            case Reshape() if source:
                return [_reshaped(source, self._shapes[0], self._results[0])]
            case Slice(outputs) if source:
                return [_sliced(source, spans) for spans in outputs]
            case Join():
                return [self._join(rule)]
            case Strided():
                return [self._strided(rule)]
            case Lookup():
                return [self._lookup(rule)]
            case CustomBackward():
                return self._inputs[2 * rule.inputs :]
            case Fill():
                return [self._fill()]
            case Opaque():
                return [self._opaque(shape) for shape in self._results]
        return [self._whole()] * len(self._results)

    def _whole(self) -> Lineage:
        return functools.reduce(Lineage.union, (each.whole for each in self._inputs if each))

    def _map(self, rule: Map) -> list[Lineage]:
        mixing = () if rule.is_batch_norm else rule.normalises
        labelled = [
            (None if each.axis is None else labels[each.axis], each)
            for labels, each in zip(rule.inputs, self._inputs, strict=True)
            if each
        ]
        labelled.sort(key=lambda pair: not pair[1].varies)
        results = []
        for labels, shape in zip(rule.outputs, self._results, strict=True):
            sizes = dict(zip(labels, shape, strict=True))
            kept = [
                label is not None and label not in mixing and sizes.get(label) == len(each.first)
                for label, each in labelled
            ]
            if not any(kept):
                results.append(self._whole())
                continue
            chosen = labelled[kept.index(True)][0]
            result = Lineage.blank(labels.index(chosen), sizes[chosen])
            for (label, each), is_kept in zip(labelled, kept, strict=True):
                result = result.union(each if is_kept and label == chosen else each.whole)
            results.append(result)
        return results

    def _join(self, rule: Join) -> Lineage:
        labels = apart_from(rule.axis, len(self._results[0]))
        given = tuple(each for each in labels if each is not None) if rule.stacks else labels
        if any(
            each and each.varies and each.axis is not None and given[each.axis] is not None
            for each in self._inputs
        ):
            return self._map(Map((given,) * len(self._inputs), (labels,)))[0]
        parts = []
        for each, shape in zip(self._inputs, self._shapes, strict=True):
            each = each or Lineage.blank(None, 1)
            parts.append(each.whole if rule.stacks else each.along(rule.axis, shape[rule.axis]))
        firsts, lasts = [each.first for each in parts], [each.last for each in parts]
        return Lineage(rule.axis, np.concatenate(firsts), np.concatenate(lasts))

    def _strided(self, rule: Strided) -> Lineage:
        """Follows a view that has all of the base's axis, or one position of it."""
        base, shape = self._inputs[0], self._shapes[0]
        places = {
            axis: place
            for axis, size in enumerate(shape)
            if (place := _only_position(rule, size, rule.strides[axis])) is not None
        }
        axis = base.axis if base and base.varies else next(iter(places), None)
        if axis is None:
            return self._whole()
        viewed = list(zip(rule.view_shape, rule.view_strides, strict=True))
        whole_axis = shape[axis], rule.strides[axis]
        result = (base or Lineage.blank(None, 1)).along(axis, shape[axis])
        if len(self._inputs) == 1:
            if axis in places:
                return result.at([places[axis]], None)
            return (
                result._replace(axis=viewed.index(whole_axis))
                if whole_axis in viewed
                else result.whole
            )
        written = self._inputs[1]
        if written is None:
            return result
        if axis in places:
            return result.union(written.whole.merged(np.array([places[axis]]), axis, shape[axis]))
        is_in_step = written.axis is not None and viewed[written.axis] == whole_axis
        return result.union(written if is_in_step else written.whole)

    def _lookup(self, rule: Lookup) -> Lineage:
        """Follows the positions along an indexed axis too, if the indices are known."""
        table, labels = self._inputs[0], rule.labels
        for axis, position, column in rule.indices:
            moved = self._inputs[-1] if rule.writes else table
            if not moved or moved.axis is None or (not rule.writes and moved.axis != axis):
                continue
            index = self._indices(self._step.inputs[position])
            if index is None or not index.size:
                continue
            index = np.atleast_1d(index if column < 0 else index[..., column])
            index = (index % self._shapes[0][axis]).reshape(len(index), -1)
            label = next(iter(labels.inputs[position]), None)
            if rule.writes and label is not None and labels.inputs[-1][moved.axis] == label:
                each = moved.along(moved.axis, len(index)).at(_rows_of(index), None)
                result = each.merged(index.ravel(), axis, self._shapes[0][axis])
                return result.union(table.along(axis, len(result.first))) if table else result
            if not rule.writes and label is not None and label in labels.outputs[0]:
                picked = moved.at(index.ravel(), None).merged(_rows_of(index), 0, len(index))
                if len(rule.indices) == 1:
                    return picked._replace(axis=labels.outputs[0].index(label))
                inputs = [picked, *self._inputs[1:]]
                by_label = Map(((label,), *labels.inputs[1:]), labels.outputs)
                transfer = _Transfer(self._program, self._step, inputs, self._indices, self._masks)
                return transfer._map(by_label)[0]
        return self._map(labels)[0]

    def _fill(self) -> Lineage:
        step, source = self._step, self._inputs[2]
        result = Lineage.blank(0, self._results[0][0])
        for each in filter(None, self._inputs[:2]):
            result = result.union(each if each.axis == 0 else each.whole)
        if source is None:
            return result
        mask = self._masks(step.inputs[1])
        if mask is None:
            return result.union(source.whole)
        ends = taken(step, self._program.shapes, mask)
        return result.union(in_runs(source, self._shapes[2], ends))

    def _opaque(self, shape: Shape) -> Lineage:
        """Takes an operation to keep an axis apart if its result begins with the same axes."""
        pairs = [(each, own) for each, own in zip(self._inputs, self._shapes, strict=True) if each]
        axis = pairs[0][0].axis
        if axis is None or any(
            each.axis != axis or own[: axis + 1] != shape[: axis + 1] for each, own in pairs
        ):
            return self._whole()
        return functools.reduce(Lineage.union, (each for each, _ in pairs))


def _rows_of(matrix: Integers) -> Integers:
    """The row of each of its elements."""
    return np.repeat(np.arange(len(matrix)), matrix.shape[1])


def _only_position(view: Strided, size: int, stride: int) -> int | None:
    """The position along an axis of its base within which the whole view lies, if there is one."""
    if size < 2 or not stride:
        return None
    steps = zip(view.view_shape, view.view_strides, strict=True)
    reach = sum((count - 1) * step for count, step in steps if step % (size * stride))
    return view.offset // stride % size if view.offset % stride + reach < stride else None


def _sliced(source: Lineage, spans: Sequence[range | int]) -> Lineage:
    if source.axis is None:
        return source
    span = spans[source.axis]
    if isinstance(span, int):
        return source.at([span], None)
    return source.at(list(span), sum(isinstance(each, range) for each in spans[: source.axis]))


def _reshaped(source: Lineage, old: Shape, new: Shape) -> Lineage:
    """The entries lie along the first new axis that reaches past the axes before theirs."""
    if source.axis is None or not math.prod(old):
        return source.whole
    before, width = math.prod(old[: source.axis]), math.prod(old[source.axis + 1 :])
    period = old[source.axis] * width
    axis = next((at for at in range(len(new)) if math.prod(new[: at + 1]) > before), None)
    if axis is None:
        return source.whole
    new_width = math.prod(new[axis + 1 :])
    if period % new_width or new[axis] * new_width % period:
        return source.whole
    common = math.gcd(width, new_width)
    finest = source.at(np.repeat(np.arange(old[source.axis]), width // common), None)
    groups = np.arange(period // common) // (new_width // common)
    once = finest.merged(groups, axis, period // new_width)
    return once.at(np.arange(new[axis]) % (period // new_width), axis)
