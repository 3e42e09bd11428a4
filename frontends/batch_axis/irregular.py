"""Work whose rows do not lie evenly: images on their way into rows, and Python loops over lengths.

`RowPropagation` loses such rows. Their `Lineage` tells where they lie evenly again, and the walk
goes on from there. In between, a microbatch's trace is held against the whole batch's.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np

from piper.frontends.batch_axis.kinds import (
    Cause,
    Fact,
    Index,
    Kind,
    Mixed,
    Objection,
    Pooled,
    Rows,
    Shared,
    Trail,
)
from piper.frontends.batch_axis.lineage import Lineage
from piper.frontends.batch_axis.pairing import PairedTraces
from piper.frontends.batch_axis.steps import Fill, Lookup, Map, RowProgram, Step
from piper.frontends.util.arrays import is_float

Contents = np.ndarray[Any, Any] | None


class IrregularRows:
    """Amends the facts of one pair of traces, whose microbatch is the last of the batch.

    `owners` are the rows behind each value, and `ragged` names the arrays with another first axis.
    `contents` gives a value of the whole batch's trace and one of the microbatch's.
    """

    def __init__(
        self,
        traces: PairedTraces,
        owners: Mapping[int, Lineage],
        ragged: Mapping[int, str],
        is_weightless: Callable[[int], bool],
        contents: Callable[[int, int], tuple[Contents, Contents]],
    ) -> None:
        self._traces, self._owners, self._ragged = traces, owners, ragged
        self._contents = functools.cache(contents)
        self.values = set(ragged)
        """Those that are computed from rows that lie unevenly, with no step since that evened them."""
        self._evened: dict[int, Step] = {}
        self._entering: dict[int, tuple[Step, int]] = {}
        """For what follows from the batch alone: the step and the input at which it meets weights."""
        for step in traces.whole.steps:
            self._note(step)
            early = [at for at, value in enumerate(step.inputs) if is_weightless(value)]
            if not all(is_weightless(v) or v in traces.whole.literals for v in step.inputs):
                for position in early:
                    self._entering.setdefault(step.inputs[position], (step, position))

    def _note(self, step: Step) -> None:
        evens = isinstance(step.rule, Fill) or any(map(self._is_uneven, step.inputs))
        for value in step.outputs:
            if evens and self._block(value):
                self._evened[value] = step
            elif not self.values.isdisjoint(step.inputs) or self._is_uneven(value):
                self.values.add(value)

    def _block(self, value: int) -> int | None:
        return self._owners[value].block(self._traces.rows) if value in self._owners else None

    def _is_uneven(self, value: int) -> bool:
        return value in self._owners and not (self._owners[value].is_mixed or self._block(value))

    def amend(self, value: int, facts: Mapping[int, Fact]) -> Fact:
        """The fact of a value, given the one that the walk has found."""
        fact = facts[value]
        if value in self._ragged:
            steps = self._traces.whole.steps
            use = next((each for each in steps if value in each.inputs), steps[0])
            text = f"uses {self._ragged[value]}, whose entries do not end up in their own rows"
            return Fact(Mixed(), Trail(frozenset([Objection(Cause.MIXES, use, text)])), value)
        if step := self._evened.get(value):
            axis, block = self._owners[value].axis, self._block(value)
            assert axis is not None and block
            even = (each for each in step.inputs if self._block(each) and each not in self.values)
            objections = Trail.of(facts[each].trail for each in even).objections
            return Fact(Rows(axis, (block,)), fact.trail._replace(objections=objections), value)
        is_lost = fact.trail.objections or not isinstance(fact.kind, Shared | Rows | Index | Pooled)
        if is_lost and value in self._entering and value not in self.values:
            if kind := self._by_contents(value):
                return Fact(kind, fact.trail._replace(objections=frozenset()), value)
        return fact

    def _by_contents(self, value: int) -> Kind | None:
        """The kind of a value that follows from the batch alone, as its contents in both traces show."""
        ours, theirs = self._both(value)
        if ours is None or theirs is None or ours.size < 2:
            return None
        axis = _ending_axis(ours, theirs)
        if axis is None or not self._traces.scales(ours.shape[axis], theirs.shape[axis]):
            return None
        return Rows(axis, (ours.shape[axis] // self._traces.rows,))

    def _both(self, value: int) -> tuple[Contents, Contents]:
        twin = self._traces.counterpart(*self._entering[value])
        return (None, None) if twin is None else self._contents(value, twin)

    def given_other_values(self) -> Iterator[Step]:
        """The steps on uneven rows whose operand in the microbatch is not a part of the whole batch's."""
        weights = self._traces.whole.tape.meta.weight_names
        for value, (step, _) in self._entering.items():
            is_position = isinstance(step.rule, Lookup) and step.inputs[0] not in weights
            is_pooled = value in self._owners and self._owners[value].is_mixed
            if self.values.isdisjoint((value, *step.outputs)) or is_position or is_pooled:
                continue
            ours, theirs = self._both(value)
            if ours is not None and theirs is not None:
                if not _are_close(ours, theirs) and _ending_axis(ours, theirs) is None:
                    yield step


