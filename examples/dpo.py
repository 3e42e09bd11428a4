"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290) of SmolLM2-135M-Instruct.

The frozen reference is the first stage of a pipeline, and the policy the other two. Both are built on
`meta`. Sentences are preferred to their own words in a random order. Needs the extra `transformers`,
and downloads 270 MB on first use.

    python examples/dpo.py [--steps 10] [--plain] [--share-gpus]
"""

import argparse
import random
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import piper

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--share-gpus", action="store_true", help="for a machine with fewer than three")
parser.add_argument("--plain", action="store_true", help="then run a plain loop, and compare")
arguments = parser.parse_args()

NAME, BETA = "HuggingFaceTB/SmolLM2-135M-Instruct", 0.1
tokenizer = AutoTokenizer.from_pretrained(NAME)
sentences = [each.split() for each in topics["specialnames"].split(". ")]
sentences = [words for words in sentences if 8 <= len(words) <= 16]


def encode(texts):
    options = {"padding": "max_length", "truncation": True, "max_length": 24}
    return dict(tokenizer(list(map(" ".join, texts)), return_tensors="pt", **options))


def batch_for(step):
    """A row is a pair, so that microbatches keep the two together."""
    generator = random.Random(step)
    chosen = generator.sample(sentences, 4)
    rejected = [generator.sample(words, len(words)) for words in chosen]
    return {"chosen": encode(chosen), "rejected": encode(rejected)}


def preference(model, batch):
    """For each pair: how much likelier the model finds the chosen text, as a logarithm."""
    chosen, rejected = batch["chosen"], batch["rejected"]
    ids, mask = (torch.cat([chosen[key], rejected[key]]) for key in ("input_ids", "attention_mask"))
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1]
    likelihoods = logits.log_softmax(-1).gather(-1, ids[:, 1:, None]).squeeze(-1)
    of_chosen, of_rejected = (likelihoods * mask[:, 1:]).sum(-1).chunk(2)
    return of_chosen - of_rejected


def loss(models, batch):
    with torch.no_grad():
        baseline = preference(models["reference"], batch)
    margins = BETA * (preference(models["policy"], batch) - baseline)
    return -F.logsigmoid(margins).mean(), {"margin": margins.mean()}


def with_reference(make):
    models = torch.nn.ModuleDict({"reference": make().requires_grad_(False), "policy": make()})
    return models, torch.optim.AdamW(models["policy"].parameters(), lr=1e-6)


with torch.device("meta"):
    config = AutoConfig.from_pretrained(NAME)
    models, optimizer = with_reference(
        lambda: AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    )
graph = piper.capture(
    loss, models, batch_for(0), optimizer=optimizer, tags={"LAYER": "**.layers.*"}
)
strategy = piper.recipe(pp=3, microbatches=2, over="LAYER", stage_sizes=[30, 15, 15])

losses = []
with piper.launch(
    piper.compile(graph, strategy), weights=NAME, share_gpus=arguments.share_gpus
) as run:
    for result in run.steps(map(batch_for, range(arguments.steps))):
        print(f"step {len(losses):>2}  loss {result.loss:.4f}  margin {result.aux['margin']:.3f}")
        losses.append(result.loss)

if arguments.plain:
    models, optimizer = with_reference(
        lambda: AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    )
    for step in range(arguments.steps):
        optimizer.zero_grad()
        value, _ = loss(models, batch_for(step))
        value.backward()
        optimizer.step()
        off = abs(losses[step] / value.item() - 1)
        print(f"step {step:>2}  plain loss {value.item():.4f}  relative difference {off:.1e}")
