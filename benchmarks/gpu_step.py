"""One trainer's step time and peak memory on one GPU, in bfloat16 with AdamW and clipping.

    python benchmarks/gpu_step.py {plain,torch.compile,piper,compile_kernels} [--model olmoe-layer]

`llama` is transformers' Llama-3.2-1B, unmodified, and `olmoe-layer` has the shape of one layer of
OLMoE. A step is four microbatches of 2 x 2,048 tokens. On the null GPU it gives the time by count
(nullgpu/counts.py), launches and host waits instead of seconds. `--small` shrinks the model, for a
rehearsal.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # Piper need not be installed

from allocator import peak_of_step

import nullgpu
import piper
from piper.frontends.pytorch import transformer
from piper.frontends.shapes import Shape

TRAINERS = ("plain", "torch.compile", "piper", "compile_kernels")
MICROBATCHES, ROWS = 4, 8


@dataclass
class Workload:
    make_model: Callable[[], torch.nn.Module]
    loss: Callable[[Any, dict], torch.Tensor]
    batch: dict
    vocabulary: int
    layers: str
    """The path of the model's list of layers."""
    compile_loss: Callable[[Any], Callable]
    """Compiles what follows the layers, and returns the loss to call."""


def llama(small):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
    }
    if small:
        sizes = dict(zip(sizes, (96, 128, 64, 1), strict=True))
    config = LlamaConfig(
        **sizes,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=64,
        rms_norm_eps=1e-5,
        max_position_embeddings=131_072,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 500_000.0,
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        tie_word_embeddings=True,
    )

    def loss(model, batch):
        return model(**batch, use_cache=False).loss

    def compile_loss(model):
        model.model.norm.compile()
        model.loss_function = torch.compile(model.loss_function)
        return loss

    ids = torch.randint(config.vocab_size, (ROWS, 16 if small else 2048))
    batch = {"input_ids": ids, "labels": ids}
    return Workload(
        lambda: LlamaForCausalLM(config),
        loss,
        batch,
        config.vocab_size,
        "model.layers",
        compile_loss,
    )


def olmoe_layer(small):
    shape = Shape(1024, 2048, heads=16, hidden=1024, layers=1, sequence=2048, experts=64, chosen=8)
    if small:
        shape = replace(shape, vocabulary=96, width=128, heads=8, hidden=64, sequence=16)

    def compile_loss(model):
        model.norm.compile()
        cross_entropy = torch.compile(torch.nn.functional.cross_entropy)
        return lambda model, part: cross_entropy(
            model(part["tokens"]).flatten(0, 1), part["targets"].flatten()
        )

    text = torch.randint(shape.vocabulary, (ROWS, shape.sequence + 1))
    batch = {"tokens": text[:, :-1].contiguous(), "targets": text[:, 1:].contiguous()}
    return Workload(
        lambda: transformer.Transformer(shape),
        transformer.loss,
        batch,
        shape.vocabulary,
        "blocks",
        compile_loss,
    )


WORKLOADS = {"llama": llama, "olmoe-layer": olmoe_layer}


