"""Predicted peaks of memory beside those of two CPU workers, as their allocator counts them.

python benchmarks/peak_memory.py [--framework torch jax] [--only ZeRO]
"""

import argparse
import functools
import gc
import statistics

import optax
from allocator import at_rest, peak_of_step
from workloads import SHAPES, batch_of, model_of, optimizer_of

import piper
from piper import recipe
from piper.frontends.jax import transformer as in_jax
from piper.frontends.pytorch.transformer import loss
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver.run import Run

STAGES = {"pp": 2, "microbatches": 4, "over": "LAYER"}
CASES = {
    **{f"ZeRO-{z}": ("dense", recipe(dp=2, zero=z, microbatches=2)) for z in range(4)},
    "GPipe": ("dense", recipe(**STAGES, schedule="gpipe")),
    "1F1B": ("dense", recipe(**STAGES)),
    "1F1B, recomputed": ("dense", recipe(**STAGES, recompute=True)),
    "1F1B, keeping matmuls": ("dense", recipe(**STAGES, recompute="matmuls")),
    "ZB-H1": ("dense", recipe(**STAGES, schedule="zero_bubble")),
    "DualPipeV": ("dense", recipe(**STAGES, schedule="dualpipe_v")),
    "TP2": ("dense", recipe(tp=2, microbatches=4)),
    "EP2": ("experts", recipe(dp=2, ep=2, microbatches=2)),
}
ROWS = {"dense": 16, "experts": 64}


@functools.cache
def captured(framework, workload):
    batch = batch_of(workload, ROWS[workload])
    if framework == "torch":
        model = model_of(workload)
        return piper.capture(loss, model, batch, optimizer=optimizer_of(model)), batch
    batch, shape = {name: each.numpy() for name, each in batch.items()}, SHAPES[workload]
    function = functools.partial(in_jax.loss, shape=shape)
    return piper.capture(function, in_jax.init(shape), batch, optimizer=optax.adamw(1e-3)), batch


def without_state(worker):
    """In use with no array left, but all compiled code; and then without the update's code either."""
    code = [each for each in gc.get_objects() if type(each).__name__ == "PjitFunction"]
    for trainer in worker.executor.state.trainers:
        vars(trainer).clear()  # which its compiled functions would keep alive
    worker.release_state()
    with_code = at_rest()
    code.clear()
    return with_code, at_rest()


def measured(workers, plan, batch):
    run = Run(plan, workers, owns_workers=False)
    run.step(batch)
    workers.visit(lambda worker: at_rest())
    peaks = [peak_of_step(run, batch) for _ in range(3)]
    empty = workers.visit(without_state)
    return {
        device: (statistics.median(each[device] for each in peaks) - rest, rest - bare)
        for device, (rest, bare) in empty.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--framework", nargs="+", default=["torch", "jax"], choices=["torch", "jax"]
    )
    parser.add_argument("--only", default="", help="a part of the names of the cases to run")
    options = parser.parse_args()
    for framework in options.framework:
        workers, errors = WorkerPool(range(2), "cpu", timeout=300), []
        for name, (workload, strategy) in CASES.items():
            if options.only in name:
                graph, batch = captured(framework, workload)
                plan = piper.compile(graph, strategy)
                predicted = piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).peak_memory
                cells = []
                for device, (peak, code) in measured(workers, plan, batch).items():
                    errors.append(predicted[device] / peak - 1)
                    sizes = f"{predicted[device] / 2**20:6.1f} of {peak / 2**20:6.1f} MiB"
                    cells.append(f"{sizes} {errors[-1]:+6.1%} (code {code / 2**20:4.1f})")
                print(f"{framework:6}{name:23}{'    '.join(cells)}", flush=True)
        workers.close()
        mean, worst = statistics.fmean(map(abs, errors)), max(errors, key=abs)
        print(f"{framework}: mean error {mean:.1%}, at worst {worst:+.1%}")


if __name__ == "__main__":
    main()
