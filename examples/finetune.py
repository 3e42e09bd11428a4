"""Fine-tunes the unmodified SmolLM2-135M-Instruct on 2 stages x 2 replicas, with ZeRO-3.

The text is padded to a length that changes from step to step, and the embedding and the head are one
tied weight, which so lives on both stages. The model is built on `meta`, so each worker reads only its
own shards. Needs the extra `transformers`, and downloads 270 MB on first use.

    python examples/finetune.py [--steps 20] [--plain] [--checkpoint FOLDER] [--export FOLDER]
    python examples/finetune.py --bfloat16 --share-gpus      # all four devices on one GPU
    torchrun --nproc-per-node 4 --max-restarts 3 examples/finetune.py --checkpoint FOLDER
"""

import argparse
import random
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import piper

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--bfloat16", action="store_true", help="compute in it, with float32 weights")
parser.add_argument("--share-gpus", action="store_true", help="for a machine with fewer than four")
parser.add_argument("--plain", action="store_true", help="then run a plain loop, and compare")
parser.add_argument("--checkpoint", type=Path, help="a folder to save to, and to resume from")
parser.add_argument("--export", help="a folder for the trained model")
arguments = parser.parse_args()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
tokenizer = AutoTokenizer.from_pretrained(NAME)
paragraphs = [" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")]
paragraphs = [each for each in dict.fromkeys(paragraphs) if 40 < len(each) < 200]
held_out, paragraphs = paragraphs[:16], paragraphs[16:]


def encode(texts):
    # Each new length is traced once, so a few lengths are better than all.
    batch = dict(tokenizer(texts, padding=True, pad_to_multiple_of=16, return_tensors="pt"))
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def batch_for(step):
    return encode(random.Random(step).sample(paragraphs, 8))


def loss(model, batch):
    return model(**batch, use_cache=False).loss


def optimize(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)


with torch.device("meta"):
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(NAME), dtype=torch.float32)
optimizer, scheduler = optimize(model)
graph = piper.capture(
    loss,
    model,
    batch_for(0),
    optimizer=optimizer,
    tags={"LAYER": "model.layers.*"},
    clip_norm=1.0,
    compute_dtype="bfloat16" if arguments.bfloat16 else None,
)
plan = piper.compile(graph, piper.recipe(pp=2, dp=2, zero=3, microbatches=2, over="LAYER"))

losses = {}
with piper.launch(plan, weights=NAME, share_gpus=arguments.share_gpus) as run:
    say = print if run.rank == 0 else lambda text: None
    say(run)
    if arguments.checkpoint and arguments.checkpoint.exists():
        scheduler.load_state_dict(run.load(arguments.checkpoint))
    say(f"held-out loss {run.evaluate(encode(held_out)).loss:.3f}")
    for step in range(run.step_count, arguments.steps):
        batch = batch_for(step)
        result = run.step(batch)
        scheduler.step()
        losses[step], length = result.loss, batch["labels"].shape[1]
        say(f"step {step:>2}  length {length}  loss {result.loss:.4f}  norm {result.grad_norm:.2f}")
        if arguments.checkpoint and run.step_count % 5 == 0:
            run.save(arguments.checkpoint, extra=scheduler.state_dict())
    say(f"held-out loss {run.evaluate(encode(held_out)).loss:.3f}")
    if arguments.export:
        run.export(arguments.export)

if arguments.plain and run.rank == 0:
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).train().to(run.device)
    optimizer, scheduler = optimize(model)
    for step in range(arguments.steps):
        optimizer.zero_grad()
        batch = {name: each.to(run.device) for name, each in batch_for(step).items()}
        with torch.autocast(run.device, torch.bfloat16, enabled=arguments.bfloat16):
            value = loss(model, batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step in losses:
            off = abs(losses[step] / value.item() - 1)
            print(f"step {step:>2}  plain loss {value.item():.4f}  relative difference {off:.1e}")
