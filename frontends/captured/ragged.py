"""Works out which rows of a batch own the entries of arrays with another first axis, such as images.

There are two kinds of evidence. The model may put what it computes from such an array into its rows, in
order, where a mask is true. Or it may read an array of sizes that add up to the other's length.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NoReturn

import numpy as np
import torch

from piper.errors import BatchError
from piper.frontends.batch_axis import lineage
from piper.frontends.batch_axis.lineage import Integers, Lineage
from piper.frontends.batch_axis.steps import Fill, RowProgram, Step
from piper.frontends.batch_axis.verdict import RowsError
from piper.frontends.captured.batches import Batch, Microbatch, Ragged, Tensors
from piper.frontends.captured.specialization import Specialization
from piper.frontends.util.slicing import ancestors
from piper.frontends.util.trees import Tree

_LATE = -1
"""Among the arrays that a value follows from, stands for weights and random numbers."""
_MOST_ELEMENTS = 2**24
"""The size of the largest value, masks aside, that the host computes in order to look at it."""

Starts = tuple[int, ...]
"""Where each row's entries begin, and then where the last one's end."""


class TracedBatch:
    """A trace, with what can be told of the batch's arrays from it."""

    def __init__(
        self, specialization: Specialization, program: RowProgram, arrays: Callable[[], Tensors]
    ) -> None:
        """`arrays` gives the model's own."""
        self.specialization, self.program, self._arrays = specialization, program, arrays
        self.inputs = {
            value: leaf
            for value, leaf in specialization.traced.meta.batch_leaves.items()
            if value in specialization.split
        }
        """The values that are split arrays of the batch, each with its position among all."""
        self.sizes = specialization.size_arrays.intersection(self.inputs.values())
        """The positions of the split arrays whose values the trace reads in Python."""
        self.fills = [step for step in program.steps if isinstance(step.rule, Fill)]
        self.checked: set[tuple[int, int]] = set()
        """The cuts of its batch whose own traces have been held against it."""
        self._entries: dict[int, Lineage | None] = {}

    @functools.cached_property
    def sources(self) -> Mapping[int, frozenset[int]]:
        """For each value of the tape: the batch's arrays that it follows from, and maybe `_LATE`."""
        tape = self.program.tape
        sources = {value: frozenset([leaf]) for value, leaf in tape.meta.batch_leaves.items()}
        late = frozenset([_LATE])
        for operation in tape.operations:
            own = late if operation.random else frozenset()
            own = own.union(*(sources.get(value, late) for value in operation.read))
            sources.update(dict.fromkeys(operation.outputs, own))
        return sources

    def behind(self, value: int) -> frozenset[int]:
        """The split arrays that a value follows from."""
        return self.sources.get(value, frozenset()).intersection(self.inputs.values())

    def is_weightless(self, value: int) -> bool:
        return _LATE not in self.sources.get(value, [_LATE])

    @functools.cached_property
    def tokens(self) -> int | None:
        """The position of the array that says where entries go, and so has the rows."""
        behind_masks = (self.behind(step.inputs[1]) for step in self.fills)
        return next((min(leaves) for leaves in behind_masks if leaves), None)

    @functools.cached_property
    def filling(self) -> Mapping[int, Step]:
        """The arrays whose entries are put into rows, each with the first step that does so."""
        filling: dict[int, Step] = {}
        with_rows = set(self.sizes)
        for step in self.fills if self.tokens is not None else ():
            destination, mask, source = map(self.behind, step.inputs)
            with_rows |= destination | mask
            filling |= dict.fromkeys(source - with_rows - filling.keys(), step)
        return filling

    @property
    def is_irregular(self) -> bool:
        """Whether the rows' work depends on more than their number."""
        return bool(self.sizes or self.filling)

    @functools.cached_property
    def takes_surplus(self) -> bool:
        """Whether entries for which no row has a place would leave the loss as it is."""
        reached = {value for value, leaf in self.inputs.items() if leaf in self.filling}
        for step in self.program.steps:
            if not reached.isdisjoint(
                step.inputs[:2] if isinstance(step.rule, Fill) else step.inputs
            ):
                reached.update(step.outputs)
        results = self.specialization.result.leaves
        deciding = results[:1] if self.specialization.has_loss else results
        return bool(self.filling) and reached.isdisjoint(deciding)

    def totals(self, data: Tree) -> list[int]:
        """The numbers of a batch that add up over its microbatches: lengths, and sums of sizes."""
        lengths = [len(data.leaves[leaf]) for leaf in self.inputs.values()]
        return [*lengths, *(int(data.leaves[leaf].sum()) for leaf in sorted(self.sizes))]

    def compute(self, value: int, data: Tree) -> Integers | None:
        """The contents of a value for this batch, if they take no weights."""
        if value in self.program.literals:
            return self.program.literals[value]
        if not self.is_weightless(value) or any(leaf.is_meta for leaf in data.leaves):
            return None
        if self.program.tape.values[value].size > _MOST_ELEMENTS and value not in self._masks:
            return None
        specialization = self.specialization

        def known(operand: int) -> torch.Tensor:
            weights = self._arrays() if operand in specialization.names else {}
            return Microbatch(specialization, data, 1.0).known(operand, weights)

        tensor = specialization.compute(value, {}, known)
        return np.asarray((tensor.double() if tensor.is_floating_point() else tensor).numpy())

    @property
    def _masks(self) -> list[int]:
        return [step.inputs[1] for step in self.fills]

    def follow(
        self, steps: Sequence[Step], numbers: Mapping[int, Integers], data: Tree
    ) -> dict[int, Lineage]:
        """The lineage of the steps' values, if the entries of some arrays have these `numbers`."""

        def indices(value: int) -> Integers | None:
            is_fixed = self.sources.get(value, frozenset()) <= self.specialization.size_arrays
            return self.compute(value, data) if is_fixed else None

        given = {
            value: Lineage.of_entries(numbers[leaf])
            for value, leaf in self.inputs.items()
            if leaf in numbers
        }
        masks = functools.partial(self.compute, data=data)
        return lineage.follow(self.program, steps, given, indices, masks)

    def owners(self, batch: Batch) -> dict[int, Lineage]:
        """For each value of the trace of `batch`: the rows that it is computed from."""
        rows, even = np.arange(batch.rows), range(batch.rows + 1)
        numbers = {
            leaf: np.repeat(rows, np.diff(batch.starts.get(leaf, even)))
            for leaf in self.inputs.values()
            if self.has_rows(leaf, batch)
        }
        return self.follow(self.program.steps, numbers, batch.tree)

    def has_rows(self, leaf: int, batch: Batch) -> bool:
        """Whether an array counts as the rows' own. The sizes of images count as a part of the shape."""
        return leaf not in self.sizes or leaf not in batch.starts

    def entries(self, leaf: int, data: Tree) -> Lineage | None:
        """Which of an array's entries the source of its `Fill` is computed from."""
        if leaf not in self._entries:
            source = self.filling[leaf].inputs[2]
            numbers = {leaf: np.arange(len(data.leaves[leaf]))}
            steps = ancestors(self.program.steps, [source])
            self._entries[leaf] = self.follow(steps, numbers, data).get(source)
        return self._entries[leaf]


