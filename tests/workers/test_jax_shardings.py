"""JAX's sharding annotations are ignored. The mesh has all of this process's devices: one, or four."""

import functools
import os
import subprocess
import sys
from contextlib import nullcontext

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import P
from jax.lax import with_sharding_constraint
from jax.sharding import AxisType, NamedSharding, reshard

import piper
from piper.errors import CaptureError
from support import jax_styles
from support.jax_models import (
    ADAM,
    by_name,
    error,
    normal,
    pairs,
    piper_outcome,
    plain_outcome,
    stacked,
)
from support.plain import assert_equal

pytestmark = pytest.mark.usefixtures("x64")
ROWS, COLUMNS = P("data"), P(None, "model")
# A microbatch has one row, which the axis "data" does not divide.
PIPELINE = piper.recipe(pp=2, microbatches=4, over="LAYER")


def mesh_of(kind=AxisType.Auto, devices=None):
    devices = devices or jax.devices()
    side = round(len(devices) ** 0.5)
    return jax.make_mesh((side, side), ("data", "model"), (kind, kind), devices=devices)


def dense(p, x):
    return jnp.tanh(x @ p["w"] + p["b"])


def scanning(layer):
    def loss(model, batch):
        def body(x, p):
            with piper.annotate("LAYER"):
                return layer(p, x), None

        return error(jax.lax.scan(body, batch["x"], model)[0], batch)

    return loss


def with_backward(forward, place):
    layer = jax.custom_vjp(forward)
    layer.defvjp(
        lambda p, x: (forward(p, x), (p, x)),
        lambda saved, gradient: jax.vjp(dense, *saved)[1](place(gradient)),
    )
    return layer


def named_shardings(mesh):
    """With no mesh in the context."""
    rows = NamedSharding(mesh, ROWS)
    zeros = jax.device_put(jnp.zeros(4), NamedSharding(mesh, P("model")))

    @functools.partial(jax.jit, in_shardings=(None, rows), out_shardings=rows)
    def inner(p, x):
        return dense(p, jax.device_put(with_sharding_constraint(x, rows), rows)) + zeros

    return nullcontext(), jax.checkpoint(inner)


def only_in_a_backward_rule(mesh):
    return nullcontext(), with_backward(
        dense, lambda gradient: with_sharding_constraint(gradient, NamedSharding(mesh, ROWS))
    )


def bare_specs(mesh):
    def place(x):
        return with_sharding_constraint(x, ROWS)

    @jax.custom_jvp
    def same(x):
        return place(x)

    same.defjvp(lambda primals, tangents: (place(*primals), place(*tangents)))

    def layer(p, x):
        x = jax.lax.fori_loop(0, 2, lambda _, x: same(x), x)
        x = jax.lax.cond(p["b"][0] > 0, place, lambda x: jax.nn.relu(x) - jax.nn.relu(-x), x)
        return with_backward(jax.jit(dense, out_shardings=ROWS), place)(p, x)

    return jax.set_mesh(mesh), layer


def older_mesh_context(mesh):
    def place(x):
        return with_sharding_constraint(x, ROWS)

    return mesh, with_backward(lambda p, x: dense(p, place(x)), place)


def explicit_types(_):
    mesh = mesh_of(AxisType.Explicit)

    def layer(p, x):
        product = jnp.dot(x, reshard(p["w"], COLUMNS), out_sharding=P("data", "model"))
        product = with_sharding_constraint(product, P("data", "model"))
        product += jnp.zeros(product.shape, out_sharding=P("data", "model"))
        activation = jax.sharding.auto_axes(jnp.tanh, out_sharding=ROWS)
        return jnp.reshape(activation(product + p["b"]), x.shape, out_sharding=ROWS)

    return jax.set_mesh(mesh), layer


def shard_map_of_one_device(_):
    mesh = mesh_of(devices=jax.devices()[:1])

    def local(p, x):
        x = jax.lax.all_gather(x, "model")[0] + jax.lax.axis_index("data")
        x = jax.lax.ppermute(x, "data", [(0, 0)])
        layer = with_backward(dense, lambda gradient: jax.lax.psum(gradient, "model"))
        return jax.lax.pmean(layer(p, x), "model")

    return nullcontext(), jax.shard_map(
        local, mesh=mesh, in_specs=(P(), ROWS), out_specs=ROWS, check_vma=False
    )


