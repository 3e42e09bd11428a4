"""Rewrites JAX's equations for a share of the rows or the tokens."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from cachetools import LRUCache
from jax import lax

from piper.frontends.jax import internals
from piper.frontends.jax.capture.operations import record
from piper.frontends.jax.experts import sorted_by_expert, unsorted
from piper.frontends.jax.jaxpr.equations import (
    Const,
    Equation,
    Inliner,
    Var,
    is_key,
    struct,
    struct_of,
)
from piper.frontends.jax.sharding.tensor_parallel import JaxShardingRules, operands_of, own_rule
from piper.frontends.partition.division_rules import FusedAttention
from piper.frontends.partition.use_def import UseDef
from piper.frontends.tape import Operation, Tape
from piper.ir.regions import Array

_MOST_KNOWN = 1024
_SHAPES = {"reshape": "new_sizes", "broadcast_in_dim": "shape", "iota": "shape"}
"""The parameters that give the result's shape."""
_EXTENTS = {"slice": "limit_indices", "gather": "slice_sizes", "dynamic_slice": "slice_sizes"}
"""Those that say how much is taken of each axis of the first operand."""


class JaxArrays:
    """The `Arrays` of JAX."""

    def __init__(self, like: Operation, tape: Tape, x64: bool) -> None:
        self._like, self._tape, self._x64 = like, tape, x64

    def call(self, function: Callable[..., Any], *values: int) -> list[int]:
        """Adds the equations of `function`, and returns its results."""
        tape, like, inliner = self._tape, self._like, Inliner()
        inliner.tags, inliner.checkpoint = like.tags, getattr(like.payload, "checkpoint", None)
        variables, start = [Var(struct_of(tape.values[v])) for v in values], len(tape.operations)
        numbers = dict(zip(variables, values, strict=True))
        with jax.enable_x64(self._x64):
            results = list(map(inliner.variable, inliner.call(function, *variables)))
            record(tape, inliner.equations, numbers)
        written, tape.operations[start:] = tape.operations[start:], []
        for operation in written:
            tape.add(replace(operation, source=like.source))
        return [numbers[result] for result in results]

    def _one(self, function: Callable[..., Any], *values: int) -> int:
        return self.call(function, *values)[0]

    def zeros(self, array: Array) -> int:
        return self._one(lambda: jnp.zeros(array.shape, array.dtype))

    def reshape(self, value: int, shape: Sequence[int]) -> int:
        return self._one(lambda x: lax.reshape(x, tuple(shape)), value)

    def transpose(self, value: int, order: Sequence[int]) -> int:
        return self._one(lambda x: lax.transpose(x, order), value)

    def cast(self, value: int, dtype: str) -> int:
        return self._one(lambda x: x.astype(dtype), value)

    def slice(self, value: int, axis: int, part: range) -> int:
        return self._one(lambda x: lax.slice_in_dim(x, part.start, part.stop, axis=axis), value)

    def concatenate(self, values: Sequence[int], axis: int) -> int:
        return self._one(lambda *parts: lax.concatenate(parts, axis), *values)

    def take(self, value: int, axis: int, indices: int) -> int:
        return self._one(lambda x, at: jnp.take(x, at, axis, mode="clip"), value, indices)

    def put(self, value: int, axis: int, indices: int, size: int) -> int:
        def put(x: Any, at: Any) -> Any:
            zeros = jnp.zeros((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
            return zeros.at[(slice(None),) * axis + (at,)].add(x)

        return self._one(put, value, indices)

    def add(self, first: int, second: int) -> int:
        return self._one(lax.add, first, second)

    def scale(self, value: int, factor: float) -> int:
        return self._one(lambda x: x * factor, value)

    def keep(self, value: int, flags: int) -> int:
        return self._one(
            lambda x, kept: jnp.where(kept != 0, x, jnp.zeros((), x.dtype)), value, flags
        )

    def scale_gradient(self, value: int, factor: float) -> int:
        return self._one(lambda x: (fixed := lax.stop_gradient(x)) + (x - fixed) * factor, value)

    def sort_rows(self, tokens: int, chosen: int, experts: int) -> tuple[int, int, int]:
        rows, counts, order = self.call(
            lambda x, ids: sorted_by_expert(x, ids, experts), tokens, chosen
        )
        return rows, counts, order

    def unsort_rows(self, rows: int, order: int) -> int:
        return self._one(unsorted, rows, order)


class JaxDivisionRules:
    """The `DivisionRules` of JAX's primitives."""

    def __init__(self, x64: bool) -> None:
        self._x64 = x64
        self._known: LRUCache[Hashable, Any] = LRUCache(_MOST_KNOWN)

    def _results(self, traced: Any, operands: tuple[jax.ShapeDtypeStruct, ...]) -> Any:
        """Their shapes and types, or None if the equation refuses these operands. Every layer asks."""
        key = internals.identity_of(traced), operands
        if key not in self._known:
            try:
                with jax.enable_x64(self._x64):
                    results = jax.eval_shape(lambda *xs: internals.bind(traced, xs), *operands)
            except (TypeError, ValueError):
                results = None
            self._known[key] = results
        return self._known[key]

    def arrays(self, like: Operation, tape: Tape) -> JaxArrays:
        return JaxArrays(like, tape, self._x64)

    def resize(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        equation = operation.payload
        if not isinstance(equation, Equation) or any(
            is_key(a.aval) for a in (*equation.inputs, *equation.outputs)
        ):
            return None
        if call := self._cudnn_attention(operation):
            options = {"is_causal": call.is_causal, "scale": call.scale, "implementation": "cudnn"}
            attend = functools.partial(jax.nn.dot_product_attention, **options)
            return self.arrays(operation, tape).call(attend, *call[:3])
        if function := own_rule(equation):
            constants = {
                at: a.value for at, a in enumerate(equation.inputs) if isinstance(a, Const)
            }

            def on_variables(*arrays: Any) -> Any:
                given = iter(arrays)
                places = range(len(equation.inputs))
                return function(
                    *(constants[at] if at in constants else next(given) for at in places)
                )

            return self.arrays(operation, tape).call(on_variables, *operation.inputs)
        if any(internals.inner_jaxprs(equation.traced)) and not equation.name.startswith("scatter"):
            return None
        inputs, outputs = (
            [Var(struct_of(tape.values[v])) for v in side]
            for side in (operation.inputs, operation.outputs)
        )
        operands = operands_of(equation, inputs)
        traced = internals.with_params(
            equation.traced, equation.params | _sizes(equation, operands, outputs)
        )
        results = self._results(traced, tuple(struct(a.aval) for a in operands))
        if results is None:
            return None
        if [result.shape for result in results] != [var.aval.shape for var in outputs]:
            return None
        tape.add(
            replace(
                operation,
                payload=replace(equation, traced=traced, inputs=operands, outputs=outputs),
            )
        )
        return operation.outputs

    def simplify(self, operation: Operation, tape: Tape) -> Sequence[int] | None:
        """Makes values of the arrays that are written into an equation, so that parts can be taken."""
        equation = operation.payload
        if not any(isinstance(atom, Const) and atom.aval.shape for atom in equation.inputs):
            return None
        if equation.name == "copy":
            return None
        return JaxShardingRules(self._x64).spell_out(operation, tape)

    def attention(self, operation: Operation, flow: UseDef) -> FusedAttention | None:
        return self._cudnn_attention(operation)

    def _cudnn_attention(self, operation: Operation) -> FusedAttention | None:
        equation = operation.payload
        options = isinstance(equation, Equation) and internals.plain_cudnn_attention(
            equation.traced
        )
        if not options or not all(isinstance(atom, Var) for atom in equation.inputs[:3]):
            return None
        queries, keys, values = operation.inputs[:3]
        return FusedAttention(queries, keys, values, None, *options, dropout=0.0, tokens_first=True)


def _sizes(equation: Equation, operands: Sequence[Any], outputs: Sequence[Var]) -> dict[str, Any]:
    """The parameters that name sizes, for operands and outputs of other shapes."""
    if equation.name in _SHAPES:
        return {_SHAPES[equation.name]: outputs[0].aval.shape}
    if equation.name not in _EXTENTS:
        return {}
    key = _EXTENTS[equation.name]
    sizes = zip(
        equation.params[key], equation.inputs[0].aval.shape, operands[0].aval.shape, strict=True
    )
    return {key: tuple(new if taken == old else taken for taken, old, new in sizes)}
