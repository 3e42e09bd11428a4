"""Finds the frontend for a model."""

import functools
import importlib
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any, cast

from piper.errors import CaptureError
from piper.frontends.protocol import Frontend, SupportsExperts

GROUP = "piper.frontends"
_BUILT_IN = ("piper.frontends.pytorch", "piper.frontends.jax")


def _frontends() -> Iterator[Frontend]:
    """The installed frontends, and then the built-in ones."""
    for entry in entry_points(group=GROUP):
        try:
            frontend = entry.load()
        except Exception as error:
            raise CaptureError(
                f"The frontend {entry.name!r} ({entry.value}) failed to load: {error!r}.\n"
                "Repair or uninstall the package that provides it."
            ) from error
        yield frontend
    for name in _BUILT_IN:
        yield cast(Frontend, importlib.import_module(name))


def frontend_for(model: Any, optimizer: Any) -> Frontend:
    """The first frontend that accepts this model and optimizer."""
    for frontend in _frontends():
        if frontend.accepts(model, optimizer):
            return frontend
    raise CaptureError(
        f"No frontend takes a model of type {type(model).__name__} with an optimizer of type "
        f"{type(optimizer).__name__}.\n"
        "Give a torch.nn.Module with a torch.optim optimizer, or a JAX model with an optax one."
    )


@functools.cache  # a plain forward pass asks at every layer, and reading the entry points is slow
def frontend_for_experts(kind: type) -> SupportsExperts:
    """The first frontend that serves `piper.experts` for tokens of this type."""
    for frontend in _frontends():
        if isinstance(frontend, SupportsExperts) and frontend.owns_array_type(kind):
            return frontend
    raise CaptureError(
        f"No frontend serves piper.experts for tokens of type {kind.__name__}.\n"
        "Give a torch.Tensor or a JAX array. Another frontend needs the members of "
        "piper.frontends.SupportsExperts."
    )
