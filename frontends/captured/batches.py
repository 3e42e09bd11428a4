"""A batch, its pieces, and what the host feeds each of them."""

import copy
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from piper.errors import BatchError
from piper.frontends.batch_axis.counts import FedCount
from piper.frontends.batch_axis.reductions import Share
from piper.frontends.captured.specialization import Specialization
from piper.frontends.util.arrays import cast, dtype_of, on_host
from piper.frontends.util.patterns import within
from piper.frontends.util.trees import Tree
from piper.ir.regions import Array

LossWeight = Literal["mean", "sum"] | Callable[[Any], Any] | None
Tensors = Mapping[str, torch.Tensor]
Counts = tuple[tuple[torch.Tensor, ...], ...]
"""For each count that a piece is fed: the piece's own values of its sources."""


class Batch:
    """A batch on the host. Its arrays are cut along their first axis, but for scalars and `unsplit`."""

    def __init__(self, given: Tree, unsplit: Sequence[str]) -> None:
        self.given = given
        self.counts_alone = False
        """Its pieces are to count their tokens as a plain loop over them does."""
        self.tree = given.holding(map(_read, given.names, given.leaves))
        self.split = [
            leaf.ndim > 0 and not any(within(pattern, name) for pattern in unsplit)
            for name, leaf in zip(self.tree.names, self.tree.leaves, strict=True)
        ]

    @property
    def rows(self) -> int:
        named = zip(self.tree.names, self.tree.leaves, self.split, strict=True)
        rows = {name or "the batch": len(leaf) for name, leaf, split in named if split}
        if len(set(rows.values())) != 1:
            found = ", ".join(f"{name} has {length}" for name, length in rows.items())
            raise BatchError(
                f"The batch is cut along the first axis of its arrays, but {found or 'it has none'}."
                "\nName those that every microbatch gets whole in capture(..., unsplit=[...])."
            )
        return next(iter(rows.values()))

    def cuts(self, replicas: int, microbatches: int) -> list[slice]:
        """Replica by replica. Sizes differ by at most one row, and may be 0."""
        shares = _divide(slice(0, self.rows), replicas)
        return [piece for share in shares for piece in _divide(share, microbatches)]

    def holding(self, leaves: Iterable[torch.Tensor]) -> "Batch":
        batch = copy.copy(self)
        batch.given = batch.tree = self.tree.holding(leaves)
        return batch

    def filled(self, rows: int) -> "Batch":
        """With its rows repeated, if it has fewer."""
        repeated = self.select(torch.arange(rows) % self.rows) if self.rows < rows else self.tree
        return self.holding(repeated.leaves)

    def select(self, rows: slice | torch.Tensor, tree: Tree | None = None) -> Tree:
        tree = tree or self.tree
        pairs = zip(tree.leaves, self.split, strict=True)
        return tree.holding(leaf[rows] if split else leaf for leaf, split in pairs)

    def weights(self, cuts: Sequence[slice], loss_weight: LossWeight) -> list[float]:
        """What each piece's loss counts for, in proportion."""

        def weight(rows: slice) -> float:
            if callable(loss_weight):
                return _number(loss_weight(self.select(rows, self.given).build()))
            return 1.0 if loss_weight == "sum" else float(rows.stop - rows.start)

        return [weight(rows) if rows.start < rows.stop else 0.0 for rows in cuts]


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
    return [pattern for pattern in unsplit if not any(within(pattern, name) for name in names)]


def _divide(rows: slice, count: int) -> list[slice]:
    size, extra = divmod(rows.stop - rows.start, count)
    starts = [rows.start + i * size + min(i, extra) for i in range(count + 1)]
    return [slice(starts[i], starts[i + 1]) for i in range(count)]


