"""Pieces of a part of the model, and work on the whole batch's rows, equal the plain run."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from torch import nn
from torch.nn import functional

import piper
from piper import chain, place, recipe, replicate, split, where
from support import models, plain
from support.sequences import built_in, jax_case, torch_case

ALL = where()


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize(
    "strategy",
    [
        chain(split(2), split([3, 1], "PART", where(LAYER=1))),
        chain(
            place(ALL, [0, 1]),
            piper.shard_tensor(ALL, 2),
            split(2, "HALF", where("LAYER")),
            split(2),
            piper.recompute(where(HALF=0)),
        ),
        chain(split(2, "HALF", where("LAYER")), place(ALL, 0), place(where(HALF=1), 1)),
    ],
    ids=["uneven", "with tensor parallelism", "on two devices"],
)
def test_pieces_of_a_part_of_the_model(pool, framework, strategy):
    built_in(framework).assert_trains(pool, strategy)


class Towers(nn.Module):
    def __init__(self, normalises=False):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(4, 16), nn.Linear(16, 3)])
        self.norm = nn.BatchNorm1d(16) if normalises else nn.Identity()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        with piper.annotate("LAYER"):
            x = self.norm(self.layers[0](x).tanh())
        with piper.annotate("LAYER"):
            return self.layers[1](x)


def contrastive(model, batch):
    logits = model.scale * model(batch["x"]) @ model(batch["y"]).T
    labels = torch.arange(len(logits))
    return functional.cross_entropy(logits, labels) + functional.cross_entropy(logits.T, labels)


def preferences(model, batch):
    chosen, rejected = model(batch["x"]).log_softmax(-1)[:, 0].chunk(2)
    return -functional.logsigmoid(model.scale * (chosen - rejected)).mean()


def balance(model, batch):
    scores = model(batch["x"]).softmax(-1)
    chosen = functional.one_hot(scores.argmax(-1), 3).double()
    return functional.mse_loss(scores, batch["y"][:, :3]) + (chosen.mean(0) * scores.mean(0)).sum()


def regression(model, batch):
    return functional.mse_loss(model(batch["x"]), batch["y"][:, :3])


def in_jax(weights, x, normalises=False):
    with piper.annotate("LAYER"):
        x = jnp.tanh(x @ weights["first"])
        x = (x - x.mean(0)) / jnp.sqrt(x.var(0) + 1e-5) if normalises else x
    with piper.annotate("LAYER"):
        return x @ weights["second"]


def jax_contrastive(weights, batch):
    logits = in_jax(weights, batch["x"]) @ in_jax(weights, batch["y"]).T
    labels, loss = jnp.arange(len(logits)), optax.softmax_cross_entropy_with_integer_labels
    return (loss(logits, labels) + loss(logits.T, labels)).mean()


def jax_preferences(weights, batch):
    chosen, rejected = jnp.split(jax.nn.log_softmax(in_jax(weights, batch["x"]))[:, 0], 2)
    return -jax.nn.log_sigmoid(chosen - rejected).mean()


def jax_balance(weights, batch):
    scores = jax.nn.softmax(in_jax(weights, batch["x"]))
    return (jax.nn.one_hot(scores.argmax(-1), 3).mean(0) * scores.mean(0)).sum()


def jax_normalised(weights, batch):
    return jnp.square(in_jax(weights, batch["x"], normalises=True) - batch["y"][:, :3]).mean()


def pooled(model, batch):
    """A learned query, repeated for each row, as in attention pooling."""
    query = model.layers[0].weight[:3].T.repeat(len(batch["x"]), 1, 1).tanh()
    scores = (query @ model(batch["x"])[..., None])[..., 0]
    return (scores @ batch["y"].T).logsumexp(0).mean()


def jax_pooled(weights, batch):
    query = jnp.tanh(jnp.tile(weights["first"][:, :3], (len(batch["x"]), 1, 1)))
    scores = jnp.einsum("rij,rj->ri", query, in_jax(weights, batch["x"]))
    return jax.nn.logsumexp(scores @ batch["y"].T, 0).mean()


LOSSES = {
    each.__name__: each
    for each in (
        contrastive,
        preferences,
        balance,
        regression,
        pooled,
        jax_contrastive,
        jax_preferences,
        jax_balance,
        jax_normalised,
        jax_pooled,
    )
}


@functools.cache
def mixing(name):
    """The second batch does not divide among the replicas."""
    torch.manual_seed(0)
    batches = [models.pairs(12), models.pairs(10)]
    if not name.startswith("jax"):
        return torch_case(LOSSES[name], Towers(name == "regression"), batches, across_rows="batch")
    with jax.enable_x64(True):
        weights = {"first": torch.randn(4, 16).double(), "second": torch.randn(16, 3).double()}
        weights = {key: jnp.asarray(value.numpy()) for key, value in weights.items()}
        return jax_case(LOSSES[name], weights, batches, across_rows="batch")


OVER_ROWS = {
    "one device": chain(),
    "DP3, ZeRO-3, uneven microbatches": chain(
        place(ALL, range(3)), replicate(ALL, zero=3), split([1, 2])
    ),
    "PP2xDP2": recipe(pp=2, dp=2, microbatches=3, over="LAYER", schedule="gpipe"),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("strategy", OVER_ROWS)
@pytest.mark.parametrize("name", LOSSES)
def test_work_across_rows_gives_the_whole_batchs_result(pool, name, strategy):
    mixing(name).assert_trains(pool, OVER_ROWS[strategy])


@pytest.mark.filterwarnings("ignore:The microbatches meet")
@pytest.mark.parametrize("schedule", ["dualpipe", "zero_bubble"])
def test_the_whole_batch_under_other_schedules(pool, schedule):
    strategy = recipe(pp=2, dp=2, microbatches=2, over="LAYER", schedule=schedule)
    mixing("contrastive").assert_trains(pool, strategy)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_sum_over_the_tokens_of_all_replicas(pool, framework):
    built_in(framework, across_rows="batch").assert_trains(pool, recipe(dp=2, cp=2))


def test_batch_norm_keeps_the_whole_batchs_statistics(pool, tmp_path):
    model, batch = Towers(normalises=True).double(), models.pairs(10)
    graph = piper.capture(regression, model, batch, optimizer=plain.sgd(model), across_rows="batch")
    run = pool.launch(piper.compile(graph, recipe(dp=3, microbatches=2, schedule="gpipe")))
    assert piper.testing.check_run(run, batch)
    run.save(tmp_path)
    trained = Towers(normalises=True).double()
    piper.load_checkpoint(tmp_path, trained)
    regression(model, batch)
    plain.assert_equal(
        trained.norm.state_dict(),
        model.norm.state_dict() | dict(trained.norm.named_parameters()),
        1e-9,
        "statistics",
    )


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_whole_batch_with_experts_and_a_ring(pool, framework):
    strategy = chain(
        place(ALL, range(4)),
        replicate(ALL),
        piper.shard(where("EP"), 2),
        piper.shard_context(ALL, 2),
        split(2),
    )
    built_in(framework, experts=4, across_rows="batch").assert_trains(pool, strategy)
