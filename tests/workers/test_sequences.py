"""Sequence parallelism, context parallelism and runs of tokens equal the plain run."""

import contextlib
import warnings

import jax
import jax.numpy as jnp
import optax
import pytest
import torch
from flax import linen
from torch import nn
from torch.nn import functional

import piper
from piper import (
    chain,
    place,
    recompute,
    replicate,
    shard,
    shard_context,
    shard_tensor,
    split,
    stages,
    where,
)
from piper.frontends.pytorch import transformer
from support import models, plain
from support.pool import Pool
from support.sequences import BATCHES, DENSE, built_in, from_hub, jax_case, torch_case

ALL = where()
ATTENTIONS = ("ring", "ulysses", "gather")


def on(count, *directives):
    return chain(place(ALL, range(count)), *directives)


def on_two_stages(*directives):
    return chain(stages(2), place(where(PP=0), [0, 1]), place(where(PP=1), [2, 3]), *directives)


def in_bytes(keys, comm):
    return comm.all_gather(keys.view(torch.uint8)).view(keys.dtype)


SEQUENCE_PARALLEL = shard_tensor(ALL, 2, sequence_parallel=True)
STRATEGIES = {
    "SP2": on(2, SEQUENCE_PARALLEL),
    "SP2xPP2, zero bubble": on_two_stages(
        SEQUENCE_PARALLEL, split(2), piper.schedules.zero_bubble()
    ),
    "SP2 in the layers only": on(2, shard_tensor(where("LAYER"), 2, sequence_parallel=True)),
    "ring4": on(4, shard_context(ALL, 4)),
    "ulysses2": on(2, shard_context(ALL, 2, "ulysses")),
    "gather2": on(2, shard_context(ALL, 2, "gather")),
    "gather2 by a rule": on(2, shard_context(ALL, 2, in_bytes)),
    "ring2 in one layer": on(2, shard_context(where(LAYER=1), 2)),
    "ring2xPP2, recomputed": on_two_stages(
        recompute(ALL), shard_context(ALL, 2), split(2), piper.schedules.one_f_one_b()
    ),
    "ring2xDP2, ZeRO-3, offloaded": on(
        4, shard_context(ALL, 2), replicate(ALL, zero=3), piper.offload(ALL)
    ),
    "ring2xSP2": on(4, shard_context(ALL, 2), SEQUENCE_PARALLEL),
    "SP2xulysses2": on(4, SEQUENCE_PARALLEL, shard_context(ALL, 2, "ulysses")),
    "runs of tokens": split([4, 3, 1], "SEQ", axis=1),
    "runs of tokens, SP2": on(
        2, split(2), split(2, "SEQ", axis=1), SEQUENCE_PARALLEL, piper.schedules.seq1f1b()
    ),
}


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", STRATEGIES)
def test_the_built_in_transformer(pool, name, framework):
    built_in(framework).assert_trains(pool, STRATEGIES[name])


WITH_EXPERTS = {
    "ring2xEP2": on(4, shard_context(ALL, 2), replicate(ALL), shard(where("EP"), 2)),
    "SP2": on(2, SEQUENCE_PARALLEL),
    "runs of tokens, EP2": on(2, replicate(ALL), shard(where("EP")), split(2, "SEQ", axis=1)),
}


@pytest.mark.parametrize("framework", ["torch", "jax"])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_get_each_part_of_the_tokens(pool, name, framework):
    built_in(framework, experts=4).assert_trains(pool, WITH_EXPERTS[name])


@pytest.mark.filterwarnings("error:.*whole sequences")
@pytest.mark.parametrize("attention", ATTENTIONS)
@pytest.mark.parametrize(
    "model",
    [
        ("llama", "plain"),
        ("llama", "padded"),
        ("llama", "packed"),
        ("gpt2", "left-padded", "eager"),
        ("gpt2", "left-padded"),
        ("t5", "source"),
    ],
    ids="-".join,
)
def test_positions_masks_and_labels_stay_right(pool, model, attention):
    from_hub(*model).assert_trains(pool, on(2, shard_context(ALL, 2, attention), split(2)))


