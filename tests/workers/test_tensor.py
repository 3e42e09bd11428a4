"""Tensor parallelism on unmodified models equals the plain run."""

import dataclasses
import functools

import flax.linen as linen
import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn

import piper
from piper import chain, place, recipe, replicate, shard_tensor, split, where
from piper.frontends.jax import transformer as jax_transformer
from piper.frontends.pytorch import transformer
from piper.graph import ir_of
from piper.testing import without_dropout
from support import jax_models, models, plain
from support.visits import disturb

DENSE = dataclasses.replace(models.SHAPE, layers=2, heads=4, kv_heads=2)
MIXTURE = dataclasses.replace(DENSE, experts=2)


@functools.cache
def case(name):
    torch.manual_seed(0)
    if name == "jax":
        with jax.enable_x64(True):
            loss, model = (
                functools.partial(jax_transformer.loss, shape=DENSE),
                jax_transformer.init(DENSE),
            )
            batches = [jax.tree.map(torch.Tensor.numpy, models.text_batch()) for _ in range(2)]
            optimizer = optax.chain(optax.clip_by_global_norm(0.1), jax_models.ADAM)
            graph = piper.capture(loss, model, batches[0], optimizer=optimizer)
            wanted = jax_models.plain_outcome(loss, model, batches, optimizer)
        return graph, lambda run: jax_models.piper_outcome(run, batches).assert_equals(wanted, 1e-9)
    if name in ("dense", "mixture"):
        model = transformer.Transformer(DENSE if name == "dense" else MIXTURE)
        loss, make_batch, tags, tolerance = transformer.loss, models.text_batch, None, 1e-9
    else:
        (loss, model, make_batch, tags), tolerance = getattr(models, name)(), 1e-6
    model, batches = model.double(), [make_batch() for _ in range(2)]
    graph = piper.capture(
        loss, model, batches[0], optimizer=plain.sgd(model), tags=tags, clip_norm=0.1
    )
    wanted = plain.plain_outcome(loss, model, batches, plain.sgd, 0.1)
    return graph, lambda run: plain.piper_outcome(run, batches).assert_equals(wanted, tolerance)


STRATEGIES = {
    "TP2": recipe(tp=2, microbatches=2),
    "TP2xPP2": recipe(pp=2, tp=2, microbatches=2, over="LAYER", schedule="zero_bubble"),
    "TP2xDP2": recipe(dp=2, tp=2),
    "ZeRO-3, recomputed, devices out of order": chain(
        piper.recompute(where()),
        place(where(), [3, 0, 1, 2]),
        replicate(where(), zero=3),
        shard_tensor(where(), 2),
    ),
    "TP2xEP2, ZeRO-1": recipe(dp=2, ep=2, tp=2, zero=1),
    "layers only, by name": chain(
        place(where(), [0, 1]),
        split(2),
        shard_tensor(where(LAYER=0), 2, columns=["**.gate", "**.up"], rows="**.down"),
        shard_tensor(where(LAYER=1), 2),
    ),
}


@pytest.mark.parametrize(
    ("name", "strategy"),
    [
        *(("dense", each) for each in STRATEGIES if "EP" not in each),
        *(("jax", each) for each in list(STRATEGIES)[:4]),
        ("mixture", "TP2xEP2, ZeRO-1"),
        ("gpt2", "TP2xPP2"),
        ("llama", "TP2xDP2"),
        ("t5", "TP2"),
    ],
)
def test_equals_the_plain_run(pool, name, strategy):
    graph, assert_equals_plain = case(name)
    assert_equals_plain(disturb(pool.launch(piper.compile(graph, STRATEGIES[strategy]))))


@pytest.mark.slow
def test_on_eight_workers():
    graph, assert_equals_plain = case("dense")
    with piper.launch(
        piper.compile(graph, recipe(2, 2, tp=2, microbatches=2, over="LAYER")), "cpu"
    ) as run:
        assert_equals_plain(run)


@pytest.mark.parametrize("name", ["dense", "jax", "gpt2", "llama"])
def test_megatrons_count_of_all_reduces_and_every_matrix_is_cut(name):
    graph = piper.compile(case(name)[0], recipe(tp=2, schedule="zero_bubble")).graph
    passes = [
        n.tags["PASS"] for n in graph.select(where(KIND="all_reduce", LAYER=1)) if not n.weights
    ]
    assert passes == ["F", "F", "BI", "BI"]
    model = ir_of(graph).model
    matrices = {name for name, w in model.weights.items() if w.trainable and len(w.array.shape) > 1}
    assert matrices - model.cuts.weights.keys() <= {"transformer.wpe.weight"}


class Encoder(linen.Module):
    """Post-norm, with Flax's own attention, biases, ReLU, dropout, and a remat with no tag inside."""

    @linen.compact
    def __call__(self, x):
        x = linen.Dense(8, param_dtype=float)(x)
        attention = linen.MultiHeadDotProductAttention(
            2, dropout_rate=0.2, deterministic=False, param_dtype=float
        )
        x = linen.LayerNorm(param_dtype=float)(x + attention(x))
        hidden = linen.remat(lambda dense, x: linen.relu(dense(x)))(
            linen.Dense(12, param_dtype=float), x
        )
        return linen.LayerNorm(param_dtype=float)(x + linen.Dense(8, param_dtype=float)(hidden))


