"""Keeps each exported function with the operations that were recorded for it, to compare the two."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import torch

from piper.frontends.experts import ExpertLayer
from piper.frontends.tape import Operation, Tape
from piper.frontends.util.slicing import ancestors

if TYPE_CHECKING:
    from piper.frontends.pytorch.capture.export import LossModule


@dataclass(frozen=True)
class RecordedCall:
    """One call of a PyTorch function: a loss, a part of a composed model, or an expert."""

    step: "LossModule"
    tape: Tape
    operations: Sequence[Operation]
    inputs: Sequence[int]
    """The tape's value for each array of the step's arguments."""
    weights: Mapping[str, int]
    """The same for the model's parameters and buffers."""
    trained: Sequence[str]
    results: Sequence[int]
    changes: Mapping[str, int]
    """What the buffers that change hold afterwards."""
    is_seeded: bool
    """Whether some random numbers became constants, as the function sets their seed."""

    @cached_property
    def needed(self) -> list[Operation]:
        """The operations that the results and the buffers take."""
        return ancestors(self.operations, [*self.results, *self.changes.values()])


@dataclass(frozen=True)
class TorchRouted(ExpertLayer):
    """A layer of PyTorch experts."""

    expert: Callable[..., torch.Tensor]
    """The user's own function of some rows and one expert's weights."""

    def run(self, inputs: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
        rows, counts, *stacks = inputs
        groups = zip(rows.split(counts.tolist()), *(each.unbind() for each in stacks), strict=True)
        return [torch.cat([self.expert(*group) for group in groups])]


_kept: ContextVar[list[RecordedCall] | None] = ContextVar("piper recordings", default=None)


@contextmanager
def keeping_recordings() -> Iterator[list[RecordedCall]]:
    """Collects the calls that are recorded inside the block."""
    kept: list[RecordedCall] = []
    token = _kept.set(kept)
    try:
        yield kept
    finally:
        _kept.reset(token)


def keep(recording: RecordedCall) -> None:
    kept = _kept.get()
    if kept is not None:
        kept.append(recording)