@dataclass
class Result:
    """What is known of one step. A figure that this machine cannot give is None."""

    seconds: float | None = None
    """Measured, so never on the null GPU."""
    peak_bytes: int | None = None
    figures: Any = None
    """The null GPU's `Figures`, with `seconds_by_count`, `launches` and `host_waits`."""
    work: dict | None = None
    """The count by kind of work, unless Triton launched kernels."""
    predicted_seconds: float | None = None
    """By `Roofline`, as is the next."""
    predicted_peak_bytes: int | None = None
    calibrated_seconds: float | None = None

    def __str__(self):
        """The table of the count, if there is one, and then one line."""
        lines, parts = [], []
        if self.work:
            from nullgpu.counts import KINDS

            lines += ["| Work | Operators | ms by count |", "|---|---|---|"]
            for kind, work in self.work.items():
                lines.append(f"| {KINDS[kind]} | {work.operators:,} | {work.seconds * 1e3:.1f} |")
            parts.append(f"{self.figures.seconds_by_count * 1e3:.0f} ms by count")
        elif self.figures:
            parts.append("no count, as Triton's kernels cannot be priced")
        else:
            parts.append(f"{self.seconds * 1e3:.0f} ms")
        if self.figures:
            parts += [
                f"{self.figures.launches:,} launches",
                f"{self.figures.host_waits} host waits",
            ]
        if self.peak_bytes:
            parts.append(f"peak {self.peak_bytes / 1e9:.1f} GB")
        if self.predicted_seconds:
            milliseconds, gigabytes = self.predicted_seconds * 1e3, self.predicted_peak_bytes / 1e9
            parts.append(f"Roofline predicts {milliseconds:.0f} ms and {gigabytes:.1f} GB")
        if self.calibrated_seconds:
            parts.append(f"calibrate predicts {self.calibrated_seconds * 1e3:.0f} ms")
        return "\n".join([*lines, ", ".join(parts)])


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def seconds_of(step):
    """The median of five steps, after two that warm up."""
    times = []
    for _ in range(7):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:])


def counted(figures, workload, model):
    from nullgpu import counts

    result = Result(peak_bytes=figures.peak_bytes, figures=figures)
    if figures.seconds_by_count is not None:
        shapes = [weight.shape for weight in model.parameters()]
        result.work = counts.by_kind(figures.operators, shapes, workload.vocabulary)
    return result


def measure_plain(workload, device, compiles):
    with torch.device(device):
        model = workload.make_model()
    optimizer, loss, losses = adamw(model), workload.loss, []
    if compiles:  # layer by layer and then the rest, as torchtitan does
        for layer in model.get_submodule(workload.layers):
            layer.compile()
        loss = workload.compile_loss(model)

    def passes():
        losses.clear()
        for rows in torch.arange(ROWS).chunk(MICROBATCHES):
            part = {
                k: each[rows].to(device, non_blocking=True) for k, each in workload.batch.items()
            }
            with torch.autocast(device, torch.bfloat16):
                value = loss(model, part) / MICROBATCHES
            value.backward()
            losses.append(value.detach())

    def update():
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return sum(losses).item()

    def step():
        passes()
        return update()

    if nullgpu.is_active():
        from nullgpu import figures

        step()
        return counted(figures.of_this_process(passes, update), workload, model)
    seconds = seconds_of(step)
    return Result(seconds, torch.cuda.max_memory_allocated() if device == "cuda" else None)


def measure_piper(workload, device, compiles):
    with torch.device("meta"):
        model, batch = workload.make_model(), workload.batch
    options = {"optimizer": adamw(model), "clip_norm": 1.0, "compute_dtype": "bfloat16"}
    tags = {"BLOCK": f"{workload.layers}.*"}
    graph = piper.capture(workload.loss, model, batch, tags=tags, **options)
    plan = piper.compile(graph, piper.recipe(microbatches=MICROBATCHES))
    with piper.launch(plan, device, compile_kernels=compiles) as run:
        if nullgpu.is_active():
            from nullgpu import figures

            run.step(batch)
            with figures.of_workers(run) as step:
                run.step(batch)
            result = counted(step[0], workload, model)
        else:
            result = Result(seconds_of(lambda: run.step(batch)))
            if device == "cuda":
                result.peak_bytes = peak_of_step(run, batch)[0]
            result.calibrated_seconds = piper.simulate(plan, run.calibrate(1)).step_time
    roofline = piper.simulate(plan, piper.costs.Roofline(piper.costs.Cluster.h100()))
    result.predicted_seconds = roofline.step_time
    result.predicted_peak_bytes = roofline.memory[0].peak
    return result


def measure(trainer, model="llama", device="cuda", small=False):
    """The `Result` of one of `TRAINERS` on one of `WORKLOADS`."""
    how = measure_plain if trainer in ("plain", "torch.compile") else measure_piper
    return how(WORKLOADS[model](small), device, compiles="compile" in trainer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("--model", choices=WORKLOADS, default="llama")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true")
    print(measure(**vars(parser.parse_args())))
