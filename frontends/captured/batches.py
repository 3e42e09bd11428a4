"""A batch and its microbatches."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, Self

import torch

from piper.errors import BatchError
from piper.frontends.batch_axis.reductions import Share
from piper.frontends.captured.size_arrays import values_of
from piper.frontends.captured.specialization import Specialization
from piper.frontends.dividing.along import AxisLayout
from piper.frontends.util.arrays import cast, on_host
from piper.frontends.util.patterns import within
from piper.frontends.util.trees import Tree

LossWeight = Literal["mean", "sum"] | Callable[[Any], Any] | None
Tensors = Mapping[str, torch.Tensor]
Counts = tuple[tuple[torch.Tensor, ...], ...]
"""For each count that a microbatch is fed: the microbatch's own values of its sources."""
Shapes = tuple[tuple[tuple[int, ...], str, bytes], ...]
"""The shape and the type of each of a microbatch's arrays, and its contents if the trace reads them."""
Proportions = tuple[tuple[float, ...], ...]
"""For each result of a microbatch: what its means divide by, over what the microbatch counts for."""


class Ragged(NamedTuple):
    """The rows of a batch in which some arrays, such as images, do not have one entry for each row.

    `starts` and `spare` go by the positions of those arrays among the batch's leaves.
    """

    rows: int
    starts: Mapping[int, Sequence[int]]
    """Where each row's entries begin, and then where the last one's end."""
    spare: Mapping[int, torch.Tensor]
    """What rows that have no entries are given, which does not reach their loss."""


class Batch:
    """A batch on the host. Its arrays are cut along their first axis, but for scalars and `unsplit`."""

    def __init__(self, given: Tree, unsplit: Sequence[str]) -> None:
        self.given = given
        self.counts_alone = False
        """Whether its microbatches are to count their tokens as a plain loop over them does."""
        self.ragged: Ragged | None = None
        """Set by a `RowFinder`, unless all arrays have one entry for each row."""
        self.tree = given.holding(map(_read, given.names, given.leaves))
        self.split = [
            leaf.ndim > 0 and not any(within(pattern, name) for pattern in unsplit)
            for name, leaf in zip(self.tree.names, self.tree.leaves, strict=True)
        ]

    @property
    def lengths(self) -> dict[int, int]:
        """The length of each array that is split, by its position."""
        return {at: len(leaf) for at, leaf in enumerate(self.tree.leaves) if self.split[at]}

    @property
    def starts(self) -> Mapping[int, Sequence[int]]:
        return self.ragged.starts if self.ragged else {}

    @property
    def rows(self) -> int:
        """The batch size: the length of the arrays that are split."""
        if not self.ragged and len(set(self.lengths.values())) != 1:
            raise BatchError(self.uneven())
        return self.own_rows

    @property
    def own_rows(self) -> int:
        """`rows`, for a batch that need not be cut. If its arrays differ, the shortest stands for them."""
        return (
            self.ragged.rows if self.ragged else min(filter(None, self.lengths.values()), default=0)
        )

    @property
    def trees(self) -> list[Tree]:
        """Its one tree, where a `ReadyMadeBatch` has one for each microbatch."""
        return [self.tree]

    def uneven(self) -> str:
        """The error's text for arrays that differ in their first axis."""
        names = self.tree.names
        lengths = ", ".join(f"{names[at] or 'the batch'} has {n}" for at, n in self.lengths.items())
        return (
            f"The batch is cut along the first axis of its arrays, but {lengths or 'it has none'}."
            "\nName those that every microbatch gets whole in capture(..., unsplit=[...]). If their "
            "entries belong to rows, collate each microbatch by itself, and give capture and step "
            "piper.Microbatches([...])."
        )

    def unsplit_hint(self) -> str:
        """A line to add to an error or a warning, if an array looks like a mask that all rows share.

        Such a mask is split with the rest when its side happens to equal the batch size.
        """
        squares = [
            name
            for name, leaf, is_split in zip(
                self.tree.names, self.tree.leaves, self.split, strict=True
            )
            if is_split and leaf.ndim == 2 and leaf.shape[0] == leaf.shape[1]
            if leaf.is_floating_point() or leaf.dtype == torch.bool
        ]
        if not squares or sum(self.split) == 1:
            return ""
        name = next((name for name in squares if "mask" in name), squares[-1])
        return (
            f"\nBut if the first axis of {name} is not the batch's, as with a shared attention mask, "
            f"then splitting that array is the cause. Give capture unsplit={name!r}."
        )

    def build(self) -> Any:
        """The batch in the user's form, with its arrays on the host."""
        return self.tree.build()

    def cuts(
        self,
        replicas: int,
        microbatches: int | Sequence[int],
        islands: int = 1,
        of: Iterable[int] | None = None,
    ) -> list[slice]:
        """The rows of each microbatch, replica by replica, or only `of` some replicas.

        `microbatches` is their number, or their sizes in proportion. Equal ones differ by at most one
        row, and any may be empty. The batch is first cut among the islands, so that their rows do not
        depend on how many replicas each has.
        """
        sizes = (1,) * microbatches if isinstance(microbatches, int) else microbatches
        whole, per_island, cuts = slice(0, self.rows), replicas // islands, []
        for replica in range(replicas) if of is None else of:
            island, number = divmod(replica, per_island)
            share = _part(_part(whole, islands, island), per_island, number)
            cuts += _in_proportion(share, sizes)
        return cuts

    def holding(self, leaves: Iterable[torch.Tensor]) -> "Batch":
        """A batch of the same structure, around other arrays."""
        batch = self.with_arrays(self.tree.holding(leaves), self.split)
        batch.given = batch.tree
        return batch

    def with_arrays(self, tree: Tree, split: Sequence[bool]) -> "Batch":
        """The same batch to the user, for which the model gets other arrays."""
        batch = copy.copy(self)
        batch.tree, batch.split, batch.ragged = tree, list(split), None
        return batch

    def with_ragged(self, ragged: Ragged) -> Self:
        batch = copy.copy(self)
        batch.ragged = ragged
        return batch

    def select(self, rows: slice) -> Tree:
        """These rows of each array that is split, and all of the others."""
        spare = self._spare(rows)
        leaves = enumerate(self._entries(rows, self.tree))
        return self.tree.holding(spare.get(at, leaf) for at, leaf in leaves)

    def _entries(self, rows: slice, tree: Tree) -> list[Any]:
        spans = {at: slice(own[rows.start], own[rows.stop]) for at, own in self.starts.items()}
        leaves = enumerate(tree.leaves)
        return [leaf[spans.get(at, rows)] if self.split[at] else leaf for at, leaf in leaves]

    def _spare(self, rows: slice) -> dict[int, torch.Tensor]:
        spare = self.ragged.spare if self.ragged else {}
        lacking = (at for at, own in self.starts.items() if own[rows.start] == own[rows.stop])
        return {at: spare[at] for at in lacking if at in spare}

    def has_spare(self, rows: slice) -> bool:
        """Whether these rows are given entries that are not their own."""
        return bool(self._spare(rows))

    def rows_in(self, rows: slice) -> int:
        return int(rows.stop - rows.start)

    def weights(self, cuts: Sequence[slice], loss_weight: LossWeight) -> list[float]:
        """What each microbatch's loss counts for, in proportion."""

        def build(rows: slice) -> Any:
            return self.given.build(self._entries(rows, self.given))

        return [weight_of(partial(build, rows), self.rows_in(rows), loss_weight) for rows in cuts]


