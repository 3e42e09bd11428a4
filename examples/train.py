"""A whole training script: a small language model learns the Python reference, byte by byte.

It has a data loader, a learning-rate schedule, clipping, evaluation, logging and checkpoints. Started
again with the same folder, it goes on exactly where it stopped. docs/training-script.md explains it.

    python examples/train.py --out FOLDER
    torchrun --nproc-per-node 4 examples/train.py --dp 2 --zero 3 --out FOLDER
"""

import argparse
import itertools
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import piper

VOCABULARY, WIDTH, HEADS, LAYERS, SEQUENCE = 256, 64, 4, 4, 64
BATCH_SIZE, WARMUP_STEPS = 32, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.GELU(),
            nn.Linear(4 * WIDTH, WIDTH),
            nn.Dropout(0.1),
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.zeros(SEQUENCE, WIDTH))
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens) + self.positions))


def loss(model, tokens):
    logits, targets = model(tokens[:, :-1]), tokens[:, 1:]
    accuracy = (logits.argmax(-1) == targets).float().mean()
    return functional.cross_entropy(logits.flatten(0, 1), targets.flatten()), {"accuracy": accuracy}


def read_samples():
    """Returns the samples to train on, and one batch that is held out."""
    text = torch.tensor(list("\n".join(topics.values()).encode()))
    samples = text.unfold(0, SEQUENCE + 1, SEQUENCE)
    return samples[BATCH_SIZE:], samples[:BATCH_SIZE]


def shuffled_batches(size):
    """Yields the indices of every step's samples, epoch after epoch, the same in every run."""
    for epoch in itertools.count():
        order = torch.randperm(size, generator=torch.Generator().manual_seed(epoch))
        yield from order[: size - size % BATCH_SIZE].view(-1, BATCH_SIZE)


def make_loader(samples, run, last_step):
    """Loads this rank's part of the batches that the run has yet to train on."""
    remaining = itertools.islice(shuffled_batches(len(samples)), run.step_count, last_step)
    parts = (batch.tensor_split(run.data_ranks)[run.data_rank].tolist() for batch in remaining)
    return DataLoader(samples, batch_sampler=parts)


def make_optimizer(model, steps):
    def warmup_and_cosine(step):
        return min(1, (step + 1) / WARMUP_STEPS) * (1 + math.cos(math.pi * step / steps)) / 2

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, warmup_and_cosine)


def make_plan(model, optimizer, example, options):
    graph = piper.capture(
        loss,
        model,
        example,
        optimizer=optimizer,
        tags={"LAYER": "blocks.*"},
        clip_norm=1.0,
        compute_dtype="bfloat16" if options.bfloat16 else None,
    )
    strategy = piper.recipe(
        pp=options.pp, dp=options.dp, zero=options.zero, microbatches=4, over="LAYER"
    )
    return piper.compile(graph, strategy)


def log(run, message):
    if run.rank == 0:
        print(f"step {run.step_count:>3}  {message}", flush=True)


def train(options):
    torch.manual_seed(0)
    samples, held_out = read_samples()
    model = LanguageModel()
    optimizer, scheduler = make_optimizer(model, options.steps)
    plan = make_plan(model, optimizer, held_out, options)
    checkpoint = options.out / "checkpoint"
    last_step = min(options.steps, options.stop_at or options.steps)

    with piper.launch(plan, options.device, share_gpus=options.share_gpus) as run:
        if checkpoint.exists():
            scheduler.load_state_dict(run.load(checkpoint))
            log(run, "resumed")
        for result in run.steps(make_loader(samples, run, last_step), local=True):
            scheduler.step()
            if result.skipped:
                log(run, "skipped, as the gradients were not finite")
            if run.step_count % options.log_every == 0:
                log(run, f"loss {result.loss:.4f}  gradient norm {result.grad_norm:.4f}")
            if run.step_count % options.save_every == 0 or run.step_count == last_step:
                run.save(checkpoint, extra=scheduler.state_dict(), background=True)
                score = run.evaluate(held_out)
                log(run, f"held-out loss {score.loss:.4f}  accuracy {score.aux['accuracy']:.1%}")
        if run.step_count == options.steps:
            run.export(options.out / "weights")


def parse_options():
    parser = argparse.ArgumentParser(description="Trains a small language model with Piper.")
    parser.add_argument("--out", type=Path, required=True, help="for the checkpoint and weights")
    parser.add_argument("--steps", type=int, default=60, help="the length of the whole run")
    parser.add_argument("--stop-at", type=int, help="save and stop after this step")
    parser.add_argument("--log-every", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=30, help="and evaluate")
    parser.add_argument("--pp", type=int, default=2, help="pipeline stages")
    parser.add_argument("--dp", type=int, default=1, help="replicas of each stage")
    parser.add_argument("--zero", type=int, default=0, help="the ZeRO level, with --dp")
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    parser.add_argument("--share-gpus", action="store_true", help="with fewer GPUs than devices")
    parser.add_argument("--bfloat16", action="store_true", help="compute in it")
    return parser.parse_args()


if __name__ == "__main__":
    train(parse_options())
