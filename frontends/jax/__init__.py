"""The JAX frontend: a jaxpr gives the forward pass, and XLA runs the kernels."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from typing import Any

from piper.errors import CaptureError
from piper.frontends.protocol import Part
from piper.frontends.state.state_dict import StateDictAdapter
from piper.frontends.util.patterns import Patterns
from piper.frontends.util.trees import Tree

_LIBRARIES = ("jax", "jaxlib", "optax", "flax", "equinox")


def accepts(model: Any, optimizer: Any) -> bool:
    """Tells by the types' modules, so as not to import jax for a model that does not use it."""
    kinds = [type(optimizer), *type(model).__mro__, *map(type, Tree.of(model).leaves)]
    return any(kind.__module__.split(".")[0] in _LIBRARIES for kind in kinds)


def require_extra() -> None:
    for name in ("jax", "optax", "flatbuffers"):
        if not (sys.modules[name] if name in sys.modules else importlib.util.find_spec(name)):
            raise CaptureError(
                f"A JAX model needs Piper's extra 'jax', and {name} is not installed.\n"
                "In Piper's folder, run: pip install '.[jax]'"
            )


def open(
    function: Callable[..., Any],
    model: Any,
    optimizer: Any,
    tags: Mapping[str, Patterns],
    trainable: Any,
) -> Part:
    require_extra()
    from piper.frontends.jax.adapter import JaxPart

    return JaxPart(function, model, optimizer, tags, trainable)


def keep(model: Any, optimizer: Any) -> StateDictAdapter:
    require_extra()
    from piper.frontends.jax.state.state_dict import JaxStateDict

    return JaxStateDict(model, optimizer)
