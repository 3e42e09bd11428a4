"""Draws the masks of transformers' SpecAugment with torch, as a trace would keep one draw from NumPy."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import nn

_DRAWING = "_compute_mask_indices"
"""Each of transformers' speech models has its own copy of this private function."""


@contextmanager
def drawing_spans(model: nn.Module) -> Iterator[list[object]]:
    """Inside the block, `model` draws with `random_spans`. The list gets an entry for each call."""
    calls: list[object] = []

    def stand_in(*args: Any, **kwargs: Any) -> torch.Tensor:
        calls.append(None)
        return random_spans(*args, **kwargs)

    names = {kind.__module__ for each in model.modules() for kind in type(each).__mro__}
    files = [sys.modules[name] for name in names if name.startswith("transformers.models.")]
    with ExitStack() as stack:
        for file in (file for file in files if hasattr(file, _DRAWING)):
            stack.enter_context(mock.patch.object(file, _DRAWING, stand_in))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "To copy construct from a tensor")
        yield calls


def random_spans(
    shape: tuple[int, int],
    mask_prob: float,
    mask_length: int,
    attention_mask: torch.Tensor | None = None,
    min_masks: int = 0,
) -> torch.Tensor:
    """A mask of spans that start at distinct random places, with the distribution of transformers' own.

    A row of length n has `mask_prob * n / mask_length` spans, rounded up or down at random. They stay
    clear of the padding on the right.
    """
    rows, size = shape
    if not 1 <= mask_length <= size:
        raise ValueError(f"mask_length is {mask_length}, but must be from 1 to the length, {size}.")
    device = None if attention_mask is None else attention_mask.device
    rounding, positions = torch.rand([], device=device), torch.arange(size, device=device)

    def spans_in(lengths: torch.Tensor) -> torch.Tensor:
        wanted = (mask_prob * lengths / mask_length + rounding).long().clamp(min=min_masks)
        room = (lengths - mask_length + 1).clamp(min=0)
        return torch.minimum(wanted.clamp(max=size // mask_length), room)

    full = torch.full([1, 1], size, device=device)
    lengths = full if attention_mask is None else attention_mask.sum(-1, keepdim=True).long()
    counts = spans_in(lengths)
    order = torch.rand(rows, size, device=device).masked_fill(positions > lengths - mask_length, 2)
    started = (order.argsort(1).argsort(1) < counts).cumsum(1)
    ended = nn.functional.pad(started, (mask_length, 0))[:, :size]
    # If a full row would have spans, transformers masks the last position of a row that has none.
    is_marked = (counts == 0) & (spans_in(full) > 0) & (positions == size - 1)
    return (started > ended) | is_marked
