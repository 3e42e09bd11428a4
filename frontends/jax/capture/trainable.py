"""Reads `trainable=`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from piper.errors import CaptureError
from piper.frontends.jax.jaxpr.leaves import Leaves, NnxLeaves, library_class
from piper.frontends.util.patterns import match_weights

_FORMS = (
    "Give patterns, booleans in the model's own structure, a function from the model to those or "
    "from a leaf to one, or for an NNX model a filter."
)


def trained_names(leaves: Leaves, choice: Any) -> list[str]:
    """The leaves that train, given `trainable=` in any of its forms."""
    arrays = leaves.arrays()
    floats = [n for n in arrays if jnp.issubdtype(jnp.result_type(arrays[n]), jnp.inexact)]
    usual = set(floats) - _under(leaves.untrained(), floats)
    given = jax.tree.leaves(choice)
    if choice is None:
        chosen = usual
    elif all(isinstance(each, str) for each in given):
        chosen = match_weights(choice, floats)
    elif all(map(_is_nnx_filter, given)):
        chosen = _filtered(leaves, choice)
    elif callable(choice) and given == [choice]:
        chosen = _by_function(leaves, choice, {name: arrays[name] for name in usual})
    else:
        chosen = _masked(leaves, choice)
    return [name for name in floats if name in chosen]


def _under(paths: Sequence[str], names: Sequence[str]) -> set[str]:
    return {n for n in names for path in paths if not path or f"{n}.".startswith(f"{path}.")}


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_)


def _is_nnx_filter(choice: Any) -> bool:
    """A type of variable, one of NNX's own filters, or a function of a path and a variable."""
    if isinstance(choice, type):
        return issubclass(choice, library_class("flax.nnx", "Variable"))
    if inspect.isfunction(choice):
        return choice.__code__.co_argcount - len(choice.__defaults__ or ()) == 2
    return type(choice).__module__ == "flax.nnx.filterlib"


def _filtered(leaves: Leaves, choice: Any) -> set[str]:
    if not isinstance(leaves, NnxLeaves):
        raise CaptureError(f"trainable is an NNX filter, but the model is not NNX's.\n{_FORMS}")
    try:
        chosen = leaves.filtered(choice)
    except Exception as error:
        raise _failure(error) from error
    if not chosen:
        raise CaptureError(f"trainable={choice!r} matches no variable of the model.\n{_FORMS}")
    return chosen


def _by_function(leaves: Leaves, function: Callable[[Any], Any], usual: dict[str, Any]) -> set[str]:
    """The leaves that a function chooses.

    One of a leaf shows itself by failing on the model, or by one answer.
    """
    failure = None
    try:
        mask = function(leaves.model)
    except Exception as error:
        failure = error
    if failure is None and not _is_flag(mask):
        return _masked(leaves, mask)
    try:
        flags = {name: function(leaf) for name, leaf in usual.items()}
        if not all(map(_is_flag, flags.values())):
            raise TypeError("it does not return a boolean for each leaf")
    except Exception as error:
        raise _failure(failure or error) from (failure or error)
    return {name for name, flag in flags.items() if flag}


def _masked(leaves: Leaves, mask: Any) -> set[str]:
    flags = leaves.named(mask)
    for name, flag in flags.items():
        if not _is_flag(flag) or not _under([name], leaves.paths):
            raise CaptureError(f"trainable has {flag!r} at {name or 'its root'}.\n{_FORMS}")
    return _under([name for name, flag in flags.items() if flag], leaves.names)


def _failure(error: Exception) -> CaptureError:
    return CaptureError(f"trainable fails on this model: {type(error).__name__}: {error}\n{_FORMS}")
