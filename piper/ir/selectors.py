"""Selectors name nodes by their tags, independently of any graph."""

import difflib
import keyword
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NoReturn

from piper.errors import SelectionError
from piper.ir.tags import KINDS, PASSES, TagValue
from piper.util.limits import DEEPEST, check_printable, listed
from piper.util.printing import brief

MOST_TERMS = 2**14
"""Of `where` in one selector."""


class TagIndex:
    """The positions, in a sequence of tagged things, of each tag and value."""

    def __init__(self, tagged: Sequence[Mapping[str, TagValue]]) -> None:
        self.everything = frozenset(range(len(tagged)))
        self.positions: dict[str, dict[TagValue, set[int]]] = {}
        self.remembered: dict[object, Set[int]] = {}
        """Large results, for which a schedule would otherwise ask again in every microbatch."""
        for position, tags in enumerate(tagged):
            for tag, value in tags.items():
                if tag not in self.positions:
                    self.positions[tag] = defaultdict(set)
                self.positions[tag][value].add(position)

    def find(self, selector: "Selector") -> list[int]:
        """The positions that `selector` matches, in ascending order."""
        return sorted(selector._find(self))

    def having(self, tag: str, values: Iterable[TagValue] | None) -> Set[int]:
        by_value = self.positions.get(tag, {})
        if isinstance(values, range) and values[len(by_value) :]:  # longer, and perhaps vast
            values = [value for value in by_value if isinstance(value, int) and value in values]
        wanted = list(by_value if values is None else values)
        if tag == "PASS" and "B" in wanted:
            wanted += ["BI", "BW"]
        found = [by_value[value] for value in wanted if value in by_value]
        if len(found) == 1:
            return found[0]
        if tag != "PASS" and values is not None:
            return set().union(*found)
        if (key := (tag, *wanted)) not in self.remembered:
            self.remembered[key] = set().union(*found)
        return self.remembered[key]

    def values(self, tag: str) -> tuple[TagValue, ...]:
        found = self.positions.get(tag, ())
        if tag == "PASS":
            return tuple(name for name in PASSES if name in found)
        return tuple(sorted(found, key=lambda value: (isinstance(value, str), value)))

    def __str__(self) -> str:
        tags = [tag for tag in self.positions if tag != "KIND"]
        return ", ".join(f"{tag} {_span(self.values(tag))}" for tag in tags)


def _span(values: Sequence[TagValue]) -> str:
    first = values[0]
    if len(values) > 1 and isinstance(first, int):
        if list(values) == list(range(first, first + len(values))):
            return f"{first}..{values[-1]}"
    return "/".join(map(str, values))


Condition = tuple[str, Sequence[TagValue] | None]
"""A tag, and the values it may have; None for any."""


class Selector(ABC):
    """A condition on tags. Make one with `where`, and combine them with `&`, `|`, `-` and `~`."""

    _depth: int
    """How deeply other selectors are nested in it."""
    _terms: int
    """How many calls of `where` it joins."""

    @abstractmethod
    def _find(self, index: TagIndex) -> Set[int]: ...

    @abstractmethod
    def _conditions(self) -> Iterator[Condition]: ...

    @abstractmethod
    def _only_compute(self) -> bool:
        """Whether it is plain, without a graph, that no derived node can match."""

    def _names(self, tag: str) -> bool:
        return any(name == tag for name, _ in self._conditions())

    def __and__(self, other: "Selector") -> "Selector":
        return _combined(self, "&", check_selector(other))

    def __or__(self, other: "Selector") -> "Selector":
        return _combined(self, "|", check_selector(other))

    def __sub__(self, other: "Selector") -> "Selector":
        return _combined(self, "-", check_selector(other))

    def __invert__(self) -> "Selector":
        return _checked(_Not(self, self._depth + 1, self._terms))

    def __bool__(self) -> NoReturn:
        raise SelectionError("Combine selectors with & | - ~, not with and, or, not.")


@dataclass(frozen=True, repr=False)
class _Where(Selector):
    conditions: tuple[Condition, ...]
    _depth, _terms = 0, 1

    def _find(self, index: TagIndex) -> Set[int]:
        found = sorted((index.having(*condition) for condition in self.conditions), key=len)
        smallest, *others = found or [index.everything]
        for other in others:
            smallest = smallest & other
        return smallest

    def _conditions(self) -> Iterator[Condition]:
        return iter(self.conditions)

    def _only_compute(self) -> bool:
        return ("KIND", ("compute",)) in self.conditions

    def __repr__(self) -> str:
        return f"where({', '.join(_argument(*condition) for condition in self.conditions)})"


def _argument(tag: str, values: Sequence[TagValue] | None) -> str:
    if values is None:
        return repr(tag)
    value = values if isinstance(values, range) else values[0] if len(values) == 1 else list(values)
    if tag.isidentifier() and not keyword.iskeyword(tag):
        return f"{tag}={value!r}"
    return f"**{{{tag!r}: {value!r}}}"


_OPERATORS = {"&": operator.and_, "|": operator.or_, "-": operator.sub}