@functools.cache
def wanted():
    return plain_outcome(scanning(dense), stacked(), [pairs(seed, 4) for seed in range(2)], ADAM)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`with mesh.*deprecated")
@pytest.mark.parametrize(
    "style",
    [
        named_shardings,
        only_in_a_backward_rule,
        bare_specs,
        older_mesh_context,
        explicit_types,
        shard_map_of_one_device,
    ],
)
def test_an_annotated_model_trains_like_the_plain_one(pool, style):
    mesh = mesh_of()
    model = jax.device_put(stacked(), NamedSharding(mesh, COLUMNS))
    batches = jax.device_put([pairs(seed, 4) for seed in range(2)], NamedSharding(mesh, ROWS))
    context, layer = style(mesh)
    with context:  # which has ended when the microbatches and the backward passes are traced
        graph = piper.capture(scanning(layer), model, batches[0], optimizer=ADAM)
    run = pool.launch(piper.compile(graph, PIPELINE))
    piper_outcome(run, batches).assert_equals(wanted(), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_everything_may_happen_under_the_mesh(pool, kind, tmp_path):
    place = with_sharding_constraint if kind == AxisType.Auto else reshard

    def placed(updates, _):
        return jax.tree.map(lambda update: place(update, COLUMNS), updates)

    expected, optimizer = wanted(), optax.chain(ADAM, optax.stateless(placed))
    loss = scanning(lambda p, x: place(dense(p, x), ROWS))
    with jax.set_mesh(mesh_of(kind)):
        model = jax.device_put(stacked(), P())
        batches = jax.device_put([pairs(seed, 4) for seed in range(2)], ROWS)
        graph = piper.capture(loss, model, batches[0], optimizer=optimizer)
        plan = piper.compile(graph, piper.recipe(dp=2, tp=2, zero=1))
        assert pool.check(plan, batches[0]).ok
        run = pool.launch(plan)
        run.set_parameters(model)
        piper_outcome(run, batches).assert_equals(expected, 1e-9)
        run.save(tmp_path)
        loaded = piper.load_checkpoint(tmp_path, model, optimizer)
        assert_equal(by_name(loaded.model), expected.weights, 1e-9, "weights")
        # The user's own traces have their own types again.
        assert float(jax.jit(loss)(model, batches[0])) == pytest.approx(
            expected.losses[0], rel=1e-9
        )
        placed_rows = jax.jit(lambda x: place(x, ROWS))(jnp.ones((4, 4)))
        assert placed_rows.sharding.shard_shape((4, 4))[0] == 4 // mesh_of().shape["data"]


@pytest.mark.slow
def test_linen_boxes_and_logical_constraints(pool):
    loss, model, batch, tags = jax_styles.maxtext()
    gradients = jax_styles.named(jax.jit(jax.grad(loss))(model, batch))
    rules = [("batch", "data"), ("heads", "model"), ("mlp", "model"), ("vocab", "model")]
    with jax.set_mesh(mesh_of()), nn.logical_axis_rules(rules):
        assert "sharding_constraint" in str(jax.make_jaxpr(loss)(model, batch))
        graph = piper.capture(loss, model, batch, optimizer=ADAM, tags=tags)
        run = pool.launch(piper.compile(graph, PIPELINE))
        assert_equal(jax_styles.named(run.gradients(batch)), gradients, 1e-9, "gradients")
        assert jax.tree.structure(run.parameters()) == jax.tree.structure(model)


@pytest.mark.slow
def test_an_nnx_module_that_shards_itself_as_it_is_made(pool):
    def make():
        initialiser = nnx.with_partitioning(nnx.initializers.normal(1.0), (None, "model"))
        options = {"kernel_init": initialiser, "param_dtype": float, "rngs": nnx.Rngs(0)}
        return nnx.Sequential(*(nnx.Linear(4, 4, **options) for _ in range(2)))

    def loss(model, batch):
        return error(model(batch["x"]), batch)

    batch = pairs(rows=4)
    with jax.set_mesh(mesh_of()):
        model, shapes = make(), nnx.eval_shape(make)
        gradients = jax_styles.named(nnx.grad(loss)(model, batch))
        graphs = [
            piper.capture(loss, each, batch, optimizer=ADAM, tags={"LAYER": "layers.*"})
            for each in (model, shapes)
        ]
    for graph, weights in zip(graphs, (None, make), strict=True):
        run = pool.launch(piper.compile(graph, PIPELINE), weights)
        assert_equal(jax_styles.named(run.gradients(batch)), gradients, 1e-9, "gradients")


@pytest.mark.slow
def test_annotations_within_an_expert(pool):
    def loss(model, batch, place=lambda rows: with_sharding_constraint(rows, ROWS)):
        gates, chosen = jax.lax.top_k(batch["x"], 2)
        y = piper.experts(lambda w, rows: place(rows @ w), model, batch["x"], chosen, gates)
        return error(y, batch)

    model, batch = normal(0, 4, 4, 4), pairs()
    gradient = jax.jit(jax.grad(functools.partial(loss, place=lambda rows: rows)))(model, batch)
    with jax.set_mesh(mesh_of()):
        graph = piper.capture(loss, model, batch, optimizer=ADAM)
    run = pool.launch(piper.compile(graph, piper.recipe(dp=2, ep=2)))
    np.testing.assert_allclose(run.gradients(batch), gradient, rtol=1e-9)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_shard_map_over_several_devices_is_refused(kind):
    def loss(model, batch):
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("data",), (kind,))):
            x = reshard(batch["x"], ROWS) if kind == AxisType.Explicit else batch["x"]
            x = jax.shard_map(lambda x: x - x.mean(), in_specs=ROWS, out_specs=ROWS)(x)
        return error(x @ model, batch)

    with pytest.raises(CaptureError, match=r"(?s)test_jax_shardings.py:\d+.*a mesh of one device"):
        piper.capture(loss, jnp.eye(4), pairs(), optimizer=ADAM)


@pytest.mark.slow
@pytest.mark.skipif("jax.device_count() > 1", reason="this is that run")
def test_all_of_this_on_a_mesh_of_four_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "slow", __file__]
    variables = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "11 passed" in done.stdout, done.stdout[-4000:]
