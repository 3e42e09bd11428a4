"""Rewrites equations on stacked weights as equations on each of their rows."""

import functools
import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from piper.frontends.jax import internals
from piper.frontends.jax.jaxpr.equations import Atom, Inliner, struct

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
_REDUCTIONS = {*_COMBINERS, "reduce_prod", "argmax", "argmin"}
_ALONG = {"concatenate": "dimension", "sort": "dimension", "cumsum": "axis", "rev": "dimensions"}
"""Primitives that leave alone all axes but those in this parameter."""
_ON_MATRICES = {"cholesky", "eigh", "lu", "qr", "svd", "triangular_solve"}
"""These take any number of leading axes as a batch."""
_LONGEST_UNROLLED = 64


@dataclass(eq=False)
class Unstacked:
    """An array cut into equal parts along `axis`, one for each layer. Each part keeps that axis."""

    aval: Any
    rows: list[Atom]
    leaves: frozenset[int]
    """The stacked weights that it comes from."""
    axis: int = 0

    @property
    def is_stack(self) -> bool:
        """Whether each part is one index along its axis, as those of a stacked weight are."""
        return bool(self.aval.shape[self.axis] == len(self.rows))


class Restacking(NamedTuple):
    """A place where the layers of some stacked weights had to be put together again."""

    whole: Atom
    leaves: frozenset[int]
    site: Any
    primitive: str
    is_known_to_mix: bool
    """Otherwise it is only that Piper cannot see through the primitive."""


class _Rule(NamedTuple):
    """How one equation is applied layer by layer."""

    operand_axes: Sequence[int | None]
    """Along which axis the layers lie in each operand. None for one that all of them share."""
    result_axis: int | None
    """None if each layer gives a term of the result."""
    function: Callable[..., Any] | None = None
    """For one layer, if the equation itself does not serve."""


class RowwiseInliner(Inliner):
    """An inliner that applies each equation on an `Unstacked` array to each of its rows.

    Where that cannot be done, it joins the rows and notes so in `joins`.
    """

    def __init__(self, opened: Container[str]) -> None:
        super().__init__(opened)
        self.joins: list[Restacking] = []

    def equation(self, traced: Any, operands: list[Any]) -> Sequence[Any]:
        name = traced.primitive.name
        stacks = [operand for operand in operands if isinstance(operand, Unstacked)]
        if not stacks or self.opens(traced):
            return super().equation(traced, operands)
        if name == "scan" and 0 < traced.params["length"] <= _LONGEST_UNROLLED:
            scan = internals.scan(traced)
            scanned = operands[scan.constants + scan.carried :]
            if not any(isinstance(each, Unstacked) for each in scanned):
                return self.unrolled(traced, operands)  # a short loop, such as Muon's
        with self.at(traced):
            rule = _rule(traced, operands, stacks[0])
            if rule and _fits(rule, operands, len(stacks[0].rows)):
                return self._by_rows(traced, operands, stacks, rule)
            mixes = name in (*ELEMENTWISE, *_REDUCTIONS, *_ALONG, *_ON_MATRICES, "dot_general")
            return super().equation(traced, [self.joined(each, name, mixes) for each in operands])

    def _by_rows(
        self, traced: Any, operands: list[Any], stacks: Sequence[Unstacked], rule: _Rule
    ) -> Sequence[Any]:
        count = len(stacks[0].rows)
        columns = [
            self._rows(operand, axis, count)
            for operand, axis in zip(operands, rule.operand_axes, strict=True)
        ]
        function = rule.function or (lambda *arrays: internals.bind(traced, arrays))
        jaxpr = jax.make_jaxpr(function)(*(struct(column[0].aval) for column in columns))
        by_row = [self.jaxpr(jaxpr, row) for row in zip(*columns, strict=True)]
        if rule.result_axis is None:
            combine = _COMBINERS.get(traced.primitive.name, lax.add)
            terms = (results[0] for results in by_row)
            return self.call(lambda *all_: functools.reduce(combine, all_), *terms)
        leaves = frozenset(leaf for stack in stacks for leaf in stack.leaves)
        return [
            Unstacked(result.aval, list(rows), leaves, rule.result_axis)
            for result, rows in zip(traced.outvars, zip(*by_row, strict=True), strict=True)
        ]

    def _rows(self, value: Any, axis: int | None, count: int) -> list[Atom]:
        if isinstance(value, Unstacked):
            return value.rows
        if axis is None or value.aval.shape[axis : axis + 1] in ((), (1,)):  # it is broadcast
            return [value] * count
        return self.call(lambda whole: jnp.split(whole, count, axis), value)

    def joined(self, value: Any, primitive: str, is_known_to_mix: bool = True) -> Atom:
        """`value` as one array, for `primitive`."""
        if not isinstance(value, Unstacked):
            return value  # type: ignore[no-any-return]
        [whole] = self.call(lambda *rows: jnp.concatenate(rows, value.axis), *value.rows)
        self.joins.append(Restacking(whole, value.leaves, self.site, primitive, is_known_to_mix))
        return whole

    def like(self, value: Any, other: Any) -> Any:
        """`value` in the rows of a stack if `other` is, and else as one array."""
        is_cut = isinstance(other, Unstacked)
        if isinstance(value, Unstacked) and not (
            is_cut and _fits_along(value, other.axis, len(other.rows))
        ):
            value = self.joined(value, "reshape")
        if not is_cut or isinstance(value, Unstacked):
            return value
        rows = self._rows(value, other.axis, len(other.rows))
        return Unstacked(value.aval, rows, other.leaves, other.axis)


