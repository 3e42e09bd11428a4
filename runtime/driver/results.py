"""What a run's methods return."""

from dataclasses import dataclass
from typing import Any

from piper.runtime.driver.step import StepOutcome
from piper.timelines.timeline import Timeline


@dataclass(frozen=True)
class StepResult:
    """What `run.step` returns: the loss of the whole batch, and what else the step found."""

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
    """What `run.evaluate` returns: either the loss and `aux`, or the result of `outputs=`."""

    loss: float | None = None
    aux: Any = None
    outputs: Any = None


def step_result(outcome: StepOutcome) -> StepResult:
    loss, aux = loss_and_aux(outcome.returned)
    return StepResult(
        loss, outcome.grad_norm, aux, outcome.timeline, outcome.dropped, not outcome.updated
    )


def loss_and_aux(returned: Any) -> tuple[float, Any]:
    """Splits the loss function's result, which is a float or a pair."""
    return (returned, None) if isinstance(returned, float) else returned
