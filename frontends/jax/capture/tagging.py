"""Puts `annotate` around the modules that `tags=` names, in Flax linen, Flax NNX and Equinox."""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import jax

from piper.errors import CaptureError
from piper.frontends.jax.capture.markers import marked
from piper.frontends.jax.jaxpr.leaves import dotted, holds, library_class
from piper.frontends.util.patterns import Patterns, as_list, match_tags, matches, never_called
from piper.ir.tags import annotate, recording

Scopes = Callable[[Any], Iterator[AbstractContextManager[None]]]
"""The scopes to enter around a call of a module."""


@contextmanager
def tagging(model: Any, tags: Mapping[str, Patterns], all_tags: bool) -> Iterator[None]:
    """Makes scopes leave markers while the loss is traced on `model`, which is Piper's own copy.

    With `all_tags`, the loss must call a module of every tag.
    """
    used: set[str] = set()

    def scope(tag: str, *leaves: Any, **condition: Any) -> AbstractContextManager[None]:
        used.add(tag)
        return marked(tag, *leaves, **condition)

    if not tags:
        with recording(scope):
            yield
        return
    tagged: dict[str, list[str]] = {}
    with recording(scope), ExitStack() as stack:
        if modules := _nnx_modules(model):
            tagged = match_tags(tags, modules)
            for path, module_tags in tagged.items():
                kind: Any = type(modules[path])
                object.__setattr__(modules[path], "__class__", _subclass(kind, tuple(module_tags)))
        elif modules := _equinox_modules(model):
            tagged = match_tags(tags, modules)
            for kind in dict.fromkeys(type(modules[p]) for p in tagged if callable(modules[p])):
                alike = {path: each for path, each in modules.items() if type(each) is kind}
                stack.enter_context(_intercepted(kind, _equinox_scopes(alike, tagged, scope)))
        elif holds(model, library_class("flax.nnx", "Variable")):
            raise CaptureError(
                "tags= names modules, but an nnx.State holds none.\n"
                "Give the module itself as the model, or put piper.annotate(tag) around each layer."
            )
        else:
            stack.enter_context(_linen_tagging(tags, all_tags))
        yield
    unused = [tag for tag in tags if tag not in used]
    if all_tags and tagged and unused:
        raise never_called(unused[0], tagged)


def _nnx_modules(model: Any) -> dict[str, Any]:
    module = library_class("flax.nnx", "Module")
    nodes = sys.modules["flax.nnx"].iter_graph(model) if holds(model, module) else ()
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, module)}


def _equinox_modules(model: Any) -> dict[str, Any]:
    """The Equinox modules in `model`, by their dotted paths."""
    module, modules = library_class("equinox", "Module"), {}

    def visit(node: Any, prefix: tuple[Any, ...]) -> None:
        if isinstance(node, module):
            modules[dotted(prefix)] = node

        def is_child(candidate: Any) -> bool:
            return candidate is not node and isinstance(candidate, module)

        for path, child in jax.tree.leaves_with_path(node, is_child):
            if is_child(child):
                visit(child, (*prefix, *path))

    visit(model, ())
    return modules


def _equinox_scopes(
    modules: Mapping[str, Any], tagged: Mapping[str, Sequence[str]], scope: Callable[..., Any]
) -> Scopes:
    """The scopes for the `modules` of one class. One that the loss has rebuilt is known by its leaves."""
    paths = {id(module): path for path, module in modules.items()}
    tags = dict.fromkeys(tag for path in modules for tag in tagged.get(path, ()))

    def scopes(module: Any) -> Iterator[Any]:
        if id(module) in paths:
            yield from map(scope, tagged.get(paths[id(module)], ()))
            return
        leaves = _traced_leaves(module)
        for tag in tags:
            with_tag = [path for path in modules if tag in tagged.get(path, ())]
            if leaves:
                wanted = tuple(frozenset(f"{path}.{name}" for path in with_tag) for name in leaves)
                yield scope(tag, *leaves.values(), wanted=wanted)
            elif not all(_traced_leaves(modules[path]) for path in with_tag):
                yield scope(tag, wanted=())

    return scopes


def _traced_leaves(module: Any) -> dict[str, Any]:
    named = jax.tree.leaves_with_path(module)
    return {dotted(path): leaf for path, leaf in named if isinstance(leaf, jax.core.Tracer)}


@contextmanager
def _intercepted(kind: Any, scopes: Scopes) -> Iterator[None]:
    """Enters `scopes` around each call of a module of this class, by patching the class.

    A subclass would change the treedef, which `eqx.combine` compares with the user's own.
    """
    original, before = kind.__call__, vars(kind).get("__call__")

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for scope in scopes(self) if type(self) is kind else ():
                stack.enter_context(scope)
            return original(self, *args, **kwargs)

    kind.__call__ = call
    try:
        yield
    finally:
        if before is None:
            del kind.__call__
        else:
            kind.__call__ = before


@functools.cache
def _subclass(kind: Any, tags: Sequence[str]) -> Any:
    """A subclass of an NNX module whose calls carry `tags`.

    NNX's transforms rebuild a module from its leaves, and its class is what survives that.
    """

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as scopes:
            for tag in tags:
                scopes.enter_context(annotate(tag))
            return kind.__call__(self, *args, **kwargs)

    members = {"__call__": call, "__init__": kind.__init__, "__module__": kind.__module__}
    return type(kind)(kind.__name__, (kind,), members)


@contextmanager
def _linen_tagging(tags: Mapping[str, Patterns], all_tags: bool) -> Iterator[None]:
    """Tags linen modules as they are called, since they have no path before."""
    paths: dict[str, None] = {}
    entered: list[str] = []

    def intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        with ExitStack() as scopes:
            if context.method_name == "__call__" and context.module.scope and context.module.path:
                path = ".".join(context.module.path)
                paths[path] = None
                for tag, patterns in tags.items():
                    wanted = any(
                        matches(pattern, path) for pattern in as_list(patterns, f"tags[{tag!r}]")
                    )
                    if wanted and tag not in entered:
                        entered.append(tag)
                        scopes.callback(entered.pop)
                        scopes.enter_context(annotate(tag))
            return method(*args, **kwargs)

    with ExitStack() as stack:
        if linen := sys.modules.get("flax.linen"):
            stack.enter_context(linen.intercept_methods(intercept))
        yield
    if not all_tags:
        return
    if not paths:
        raise CaptureError(
            "tags= names modules, but the loss calls none of Flax or Equinox.\n"
            "In a plain function, put piper.annotate(tag) around each layer."
        )
    match_tags(tags, paths)
