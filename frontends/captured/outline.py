"""What a process must know of a step's microbatches, including those that other processes feed.

An `Outline` of some microbatches merges with that of others, and does not grow with their number.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from piper.frontends.batch_axis.reductions import PartialReduction, Share
from piper.frontends.captured.batches import Microbatch, Proportions, Shapes, Tensors

K = TypeVar("K")
T = TypeVar("T")


def merged(ours: Mapping[K, T], theirs: Mapping[K, T], merge: Callable[[T, T], T]) -> Mapping[K, T]:
    """The entries of both mappings, with `merge` of the values where both have the key."""
    if not ours or not theirs:
        return ours or theirs
    both = dict(ours)
    for key, value in theirs.items():
        both[key] = merge(both[key], value) if key in both else value
    return both


class Totals(NamedTuple):
    """Sums over microbatches, such as those of one island."""

    weight: float
    rows: float
    first: tuple[int, Shapes] | None
    """The position and the shapes of the first that has a weight."""
    counts: Mapping[tuple[int, int], PartialReduction]
    """By the number of a fed count and of its source, with weights and rows in place of shares."""

    @staticmethod
    def of(drafts: Sequence[Microbatch]) -> "Totals":
        counted = [draft for draft in drafts if draft.share]
        rows = sum(draft.rows for draft in drafts)
        if not counted:
            return Totals(0.0, rows, None, {})
        first, shares, counts = counted[0], [Share(d.rows, d.share) for d in counted], {}
        for number, count in enumerate(
            first.specialization.counts.values() if first.counts else ()
        ):
            for source, (_, reduction) in enumerate(count.sources):
                parts = [draft.counts[number][source] for draft in counted]
                counts[number, source] = reduction.partial(parts, shares)
        return Totals(sum(d.share for d in counted), rows, (first.position, first.shapes), counts)

    def merge(self, other: "Totals") -> "Totals":
        return Totals(
            self.weight + other.weight,
            self.rows + other.rows,
            min(filter(None, (self.first, other.first)), default=None),
            merged(self.counts, other.counts, PartialReduction.merge),
        )


class Outline(NamedTuple):
    """The totals and the shapes of some of a step's microbatches."""

    islands: Mapping[int, Totals]
    shapes: Mapping[tuple[Shapes, bool], int]
    """The first position of each shape, among the microbatches that have rows and among the others."""
    with_rows: int
    """How many have rows of the batch."""
    has_stand_ins: bool
    """Whether any of those has no weight, and so trains on another's data."""
    largest: Mapping[int, Shapes]
    """For each `size` of microbatch: the shapes with the most elements."""
    proportions: frozenset[Proportions] = frozenset()

    @staticmethod
    def of(drafts: Sequence[Microbatch]) -> "Outline":
        by_island: dict[int, list[Microbatch]] = {}
        shapes: dict[tuple[Shapes, bool], int] = {}
        largest: dict[int, Shapes] = {}
        for draft in drafts:
            largest[draft.size] = _larger(draft.shapes, largest.get(draft.size, ()))
            by_island.setdefault(draft.island, []).append(draft)
            shapes.setdefault((draft.shapes, not draft.empty), draft.position)
        return Outline(
            {island: Totals.of(own) for island, own in by_island.items()},
            shapes,
            sum(not draft.empty for draft in drafts),
            any(not draft.share and not draft.empty for draft in drafts),
            largest,
            frozenset(draft.proportions for draft in drafts),
        )

    def merge(self, other: "Outline") -> "Outline":
        return Outline(
            merged(self.islands, other.islands, Totals.merge),
            merged(self.shapes, other.shapes, min),
            self.with_rows + other.with_rows,
            self.has_stand_ins or other.has_stand_ins,
            merged(self.largest, other.largest, _larger),
            self.proportions | other.proportions,
        )

    @property
    def whole(self) -> Totals:
        """The totals of all islands together."""
        return functools.reduce(Totals.merge, (self.islands[n] for n in sorted(self.islands)))

    @property
    def first_with_rows(self) -> tuple[int, Shapes]:
        return min((at, shapes) for (shapes, has_rows), at in self.shapes.items() if has_rows)


def _larger(*candidates: Shapes) -> Shapes:
    return max(candidates, key=lambda shapes: (sum(math.prod(s) for s, *_ in shapes), shapes))


NO_MICROBATCHES = Outline({}, {}, 0, False, {})


@dataclass(frozen=True)
class SplitBatch:
    """One step's batch, as one process has it."""

    microbatches: Sequence[Microbatch]
    """Those that this process feeds, with their shares."""
    outline: Outline
    """Of the microbatches of all processes."""
    samples: Mapping[Shapes, Microbatch]
    """A microbatch of each shape in the outline, in the order in which the shapes first occur."""
    is_sum: bool
    """Whether the loss is a sum, so that weights are not turned into shares."""

    def total_counts(self, totals: Totals, weights: Tensors) -> list[torch.Tensor]:
        """The value of each fed count for the microbatches of these `totals` together."""
        assert totals.first
        first = self.samples[totals.first[1]]
        whole = Share(totals.rows, 1.0 if self.is_sum else totals.weight)
        known = functools.partial(first.known, weights=weights)
        values = []
        for number, count in enumerate(first.specialization.counts.values()):
            given = {
                value: reduction.finish(totals.counts[number, source], whole)
                for source, (value, reduction) in enumerate(count.sources)
            }
            values.append(first.specialization.compute(count.value, given, known))
        return values
