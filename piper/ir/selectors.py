"""Selectors name nodes by their tags, independently of any graph. Nodes themselves select too."""

import copy
import difflib
import keyword
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NoReturn

from piper.errors import SelectionError
from piper.ir.nodes import Node
from piper.ir.tags import KINDS, PASSES, TagValue
from piper.util.limits import DEEPEST, check_printable, listed
from piper.util.printing import brief, some

MOST_TERMS = 2**14
"""The most calls of `where` that one selector may join."""


Positions = dict[str, dict[TagValue, set[int]]]
"""By tag and value: the positions of the things that have it."""


def positions_of(tagged: Iterable[tuple[Mapping[str, TagValue], Iterable[int]]]) -> Positions:
    """Indexes pairs of some tags and the positions that have them."""
    by_pair: dict[tuple[str, TagValue], list[int]] = defaultdict(list)
    for tags, own in tagged:
        for pair in tags.items():
            by_pair[pair] += own
    positions: Positions = {}
    for (tag, value), own in by_pair.items():
        positions.setdefault(tag, {})[value] = set(own)
    return positions


class TagIndex:
    """The positions, in a sequence of tagged things, of each tag and value."""

    def __init__(
        self,
        size: int,
        positions: Positions,
        keys: Callable[[], Iterable[Hashable]],
        numbering: tuple[int, int] | None,
        steps: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`keys()` says which node each is, as `_key` does, in a graph of that `numbering`. `steps` has
        the ids of those that a rule has made of another."""
        self._steps = steps or {}
        self._keys, self._numbering, self._whole_instances = keys, numbering, False
        self._size, self.positions = size, positions
        self.remembered: dict[object, Set[int]] = {}
        """Results for which a schedule would otherwise ask again in every microbatch or pass."""

    @cached_property
    def everything(self) -> Set[int]:
        return frozenset(range(self._size))

    @staticmethod
    def of(nodes: Sequence[Node], steps: Mapping[str, Sequence[str]] | None = None) -> "TagIndex":
        numbering = nodes[0].numbering if nodes else None
        positions = positions_of((node.tags, (at,)) for at, node in enumerate(nodes))
        return TagIndex(len(nodes), positions, partial(map, _key, nodes), numbering, steps)

    def by_instance(self) -> "TagIndex":
        """The same index, but that a node of compute selects all passes of its region instance."""
        index = copy.copy(self)
        index.remembered, index._whole_instances = {}, True
        return index

    def find(self, selector: "Selector", all_nodes: bool = False) -> list[int]:
        """The positions that `selector` matches, in ascending order.

        With `all_nodes`, raises if a node that the selector was made of is not here.
        """
        for leaf in selector._leaves() if all_nodes else ():
            for node in leaf.nodes if isinstance(leaf, Nodes) else ():
                if not self.locate(node):
                    raise SelectionError(
                        f"The graph has no node {node.id}, or a later directive has given it other "
                        "work.\nChoose nodes from the graph that is edited, and put this directive "
                        "after those that place, lay out or offload its work."
                    )
        return sorted(selector._find(self))

    @cached_property
    def _position_of(self) -> dict[Hashable, int]:
        return {key: position for position, key in enumerate(self._keys())}

    def locate(self, node: Node) -> list[int]:
        """The positions of `node`. A fused backward pass stands for its halves too, and a collective
        for the steps that a rule has made of it."""
        if node.numbering and self._numbering and node.numbering != self._numbering:
            raise SelectionError(
                f"{node.id} is of a graph with other regions or microbatches, in which that id meant "
                "other work.\nChoose nodes after split and shard_tensor, or select them by their tags."
            )
        keys = [_key(node)]
        if node.id in self._steps:
            keys = [(id, node.weights) for id in self._steps[node.id]]
        elif node.region is not None and (self._whole_instances or node.activity == "B"):
            passes = PASSES if self._whole_instances else ("B", "BI", "BW")
            keys = [(node.region, node.microbatch, pass_) for pass_ in passes]
        return [self._position_of[key] for key in keys if key in self._position_of]

    def having(self, tag: str, values: Iterable[TagValue] | None) -> Set[int]:
        """The positions at which a tag has one of `values`, or with None any value."""
        by_value = self.positions.get(tag, {})
        # A range may be too long even for `len`. Then it is the tag's own values that are gone through.
        if isinstance(values, range) and values[len(by_value) :]:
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


def _key(node: Node) -> Hashable:
    """What says which work a node is. Other layouts may give a collective's id to other weights."""
    if node.region is None:
        return node.id, node.weights
    return node.region, node.microbatch, node.activity


def _span(values: Sequence[TagValue]) -> str:
    first = values[0]
    if len(values) > 1 and isinstance(first, int):
        if list(values) == list(range(first, first + len(values))):
            return f"{first}..{values[-1]}"
    return "/".join(map(str, values))


Condition = tuple[str, Sequence[TagValue] | None]
"""A tag, and the values it may have; None for any."""


class Selector(ABC):
    """A condition on the tags of nodes, independent of any graph. `piper.where` makes one.

    Combine selectors with `&` (both), `|` (either), `-` (the first but not the second) and `~` (not). A
    `Node`, or any collection of them, goes wherever a selector does.

    Example:
        >>> import piper
        >>> from piper import where
        >>> inner_layers = where("LAYER") - where(LAYER=[0, 3])
        >>> piper.synthetic(4).values("LAYER", inner_layers)
        (1, 2)
    """

    _depth: int
    """How deeply other selectors are nested in it."""
    _terms: int
    """How many calls of `where` it joins."""

    @abstractmethod
    def _find(self, index: TagIndex) -> Set[int]: ...

    @abstractmethod
    def _leaves(self) -> Iterator["Where | Nodes"]: ...

    @abstractmethod
    def _only_compute(self) -> bool:
        """Whether it is plain, without a graph, that no derived node can match."""

    @property
    def tags(self) -> frozenset[str]:
        """The names of the tags that the condition mentions."""
        return frozenset(name for name, _ in _conditions(self))

    def __and__(self, other: "Selectable") -> "Selector":
        return _combined(self, "&", check_selector(other))

    def __or__(self, other: "Selectable") -> "Selector":
        return _combined(self, "|", check_selector(other))

    def __sub__(self, other: "Selectable") -> "Selector":
        return _combined(self, "-", check_selector(other))

    def __rand__(self, other: "Selectable") -> "Selector":
        return check_selector(other) & self

    def __ror__(self, other: "Selectable") -> "Selector":
        return check_selector(other) | self

    def __rsub__(self, other: "Selectable") -> "Selector":
        return check_selector(other) - self

    def __invert__(self) -> "Selector":
        return _checked(Not(self, self._depth + 1, self._terms))

    def __bool__(self) -> NoReturn:
        raise SelectionError("Combine selectors with & | - ~, not with and, or, not.")


Selectable = Selector | Node | Iterable[Node]
"""Whatever goes where a selector does."""


@dataclass(frozen=True, repr=False, eq=False)
class Nodes(Selector):
    """These very nodes."""

    nodes: tuple[Node, ...]
    _depth, _terms = 0, 1

    @cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """It names KIND unless it is all compute, so that `order` and `stream` bind every node."""
        kinds = tuple(dict.fromkeys(node.kind for node in self.nodes))
        return () if set(kinds) <= {"compute"} else (("KIND", kinds),)

    def _find(self, index: TagIndex) -> Set[int]:
        return {position for node in self.nodes for position in index.locate(node)}

    def _leaves(self) -> Iterator["Where | Nodes"]:
        yield self

    def _only_compute(self) -> bool:
        return not self.conditions

    def __repr__(self) -> str:
        return f"[{some([node.id for node in self.nodes])}]"


@dataclass(frozen=True, repr=False)
class Where(Selector):
    """The nodes that meet every condition."""

    conditions: tuple[Condition, ...]
    _depth, _terms = 0, 1

    def _find(self, index: TagIndex) -> Set[int]:
        if len(self.conditions) == 1:
            return index.having(*self.conditions[0])
        found = sorted((index.having(*condition) for condition in self.conditions), key=len)
        smallest, *others = found or [index.everything]
        for other in others:
            smallest = smallest & other
        return smallest

    def _leaves(self) -> Iterator["Where | Nodes"]:
        yield self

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
class Combined(Selector):
    """`first`, and then each step from left to right. One that is built in a loop stays flat."""

    first: Selector
    steps: tuple[tuple[str, Selector], ...]
    """Each is an operator's symbol and its right operand."""
    _depth: int = field(compare=False)
    _terms: int = field(compare=False)

    def _find(self, index: TagIndex) -> Set[int]:
        # A schedule names each pass of `stage & microbatch`, of which both sides are large.
        (symbol, second), *later = self.steps
        if (found := index.remembered.get(key := (self.first, symbol, second))) is None:
            found = _OPERATORS[symbol](self.first._find(index), second._find(index))
            if symbol == "&":
                index.remembered[key] = found
        for symbol, operand in later:
            found = _OPERATORS[symbol](found, operand._find(index))
        return found

    def _leaves(self) -> Iterator[Where | Nodes]:
        yield from self.first._leaves()
        for _, operand in self.steps:
            yield from operand._leaves()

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
    if isinstance(left, Combined):
        first, steps, depth = left.first, left.steps, left._depth
    associative = symbol != "-"
    if associative and isinstance(right, Combined) and {s for s, _ in right.steps} == {symbol}:
        steps, depth = (*steps, (symbol, right.first), *right.steps), max(depth, right._depth)
    else:
        steps, depth = (*steps, (symbol, right)), max(depth, right._depth + 1)
    return _checked(Combined(first, steps, depth, left._terms + right._terms))


def _checked(selector: Selector) -> Selector:
    if selector._depth > DEEPEST or selector._terms > MOST_TERMS:
        raise SelectionError(
            f"A selector joins at most {MOST_TERMS:,} others, nested at most {DEEPEST} deep.\n"
            "Give several values at once, as in where(LAYER=[0, 2, 5])."
        )
    return selector


@dataclass(frozen=True, repr=False)
class Not(Selector):
    """All nodes but those of `inner`."""

    inner: Selector
    _depth: int = field(compare=False)
    _terms: int = field(compare=False)

    def _find(self, index: TagIndex) -> Set[int]:
        if self not in index.remembered:
            index.remembered[self] = index.everything - self.inner._find(index)
        return index.remembered[self]

    def _leaves(self) -> Iterator[Where | Nodes]:
        return self.inner._leaves()

    def _only_compute(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"~{_operand(self.inner)}"


def _operand(selector: Selector) -> str:
    return f"({selector!r})" if isinstance(selector, Combined) else repr(selector)


def where(*present: str, **values: TagValue | Iterable[TagValue]) -> Selector:
    """Makes a selector for the nodes whose tags meet every condition.

        where(PP=0, PASS="F")    the forward pass of stage 0
        where(MB=range(4))       any of several values
        where("EP")              whatever has the tag
        where()                  everything

    Piper sets three tags itself. PASS is "F" (forward), "BI" (the inputs' gradients), "BW" (the
    weights' gradients) or "B" (a whole backward pass, or both halves of a split one). KIND is
    "compute", "update", "transfer", "offload", "reload", "rule", or the name of a collective, such as
    "all_reduce". AXIS is "tp", "cp" or "dp" on the collectives among devices that share the work on one
    microbatch.

    Args:
        *present: Tags that a node must have, with any value.
        **values: For each tag, the value that it must have, or a collection of allowed values.

    Example:
        >>> import piper
        >>> from piper import where
        >>> [node.id for node in piper.synthetic(4).select(where(LAYER=[0, 1], PASS="F"))]
        ['F.r0.m0', 'F.r1.m0']
    """
    for tag in present:
        if not isinstance(tag, str):
            check_printable(tag, SelectionError)
            raise SelectionError(f"where({tag!r}): name a tag, as in where('EP') or where(PP=0).")
    conditions = [(tag, _allowed(tag, value)) for tag, value in values.items()]
    return Where((*((tag, None) for tag in present), *conditions))


def _allowed(tag: str, given: Any) -> Sequence[TagValue]:
    if isinstance(given, range):
        return given
    several = not isinstance(given, str) and isinstance(given, Iterable)
    values = listed(given, SelectionError) if several else [given]
    if not isinstance(given, str):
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


def check_selector(given: object) -> Selector:
    """`given` as a selector: one itself, a node, or a collection of nodes."""
    if isinstance(given, Selector):
        return given
    items = [given]
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        items = listed(given, SelectionError)
    nodes = tuple(item for item in items if isinstance(item, Node))
    if len(nodes) < len(items):
        raise SelectionError(
            f"Expected a selector such as where(PP=0), or nodes of the graph, not {brief(given)}."
        )
    return Nodes(nodes)


def _conditions(selector: Selector) -> Iterator[Condition]:
    return (condition for leaf in selector._leaves() for condition in leaf.conditions)


def names_tag(selector: Selector, tag: str) -> bool:
    return any(name == tag for name, _ in _conditions(selector))


def is_only_compute(selector: Selector) -> bool:
    """Whether it is plain, without a graph, that no derived node can match."""
    return selector._only_compute()


def can_match_compute(selector: Selector) -> bool:
    """False if it asks for other kinds of node."""
    kinds = (values for tag, values in _conditions(selector) if tag == "KIND")
    return all(values is None or "compute" in values for values in kinds)


_MAKERS = {
    "MB": "Put split(n) before this directive.",
    "PP": "Put stages(n, over=...) before this directive, or annotate the model with PP.",
}


def no_match(selector: Selector, index: TagIndex) -> SelectionError:
    """Explains why `selector` finds nothing in `index`."""
    cause = "No node meets all of its conditions."
    repair = "print(graph) lists the nodes and their tags."
    for tag, values in _conditions(selector):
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
