"""Rewrites equations on stacked weights as equations on each of their rows."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Inliner, Var

ELEMENTWISE = {
    "abs", "add", "add_any", "and", "atan2", "ceil", "clamp", "conj", "convert_element_type", "copy",
    "cos", "div", "eq", "erf", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow",
    "is_finite", "le", "log", "log1p", "logistic", "lt", "max", "min", "mul", "ne", "neg", "not",
    "or", "pow", "real", "reduce_precision", "rem", "round", "rsqrt", "select_n", "sign", "sin",
    "sqrt", "square", "stop_gradient", "sub", "tan", "tanh", "xor",
}  # fmt: skip
_COMBINERS = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


class Unsupported(Exception):
    """Raised for a primitive that mixes a stack's rows, with its name and its equation."""


@dataclass(eq=False)
class Unstacked:
    """An array cut along its first axis. Each row keeps that axis, with size 1."""

    aval: Any
    rows: list[Atom]

    @staticmethod
    def of(aval: Any, count: int) -> "Unstacked":
        row = jax.ShapeDtypeStruct((1, *aval.shape[1:]), aval.dtype)
        return Unstacked(aval, [Var(row) for _ in range(count)])


class RowwiseInliner(Inliner):
    """An inliner that applies each equation on an `Unstacked` array to each of its rows."""

    def equation(self, traced: Any, operands: list[Any]) -> Sequence[Any]:
        stack = next((each for each in operands if isinstance(each, Unstacked)), None)
        if stack is None or traced.primitive.name in self._opened:
            return super().equation(traced, operands)
        with self.at(traced):
            return self._by_rows(traced, operands, stack)

    def _by_rows(self, traced: Any, operands: list[Any], stack: Unstacked) -> Sequence[Any]:
        name = traced.primitive.name
        count, result, params = len(stack.rows), traced.outvars[0].aval, traced.params
        row_shape = (1, *result.shape[1:])

        def same(*arrays: Any) -> Any:
            return internals.bind(traced, arrays)

        def by_row(function: Any) -> list[Atom]:
            columns = [self._rows(each, count) for each in operands]
            return [self.call(function, *row)[0] for row in zip(*columns, strict=True)]

        if name in _COMBINERS and 0 in params["axes"]:
            return self.call(lambda *all_: functools.reduce(_COMBINERS[name], all_), *by_row(same))
        summed = params["dimension_numbers"][0] if name == "dot_general" else ((), ())
        if all(tuple(axes[:1]) == (0,) for axes in summed):
            return self.call(lambda *all_: functools.reduce(lax.add, all_), *by_row(same))
        if name == "reshape" and params["dimensions"] is None and len(result.shape) == 1:
            # A flattened stack, as in vdot(x, x): its rows stay apart until they are summed.
            return [_Flattened(result, by_row(lambda row: row.reshape(-1)))]
        keeps_rows = result.shape[:1] == (count,) and not isinstance(stack, _Flattened)
        if name in ELEMENTWISE:
            return [type(stack)(result, by_row(same))]
        if keeps_rows and (name in _COMBINERS or params.get("permutation", (1,))[0] == 0):
            return [Unstacked(result, by_row(same))]
        if keeps_rows and name == "broadcast_in_dim" and params["broadcast_dimensions"][0] == 0:
            axes = params["broadcast_dimensions"]
            return [
                Unstacked(result, by_row(lambda row: lax.broadcast_in_dim(row, row_shape, axes)))
            ]
        if (
            keeps_rows
            and name in ("reshape", "squeeze")
            and (name == "squeeze" or not params["dimensions"])
        ):
            return [Unstacked(result, by_row(lambda row: row.reshape(row_shape)))]
        raise Unsupported(name, self.site)

    def _rows(self, value: Any, count: int) -> list[Atom]:
        if isinstance(value, Unstacked):
            return value.rows
        if value.aval.shape[:1] in ((), (1,)):  # it is broadcast along the rows
            return [value] * count
        return self.call(lambda whole: jax.numpy.split(whole, count), value)

    def like(self, value: Any, other: Any) -> Any:
        """`value` in rows, if `other` is."""
        return (
            Unstacked(value.aval, self._rows(value, len(other.rows)))
            if isinstance(other, Unstacked)
            else value
        )


class _Flattened(Unstacked):
    """A stack as one vector. Its rows are that vector's consecutive parts."""
