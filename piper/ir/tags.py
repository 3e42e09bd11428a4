"""Tags: the names by which a strategy refers to parts of a model."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, NoReturn

from piper.errors import CaptureError, PiperError

TagValue = int | str
RESERVED = ("PASS", "KIND")
PASSES = ("F", "B", "BI", "BW")
KINDS = (
    "compute",
    "update",
    "transfer",
    "all_reduce",
    "reduce_scatter",
    "all_gather",
    "all_to_all",
    "shift",
    "rule",
    "offload",
    "reload",
)


class Tags(dict[str, TagValue]):
    """An immutable dict from tag to value, outermost scope first."""

    __slots__ = ()

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Tags, (dict(self),)

    def __str__(self) -> str:
        return " ".join(f"{tag}={value}" for tag, value in self.items())

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("Tags are immutable. graph.tag(selector, ...) returns an edited graph.")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def without(self, *tags: str) -> "Tags":
        """The same tags, but for some.

        Args:
            *tags: The names of those to leave out.
        """
        if self.keys().isdisjoint(tags):
            return self
        return Tags({tag: value for tag, value in self.items() if tag not in tags})


def common(many: Iterable[Mapping[str, TagValue]]) -> Tags:
    """The tags on which all of `many` agree."""
    first, *rest = list(many) or [{}]
    shared = dict(first)
    for other in rest:
        if not shared.items() <= other.items():
            shared = {tag: value for tag, value in shared.items() if other.get(tag) == value}
    return Tags(shared)


def check_tag(tag: object, error: type[PiperError]) -> None:
    if not isinstance(tag, str) or not tag:
        raise error(f"A tag is a non-empty string such as 'LAYER', not {tag!r}.")
    if tag in RESERVED:
        raise error(f"Piper sets the tag {tag} itself. Choose another name.")


class Numbering:
    """Numbers each tag's scopes in trace order, and knows which are open.

    A frontend makes one for each trace. `piper.frontends.recording` has an example.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._open = [Tags()]

    @property
    def tags(self) -> Tags:
        """The tags of the open scopes, for the operations that are traced now."""
        return self._open[-1]

    def enter(self, tag: str) -> None:
        """Opens a scope, which gets its tag's next number.

        Args:
            tag: The tag's name.
        """
        self._open.append(Tags(self.tags, **{tag: self._counts[tag]}))
        self._counts[tag] += 1

    def leave(self) -> None:
        """Closes the innermost scope."""
        self._open.pop()


Scope = Callable[[str], AbstractContextManager[object]]

_scope: ContextVar[Scope] = ContextVar("piper scope", default=nullcontext)


@contextmanager
def recording(scope: Scope) -> Iterator[None]:
    """A context manager inside which `piper.annotate` reports to a frontend.

    Args:
        scope: A function from a tag's name to a context manager, which `annotate(tag)` then enters.

    Example:
        >>> import contextlib, piper
        >>> numbering = piper.frontends.Numbering()
        >>> @contextlib.contextmanager
        ... def scope(tag):
        ...     numbering.enter(tag)
        ...     yield
        ...     numbering.leave()
        >>> with piper.frontends.recording(scope):
        ...     for _ in range(2):
        ...         with piper.annotate("LAYER"):
        ...             print(numbering.tags)
        LAYER=0
        LAYER=1
    """
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def is_recording() -> bool:
    return _scope.get() is not nullcontext


@contextmanager
def annotate(tag: str) -> Iterator[None]:
    """A context manager that tags the work done inside it, so that a strategy can select that work.

    Scopes nest, and each tag counts 0, 1, 2... in trace order over the whole model. Outside
    `piper.capture` it does nothing. For a model that you cannot edit, use `capture(..., tags=)`.

    Args:
        tag: The tag's name, such as "LAYER".

    Example:
        >>> import torch, piper
        >>> blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(3))
        >>> def loss(blocks, x):
        ...     for block in blocks:
        ...         with piper.annotate("LAYER"):
        ...             x = block(x)
        ...     return x.mean()
        >>> optimizer = torch.optim.SGD(blocks.parameters())
        >>> piper.capture(loss, blocks, torch.ones(4, 8), optimizer=optimizer).values("LAYER")
        (0, 1, 2)
    """
    check_tag(tag, CaptureError)
    with _scope.get()(tag):
        yield
