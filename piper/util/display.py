"""Lazy imports, by which the compiler's objects reach the folders above it, such as `viz`."""

import importlib
from typing import Any


def above(module: str) -> Any:
    """Imports a module of Piper that lies in a higher layer than the caller."""
    return importlib.import_module(f"piper.{module}")


class Displayed:
    """The base of objects that have a view in notebooks."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(above("viz.notebook").view(self))
