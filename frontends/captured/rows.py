"""Finds the rows of the batches of one model, and so readies them to be split."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from cachetools import LRUCache

from piper.errors import BatchError, CaptureError
from piper.frontends.batch_axis.verdict import RowsError
from piper.frontends.captured import ragged
from piper.frontends.captured.batches import Batch, Ragged, Tensors
from piper.frontends.captured.describing import program_of
from piper.frontends.captured.ragged import TracedBatch
from piper.frontends.captured.ready_made import ReadyMadeBatch
from piper.frontends.captured.specialization import Specialization
from piper.frontends.protocol import Part
from piper.frontends.util.trees import Tree
from piper.util import printing
from piper.util.source_info import warn

_MOST_TRACES = 32


class RowFinder:
    """Finds the rows of each batch, from the example's trace or else from a trace of that batch."""

    def __init__(
        self,
        parts: Sequence[Part],
        example: Batch,
        whole: Specialization,
        specialize: Callable[[Tree], Specialization],
        arrays: Callable[[], Tensors],
    ) -> None:
        """`whole` is the trace of `example`, and `specialize` traces other arrays of its structure."""
        self.example, self.whole = example, whole
        self._parts, self._specialize, self._arrays = parts, specialize, arrays
        self._traced: LRUCache[int, TracedBatch] = LRUCache(_MOST_TRACES)

    def traced(self, data: Tree) -> TracedBatch:
        if data is self.example.tree:
            return self._of_example
        specialization = self._specialize(data)
        if specialization.serial not in self._traced:
            self._traced[specialization.serial] = self._describe(specialization)
        return self._traced[specialization.serial]

    def _describe(self, specialization: Specialization) -> TracedBatch:
        program = program_of(specialization.traced, self._parts)
        return TracedBatch(specialization, program, self._arrays)

    @functools.cached_property
    def _of_example(self) -> TracedBatch:
        return self._describe(self.whole)

    @property
    def is_irregular(self) -> bool:
        return self._of_example.is_irregular

    @property
    def reads_sizes(self) -> bool:
        return bool(self._of_example.sizes)

    def has_one_row(self, batch: Batch) -> bool:
        return ragged.has_one_row(batch, self._of_example.tokens)

    @functools.cached_property
    def arranged_example(self) -> Batch:
        return self._with_spare(self.example)

    @functools.cached_property
    def example_twice(self) -> Batch:
        """A batch of which the example is each half."""
        twice = self.example.holding(
            torch.cat([leaf, leaf]) if is_split else leaf
            for leaf, is_split in zip(self.example.tree.leaves, self.example.split, strict=True)
        )
        return self._with_spare(twice)

    def _with_spare(self, batch: Batch) -> Batch:
        """The example, or a batch made of it, with its rows found and spare entries taken from itself."""
        if not self.is_irregular:
            if len(set(batch.lengths.values())) != 1:
                raise RowsError(batch.uneven())
            return batch
        traced = self.traced(batch.tree)
        found = ragged.find_ragged(traced, batch)
        spare = ragged.spare_entries(traced, batch.with_ragged(found))
        return batch.with_ragged(found._replace(spare=spare))

    @functools.cached_property
    def _known(self) -> Ragged:
        """The example's arrays that follow rows, as far as they can be told."""
        with suppress(RowsError):
            if known := self.arranged_example.ragged:
                return known
        return Ragged(0, {}, {})

    def arranged(self, batch: Batch) -> Batch:
        """`batch`, with what it takes to select its rows."""
        if batch.ragged is not None:
            return batch
        if isinstance(batch, ReadyMadeBatch):
            return batch.with_pieces(self._whole_piece).with_ragged(Ragged(batch.rows, {}, {}))
        spare = self._known.spare
        if self.has_one_row(batch):
            starts = {leaf: (0, length) for leaf, length in batch.lengths.items() if length != 1}
            return batch.with_ragged(Ragged(1, starts, spare))
        if not self.is_irregular or not any(batch.lengths.values()):
            return batch
        filled = self._whole_piece(batch)
        try:
            traced = self.traced(filled.tree)
        except CaptureError as error:
            raise BatchError(f"The model cannot take this batch.\n{error}") from error
        found = ragged.find_ragged(traced, filled, self._known.starts)
        empty = {leaf: (0,) * (found.rows + 1) for leaf in spare if not batch.lengths[leaf]}
        return batch.with_ragged(Ragged(found.rows, {**found.starts, **empty}, spare))

    def _whole_piece(self, piece: Batch) -> Batch:
        """A microbatch with spare entries in the place of the arrays that it lacks or has empty."""
        names, spare = self.example.tree.names, self._known.spare
        arrays = dict(zip(piece.tree.names, piece.tree.leaves, strict=True))
        lacking = {
            names[leaf]: entries
            for leaf, entries in spare.items()
            if not len(arrays.get(names[leaf], ()))
        }
        arrays |= lacking
        if lacking and piece.tree.names == names:
            piece = piece.with_arrays(piece.tree.holding(map(arrays.get, names)), piece.split)
        elif lacking and arrays.keys() == set(names):
            # A collator gives None for an array that it lacks, or leaves it out.
            others = tuple(each for each in piece.tree.others if each[0] not in lacking)
            if others == self.example.tree.others:
                tree = self.example.tree.holding(map(arrays.get, names))
                piece = piece.with_arrays(tree, self.example.split)
        tokens = self._of_example.tokens
        if tokens is None or piece.tree.names != names:
            return piece
        return piece.with_ragged(Ragged(len(piece.tree.leaves[tokens]), {}, {}))

    def check_entries(self, batch: Batch) -> None:
        """Warns of a step's whole batch in which no row has an entry of some array."""
        names = self.example.tree.names
        given = {
            name
            for tree in batch.trees
            for name, leaf in zip(tree.names, tree.leaves, strict=True)
            if leaf.numel()
        }
        if lacking := [names[leaf] for leaf in self._known.spare if names[leaf] not in given]:
            warn(
                f"This batch has no {printing.some(lacking)}. The weights that only those reach get a "
                "gradient of zero, where a plain loop gives them none, so momentum and weight decay "
                "still move them.\nPut a row that has some into each step's batch."
            )