def weight_of(build: Callable[[], Any], rows: int, loss_weight: LossWeight) -> float:
    """What the loss of a microbatch with so many rows counts for. `build` gives it in the user's form."""
    if rows and callable(loss_weight):
        return _number(loss_weight(build()))
    return float(min(rows, 1) if loss_weight == "sum" else rows)


def _number(weight: Any) -> float:
    try:
        return float(weight)
    except (TypeError, ValueError, RuntimeError) as error:
        shape = f" of shape {list(weight.shape)}" if hasattr(weight, "shape") else ""
        raise BatchError(
            f"loss_weight returned {type(weight).__name__}{shape} for a piece of this batch.\n"
            'Return one number, as in lambda batch: batch["mask"].sum().'
        ) from error


def _read(name: str, leaf: Any) -> torch.Tensor:
    if str(leaf.dtype).startswith("key<"):
        raise BatchError(
            f"The batch's {name or 'array'} is a random key, which every microbatch would share.\n"
            "Leave it out, and call piper.rng() in the loss: that is new for each step and microbatch."
        )
    try:
        if not hasattr(leaf, "__array__") and not hasattr(leaf, "__dlpack__"):  # only a shape
            return torch.empty(leaf.shape, dtype=getattr(torch, str(leaf.dtype)), device="meta")
        return on_host(leaf)
    except Exception as error:
        raise BatchError(
            f"The batch's {name or 'array'} is {type(leaf).__name__} of {leaf.dtype}, which cannot "
            f"be sent to workers: {error}\nGive a plain array of numbers on one device."
        ) from error


