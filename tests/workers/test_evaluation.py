"""`run.evaluate`."""

import copy
from dataclasses import replace

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from torch import nn

import piper
from piper import recipe
from piper.errors import BatchError
from support import jax_models, models
from support.nnx_models import Normed
from support.plain import assert_equal, relative, sgd
from support.strategies import STRATEGIES
from support.twins import text

CASES = {name: STRATEGIES[name] for name in ("ZeRO-3", "both ways")} | {
    "TP2 with ZeRO-1": recipe(tp=2, dp=2, zero=1)
}


@pytest.mark.parametrize("strategy", CASES)
def test_the_loss_and_outputs_of_the_present_weights(pool, twin, strategy):
    run, batches = pool.launch(twin.plan(CASES[strategy])), [twin.batch(text(i)) for i in range(2)]
    run.step(batches[0])
    model = twin.model({name: np.asarray(each) for name, each in run.parameters().items()})
    held_out = twin.batch(text(7, rows=3, length=5))
    assert run.evaluate(held_out).loss == pytest.approx(twin.loss(model, held_out).item(), rel=1e-9)
    unlabelled = {"tokens": batches[1]["tokens"]}
    outputs = run.evaluate(unlabelled, outputs=twin.hidden).outputs
    wanted = twin.named({"": twin.hidden(model, unlabelled)})[""]
    assert relative(np.asarray(outputs), wanted) < 1e-9
    run.step(batches[1])
    assert_equal(
        twin.named(run.parameters()), twin.plain(twin.loss, batches).weights, 1e-9, "weights"
    )


def test_dropout_and_statistics_as_in_eval_mode_with_training_unaffected(pool):
    model = models.Stack()
    model.layers[1] = nn.Sequential(nn.BatchNorm1d(4).double(), nn.Dropout())
    model.layers[2] = nn.Dropout()  # a stage of its own, which has nothing to do in evaluation
    batches = [models.pairs(16) for _ in range(3)]
    plan = piper.compile(models.capture_stack(model=model, batch=batches[0]), STRATEGIES["PP4"])
    undisturbed = pool.launch(plan)
    wanted = [undisturbed.step(batch).loss for batch in batches]
    run, losses = pool.launch(plan), []
    for batch in batches:
        plain = copy.deepcopy(model).eval()
        plain.load_state_dict(run.parameters() | run.buffers())
        expected = models.squared_error(plain, batch).item()
        assert run.evaluate(batch).loss == pytest.approx(expected, rel=1e-9)
        before = run.buffers()
        run.gradients(batch)
        assert run.step(batch | {"y": batch["y"] * np.inf}).skipped
        run._step_count -= 1  # which keys the dropout
        assert_equal(run.buffers(), before, 0, "buffers")
        losses.append(run.step(batch).loss)
    assert losses == wanted and model.training


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("library", ["nnx", "equinox", "plain"])
def test_each_jax_library_is_put_in_its_own_mode(pool, library):
    batch, rngs = jax_models.pairs(), nnx.Rngs(0)
    if library == "nnx":
        model = nnx.Sequential(Normed(rngs), nnx.Dropout(0.5, rngs=rngs))
    else:
        model = [eqx.nn.Linear(4, 4, key=jax.random.key(0)), eqx.nn.Dropout(0.5)]

    def loss(model, batch):
        if library == "nnx":
            return jax_models.error(model(batch["x"]), batch)
        x = jax.vmap(model[0])(batch["x"])
        if library == "equinox":
            return jax_models.error(model[1](x, key=piper.rng()), batch)
        return jax_models.error(x * (2 if piper.training() else 1), batch)

    graph = piper.capture(loss, model, batch, optimizer=optax.sgd(0.1))
    run = pool.launch(piper.compile(graph, recipe(dp=2)))
    run.step(batch)
    trained = run.parameters()
    if library == "nnx":
        trained.eval()
    out = trained(batch["x"]) if library == "nnx" else jax.vmap(trained[0])(batch["x"])
    assert run.evaluate(batch).loss == pytest.approx(float(jnp.mean((out - batch["y"]) ** 2)), 1e-9)


def test_experts_drop_nothing_and_a_lambda_in_a_loop_is_traced_once(pool):
    model = models.transformer.Transformer(replace(models.SHAPE, layers=1, experts=4))
    batch = models.text_batch()
    graph = piper.capture(models.transformer.loss, model, batch, optimizer=sgd(model))
    capped = piper.shard(piper.where("EP"), capacity=0.5, drop=True)
    run = pool.launch(piper.compile(graph, piper.chain(recipe(dp=2, zero=3), capped)))
    for _ in range(2):
        got = run.evaluate(batch, lambda m, b: {"logits": m(b["tokens"])}).outputs["logits"]
    assert len(run._evaluations._runners) == 1
    with torch.no_grad():
        assert relative(got, model(batch["tokens"])) < 1e-5
    for scale in (1, 2):
        scaled = run.evaluate(batch, lambda m, b: m(b["tokens"]) * scale).outputs  # noqa: B023
        assert relative(scaled, got * scale) < 1e-5
    with pytest.raises(BatchError, match="outputs is a function"):
        run.evaluate(batch, outputs=True)
    assert run.step(batch).dropped
