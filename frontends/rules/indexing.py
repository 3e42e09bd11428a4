"""Lets a rule index with a 0-d tensor, as in `x[comm.rank]`, which torch would read as a number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

Select = Callable[[torch.Tensor, int, torch.Tensor], torch.Tensor]
"""The view of a tensor at one place along a dimension, where a tensor says which place."""


class TensorIndices(TorchFunctionMode):
    """Within it, such an index is taken by `select`, and the rest of the indices as usual."""

    def __init__(self, select: Select) -> None:
        super().__init__()
        self._select = select

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            tensor, index, *value = args
            indices = list(index) if isinstance(index, tuple) else [index]
            while places := [at for at, each in enumerate(indices) if _is_number(each)]:
                dimension = _dimension(indices, places[0], tensor.ndim)
                tensor = self._select(tensor, dimension, indices.pop(places[0]))
                args = tensor, tuple(indices), *value
        return function(*args, **(kwargs or {}))


def _is_number(index: Any) -> bool:
    return (
        isinstance(index, torch.Tensor)
        and not index.ndim
        and index.dtype in (torch.int32, torch.int64)
    )


def _dimension(indices: Sequence[Any], place: int, dimensions: int) -> int:
    """The one that the index at `place` applies to."""
    if any(index is Ellipsis for index in indices[:place]):
        return dimensions - sum(map(_dimensions_taken, indices[place:]))
    return sum(map(_dimensions_taken, indices[:place]))


def _dimensions_taken(index: Any) -> int:
    """How many of a tensor's dimensions one index applies to. A mask takes as many as it has."""
    if index is None or isinstance(index, bool):
        return 0
    if isinstance(index, list | tuple | np.ndarray):
        index = torch.tensor(index)
    is_mask = isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)
    return index.ndim if is_mask else 1
