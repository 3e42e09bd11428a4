"""Runs equations on a flat piece of an array in place of all of it, where that changes nothing."""

import math
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import jax.numpy as jnp

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var, value_of
from piper.frontends.jax.jaxpr.unstacking import ELEMENTWISE
from piper.frontends.state.shard_spec import FlatShard


class ShardReduction(NamedTuple):
    """How the pieces' own results combine. Truth values travel as 0 and 1."""

    function: Callable[..., Any]
    identity: float

    def __call__(self, array: Any) -> Any:
        return self.function(array.astype(jnp.float64), initial=self.identity)


SUM = ShardReduction(jnp.sum, 0.0)
_REDUCTIONS = {
    "reduce_sum": SUM,
    "reduce_max": ShardReduction(jnp.max, -math.inf),
    "reduce_min": ShardReduction(jnp.min, math.inf),
    "reduce_or": ShardReduction(jnp.max, 0.0),
    "reduce_and": ShardReduction(jnp.min, 1.0),
}


def size(atom: Atom) -> int:
    return int(math.prod(atom.aval.shape))


def reduction_of(equation: Equation) -> ShardReduction | None:
    """How the shards' results combine, if the equation reduces all of an array to one number."""
    dtype = equation.outputs[0].aval.dtype
    bitwise = equation.name in ("reduce_or", "reduce_and") and dtype.kind != "b"
    if size(equation.outputs[0]) > 1 or bitwise or jnp.issubdtype(dtype, jnp.complexfloating):
        return None
    return _REDUCTIONS.get(equation.name)


def _only_reshapes(equation: Equation) -> bool:
    order = equation.params.get("broadcast_dimensions", ())
    in_order = list(order) == sorted(order) and (
        equation.name != "reshape" or equation.params["dimensions"] is None
    )
    return in_order and equation.name in ("reshape", "squeeze", "broadcast_in_dim")


def keeps_elements(equation: Equation, cut: Atom) -> bool:
    """Whether each element of the result needs only the element of `cut` in the same flat place."""
    same_size = size(equation.outputs[0]) == size(cut)
    return same_size and (equation.name in ELEMENTWISE or _only_reshapes(equation))


def evaluate_piece(
    equation: Equation, values: dict[Var, Any], cut: Container[Atom], piece: FlatShard
) -> None:
    """Runs an elementwise equation on one flat shard.

    `values` has only that shard of each atom in `cut`.
    """
    [output] = equation.outputs

    def operand(atom: Atom) -> Any:
        value = value_of(atom, values)
        if atom in cut:
            return value
        return piece.of(jnp.broadcast_to(jnp.asarray(value, atom.aval.dtype), output.aval.shape))

    operands = list(map(operand, equation.inputs))
    [values[output]] = (
        operands if _only_reshapes(equation) else internals.bind(equation.traced, operands)
    )
