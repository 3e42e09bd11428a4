"""Models from transformers that assert, index with masks, rewrite buffers or draw at random."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.models.wav2vec2 import modeling_wav2vec2

import piper
from piper import chain, place, replicate, split, where
from piper.errors import BatchError, CaptureError
from piper.frontends.pytorch.capture.spec_augment import random_spans
from support.plain import piper_outcome, plain_outcome, sgd

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
SPEECH = SMALL | {
    "num_hidden_layers": 2,
    "conv_dim": (8, 8),
    "conv_stride": (4, 4),
    "conv_kernel": (8, 8),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
    "ctc_loss_reduction": "mean",
    **dict.fromkeys(("hidden_dropout", "activation_dropout", "attention_dropout"), 0.0),
    "final_dropout": 0.0,
}
PIECES = chain(place(where(), on=[0, 1]), replicate(where()), split(2))


def own_loss(model, batch):
    return model(**batch).loss


def capture(model, batch, loss=own_loss, **options):
    return piper.capture(loss, model, batch, optimizer=sgd(model), **options)


def train(pool, model, batches, strategy=PIECES, loss=own_loss):
    """These models compute some steps in float32, whatever their weights are."""
    wanted = plain_outcome(loss, model, batches, sgd)
    run = pool.launch(piper.compile(capture(model, batches[0], loss), strategy))
    got = piper_outcome(run, batches)
    for outcome in (got, wanted):  # what is 0 in theory is all rounding
        outcome.gradients = {n: g for n, g in outcome.gradients.items() if "k_proj.bias" not in n}
        outcome.weights = {n: w for n, w in outcome.weights.items() if "k_proj.bias" not in n}
    got.assert_equals(wanted, 1e-5)
    return run


def tokens(length, rows=4):
    ids = torch.randint(3, 32, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def speech():
    labels = torch.randint(1, 32, (4, 5))
    labels[1, 2:], labels[2, 1] = -100, -100
    heard = torch.arange(600) < torch.tensor([[600], [400], [500], [600]])
    return {"input_values": torch.randn(4, 600), "attention_mask": heard.long(), "labels": labels}


def phi3(**rope):
    config = transformers.Phi3Config(
        **SMALL,
        num_hidden_layers=1,
        vocab_size=32,
        pad_token_id=0,
        eos_token_id=2,
        max_position_embeddings=32,
        original_max_position_embeddings=8,
        rope_parameters={"rope_theta": 100.0, **rope},
        initializer_range=0.5,
    )
    return transformers.Phi3ForCausalLM(config).double()


LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}


@pytest.mark.filterwarnings("error::UserWarning")
def test_longrope_takes_its_factors_by_each_batchs_length(pool):
    run = train(pool, phi3(**LONGROPE), [tokens(length) for length in (8, 9, 6, 12)])
    model = phi3(**LONGROPE)
    own_loss(model, tokens(12))
    name = "model.rotary_emb.inv_freq"
    torch.testing.assert_close(run.buffers()[name], model.get_buffer(name))


@pytest.mark.filterwarnings("error::UserWarning")
def test_longrope_goes_by_the_greatest_position_in_the_whole_batch(pool):
    def batch(start):
        positions = torch.arange(6) + torch.tensor([[0], [0], [0], [start]])
        return tokens(6) | {"position_ids": positions}

    train(pool, phi3(**LONGROPE), [batch(5), batch(1)])


def test_a_statistic_that_passes_through_a_buffer_is_not_taken_for_batch_norms():
    def loss(model, x):
        hidden = model(x)
        model.scale.copy_(hidden.detach().abs().mean())
        return (hidden / model.scale).square().mean()

    model = nn.Linear(2, 2)
    model.register_buffer("scale", torch.ones(()))
    with pytest.raises(BatchError, match="a number pooled over the batch"):
        piper.compile(capture(model, torch.randn(4, 2), loss), split(2))


def test_ctc_with_padded_audio_and_labels(pool):
    config = transformers.Wav2Vec2Config(**SPEECH, layerdrop=0.0, apply_spec_augment=False)
    batches = [speech(), speech()]
    run = train(pool, transformers.Wav2Vec2ForCTC(config), batches)
    with pytest.raises(BatchError, match=r"modeling_wav2vec2.py:\d+(.|\n)*labels.max\(\)"):
        run.step(batches[0] | {"labels": torch.full((4, 5), 32)})


def test_layer_drop_and_spec_augment_draw_anew_at_each_step(pool):
    model = transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SPEECH, layerdrop=0.5))
    batch, optimizer = speech(), torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(UserWarning, match="LayerDrop at modeling_wav2vec2.py.*layerdrop=0"):
        graph = piper.capture(
            own_loss, model, batch, optimizer=optimizer, tags={"LAYER": "**.encoder.layers.*"}
        )
    run = pool.launch(piper.compile(graph, piper.recipe(pp=2, over="LAYER", microbatches=2)))
    assert len({run.step(batch).loss for _ in range(4)}) == 4
    assert run.gradients(batch)["wav2vec2.masked_spec_embed"].any()


class Dropping(nn.Module):
    def __init__(self, rescales=False):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.last, self.layerdrop, self.rescales = nn.Linear(2, 2), 0.25, rescales

    def forward(self, x, kept=None):
        for number, layer in enumerate(self.layers):
            if kept[number] if kept else torch.rand([]) > self.layerdrop:
                x = layer(x) * 2 if self.rescales else layer(x)
        return self.last(x).square().mean()


def test_each_layer_is_dropped_as_often_as_its_probability_says(pool):
    model, x = Dropping().double(), torch.randn(4, 2, dtype=torch.float64)
    with pytest.warns(UserWarning, match="LayerDrop"):
        graph = piper.capture(
            Dropping.__call__, model, x, optimizer=torch.optim.SGD(model.parameters(), lr=0)
        )
    run = pool.launch(piper.compile(graph))
    losses = [run.step(x).loss for _ in range(160)]
    patterns = [(True, True), (True, False), (False, True), (False, False)]
    counts = [losses.count(pytest.approx(model(x, kept).item(), rel=1e-9)) for kept in patterns]
    assert sum(counts) == 160 and counts == pytest.approx([90, 30, 30, 10], abs=18) and min(counts)


def test_a_random_branch_that_does_more_than_skip_a_layer_is_refused():
    with pytest.raises(CaptureError, match=r"random number at test_.*\nSet layerdrop=0.0 in the"):
        capture(Dropping(rescales=True), torch.randn(4, 2), Dropping.__call__)


def test_a_layer_drop_from_numpy_is_refused_with_the_setting_to_change():
    config = transformers.Wav2Vec2Config(
        **SPEECH, add_adapter=True, num_adapter_layers=1, apply_spec_augment=False
    )
    with pytest.raises(CaptureError, match=r"Set layerdrop=0.0 in the config"):
        capture(transformers.Wav2Vec2ForCTC(config), speech())


@pytest.mark.parametrize("min_masks", [0, 2])
def test_spans_are_distributed_as_transformers_own(min_masks):
    heard = (torch.arange(20) < torch.tensor([[20], [13], [4], [2]])).long()
    arguments = (4, 20), 0.4, 3, heard, min_masks
    np.random.seed(0)
    own = np.stack([modeling_wav2vec2._compute_mask_indices(*arguments) for _ in range(1500)])
    ours = torch.stack([random_spans(*arguments) for _ in range(1500)]).numpy()
    np.testing.assert_allclose(ours.mean(0), own.mean(0), atol=0.07)
    np.testing.assert_allclose(ours.sum(2).mean(0), own.sum(2).mean(0), atol=0.2)
    assert (ours.any(0) == own.any(0)).all()


def test_a_classifier_takes_the_last_end_of_sequence_token(pool):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=32, dropout_rate=0, decoder_start_token_id=0)
    ids = tokens(6)["input_ids"]
    ids[torch.arange(4), torch.tensor([5, 2, 3, 5])] = config.eos_token_id
    batch = {"input_ids": ids, "labels": torch.tensor([0, 1, 1, 0])}
    train(pool, transformers.T5ForSequenceClassification(config).double(), [batch])


def llama(**options):
    config = transformers.LlamaConfig(**SMALL, num_hidden_layers=1, vocab_size=32, **options)
    return transformers.LlamaForCausalLM(config).double()


DYNAMIC = {
    "max_position_embeddings": 8,
    "rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0},
    "initializer_range": 0.5,
}


def test_dynamic_rope_within_its_length_and_beyond(pool):
    run = train(pool, llama(**DYNAMIC).float(), [tokens(6), tokens(8)])
    with pytest.raises(BatchError, match="another path"):
        run.step(tokens(10))
    with pytest.warns(UserWarning, match="keeps model.rotary_emb.max_seq_len_cached from call"):
        run = train(pool, llama(**DYNAMIC).float(), [tokens(10), tokens(12)])
    with pytest.raises(BatchError, match="another path"):
        run.step(tokens(6))


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_mask_that_transformers_builds_under_vmap(pool):
    def loss(model, batch):
        groups, embedded = batch["groups"], model.model.embed_tokens(batch["input_ids"])
        mask = transformers.masking_utils.create_causal_mask(
            config=model.config,
            inputs_embeds=embedded,
            attention_mask=batch["attention_mask"],
            past_key_values=None,
            or_mask_function=lambda row, head, query, key: groups[row, query] == groups[row, key],
        )
        return model(inputs_embeds=embedded, attention_mask=mask, labels=batch["labels"]).loss

    batch = tokens(6) | {"groups": torch.randint(3, (4, 6)), "attention_mask": torch.ones(4, 6)}
    batch["attention_mask"][1, 4:] = 0
    train(pool, llama(), [batch], loss=loss)


def test_flex_attention_is_refused_by_name():
    with pytest.raises(CaptureError, match=r'flex_attention(.|\n)*attn_implementation="sdpa"'):
        capture(llama(attn_implementation="flex_attention").float(), tokens(8))


def test_an_error_in_a_helper_of_a_library_names_the_models_own_line():
    batch = tokens(6) | {"labels": torch.zeros(4, 3, dtype=torch.int64)}
    with pytest.raises(CaptureError, match=r"loss_utils.py:\d+, called from modeling_llama.py:\d+"):
        capture(llama(), batch)


def test_a_line_of_a_generic_head_is_its_own():
    model = transformers.LlamaForSequenceClassification(llama().config)
    with pytest.raises(CaptureError, match=r"at modeling_layers.py:\d+: .*padding token"):
        capture(model, tokens(6) | {"labels": torch.zeros(4, dtype=torch.int64)})


@pytest.mark.parametrize("axes", [{"tp": 2}, {"cp": 2}], ids=["tp", "cp"])
def test_a_loss_on_picked_tokens_passes_through_cuts(pool, axes):
    def loss(model, batch):
        assert (batch["input_ids"] < 32).all()
        mask, embedded = batch["labels"] % 3 > 0, model.model.embed_tokens(batch["input_ids"])
        embedded[~mask] = model.model.norm.weight
        logits = model(inputs_embeds=embedded, use_cache=False).logits
        return nn.functional.cross_entropy(logits[mask], batch["labels"][mask])

    train(pool, llama(), [tokens(8)], piper.recipe(**axes, microbatches=2), loss)


@pytest.mark.parametrize(
    "axes", [{"cp": 2}, {"tp": 2, "sequence_parallel": True}], ids=["cp", "tp"]
)
def test_devices_that_share_a_microbatch_drop_the_same_layers(pool, axes):
    sizes = {"hidden_size": 16, "ffn_dim": 16, "word_embed_proj_dim": 16, "num_attention_heads": 2}
    config = transformers.OPTConfig(
        **sizes, num_hidden_layers=1, vocab_size=32, dropout=0.0, layerdrop=0.5, init_std=0.5
    )
    model, batch = transformers.OPTForCausalLM(config), tokens(8)
    plain = {round(own_loss(model, batch).item(), 3) for _ in range(20)}
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with pytest.warns(UserWarning, match="LayerDrop"):
        graph = piper.capture(own_loss, model, batch, optimizer=optimizer)
    run = pool.launch(piper.compile(graph, piper.recipe(**axes)))
    losses = {run.step(batch).loss for _ in range(16)}
    assert sorted(losses) == pytest.approx(sorted(plain), abs=1e-3)
