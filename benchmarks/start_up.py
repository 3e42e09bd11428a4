"""From `capture` to the end of the first step, and then to that of other strategies on the same workers.

python benchmarks/start_up.py [dense] [--device cuda]
"""

import argparse
import os
import time
from contextlib import contextmanager

from rounds import DEVICE
from workloads import MICROBATCHES, SHAPES, batch_of, model_of, optimizer_of

import piper
from piper.frontends.pytorch.transformer import loss

STAGES = {"pp": 2, "microbatches": MICROBATCHES, "over": "LAYER"}
OTHERS = {
    "ZB-V": piper.recipe(**STAGES, schedule="zero_bubble_v"),
    "ZeRO-3": piper.recipe(dp=2, zero=3, microbatches=MICROBATCHES // 2),
    "2 replicas, with a new shape of microbatch": piper.recipe(dp=2),
}


@contextmanager
def timed(what):
    start = time.perf_counter()
    yield
    print(f"{time.perf_counter() - start:5.1f} s  {what}", flush=True)


def measure(workload, device):
    model, batch = model_of(workload), batch_of(workload)
    optimizer = optimizer_of(model)
    with timed("in all, for 1F1B"):
        with timed("capture"):
            graph = piper.capture(loss, model, batch, optimizer=optimizer)
        with timed("compile"):
            plan = piper.compile(graph, piper.recipe(**STAGES))
        with timed("launch"):
            run = piper.launch(plan, device)
        with timed("first step"):
            run.step(batch)
    with run:
        for name, strategy in OTHERS.items():
            with timed(f"compile, switch and step: {name}"):
                run.switch(piper.compile(graph, strategy))
                run.step(batch)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", nargs="?", default="dense", choices=SHAPES)
    parser.add_argument("--device", **DEVICE)
    os.environ["OMP_NUM_THREADS"] = "1"
    measure(**vars(parser.parse_args()))
