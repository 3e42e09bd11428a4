"""Tiny vision-language models from transformers, with batches whose rows have any number of images."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import transformers

IMAGE, VISION_START, IGNORED = 63, 62, -100
_SMALL = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
_TEXT = _SMALL | {"vocab_size": 64, "num_hidden_layers": 2, "num_key_value_heads": 2}
_TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_VISION = _SMALL | {"image_size": 8, "patch_size": 4, "num_hidden_layers": 1}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
_GRIDS = ((1, 4, 4), (1, 2, 4), (1, 2, 2), (1, 4, 2), (1, 2, 6))
_SIZES = ((8, 16), (16, 8), (8, 8))
"""Of LLaVA-NeXT's images, which are cut into 2, 2 and 1 tiles beside the whole."""


def loss(model, batch):
    return model(**batch, use_cache=False).loss


def _text(images, tokens_of, length):
    """Right-padded rows, with a run of `tokens_of(number)` placeholders for each of their images."""
    ids, number = torch.randint(3, 60, (len(images), length)), 0
    for row, count in zip(ids, images, strict=True):
        start = 1
        for _ in range(count):
            end = start + 1 + tokens_of(number)
            row[start], row[start + 1 : end] = VISION_START, IMAGE
            start, number = end, number + 1
        assert start + 3 < length
    mask = (torch.arange(length) < length - torch.arange(len(images))[:, None] % 3).long()
    ids = ids * mask
    labels = ids.masked_fill((ids == IMAGE) | (mask == 0), IGNORED)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _square_images(images, length=16):
    return _text(images, lambda _: 4, length) | {"pixel_values": torch.randn(sum(images), 3, 8, 8)}


def _with_token_types(images, length=16):
    batch = _square_images(images, length)
    return batch | {"token_type_ids": (batch["input_ids"] == IMAGE).long()}


def _with_prefix(images, length=16):
    batch = _square_images(images, length)
    return batch | {"token_type_ids": (torch.arange(length) > 11).long().repeat(len(images), 1)}


def _patches(images, length=16):
    grids = torch.tensor([_GRIDS[number % len(_GRIDS)] for number in range(sum(images))]).view(
        -1, 3
    )
    patches = grids.prod(1)
    batch = _text(images, lambda number: int(patches[number]) // 4, length)
    return batch | {
        "pixel_values": torch.randn(int(patches.sum()), 96),
        "image_grid_thw": grids,
        "mm_token_type_ids": (batch["input_ids"] == IMAGE).int(),
    }


def _tiles(images, length=40):
    sizes = [_SIZES[number % len(_SIZES)] for number in range(sum(images))]

    def tokens_of(number):
        height, width = (side // 4 for side in sizes[number])
        return 4 + height * (width + 1)  # a newline ends each line of patches

    return _text(images, tokens_of, length) | {
        "pixel_values": torch.randn(len(sizes), 3, 3, 8, 8),
        "image_sizes": torch.tensor(sizes).view(-1, 2),
    }


def _llava():
    return transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**_TEXT),
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )


def _llava_next():
    return transformers.LlavaNextConfig(
        text_config=transformers.LlamaConfig(**_TEXT),
        vision_config=transformers.CLIPVisionConfig(**_VISION),
        image_token_index=IMAGE,
        vision_feature_layer=-1,
        image_grid_pinpoints=list(map(list, _SIZES)),
    )


def _qwen(config, text=(), **vision):
    return config(
        text_config=_TEXT | _TOKENS | {"rope_parameters": dict(_ROPE), **dict(text)},
        vision_config={"hidden_size": 16, "num_heads": 2, "patch_size": 4, **vision},
        image_token_id=IMAGE,
        video_token_id=61,
        vision_start_token_id=VISION_START,
    )


def _qwen2_vl():
    return _qwen(transformers.Qwen2VLConfig, depth=1, embed_dim=16)


def _qwen2_5_vl():
    windows = {"window_size": 8, "fullatt_block_indexes": [1]}
    sizes = {"intermediate_size": 16, "out_hidden_size": 16}
    return _qwen(transformers.Qwen2_5_VLConfig, depth=2, **windows, **sizes)


def _qwen3_vl():
    sizes = {"intermediate_size": 16, "out_hidden_size": 16, "num_position_embeddings": 16}
    return _qwen(
        transformers.Qwen3VLConfig, {"head_dim": 8}, depth=1, deepstack_visual_indexes=[0], **sizes
    )


def _gemma3():
    return transformers.Gemma3Config(
        text_config=_TEXT | {"head_dim": 8, "sliding_window": 8},
        vision_config=_VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
    )


def _paligemma():
    return transformers.PaliGemmaConfig(
        text_config=_TEXT | {"model_type": "gemma", "head_dim": 8},
        vision_config=_VISION | {"vision_use_head": False},
        image_token_index=IMAGE,
        projection_dim=16,
        hidden_size=16,
    )


@dataclass(frozen=True)
class VisionLanguage:
    config: Callable
    collate: Callable
    tags = {"LAYER": "model.language_model.layers.*"}  # noqa: RUF012

    def model(self, dtype=torch.float64):
        model = transformers.AutoModelForImageTextToText.from_config(self.config())
        for parameter in model.parameters():
            if not parameter.any():  # Gemma 3's projection starts so, and would hide the images
                torch.nn.init.normal_(parameter, std=0.1)
        return model.to(dtype).train()

    def batch(self, images=(2, 0, 1, 1), dtype=torch.float64, **options):
        """`images` says how many each row has."""
        batch = self.collate(images, **options)
        return batch | {"pixel_values": batch["pixel_values"].to(dtype)}


MODELS = {
    "llava": VisionLanguage(_llava, _square_images),
    "llava_next": VisionLanguage(_llava_next, _tiles),
    "qwen2_vl": VisionLanguage(_qwen2_vl, _patches),
    "qwen2_5_vl": VisionLanguage(_qwen2_5_vl, _patches),
    "qwen3_vl": VisionLanguage(_qwen3_vl, _patches),
    "gemma3": VisionLanguage(_gemma3, _with_token_types),
    "paligemma": VisionLanguage(_paligemma, _with_prefix),
}