@dataclass(frozen=True, repr=False)
class _Combined(Selector):
    """`first`, and then each step from left to right. One that is built in a loop stays flat."""

    first: Selector
    steps: tuple[tuple[str, Selector], ...]
    """Each is an operator's symbol and its right operand."""
    _depth: int = field(compare=False)
    _terms: int = field(compare=False)

    def _find(self, index: TagIndex) -> Set[int]:
        found = self.first._find(index)
        for symbol, operand in self.steps:
            found = _OPERATORS[symbol](found, operand._find(index))
        return found

    def _conditions(self) -> Iterator[Condition]:
        yield from self.first._conditions()
        for _, operand in self.steps:
            yield from operand._conditions()

    def _only_compute(self) -> bool:
        left = self.first._only_compute()
        for symbol, operand in self.steps:
            right = operand._only_compute()
            left = {"&": left or right, "|": left and right, "-": left}[symbol]
        return left

    def __repr__(self) -> str:
        text, previous = _operand(self.first), self.steps[0][0]
        for symbol, operand in self.steps:
            left = text if symbol == previous else f"({text})"
            text, previous = f"{left} {symbol} {_operand(operand)}", symbol
        return text


def _combined(left: Selector, symbol: str, right: Selector) -> Selector:
    first, steps, depth = left, tuple[tuple[str, Selector], ...](), left._depth + 1
    if isinstance(left, _Combined):
        first, steps, depth = left.first, left.steps, left._depth
    associative = symbol != "-"
    if associative and isinstance(right, _Combined) and {s for s, _ in right.steps} == {symbol}:
        steps, depth = (*steps, (symbol, right.first), *right.steps), max(depth, right._depth)
    else:
        steps, depth = (*steps, (symbol, right)), max(depth, right._depth + 1)
    return _checked(_Combined(first, steps, depth, left._terms + right._terms))


def _checked(selector: Selector) -> Selector:
    if selector._depth > DEEPEST or selector._terms > MOST_TERMS:
        raise SelectionError(
            f"A selector joins at most {MOST_TERMS:,} others, nested at most {DEEPEST} deep.\n"
            "Give several values at once, as in where(LAYER=[0, 2, 5])."
        )
    return selector


@dataclass(frozen=True, repr=False)
class _Not(Selector):
    inner: Selector
    _depth: int = field(compare=False)
    _terms: int = field(compare=False)

    def _find(self, index: TagIndex) -> Set[int]:
        if self not in index.remembered:
            index.remembered[self] = index.everything - self.inner._find(index)
        return index.remembered[self]

    def _conditions(self) -> Iterator[Condition]:
        return self.inner._conditions()

    def _only_compute(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"~{_operand(self.inner)}"


def _operand(selector: Selector) -> str:
    return f"({selector!r})" if isinstance(selector, _Combined) else repr(selector)


def where(*present: str, **values: TagValue | Iterable[TagValue]) -> Selector:
    """Selects the nodes that meet every condition.

        where(PP=0, PASS="F")    the forward pass of stage 0
        where(MB=range(4))       any of several values
        where("EP")              whatever has the tag
        where()                  everything

    `PASS` is F, BI (input gradients), BW (weight gradients) or B (fused, or both halves). `KIND`
    is compute, update, transfer, or the name of a collective.
    """
    for tag in present:
        if not isinstance(tag, str):
            check_printable(tag, SelectionError)
            raise SelectionError(f"where({tag!r}): name a tag, as in where('EP') or where(PP=0).")
    conditions = [(tag, _allowed(tag, value)) for tag, value in values.items()]
    return _Where((*((tag, None) for tag in present), *conditions))


def _allowed(tag: str, given: Any) -> Sequence[TagValue]:
    if isinstance(given, range):
        return given
    several = isinstance(given, Iterable) and not isinstance(given, str)
    values = listed(given, SelectionError) if several else [given]
    check_printable(values, SelectionError)
    try:
        allowed = tuple(each if isinstance(each, str) else operator.index(each) for each in values)
    except TypeError:
        raise SelectionError(
            f"where({tag}={given!r}): a tag's value is an integer, a string, or a list of them."
        ) from None
    known = {"PASS": PASSES, "KIND": KINDS}.get(tag)
    if known and not set(allowed) <= set(known):
        raise SelectionError(f"where({tag}={given!r}): {tag} is one of {', '.join(known)}.")
    return allowed


def check_selector(selector: object) -> Selector:
    if not isinstance(selector, Selector):
        raise SelectionError(f"Expected a selector such as where(PP=0), not {brief(selector)}.")
    return selector


_MAKERS = {
    "MB": "Put split(n) before this directive.",
    "PP": "Put stages(n, over=...) before this directive, or annotate the model with PP.",
}


def no_match(selector: Selector, index: TagIndex) -> SelectionError:
    """Explains why `selector` finds nothing in `index`."""
    cause = "No node meets all of its conditions."
    repair = "print(graph) lists the nodes and their tags."
    for tag, values in selector._conditions():
        if tag not in index.positions:
            cause = f"No node has the tag {tag} yet."
            alike = difflib.get_close_matches(tag.upper(), list(index.positions), n=1)
            repair = _MAKERS.get(tag) or (
                f"Did you mean {alike[0]}?"
                if alike
                else f"Tag the model with annotate({tag!r}) or capture(..., tags=...)."
            )
            break
        if not index.having(tag, values):
            cause = f"No node has {_argument(tag, values)}."
            repair = f"{tag} is {_span(index.values(tag))} here; choose among those."
            break
    return SelectionError(
        f"{selector!r} matches nothing.\n{cause} Tags present: {index}.\n{repair}"
    )
