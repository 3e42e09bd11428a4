"""The indices that `nonzero` gives. Indexing with those is the same as with its mask."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from piper.frontends.pytorch.capture.arguments import Arguments
from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.masking.masker import Masker
from piper.frontends.pytorch.capture.masking.values import PickedPositions, Selected

aten = torch.ops.aten

_CASTS = ("alias", "clone", "contiguous", "detach", "to")
_TRANSPOSES = ("numpy_T", "permute", "t", "transpose")


def counting(masker: Masker, shape: Sequence[int], axis: int) -> Any:
    """The indices along one axis, which broadcast to `shape`."""
    sizes = [shape[axis], *[1] * (len(shape) - axis - 1)]
    return masker.reshape(masker.make(aten.arange.default, shape[axis]), sizes)


def column(masker: Masker, selection: PickedPositions, axis: int) -> Selected:
    """The picked positions' indices along one axis of the mask."""
    spread = masker.expand(counting(masker, selection.shape, axis), selection.shape)
    dense = masker.reshape(masker(aten.contiguous.default, spread), [selection.size])
    return Selected(dense, 0, selection, (axis,))


def columns(masker: Masker, selection: PickedPositions) -> list[Selected]:
    return [column(masker, selection, axis) for axis in range(len(selection.shape))]


def nonzero(masker: Masker, mask: Traced) -> Selected:
    selection = masker.selection(mask)
    matrix = masker(aten.stack.default, [each.dense for each in columns(masker, selection)], 1)
    return Selected(matrix, 0, selection, tuple(range(len(selection.shape))))


def kept_track_of(masker: Masker, name: str, arguments: Arguments, made: Any) -> Any:
    """`made`, which a call has given, with the columns of `nonzero` that it still holds."""
    x: Selected = arguments["self"]
    if not x.coordinates:
        return made
    if name in _CASTS + _TRANSPOSES and made.dense.fake.dtype == torch.int64:
        return replace(made, coordinates=x.coordinates)
    is_matrix = x.dense.fake.ndim == 2 and x.dense.fake.shape[1 - x.axis] == len(x.coordinates)
    if name == "select" and is_matrix:
        return column(masker, x.selection, x.coordinates[arguments["index"]])
    if name == "unbind" and is_matrix:
        return [column(masker, x.selection, axis) for axis in x.coordinates]
    return made


def gathered_at(masker: Masker, gather: Arguments) -> Selected | None:
    """If `gather` takes whole slices at a column of `nonzero`: that column, with their axis."""
    x, index = gather["self"], gather["index"]
    if not isinstance(x, Traced) or not isinstance(index, Selected) or len(index.coordinates) != 1:
        return None
    axis, shape = gather["dim"] % x.fake.ndim, list(index.dense.fake.shape)
    shape[axis] = x.fake.shape[axis]
    if axis != index.axis or shape != list(x.fake.shape):
        return None
    return replace(column(masker, index.selection, *index.coordinates), axis=axis)