@dataclass(frozen=True)
class Microbatch:
    """One replica's microbatch."""

    variant: Specialization
    data: Tree
    share: float
    rows: int = 1
    """Of the batch. If there are none for it, it has another piece's data."""
    fraction: float = 1.0
    """Of the batch's rows."""
    seed: int = 0
    counts: Counts | None = None
    """What `counts_of` gives, if another process has the data."""
    counts_alone: bool = False
    """It divides by its own counts, and not by its share of the whole batch's."""

    @property
    def empty(self) -> bool:
        return not self.rows

    @property
    def shares(self) -> Share:
        return Share(self.fraction, self.share)

    def key(self, part: int) -> torch.Tensor:
        return torch.tensor(divmod(mix(self.seed, part), 2**32), dtype=torch.uint32)

    def for_rank(self, rank: int, number: int, fed: torch.Tensor) -> torch.Tensor:
        """One device's own version of the trace's feed `number`, within a tensor-parallel group."""
        return fed[rank] if number in self.variant.by_rank else fed

    def known(self, value: int, weights: Tensors) -> torch.Tensor:
        """A value of the tape that the host has before the step."""
        variant = self.variant
        if value in variant.indices:
            return variant.indices[value]
        if value in variant.keys:
            return self.key(variant.keys[value])
        if value in variant.names:
            return weights[variant.names[value]]
        leaf = variant.leaves[value]
        return cast(self.data.names[leaf], self.data.leaves[leaf], variant.values[value])


def mix(*numbers: int) -> int:
    """A 63-bit seed that depends on every one of `numbers`."""
    return int.from_bytes(hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()) >> 1


def feeds(
    pieces: Sequence[Microbatch], weights: Tensors, wanted: Iterable[int]
) -> dict[int, dict[int, torch.Tensor]]:
    """What the host gives the `wanted` pieces, by the trace's numbers. `weights` are on the host."""
    counts = [counts_of(piece, weights) for piece in pieces]
    counted = [at for at, piece in enumerate(pieces) if piece.share]
    shares, first = [pieces[at].shares for at in counted], pieces[counted[0]]
    totals = []
    for number, count in enumerate(first.variant.counts.values()):
        columns = zip(*(counts[at][number] for at in counted), strict=True)
        pairs = zip(count.sources, columns, strict=True)
        given = {value: reduction.of(column, shares) for (value, reduction), column in pairs}
        known = functools.partial(first.known, weights=weights)
        totals.append(first.variant.compute(count.value, given, known))
    fed = {}
    for index in wanted:
        piece = pieces[index]
        variant, trace = piece.variant, piece.variant.trace
        stand_ins = {
            value: _fed_count(piece, count, own, total, weights).to(dtype_of(variant.values[value]))
            for (value, count), own, total in zip(
                variant.counts.items(), counts[index], totals, strict=True
            )
        }
        arrays = [_filled(trace.values[0], piece.share)] + [
            stand_ins[v] if v in stand_ins else piece.known(v, weights) for v in variant.fed
        ]
        fed[index] = dict(zip(trace.feeds, arrays, strict=True))
    return fed


def _fed_count(
    piece: Microbatch,
    count: FedCount,
    own: Sequence[torch.Tensor],
    total: torch.Tensor,
    weights: Tensors,
) -> torch.Tensor:
    if count.growth is None or (piece.counts_alone and piece.share):
        given = {value: each for (value, _), each in zip(count.sources, own, strict=True)}
        alone = piece.variant.compute(count.value, given, lambda v: piece.known(v, weights))
        # A piece with no labels adds 0 to a batch that has some, and not 0 / 0.
        return total if count.growth is None and not alone.any() else alone
    # Its sum is divided by its share of the whole count, and weighted by that share again.
    share = piece.share if piece.variant.pooling.by_loss else piece.fraction
    return total.double() * (share or 1) ** count.growth if count.growth else total


def counts_of(piece: Microbatch, weights: Tensors) -> Counts:
    if piece.counts is not None:
        return piece.counts
    counts, known = [], functools.partial(piece.known, weights=weights)
    for count in piece.variant.counts.values():
        try:
            counts.append(
                tuple(piece.variant.compute(value, {}, known) for value, _ in count.sources)
            )
        except (IndexError, RuntimeError) as error:
            raise BatchError(
                f"The labels of the loss at {count.source_line} cannot be counted: {error}\n"
                "Each must be the number of a class, or ignore_index."
            ) from error
    return tuple(counts)


def _filled(array: Array, number: float) -> torch.Tensor:
    return torch.full(array.shape, number, dtype=dtype_of(array))
