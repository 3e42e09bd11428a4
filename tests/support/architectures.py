"""Tiny unmodified models of transformers, by their `model_type`, each with a batch of four rows."""

import functools
from dataclasses import dataclass, field

import torch
import transformers

from support import vision_language

ROWS, LENGTH, VOCABULARY = 4, 8, 32

SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 32,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1,
    "moe_intermediate_size": 16, "num_experts": 4, "num_local_experts": 4, "n_routed_experts": 4,
    "num_experts_per_tok": 2, "sliding_window": 4, "image_size": 16, "patch_size": 4,
    "encoder_layers": 2, "decoder_layers": 2, "encoder_attention_heads": 4, "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48, "decoder_ffn_dim": 48,
}  # fmt: skip
"""Each is set in the configurations that have it."""


def text():
    """Padded on the right."""
    ids = torch.randint(3, VOCABULARY, (ROWS, LENGTH))
    mask = torch.arange(LENGTH) < torch.tensor([[8], [6], [8], [7]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def targets():
    return torch.randint(3, VOCABULARY, (ROWS, 4))


def translations():
    return text() | {"labels": targets()}


def images():
    pixels = torch.randn(ROWS, 3, 16, 16, dtype=torch.float64)
    return {"pixel_values": pixels, "labels": torch.arange(ROWS) % 2}


def spectrograms():
    return {"input_features": torch.randn(ROWS, 8, 16, dtype=torch.float64), "labels": targets()}


def waveforms():
    return {"input_values": torch.randn(ROWS, 200, dtype=torch.float64), "labels": targets()}


TASKS = {
    "CausalLM": text,
    "MaskedLM": text,
    "Seq2SeqLM": translations,
    "ImageClassification": images,
    "SpeechSeq2Seq": spectrograms,
    "CTC": waveforms,
}


@dataclass(frozen=True)
class Architecture:
    model_type: str
    task: str = "CausalLM"
    settings: dict = field(default_factory=dict)

    def config(self):
        default = transformers.AutoConfig.for_model(self.model_type)
        known = {*default.to_dict(), *default.attribute_map}
        rates = {
            name: 0.0
            for name, value in default.to_dict().items()
            if ("drop" in name and isinstance(value, float)) or name == "mask_time_prob"
        }
        sizes = {name: size for name, size in SIZES.items() if name in known}
        return transformers.AutoConfig.for_model(self.model_type, **sizes | rates | self.settings)

    def __call__(self):
        """The loss, the model in float64, a batch and the tags."""
        auto = getattr(transformers, f"AutoModelFor{self.task}")
        model = auto.from_config(self.config(), experts_implementation="eager")  # it takes float64
        options = {"use_cache": False} if "use_cache" in model.config.to_dict() else {}
        loss = functools.partial(loss_of, **options)
        return loss, perturbed(model.double().train()), TASKS[self.task](), tags_for(model)


def loss_of(model, batch, **options):
    return model(**batch, **options).loss


def perturbed(model):
    """Biases of zero and scales of one would hide a part that is taken from the wrong place."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def tags_for(model):
    """The members of each outermost list of modules are the layers."""
    lists = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) > 1
    ]
    return {
        "LAYER": [
            f"{name}.*" for name in lists if not name.startswith(tuple(f"{x}." for x in lists))
        ]
    }


def _with_images(subject):
    """Its rows have 2, 0, 1 and 1 images."""
    return vision_language.loss, perturbed(subject.model()), subject.batch(), subject.tags


def _of(task, plain, **with_settings):
    settings = {name: {} for name in plain.split()} | with_settings
    return {name: Architecture(name, task, own) for name, own in sorted(settings.items())}


_LATENT = {
    "kv_lora_rank": 8, "q_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 8,
    "head_dim": 4, "num_key_value_heads": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1,
}  # fmt: skip
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4,
    "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4,
    "shared_expert_intermediate_size": 16,
}  # fmt: skip

FAMILIES = {
    "Decoders": _of(
        "CausalLM",
        "bloom cohere gemma2 glm4 gpt2 gpt_neox granite llama mistral olmo olmo2 persimmon phi phi3 "
        "qwen2 qwen3 smollm3 stablelm starcoder2",
        codegen={"rotary_dim": 4},
        falcon={"multi_query": True},
        gemma={"num_key_value_heads": 1},
        gemma3_text={"num_key_value_heads": 1, "layer_types": ["sliding_attention", "full_attention"]},
        gpt_bigcode={"multi_query": True},
        gpt_neo={"attention_types": [[["global", "local"], 1]], "window_size": 4},
        gptj={"rotary_dim": 4},
        mpt={"max_seq_len": 32},
        opt={"ffn_dim": 48, "word_embed_proj_dim": 32},
    ),
    "Mixtures of experts": _of(
        "CausalLM",
        "gpt_oss granitemoe mixtral olmoe qwen3_moe",
        deepseek_v2=_LATENT,
        deepseek_v3=_LATENT,
        llama4_text={"intermediate_size_mlp": 48, "num_experts_per_tok": 1},
        qwen2_moe={"shared_expert_intermediate_size": 16},
    ),
    "Recurrent and hybrid": _of(
        "CausalLM",
        "",
        jamba={
            "attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4, "use_mamba_kernels": False,
        },
        lfm2={"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
        mamba={"state_size": 4},
        mamba2={"state_size": 4, "num_heads": 8, "n_groups": 2, "chunk_size": 4},
        qwen3_next=_GATED_DELTA,
    ),
    "Encoders": _of(
        "MaskedLM",
        "bert electra roberta",
        distilbert={"hidden_dim": 48},
        modernbert={"local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
        **{"deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}},
    ),
    "Encoder-decoders": _of(
        "Seq2SeqLM", "bart", t5={"d_ff": 48, "d_kv": 8, "decoder_start_token_id": 1}
    ),
    "Images and speech": _of(
        "ImageClassification",
        "dinov2 vit",
        convnext={"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
        swin={"embed_dim": 8, "depths": [2, 1], "num_attention_heads": [2, 2], "window_size": 2},
    )
    | _of(
        "SpeechSeq2Seq",
        "",
        whisper={"num_mel_bins": 8, "max_source_positions": 8, "max_target_positions": 8}
    )
    | _of(
        "CTC",
        "",
        wav2vec2={
            "conv_dim": (8, 8), "conv_stride": (4, 4), "conv_kernel": (8, 8),
            "num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2,
            "ctc_loss_reduction": "mean",
        },
    ),
    "Vision and language": {
        name: functools.partial(_with_images, subject) for name, subject in vision_language.MODELS.items()
    },
}  # fmt: skip
ARCHITECTURES = {name: each for family in FAMILIES.values() for name, each in family.items()}
