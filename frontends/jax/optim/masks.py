"""Warns of an optimizer whose masks or labels were written for linen's `params` alone."""

import warnings
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import jax

from piper.frontends.watching.reach import objects_within
from piper.util import printing

REPAIR = (
    "For linen, the optimizer is given all of the variables, so each path starts with 'params'. "
    "Write masks and labels as {'params': mask}, or lambda v: {**v, 'params': labels(v['params'])}."
)


def warn_of_unused_labels(transformation: Any, variables: Any) -> None:
    """Warns of a mask or labels that go by `path[0]`, and so match none of linen's `variables`."""
    for function in _labelling_functions(transformation):
        try:
            given, meant = (
                set(jax.tree.leaves(function(tree))) for tree in (variables, variables["params"])
            )
        except Exception:  # it was written for just one of the two
            continue
        if len(meant) > len(given):
            unused = printing.some(sorted(map(repr, meant - given)))
            warnings.warn(
                f"The optimizer's mask or labels give {unused} to no weight, but would if they saw "
                f"only the collection params. {REPAIR}",
                stacklevel=1,
            )


def _labelling_functions(transformation: Any) -> Iterator[Callable[[Any], Any]]:
    """Those that `optax.masked` and `optax.partition` were given, however deep in a chain."""
    functions: dict[int, Callable[[Any], Any]] = {}
    for node in objects_within(transformation):
        if type(node) is FunctionType and str(node.__module__).startswith("optax."):
            for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
                if name in ("mask", "param_labels") and callable(cell.cell_contents):
                    functions[id(cell.cell_contents)] = cell.cell_contents
    yield from functions.values()
