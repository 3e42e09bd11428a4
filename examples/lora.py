"""Trains LoRA adapters for SmolLM2-135M-Instruct on a pipeline of two stages, and loads them with PEFT.

The model is built on `meta`, so each worker reads only its own stage of the frozen base. Needs `peft`
and the extra `transformers`, and downloads 270 MB on first use.

    python examples/lora.py [--steps 10] [--plain] [--export FOLDER] [--share-gpus]
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import piper

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--share-gpus", action="store_true", help="for a machine with only one")
parser.add_argument("--plain", action="store_true", help="then run a plain loop, and compare")
parser.add_argument("--export", default="adapter", help="the folder for the trained adapter")
arguments = parser.parse_args()

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
text = " ".join(topics["specialnames"].split())
tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", verbose=False).input_ids[0]
held_out, *batches = tokens[: (arguments.steps + 1) * 4 * 32].view(-1, 4, 32)


def loss(model, ids):
    return model(input_ids=ids, labels=ids, use_cache=False).loss


def with_lora(base):
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"))
    return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)


with torch.device("meta"):
    config = AutoConfig.from_pretrained(NAME)
    model, optimizer = with_lora(AutoModelForCausalLM.from_config(config, dtype=torch.float32))
graph = piper.capture(loss, model, held_out, optimizer=optimizer, tags={"LAYER": "**.layers.*"})
plan = piper.compile(graph, piper.recipe(pp=2, microbatches=2, over="LAYER"))

with piper.launch(plan, weights=NAME, share_gpus=arguments.share_gpus) as run:
    # The plain loop has to start from the same random adapters.
    first = run.parameters() if arguments.plain else None
    print(f"held-out loss {run.evaluate(held_out).loss:.5f} of the base")
    losses = []
    for result in run.steps(batches):
        print(f"step {len(losses):>2}  loss {result.loss:.4f}")
        losses.append(result.loss)
    print(f"held-out loss {run.evaluate(held_out).loss:.5f} in Piper")
    run.export(arguments.export)

model = AutoPeftModelForCausalLM.from_pretrained(arguments.export, dtype=torch.float32)
print(f"held-out loss {loss(model, held_out):.5f} as PEFT loads it")

if arguments.plain:
    model, optimizer = with_lora(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32))
    model.load_state_dict(first, strict=False)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        value = loss(model, batch)
        value.backward()
        optimizer.step()
        off = abs(losses[step] / value.item() - 1)
        print(f"step {step:>2}  plain loss {value.item():.4f}  relative difference {off:.1e}")
