"""JAX differentiates identical layers once, and only those."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import piper
from piper.frontends.jax.kernels import identical_layers
from piper.graph import ir_of

pytestmark = pytest.mark.slow


def scaling_gradients(factor):
    rounded = jax.custom_vjp(jnp.sin)
    rounded.defvjp(lambda x: (jnp.sin(x), None), lambda _, cotangent: (factor * cotangent,))
    return rounded


def with_slope(factor):
    clipped = jax.custom_jvp(jnp.sin)
    clipped.defjvps(lambda tangent, result, x: factor * tangent)
    return clipped


def checkpointed(saves):
    policies = jax.checkpoint_policies
    policy = policies.everything_saveable if saves else policies.nothing_saveable
    return jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)), policy=policy)


def looping(factor):
    function = scaling_gradients(factor)
    return lambda x: jax.lax.cond(x.sum() > 0, function, jnp.cos, x)


ALIKE = {
    "primitives": lambda index: lambda x: jax.nn.softmax(x * np.arange(4.0)),
    "relu": lambda index: jax.nn.relu,
    "rule": lambda index: scaling_gradients(2.0),
}
UNLIKE = {
    "number": lambda index: lambda x: x * (index + 2.0),
    "constant": lambda index: lambda x: x * (np.arange(4.0) + index),
    "parameter": lambda index: lambda x: x ** (index + 2),
    "operands": lambda index: lambda x: x - jnp.sin(x) if index else jnp.sin(x) - x,
    "custom_vjp": lambda index: scaling_gradients(index + 2.0),
    "custom_jvp": lambda index: with_slope(index + 2.0),
    "rule in a branch": lambda index: looping(index + 2.0),
    "policy": checkpointed,
}


def codes_of_two_layers(make):
    """How many codes there are, and how many regions were differentiated for them."""

    def loss(weights, x):
        x = x + weights["bias"]
        for index in range(2):
            with piper.annotate("LAYER"):
                x = make(index)(x @ weights[f"matrix{index}"])
        return x.mean()

    weights = {"bias": jnp.ones(4), "matrix0": jnp.eye(4), "matrix1": jnp.eye(4)}
    original = identical_layers.with_chunked_losses
    with mock.patch.object(identical_layers, "with_chunked_losses", wraps=original) as regions:
        graph = piper.capture(loss, weights, np.ones((2, 4), np.float32), optimizer=optax.sgd(0.1))
    keys = {region.kernels.key for region in ir_of(graph).trace.regions if "LAYER" in region.tags}
    return len(keys), regions.call_count - 2


@pytest.mark.parametrize("name", ALIKE)
def test_layers_that_are_alike(name):
    assert codes_of_two_layers(ALIKE[name]) == (1, 1)


@pytest.mark.parametrize("name", UNLIKE)
def test_layers_that_differ_only_in(name):
    assert codes_of_two_layers(UNLIKE[name]) == (2, 2)
