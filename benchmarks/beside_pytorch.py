"""Piper's speed, memory and launches on GPU workloads, and its overhead on CPUs, beside plain PyTorch.

    python benchmarks/beside_pytorch.py [llama compiled zero experts waits control cpus]

It needs a CUDA build of torch, such as that of `make test-cuda`. Where there is a GPU, Llama's times are
measured on it. All else about GPUs is counted on the null GPU, and is no measured time. Each part runs in
a process of its own.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))  # Piper need not be installed

import gpu_step
import swiglu_experts
from swiglu_experts import OLMOE, Mixture, in_turn

import piper
from piper import chain, recipe, where
from piper.frontends.shapes import Shape
from piper.strategies import bfloat16_reduce_scatter


def measured(*trainers):
    """Their results on Llama, one after another."""
    for trainer in trainers:
        yield gpu_step.measure(trainer)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def times(work, ours, theirs):
    """A row with both times and their ratio."""
    how = "measured" if ours.seconds else "by count"
    first, second = (each.seconds or each.figures.seconds_by_count for each in (ours, theirs))
    ratio = f"{first * 1e3:.0f} ms, or {first / second:.2f}"
    return f"{work}, {how}", ratio, f"{second * 1e3:.0f} ms"


def peaks(work, ours, theirs):
    return work, *(f"{each.peak_bytes / 1e9:.1f} GB" for each in (ours, theirs))


def llama():
    ours, theirs = measured("piper", "plain")
    yield times("Llama-3.2-1B with eager kernels: a step", ours, theirs)
    yield peaks("Its peak memory", ours, theirs)


def compiled():
    ours, theirs = measured("compile_kernels", "torch.compile")
    work = "With `compile_kernels`, beside `torch.compile`"
    if ours.seconds:
        yield times(f"{work}: a step", ours, theirs)
    else:
        launches = (f"{each.figures.launches:,}" for each in (ours, theirs))
        yield f"{work}: launches, as a time needs a real GPU", *launches
    yield peaks("Its peak memory", ours, theirs)


def zero():
    """From the sizes of the plan's collectives, which the null GPU's tests hold to NCCL's calls."""
    workload, replicas = gpu_step.llama(small=False), 8
    with torch.device("meta"):
        model = workload.make_model()
    options = {"optimizer": gpu_step.adamw(model), "compute_dtype": "bfloat16"}
    tags = {"LAYER": f"{workload.layers}.*"}
    graph = piper.capture(workload.loss, model, workload.batch, tags=tags, **options)
    sharded = recipe(dp=replicas, zero=3)
    plain, narrow = sharded(graph), chain(sharded, bfloat16_reduce_scatter())(graph)
    for part, module, sel in (
        ("Llama's layers", model.model.layers, where("LAYER")),
        ("all of it, with the tied embedding", model, where()),
    ):
        weights = sum(weight.numel() for weight in module.parameters())
        collectives = sel & (where(KIND="all_gather") | where(KIND="reduce_scatter"))
        first, second = (
            sum(node.nbytes for node in each.select(collectives)) / weights
            for each in (plain, narrow)
        )
        work = f"ZeRO-3's bytes for each weight and microbatch: {part}"
        yield work, f"{first:.1f}, and {second:.1f} reduced in bfloat16", ""


def step_figures(plan, batch):
    """The null GPU's figures of the second step, on the first device."""
    from nullgpu import figures

    with piper.launch(plan, "cuda") as run:
        run.step(batch)
        with figures.of_workers(run) as step:
            run.step(batch)
    return step[0]