def has_one_row(batch: Batch, tokens: int | None) -> bool:
    """Whether it is a single row, as a packed one is, maybe with arrays of lengths beside it."""
    if tokens is not None:
        return len(batch.tree.leaves[tokens]) == 1
    ranks = {leaf: batch.tree.leaves[leaf].ndim for leaf in batch.lengths}
    matrices = [length for leaf, length in batch.lengths.items() if ranks[leaf] > 1]
    return set(matrices or batch.lengths.values()) == {1}


def find_ragged(traced: TracedBatch, batch: Batch, expected: Collection[int] = ()) -> Ragged:
    """The rows of `batch`, of which `traced` is the trace, and the entries that each owns.

    `expected` are the arrays that had another first axis in an earlier batch.
    """
    lengths, data = batch.lengths, batch.tree
    ends = {leaf: _ends(data.leaves[leaf]) for leaf in sorted(traced.sizes)}
    starts: dict[int, Starts] = {}
    if traced.tokens is not None:
        rows, token_shape = lengths[traced.tokens], data.leaves[traced.tokens].shape[:2]
        by_token = {leaf for leaf in lengths if data.leaves[leaf].shape[:2] == token_shape}
        starts = {leaf: _by_places(traced, leaf, data, rows) for leaf in traced.filling}
    else:
        measuring = (
            leaf
            for leaf, own in ends.items()
            if own[-1] != lengths[leaf] and own[-1] in lengths.values()
        )
        sizes = next(measuring, None)
        if sizes is None:
            if len(set(lengths.values())) > 1:
                raise RowsError(batch.uneven())
            return Ragged(batch.rows, {}, {})
        rows, by_token = lengths[sizes], {sizes}
        starts = {leaf: ends[sizes] for leaf in lengths if lengths[leaf] == ends[sizes][-1]}

    even = tuple(range(rows + 1))
    for leaf in sorted(lengths.keys() - starts.keys() - by_token, key=lambda at: at not in ends):
        fitting = {_by_sizes(ends[leaf], own) for own in starts.values() if leaf in ends} - {()}
        as_long = {own for own in starts.values() if own[-1] == lengths[leaf]}
        if lengths[leaf] == rows and leaf not in expected and not fitting:
            if leaf not in ends or as_long <= {even}:
                continue
            if data.leaves[leaf].ndim == 1:  # which may be a size of each row, or of each entry
                as_long.add(even)
        if len(fitting or as_long) != 1:
            _refuse(data.names[leaf], f"which has {lengths[leaf]} entries for {rows} rows")
        [own] = fitting or as_long
        if own != even or leaf in expected or as_long:
            starts[leaf] = own
    return Ragged(rows, starts, {})


