"""Trains DINOv2-small and DistilGPT2 together, on meshes of different sizes.

The encoder is small, so it has one device. The language model has three, as replicas with ZeRO-1.
The script draws coloured bars, and the model learns to describe them. Needs the extra `transformers`,
and downloads 440 MB on first use.

    python examples/vision_language.py [--steps 20] [--plain]
    python examples/vision_language.py --share-gpus      # all four devices on one GPU
"""

import argparse
import itertools
import random

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import piper
from piper import place, replicate, schedules, split, where

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--share-gpus", action="store_true", help="for a machine with fewer than four")
parser.add_argument("--plain", action="store_true", help="then run a plain loop, and compare")
arguments = parser.parse_args()

ENCODER, LANGUAGE_MODEL = "facebook/dinov2-small", "distilbert/distilgpt2"
COLOURS = {"red": (1, 0, 0), "green": (0, 1, 0), "blue": (0, 0, 1), "bright yellow": (1, 1, 0)}
PLACES = {"top": (slice(14), ...), "bottom": (slice(14, 28), ...), "left": (slice(28), slice(14))}
tokenizer = AutoTokenizer.from_pretrained(LANGUAGE_MODEL, pad_token="<|endoftext|>")


def batch_for(step):
    scenes = random.Random(step).sample(list(itertools.product(COLOURS, PLACES)), 6)
    images = torch.rand(6, 28, 28, 3, generator=torch.Generator().manual_seed(step)) / 4
    for image, (colour, side) in zip(images, scenes, strict=True):
        image[PLACES[side]] = torch.tensor(COLOURS[colour], dtype=image.dtype)
    captions = [f"A {colour} bar at the {side}." for colour, side in scenes]
    text = tokenizer(captions, padding="max_length", max_length=8, return_tensors="pt")
    labels = text["input_ids"].masked_fill(text["attention_mask"] == 0, -100)
    images = (images.permute(0, 3, 1, 2) - 0.45) / 0.225  # about as the encoder was trained
    return {"images": images, "tokens": text["input_ids"], "labels": labels}


class Captioner(torch.nn.Module):
    """The image's patches come before the caption's tokens."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = AutoModel.from_pretrained(ENCODER)
        self.language = AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL)
        widths = self.encoder.config.hidden_size, self.language.config.hidden_size
        self.projection = torch.nn.Linear(*widths)
        torch.nn.init.normal_(self.projection.weight, std=0.002)  # so patches are as small as words
        self.eval()  # with no dropout, the plain loop has the same curve

    def forward(self, batch):
        with piper.annotate("PP"):
            patches = self.projection(self.encoder(batch["images"]).last_hidden_state)
        with piper.annotate("PP"):
            words = self.language.get_input_embeddings()(batch["tokens"])
            labels = torch.nn.functional.pad(batch["labels"], (patches.shape[1], 0), value=-100)
            inputs = torch.cat([patches, words], dim=1)
            return self.language(inputs_embeds=inputs, labels=labels, use_cache=False).loss


def optimize(model):
    rates = {model.encoder: 1e-6, model.projection: 1e-4, model.language: 2e-5}
    groups = [{"params": part.parameters(), "lr": rate} for part, rate in rates.items()]
    return torch.optim.AdamW(groups, fused=True)


model = Captioner()
graph = piper.capture(
    lambda model, batch: model(batch),
    model,
    batch_for(0),
    optimizer=optimize(model),
    tags={"LAYER": ["encoder.encoder.layer.*", "language.transformer.h.*"]},
    clip_norm=1.0,
)
strategy = piper.chain(
    place(where(PP=0), [0]),
    place(where(PP=1), [1, 2, 3]),
    replicate(where(PP=1), zero=1),
    split(2),
    schedules.one_f_one_b(),
)

losses = []
with piper.launch(piper.compile(graph, strategy), share_gpus=arguments.share_gpus) as run:
    say = print if run.rank == 0 else lambda text: None
    say(run)
    for step, result in enumerate(run.steps(map(batch_for, range(arguments.steps)))):
        losses.append(result.loss)
        say(f"step {step:>2}  loss {result.loss:.4f}  norm {result.grad_norm:.2f}")

if arguments.plain and run.rank == 0:
    optimizer = optimize(model.to(run.device))  # the workers have trained copies
    for step, loss in enumerate(losses):
        optimizer.zero_grad()
        value = model({name: each.to(run.device) for name, each in batch_for(step).items()})
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        off = abs(loss / value.item() - 1)
        print(f"step {step:>2}  plain loss {value.item():.4f}  relative difference {off:.1e}")