def unmatched(unsplit: Sequence[str], names: Sequence[str]) -> list[str]:
    """The patterns that match none of the `names`."""
    return [pattern for pattern in unsplit if not any(within(pattern, name) for name in names)]


def _part(rows: slice, count: int, index: int) -> slice:
    size, extra = divmod(rows.stop - rows.start, count)
    start = rows.start + index * size + min(index, extra)
    return slice(start, start + size + int(index < extra))


def _in_proportion(rows: slice, sizes: Sequence[int]) -> list[slice]:
    count = rows.stop - rows.start
    if max(sizes) == 1 or count < len(sizes):
        return [_part(rows, len(sizes), index) for index in range(len(sizes))]
    shares = AxisLayout.in_proportion(count, sizes).shares
    return [slice(rows.start + run.start, rows.start + run.stop) for (run,) in shares]


@dataclass(frozen=True)
class Microbatch:
    """One replica's microbatch."""

    specialization: Specialization
    data: Tree
    share: float
    """What its loss is multiplied by in the whole batch's, or with islands in its island's."""
    rows: float = 1
    """How many of the batch's rows it has, or where microbatches differ in length, what a mean over its
    rows divides by. With none, it has another microbatch's data."""
    fraction: float = 1.0
    """Its fraction of the batch's rows."""
    seed: int = 0
    position: int = 0
    """Its place among the step's microbatches, which go replica by replica."""
    counts: Counts = ()
    """What `counts_of` gives, once they have been counted."""
    counts_alone: bool = False
    """Whether it divides by its own counts, and not by its share of the whole batch's."""
    island: int = 0
    weight: float = 1.0
    """What its loss counts for, beside all the others of the batch."""
    recount: float = 1.0
    """As in `Share`."""
    size: int = 1
    """The size that the plan gives it, in proportion to the others."""
    proportions: Proportions = ()

    @property
    def empty(self) -> bool:
        return not self.rows

    @cached_property
    def shapes(self) -> Shapes:
        contents = values_of(self.data, self.specialization.size_arrays)
        pairs = zip(self.data.leaves, contents, strict=True)
        return tuple((tuple(leaf.shape), str(leaf.dtype), own) for leaf, own in pairs)

    @property
    def shares(self) -> Share:
        return Share(self.fraction, self.share, self.recount)

    def key(self, part: int) -> torch.Tensor:
        """The random key of one part, for this microbatch."""
        return torch.tensor(divmod(mix(self.seed, part), 2**32), dtype=torch.uint32)

    def for_rank(self, places: Mapping[str, int], number: int, fed: torch.Tensor) -> torch.Tensor:
        """The trace's feed `number` for the device with these `places` along the axes of shared work."""
        feed = self.specialization.by_rank.get(number)
        if feed is None:
            return fed
        indices = feed.table[places[feed.axis] if feed.axis else 0]
        return indices if feed.dim is None else fed.index_select(feed.dim, indices)

    def known(self, value: int, weights: Tensors) -> torch.Tensor:
        """An input of the tape that the host has before the step: data, a weight, a key or indices."""
        specialization = self.specialization
        if value in specialization.device_feeds and value not in specialization.leaves:
            return specialization.device_feeds[value].table
        if value in specialization.keys:
            return self.key(specialization.keys[value])
        if value in specialization.names:
            return weights[specialization.names[value]]
        leaf = specialization.leaves[value]
        return cast(self.data.names[leaf], self.data.leaves[leaf], specialization.values[value])


def mix(*numbers: int) -> int:
    """A 63-bit seed that depends on every one of `numbers`."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


def by_island(microbatches: Sequence[Microbatch]) -> list[list[int]]:
    """The positions of each island's microbatches."""
    islands: list[list[int]] = [[] for _ in {microbatch.island for microbatch in microbatches}]
    for position, microbatch in enumerate(microbatches):
        islands[microbatch.island].append(position)
    return islands


def counts_of(microbatch: Microbatch, weights: Tensors) -> Counts:
    """A microbatch's own values of the sums behind each pooled count, computed on the host."""
    counts, known = [], partial(microbatch.known, weights=weights)
    for count in microbatch.specialization.counts.values():
        try:
            counts.append(
                tuple(
                    microbatch.specialization.compute(value, {}, known)
                    for value, _ in count.sources
                )
            )
        except (IndexError, RuntimeError) as error:
            raise BatchError(
                f"The labels of the loss at {count.source_line} cannot be counted: {error}\n"
                "Each must be the number of a class, or ignore_index."
            ) from error
    return tuple(counts)
