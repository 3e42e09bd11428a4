"""What a step costs a driver under torchrun, as the ranks grow.

python benchmarks/control_plane.py [RANKS ...] [--steps 30]

Every rank is a real driver process, which runs `run.step` and agrees with the others over gloo, on
loopback. Two things let 256 of them fit one machine: they are forks that share torch's memory, and in
place of a worker each has a stand-in that answers at once. As they take turns on the cores, the figure
is processor time, not elapsed time. It leaves out the network's latency, of which a step has
2 log4(ranks) one-way trips in a row. It needs Linux.
"""

import argparse
import gc
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import piper
from piper.frontends.pytorch.transformer import Transformer, loss
from piper.frontends.shapes import Shape
from piper.ir.instructions import Store
from piper.plan import programs_of
from piper.runtime.control import rendezvous, rpc
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import WorkerPool
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver.run import Run
from piper.runtime.messages import StepOutput
from piper.util import printing

SHAPE = Shape(vocabulary=64, width=16, heads=2, hidden=32, layers=2, sequence=64)
STAGES = MICROBATCHES = 2
WARM_UP = 3


class Seconds(NamedTuple):
    """One driver's median processor time for a step."""

    control_plane: float
    """In agreeing with the other ranks: pickling, gloo, merging, and the hand-overs between threads."""
    driver: float
    """That and all else, such as splitting its batch and looking for changes."""


class StandIns(WorkerPool):
    """A pool with no processes. Requests and answers are still pickled, and answers unpickled."""

    def __init__(self, plan, ranks):
        self.devices, self.kind, self.timeout, self.ranks = plan.devices, "cpu", 600, ranks
        self.options, self.shares_gpus = LaunchOptions(), False
        self.local_devices = plan.devices if ranks.size == 1 else (plan.devices[ranks.rank],)
        self._answers = {}
        for program in programs_of(plan):
            stored = (each.slot for each in program.instructions if isinstance(each, Store))
            output = StepOutput({slot: torch.tensor(1.0) for slot in stored}, {}, 1.0, True)
            self._answers |= dict.fromkeys(program.devices, rpc.encode(output)[8:])

    def _exchange(self, frames, deadline, meanwhile=None):
        return {device: pickle.loads(self._answers[device]) for device in frames}


def batch_of(rows):
    tokens = torch.zeros(rows, SHAPE.sequence, dtype=torch.int64)
    return {"tokens": tokens, "targets": tokens}


def plan_for(ranks):
    """Two stages, and as many replicas as that leaves."""
    model, replicas = Transformer(SHAPE), ranks // STAGES
    optimizer = torch.optim.AdamW(model.parameters())
    graph = piper.capture(loss, model, batch_of(replicas * MICROBATCHES), optimizer=optimizer)
    strategy = piper.recipe(STAGES, dp=replicas, microbatches=MICROBATCHES, over="LAYER")
    plan = piper.compile(graph, strategy)
    # What is made at the first step is then made once, for all the forks.
    Run(plan, StandIns(plan, Ranks()), owns_workers=False).step(batch_of(replicas * MICROBATCHES))
    return plan


def helper_clocks():
    """The processor's clocks of the threads that run collectives: Piper's and gloo's."""
    ours = (t.native_id for t in threading.enumerate() if t.name == "piper collectives")
    tasks = Path("/proc/self/task").glob("*")
    gloo = (int(task.name) for task in tasks if "gloo" in (task / "comm").read_text())
    return [~thread << 3 | 6 for thread in {*ours, *gloo}]  # as pthread_getcpuclockid makes them


def drive(plan, job, path, steps, results):
    ranks = rendezvous.join(job, 600, 600, dist.FileStore(path))
    all_reduce, agreeing = ranks.all_reduce, [0.0]

    def timed(*arguments):
        start = time.thread_time()
        merged = all_reduce(*arguments)
        agreeing[0] += time.thread_time() - start
        return merged

    ranks.all_reduce = timed
    with Run(plan, StandIns(plan, ranks), owns_workers=True) as run:
        batch, clocks, readings = batch_of(MICROBATCHES), helper_clocks(), []
        for _ in range(WARM_UP + steps):
            result = run.step(batch, local=True)
            helpers = sum(map(time.clock_gettime, clocks))
            readings.append((helpers + agreeing[0], helpers + time.thread_time()))
        assert abs(result.loss - 1) < 1e-9, "The ranks' shares of the loss do not add up."
        results.send(Seconds(*np.median(np.diff(readings[WARM_UP - 1 :], axis=0), axis=0).tolist()))


def _measure(ranks, steps, answer):
    torch.set_num_threads(1)
    plan, context = plan_for(ranks), multiprocessing.get_context("fork")
    receiving, sending = context.Pipe(duplex=False)
    gc.freeze()  # or each fork's collector would copy all of the heap
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        jobs = [rendezvous.Job(rank, ranks) for rank in range(ranks)]
        drivers = [
            context.Process(target=drive, args=(plan, job, path, steps, sending), daemon=True)
            for job in jobs
        ]
        for driver in drivers:
            driver.start()
        sending.close()
        seconds = [receiving.recv() for _ in drivers]
        for driver in drivers:
            driver.join()
    answer.send(seconds)


def seconds_by_rank(ranks, steps=30):
    """Each driver's `Seconds`, in no order. The forks come from a fresh process."""
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    parent = context.Process(target=_measure, args=(ranks, steps, sending))
    parent.start()
    sending.close()
    try:
        return receiving.recv()
    finally:
        parent.join()


def step_seconds(ranks=256, steps=30):
    """The figure for the control plane: its processor time for a step, in the busiest driver."""
    return max(each.control_plane for each in seconds_by_rank(ranks, steps))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[2, 4, 8, 16, 64, 256])
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    if any(ranks < STAGES or ranks % STAGES for ranks in arguments.ranks):
        parser.error(f"each number of ranks must be a multiple of {STAGES}")
    print(__doc__.split("\n\n")[-1])
    rows = [["ranks", "control plane, on the busiest rank", "all that its driver does"]]
    for ranks in arguments.ranks:
        busiest = max(seconds_by_rank(ranks, arguments.steps))
        rows.append([str(ranks), *map(printing.duration, busiest)])
    print(printing.table(rows))
