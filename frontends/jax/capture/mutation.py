"""The leaves that a loss changes, and the changes that Piper refuses because it would lose them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from piper.errors import CaptureError
from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import (
    Atom,
    Equation,
    Var,
    calling_line,
    is_key,
    line_of,
    plain,
)


class Updates:
    """Collects what the loss gives to `update_state`. Make it under the same transforms as the loss."""

    def __init__(self) -> None:
        self.trees: list[Any] = []
        self._level = internals.trace_level()

    def add(self, tree: Any) -> None:
        if internals.trace_level() != self._level:
            raise CaptureError(
                f"update_state is called inside jit, scan or another transform at "
                f"{calling_line()}, and no value can leave one that way.\n"
                "Return the state from the transformed function, and call update_state outside it."
            )
        self.trees.append(tree)


def check_constant(name: str, old: Any, new: Any, where: str = "") -> None:
    """Refuses a `new` value for a leaf that is no weight. A `Var` is one that the loss computes."""
    if not isinstance(new, Var) and np.array_equal(_bits(old), _bits(new)):
        return
    if isinstance(old, jax.Array) and is_key(old):
        kind, repair = "a random key", "Take keys from piper.rng(), which is new each time."
    else:
        kind, repair = f"of type {type(old).__name__}", "Make it an array, as in jnp.asarray(0)."
    raise CaptureError(
        f"The loss changes {name}{where}, which is {kind} and so a constant of the model.\n{repair}"
    )


def changed_and_trained(name: str, where: str) -> CaptureError:
    return CaptureError(
        f"{name} is to be trained, but the loss gives it a new value{where}.\n"
        "If it is state, leave it out with trainable=. If a transform only hands it back, pass it "
        "in as a plain array, as from nnx.split, and do not return it."
    )


def made_at(atom: Atom, equations: Sequence[Equation]) -> str:
    """Words for a message, if the user's line is known."""
    line = next((line_of(each.site) for each in equations if atom in each.outputs), "")
    return f" at {line}" if line else ""


def _bits(leaf: Any) -> Any:
    return plain(leaf) if isinstance(leaf, jax.Array) else leaf
