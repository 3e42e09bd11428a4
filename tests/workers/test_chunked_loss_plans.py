"""A loss in chunks of tokens trains as the plain one does, under every kind of plan."""

import functools
from dataclasses import replace

import jax.numpy as jnp
import optax
import pytest
import torch

import piper
from piper import recipe
from piper.frontends.jax import transformer as jax_transformer
from piper.graph import ir_of
from support import jax_models, models
from support.chunks import is_chunked, small_chunks  # noqa: F401
from support.plain import adam, piper_outcome, plain_outcome

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PLANS = [
    pytest.param(recipe(pp=2, microbatches=2, over="STAGE"), id="pipeline"),
    slow(recipe(pp=2, microbatches=4, over="STAGE", schedule="zero_bubble"), id="split backward"),
    slow(recipe(dp=2, zero=3, microbatches=2), id="ZeRO-3"),
    slow(piper.recompute(piper.where()), id="recomputed"),
    slow(piper.recompute(piper.where(), keep="matmuls"), id="keeping matmuls"),
    slow(recipe(tp=2, microbatches=2), id="tensor parallel"),
]


def tied_llama():
    """With padding that differs between microbatches, and a head that has a tag of its own."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    ids = models.tokens()
    labels = ids.masked_fill(torch.arange(8) > torch.arange(8)[:, None] + 1, -100)
    model = LlamaForCausalLM(config).double()
    return model, {"input_ids": ids, "labels": labels}, {"STAGE": ["model.layers.*", "lm_head"]}


def shifted_loss(model, batch):
    """transformers' own would take the loss in float32."""
    logits = model(batch["input_ids"], use_cache=False).logits[:, :-1]
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"][:, 1:].flatten())


@pytest.mark.parametrize("strategy", PLANS)
def test_pytorch(pool, strategy):
    model, batch, tags = tied_llama()
    wanted = plain_outcome(shifted_loss, model, [batch] * 2, adam)
    graph = piper.capture(shifted_loss, model, batch, optimizer=adam(model), tags=tags)
    assert is_chunked(graph)
    run = pool.launch(piper.compile(graph, strategy))
    assert run.evaluate(batch).loss == pytest.approx(wanted.losses[0], rel=1e-6)
    piper_outcome(run, [batch] * 2).assert_equals(wanted, 1e-5)  # its norms are in float32


@pytest.mark.slow
def test_transformers_own_loss_with_compiled_kernels():
    model, batch, tags = tied_llama()
    graph = piper.capture(models.hub_loss, model.float(), batch, optimizer=adam(model), tags=tags)
    assert is_chunked(graph)
    report = piper.check(piper.compile(graph, recipe(microbatches=2)), batch, compile_kernels=True)
    assert report.ok, report


@pytest.mark.slow
def test_a_loss_with_a_tag_of_its_own_stays_there():
    def loss(model, batch, tag):
        logits = model(batch["input_ids"], use_cache=False).logits.flatten(0, 1)
        with piper.annotate(tag) if tag else torch.enable_grad():
            return torch.nn.functional.cross_entropy(
                logits, batch["labels"].flatten(), reduction="sum"
            )

    model, batch, tags = tied_llama()
    for tag in ("LOSS", None):
        tagged = functools.partial(loss, tag=tag)
        graph = piper.capture(tagged, model, batch, optimizer=adam(model), tags=tags)
        assert is_chunked(graph) == (tag is None)
        assert any("LOSS" in each.tags for each in ir_of(graph).trace.regions) == bool(tag)


@pytest.mark.slow
def test_the_region_of_a_loss_remains_when_its_head_takes_all_of_its_work(pool, x64):
    def loss(model, batch):
        with piper.annotate("HEAD"):
            logits = batch["x"] @ model
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).sum()

    model = jax_models.normal(0, 4, 32)
    batch = {"x": jax_models.normal(1, 16, 4), "labels": jnp.arange(16)}
    graph = piper.capture(loss, model, batch, optimizer=jax_models.ADAM, loss_weight="sum")
    assert is_chunked(graph)
    assert [list(region.tags) for region in ir_of(graph).trace.regions] == [["HEAD"], []]
    report = pool.check(piper.compile(graph, recipe(microbatches=2)), batch)
    assert report.ok, report


@pytest.mark.slow
@pytest.mark.parametrize("strategy", PLANS)
def test_jax(pool, strategy, x64):
    shape = replace(models.SHAPE, layers=1)

    def loss(model, batch):
        with piper.annotate("STAGE"):
            x = model["embedding"]["weight"][batch["tokens"]]
            x = jax_transformer._block(model["blocks"][0], x, shape)
        with piper.annotate("STAGE"):
            logits = x @ model["embedding"]["weight"].T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        counted = batch["targets"] > 8
        return jnp.where(counted, losses, 0).sum() / counted.sum()

    model = {name: jax_transformer.init(shape)[name] for name in ("embedding", "blocks")}
    batches = [{name: each.numpy() for name, each in models.text_batch().items()}] * 2
    wanted = jax_models.plain_outcome(loss, model, batches, jax_models.ADAM)
    graph = piper.capture(loss, model, batches[0], optimizer=jax_models.ADAM)
    assert is_chunked(graph)
    run = pool.launch(piper.compile(graph, strategy))
    assert run.evaluate(batches[0]).loss == pytest.approx(wanted.losses[0], rel=1e-9)
    jax_models.piper_outcome(run, batches).assert_equals(wanted, 1e-9)
