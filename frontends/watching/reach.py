"""Walks the Python objects that a function or a model holds, without running any of their code.

It follows every reference that the garbage collector knows, so it reaches into any object, and keeps no
paths. `walk` is for finding the same places again, and so follows only attributes and entries.
"""

import gc
from collections import OrderedDict, deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from piper.frontends.watching import code

_MOST_OBJECTS = 50_000
_LONGEST_CONTAINER = 2_000
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, CodeType, type(None))


def objects_within(*roots: Any) -> Iterator[Any]:
    """All that `roots` refer to, nearest first. An installed library's globals and classes are left out."""
    pending, seen = deque(roots), {id(root): root for root in roots}
    while pending and len(seen) < _MOST_OBJECTS:
        node = pending.popleft()
        yield node
        for child in _children(node):
            if id(child) not in seen and not _is_end(child):
                seen[id(child)] = child
                pending.append(child)
    yield from pending


def _is_end(node: Any) -> bool:
    """Whether it holds nothing to follow. Every PyTorch module has a dozen empty tables."""
    kind = type(node)
    return issubclass(kind, _PLAIN) or (kind in (dict, OrderedDict, set) and not node)


def _children(node: Any) -> list[Any]:
    kind = type(node)
    if kind is FunctionType:
        held = [node.__closure__, node.__defaults__, node.__kwdefaults__, vars(node)]
        is_library = code.is_library(node.__globals__.get("__name__"))
        return held if is_library else held + _named(node)
    if issubclass(kind, type):
        return [] if code.is_library(node.__module__) else [*vars(node).values(), *node.__bases__]
    if issubclass(kind, ModuleType):
        return []
    return gc.get_referents(node)[:_LONGEST_CONTAINER]


def _named(function: FunctionType) -> list[Any]:
    """The globals that it names, and what it may name in the user's modules among them."""
    names = code.names_in(function.__code__)
    values = [function.__globals__.get(name) for name in names.variables]
    modules = [vars(value) for value in values if issubclass(type(value), ModuleType)]
    of_user = [module for module in modules if not code.is_library(module.get("__name__"))]
    return values + [module.get(name) for module in of_user for name in sorted(names.attributes)]
