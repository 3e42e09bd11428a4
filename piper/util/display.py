"""The two ways from the compiler's objects to the folders above it. Both import on first use."""

import importlib
from typing import Any


def above(module: str) -> Any:
    return importlib.import_module(f"piper.{module}")


class Displayed:
    """Shows itself in a notebook."""

    __slots__ = ()

    def _repr_html_(self) -> str:
        return str(above("viz.notebook").view(self))
