"""Reads and writes at the positions of a mask, or at the indices that `nonzero` gives for them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from piper.frontends.pytorch.capture.arguments import leaves_of
from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.masking.coordinates import columns, counting
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.values import (
    PickedPositions,
    Selected,
    Unmaskable,
    dense_of,
)

aten = torch.ops.aten
Index = Traced | Selected | None


def is_mask(index: Any) -> bool:
    tensor = dense_of(index)
    return isinstance(tensor, Traced) and tensor.fake.dtype in (torch.bool, torch.uint8)


class _Masked(NamedTuple):
    """Indices that amount to one mask over neighbouring axes of a tensor."""

    first: int
    rank: int
    """How many axes are indexed. If the mask has more, each entry can be picked several times."""
    selection: PickedPositions


def _as_mask(masker: Masker, table: Traced | Selected, indices: Sequence[Index]) -> _Masked | None:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    first, index = given[0]
    if len(given) == 1 and is_mask(index):
        if isinstance(table, Selected) != isinstance(index, Selected):
            raise Unmaskable("A mask indexes a tensor of which another mask has picked entries")
        if isinstance(table, Selected) and isinstance(index, Selected):
            masker.shared_selection([table, index], "index")
            if first + index.axis != table.axis:
                return None
            index = masker.fill(index, 0)
        assert isinstance(index, Traced)
        return _Masked(first, index.fake.ndim, masker.selection(index))
    if isinstance(table, Selected) or not isinstance(index, Selected):
        return None
    selection = index.selection
    for column, (axis, each) in enumerate(given):
        if not isinstance(each, Selected) or each.dense.fake.ndim != 1 or axis != first + column:
            return None
        if each.coordinates != (column,) or each.selection is not selection:
            return None
    fits = tuple(table.fake.shape[first:][: len(given)]) == selection.shape[: len(given)]
    return _Masked(first, len(given), selection) if fits else None


class _Lookup(NamedTuple):
    """Valid indices for all positions, with what they read."""

    indices: list[Traced | None]
    entries: Selected
    shape: Sequence[int]
    """The shape of the entries as the indices give them, which may have the mask's axes apart."""


def _lookup(masker: Masker, table: Traced | Selected, indices: Sequence[Index]) -> _Lookup:
    """Reads `table[indices]` for all positions, with valid indices at those that are not picked."""
    spelled: list[Index] = []
    for index in indices:
        if isinstance(index, Traced) and is_mask(index):
            spelled += columns(masker, masker.selection(index))
        else:
            spelled.append(index)
    picked: list[Selected] = leaves_of(spelled, Selected)
    axes = [axis for axis, index in enumerate(spelled) if index is not None]
    if isinstance(table, Selected):
        along_positions = spelled[table.axis] if table.axis in axes else None
        if not isinstance(along_positions, Selected) or not along_positions.counts_up:
            picked = []
    if not picked or any(map(is_mask, spelled)):
        raise Unmaskable("An index takes some of the entries that a mask has picked")
    selection = masker.shared_selection(picked + leaves_of(table, Selected), "index")
    [back, *others] = {each.dense.fake.ndim - each.axis for each in picked}
    fixed = [each.fake.shape for each in leaves_of(spelled, Traced)]
    if others or any(len(shape) >= back and shape[-back] > 1 for shape in fixed):
        raise Unmaskable("Indices of which a mask has picked some are paired with others")
    rank = max([*map(len, fixed), *(each.dense.fake.ndim for each in picked)])
    # With the mask's axes apart, it can be seen that each of the batch's rows reads only itself.
    apart = selection.shape if rank == 1 and isinstance(table, Traced) else None
    whole = dense_of(table)

    def dense(axis: int, index: Index) -> Any:
        if not isinstance(index, Selected):
            return index
        if isinstance(table, Selected) and axis == table.axis:
            positions = masker.make(aten.arange.default, selection.size)
            return masker.reshape(positions, index.dense.fake.shape)
        if apart and index.coordinates and index.selection.shape == apart:
            if apart[index.coordinates[0]] <= whole.fake.shape[axis]:
                return masker.expand(counting(masker, apart, index.coordinates[0]), apart)
        return masker.reshape(masker.fill(index), apart or index.dense.fake.shape)

    given = [dense(axis, index) for axis, index in enumerate(spelled)]
    entries = masker(aten.index.Tensor, whole, given)
    # Indexing puts the indices' axes first, unless the indices are side by side.
    are_adjacent = axes[-1] - axes[0] < len(axes)
    shape, axis = entries.fake.shape, rank - back + (axes[0] if are_adjacent else 0)
    if apart:
        entries = masker.reshape(
            entries, [*shape[:axis], selection.size, *shape[axis + len(apart) :]]
        )
    return _Lookup(given, Selected(entries, axis, selection), shape)


