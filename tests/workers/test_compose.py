"""A Flax encoder feeds a transformers decoder, each with its own optimizer, under one clip norm."""

import copy
import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import piper
from piper import chain, place, recipe, split, where
from support import jax_models, models
from support.jax_models import by_name
from support.plain import assert_equal, sgd
from support.strategies import STRATEGIES

CLIP = 0.1
ENCODER_OPTIMIZER = optax.sgd(0.5, momentum=0.5)


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(16)(jnp.tanh(nn.Dense(8)(x)))


def encode(variables, batch):
    return {
        "states": Encoder().apply(variables, batch["features"]),
        "mask": batch["features"][..., 0] > -1,
    }


def decode(model, batch, encoded):
    memory = {"encoder_hidden_states": encoded["states"], "encoder_attention_mask": encoded["mask"]}
    return model(batch["ids"], labels=batch["ids"], use_cache=False, **memory).loss


def plain_step(variables, state, decoder, optimizer, batch):
    """The two frameworks, wired by hand."""
    features = {"features": batch["features"].numpy()}
    states, pull_back = jax.vjp(lambda v: encode(v, features)["states"], variables)
    crossing = torch.tensor(np.array(states), requires_grad=True)
    optimizer.zero_grad()
    loss = decode(decoder, batch, {"states": crossing, "mask": batch["features"][..., 0] > -1})
    loss.backward()
    [gradients] = pull_back(crossing.grad.numpy())
    theirs = [each.grad for each in decoder.parameters()]
    norm = math.hypot(optax.tree.norm(gradients), torch.nn.utils.get_total_norm(theirs))
    assert norm > CLIP
    scale = CLIP / (norm + 1e-6)
    for each in theirs:
        each *= scale
    optimizer.step()
    updates, state = ENCODER_OPTIMIZER.update(optax.tree.scale(scale, gradients), state)
    return optax.apply_updates(variables, updates), state, (loss.item(), norm)


@pytest.fixture(scope="module")
def case():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = GPT2Config(**sizes, **rates, add_cross_attention=True, bos_token_id=0, eos_token_id=0)
    decoder = GPT2LMHeadModel(config)
    batches = [{"features": torch.randn(8, 3, 5), "ids": models.tokens()} for _ in range(3)]
    variables = Encoder().init(jax.random.key(0), batches[0]["features"].numpy())
    parts = {
        "encoder": piper.part(
            encode, variables, optimizer=ENCODER_OPTIMIZER, tags={"LAYER": "Dense_*"}
        ),
        "decoder": piper.part(
            decode, decoder, optimizer=sgd(decoder), tags={"LAYER": "transformer.h.*"}
        ),
    }
    graph = piper.compose(parts, batches[0], clip_norm=CLIP)

    decoder = copy.deepcopy(decoder)
    state, optimizer, results = ENCODER_OPTIMIZER.init(variables), sgd(decoder), []
    for batch in batches:
        variables, state, result = plain_step(variables, state, decoder, optimizer, batch)
        results.append(result)
    return (
        graph,
        batches,
        results,
        variables,
        {n: p.detach() for n, p in decoder.named_parameters()},
    )


@pytest.mark.parametrize(
    "strategy",
    [
        STRATEGIES["one device"],
        chain(place(where(PART=0), 0), place(where(PART=1), 1), split(4)),
        recipe(pp=2, dp=2, microbatches=2, over="PART"),
        pytest.param(
            chain(
                place(where(PART=0), 0),
                place(where(PART=1), [1, 2, 3]),
                piper.replicate(where(), zero=3),
                split(2),
            ),
            marks=pytest.mark.slow,
        ),
        STRATEGIES["PP4"],
        recipe(dp=2, zero=3, microbatches=2, recompute=True),
    ],
    ids=[
        "one device",
        "a device each",
        "with replicas",
        "one before three",
        "four stages",
        "sharded",
    ],
)
def test_equals_the_frameworks_wired_by_hand(pool, case, strategy):
    graph, batches, results, variables, weights = case
    assert [graph.values("LAYER", where(PART=part)) for part in (0, 1)] == [(0, 1), (2, 3)]
    run = pool.launch(piper.compile(graph, strategy))
    for batch, wanted in zip(batches, results, strict=True):
        result = run.step(batch)
        assert (result.loss, result.grad_norm) == pytest.approx(wanted, rel=1e-5)
    trained = run.parameters()
    assert_equal(by_name(trained["encoder"]), by_name(variables), 1e-5, "encoder")
    assert_equal(trained["decoder"], weights, 1e-5, "decoder")


