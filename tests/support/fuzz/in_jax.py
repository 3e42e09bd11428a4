"""The names that generated JAX source uses."""

import functools

import jax
import jax.numpy as xp
import optax
from jax import lax
from jax.lax import stop_gradient
from jax.nn import softmax

import piper

__all__ = ["centred", "jax", "lax", "normalised", "optax", "piper", "recurrence", "softmax"]
__all__ += ["stop_gradient", "xp"]


def recurrence(x):
    """A scan along the first axis."""

    def step(state, row):
        state = xp.tanh(state / 2 + row)
        return state, state

    return lax.scan(step, xp.zeros_like(x, shape=x.shape[1:]), x)[1]


def _identity_with(backward):
    @functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
    def identity(x, axis):
        return x

    identity.defvjp(
        lambda x, axis: (x, None), lambda axis, _, gradient: (backward(gradient, axis),)
    )
    return identity


@_identity_with
def centred(gradient, axis):
    return gradient - gradient.mean(axis, keepdims=True) / 2


@_identity_with
def normalised(gradient, axis):
    size = abs(gradient) + 1e-300
    return gradient * (size / size.max(axis, keepdims=True))
