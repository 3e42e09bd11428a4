"""Where to look for what the user changes in a JAX model."""

from typing import Any

import jax

from piper.frontends.jax.leaves import NNX_MODES, library_class
from piper.frontends.watching.walk import Rules

_MODULES = (
    ("flax.nnx", "Pytree"),
    ("flax.nnx", "Module"),
    ("flax.nnx", "Variable"),
    ("flax.linen", "Module"),
    ("equinox", "Module"),
)
_HIDDEN = ("_pytree__state", "_pytree__nodes", "_trace_state", "_var_metadata", "_state", "_id")
"""Flax's own bookkeeping. Under other names it would only cost a trace."""


def rules(model: Any = None) -> Rules:
    """The leaves of `model` that are weights, or the state of its random streams, are left out."""
    has_settings = isinstance(model, library_class("equinox", "Module"))
    kinds = (jax.Array, jax.ShapeDtypeStruct, *(() if has_settings else (float,)))
    leaves = jax.tree.leaves(model)
    return Rules(
        modules=tuple(library_class(*each) for each in _MODULES),
        hidden=_HIDDEN,
        settled=NNX_MODES,
        weights={id(x) for x in leaves if isinstance(x, kinds) or hasattr(x, "__dlpack__")},
        copies_model=True,
    )