def read(masker: Masker, table: Traced | Selected, indices: Sequence[Index]) -> Selected:
    """`table[indices]`."""
    masked = _as_mask(masker, table, indices)
    if masked is None:
        return masker.guarded(_lookup(masker, table, indices).entries)
    first, rank, selection = masked
    dense = dense_of(table)
    before, after = dense.fake.shape[:first], dense.fake.shape[first + rank :]
    if more := selection.shape[rank:]:
        dense = masker.reshape(dense, [*before, *selection.shape[:rank], 1, *after])
        sizes = [*before, *selection.shape[:rank], math.prod(more), *after]
        dense = masker(aten.expand.default, dense, sizes)
    dense = masker.reshape(dense, [*before, selection.size, *after])
    return masker.guarded(Selected(dense, first, selection))


def masked_select(masker: Masker, x: Traced | Selected, mask: Traced | Selected) -> Selected:
    if isinstance(x, Traced) and isinstance(mask, Traced):
        shape = torch.broadcast_shapes(x.fake.shape, mask.fake.shape)
        x, mask = masker.expand(x, shape), masker.expand(mask, shape)
    elif len({each.dense.fake.shape for each in leaves_of([x, mask], Selected)}) > 1:
        raise Unmaskable("masked_select broadcasts entries that another mask has picked")
    return read(masker, x, [mask])


def written(
    masker: Masker,
    table: Traced | Selected,
    indices: Sequence[Index],
    values: Traced | Selected,
    accumulate: bool,
) -> Any:
    """The dense `table` after `table[indices] = values`, or after `values` were added there."""
    whole = dense_of(table)
    masked = _as_mask(masker, table, indices)
    if masked is None:
        if not accumulate:
            raise Unmaskable(
                "An assignment takes indices that were computed from those that a mask has picked",
                "Make a mask of the positions to write, or add the values with index_add.",
            )
        dense_indices, like, as_indexed = _lookup(masker, table, indices)
        shape = like.dense.fake.shape
        terms = _lined_up(masker, values, like.selection, len(shape) - like.axis)
        terms = masker.fill(replace(like, dense=masker.expand(terms, shape)), 0)
        return masker(
            aten.index_put.default, whole, dense_indices, masker.reshape(terms, as_indexed), True
        )

    first, rank, selection = masked
    after = whole.fake.ndim - first - rank
    if isinstance(values, Traced) and not (first or accumulate or selection.shape[rank:]):
        if values.fake.ndim == after + 1 and len(values.fake) > 1:
            return _written_in_order(masker, whole, selection, values)
    if isinstance(values, Selected) and not (first or accumulate or selection.shape[rank:]):
        fits = values.dense.fake.shape[1:] == whole.fake.shape[rank:]
        if fits and not masker.are_same(selection, values.selection):
            mask = masker.mask(selection, [*selection.shape, *[1] * after])
            return masked_scatter(masker, whole, mask, values)
    new = masker.cast(_lined_up(masker, values, selection, after + 1), whole.fake.dtype)
    if new.fake.ndim > after:
        axis = new.fake.ndim - after - 1
        positions = selection.shape if isinstance(values, Selected) else [1] * len(selection.shape)
        before, rest = new.fake.shape[max(0, axis - first) : axis], new.fake.shape[axis + 1 :]
        new = masker.reshape(new, [*before, *positions, *rest])
    mask = masker.mask(selection, [*selection.shape, *[1] * after])
    if selection.shape[rank:]:
        mask, new = _once_for_each_entry(masker, masked, mask, new, accumulate)
    new = masker(aten.add.Tensor, whole, new) if accumulate else new
    return masker(aten.where.self, mask, new, whole)


def _lined_up(
    masker: Masker, values: Traced | Selected, selection: PickedPositions, back: int
) -> Traced:
    """Dense values for an assignment, whose positions are their axis number `-back`."""
    if isinstance(values, Selected):
        if (
            masker.are_same(selection, values.selection)
            and values.dense.fake.ndim - values.axis == back
        ):
            return values.dense
        raise Unmaskable(
            "An assignment pairs up entries that different masks have picked",
            "If the masks are equal, index both tensors with one of them.",
        )
    if values.fake.ndim >= back and values.fake.shape[-back] > 1:
        raise Unmaskable(
            "An assignment spreads a fixed number of values over the entries that a mask picks",
            "Use masked_scatter, or torch.where with values for all positions.",
        )
    return values


