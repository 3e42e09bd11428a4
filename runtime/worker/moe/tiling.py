"""Lays out the rows of a device's experts in tiles, each of which is one call of a kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from piper.frontends.util.arrays import to_device

MOST_PADDED = 2
"""In a batched call no expert has more than so many even shares. Its other rows get tiles of their own."""


def tiles_for(rows: int, sizes: Sequence[int]) -> list[int]:
    """Sizes, given in ascending order, that cover `rows` with few calls and little padding."""
    *smaller, size = sizes
    whole, rest = divmod(rows, size)
    if not rest:
        return [size] * whole
    finer = tiles_for(rest, smaller) if smaller else [size]
    overhead = sizes[0] // 2  # what a call costs, in rows
    return [size] * whole + (finer if sum(finer) + overhead * (len(finer) - 1) < size else [size])


def rounded_up(rows: int) -> int:
    """At most an eighth more, and one of eight sizes for each doubling, as each size is compiled."""
    step = max(8, 1 << rows.bit_length() >> 4)
    return -(-rows // step) * step


class Group(NamedTuple):
    """The tile that all experts share."""

    shares: np.ndarray
    """How many of its rows each expert has."""
    shape: tuple[int, ...]
    """Of its rows, without their width."""


def ragged_group(counts: np.ndarray, is_steady: bool) -> Group:
    """Every expert has its own rows, and at least one: for none, torch's grouped matmul may leave a
    weight's gradient unwritten. `is_steady` says that the sum of `counts` is the same in every step."""
    shares = np.maximum(counts, 1)
    rows = int(shares.sum())
    return Group(shares, (rows if is_steady and counts.all() else rounded_up(rows),))


def batched_group(counts: np.ndarray) -> Group:
    """Every expert has as many rows as the busiest, within `MOST_PADDED`."""
    rows = rounded_up(min(int(counts.max()), MOST_PADDED * -(-int(counts.sum()) // len(counts))))
    return Group(np.full(len(counts), rows), (len(counts), rows))


class Tile(NamedTuple):
    expert: int | None
    """None for the group of all experts."""
    rows: slice


class Tiling:
    """Where each row lies among the tiles.

    Rows come device by device and then expert by expert. The group comes first, if there is one. The rows
    that it has no room for follow expert by expert, in tiles of the given sizes. All are padded.
    """

    def __init__(
        self, counts: np.ndarray, group: Group | None, sizes: Sequence[int], device: torch.device
    ) -> None:
        """`counts` has a row for each device that sent rows, and a column for each expert."""
        self.group, totals = group, counts.sum(0)
        shares = group.shares if group else np.zeros_like(totals)
        end = int(np.prod(group.shape)) if group else 0
        self.tiles = [Tile(None, slice(0, end))] if group else []
        rest = np.zeros_like(totals)  # where each expert's own tiles start
        for expert in np.flatnonzero(totals > shares).tolist():
            rest[expert] = end
            for size in tiles_for(int(totals[expert] - shares[expert]), sizes):
                self.tiles.append(Tile(expert, slice(end, end := end + size)))

        self._indices: tuple[torch.Tensor, torch.Tensor] | None = None
        """For each padded row its source, and for each row its place. None if rows stay as they are."""
        if len(counts) == 1 and end == totals.sum() and (totals == shares).all():
            return
        runs = counts.ravel()
        experts = np.tile(np.arange(len(totals)), len(counts)).repeat(runs)
        starts, earlier = runs.cumsum() - runs, (counts.cumsum(0) - counts).ravel()
        rank = np.arange(len(experts)) + (earlier - starts).repeat(runs)  # among its expert's rows
        first = (shares.cumsum() - shares)[experts]
        places = rank + np.where(rank < shares[experts], first, (rest - shares)[experts])
        # Padding repeats the real row before it: an expert need not be finite on zeros.
        sources, filled = np.zeros((2, end), int)
        sources[places], filled[places] = np.arange(len(places)), places
        sources = sources[np.maximum.accumulate(filled)]
        self._indices = to_device(sources, device), to_device(places, device)

    def pad(self, rows: torch.Tensor) -> torch.Tensor:
        return rows.index_select(0, self._indices[0]) if self._indices else rows

    def pad_with_zeros(self, rows: torch.Tensor) -> torch.Tensor:
        if not self._indices:
            return rows
        sources, places = self._indices
        return rows.new_zeros(len(sources), rows.shape[1]).index_copy_(0, places, rows)

    def part(self, padded: torch.Tensor, tile: Tile) -> torch.Tensor:
        """The rows of one tile, in the shape that its kernels take."""
        rows = padded[tile.rows]
        return rows.unflatten(0, self.group.shape) if self.group and tile.expert is None else rows

    def join(self, tiles: Sequence[torch.Tensor], empty: torch.Tensor) -> torch.Tensor:
        """The tiles' results in the order of the rows. `empty` is that for no rows."""
        flat = [tile.flatten(0, -2) for tile in tiles]
        padded = flat[0] if len(flat) == 1 else torch.cat([empty, *flat])
        return padded.index_select(0, self._indices[1]) if self._indices else padded