@pytest.mark.parametrize("model", [("llama", "padded"), ("gpt2", "plain", "eager")], ids="-".join)
@pytest.mark.parametrize("name", ["SP2", "runs of tokens"])
def test_other_cuts_of_unmodified_models(pool, model, name):
    from_hub(*model).assert_trains(pool, STRATEGIES[name])


class Mixing(nn.Module):
    """A language model with some other work between its embedding and its head."""

    def __init__(self, kind):
        super().__init__()
        self.kind, self.embedding, self.head = kind, nn.Embedding(32, 8), nn.Linear(8, 32)
        self.gru, self.convolution = nn.GRU(8, 8, batch_first=True), nn.Conv1d(8, 8, 3, padding=2)

    def forward(self, tokens):
        x = self.embedding(tokens)
        if self.kind == "gru":
            x = self.gru(x)[0]
        elif self.kind == "conv1d":
            x = self.convolution(x.mT)[..., :-2].mT
        elif self.kind == "cumsum":
            x = x.cumsum(1)
        elif self.kind == "sub":
            x = torch.cat([x[:, :1], x[:, 1:] - x[:, :-1]], 1)
        else:
            x = x - x.mean(1, keepdim=True)
        return self.head(x.tanh())


def next_token_loss(model, tokens):
    logits = model(tokens)[:, :-1]
    penalty = model.head.weight.square().sum()
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()) + 0.1 * penalty


@pytest.mark.parametrize("kind", ["gru", "conv1d", "cumsum", "sub"])
@pytest.mark.parametrize(
    "strategy", [on(2, shard_context(ALL, 2)), split(2, axis=1)], ids=["ring", "runs"]
)
def test_other_work_that_mixes_tokens_is_right_and_warned_of_by_its_line(pool, kind, strategy):
    case = torch_case(next_token_loss, Mixing(kind), [models.tokens(), models.tokens(4, 12)])
    with pytest.warns(
        UserWarning, match=rf"{kind} at .*test_sequences.py:\d+ is not known to treat each token"
    ):
        case.assert_trains(pool, strategy)


@pytest.mark.filterwarnings("error:.*whole sequences")
def test_a_mean_over_tokens_shifted_logits_and_a_penalty_need_no_whole_sequence(pool):
    case = torch_case(next_token_loss, Mixing("mean"), [models.tokens(), models.tokens(4, 12)])
    run = case.assert_trains(pool, on(2, shard_context(ALL, 2)))
    with pytest.raises(piper.errors.PiperError, match=r"(?s)10 tokens .* multiple of 4"):
        run.step(models.tokens(4, 10))
    assert run.step(case.batches[0]).loss > 0


def test_evaluation_gives_whole_logits(pool):
    case = built_in("torch")
    in_layers = shard_tensor(where("LAYER"), 2, sequence_parallel=True)
    run = pool.launch(piper.compile(case.graph, on(4, in_layers, shard_context(ALL, 2))))
    logits = run.evaluate(case.batches[0], outputs=lambda model, batch: model(batch["tokens"]))
    wanted = pool.launch(piper.compile(case.graph)).evaluate(
        case.batches[0], outputs=lambda model, batch: model(batch["tokens"])
    )
    assert plain.relative(logits.outputs, wanted.outputs) < 1e-9


@pytest.mark.parametrize(
    "strategy", [on(2, shard_context(ALL, 2)), split(2, axis=1)], ids=["ring", "runs"]
)
def test_mixed_precision(pool, strategy):
    model, batch = transformer.Transformer(DENSE), models.text_batch()

    def gradients(strategy, **options):
        graph = piper.capture(transformer.loss, model, batch, optimizer=plain.sgd(model), **options)
        by_name = pool.launch(piper.compile(graph, strategy)).gradients(batch)
        return torch.cat([by_name[name].flatten() for name in sorted(by_name)])

    exact = gradients(chain())
    whole, divided = (gradients(each, compute_dtype="bfloat16") for each in (chain(), strategy))
    assert plain.relative(divided, exact) < 1.25 * plain.relative(whole, exact)