@pytest.mark.parametrize("strategy", ["DP2", "split backward"])
def test_pytorch_feeds_jax_and_back(pool, x64, strategy):
    first, last = models.Stack(), models.Stack()
    clipped = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(0.1))
    parts = {
        "first": piper.part(lambda m, b: (h := m(b["x"]), h * 2), first, optimizer=sgd(first)),
        "middle": piper.part(
            lambda m, b, hs: [jax_models.layer(m[1], jax_models.layer(m[0], hs[0])), hs[1]],
            jax_models.layers(),
            optimizer=clipped,
        ),
        "last": piper.part(
            lambda m, b, hs: (m(hs[0]) * hs[1] - b["y"]).square().mean(), last, optimizer=sgd(last)
        ),
    }
    batch = models.pairs()
    plan = piper.compile(piper.compose(parts, batch, clip_norm=CLIP), STRATEGIES[strategy])
    report = pool.check(plan, batch)
    assert report.ok and report.tolerance == 1e-9, report
    assert {name.split(".")[0] for name in report.gradients} == set(parts)


def test_refusals():
    model, batch = models.Stack(), models.pairs()
    first = piper.part(lambda m, b: m(b["x"]), model, optimizer=sgd(model))
    again = piper.part(lambda m, b, h: m(h).mean(), model, optimizer=sgd(model))
    narrow = piper.part(lambda m, b, h: (h @ m).mean(), jnp.ones(4), optimizer=ENCODER_OPTIMIZER)
    spectrum = piper.part(lambda m, b: torch.fft.fft(m(b["x"])), model, optimizer=sgd(model))
    for parts, message in [
        ([first, again], "a dict from names"),
        ({"a": first, "b": again}, "share the parameter layers.0.weight"),
        ({"a": first, "b": narrow}, "float64, which JAX would narrow"),
        ({"a": spectrum, "b": narrow}, "part a passes its result on to b as complex128"),
        ({"a": first}, "not a floating-point scalar"),
    ]:
        with pytest.raises(piper.PiperError, match=message):
            piper.compose(parts, batch)


def test_a_part_passes_on_its_weights_and_labels(pool, x64):
    def middle(m, b, carried):
        h, turned, bias = carried
        return h @ turned + bias, m[0]["w"].T, m[1]["b"], (b["y"][:, 0] > 0).astype(int)

    def last(m, b, carried):
        h, turned, bias, labels = carried
        return torch.nn.functional.cross_entropy(m.layers[0](h) @ turned.t() + bias, labels)

    def first(m, b):
        return m.layers[0](b["x"]), m.layers[0].weight.t(), m.layers[1].bias

    one, other, batch = models.Stack(), models.Stack(), models.pairs()
    parts = {
        "first": piper.part(first, one, optimizer=sgd(one)),
        "middle": piper.part(middle, jax_models.layers()[:2], optimizer=ENCODER_OPTIMIZER),
        "last": piper.part(last, other, optimizer=sgd(other)),
    }
    plan = piper.compile(piper.compose(parts, batch), recipe(pp=3, microbatches=2, over="PART"))
    report = pool.check(plan, batch)
    assert report.ok, report
    assert {"first.layers.1.bias", "middle.0.w", "middle.1.b"} <= report.gradients.keys()


@pytest.mark.slow
def test_ready_made_microbatches(pool, case):
    graph, batches, results, *_ = case
    run = pool.launch(piper.compile(graph, recipe(pp=2, dp=2, microbatches=2, over="PART")))
    for batch, wanted in zip(batches, results, strict=True):
        rows = (slice(3), slice(3, 4), slice(4, 8))
        result = run.step(piper.Microbatches({k: x[at] for k, x in batch.items()} for at in rows))
        assert (result.loss, result.grad_norm) == pytest.approx(wanted, rel=1e-5)
