"""Writes equations to a tape."""

from collections.abc import Iterable, Sequence

import jax
import jax.numpy as jnp

from piper.frontends.experts import ExpertLayer
from piper.frontends.jax import internals
from piper.frontends.jax.capture.flat import flatten
from piper.frontends.jax.jaxpr.autocast import narrowed
from piper.frontends.jax.jaxpr.equations import (
    RESHAPES,
    Equation,
    Var,
    array_of,
    line_of,
    struct_of,
)
from piper.frontends.jax.jaxpr.shardings import single_device
from piper.frontends.jax.kernels.batched_experts import BatchedExperts
from piper.frontends.tape import Operation, Role, Tape

_REARRANGING = (
    "broadcast_in_dim", "convert_element_type", "copy", "reshape", "slice", "squeeze", "transpose",
)  # fmt: skip
_ROLES: dict[str, Role] = {
    **dict.fromkeys(RESHAPES, "reshape"),
    **dict.fromkeys(("argmax", "sort", "top_k"), "choice"),
    **dict.fromkeys(("scan", "while"), "loop"),
    "dot_product_attention_fwd_wrapper": "attention",
}


def record(tape: Tape, equations: Iterable[Equation], values: dict[Var, int]) -> None:
    """Adds equations to a tape.

    `values` has the tape's number for each input, and gains those of the results.
    """
    for equation in equations:
        tape.add(_operation(tape, equation, values))


def _operation(tape: Tape, equation: Equation, values: dict[Var, int]) -> Operation:
    values.update({var: tape.value(array_of(var.aval)) for var in equation.outputs})
    return Operation(
        equation.name,
        tuple(values[var] for var in equation.variables),
        tuple(values[var] for var in equation.outputs),
        _routed(equation) if equation.traced.primitive is internals.EXPERTS else equation,
        equation.tags,
        line_of(equation.site),
        differentiable=equation.name != "stop_gradient",
        rearranges=equation.name in _REARRANGING and len(equation.variables) == 1,
        role=_ROLES.get(equation.name),
    )


def _routed(equation: Equation) -> ExpertLayer:
    """The payload for a layer of experts, which traces one expert when Piper asks."""
    x64 = jnp.result_type(float) == jnp.float64

    def trace(tape: Tape, values: Sequence[int]) -> int:
        likes = [struct_of(tape.values[value]) for value in values]
        with single_device(x64):
            jaxpr = jax.make_jaxpr(equation.params["expert"])(*likes)
            jaxpr = narrowed(jaxpr, equation.params.get("narrow"))
            inputs = [Var(aval) for aval in jaxpr.in_avals]
            flat = flatten(jaxpr, inputs, {}, (), lambda *changes: None)
            numbers = dict(zip(inputs, values, strict=True))
            record(tape, flat.equations, numbers)
        return numbers[flat.results[0]]

    return ExpertLayer(trace, group=lambda row: BatchedExperts(row, x64))