def _fits_along(value: Unstacked, axis: int | None, count: int) -> bool:
    return (value.axis, len(value.rows)) == (axis, count)


def _fits(rule: _Rule, operands: Sequence[Any], count: int) -> bool:
    """Whether every operand that is cut is so where the rule needs it."""
    return all(
        _fits_along(operand, axis, count)
        for operand, axis in zip(operands, rule.operand_axes, strict=True)
        if isinstance(operand, Unstacked)
    )


def _rule(traced: Any, operands: Sequence[Any], stack: Unstacked) -> _Rule | None:
    """None if the equation is not known to keep apart the layers of `stack`, one of its operands."""
    name, params = traced.primitive.name, traced.params
    result, axis = traced.outvars[0].aval, stack.axis
    alike = [axis] * len(operands)

    def row_shape(result_axis: int) -> list[int]:
        return [
            n // len(stack.rows) if at == result_axis else n for at, n in enumerate(result.shape)
        ]

    if name in ELEMENTWISE or (name in _ON_MATRICES and axis < len(stack.aval.shape) - 2):
        return _Rule(alike, axis)
    if name in _ALONG:
        along = params[_ALONG[name]]
        return None if axis in (along if name == "rev" else [along]) else _Rule(alike, axis)
    if name in _REDUCTIONS or name == "squeeze":
        removed = params["dimensions" if name == "squeeze" else "axes"]
        if axis not in removed:
            return _Rule(alike, axis - len([other for other in removed if other < axis]))
        return _Rule(alike, None) if name in _COMBINERS and result.size == 1 else None
    if name == "transpose":
        return _Rule(alike, params["permutation"].index(axis))
    if name == "broadcast_in_dim":
        axes = params["broadcast_dimensions"]
        shape = row_shape(axes[axis])
        return _Rule(alike, axes[axis], lambda row: lax.broadcast_in_dim(row, shape, axes))
    if name == "reshape" and params["dimensions"] is None:
        for at, size in enumerate(result.shape):
            is_at_axis = math.prod(result.shape[:at]) == math.prod(stack.aval.shape[:axis])
            if is_at_axis and size % len(stack.rows) == 0:
                return _Rule(alike, at, functools.partial(jnp.reshape, shape=row_shape(at)))
    if name == "slice" and result.shape[axis] == stack.aval.shape[axis]:
        limits = list(params["limit_indices"])
        limits[axis] //= len(stack.rows)
        starts, strides = params["start_indices"], params["strides"]
        return _Rule(alike, axis, lambda row: lax.slice(row, starts, limits, strides))
    if name == "dot_general":
        return _product_rule(traced, 0 if operands[0] is stack else 1, axis)
    return None


def _product_rule(traced: Any, side: int, axis: int) -> _Rule | None:
    """For a matmul whose left (0) or right (1) operand has the layers along `axis`."""
    summed, batch = traced.params["dimension_numbers"]
    if axis in batch[side]:
        position = list(batch[side]).index(axis)
        return _Rule([axes[position] for axes in batch], position)
    if axis in summed[side]:
        position = list(summed[side]).index(axis)
        is_scalar = traced.outvars[0].aval.size == 1
        return _Rule([axes[position] for axes in summed], None) if is_scalar else None
    free = [
        (own, at)
        for own, operand in enumerate(traced.invars)
        for at in range(operand.aval.ndim)
        if at not in (*summed[own], *batch[own])
    ]
    operand_axes = [axis if own == side else None for own in (0, 1)]
    return _Rule(operand_axes, len(batch[0]) + free.index((side, axis)))
