"""What a sequence length costs the first time that it occurs, in a run of a model from transformers.

python benchmarks/new_lengths.py [--model NAME] [--layers N] [--lengths 50] [--jax] [--device cuda]

It takes a step on each of the lengths, and then steps on some of them again. The difference is the time
that goes into tracing. CPU seconds are those of this process and of its workers together.
"""

import argparse
import functools
import os
import time

import numpy as np
import psutil
import torch
import transformers
from rounds import DEVICE

import piper
from piper.frontends.shapes import Shape

REPEATED = 5
"""How many of the lengths are stepped on again, from the last. The run still has their kernels."""


def clocks():
    """The seconds of wall time, and of the CPU."""
    own = psutil.Process()
    times = (each.cpu_times() for each in (own, *own.children(recursive=True)))
    return np.array([time.perf_counter(), sum(each.user + each.system for each in times)])


def timed(function, *arguments):
    before = clocks()
    return function(*arguments), clocks() - before


def show(what, times):
    print(f"{times[0]:8.2f} {times[1]:8.2f}  {what}", flush=True)


def in_torch(config, rows):
    """A function that captures the model, and one that makes a batch. The weights are random."""
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)

    def batch(length):
        tokens = torch.randint(config.vocab_size, (rows, length))
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}

    def loss(model, batch):
        return model(**batch, use_cache=False).loss

    def capture(example):
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        return piper.capture(
            loss, model, example, optimizer=optimizer, tags={"LAYER": "*.layers.*"}
        )

    return capture, batch


def in_jax(config, rows):
    """As `in_torch`, for the built-in transformer at the same sizes."""
    import optax

    from piper.frontends.jax import transformer

    shape = Shape(
        vocabulary=config.vocab_size,
        width=config.hidden_size,
        heads=config.num_attention_heads,
        hidden=config.intermediate_size,
        layers=config.num_hidden_layers,
        kv_heads=config.num_key_value_heads,
    )
    model, loss = transformer.init(shape), functools.partial(transformer.loss, shape=shape)

    def batch(length):
        tokens = np.random.randint(config.vocab_size, size=(rows, length), dtype=np.int32)
        return {"tokens": tokens, "targets": tokens}

    return lambda example: piper.capture(loss, model, example, optimizer=optax.sgd(1e-4)), batch


def measure(model, layers, lengths, shortest, rows, jax, device):
    config = transformers.AutoConfig.from_pretrained(model)
    config.num_hidden_layers = layers or config.num_hidden_layers
    capture, batch = (in_jax if jax else in_torch)(config, rows)
    example, *batches = map(batch, range(shortest, shortest + lengths + 1))
    print(f"{model}: {config.num_hidden_layers} layers, {lengths} lengths from {shortest + 1} on")
    print("  wall s    CPU s")
    graph, times = timed(capture, example)
    show("capture", times)
    with piper.launch(piper.compile(graph), device) as run:
        show("the first step", timed(run.step, example)[1])
        new = np.stack([timed(run.step, each)[1] for each in batches])
        show(f"a step on each of {lengths} new lengths", new.sum(0))
        again = np.stack([timed(run.step, each)[1] for each in batches[-REPEATED:]])
    show("each of those, on average", new.mean(0))
    show(f"a step on one of the last {len(again)} lengths, the first time", new[-REPEATED:].mean(0))
    show("the same, the second time", again.mean(0))
    show("so a new length costs", new[-REPEATED:].mean(0) - again.mean(0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, help="by default the model's own")
    parser.add_argument("--lengths", type=int, default=50)
    parser.add_argument("--shortest", type=int, default=8, help="the example's length")
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--jax", action="store_true")
    parser.add_argument("--device", **DEVICE)
    os.environ["OMP_NUM_THREADS"] = "1"
    measure(**vars(parser.parse_args()))
