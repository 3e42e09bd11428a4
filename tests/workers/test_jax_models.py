"""Transforms, libraries, state and randomness."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import piper
from piper import annotate, where
from support.jax_models import (
    ADAM,
    assert_trains_like_plain,
    by_name,
    error,
    layer,
    layers,
    looped,
    normal,
    pairs,
    scanned,
    stacked,
)
from support.nnx_models import nnx_stack
from support.plain import assert_equal
from support.strategies import STRATEGIES

pytestmark = pytest.mark.usefixtures("x64")
SPLIT_BACKWARD, PP2_DP2 = STRATEGIES["split backward"], STRATEGIES["PP2xDP2"]


@jax.custom_vjp
def reversed_layer(p, x):
    return layer(p, x)


reversed_layer.defvjp(
    lambda p, x: jax.vjp(lambda p, x: jnp.tanh(x @ p["w"] + p["b"]), p, x),
    lambda pull_back, gradient: pull_back(-gradient),
)


def through(transformed):
    return lambda model, batch: looped(model, batch, transformed)


def skips_and_ties(model, batch):
    turned = model[0]["w"].T
    first = layer(model[0], batch["x"])
    mask, index = first > 0, first.argmax(1)
    x = layer(model[2], layer(model[1], first)) * mask + first
    x = layer({"w": turned, "b": jax.lax.stop_gradient(model[1]["b"])}, x)  # model[3] is unused
    return error(x, batch) + jnp.take_along_axis(x, index[:, None], 1).mean()


def scan_with_everything(model, batch):
    @jax.checkpoint
    def body(x, given):
        p, scale = given
        x = layer(p, x * scale)
        return x, x.mean(1)

    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.complex128).real, {"b": model["b"]})
    x, means = jax.lax.scan(body, batch["x"], (model | cast, jnp.arange(1.0, 5)), reverse=True)
    return error(x, batch) + jnp.mean(means**2)


def indexed(model, batch):
    return looped([jax.tree.map(lambda leaf, i=i: leaf[i], model) for i in range(4)], batch)


def with_control_flow(p, x):
    with annotate("LAYER"):
        x = jax.lax.fori_loop(0, 2, lambda _, x: jnp.tanh(x @ p["w"]), x)
        return jax.lax.cond(p["b"][0] > 0, lambda: x + p["b"], lambda: x * p["b"])


CASES = {
    "jit": (through(jax.jit(layer)), layers),
    "inlined jit": (jax.jit(through(jax.jit(layer, inline=True))), layers),
    "checkpoint": (through(jax.checkpoint(layer)), layers),
    "custom_vjp": (through(reversed_layer), layers),
    "vmap": (through(jax.vmap(layer, (None, 0))), layers),
    "control flow in a layer": (through(with_control_flow), layers),
    "skips and ties": (skips_and_ties, layers),
    "scan": (scanned, stacked),
    "scan with everything": (scan_with_everything, stacked),
    "indexed stack": (indexed, stacked),
}


@pytest.mark.parametrize("name", CASES)
def test_equals_the_plain_run(pool, name):
    loss, make_model = CASES[name]
    jax.jit(loss)(make_model(), pairs())  # JAX now holds traces with no tags
    run = assert_trains_like_plain(pool, loss, make_model(), SPLIT_BACKWARD)
    assert run.plan.graph.values("LAYER") == (0, 1, 2, 3)


def test_frozen_leaves_are_unchanged_and_have_no_gradient(pool):
    model, batch = layers(), pairs()
    graph = piper.capture(looped, model, batch, optimizer=ADAM, trainable=["2.w", "3"])
    run = pool.launch(piper.compile(graph, PP2_DP2))
    wanted = jax.grad(looped)(model, batch)
    assert_equal(
        by_name(run.gradients(batch)), by_name([{}, {}, {"w": wanted[2]["w"]}, wanted[3]]), 1e-9, ""
    )
    run.step(batch)
    changed = jax.tree.map(lambda old, new: bool((old != new).any()), model, run.parameters())
    assert changed == [{"b": False, "w": False}] * 2 + [
        {"b": False, "w": True},
        {"b": True, "w": True},
    ]


class LinenBlock(nn.Module):
    dropout: float

    @nn.compact
    def __call__(self, x, _=None):
        x = nn.Dense(4, param_dtype=float)(x)
        norm = nn.BatchNorm(False, momentum=0.8, param_dtype=float, force_float32_reductions=False)
        return nn.Dropout(self.dropout, deterministic=False)(norm(jnp.tanh(x))), None


class Linen(nn.Module):
    dropout: float
    scan: bool

    @nn.compact
    def __call__(self, x):
        if self.scan:
            axes, streams = {"params": 0, "batch_stats": 0}, {"params": True, "dropout": True}
            stack = nn.scan(LinenBlock, variable_axes=axes, split_rngs=streams, length=4)
            return stack(self.dropout, name="block_all")(x, None)[0]
        for i in range(4):
            x, _ = LinenBlock(self.dropout, name=f"block_{i}")(x)
        return x


def linen(dropout, scan=False):
    module = Linen(dropout, scan)

    def apply(variables, batch, key):
        out, state = module.apply(
            variables, batch["x"], rngs={"dropout": key}, mutable="batch_stats"
        )
        return error(out, batch), state

    def loss(variables, batch):
        value, state = apply(variables, batch, piper.rng())
        piper.update_state(state)
        return value

    def plain(variables, batch):
        def of(params):
            return apply(variables | {"params": params}, batch, jax.random.key(0))

        (value, state), gradients = jax.value_and_grad(of, has_aux=True)(variables["params"])
        return value, {"params": gradients}, variables | state

    return loss, module.init(jax.random.key(0), pairs()["x"]), "block_*", plain


class NnxBlock(nnx.Module):
    def __init__(self, dropout, rngs):
        self.linear = nnx.Linear(4, 4, param_dtype=float, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.8, param_dtype=float, rngs=rngs)
        self.norm.mean, self.norm.var = nnx.BatchStat(jnp.zeros(4)), nnx.BatchStat(jnp.ones(4))
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        return self.dropout(self.norm(jnp.tanh(self.linear(x))))


def flax_nnx(dropout):
    def loss(model, batch):
        return error(model(batch["x"]), batch)

    def plain(model, batch):
        model = nnx.clone(model)
        return *nnx.value_and_grad(loss)(model, batch), model

    rngs = nnx.Rngs(0)
    return loss, nnx.Sequential(*(NnxBlock(dropout, rngs) for _ in range(4))), "layers.*", plain


class EquinoxBlock(eqx.Module):
    linear: eqx.nn.Linear
    dropout: eqx.nn.Dropout
    average: eqx.nn.StateIndex
    activation: object

    def __init__(self, dropout, seed):
        self.linear = eqx.nn.Linear(4, 4, key=jax.random.key(seed))
        self.dropout, self.activation = eqx.nn.Dropout(dropout), jnp.tanh
        self.average = eqx.nn.StateIndex(jnp.zeros(4))

    def __call__(self, x, state, key):
        x = self.activation(jax.vmap(self.linear)(x))
        state = state.set(self.average, 0.8 * state.get(self.average) + x.mean(0))
        return self.dropout(x, key=key), state


class Equinox(eqx.Module):
    blocks: list

    def __init__(self, dropout):
        self.blocks = [EquinoxBlock(dropout, seed) for seed in range(4)]


def equinox(dropout):
    def apply(net, state, batch, key):
        x = batch["x"]
        for block, own in zip(net.blocks, jax.random.split(key, 4), strict=True):
            x, state = eqx.filter_jit(block)(x, state, own)
        return error(x, batch), state

    def loss(model, batch):
        value, state = apply(model["net"], model["state"], batch, piper.rng())
        piper.update_state({"state": state})
        return value

    def plain(model, batch):
        state = jax.tree.map(lambda leaf: leaf, model["state"])
        differentiated = eqx.filter_value_and_grad(apply, has_aux=True)
        (value, state), gradients = differentiated(model["net"], state, batch, jax.random.key(0))
        return value, {"net": gradients}, model | {"state": state}

    net, state = eqx.nn.make_with_state(Equinox)(dropout)
    return loss, {"net": net, "state": state}, "net.blocks.*", plain


LIBRARIES = {
    "linen": linen,
    "linen with scan": lambda dropout: linen(dropout, scan=True),
    "nnx": flax_nnx,
    "equinox": equinox,
}


def leaves_of(model):
    return by_name(nnx.state(model) if isinstance(model, nnx.Module) else model)


@pytest.mark.parametrize("name", LIBRARIES)
def test_an_unmodified_model_with_statistics_equals_a_plain_loop(pool, name):
    loss, model, pattern, plain = LIBRARIES[name](dropout=0.0)
    batch, before = pairs(rows=16), leaves_of(model)
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1), tags={"LAYER": pattern})
    assert graph.values("LAYER") == (0, 1, 2, 3)
    run = pool.launch(piper.compile(graph, PP2_DP2))
    sums = run.plan.graph.select(where(KIND="all_reduce"))
    assert {len(node.devices) for node in sums if node.weights} == {2}
    got, result, trained = by_name(run.gradients(batch)), run.step(batch), run.parameters()
    assert jax.tree.structure(trained) == jax.tree.structure(model)
    assert_equal(leaves_of(model), before, 0, "the user's model")

    losses, gradients = [], []
    for start in range(0, 16, 4):
        value, own, model = plain(model, {k: v[start : start + 4] for k, v in batch.items()})
        losses.append(value)
        gradients.append(by_name(own))
    wanted = {key: sum(each[key] for each in gradients) / 4 for key in gradients[0]}
    assert result.loss == pytest.approx(np.mean(losses), rel=1e-9)
    assert_equal(got, wanted, 1e-9, "gradients")
    stepped = {key: leaf - 0.1 * wanted.get(key, 0) for key, leaf in leaves_of(model).items()}
    assert_equal(leaves_of(trained), stepped, 1e-9, "weights and statistics")


def test_an_untagged_nnx_scan_over_remat_equals_a_plain_loop(pool):
    def loss(model, batch):
        return error(model(batch["x"]), batch)

    model, batch = nnx_stack("scan over remat"), pairs()
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1))
    run = pool.launch(piper.compile(graph, piper.split(2)))
    run.step(batch)

    model, gradient = nnx.clone(model), nnx.jit(nnx.grad(loss))
    halves = [{key: each[start : start + 4] for key, each in batch.items()} for start in (0, 4)]
    first, second = (by_name(gradient(model, half)) for half in halves)
    wanted = {
        key: leaf - 0.05 * (first.get(key, 0) + second.get(key, 0))
        for key, leaf in leaves_of(model).items()
    }
    assert_equal(leaves_of(run.parameters()), wanted, 1e-9, "weights and statistics")


@pytest.mark.parametrize("name", ["linen", "nnx", "equinox"])
def test_with_dropout_it_equals_the_plain_loop_on_the_same_keys(pool, name):
    loss, model, pattern, _ = LIBRARIES[name](dropout=0.3)
    batch = pairs(rows=16)
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.0), tags={"LAYER": pattern})
    plan = piper.compile(graph, SPLIT_BACKWARD)
    report = pool.check(plan, batch)
    assert report.ok and report.tolerance <= 1e-6, report
    run = pool.launch(plan)
    assert run.step(batch).loss != run.step(batch).loss


def test_keys_differ_by_piece_step_and_seed_but_not_by_schedule(pool):
    def loss(model, batch):
        return looped(model, batch), jax.random.uniform(piper.rng(), (len(batch["x"]),))

    def draws(strategy, seed=0):
        graph = piper.capture(loss, layers(), pairs(), optimizer=ADAM, seed=seed)
        run = pool.launch(piper.compile(graph, STRATEGIES[strategy]))
        return [float(each) for _ in range(2) for each in run.step(pairs()).aux]

    first = draws("PP2")
    assert len(set(first)) == 16
    assert first == draws("DP2") != draws("PP2", seed=1)


def test_uneven_batches_a_masked_loss_calibration_and_timelines(pool):
    def loss(model, batch):
        x = batch["x"]
        for p in model:
            x = layer(p, x)
        return jnp.mean((x - batch["y"]) ** 2, where=batch["y"] > 0)

    model, batch = layers(), pairs(rows=7)
    options = {"optimizer": ADAM, "loss_weight": lambda batch: (batch["y"] > 0).sum()}
    plan = piper.compile(piper.capture(loss, model, batch, **options), SPLIT_BACKWARD)
    run = pool.launch(plan)
    predicted = piper.simulate(plan, run.calibrate(steps=1))
    assert_equal(by_name(run.parameters()), by_name(model), 0, "weights")
    result = run.step(batch, profile=True)
    value, gradients = jax.value_and_grad(loss)(model, batch)
    assert (result.loss, result.grad_norm) == pytest.approx(
        (float(value), float(optax.tree.norm(gradients))), rel=1e-9
    )
    assert piper.compare(predicted, result.timeline).by_kind["BW"].actual > 0


def test_bfloat16_crosses_boundaries(pool):
    def loss(model, batch):
        narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), (model, batch))
        return scanned(*narrow).astype(jnp.float32)

    batch = {"x": normal(0, 8, 4).astype(jnp.bfloat16), "y": normal(1, 8, 4)}
    plan = piper.compile(piper.capture(loss, stacked(), batch, optimizer=ADAM), STRATEGIES["PP4"])
    assert {node.nbytes for node in plan.graph.select(where(KIND="transfer"))} == {16}
    assert not any(node.weights for node in plan.graph.select(where(KIND="all_reduce")))
    assert pool.check(plan, batch).ok


@pytest.mark.parametrize(
    "dtype",
    [
        "int4",
        pytest.param("float4_e2m1fn", marks=pytest.mark.slow),
        pytest.param("float8_e3m4", marks=pytest.mark.slow),
    ],
)
def test_a_region_may_return_a_type_that_torch_lacks(pool, dtype):
    def quantised_layer(p, x):
        with annotate("LAYER"):
            rounded = jax.lax.stop_gradient(jnp.round(2 * x)).astype(jnp.float32).astype(dtype)
        return layer(p, x + rounded.astype(x.dtype))

    def loss(model, batch):
        return looped(model, batch, quantised_layer)

    run = assert_trains_like_plain(pool, loss, layers(), STRATEGIES["one device"])
    assert run.step(pairs(), profile=True).timeline.step_time > 0