@pytest.mark.filterwarnings("ignore:.*keeps all of params.Dense_0.kernel")
def test_a_flax_model(pool, x64):
    batch = jax_models.normal(0, 4, 3, 5)
    variables = Encoder().init(jax.random.key(0), batch)

    def loss(variables, x):
        return jnp.sin(Encoder().apply(variables, x, rngs={"dropout": piper.rng()})).mean()

    plan = piper.compile(
        piper.capture(loss, variables, batch, optimizer=optax.lamb(0.1)), recipe(tp=2)
    )
    assert len(ir_of(plan.graph).model.cuts.weights) == 6
    assert pool.check(plan, batch).ok


def test_ignored_and_smoothed_labels_padding_and_dropout(pool):
    model = nn.Sequential(
        nn.Embedding(6, 4, padding_idx=4), nn.Dropout(0.5), nn.LayerNorm(4), nn.Linear(4, 6)
    ).double()
    batch = torch.tensor([[0, 5], [4, -100], [3, 2], [5, 3]])

    def loss(model, batch):
        return nn.functional.cross_entropy(model(batch[:, 0]), batch[:, 1], label_smoothing=0.1)

    plan = piper.compile(
        piper.capture(loss, model, batch, optimizer=plain.sgd(model)), recipe(tp=2, microbatches=2)
    )
    assert ir_of(plan.graph).model.cuts.weights.keys() == {"0.weight", "3.weight"}
    assert pool.check(without_dropout(plan, batch), batch).ok

    run = pool.launch(plan)
    run.step(batch)
    held = pool.workers.visit(lambda w: w.device.index < 2 and w.executor.state.weight("2.weight"))
    assert torch.equal(held[0], held[1]), "both devices drew the same mask for the work they repeat"


def test_a_vocabulary_that_does_not_divide_stays_whole_and_the_user_is_told():
    model = transformer.Transformer(dataclasses.replace(DENSE, vocabulary=33, layers=1))
    graph = piper.capture(transformer.loss, model, models.text_batch(), optimizer=plain.sgd(model))
    with pytest.warns(
        UserWarning, match="keeps all of head.weight. The cut .* meets an axis of 33"
    ):
        cuts = recipe(tp=2)(graph)._ir.model.cuts.weights
    assert len(cuts) == 7 and all(name.startswith("blocks") for name in cuts)


@pytest.mark.parametrize("name", ["dense", "jax"])
@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        (
            shard_tensor(where(), 4, columns=["**.query", "**.key", "**.value"], rows="**.output"),
            "blocks.0.key.weight meets an axis of 2 .*does not divide among 4",
        ),
        (shard_tensor(where(), 2, columns="**.gate"), "blocks.0.gate.weight cannot pass through"),
        (
            shard_tensor(where(), 2, rows="**.down"),
            "blocks.0.down.weight, .* cannot be cut as asked",
        ),
        (shard_tensor(where(), 2, columns="**.fc1"), "matches no weight"),
        (
            chain(place(where(), [0, 1, 2]), replicate(where()), shard_tensor(where(), 2)),
            "do not fill devices",
        ),
    ],
)
def test_refused(name, strategy, message):
    with pytest.raises(piper.PiperError, match=rf"test_tensor.py:\d+: .*{message}"):
        piper.compile(case(name)[0], strategy)


def test_an_operation_that_no_cut_can_pass_names_its_module():
    def loss(model, batch):
        with piper.annotate("LAYER"):
            x = model.layers[1](model.layers[0](batch["x"]).cumsum(-1))
        return model.layers[3](model.layers[2](x)).square().mean()

    with pytest.warns(match=r"layers.0.weight cannot pass through cumsum at test_tensor"):
        recipe(tp=2)(models.capture_stack(loss))


def test_a_matrix_that_stays_whole_is_named_unless_it_is_an_adapters():
    model = models.Stack(8)
    model.adapter = nn.Sequential(nn.Linear(8, 3), nn.Linear(3, 8)).double()

    def loss(model, batch):
        with piper.annotate("LAYER"):
            hidden = model.layers[0](batch["x"]).relu()
            x = nn.functional.layer_norm(model.layers[1](hidden) + model.adapter(hidden), [8])
        return (x @ (model.layers[2].weight * 2)).square().mean()

    with pytest.warns(
        UserWarning, match=r"keeps all of layers.2.weight\. Only a weight that goes straight"
    ):
        graph = recipe(tp=2)(models.capture_stack(loss, model, models.pairs(8, 8)))
    assert ir_of(graph).model.cuts.weights.keys() == {
        "layers.0.weight",
        "layers.1.weight",
        "adapter.0.weight",
    }


def test_an_index_out_of_range_is_filled_once(pool, x64):
    def loss(model, batch):
        return jnp.take_along_axis(
            batch["x"] @ model["w"], batch["at"], 1, mode="fill", fill_value=1.0
        ).mean()

    batch = {"x": jax_models.normal(0, 3, 4), "at": jnp.array([[0], [5], [9]])}
    graph = piper.capture(loss, {"w": jax_models.normal(1, 4, 6)}, batch, optimizer=jax_models.ADAM)
    assert pool.check(piper.compile(graph, recipe(tp=2)), batch).ok
