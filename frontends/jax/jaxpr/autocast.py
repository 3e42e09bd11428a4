"""`compute_dtype` for JAX: as under torch's autocast, products take and save narrow operands."""

from typing import Any

import jax
import jax.numpy as jnp

from piper.frontends.jax import internals

_PRODUCTS = ("dot_general", "conv_general_dilated")


def narrowed(function: Any, dtype: str | None) -> Any:
    """The jaxpr with its float32 products in `dtype`. Every value that it had keeps its type."""
    if dtype is None:
        return function
    if isinstance(function, internals.Jaxpr):
        return function.replace(
            eqns=[new for old in function.eqns for new in _equations(old, dtype)]
        )
    if isinstance(function, internals.ClosedJaxpr):  # which since JAX 0.12 is the same
        return function.replace(jaxpr=narrowed(function.jaxpr, dtype))
    if type(function) is tuple:
        return tuple(narrowed(each, dtype) for each in function)
    return function


def _equations(equation: Any, dtype: str) -> list[Any]:
    """The equations that stand for one, with its float32 products in `dtype`."""
    name, params = equation.primitive.name, equation.params
    if equation.primitive is internals.EXPERTS:
        return [internals.with_params(equation, params | {"narrow": dtype})]
    if name in internals.CUSTOM_RULES:  # its derivative is written for its own precision
        return [equation]
    if name not in _PRODUCTS:
        inner = {key: narrowed(value, dtype) for key, value in params.items()}
        return [internals.with_params(equation, inner)]
    operands, [result] = equation.invars, equation.outvars
    if result.aval.dtype != jnp.float32 or _is_exact(params["precision"]):
        return [equation]
    product = internals.with_params(
        equation, params | {"preferred_element_type": jnp.dtype(dtype), "precision": None}
    )

    def narrow(*given: Any) -> Any:
        return internals.bind(product, [each.astype(dtype) for each in given])[0].astype(
            jnp.float32
        )

    likes = (jax.ShapeDtypeStruct(each.aval.shape, each.aval.dtype) for each in operands)
    return internals.in_place_of(equation, jax.make_jaxpr(narrow)(*likes))


def _is_exact(precision: Any) -> bool:
    """How a model asks for full precision, as for the angles of a rotary table."""
    return jax.lax.Precision.HIGHEST in (
        precision if isinstance(precision, tuple) else (precision,)
    )
