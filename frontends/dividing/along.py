"""Where the rows or the tokens lie in an array, and which of them each device or piece has."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from piper.ir.regions import Array


class Along(NamedTuple):
    """An axis of an array that is `outer` times the positions times `inner`.

    The tokens of `[rows, tokens, width]` are `Along(1)`, and those of `[rows * tokens, width]` are
    `Along(0, outer=rows)`.
    """

    axis: int
    outer: int = 1
    inner: int = 1

    def length(self, shape: Sequence[int]) -> int:
        return shape[self.axis] // (self.outer * self.inner)

    def resized(self, array: Array, length: int) -> Array:
        shape = list(array.shape)
        shape[self.axis] = self.outer * length * self.inner
        return replace(array, shape=tuple(shape))

    def has_features(self, shape: Sequence[int]) -> bool:
        """Whether each position has a vector, and not just a number for each row."""
        return math.prod(shape[self.axis + 1 :]) * self.inner > 1 or len(shape) > 2

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "Along | None":
        """The same positions in the new shape, if they stay within one axis."""
        before = math.prod(old[: self.axis]) * self.outer
        after = math.prod(old[self.axis + 1 :]) * self.inner
        for axis in range(len(new)):
            outside, inside = math.prod(new[:axis]), math.prod(new[axis + 1 :])
            if outside and inside and before % outside == 0 and after % inside == 0:
                return Along(axis, before // outside, after // inside)
        return None


@dataclass(frozen=True)
class AxisLayout:
    """The positions that each device, or each piece, has of an axis of `length`.

    It may have positions that the axis lacks, as after `logits[:, :-1]`. Those hold the data of real
    ones, and are left out of every sum.
    """

    length: int
    shares: tuple[tuple[range, ...], ...]
    may_pad: bool = False
    """Whether other lengths would have such positions. All lengths must give the same regions."""

    @staticmethod
    def even(length: int, ways: int, may_pad: bool = False) -> "AxisLayout":
        size = -(-length // ways)
        shares = tuple((range(at * size, (at + 1) * size),) for at in range(ways))
        return AxisLayout(length, shares, may_pad)

    @staticmethod
    def zigzag(length: int, ways: int) -> "AxisLayout":
        """Each device has one early and one late run of tokens, so all have the same causal work."""
        runs = [run for (run,) in AxisLayout.even(length, 2 * ways).shares]
        return AxisLayout(length, tuple((runs[at], runs[-1 - at]) for at in range(ways)))

    @staticmethod
    def in_proportion(length: int, sizes: Sequence[int]) -> "AxisLayout":
        """Consecutive shares in the ratio of `sizes`. None is empty, if there are positions enough."""
        ends, total = [0], sum(sizes)
        for number, end in enumerate(accumulate(sizes), 1):
            nearest = (2 * end * length + total) // (2 * total)
            ends.append(min(max(nearest, ends[-1] + 1), length - len(sizes) + number))
        return AxisLayout(length, tuple((range(*pair),) for pair in pairwise(ends)))

    def size(self, share: int) -> int:
        return sum(map(len, self.shares[share]))

    @property
    def pads(self) -> bool:
        runs = (run for share in self.shares for run in share)
        return self.may_pad or any(run.start < 0 or run.stop > self.length for run in runs)

    def window(self, part: range) -> "AxisLayout":
        """The layout of a slice of the axis, for which no data moves."""
        shares = tuple(
            tuple(range(run.start - part.start, run.stop - part.start) for run in share)
            for share in self.shares
        )
        return replace(self, length=len(part), shares=shares)

    def shifted(self, by: int) -> "AxisLayout":
        """What each device has once the shares have gone so many places round a ring."""
        ways = len(self.shares)
        return replace(self, shares=tuple(self.shares[(at - by) % ways] for at in range(ways)))

    def of_one(self, share: int, piece: int) -> "AxisLayout":
        """The layout in which `piece` has the positions of `share`, such as a block of keys."""
        shares = (self.shares[share] if at == piece else own for at, own in enumerate(self.shares))
        return replace(self, shares=tuple(shares))

    def positions(self, share: int | None = None) -> torch.Tensor:
        """The positions of one share, or of each, as the rows of a matrix."""
        shares = self.shares if share is None else [self.shares[share]]
        return torch.stack(
            [torch.cat([torch.arange(r.start, r.stop) for r in own]) for own in shares]
        )

    def indices(self, share: int | None = None) -> torch.Tensor:
        """As `positions`, with the nearest real one for each that the axis lacks."""
        return self.positions(share).clamp(0, self.length - 1)


class Parts(NamedTuple):
    """A value that has been divided: one device's part of it, or that of each piece."""

    along: Along
    layout: AxisLayout
    values: tuple[int, ...]
