"""Where to look for what the user changes in a JAX model."""

from typing import Any

import jax

from piper.frontends.jax.jaxpr.equations import is_key
from piper.frontends.jax.jaxpr.leaves import NNX_MODES, holds, library_class
from piper.frontends.watching.walk import Rules

_MODULES = (
    ("flax.nnx", "Pytree"),
    ("flax.nnx", "Module"),
    ("flax.nnx", "Variable"),
    ("flax.linen", "Module"),
    ("equinox", "Module"),
)
_HIDDEN = ("_pytree__state", "_pytree__nodes", "_trace_state", "_var_metadata")
"""NNX's own bookkeeping. Under other names it would only cost time."""


def rules(model: Any = None) -> Rules:
    """The `Rules` for a JAX model. They leave out its weights, and the state of its random streams."""
    has_settings = holds(model, library_class("equinox", "Module"))
    has_streams = holds(model, library_class("flax.nnx", "RngState"))

    def is_input(leaf: Any) -> bool:
        if isinstance(leaf, jax.Array) and is_key(leaf):
            return has_streams
        return hasattr(leaf, "shape") or (isinstance(leaf, float) and not has_settings)

    return Rules(
        modules=tuple(library_class(*each) for each in _MODULES),
        hidden=_HIDDEN,
        settled=NNX_MODES,
        weights={id(leaf) for leaf in jax.tree.leaves(model) if is_input(leaf)},
        copies_model=True,
    )
