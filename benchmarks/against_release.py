"""Step times and planning times of this checkout, as paired ratios to those of an earlier release.

git worktree add ../release 7f907f0
python benchmarks/against_release.py ../release [--rounds 30]
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

STEPS = {
    "1F1B": {"pp": 2, "microbatches": 8, "over": "LAYER"},
    "replicas": {"dp": 2, "microbatches": 4},
    "ZeRO-3": {"dp": 2, "zero": 3, "microbatches": 4},
    "tensor": {"tp": 2, "microbatches": 4},
    "experts": {"dp": 2, "ep": 2, "microbatches": 4},
}
PIPELINE = {"pp": 16, "zero": 1, "microbatches": 16, "schedule": "dualpipe_v", "over": "LAYER"}
PLANS = {
    "2,048 devices in a pipeline": (32, PIPELINE | {"dp": 128}),
    "2,048 replicas": (2, {"dp": 2_048, "zero": 3}),
    "16,384 replicas": (2, {"dp": 16_384, "zero": 3}),
}


def captured(framework, shape):
    """With names that every release has. The imports are of whichever checkout this process is for."""
    import numpy as np

    import piper

    text = np.random.default_rng(0).integers(shape.vocabulary, size=(2, 16, shape.sequence))
    if framework == "jax":
        import optax

        from piper.frontends.jax.transformer import init, loss

        model, optimizer = init(shape), optax.adamw(1e-3)
        loss = functools.partial(loss, shape=shape)
    else:
        import torch

        from piper.frontends.pytorch.transformer import Transformer, loss

        model, text = Transformer(shape), torch.as_tensor(text)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
    batch = {"tokens": text[0], "targets": text[1]}
    return piper.capture(loss, model, batch, optimizer=optimizer), batch


def serve():
    """Reads a line for each timing: a new job to set up first, or null for the same one again."""
    import piper
    from piper.frontends.shapes import BUILT_IN

    run = None
    for line in sys.stdin:
        if job := json.loads(line):
            if run:
                run.close()
            if "framework" in job:
                graph, batch = captured(job["framework"], BUILT_IN[job["model"]])
                run = piper.launch(
                    piper.compile(graph, piper.recipe(**job["recipe"])), device="cpu"
                )
                work = functools.partial(run.step, batch)
            else:
                graph, run = piper.synthetic(job["layers"], weight_bytes=2**20), None
                work = functools.partial(piper.compile, graph, piper.recipe(**job["recipe"]))
        start = time.perf_counter()
        work()
        print(time.perf_counter() - start, flush=True)


class Driver:
    """A process that imports Piper from one checkout."""

    def __init__(self, checkout):
        self.process = subprocess.Popen(
            [sys.executable, __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(checkout.resolve()), "OMP_NUM_THREADS": "1"},
        )

    def time(self, job=None):
        print(json.dumps(job), file=self.process.stdin, flush=True)
        return float(self.process.stdout.readline())


def jobs():
    for framework in ("torch", "jax"):
        for name, recipe in STEPS.items():
            for model in ["moe"] if name == "experts" else ["small", "tiny"]:
                yield (
                    f"{framework}, {model}, {name}",
                    {"framework": framework, "model": model, "recipe": recipe},
                )
    for name, (layers, recipe) in PLANS.items():
        yield f"compile, {name}", {"layers": layers, "recipe": recipe}


def main():
    from rounds import ratio

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--only", default="", help="the rows with this in their name")
    arguments = parser.parse_args()
    ours, theirs = Driver(Path(__file__).parents[1]), Driver(arguments.release)
    for name, job in jobs():
        if arguments.only not in name:
            continue
        times = {ours: [], theirs: []}
        for driver in times:  # a step to set up, and two to warm up
            for request in (job, None, None):
                driver.time(request)
        for round_ in range(arguments.rounds):
            for driver in (ours, theirs) if round_ % 2 else (theirs, ours):
                times[driver].append(driver.time())
        medians = (f"{statistics.median(each) * 1e3:8.1f} ms" for each in times.values())
        print(f"{name:38}", *medians, ratio(*times.values()), flush=True)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
