"""What a run's methods return."""

from dataclasses import dataclass
from typing import Any

from piper.runtime.driver.step import StepOutcome
from piper.timelines.timeline import Timeline


@dataclass(frozen=True)
class StepResult:
    """What `Run.step` returns.

    Attributes:
        loss: The loss of the whole batch, before the update.
        grad_norm: The global norm of the gradients, before clipping.
        aux: What the loss function returned beside the loss, for the whole batch.
        timeline: The step's `Timeline` if it was profiled, and else None.
        dropped: How many times a token went without one of its experts, under `shard(..., drop=True)`.
        skipped: Whether the gradients were not finite, so that no weight, buffer or optimizer state
            changed.
    """

    loss: float
    grad_norm: float
    aux: Any = None
    timeline: Timeline | None = None
    dropped: int = 0
    skipped: bool = False


@dataclass(frozen=True)
class Evaluation:
    """What `Run.evaluate` returns.

    Attributes:
        loss: The loss of the whole batch. None if `outputs=` was given.
        aux: What the loss function returned beside the loss.
        outputs: What the function given as `outputs=` returned, for the whole batch.
    """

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