@pytest.mark.parametrize("attention", ATTENTIONS)
def test_dropout_draws_the_same_in_both_passes(pool, attention):
    """The slope of the loss along the gradient is the gradient's squared norm, for the same draws."""
    _, model, make_batch, tags = models.gpt2(dropout=0.3)
    model, batch = model.double(), make_batch()

    def loss(model, batch):
        return model(batch["input_ids"], use_cache=False).logits.square().mean()

    graph = piper.capture(
        loss, model, batch, optimizer=torch.optim.SGD(model.parameters(), 0.0), tags=tags
    )
    plan = piper.compile(graph, on(2, shard_context(ALL, 2, attention)))
    gradients, losses = pool.launch(plan).gradients(batch), []
    for length in (1e-6, -1e-6):
        run = pool.launch(plan)
        run.set_parameters(
            {n: p.detach() + length * gradients[n] for n, p in model.named_parameters()}
        )
        losses.append(run.step(batch).loss)
    slope = sum(gradient.square().sum() for gradient in gradients.values())
    assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(float(slope), rel=1e-6)
    assert losses[0] != pytest.approx(loss(model.eval(), batch).item(), rel=1e-3)


def test_an_autograd_function_gets_whole_sequences(pool):
    def loss(model, tokens):
        return model.head(ReverseGradient.apply(model.embedding(tokens))).square().mean()

    case = torch_case(loss, Mixing("mean"), [models.tokens()])
    with pytest.warns(UserWarning, match=r"autograd.Function at test_sequences.py:\d+"):
        case.assert_trains(pool, on(2, shard_context(ALL, 2)))


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, cotangent):
        return -cotangent


class FlaxDecoder(linen.Module):
    """With a padding mask, learned positions, a checkpoint and a tied head."""

    @linen.compact
    def __call__(self, tokens, is_real):
        wide = {"param_dtype": jnp.float64}
        embed = linen.Embed(32, 16, **wide)
        x = embed(tokens) + self.param(
            "positions", linen.initializers.normal(), (8, 16), jnp.float64
        )
        mask = linen.combine_masks(
            linen.make_causal_mask(tokens), linen.make_attention_mask(is_real, is_real)
        )
        for _ in range(2):
            with piper.annotate("LAYER"):
                h = linen.LayerNorm(**wide)(x)
                x += linen.MultiHeadDotProductAttention(4, use_bias=False, **wide)(h, mask=mask)
                x += linen.remat(linen.Dense)(16, **wide)(linen.relu(x))
        return embed.attend(x)


