"""What a run's methods return."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from piper.timelines.timeline import Timeline


@dataclass(frozen=True)
class StepResult:
    loss: float
    grad_norm: float
    """The global norm of the gradients, before clipping."""
    aux: Any = None
    """What the loss function returned beside the loss, for the whole batch."""
    timeline: Timeline | None = None
    """Present if the step was profiled."""
    dropped: int = 0
    """How many times a token went without one of its experts, under `shard(..., drop=True)`."""
    skipped: bool = False
    """Whether the gradients were not finite, so that no weight, buffer or optimizer state changed."""


@dataclass(frozen=True)
class Evaluation:
    """Either the loss and `aux`, or what `outputs=` returned."""

    loss: float | None = None
    aux: Any = None
    outputs: Any = None


def loss_and_aux(returned: Any) -> Sequence[Any]:
    return (returned, None) if isinstance(returned, float) else returned
