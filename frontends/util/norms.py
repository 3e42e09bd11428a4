"""The squared norm of torch tensors, for clipping."""

from collections.abc import Sequence

import torch

MOST_ELEMENTS = 2**31 - 1
"""The longest dot product that cuBLAS takes."""


def squared_norm(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The sum of the squares of all elements, in float64.

    16-bit tensors are summed in float32, so that it matters little how they are cut.
    """
    squares = [
        torch.vdot(flat, flat).real
        if flat.itemsize > 2
        else torch.linalg.vector_norm(flat, dtype=torch.float32).square()
        for tensor in tensors
        for flat in _pieces(tensor.reshape(-1))
    ]
    return torch.stack(squares).double().sum()


def _pieces(flat: torch.Tensor) -> Sequence[torch.Tensor]:
    return flat.split(MOST_ELEMENTS) if len(flat) > MOST_ELEMENTS else [flat]
