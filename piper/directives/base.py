"""Directives as values: configured first, applied later, printed as they were written."""

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Concatenate, ParamSpec
from weakref import WeakSet

from piper.errors import StrategyError
from piper.graph import Graph
from piper.util.display import Displayed
from piper.util.limits import MOST_ITEMS, bulk, check_printable, listed
from piper.util.printing import brief
from piper.util.source_info import blame, origin_of

Directive = Callable[[Graph], Graph]
P = ParamSpec("P")

_DEEPEST_CHAIN = 8
"""Chains within chains print as written up to this depth. Deeper ones come from loops."""
_UNCONFIGURED: "WeakSet[Callable[..., Any]]" = WeakSet()
"""The functions that `directive` has made, which return directives and are none themselves."""


class Configured(Displayed, ABC):
    """A directive that remembers the call that made it, so that a strategy can be inspected.

    `piper.chain`, `piper.recipe`, the built-in directives and any function under `piper.directive`
    return one. Call it with a graph to apply it.

    Attributes:
        function: The function that was called, such as `piper.place`. For a recipe it is `piper.chain`.
        arguments: The arguments that were given, by name. A chain has one, `directives`.
        origin: The call with its file and line, as errors name it.

    Example:
        >>> import piper
        >>> placing = piper.place(piper.where(PP=0), on=1)
        >>> placing.function is piper.place, dict(placing.arguments)
        (True, {'sel': where(PP=0), 'on': 1})
    """

    function: Callable[..., Directive]
    arguments: Mapping[str, Any]
    origin: str

    @abstractmethod
    def __call__(self, graph: Graph) -> Graph: ...


class _Rewrite(Configured):
    """A directive that `directive` has made: a rewrite together with its arguments."""

    def __init__(
        self,
        function: Callable[..., Directive],
        rewrite: Callable[..., Graph],
        args: Any,
        kwargs: Any,
        arguments: Mapping[str, Any],
        origin: str,
    ) -> None:
        self.function, self.arguments, self.origin = function, arguments, origin
        self._rewrite, self._args, self._kwargs = rewrite, args, kwargs
        self._name = rewrite.__name__

    @bulk
    def __call__(self, graph: Graph) -> Graph:
        with blame(self.origin):
            return _apply(
                lambda g: self._rewrite(g, *self._args, **self._kwargs), graph, self._name
            )

    def __repr__(self) -> str:
        named = (f"{key}={_as_python(value)}" for key, value in self._kwargs.items())
        return f"{self._name}({', '.join([*map(_as_python, self._args), *named])})"


def _as_python(argument: Any) -> str:
    """Its `repr`, but for a long list of consecutive devices."""
    if type(argument) is list and len(argument) > 8 and all(type(item) is int for item in argument):
        run = range(argument[0], argument[-1] + 1)
        if len(run) == len(argument) and list(run) == argument:
            return f"list({run!r})"
    return repr(argument)


def directive(rewrite: Callable[Concatenate[Graph, P], Graph]) -> Callable[P, Directive]:
    """A decorator that makes a directive with options out of a function that rewrites a graph.

    It turns `rewrite(graph, *options)` into `rewrite(*options)`, which returns a directive. Any
    function from `Graph` to `Graph` is a directive already. One that is made this way also prints as it
    was written, and its errors name the line that configured it.

    Args:
        rewrite: A function that takes a graph and then any options, and returns a new graph.

    Example:
        >>> import piper
        >>> from piper import where
        >>> @piper.directive
        ... def recompute_first(graph, count):
        ...     return graph.recompute(where(LAYER=range(count)))
        >>> recompute_first(2)
        recompute_first(2)
        >>> graph = recompute_first(2)(piper.synthetic(3))
        >>> [node.keeps for node in graph.select(where(PASS="F"))]
        ['inputs', 'inputs', None]
    """
    name = rewrite.__name__
    is_built_in = (rewrite.__module__ or "").startswith("piper.")  # `exec` may give no module
    signature = inspect.signature(rewrite)
    options = signature.replace(
        parameters=list(signature.parameters.values())[1:], return_annotation="Directive"
    )

    @functools.wraps(rewrite)
    def configure(*args: Any, **kwargs: Any) -> Directive:
        origin = origin_of(name)
        with blame(origin):
            # A directive can be applied many times, and an iterator read only once.
            args = tuple(map(_reusable, args))
            kwargs = {key: _reusable(value) for key, value in kwargs.items()}
            if is_built_in:  # the user's own may take anything
                check_printable((args, kwargs))
            if args and isinstance(args[0], Graph):
                raise StrategyError(f"{name} makes a directive. Call it first: {name}(...)(graph).")
            try:
                bound = options.bind(*args, **kwargs)
            except TypeError as error:
                takes = ", ".join(options.parameters) or "no arguments"
                raise StrategyError(f"{error}. It takes {takes}.") from None
        return _Rewrite(configure, rewrite, args, kwargs, bound.arguments, origin)

    configure.__signature__ = options  # type: ignore[attr-defined]
    _UNCONFIGURED.add(configure)
    return configure


