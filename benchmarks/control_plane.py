"""What a step costs a driver under torchrun, as the ranks grow.

python benchmarks/control_plane.py [--real 2 4 8 16] [--echoed 16 64 256] [--steps 100]

Drivers run `run.step` under data parallelism, and agree over gloo on loopback. In place of a worker,
each has a stand-in that answers at once. With real ranks, every rank is a process. 256 of those do not
fit a small machine, so with echoed ranks only rank 0 runs, under the plan for all of them. Each rank that
it talks to (12 of 256) is a process that answers with rank 0's own message of that stage, which stands
for as many ranks as the real one would. The processes take turns on the cores, so the figures are
processor times, not elapsed times. They leave out the network's latency, of which a step has
2 log4(ranks) one-way trips in a row. It needs Linux.
"""

import argparse
import gc
import itertools
import multiprocessing
import os
import pickle
import tempfile
import threading
import time
from contextlib import suppress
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
from piper.runtime.control import collectives, rendezvous, rpc
from piper.runtime.control.control_plane import Ranks
from piper.runtime.control.pool import WorkerPool
from piper.runtime.control.requests import LaunchOptions
from piper.runtime.driver.run import Run
from piper.runtime.messages import StepOutput
from piper.util import printing

SHAPE = Shape(vocabulary=64, width=16, heads=2, hidden=32, layers=2, sequence=64)
MICROBATCHES = 2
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
    model, batch = Transformer(SHAPE), batch_of(ranks * MICROBATCHES)
    graph = piper.capture(loss, model, batch, optimizer=torch.optim.AdamW(model.parameters()))
    plan = piper.compile(graph, piper.recipe(dp=ranks, microbatches=MICROBATCHES))
    # What is made at the first step is then made once, for all the forks.
    Run(plan, StandIns(plan, Ranks()), owns_workers=False).step(batch)
    return plan


def stages_among_echoes(ranks):
    """Rank 0's stages in a job of so many ranks, with its peers numbered from 1."""
    numbers = itertools.count(1)
    return [([next(numbers) for _ in peers], 0) for peers, _ in collectives.stages(0, ranks)]


def echo(group, cancels):
    """Answers rank 0 with its own messages. One peer of each stage `cancels` its checksum."""
    with suppress(collectives.PeerLost):
        while True:
            labels, value = group.exchange({}, [0])[0]
            if hasattr(value, "checksum"):
                value = value._replace(checksum=-value.checksum if cancels else 0)
            group.exchange({0: (labels, value)}, [])


def helper_clocks():
    """The processor's clocks of the threads that run collectives: Piper's and gloo's."""
    ours = (t.native_id for t in threading.enumerate() if t.name == "piper collectives")
    tasks = Path("/proc/self/task").glob("*")
    gloo = (int(task.name) for task in tasks if "gloo" in (task / "comm").read_text())
    return [~thread << 3 | 6 for thread in {*ours, *gloo}]  # as pthread_getcpuclockid makes them


def drive(plan, job, path, steps, results):
    ranks = rendezvous.join(job, 600, 600, dist.FileStore(path))
    if job.size < len(plan.devices):
        group, stages = ranks._peers._collectives, stages_among_echoes(len(plan.devices))
        if job.rank > 0:
            echo(group, cancels=any(job.rank == peers[0] for peers, _ in stages))
            return ranks.close()
        ranks.size, group._stages, group._neighbour = len(plan.devices), stages, None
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


def _measure(ranks, steps, echoed, answer):
    torch.set_num_threads(1)
    plan, context = plan_for(ranks), multiprocessing.get_context("fork")
    receiving, sending = context.Pipe(duplex=False)
    gc.freeze()  # or each fork's collector would copy all of the heap
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "store")
        size = 1 + sum(len(peers) for peers, _ in stages_among_echoes(ranks)) if echoed else ranks
        jobs = [rendezvous.Job(rank, size) for rank in range(size)]
        drivers = [
            context.Process(target=drive, args=(plan, job, path, steps, sending), daemon=True)
            for job in jobs
        ]
        for driver in drivers:
            driver.start()
        sending.close()
        seconds = [receiving.recv() for _ in range(1 if echoed else ranks)]
        for driver in drivers:
            driver.join()
    answer.send(max(seconds))


def measure(ranks, steps=100, echoed=False):
    """The `Seconds` of the busiest driver. The ranks are forks of a fresh process."""
    if echoed and (ranks < 8 or ranks & (ranks - 1)):
        raise ValueError(f"The number of echoed ranks is a power of two from 8 on, not {ranks}.")
    context = multiprocessing.get_context("spawn")
    receiving, sending = context.Pipe(duplex=False)
    parent = context.Process(target=_measure, args=(ranks, steps, echoed, sending))
    parent.start()
    sending.close()
    try:
        return receiving.recv()
    finally:
        parent.join()


def step_seconds(ranks=256, steps=100):
    """The control plane's processor time for a step on rank 0, with the other ranks echoed."""
    return measure(ranks, steps, echoed=True).control_plane


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real", nargs="*", type=int, default=[2, 4, 8, 16])
    parser.add_argument("--echoed", nargs="*", type=int, default=[16, 64, 256])
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    print(__doc__.split("\n\n")[-1])
    rows = [["ranks", "control plane", "all that the driver does"]]
    for how in ("real", "echoed"):
        for ranks in getattr(arguments, how):
            seconds = measure(ranks, arguments.steps, echoed=how == "echoed")
            rows.append([f"{ranks}, {how}", *map(printing.duration, seconds)])
    print(printing.table(rows))
