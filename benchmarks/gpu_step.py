"""One trainer's step time and peak memory on one GPU, in bfloat16 with AdamW and clipping.

    python benchmarks/gpu_step.py {plain,torch.compile,piper,compile_kernels} [--model olmoe-layer]

`llama` has the shape of Llama-3.2-1B, and `olmoe-layer` that of one layer of OLMoE. A step is four
microbatches of 2 x 2,048 tokens. On the null GPU it counts launches, host waits and bytes instead of
seconds. `--small` shrinks the model, for a rehearsal.
"""

import argparse
import statistics
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # Piper need not be installed

from allocator import peak_of_step

import nullgpu
import piper
from piper.frontends.pytorch import transformer
from piper.frontends.shapes import Shape

TRAINERS = ("plain", "torch.compile", "piper", "compile_kernels")
SHAPES = {
    "llama": Shape(128_256, 2048, heads=32, hidden=8192, layers=16, sequence=2048, kv_heads=8),
    "olmoe-layer": Shape(
        1024, 2048, heads=16, hidden=1024, layers=1, sequence=2048, experts=64, chosen=8
    ),
}
SMALL = {"vocabulary": 64, "width": 128, "heads": 8, "hidden": 64, "layers": 1, "sequence": 16}
MICROBATCHES, ROWS = 4, 8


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


def counted(figures):
    return (
        f"{figures.launches:,} launches, {figures.host_waits} host waits, "
        f"{figures.bytes_sent:,} bytes sent, peak {figures.peak_bytes / 1e9:.1f} GB"
    )


def measure_plain(shape, batch, device, compiles):
    with torch.device(device):
        model = transformer.Transformer(shape)
    optimizer, loss = adamw(model), transformer.loss
    if compiles:  # block by block and then the rest, as torchtitan does
        for block in model.blocks:
            block.compile()
        model.norm.compile()

        def loss(model, part):
            return cross_entropy(model(part["tokens"]).flatten(0, 1), part["targets"].flatten())

        cross_entropy = torch.compile(torch.nn.functional.cross_entropy)

    def step():
        optimizer.zero_grad()
        total = 0
        for rows in torch.arange(ROWS).chunk(MICROBATCHES):
            part = {name: each[rows].to(device, non_blocking=True) for name, each in batch.items()}
            with torch.autocast(device, torch.bfloat16):
                value = loss(model, part) / MICROBATCHES
            value.backward()
            total += value.detach()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return total.item()

    if nullgpu.is_active():
        from nullgpu import figures

        step()
        return counted(figures.of_this_process(step))
    report = f"{seconds_of(step) * 1e3:.0f} ms"
    if device == "cuda":
        report += f", peak {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    return report


def measure_piper(shape, batch, device, compiles):
    with torch.device("meta"):
        model = transformer.Transformer(shape)
    options = {"optimizer": adamw(model), "clip_norm": 1.0, "compute_dtype": "bfloat16"}
    graph = piper.capture(transformer.loss, model, batch, **options)
    plan = piper.compile(graph, piper.recipe(microbatches=MICROBATCHES))
    roofline = piper.simulate(plan, piper.costs.Roofline(piper.costs.Cluster.h100()))
    predicted = f"{roofline.step_time * 1e3:.0f} ms and {roofline.memory[0].peak / 1e9:.1f} GB"
    with piper.launch(plan, device, compile_kernels=compiles) as run:
        if nullgpu.is_active():
            from nullgpu import figures

            run.step(batch)
            with figures.of_workers(run) as step:
                run.step(batch)
            return f"{counted(step[0])}; Roofline predicts {predicted}"
        report = f"{seconds_of(lambda: run.step(batch)) * 1e3:.0f} ms"
        if device == "cuda":
            report += f", peak {peak_of_step(run, batch)[0] / 1e9:.1f} GB"
        calibrated = piper.simulate(plan, run.calibrate(1)).step_time
    return f"{report}; Roofline predicts {predicted}, and calibrate {calibrated * 1e3:.0f} ms"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trainer", choices=TRAINERS)
    parser.add_argument("--model", choices=SHAPES, default="llama")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    shape = replace(SHAPES[arguments.model], **(SMALL if arguments.small else {}))
    text = torch.randint(shape.vocabulary, (ROWS, shape.sequence + 1))
    batch = {"tokens": text[:, :-1].contiguous(), "targets": text[:, 1:].contiguous()}
    measure = measure_plain if arguments.trainer in ("plain", "torch.compile") else measure_piper
    print(measure(shape, batch, arguments.device, compiles="compile" in arguments.trainer))