def _reusable(argument: Any) -> Any:
    return listed(argument) if isinstance(argument, Iterator | list) else argument


class _Chain(Configured):
    """Several directives as one."""

    def __init__(self, directives: Sequence[Directive], origin: str) -> None:
        inner = [each for each in directives if isinstance(each, _Chain)]
        self._depth: int = 1 + max((each._depth for each in inner), default=0)
        self._length: int = len(directives) + sum(each._length - 1 for each in inner)
        if self._length > MOST_ITEMS:
            raise StrategyError(f"A chain holds at most {MOST_ITEMS:,} directives.")
        if self._depth > _DEEPEST_CHAIN:
            directives, self._depth = list(flattened(directives)), 1
        self._directives = tuple(directives)
        self.function, self.arguments, self.origin = chain, {"directives": self._directives}, origin

    @bulk
    def __call__(self, graph: Graph) -> Graph:
        if not isinstance(graph, Graph):
            raise StrategyError(
                f"Expected a Graph, as capture returns, not {type(graph).__name__}."
            )
        for each in self._directives:
            graph = _apply(each, graph, _written(each))
        return graph

    def __repr__(self) -> str:
        lines = [line for each in self._directives for line in f"{_written(each)},".splitlines()]
        return "\n".join(["chain(", *(f"    {line}" for line in lines), ")"])


def chain(*directives: Directive) -> Directive:
    """Joins directives into one, which applies them in the order written.

    A directive can select only by tags that exist, so `piper.stages` and `piper.split` go before those
    that name PP and MB.

    Args:
        *directives: Functions from `Graph` to `Graph`. They may be chains themselves.

    Example:
        >>> import piper
        >>> strategy = piper.chain(piper.stages(2), piper.split(4))
        >>> strategy(piper.synthetic(4))
        <Graph: 4 regions, 4 microbatches, 1 device; tags LAYER, PP, MB>
    """
    origin = origin_of("chain")
    with blame(origin):
        for each in directives:
            if not callable(each):
                several = isinstance(each, list | tuple | Iterator)
                raise StrategyError(
                    f"A directive is a function from Graph to Graph, not {brief(each)}."
                    + ("\nUnpack it: chain(*directives)." if several else "")
                )
        return _Chain(directives, origin)


def flattened(directives: Iterable[Directive]) -> Iterator[Directive]:
    """With each chain's own directives in its place."""
    for each in directives:
        if isinstance(each, _Chain):
            yield from flattened(each._directives)
        else:
            yield each


def _written(each: Directive) -> str:
    return getattr(each, "__name__", None) or repr(each)


def _apply(rewrite: Directive, graph: Graph, name: str) -> Graph:
    if inspect.isfunction(rewrite) and rewrite in _UNCONFIGURED:
        with blame(origin_of(name)):
            raise StrategyError(f"{name} makes a directive. Call it first: write {name}() here.")
    edited = rewrite(graph)
    if not isinstance(edited, Graph):
        raise StrategyError(
            f"The directive {name} returned {type(edited).__name__}, not a Graph.\n"
            "Graphs are immutable: return the result of the last edit."
        )
    return edited
