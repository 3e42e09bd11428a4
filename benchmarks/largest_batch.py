"""The largest batch that fits a budget of memory on 2 stages x 2 replicas, under 1F1B with ZeRO.

python benchmarks/largest_batch.py [--budget MIB]
"""

import argparse
import functools
import math
import os
from contextlib import closing

import torch
import torch.distributed as dist
from allocator import Peak, at_rest, peak_of_step
from rounds import Peers
from torch.distributed import fsdp, pipelining
from torch_peers import pipeline_step, stage_of
from workloads import batch_of, model_of, optimizer_of

import piper
from piper.frontends.pytorch.transformer import loss
from piper.runtime.control.pool import WorkerPool
from piper.runtime.driver.run import Run
from piper.util import printing

MICROBATCHES, REPLICAS = 4, 2
PIECES = MICROBATCHES * REPLICAS


def fsdp_peak(mesh, reshard, workload, rows):
    """The peak of the second step of a new pipeline, whose layers are each an FSDP2 unit."""
    stage, replica = mesh.get_coordinate()
    module = stage_of(model_of(workload), stage, 2)
    for unit in (*module, module):
        fsdp.fully_shard(unit, mesh=mesh["dp"], reshard_after_forward=reshard)
    own = {name: all_.chunk(REPLICAS)[replica] for name, all_ in batch_of(workload, rows).items()}
    place = pipelining.PipelineStage(
        module, stage, 2, torch.device("cpu"), group=mesh["pp"].get_group()
    )
    step = pipeline_step(pipelining.Schedule1F1B, [place], own, MICROBATCHES)
    step()
    at_rest()
    peak = Peak()
    step()
    return peak.stop()


def build(rank, folder, workload):
    store = dist.FileStore(os.path.join(folder, "store"), 4)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=4)
    mesh = dist.init_device_mesh("cpu", (2, REPLICAS), mesh_dim_names=("pp", "dp"))
    fsdp_peak(mesh, True, "tiny", PIECES)  # loads what torch loads lazily
    empty = at_rest()
    return {"peak": lambda reshard, rows: fsdp_peak(mesh, reshard, workload, rows) - empty}


def piper_peaks(workers, workload, zero):
    """A function from the rows of a batch to the fullest device's peak."""

    def launched(workload):
        model, batch = model_of(workload), batch_of(workload, PIECES)
        graph = piper.capture(loss, model, batch, optimizer=optimizer_of(model))
        strategy = piper.recipe(2, REPLICAS, zero=zero, microbatches=MICROBATCHES, over="LAYER")
        run = Run(piper.compile(graph, strategy), workers, owns_workers=False)
        run.step(batch)
        return run

    launched("tiny")
    empty = workers.visit(lambda worker: at_rest())
    run = launched(workload)

    def peak(rows):
        run.step(batch := batch_of(workload, rows))
        return max(most - empty[device] for device, most in peak_of_step(run, batch).items())

    return peak


def largest(peak, budget):
    """The most rows that fit, and their peak; or 0, and the peak of the smallest batch."""
    of = functools.cache(lambda size: peak(size * PIECES))  # by the rows of a microbatch
    fits, too_many = 0, math.inf
    size = 1 if of(1) > budget else 4
    while too_many - fits > 1:
        fits, too_many = (size, too_many) if of(size) <= budget else (fits, size)
        # Memory is nearly linear in the rows, so the next guess is seldom far off.
        slope = max(of(size) - of(1), 1) / max(size - 1, 1)
        size = min(max(size + int((budget - of(size)) // slope), fits + 1), too_many - 1, 4 * size)
    return fits * PIECES, of(max(fits, 1)), of(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=int, default=200, help="MiB for each device")
    budget, found = parser.parse_args().budget * 2**20, {}
    for zero in (1, 2, 3):
        with closing(WorkerPool(range(4), "cpu", timeout=600)) as workers:
            found[f"Piper, ZeRO-{zero}"] = largest(piper_peaks(workers, "deep", zero), budget)
    for reshard in (False, True):
        with closing(Peers(build, "deep", processes=4)) as peers:
            name = f"torch pipelining, FSDP2, reshard_after_forward={reshard}"
            found[name] = largest(lambda rows: max(peers.ask("peak", reshard, rows)), budget)  # noqa: B023
    rows = [["contestant", "largest batch", "its peak", f"peak of {PIECES} rows"]]
    rows += [
        [name, str(most), *map(printing.size, peaks)] for name, (most, *peaks) in found.items()
    ]
    print(printing.table(rows))


if __name__ == "__main__":
    main()