def _written_in_order(
    masker: Masker, table: Traced, selection: PickedPositions, values: Traced
) -> Any:
    """`table[mask] = values`, with one row of `values` for each position that is picked."""
    rows, rest = len(values.fake), table.fake.shape[len(selection.shape) :]
    masker.recorder.check(
        masker(aten.eq.Scalar, masker.count(selection), rows),
        "The mask must pick as many positions as there are values.",
    )
    mask = masker.mask(selection, [*selection.shape, *[1] * len(rest)])
    source = masker.expand(masker.cast(values, table.fake.dtype), [rows, *rest])
    return masker(aten.masked_scatter.default, table, mask, source)


def spread_like(masker: Masker, operand: Any, like: Selected) -> Any:
    """An operand with one row for each picked position, as in `x[mask] + features`, at those positions.

    Any other operand is returned as it is.
    """
    has_rows = isinstance(operand, Traced) and operand.fake.ndim == like.dense.fake.ndim
    if not has_rows or like.axis or len(operand.fake) == 1:
        return operand
    selection = like.selection
    table = masker(aten.new_zeros.default, operand, [*selection.shape, *operand.fake.shape[1:]])
    dense = _written_in_order(masker, table, selection, operand)
    return Selected(masker.reshape(dense, [selection.size, *operand.fake.shape[1:]]), 0, selection)


def _once_for_each_entry(
    masker: Masker, masked: _Masked, mask: Traced, new: Traced, accumulate: bool
) -> tuple[Traced, Traced]:
    """Reduces the mask's axes that index nothing. Values for one entry add up, or the last one stays."""
    shape, rank = masked.selection.shape, masked.rank
    trailing = mask.fake.shape[len(shape) :]
    kept = mask
    if not accumulate:
        flat = masker.reshape(mask, [*shape[:rank], -1])
        ranks = masker(aten.cumsum.default, flat, -1)
        is_last = masker(aten.eq.Tensor, ranks, masker(aten.sum.dim_IntList, flat, [-1], True))
        kept = masker.reshape(masker(aten.logical_and.default, flat, is_last), mask.fake.shape)
    axes = [axis - len(shape) - len(trailing) for axis in range(rank, len(shape))]
    terms = masker(aten.where.ScalarOther, kept, new, False)
    total = masker(aten.sum.dim_IntList, terms, axes, dtype=new.fake.dtype)
    return masker(aten.any.dims, mask, axes), total


def masked_scatter(masker: Masker, x: Traced, mask: Traced, source: Selected) -> Any:
    """`x.masked_scatter(mask, source)`, where a mask has picked `source` too."""
    selection, dense = masker.selection(masker.expand(mask, x.fake.shape)), source.dense
    if source.axis:
        raise Unmaskable("masked_scatter takes entries that a mask has picked along a later axis")
    if masker.are_same(selection, PickedPositions(source.selection.mask, (dense.fake.numel(),))):
        return masker(aten.where.self, mask, masker.reshape(dense, x.fake.shape), x)
    picked = masker.mask(source.selection, [source.selection.size])
    enough = masker.count(source.selection, dense.fake.numel() // source.selection.size)
    masker.recorder.check(
        masker(aten.le.Tensor, masker.count(selection), enough),
        "masked_scatter needs a value for each position that its mask picks.",
    )
    in_order = masker(
        aten.index_select.default, masker.fill(source), 0, masker.picked_first(picked)
    )
    return masker(aten.masked_scatter.default, x, mask, in_order)


def packed(masker: Masker, x: Selected, samples: int) -> Any:
    """The picked entries themselves, whose number is known. Each of the `samples` must have as many."""
    assert x.length is not None
    shape, size, count = x.dense.fake.shape, x.selection.size // samples, x.length // samples
    mask = masker.mask(x.selection, [samples, size])
    fits = masker(aten.eq.Scalar, masker(aten.sum.dim_IntList, mask, [1]), count)
    scope = " in each sample" if samples > 1 else ""
    masker.recorder.check(
        masker(aten.all.default, fits), f"The mask must pick {count} entries{scope}."
    )
    before, after = shape[: x.axis], shape[x.axis + 1 :]
    places = masker(aten.slice.Tensor, masker.picked_first(mask), 1, 0, count)
    indices = [*[None] * x.axis, counting(masker, [samples, count], 0), places]
    table = masker.reshape(masker.fill(x), [*before, samples, size, *after])
    return masker.reshape(masker(aten.index.Tensor, table, indices), [*before, x.length, *after])
