"""Finds all that a function can read from Python: variables, attributes and entries, to any depth.

It runs none of the user's code. It follows an attribute when some function that it has reached names it.
Of an object's others it notes those that hold numbers or arrays, as they may be read by a computed name.
"""

import functools
import operator
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sized
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from itertools import islice
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from piper.frontends.watching import code, objects
from piper.frontends.watching.slots import Getter, Slots

ATOMS = (int, float, complex, str, bytes, range, type(None), Enum, np.generic)
MOST_ENTRIES = 4096
"""How many entries of one container are followed."""
MOST_PLACES = 200_000
CONTENTS = "#contents"
"""Ends the path of what stands for a container's keys, or its length."""
_ALWAYS = frozenset(
    "__call__ __getattr__ __getitem__ __iter__ __wrapped__ forward backward setup_context setup".split()  # noqa: SIM905
)
"""The attributes that Python or a framework reads, though the user's code does not name them."""
_PARTS: Mapping[Any, tuple[str, ...]] = {
    MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget",),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


@dataclass(frozen=True)
class Rules:
    """What a frontend says of its framework's objects."""

    modules: Any = ()
    """The classes of which every attribute is followed."""
    hidden: Collection[str] = ()
    """Their attributes that are the framework's own business."""
    tables: Collection[str] = ()
    """Their attributes that are dicts of further attributes."""
    settled: Collection[str] = ()
    """Within the model: the attributes that a trace does not go by, such as its mode."""
    weights: Collection[int] = ()
    """Within the model: the ids of the arrays that a trace takes as inputs."""
    copies_model: bool = False
    """Whether the loss is given a copy, so that the model itself is one more object that it can name."""


class Place(NamedTuple):
    """Where a value was found."""

    path: str
    """Unique, and the same in the next walk."""
    label: str
    """As the user would write it."""
    key: str | None = None
    """The last attribute or string key on the way, or None after a variable."""
    in_model: bool = False

    def attribute(self, name: str) -> "Place":
        return Place(f"{self.path}.{name}", f"{self.label}.{name}", name, self.in_model)

    def entry(self, key: Any) -> "Place":
        step = f"[{key!r}]" if isinstance(key, ATOMS) else f"[<{type(key).__name__} {id(key)}>]"
        name = key if isinstance(key, str) else self.key
        return Place(self.path + step, self.label + step, name, self.in_model)

    def variable(self, name: str) -> "Place":
        return Place(f"{self.path}:{name}", name)


class _Edge(NamedTuple):
    """A reference from `holder` to `value`, and where the user would find it."""

    place: Place
    get: Getter | None
    """None if the holder cannot change."""
    holder: Any
    key: Any
    value: Any


class Same(NamedTuple):
    """Stands for an object that was found before, at another path."""

    path: str


def _is_leaf(value: object) -> bool:
    return isinstance(value, ATOMS) or objects.is_array(value)


class Walk:
    """A search from a model and its function, which notes each value that they can read and its path."""

    def __init__(
        self, rules: Rules, ignored: Collection[str] = (), data_only: bool = False
    ) -> None:
        """It leaves out the paths in `ignored`. With `data_only`, it follows all attributes and no code."""
        self.slots = Slots()
        self.found: dict[str, tuple[Place, Any]] = {}
        """By path: the value, or for a container what stands for it."""
        self.entries: dict[str, tuple[dict[Any, Any], Any]] = {}
        """For the numbers in the model: the dict that holds each, and its key."""
        self.spoken = set(_ALWAYS)
        """The attributes and strings that the user's own code names, or uses without naming them."""
        self._rules, self._ignored, self._data_only = rules, ignored, data_only
        self._names = set(_ALWAYS)
        self._waiting: dict[str, list[_Edge]] = defaultdict(list)
        self._pending: deque[_Edge] = deque()
        self._seen: dict[object, tuple[str, object]] = {}
        self._package: str | None = None

    def over(self, model: Any, function: Any = None) -> "Walk":
        """Walks from `model` and then from `function`, and returns this walk."""
        inner = function.func if isinstance(function, functools.partial) else function
        package = code.package_of(getattr(inner, "__module__", None))
        if package != "piper":
            self._package = package  # which is the user's own, even if it is installed
        for place, root in (
            (Place("model", "model", None, True), model),
            (Place("", "loss"), function),
        ):
            self._pending.append(_Edge(place, None, None, None, root))
            while self._pending and len(self.found) < MOST_PLACES:
                self._take(self._pending.popleft())
        for edges in self._waiting.values():  # no code names these, but it may compute their names
            for edge in edges:
                is_global = isinstance(edge.holder, dict) and "__builtins__" in edge.holder
                if not is_global and _is_leaf(edge.value):
                    self._take(edge)
        return self

    def _take(self, edge: _Edge) -> None:
        place, value = edge.place, edge.value
        if place.path in self._ignored or (place.in_model and id(value) in self._rules.weights):
            return
        if edge.get:
            self.slots.add(edge.get, edge.holder, edge.key, value)
        if place.in_model and isinstance(value, int | float) and isinstance(edge.holder, dict):
            self.entries[place.path] = edge.holder, edge.key
        if _is_leaf(value):
            self.found[place.path] = place, value
            return
        identity = id(value), place.in_model and self._rules.copies_model
        if identity in self._seen:
            self.found[place.path] = place, Same(self._seen[identity][0])
            return
        self._seen[identity] = place.path, value
        self.found[place.path] = place, self._open(place, value)

    def _open(self, place: Place, node: Any) -> object:
        """Queues what `node` holds, and returns what stands for the rest of it."""
        kind = type(node)
        if isinstance(node, FunctionType | ModuleType | type):
            return node if self._data_only else self._open_code(place, node)
        if isinstance(node, dict | list | tuple | deque | set | frozenset):
            self._open_container(place, node)
            if code.is_machinery(kind) or kind.__module__ == "collections":
                return kind
        for name in _PARTS.get(kind, ()):
            child = place.attribute(name)._replace(key=place.key)
            self._pending.append(_Edge(child, None, node, name, getattr(node, name)))
        has_attributes = self._open_instance(place, node)
        return kind if has_attributes or kind in _PARTS else node

    def _open_container(self, place: Place, node: Any) -> None:
        is_set = isinstance(node, set | frozenset)
        if place.path + CONTENTS not in self._ignored:
            keys = tuple(islice(node, MOST_ENTRIES)) if is_set or isinstance(node, dict) else ()
            keys = tuple(key if isinstance(key, str | int) else id(key) for key in keys)
            self.found[place.path + CONTENTS] = place, (len(node), keys)
            if not isinstance(node, tuple):
                self.slots.add_length(node)
                self._watch_keys(node)
        elif not isinstance(node, dict):  # a log
            return
        if isinstance(node, dict):
            for key, value in list(islice(dict.items(node), MOST_ENTRIES)):
                child = place.entry(key)
                if place.key in self._rules.tables:
                    child = child._replace(label=f"{place.label.rpartition('.')[0]}.{key}")
                self._pending.append(_Edge(child, dict.get, node, key, value))
        elif not is_set:
            get = None if isinstance(node, tuple) else operator.getitem
            for index, value in enumerate(list(islice(node, MOST_ENTRIES))):
                self._pending.append(_Edge(place.entry(index), get, node, index, value))

    def _watch_keys(self, node: Any) -> None:
        """Notes the keys that could be swapped for others with no change to any entry's slot."""
        if isinstance(node, set):
            for member in list(islice(node, MOST_ENTRIES)):
                self.slots.add(set.__contains__, node, member, True)
        elif isinstance(node, dict):
            for key, value in list(islice(dict.items(node), MOST_ENTRIES)):
                if value is None:  # which `dict.get` also gives once the key is gone
                    self.slots.add(dict.__contains__, node, key, True)

    def _watch_names(self, place: Place, namespace: Sized, names: Iterable[str]) -> None:
        """Notes which attributes an object or a class has, as a new one may hide an inherited one."""
        self.slots.add_length(namespace)
        self.found[place.path + ".__dict__"] = place, frozenset(names)

    def _open_instance(self, place: Place, node: Any) -> bool:
        rules, is_module, names = self._rules, isinstance(node, self._rules.modules), []
        for get, holder, name, value in objects.attributes(node):
            if is_module and (name in rules.hidden or (place.in_model and name in rules.settled)):
                continue
            names.append(name)
            edge = _Edge(place.attribute(name), get, holder, name, value)
            self._offer(edge, at_once=is_module or self._data_only)
        namespace = objects.namespace(node)
        if namespace is not None:
            self._watch_names(place, namespace, names)
        if not self._data_only:
            self._follow_class(type(node))
        return namespace is not None or bool(names)

    def _offer(self, edge: _Edge, at_once: bool = False) -> None:
        """Follows an attribute if some code names it, and otherwise keeps it until some does."""
        if at_once or edge.key in self._names:
            self._pending.append(edge)
        else:
            self._waiting[edge.key].append(edge)

    def _follow_class(self, kind: type) -> None:
        if ("class", id(kind)) in self._seen:
            return
        self._seen["class", id(kind)] = "", kind
        if not code.is_machinery(kind):
            place = Place(f"{kind.__module__}:{kind.__qualname__}", kind.__name__)
            namespace = vars(kind)
            attributes = {
                name: value
                for name, value in list(namespace.items())
                if name in _ALWAYS or not name.startswith(("__", "_abc_"))
            }
            self._watch_names(place, namespace, attributes)
            for name, value in attributes.items():
                self._offer(_Edge(place.attribute(name), operator.getitem, namespace, name, value))
        for base in kind.__bases__:
            self._follow_class(base)

    def _is_own(self, module: object) -> bool:
        return code.package_of(module) == self._package or not code.is_library(module)

    def _open_code(self, place: Place, node: FunctionType | ModuleType | type) -> object:
        if isinstance(node, type):
            self._follow_class(node)
        elif isinstance(node, FunctionType):
            self._open_function(place, node)
            return node.__code__
        elif self._is_own(vars(node).get("__name__")):
            for name, value in list(vars(node).items()):
                self._offer(_Edge(place.attribute(name), dict.get, vars(node), name, value))
        return node

    def _open_function(self, place: Place, function: FunctionType) -> None:
        body, namespace = function.__code__, function.__globals__
        names, is_own = code.names_in(body), self._is_own(namespace.get("__name__"))
        for name in sorted(names.attributes - self._names):
            self._names.add(name)
            self._pending += self._waiting.pop(name, ())
        for name, cell in zip(body.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                child = place.variable(name)._replace(key=None if is_own else name)
                self._pending.append(
                    _Edge(child, getattr, cell, "cell_contents", cell.cell_contents)
                )
        for name, value in list(vars(function).items()):
            self._offer(_Edge(place.attribute(name), dict.get, vars(function), name, value))
        if not is_own:
            return
        self.spoken |= names.attributes
        self.slots.add(getattr, function, "__code__", body)  # IPython's autoreload replaces it
        for name in ("__defaults__", "__kwdefaults__"):
            child = Place(f"{place.path}.{name}", f"{function.__name__}.{name}")
            self._pending.append(_Edge(child, getattr, function, name, getattr(function, name)))
        for name in names.variables:
            holder = namespace if name in namespace else sys.modules
            if name in holder and (id(holder), name) not in self._seen:
                self._seen[id(holder), name] = "", holder
                self._pending.append(
                    _Edge(place.variable(name), dict.get, holder, name, holder[name])
                )