def _are_close(ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any]) -> bool:
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, equal_nan=True)


def _ending_axis(ours: np.ndarray[Any, Any], theirs: np.ndarray[Any, Any]) -> int | None:
    """The axis along which `theirs` is the end of `ours`, if there is one."""
    axes = [at for at, (a, b) in enumerate(zip(ours.shape, theirs.shape, strict=False)) if a > b]
    if len(axes) != 1 or ours.ndim != theirs.ndim:
        return None
    [axis] = axes
    end = ours.take(range(ours.shape[axis] - theirs.shape[axis], ours.shape[axis]), axis)
    return axis if _are_close(end, theirs) else None


def computed_otherwise(
    whole: RowProgram,
    owners: Mapping[int, Lineage],
    microbatch: RowProgram,
    split: Collection[int],
    rows: slice,
    shares: Collection[float],
) -> Step | None:
    """A step on some rows for which their own trace has other numbers or sizes than the whole batch's.

    Python may have worked those out from all rows, as `max(lengths)`. `split` are the microbatch's
    values that have rows. Where rows are pooled, a number may go by one of its `shares` of the batch.
    """
    ours, theirs = defaultdict(list), defaultdict(list)
    for step in filter(functools.partial(_computes, whole), whole.steps):
        own = owners.get(step.outputs[0])
        if own and ((rows.start <= own.last) & (own.first < rows.stop)).any():
            ours[step.name, step.source].append(step)
    reached = set(split)
    for step in microbatch.steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
            if _computes(microbatch, step):
                theirs[step.name, step.source].append(step)

    def agree(step: Step, twin: Step) -> bool:
        own, numbers = owners[step.outputs[0]], (_numbers(whole, step), _numbers(microbatch, twin))
        if own.is_mixed:
            factors = [1.0, *shares, *(1 / share for share in shares if share)]
            pairs = zip(*numbers, strict=False)
            return all(np.isclose(a * np.array(factors), b, 1e-6, 0).any() for a, b in pairs)
        sizes = _sizes(whole, step, own.axis), _sizes(microbatch, twin, own.axis)
        return numbers[0] == numbers[1] and sizes[0] == sizes[1] and step.settings == twin.settings

    def are_alike(steps: list[Step], twins: list[Step]) -> bool:
        if len(steps) == len(twins):
            return all(map(agree, steps, twins))
        if not steps or not twins:
            return False
        if any(owners[step.outputs[0]].is_mixed for step in steps):
            return True  # a line that adds up the rows one by one has more steps for more
        # To mask twice is to mask once, and a mask that picks a single entry may be applied twice.
        return _chooses(steps[0]) and all(any(agree(s, twin) for s in steps) for twin in twins)

    differing = (line for line in [*ours, *theirs] if not are_alike(ours[line], theirs[line]))
    return next(((ours[line] or theirs[line])[0] for line in differing), None)


def _chooses(step: Step) -> bool:
    """Whether it picks among its inputs by a mask, as `where` does."""
    return isinstance(step.rule, Map) and 0 < len(step.rule.added) < len(step.inputs)


def _computes(program: RowProgram, step: Step) -> bool:
    """Whether it does arithmetic on floats, and does not only move them."""
    rule, value = step.rule, step.outputs[0] if step.outputs else -1
    if not isinstance(rule, Map) or rule.passes_on:
        return False
    return value < 0 or is_float(program.tape.values[value])


def _numbers(program: RowProgram, step: Step) -> list[complex]:
    """The step's constants."""
    literals = (program.literals.get(value) for value in step.inputs)
    numbers = (each.item() for each in literals if each is not None and not each.ndim)
    return [number for number in numbers if not np.isnan(number)]


def _sizes(program: RowProgram, step: Step, axis: int | None) -> list[int]:
    """Those of the step's result, apart from one axis."""
    return [size for at, size in enumerate(program.shapes[step.outputs[0]]) if at != axis]
