"""Models that no process holds: an 8B Llama on `meta` is compiled, and a smaller one is started."""

import argparse
import resource
import tempfile
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import piper
from piper.util import printing


def peak(worker=None):
    """Resident bytes at most, mapped files included. `getrusage` would count a parent's too."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def plan_for(strategy, rows, length, **sizes):
    with torch.device("meta"):
        model = LlamaForCausalLM(LlamaConfig(**sizes))
    tokens = torch.zeros(rows, length, dtype=torch.long)
    graph = piper.capture(
        lambda model, batch: model(**batch, use_cache=False).loss,
        model,
        {"input_ids": tokens, "labels": tokens},
        optimizer=torch.optim.AdamW(model.parameters()),
        tags={"LAYER": "model.layers.*"},
    )
    return piper.compile(graph, strategy), sum(each.numel() for each in model.parameters())


def compile_8b():
    start = time.perf_counter()
    plan, count = plan_for(
        piper.recipe(pp=4, dp=8, zero=3, microbatches=8, over="LAYER"), 64, 4096,
        vocab_size=128_256, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32,
        num_attention_heads=32, num_key_value_heads=8, max_position_embeddings=8192,
    )  # fmt: skip
    piper.simulate(plan, piper.costs.Fixed(1, 1, 1))
    seconds, cpu = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_utime
    print(f"{count / 1e9:.2f}B parameters captured, compiled and simulated in {seconds:.1f} s")
    print(f"with imports, {cpu:.1f} s of CPU time and {printing.size(peak())} at most")


def start():
    plan, count = plan_for(
        piper.recipe(pp=2, dp=2, zero=3, over="LAYER"), 2, 8,
        vocab_size=8192, hidden_size=2048, intermediate_size=5632, num_hidden_layers=12,
        num_attention_heads=16,
    )  # fmt: skip
    print(f"{printing.size(4 * count)} of weights; the driver starts from {printing.size(peak())}")
    with tempfile.TemporaryDirectory() as folder:
        for what, weights in (("initialised", None), ("read", folder)):
            began = time.perf_counter()
            with piper.launch(plan, "cpu", weights=weights) as run:
                seconds, workers = time.perf_counter() - began, run._workers.visit(peak)
                print(
                    f"{what} in {seconds:.0f} s: at most {printing.size(max(workers.values()))} in a "
                    f"worker, and {printing.size(peak())} in the driver"
                )
                run.export(folder)
        print(f"exported: at most {printing.size(peak())} in the driver")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("what", choices=["compile", "start"])
{"compile": compile_8b, "start": start}[parser.parse_args().what]()