def spare_entries(traced: TracedBatch, example: Batch) -> dict[int, torch.Tensor]:
    """For each array that follows rows: the entries of one row, for a microbatch that has none.

    A model seldom runs on no images, and all microbatches must run the same regions.
    """
    spare = {}
    for leaf, starts in example.starts.items() if traced.takes_surplus else ():
        if end := next((start for start in starts if start), 0):
            spare[leaf] = example.tree.leaves[leaf][:end].clone()
    return spare


def _ends(sizes: torch.Tensor) -> Starts:
    """Where the things begin and end whose sizes, or whose shapes, are the entries of this array."""
    volumes = sizes.long().unsqueeze(-1).flatten(1).prod(1)
    return (0, *volumes.cumsum(0).tolist())


def _by_sizes(ends: Starts, measured: Starts) -> Starts:
    """The starts of an array of sizes, if those measure out another array. Otherwise none."""
    if ends == measured:
        return tuple(range(len(ends)))
    if ends[-1] != measured[-1] or not set(measured) <= set(ends):
        return ()
    return (*map(ends.index, measured[:-1]), len(ends) - 1)


def _by_places(traced: TracedBatch, leaf: int, data: Tree, rows: int) -> Starts:
    """The starts of an array whose entries are put into the rows."""
    step, name, length = traced.filling[leaf], data.names[leaf], len(data.leaves[leaf])
    shapes, mask = traced.program.shapes, traced.compute(step.inputs[1], data)
    entries = traced.entries(leaf, data)
    if mask is None or entries is None or len(mask) % rows:
        _refuse(
            name, f"as the places that {step.name}{step.at} fills are not known before the step"
        )
    ends = lineage.taken(step, shapes, mask)[:: len(mask) // rows]
    available = int(np.prod(shapes[step.inputs[2]]))
    if ends[-1] > available:
        raise BatchError(
            f"The rows of this batch have places for {ends[-1]:,} elements in {step.name}{step.at}, "
            f"but {name} gives {available:,}.\nGive each placeholder its image. Nothing was changed."
        )
    used = lineage.in_runs(entries, shapes[step.inputs[2]], ends)
    # A row with no entries begins where the next one does.
    firsts = np.minimum.accumulate(np.append(used.first, length)[::-1])[::-1]
    if (used.last >= firsts[1:]).any():
        _refuse(name, f"as several rows take what {step.name}{step.at} has of the same entry")
    firsts[firsts == firsts[0]] = 0
    return (*firsts[:-1].tolist(), length)


def _refuse(name: str, reason: str) -> NoReturn:
    raise RowsError(
        f"Piper cannot tell which rows own the entries of {name}, {reason}.\n"
        "Collate each microbatch by itself, and give capture and step piper.Microbatches([...]). If "
        f"every microbatch is to get all of {name}, name it in capture(..., unsplit=[...])."
    )
