"""Arithmetic on the sections of a cut, such as the queries, keys and values of a fused matrix."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from piper.ir.sharding import Cut

Bounds = Mapping[int, set[int]]
"""For some values: the places along the cut axis at which sections should begin."""


def bounds_of(cut: Cut) -> list[int]:
    """Where its sections begin, and where the last one ends."""
    return list(accumulate(cut.sections, initial=0))


def with_bounds(cut: Cut, bounds: set[int]) -> Cut:
    """The cut whose sections also begin at `bounds`."""
    ends = sorted({*bounds_of(cut), *bounds})
    return Cut(cut.axis, tuple(end - start for start, end in pairwise(ends)))


def scaled(places: Sequence[int], old: int, new: int) -> list[int] | None:
    """The same places on an axis of another size, as keys have fewer heads than queries."""
    is_exact = all(place * new % old == 0 for place in places)
    return [place * new // old for place in places] if is_exact else None


def span(part: range) -> range:
    """The elements that a slice takes or steps over."""
    start = part.start - part.start % part.step
    return range(start, start + len(part) * part.step)


def local_slice(part: range, ways: int) -> range:
    """What a slice of whole sections takes of one device's part of them."""
    whole = span(part)
    return range(whole.start // ways + part.start - whole.start, whole.stop // ways, part.step)
