"""Nested containers of arrays, such as batches, in no framework's terms."""

import copy
import dataclasses
import itertools
import pickle
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from piper.errors import PiperError

_DEEPEST = 100
_MOST_ENTRIES = 100_000

Unpacked = tuple[dict[Any, Any], Callable[[list[Any]], Any]]
"""A container's children by key, and a function that makes a like container of new children."""

Unpack = Callable[[Any], Unpacked | None]
_Build = Callable[[Iterator[Any]], Any]


def _unpack(node: Any) -> Unpacked | None:
    """Opens a mapping, a tuple, a list or a dataclass. None for anything else."""
    if isinstance(node, Mapping):
        keys = list(node)

        def mapping(children: list[Any]) -> Any:
            if not isinstance(node, MutableMapping):
                return type(node)(dict(zip(keys, children, strict=True)))  # type: ignore[call-arg]
            rebuilt = copy.copy(node)
            for key, child in zip(keys, children, strict=True):
                rebuilt[key] = child
            return rebuilt

        return dict(node), mapping
    if isinstance(node, tuple) and hasattr(node, "_fields"):
        return dict(zip(node._fields, node, strict=True)), lambda new: type(node)(*new)
    if isinstance(node, list | tuple):
        return dict(enumerate(node)), type(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = [field.name for field in dataclasses.fields(node)]

        def instance(children: list[Any]) -> Any:
            rebuilt = copy.copy(node)
            for name, child in zip(names, children, strict=True):
                object.__setattr__(rebuilt, name, child)
            return rebuilt

        return {name: getattr(node, name) for name in names}, instance
    return None


def _is_array(node: Any) -> bool:
    numeric = getattr(getattr(node, "dtype", None), "kind", None) not in ("O", "S", "U")
    return hasattr(node, "shape") and hasattr(node, "dtype") and numeric


def _fingerprint(leaf: Any) -> Hashable:
    """Differs whenever the leaf does, even if it was changed in place."""
    if isinstance(leaf, bool | int | float | str | bytes | None):
        return repr(leaf)
    try:
        return pickle.dumps(leaf)
    except RecursionError:
        raise _too_deep(type(leaf).__name__) from None
    except Exception:  # an object may refuse in any way
        return id(leaf), repr(leaf)


def _too_deep(where: str) -> PiperError:
    return PiperError(
        f"A batch, a model or a result contains itself, or is over {_DEEPEST} levels deep, in {where}.\n"
        "Put its arrays side by side, in a dict or a list."
    )


@dataclasses.dataclass(frozen=True)
class Tree:
    """A nested container, taken apart into its arrays and its structure. `Tree.of` makes one.

    Attributes:
        names: The dotted path to each array.
        leaves: The arrays, in that order.
        structure: All else in the container. It is equal for trees that differ only in their arrays.
        containers: The path and the type of each container, even of one that is empty.

    Example:
        >>> import numpy, piper
        >>> tree = piper.frontends.Tree.of({"x": numpy.ones(2), "more": [numpy.ones(3), "text"]})
        >>> tree.names
        ('more.0', 'x')
        >>> tree.build(leaf.size for leaf in tree.leaves)
        {'x': 2, 'more': [3, 'text']}
    """

    names: tuple[str, ...]
    leaves: tuple[Any, ...]
    structure: tuple[tuple[str, ...], tuple[tuple[str, Hashable], ...]]
    _build: _Build
    containers: tuple[tuple[str, type], ...] = ()

    @staticmethod
    def of(root: Any, unpack: Unpack | None = None) -> "Tree":
        """Takes a container apart.

        Args:
            root: Arrays in any nesting of mappings, sequences and dataclasses.
            unpack: A function that opens other containers, as `Part.unpack` does.
        """
        arrays: list[tuple[str, Any]] = []
        others: list[tuple[str, Hashable]] = []
        containers: list[tuple[str, type]] = []
        entries = itertools.count()

        def visit(node: Any, path: tuple[str, ...]) -> _Build:
            if len(path) > _DEEPEST:
                raise _too_deep(".".join(path[:4]))
            if next(entries) > _MOST_ENTRIES:
                raise PiperError(
                    f"A batch, a model or a result has over {_MOST_ENTRIES:,} entries, such as "
                    f"{'.'.join(path[:4])}.\nPut its numbers into arrays, and leave out the rest."
                )
            if _is_array(node):
                arrays.append((".".join(path), node))
                return next
            unpacked = _unpack(node) or (unpack(node) if unpack else None)
            if unpacked is None:
                others.append((".".join(path), _fingerprint(node)))
                return lambda leaves: node
            children, make = unpacked
            containers.append((".".join(path), type(node)))
            # Two batches that list the same keys in another order are the same structure.
            keys = sorted(children, key=str) if isinstance(node, Mapping) else list(children)
            builders = {key: visit(children[key], (*path, str(key))) for key in keys}

            def build(leaves: Iterator[Any]) -> Any:
                built = {key: builder(leaves) for key, builder in builders.items()}
                return make([built[key] for key in children])

            return build

        build = visit(root, ())
        names = tuple(name for name, _ in arrays)
        leaves = tuple(leaf for _, leaf in arrays)
        return Tree(names, leaves, (names, tuple(others)), build, tuple(containers))

    @property
    def others(self) -> tuple[tuple[str, Hashable], ...]:
        """Each leaf that is no array: its path, and its text if it is a number or the like."""
        return self.structure[1]

    def holding(self, leaves: Iterable[Any]) -> "Tree":
        """A tree of the same structure around other leaves.

        Args:
            leaves: One for each of the `names`.
        """
        return Tree(self.names, tuple(leaves), self.structure, self._build, self.containers)

    def build(self, leaves: Iterable[Any] | None = None) -> Any:
        """Puts the container together again.

        Args:
            leaves: One for each of the `names`. By default the tree's own.
        """
        return self._build(iter(self.leaves if leaves is None else leaves))
