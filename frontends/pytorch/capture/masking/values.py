"""What stands for the values of an export whose shapes, or whose Python numbers, depend on the data."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from piper.frontends.pytorch.capture.functionalize import Traced
from piper.frontends.pytorch.capture.unsupported import KEEP_SHAPES


@dataclass(frozen=True, eq=False)
class PickedPositions:
    """The positions that a mask picks."""

    mask: Traced
    """Without the last axes along which it was only repeated."""
    shape: tuple[int, ...]
    """The shape of the positions, in which each element of `mask` stands for a run of `repeats`."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def repeats(self) -> int:
        return self.size // max(self.mask.fake.numel(), 1)


@dataclass(eq=False)
class Selected:
    """A tensor with one entry along `axis` for each position that is picked."""

    dense: Traced
    """It has an entry for every position. Those that are not picked hold anything, even NaN."""
    axis: int
    selection: PickedPositions
    coordinates: tuple[int, ...] = ()
    """If it comes from `nonzero`: the axes of the mask along which its columns count."""
    counts_up: bool = False
    """Whether it is `arange` of the number that are picked."""
    length: int | None = None
    """Its size along `axis`, if the model's later operators take only one."""


@dataclass(frozen=True)
class SelectedBySample:
    """A `Selected` that was reshaped to `[samples, -1, ...]`, as if each sample had picked as many."""

    selected: Selected


@dataclass(frozen=True)
class DataNumber:
    """A Python number that was taken from a tensor."""

    tensor: Callable[[], Traced]
    """Records it as a 0-d tensor. Export gives such arithmetic no tags, so it is done where it is used."""
    count_of: PickedPositions | None = None


@dataclass(frozen=True)
class Unknown:
    """A value that cannot be recorded. It is refused only if a result needs it."""

    problem: str
    repair: str
    place: str


class Unmaskable(Exception):
    """Raised for a call that no mask can stand for. Its result is then `Unknown`."""

    def __init__(self, problem: str, repair: str = KEEP_SHAPES) -> None:
        super().__init__(problem, repair)


DataDependent = Selected | SelectedBySample | DataNumber | Unknown


def dense_of(value: Any) -> Any:
    """The tensor with all positions behind a `Selected`. Anything else is returned as it is."""
    return value.dense if isinstance(value, Selected) else value


def varying_axes(result: Any) -> list[int]:
    """The axes of an exported tensor whose sizes depend on the data."""
    return [axis for axis, size in enumerate(result.shape) if type(size) is not int]