@pytest.mark.filterwarnings("error:.*whole sequences")
@pytest.mark.parametrize("name", ["ring4", "ulysses2", "gather2"])
def test_a_flax_model_with_padding_and_shifted_labels(pool, x64, name):
    def loss(weights, batch):
        tokens, is_real = batch["input_ids"], batch["attention_mask"]
        logits = FlaxDecoder().apply(weights, tokens, is_real)[:, :-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return (losses * is_real[:, 1:]).sum() / is_real[:, 1:].sum()

    weights = FlaxDecoder().init(jax.random.key(0), *jnp.ones((2, 1, 8), int))
    case = jax_case(loss, weights, [BATCHES["left-padded"]() for _ in range(2)])
    case.assert_trains(pool, chain(STRATEGIES[name], split(2)))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_pipeline_data_and_context_parallelism_on_eight_workers(framework):
    with contextlib.closing(Pool(8)) as eight:
        strategy = piper.recipe(pp=2, dp=2, cp=2, zero=1, microbatches=2, over="LAYER")
        built_in(framework).assert_trains(eight, strategy)


def test_a_checkpoint_moves_from_each_cut_to_the_next(pool, tmp_path):
    case = built_in("torch")
    names = ["ring2xDP2, ZeRO-3, offloaded", "SP2", "runs of tokens", "SP2xulysses2"]
    run = pool.launch(piper.compile(case.graph))
    wanted = [run.step(case.batches[0]).loss for _ in names], run.parameters()
    losses = []
    for number, name in enumerate(names):
        run = pool.launch(piper.compile(case.graph, STRATEGIES[name]))
        if number:
            run.load(tmp_path)
        losses.append(run.step(case.batches[0]).loss)
        run.save(tmp_path)
    assert losses == pytest.approx(wanted[0], rel=1e-9)
    plain.assert_equal(run.parameters(), wanted[1], 1e-9, "weights")


def assigned(x):
    """As latent attention puts its keys together, and as rotary code interleaves."""
    joined = x.new_empty(*x.shape[:-1], 12)
    joined[..., :8].copy_(x)
    rest = joined[..., 8:]
    joined[..., 8:] = x[..., :4].sin()
    joined[..., 1:8:2] = x[..., 4:] * 2
    joined[..., 2:3] = 0.5
    joined[..., 4:5].zero_()
    return joined[..., :8] + rest.sum(-1, keepdim=True)


def assigned_to_tokens(x):
    x = x.clone()
    x[:, 2:5, 1:3] = x[:, 1:4, 5:7] * 2
    return x


def assigned_in_jax(x):
    joined = jnp.zeros((*x.shape[:-1], 12)).at[..., :8].set(x).at[..., 8:].set(jnp.sin(x[..., :4]))
    joined = joined.at[..., 1:8:2].set(x[..., 4:] * 2).at[..., 2:3].set(0.5)
    return joined[..., :8] + joined[..., 8:].sum(-1, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize("work", [assigned, assigned_to_tokens, assigned_in_jax])
@pytest.mark.parametrize(
    "strategy", [on(2, shard_context(ALL, 2)), split(2, axis=1)], ids=["ring", "runs"]
)
def test_assignments_to_slices_need_whole_sequences_only_if_they_slice_those(
    pool, x64, work, strategy
):
    batches = [models.tokens(), models.tokens(4, 12)]
    if work is assigned_in_jax:
        weights = {"table": torch.randn(32, 8).double().numpy()}
        case = jax_case(
            lambda weights, tokens: jnp.tanh(work(weights["table"][tokens])).mean(),
            jax.tree.map(jnp.asarray, weights),
            batches,
        )
    else:
        case = torch_case(
            lambda model, tokens: work(model(tokens)).tanh().mean(), nn.Embedding(32, 8), batches
        )
    if work is assigned_to_tokens:
        expected = pytest.warns(UserWarning, match="not known to treat each token")
    else:
        expected = warnings.catch_warnings(action="error", category=UserWarning)
    with expected:
        case.assert_trains(pool, strategy)


class Predicting(nn.Module):
    """A block on all tokens, and another on all but one, as in multi-token prediction."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.GELU(), nn.Linear(12, 8))
            for _ in range(2)
        )

    def forward(self, tokens, kept):
        x = self.embedding(tokens)
        x = (x + self.blocks[0](x))[:, kept]
        return self.head(x + self.blocks[1](x))


def shifted_after_the_head(model, tokens):
    return functional.cross_entropy(model(tokens, slice(None))[:, :-1].mT, tokens[:, 1:])


def without_the_last(model, tokens):
    logits = model(tokens, slice(-1))
    return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def without_the_first(model, tokens):
    return functional.cross_entropy(model(tokens, slice(1, None)).mT, tokens[:, :-1])


def shifted_in_jax(weights, tokens):
    x = weights["table"][tokens]
    x = (x + jnp.tanh(x @ weights["up"]) @ weights["down"])[:, :-1]
    x = x + jnp.tanh(x @ weights["next_up"]) @ weights["next_down"]
    logits = x @ weights["head"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss", [shifted_after_the_head, without_the_last, without_the_first, shifted_in_jax]
)
@pytest.mark.parametrize(
    "strategy",
    [on(2, SEQUENCE_PARALLEL), on(4, shard_context(ALL, 2), SEQUENCE_PARALLEL)],
    ids=["SP2", "ring2xSP2"],
)
def test_sequence_parallelism_takes_the_odd_length_that_a_shift_leaves(pool, x64, loss, strategy):
    batches = [models.tokens(), models.tokens(4, 12)]
    if loss is shifted_in_jax:
        shapes = {"table": (32, 8), "up": (8, 12), "down": (12, 8), "head": (8, 32)}
        shapes |= {"next_up": (8, 12), "next_down": (12, 8)}
        weights = {name: jnp.asarray(torch.randn(shape).double()) for name, shape in shapes.items()}
        case = jax_case(loss, weights, batches)
    else:
        case = torch_case(loss, Predicting(), batches)
    case.assert_trains(pool, strategy)


class Resizing(nn.Module):
    """Attention on sequences whose length the model has changed."""

    def __init__(self, change, attention):
        super().__init__()
        self.change, self.attention = change, attention
        self.embedding, self.head = nn.Embedding(32, 8), nn.Linear(8, 32)
        self.prefix, self.mix = nn.Parameter(torch.randn(3, 8)), nn.Linear(8, 24, bias=False)

    def forward(self, tokens):
        x = self.embedding(tokens).tanh()
        if self.change == "a prefix":
            x = torch.cat([self.prefix.expand(len(x), -1, -1), x], 1)
        else:
            x = x[:, :-1] if self.change == "a slice" else x.cumsum(1)[:, :-1]
        q, k, v = self.mix(x).unflatten(-1, (3, 4, 2)).permute(2, 0, 3, 1, 4)
        if self.attention == "fused":
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            mixed = (q @ k.mT).masked_fill(later, -torch.inf).softmax(-1) @ v
        logits = self.head(x + mixed.transpose(1, 2).flatten(2))[:, 1 - tokens.shape[1] :]
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


@pytest.mark.slow
@pytest.mark.parametrize("change", ["a slice", "a slice of whole sequences", "a prefix"])
@pytest.mark.parametrize("attention", ["fused", "written out"])
@pytest.mark.parametrize("name", ["ring4", "ulysses2", "runs of tokens"])
def test_lengths_that_the_model_has_changed_need_not_divide(pool, change, attention, name):
    batches = [models.tokens(), models.tokens(4, 16)]
    case = torch_case(lambda model, tokens: model(tokens), Resizing(change, attention), batches)
    with warnings.catch_warnings(record=True, action="always") as caught:
        case.assert_trains(pool, STRATEGIES[name])
    is_even = name == "runs of tokens" and change != "a slice"
    is_warned_of = any("sliced or lengthened" in str(each.message) for each in caught)
    assert is_warned_of == (attention == "fused" and not is_even)


@pytest.mark.parametrize("queries", [1, 8], ids=["padding", "square"])
@pytest.mark.parametrize(
    "strategy",
    [*(on(2, shard_context(ALL, 2, each)) for each in ATTENTIONS), split([3, 5], axis=1)],
    ids=[*ATTENTIONS, "runs"],
)
def test_attention_with_both_a_mask_and_is_causal_keeps_both(pool, strategy, queries):
    def loss(model, tokens):
        x = model(tokens).unflatten(-1, (2, 4)).transpose(1, 2)
        is_real = (tokens % 3 > 0) | (torch.arange(8) == 0)
        mask = is_real[:, None, None].expand(-1, 1, queries, 8)
        mixed = functional.scaled_dot_product_attention(x, 2 * x, x + 1, mask, is_causal=True)
        return mixed.square().mean()

    torch_case(loss, nn.Embedding(32, 8), [models.tokens()]).assert_trains(pool, strategy)
