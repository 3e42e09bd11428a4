"""What a loss reads outside its arrays is the same in a trace as in a plain call."""

from collections import namedtuple

import jax
import jax.numpy as jnp
import optax
import pytest

import piper
from support.twins import text

pytestmark = pytest.mark.slow


def factor():
    return 2.0 if piper.training() else 1.0


def with_vjp():
    scaled = jax.custom_vjp(lambda x: x * factor())
    scaled.defvjp(lambda x: (x * factor(), None), lambda _, cotangent: (cotangent * factor(),))
    return scaled


def with_jvp():
    scaled = jax.custom_jvp(lambda x: x * factor())
    scaled.defjvp(lambda primals, tangents: (scaled(*primals), tangents[0] * factor()))
    return scaled


@pytest.mark.parametrize("make", [with_vjp, with_jvp])
@pytest.mark.parametrize("microbatches", [1, 2])
def test_a_custom_derivative_knows_that_it_trains(pool, make, microbatches):
    scaled, x = make(), jnp.ones((2, 2))
    graph = piper.capture(
        lambda w, x: scaled(x @ w).mean(), jnp.eye(2), x, optimizer=optax.sgd(0.1)
    )
    plan = piper.compile(graph, piper.split(microbatches))
    assert pool.check(plan, x).ok
    run = pool.launch(plan)
    assert run.evaluate(x).loss == 1
    assert run.gradients(x).tolist() == [[1, 1], [1, 1]] and run.step(x).loss == 2


def test_a_custom_derivative_has_no_key():
    noisy = jax.custom_vjp(lambda x: x)
    noisy.defvjp(lambda x: (x, None), lambda _, g: (g * jax.random.uniform(piper.rng()),))
    with pytest.raises(piper.PiperError, match="pass the key to the function"):
        piper.capture(
            lambda w, x: noisy(x * w).mean(), jnp.ones(2), jnp.ones(2), optimizer=optax.sgd(1)
        )


Boxed = namedtuple("Boxed", [])


@pytest.mark.parametrize("strategy", [piper.chain(), piper.split(2)], ids=["whole", "split"])
def test_empty_containers_and_their_types_tell_batches_apart(pool, twin, strategy):
    def loss(weights, batch):
        scale = 3 if isinstance(batch.get("flag"), Boxed) else 2 if "flag" in batch else 1
        return scale * twin.loss(weights, batch)

    batch = twin.batch(text())
    run = pool.launch(twin.plan(strategy, loss))
    losses = [run.evaluate(batch | more).loss for more in ({}, {"flag": ()}, {"flag": Boxed()})]
    assert losses == pytest.approx([losses[0] * scale for scale in (1, 2, 3)])
    before = run.evaluate(batch).loss
    assert run.step(batch | {"flag": []}).loss == pytest.approx(2 * before)
