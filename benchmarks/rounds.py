"""Paired timing. A step's time drifts on a shared machine; its ratio to a neighbour's does not."""

import argparse
import multiprocessing
import operator
import os
import random
import statistics
import tempfile
import time
from unittest import mock

from workloads import SHAPES

from piper.runtime.control.processes import environment
from piper.util import printing


def serve(build, rank, folder, workload, connection):
    steps = build(rank, folder, workload)
    while request := connection.recv():
        name, *arguments = request
        connection.send(steps[name](*arguments))


class Peers:
    """Processes that step when told to, with the allocator settings of Piper's workers.

    In each, `build(rank, folder, workload)` gives the steps by name.
    """

    def __init__(self, build, workload, processes, **variables):
        context = multiprocessing.get_context("spawn")
        self.folder = tempfile.TemporaryDirectory()
        self.connections, self.processes = [], []
        for rank in range(processes):
            ours, theirs = context.Pipe()
            arguments = (build, rank, self.folder.name, workload, theirs)
            self.connections.append(ours)
            self.processes.append(context.Process(target=serve, args=arguments, daemon=True))
            with mock.patch.dict(os.environ, environment(workers=2) | variables):
                self.processes[-1].start()
            theirs.close()

    def ask(self, *request):
        for connection in self.connections:
            connection.send(request)
        return [connection.recv() for connection in self.connections]

    def step(self, name):
        """Returns the whole batch's loss."""
        return sum(self.ask(name))

    def close(self):
        for connection in self.connections:
            connection.send(None)
        for process in self.processes:
            process.join()
        self.folder.cleanup()


def race(contestants, rounds):
    """Steps the contestants in turn, in a new order each round. Returns their times and losses."""
    times = {name: [] for name in contestants}
    losses = {name: [step() for _ in range(3)] for name, step in contestants.items()}  # warm-up
    names, shuffler = list(contestants), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(names)
        for name in names:
            start = time.perf_counter()
            contestants[name]()
            times[name].append(time.perf_counter() - start)
    return times, losses


def ratio(ours, theirs, digits=2):
    """The median of the ratios within a round, and their quartiles."""
    low, middle, high = statistics.quantiles(map(operator.truediv, ours, theirs), n=4)
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(times, losses, pairs):
    """Prints a row for each (contestant, reference)."""
    rows = [["contestant", "step", "against", "ratio", "loss at step 3"]]
    for name, reference in pairs:
        step, loss = printing.duration(statistics.median(times[name])), losses[name][-1]
        rows.append([name, step, reference, ratio(times[name], times[reference]), f"{loss:.5f}"])
    print(printing.table(rows))


DEVICE = {"choices": ["cpu", "cuda"], "default": "cpu"}


def main(measure, description, workloads, **options):
    """`options` are further flags, which `measure` gets by name."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("workloads", nargs="*", default=workloads, help=" or ".join(SHAPES))
    parser.add_argument("--rounds", type=int, default=40)
    for name, settings in options.items():
        parser.add_argument(f"--{name}", **settings)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(SHAPES):
        parser.error(f"no such workload: {', '.join(unknown)}")
    os.environ["OMP_NUM_THREADS"] = "1"
    for workload in vars(arguments).pop("workloads"):
        print(f"\n{workload}, {arguments.rounds} rounds")
        measure(workload, **vars(arguments))
