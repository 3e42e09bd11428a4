"""What the host does so that microbatches give the whole batch's counts and metrics.

It is found for one trace, and names values by the model's lines, so that it holds for every shape.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from piper.errors import BatchError
from piper.frontends.tape import Operation, Tape


class InputSite(NamedTuple):
    """An input of an operation, named by the model's line so that it holds for traces of any shape."""

    name: str
    source: str
    later: int
    """How many operations of that name the line has after it."""
    position: int


class InputSites:
    """Converts between one tape's operations and their `InputSite`s."""

    def __init__(self, tape: Tape) -> None:
        self._lines: dict[tuple[str, str], list[Operation]] = defaultdict(list)
        for operation in reversed(tape.operations):
            self._lines[operation.name, operation.source].append(operation)

    def of(self, operation: Operation, position: int) -> InputSite:
        line = operation.name, operation.source
        return InputSite(*line, self._lines[line].index(operation), position)

    def operation(self, place: InputSite) -> Operation:
        operations = self._lines[place.name, place.source]
        if place.later >= len(operations):
            raise BatchError(
                f"For this microbatch the model leaves out the {place.name} at {place.source}, which "
                "it has for the captured batch.\nCapture and compile with such a batch."
            )
        return operations[place.later]

    def value(self, place: InputSite) -> int:
        return self.operation(place).inputs[place.position]


class Share(NamedTuple):
    """What one microbatch counts for."""

    of_rows: float
    of_loss: float
    recount: float = 1.0
    """Turns what it has divided by its island's count into what the whole batch's count would give."""


class PartialReduction(NamedTuple):
    """A `Reduction` of some of the microbatches, which merges with that of others."""

    how: str
    value: torch.Tensor | int | float
    """A plain sum of scalars is a number, which is the quickest to add up and to send."""
    common: torch.Tensor | None = None
    """For a mean: the value that all of them have, which keeps a shared array exact and in its type."""

    def merge(self, other: "PartialReduction") -> "PartialReduction":
        if not isinstance(self.value, torch.Tensor) or not isinstance(other.value, torch.Tensor):
            return PartialReduction(self.how, self.value + other.value)
        common = self.common
        if common is None or other.common is None or not torch.equal(common, other.common):
            common = None
        return PartialReduction(self.how, _reduced(self.how, [self.value, other.value]), common)


@dataclass(frozen=True)
class Reduction:
    """How the microbatches' values of an array without rows give the whole batch's."""

    how: Literal["sum", "max", "min"] = "sum"
    growth: float = 0
    """For a sum: 1 adds the values up, and 0 takes their mean."""
    by_loss: bool = False
    """Whether a mean weights the microbatches as the loss does, and not by their rows."""
    is_counted: bool = False
    """Whether a fed count went into the values."""

    def partial(self, parts: Sequence[torch.Tensor], shares: Sequence[Share]) -> PartialReduction:
        """Reduces the values of some of the microbatches."""
        if self.is_counted and any(share.recount != 1 for share in shares):
            pairs = zip(parts, (share.recount for share in shares), strict=True)
            parts = [part * factor if factor else torch.zeros_like(part) for part, factor in pairs]
        if self.how != "sum":
            return PartialReduction(self.how, _reduced(self.how, parts))
        if self.growth == 1 and not (parts[0].ndim or parts[0].is_complex()):
            return PartialReduction("sum", sum(part.item() for part in parts))
        if self.growth == 1:
            return PartialReduction("sum", _reduced("sum", [_widened(part) for part in parts]))
        is_common = not self.growth and all(torch.equal(part, parts[0]) for part in parts)
        fractions = (share.of_loss if self.by_loss else share.of_rows for share in shares)
        wide = torch.promote_types(parts[0].dtype, torch.float64)
        pairs = zip(parts, fractions, strict=True)
        terms = [x.to(wide) * f ** (1 - self.growth) for x, f in pairs if f]
        total = _reduced("sum", terms or [torch.zeros_like(parts[0], dtype=wide)])
        return PartialReduction("sum", total, parts[0] if is_common else None)

    def finish(self, partial: PartialReduction, whole: Share = Share(1.0, 1.0)) -> torch.Tensor:  # noqa: B008
        """The result, given that of all microbatches. Their shares were in proportion to `whole`."""
        if partial.common is not None:
            return partial.common
        if not isinstance(partial.value, torch.Tensor):
            is_whole = isinstance(partial.value, int)
            return torch.tensor(partial.value, dtype=torch.int64 if is_whole else torch.float64)
        scale = whole.of_loss if self.by_loss else whole.of_rows
        if self.how != "sum" or self.growth == 1 or scale == 1:
            return partial.value
        return partial.value.div(scale ** (1 - self.growth))


def _reduced(how: str, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if len(parts) == 1:
        return parts[0]
    stacked = torch.stack(list(parts))
    if how == "sum":
        return stacked.sum(0)
    return stacked.amax(0) if how == "max" else stacked.amin(0)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    is_inexact = tensor.is_floating_point() or tensor.is_complex()
    return tensor.to(
        torch.promote_types(tensor.dtype, torch.float64 if is_inexact else torch.int64)
    )


Sources = tuple[tuple[InputSite, Reduction], ...]
"""The sums, means and extremes over the batch from which a value follows."""


class GlobalCount(NamedTuple):
    """An input for which each microbatch is fed the whole batch's value, times `share ** growth`."""

    place: InputSite
    growth: float
    sources: Sources
    power: float
    """As in `CountUse`."""


@dataclass(frozen=True)
class Pooling:
    """The counts and the metrics that the host works out over the whole batch."""

    counts: tuple[GlobalCount, ...] = ()
    metrics: tuple[tuple[int, Sources], ...] = ()
    """The results that the host computes from their sources, by position."""
    by_loss: bool = False
    """Whether a microbatch's `share` is that of the loss, and not of the rows."""
    has_uncounted_terms: bool = False
    """Whether the loss has `counts`, and also terms that none of them scales."""


NO_POOLING = Pooling()