def experts():
    """A microbatch's launches are those that a second one adds to a step."""
    from nullgpu import figures

    def launches(microbatches):
        with torch.device("meta"):
            model = Mixture(**OLMOE)
        graph, batch = swiglu_experts.captured(model, in_turn(4096 * microbatches))
        return step_figures(piper.compile(graph, recipe(microbatches=microbatches)), batch).launches

    with torch.device("cuda"):
        model = Mixture(**OLMOE)
    batch = {k: x.cuda() for k, x in swiglu_experts.batch_of(model, in_turn(4096)).items()}

    def plain_passes():
        with torch.autocast("cuda", torch.bfloat16):
            loss = swiglu_experts.loss(model, batch)
        loss.backward()

    plain_passes()
    theirs = figures.of_this_process(plain_passes).launches
    work = "An OLMoE layer's experts: launches for each microbatch"
    yield work, str(launches(2) - launches(1)), f"{theirs:,}, in a loop over the experts"
    results = (gpu_step.measure(trainer, "olmoe-layer") for trainer in ("piper", "plain"))
    whole = (f"{each.figures.launches // gpu_step.MICROBATCHES:,}" for each in results)
    yield "With its attention and router, an embedding, a head and the update", *whole


def waits():
    """JAX runs on the CPU here, under the null GPU's model of XLA's streams and memory."""
    import optax

    from nullgpu import xla_client
    from piper.frontends.jax import transformer as in_jax
    from piper.frontends.pytorch import transformer as in_torch

    text = torch.randint(32, (8, 8), dtype=torch.int32)
    for name, count, strategy in (
        ("under ZeRO-3", 0, recipe(dp=2, zero=3, microbatches=2)),
        ("with two layers of experts", 4, recipe(dp=2, ep=2, microbatches=2)),
    ):
        shape = Shape(32, 16, heads=2, hidden=24, layers=2, sequence=8, experts=count)
        batch = {"tokens": text.long(), "targets": text.long()}
        model = in_torch.Transformer(shape)
        graph = piper.capture(in_torch.loss, model, batch, optimizer=gpu_step.adamw(model))
        in_pytorch = step_figures(piper.compile(graph, strategy), batch).host_waits
        batch, loss = (
            dict.fromkeys(batch, text.numpy()),
            functools.partial(in_jax.loss, shape=shape),
        )
        graph = piper.capture(loss, in_jax.init(shape), batch, optimizer=optax.adamw(1e-4))
        ours = xla_client.host_waits(piper.compile(graph, strategy), batch)
        work = f"JAX {name}: host waits in a step of two microbatches"
        yield work, str(ours), f"{in_pytorch}, under Piper"


def control():
    import control_plane

    seconds = control_plane.step_seconds(256)
    work = "The control plane: rank 0's processor time for a step, with 255 ranks echoed"
    yield work, f"{seconds * 1e3:.1f} ms", ""


def cpus():
    import step_time
    from rounds import ratio

    os.environ["OMP_NUM_THREADS"] = "1"
    for workload, rounds in (("tiny", 200), ("dense", 30)):
        arena = step_time.Arena(workload, rounds, "cpu")
        with closing(arena.peers):
            ours, theirs = step_time.best_times(arena, microbatches=1)
        best, peer = (min(side.values(), key=statistics.median) for side in (ours, theirs))
        work = f"CPUs, the best of each side with one microbatch: the peer's time over ours, `{workload}`"
        yield work, ratio(peer, best), step_time.step_of(peer)


PARTS = {each.__name__: each for each in (llama, compiled, zero, experts, waits, control, cpus)}


def rows_of(part):
    """Runs one part in a new process, on the null GPU if it needs that."""
    needs_gpu = part in ("llama", "compiled") and not torch.cuda.is_available()
    launcher = ["-m", "nullgpu"] if needs_gpu or part in ("experts", "waits") else []
    command = [sys.executable, *launcher, __file__, "--here", part]
    root = Path(__file__).parents[1]
    ended = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(ended.stdout.splitlines()[-1])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument(
        "--here", choices=PARTS, help="runs one part in this process, and prints JSON"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"no such part: {', '.join(unknown)}")
    if arguments.here:
        print(json.dumps(list(PARTS[arguments.here]())))
    else:
        print("| Work | Piper | PyTorch |\n|---|---|---|", flush=True)
        for row in (row for part in arguments.parts for row in rows_of(part)):
            print(f"| {' | '.join(row)} |", flush=True)
