"""Experts that are written with `jax.lax.ragged_dot` are found, and divided like any others."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
from jax import lax

import piper
from piper import chain, recipe, shard, where
from piper.errors import SelectionError
from piper.ir.types import Shard
from support import jax_styles
from support.jax_models import ADAM, by_name, error, normal, pairs, piper_outcome, plain_outcome
from support.plain import assert_equal

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.slow]
EXPERTS = 4


def routed(experts, choices=2, dropped=False):
    """A loss whose tokens are sorted by expert for `experts(model, rows, sizes, ids)`."""

    def loss(model, batch):
        gates, chosen = lax.top_k(jax.nn.softmax(batch["x"] @ model["router"]), choices)
        if dropped:  # these sort last, and belong to no group
            chosen = jnp.where(batch["y"][:, :1] > 0, chosen, EXPERTS)
        ids = chosen.reshape(-1)
        order = jnp.argsort(ids)
        sizes = jax.nn.one_hot(ids, EXPERTS, dtype=jnp.int32).sum(0)
        rows = jnp.repeat(batch["x"], choices, axis=0)[order]
        answers = experts(model, rows, sizes, ids[order])[jnp.argsort(order)]
        return error((answers.reshape(*gates.shape, -1) * gates[..., None]).sum(1), batch)

    return loss


def weights(**shapes):
    named = ({"router": (4, EXPERTS)} | shapes).items()
    return {name: normal(seed, *shape) for seed, (name, shape) in enumerate(named)}


def fused_and_clamped(model, rows, sizes, ids):
    with piper.annotate("EP"):
        both = lax.ragged_dot(rows, model["up"].astype(rows.dtype) * 2, sizes)
        gate, up = jnp.clip(both[:, ::2], max=0.5), both[:, 1::2]
        hidden = jnp.where(up > 0, jax.nn.relu(gate), 0.1) * jax.nn.gelu(up + 1, approximate=False)
        return lax.ragged_dot(hidden, model["down"].swapaxes(1, 2), sizes.astype(jnp.int16))


def with_biases(model, rows, sizes, ids):
    hidden = jnp.tanh(lax.ragged_dot(rows, model["up"], sizes) + model["bias"][ids])
    return lax.ragged_dot(hidden, model["down"], sizes)


def scanned_on_second_axis(model, rows, sizes, ids):
    @jax.checkpoint
    def layer(x, w):
        gate, up = (lax.ragged_dot(x, w["up"][:, part], sizes) for part in range(2))
        return x + lax.ragged_dot(jax.nn.silu(gate) * up, w["down"], sizes), None

    return lax.scan(layer, rows, {name: model[name].swapaxes(0, 1) for name in ("up", "down")})[0]


def with_adapter(model, rows, sizes, ids):
    return lax.ragged_dot(rows, model["up"] + model["a"] @ model["b"], sizes)


SPELLINGS = {
    "fused and clamped": (routed(fused_and_clamped), {"up": (4, 4, 12), "down": (4, 4, 6)}, 1),
    "biases between": (
        routed(with_biases),
        {"up": (4, 4, 6), "bias": (4, 6), "down": (4, 6, 4)},
        2,
    ),
    "in a scan": (routed(scanned_on_second_axis), {"up": (4, 2, 2, 4, 6), "down": (4, 2, 6, 4)}, 2),
    "an adapter, and rows in no group": (
        routed(with_adapter, choices=1, dropped=True),
        {"up": (4, 4, 4), "a": (4, 4, 2), "b": (4, 2, 4)},
        1,
    ),
}


def layers_of(graph):
    return [node for node in graph.select(where("EP", KIND="compute", PASS="F")) if node.experts]


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings_train_like_the_plain_run_with_their_experts_divided(pool, name):
    loss, shapes, layers = SPELLINGS[name]
    model, batches = weights(**shapes), [pairs(seed) for seed in range(2)]
    graph = piper.capture(loss, model, batches[0], optimizer=ADAM)
    assert len(layers_of(graph)) == layers
    plan = piper.compile(graph, recipe(dp=2, ep=2, microbatches=2))
    types = plan.graph.types("weights")
    assert {dict(types[n].layout)["dp"] for n in types if n.startswith(("up", "down"))} == {
        Shard(0)
    }
    wanted = plain_outcome(loss, model, batches, ADAM)
    piper_outcome(pool.launch(plan), batches).assert_equals(wanted, 1e-9)


@functools.cache
def transformer():
    loss, model, batch, _ = jax_styles.ragged_moe()
    batch = {name: ids[:, :4] for name, ids in batch.items()}
    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1))
    return graph, batch, by_name(jax.jit(jax.grad(loss))(model, batch))


@pytest.mark.parametrize(
    "strategy",
    [
        recipe(pp=2, dp=2, ep=2, zero=3, over="LAYER"),
        recipe(dp=2, ep=2, tp=2),
        chain(recipe(tp=2), shard(where("EP"), ways=2)),
        pytest.param(recipe(cp=2), marks=pytest.mark.filterwarnings("ignore:.*whole sequences")),
    ],
    ids=["pipeline", "cut", "folded", "context"],
)
def test_a_transformer_under_other_strategies(pool, strategy):
    graph, batch, gradients = transformer()
    assert len(layers_of(graph)) == 2
    run = pool.launch(piper.compile(graph, strategy))
    assert_equal(by_name(run.gradients(batch)), gradients, 1e-9, "gradients")


@pytest.mark.parametrize(
    "matrices",
    [
        lambda up: up.transpose(1, 0, 2),
        lambda up: up[::-1],
        lambda up: up / jnp.linalg.norm(up),
        lambda up: up * jnp.arange(4.0)[:, None, None],
    ],
    ids=[
        "experts on the second axis",
        "reordered",
        "normalised together",
        "scaled by their numbers",
    ],
)
def test_experts_that_cannot_be_divided_are_not_said_to_be_found(matrices):
    loss = routed(
        lambda model, rows, sizes, ids: lax.ragged_dot(rows, matrices(model["up"]), sizes)
    )
    graph = piper.capture(loss, weights(up=(4, 4, 4)), pairs(), optimizer=ADAM)
    piper.compile(graph, recipe(dp=2))
    with pytest.raises(
        SelectionError, match=r"no experts that Piper recognises.\nWrite .* piper.experts"
    ):
        piper.compile(graph, recipe(dp=2, ep=2))
