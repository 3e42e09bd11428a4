"""costs.Roofline against step times that the authors of vTrain measured on A100s.

python benchmarks/vtrain.py FOLDER [--fit]

FOLDER holds single_node.csv and multi_node.csv from github.com/VIA-Research/vTrain (Bang et al.,
MICRO 2024). With --fit, the six constants are fitted again; otherwise Roofline's defaults are used.
"""

import argparse
import csv
import random
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import megatron
import numpy as np
from scipy.optimize import least_squares

import piper
from piper import chain, recipe, replicate, where
from piper.costs import Cluster, Roofline
from piper.costs.base import platform_of, pricing_of
from piper.costs.symmetry import Sites
from piper.plan import programs_of
from piper.simulation.event_graph import EventGraph
from piper.simulation.event_loop import schedule
from piper.util.limits import bulk

FILES = {"one node": "single_node.csv", "many nodes": "multi_node.csv"}
COLUMNS = (
    "global batch", "micro batch", "hidden size", "attention heads", "# layers", "sequence length",
    "tensor parallelism", "data parallelism", "pipeline parallelism",
)  # fmt: skip
START = {
    "matmul_efficiency": 0.8,
    "memory_efficiency": 0.8,
    "within_efficiency": 0.6,
    "between_efficiency": 0.7,
    "kernel_overhead": 4e-6,
    "dispatch": 40e-6,
}
"""The six constants, and where a fit starts."""

_NETWORK = piper.costs.Connection(800e9 / 8, Cluster.a100().between.latency)
CLUSTER = Cluster.a100(between=_NETWORK, devices_per_link=8)


class Run(NamedTuple):
    batch: int
    microbatch: int
    width: int
    heads: int
    layers: int
    sequence: int
    tp: int
    dp: int
    pp: int
    seconds: float


def read(path):
    with path.open() as file:
        return [
            Run(*(int(row[name]) for name in COLUMNS), float(row["iteration time (ms)"]) / 1e3)
            for row in csv.DictReader(file)
        ]


def for_fitting(name, runs):
    """Of one node a quarter, at random because its rows come in cycles that a stride would follow.

    Of many nodes, every third row of the models with under 96 layers.
    """
    if name == "one node":
        return random.Random(0).sample(runs, len(runs) // 4)
    return [run for run in runs if run.layers < 96][::3]


class Megatron(Roofline):
    def _platform(self):
        """Megatron synchronises with the GPU after it receives from another stage."""
        return replace(super()._platform(), stops_host=lambda op: op.node.kind == "transfer")


def costs_of(run, constants):
    costs = Megatron(CLUSTER, attention="unfused", **constants)
    # Megatron recomputes whole layers, all-reduces included. Piper keeps their results.
    return costs.faster(where("LAYER", KIND="all_reduce", PASS="F"), 0.5) if run.tp > 1 else costs


def plan_of(run, graph=None):
    graph = graph or megatron.graph_of(
        run.width, run.heads, run.sequence, run.layers, run.microbatch, run.tp
    )
    microbatches = run.batch // run.dp // run.microbatch
    strategy = chain(
        recipe(run.pp, run.dp, tp=run.tp, microbatches=microbatches, over="LAYER"),
        piper.recompute(where("LAYER")),
        *([replicate(where(), bucket_mb=2**20)] if run.dp > 1 else []),
    )
    return piper.compile(graph, strategy, costs_of(run, START))


def error(run, plan, constants):
    return piper.simulate(plan, costs_of(run, constants)).step_time / run.seconds - 1


def check_deepening():
    """A model whose middle layer is repeated must be predicted as if it had been traced whole."""
    run = Run(8, 2, 256, 4, 6, 128, tp=2, dp=1, pp=2, seconds=1.0)
    whole = megatron.captured(run.width, run.heads, run.sequence, run.layers, run.batch)
    ours, theirs = (error(run, plan_of(run, graph), START) + 1 for graph in (None, whole))
    assert abs(ours / theirs - 1) < 1e-9, (ours, theirs)


def predictor(run):
    """`error` as a function of the constants. What waits for what does not depend on them."""
    plan, costs = plan_of(run), costs_of(run, START)
    platform = platform_of(costs)
    sites = Sites(plan.graph, platform.topology)
    vertices = EventGraph(plan.graph, programs_of(plan), sites, False, platform.stops_host).vertices

    def predict(constants):
        _, ends = schedule(vertices, pricing_of(costs_of(run, constants), plan.graph))
        return max(ends) / run.seconds - 1

    return predict


@bulk
def fit(sets):
    """Each set counts equally. Beyond 5%, an error counts in proportion and not by its square."""
    cases = [(predictor(run), 1 / len(runs)) for runs in sets for run in runs]
    start = np.array(list(START.values()))

    def constants(x):
        return dict(zip(START, (start * np.exp(x - 1)).tolist(), strict=True))

    def residuals(x):
        errors = np.array([predict(constants(x)) for predict, _ in cases])
        weights = np.array([weight for _, weight in cases])
        return np.sign(errors) * np.sqrt(weights * (np.hypot(errors, 0.05) - 0.05))

    most = [1 - np.log(value) if "efficiency" in name else np.inf for name, value in START.items()]
    bounds = [-np.inf] * len(start), most
    found = least_squares(residuals, np.ones(len(start)), bounds=bounds, diff_step=0.01, max_nfev=5)
    return {name: float(f"{value:.2g}") for name, value in constants(found.x).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--rows", action="store_true", help="print the error of every row")
    options = parser.parse_args()
    if missing := [name for name in FILES.values() if not (options.folder / name).is_file()]:
        parser.error(f"{options.folder} has no {missing[0]}")
    runs = {name: read(options.folder / file) for name, file in FILES.items()}
    fitted = {name: for_fitting(name, own) for name, own in runs.items()}
    check_deepening()
    defaults = {name: getattr(Roofline(CLUSTER), name) for name in START}
    print(constants := fit(fitted.values()) if options.fit else defaults, flush=True)

    for name, own in runs.items():
        errors = {"fitted": [], "held out": []}
        for run in own:
            # Some runs were measured twice. Both then count as fitted.
            seen = any(run[:-1] == each[:-1] for each in fitted[name])
            errors[part := "fitted" if seen else "held out"].append(
                error(run, plan_of(run), constants)
            )
            if options.rows:
                print(f"{run} {part} {errors[part][-1]:+.1%}", flush=True)
        for part, found in errors.items():
            print(
                f"{name}, {len(found)} rows {part}: mean error {fmean(map(abs, found)):.1%}, "
                f"median {median(map(abs, found)):.1%}, bias {fmean(found):+.1%}, "
                f"worst {max(found, key=abs):+.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
