"""Walks the Python objects that a function or a model holds, without running any of their code."""

import gc
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MOST_OBJECTS = 50_000
_LONGEST_CONTAINER = 2_000
_PLAIN = (str, bytes, int, float, np.ndarray, np.generic, torch.Tensor, CodeType, type(None))


def objects_within(*roots: Any) -> Iterator[Any]:
    """Nearest first. An installed library's globals and classes are left out."""
    pending, seen = deque(roots), {id(root): root for root in roots}
    while pending and len(seen) < _MOST_OBJECTS:
        yield (node := pending.popleft())
        for child in _children(node):
            if id(child) not in seen and not _is_end(child):
                seen[id(child)] = child
                pending.append(child)
    yield from pending


def _is_end(node: Any) -> bool:
    """Every PyTorch module has a dozen empty tables."""
    kind = type(node)
    return issubclass(kind, _PLAIN) or (kind in (dict, OrderedDict, set) and not node)


def _children(node: Any) -> list[Any]:
    kind = type(node)
    if kind is FunctionType:
        held = [node.__closure__, node.__defaults__, node.__kwdefaults__, vars(node)]
        return held if node.__code__.co_filename.startswith(_INSTALLED) else held + _named(node)
    if issubclass(kind, type):
        is_own = _is_own(sys.modules.get(node.__module__))
        return [*vars(node).values(), *node.__bases__] if is_own else []
    if issubclass(kind, ModuleType):
        return []
    return gc.get_referents(node)[:_LONGEST_CONTAINER]


def _named(function: FunctionType) -> list[Any]:
    """The globals that it names, and what it may name in the user's modules among them."""
    names, codes = set[str](), [function.__code__]
    while codes:
        code = codes.pop()
        names.update(code.co_names)
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
    found = [function.__globals__.get(name) for name in sorted(names)]
    modules = [each for each in found if issubclass(type(each), ModuleType) and _is_own(each)]
    return found + [vars(module).get(name) for module in modules for name in sorted(names)]


def _is_own(module: ModuleType | None) -> bool:
    if module is None:
        return True
    file = vars(module).get("__file__")
    return not file.startswith(_INSTALLED) if file else module.__name__ == "__main__"
