"""JAX's prints and checks are left out with a warning, and the rest trains as it would."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify, io_callback

import piper

pytestmark = pytest.mark.slow


def watched(x):
    jax.debug.print("{}", x.sum(), ordered=True)
    io_callback(lambda _: None, None, jax.lax.stop_gradient(x))
    return checked(x)


def checked(x):
    checkify.debug_check(jnp.isfinite(x).all(), "not finite")
    jax.lax.cond(x.sum() > 9, lambda: jax.debug.callback(print, x), lambda: None)
    return eqx.error_if({"x": x, "n": 1}, x > 99, "too large")["x"]


def loss_with(watch, check):
    def loss(weights, x):
        def layer(x, w):
            return jnp.tanh(jax.vmap(check)(x @ w)), None

        x, _ = jax.lax.scan(jax.checkpoint(layer), jax.jit(watch)(x), weights)
        return (check(x) ** 2).mean()

    return loss


def test_prints_and_checks_are_left_out_at_any_depth(pool, x64):
    weights, x = jax.random.normal(jax.random.key(0), (2, 3, 3)), np.eye(4, 3) + 0.5
    with pytest.warns(UserWarning) as caught:
        graph = piper.capture(loss_with(watched, checked), weights, x, optimizer=optax.sgd(0.1))
    logs, checks = (str(each.message) for each in caught)
    assert logs.count("test_jax_debugging.py") == 3 and "prints" in logs
    assert checks.count("test_jax_debugging.py") == 2 and "check at" in checks
    run = pool.launch(piper.compile(graph, piper.split(2)))
    wanted = jax.grad(loss_with(lambda x: x, lambda x: x))(weights, x)
    np.testing.assert_allclose(run.gradients(x), wanted, rtol=1e-9)
