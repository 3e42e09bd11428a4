"""Tiny JAX models, and the plain run: `jax.value_and_grad` and optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import piper
from support.plain import Outcome


def normal(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).normal(size=shape) / 2, float)


def layers():
    return [{"w": normal(i, 4, 4), "b": normal(10 + i, 4)} for i in range(4)]


def stacked():
    return jax.tree.map(lambda *rows: jnp.stack(rows), *layers())


def pairs(seed=0, rows=8):
    return {"x": normal(100 + seed, rows, 4), "y": normal(200 + seed, rows, 4)}


def layer(p, x):
    with piper.annotate("LAYER"):
        return jnp.tanh(x @ p["w"] + p["b"])


def error(out, batch):
    return jnp.mean((out - batch["y"]) ** 2)


def looped(model, batch, layer=layer):
    x = batch["x"]
    for p in model:
        x = layer(p, x)
    return error(x, batch)


def scanned(model, batch):
    return error(jax.lax.scan(lambda x, p: (layer(p, x), None), batch["x"], model)[0], batch)


def by_name(tree):
    named = jax.tree.leaves_with_path(tree)
    arrays = ((path, leaf) for path, leaf in named if isinstance(leaf, jax.Array))
    floats = ((path, leaf) for path, leaf in arrays if jnp.issubdtype(leaf.dtype, jnp.floating))
    return {jax.tree_util.keystr(path): np.array(leaf) for path, leaf in floats}


def plain_outcome(loss, model, batches, optimizer):
    @jax.jit
    def step(model, state, batch):
        value, gradients = jax.value_and_grad(loss)(model, batch)
        updates, state = optimizer.update(gradients, state, model)
        return optax.apply_updates(model, updates), state, value, gradients

    state, losses, first = optimizer.init(model), [], None
    for batch in batches:
        model, state, value, gradients = step(model, state, batch)
        first = first or by_name(gradients)
        losses.append(float(value))
    return Outcome(losses, first, by_name(model))


def piper_outcome(run, batches):
    gradients = by_name(run.gradients(batches[0]))
    return Outcome(
        [run.step(batch).loss for batch in batches], gradients, by_name(run.parameters())
    )


ADAM = optax.adamw(1e-2, weight_decay=0.1)


def assert_trains_like_plain(pool, loss, model, strategy, optimizer=ADAM, **options):
    """With 64-bit types on."""
    batches = [pairs(seed) for seed in range(3)]
    graph = piper.capture(loss, model, batches[0], optimizer=optimizer, **options)
    run = pool.launch(piper.compile(graph, strategy))
    piper_outcome(run, batches).assert_equals(plain_outcome(loss, model, batches, optimizer), 1e-9)
    return run
