"""How a value in a microbatch of the batch relates to the same value for the whole batch.

With `share` for the microbatch's fraction of the rows, `growth` is the power of `share` by which the two
differ in scale: 1 for the batch's length and for a sum over it, and 0 for a weight, a row's own result or
a mean.
"""

import operator
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal, NamedTuple

import numpy as np

from piper.frontends.batch_axis.steps import Step

Blocks = tuple[int, ...]
"""How rows lie along an axis. Each block has all rows in order, with so many elements for each: `(1,)`
is the batch's own axis, `(S,)` its flattened tokens, and `(1, 1)` two of its arrays end to end."""

Terms = tuple[tuple[float, Step], ...]
"""The growths of the terms that a value adds up, each with a step that such a term comes from."""


class Cause(Enum):
    """Why the microbatches' results may not be the whole batch's."""

    MIXES = auto()
    """Rows are sliced, regrouped, sorted, selected or accumulated."""
    LENGTH = auto()
    """The batch's length, or the positions of its rows, serve as values."""
    POOLS = auto()
    """A number that was pooled over the rows is not used linearly."""
    REUSES = auto()
    """Such a number is applied to the rows."""
    STATISTIC = auto()
    """Likewise, within a layer."""
    BATCH_NORM = auto()
    PAIRS = auto()
    """Every row meets every other, as in a contrastive loss."""
    UNKNOWN = auto()
    SAME_NOISE = auto()
    MADE_UP_GRADIENT = auto()


class CountUse(NamedTuple):
    """An input of a step for which the host can feed the whole batch's count, times `share ** growth`."""

    step: Step
    value: int
    growth: float
    power: float
    """The step's result grows as this power of the count: -1 for a divisor, and 0 for a guard."""


@dataclass(frozen=True)
class Objection:
    """One reason why the microbatches' results may not be the whole batch's, and where it arises."""

    cause: Cause
    step: Step
    text: str
    """What the model does, to follow "The loss"."""
    spoils: frozenset[CountUse] = field(default=frozenset(), compare=False)
    """The counts behind it, which must then be each microbatch's own."""
    layers: int = field(default=0, compare=False)
    """If it works on statistics of several numbers: `Trail.layers` of those."""


@dataclass(frozen=True)
class Shared:
    """A value that every microbatch has as the whole batch does, times `share ** growth`."""

    growth: float = 0
    zero: bool = False


@dataclass(frozen=True)
class Rows:
    """A value of which a microbatch has its own rows, times `share ** growth`."""

    axis: int
    blocks: Blocks
    growth: float = 0
    order: Step | None = None
    """The sort that has permuted the axis since it had these blocks."""
    blank: bool = False
    """All positions along the axis are alike, or random, so it fits any blocks."""
    zero: bool = False


@dataclass(frozen=True, eq=False)
class Index:
    """Integers that follow from each element's position along an axis with rows."""

    axis: int
    size: int
    positions: np.ndarray[Any, Any]
    values: np.ndarray[Any, Any]
    """At those positions, which are all but the middle of a very long axis."""
    origin: Step
    blocks: Blocks | None = None
    """Those of the axis, once it has been sorted by `origin`."""
    inverse: bool = False
    """It undoes that sort."""


@dataclass(frozen=True, eq=False)
class Columns:
    """Several indices for each row, side by side along the last axis."""

    columns: tuple["Kind", ...]


@dataclass(frozen=True)
class Fragment:
    """A value from some of the rows, as in a Python loop, which may yet be joined with the rest."""

    axis: int | None
    """None for a single position, or a sum over positions."""
    blocks: Blocks
    """The blocks of the axis that it was cut from."""
    origin: Step
    span: range | None
    """Its positions on that axis. None once several have been added up."""
    addends: tuple[tuple[Hashable, range], ...] = ()
    """If it is a sum: each computation that it adds, and on which positions."""
    growth: float = 0


@dataclass(frozen=True)
class Filling:
    """Rows to which a Python loop is writing, one after another."""

    rows: Rows
    origin: Step
    form: Hashable
    """How the rows were computed before the loop."""
    written: Hashable = None
    """What it writes to each, and where."""
    filled: int = 0


@dataclass(frozen=True)
class Pooled:
    """A value that was reduced over the batch's axis."""

    combine: Literal["sum", "max", "min"] | None
    """How the microbatches' values give the whole's.

    A sum is weighted by `share ** (1 - growth)`. With None, it is a function of other pooled values, or
    cannot be put together at all.
    """
    terms: Terms
    bends: frozenset[Objection] = frozenset()
    """What is wrong with it as a loss: the steps behind it that are not linear over the batch."""
    wide: bool = False
    """Each reduction behind it gave several numbers, as those of a balance loss do."""
    tracked: bool = False
    """Each reduction behind it updates the model's state, as those of BatchNorm do."""
    has_length: bool = False
    """It is a function of the batch's length too, of which a microbatch's trace has the wrong one."""

    @property
    def growth(self) -> float:
        return max(growth for growth, _ in self.terms)


@dataclass(frozen=True)
class Mixed:
    """A value with no known relation to the whole batch's. Its trail says why."""

    terms: Terms = ()
    """The terms of the pooled values that were added to it."""


Kind = Shared | Rows | Index | Columns | Fragment | Filling | Pooled | Mixed


class Trail(NamedTuple):
    """What went into a value. Each field is a union over all the values that it is computed from."""

    objections: frozenset[Objection] = frozenset()
    uses: frozenset[CountUse] = frozenset()
    layers: int = 0
    """The arrays of weights behind it, as a set of bits."""
    late: bool = False
    """The host cannot compute it before the step."""
    fresh: bool = False
    """It stems from Piper's random key, which differs from microbatch to microbatch."""

    @staticmethod
    def of(trails: Iterable["Trail"]) -> "Trail":
        union = Trail()
        for trail in trails:
            if trail != union:
                union = Trail._make(map(operator.or_, union, trail))
        return union


class Fact(NamedTuple):
    """All that is known of a value."""

    kind: Kind
    trail: Trail
    form: Hashable
    """Equal for values that are computed alike, be it from different fragments."""


def is_zero(kind: Kind) -> bool:
    return isinstance(kind, Shared | Rows) and kind.zero
