"""The largest microbatch that fits under a pipeline with ZeRO 1, 2 and 3."""

import math

from results import Results
from settings import CLUSTER, PAPER, described, device_for, simulate, small

import piper

LARGEST = "Largest microbatch that fits, in rows"
PUBLISHED = {
    "9B, PP8 x DP4, ZeRO-1": 0,
    "9B, PP8 x DP4, ZeRO-2": 32,
    "9B, PP8 x DP4, ZeRO-3": 40,
    "The same in TorchTitan, ZeRO-2": 4,
    "The same in TorchTitan, ZeRO-3": 12,
}


def largest(timeline_at, budget, guess):
    """The most rows that fit, and their timeline. Memory is nearly linear in the rows."""
    timelines, fits, too_many, rows = {}, 0, math.inf, guess
    while too_many - fits > 1:
        timelines[rows] = timeline_at(rows)
        fullest = max(timelines[rows].memory.values(), key=lambda memory: memory.peak)
        fits, too_many = (rows, too_many) if fullest.peak <= budget else (fits, rows)
        per_row = fullest.at_peak["activations"] / rows
        rows = min(max(rows + int((budget - fullest.peak) // per_row), fits + 1), too_many - 1)
    return fits, timelines[max(fits, 1)]


results = Results("Pipelines with ZeRO")
results.add(LARGEST, "published", PUBLISHED, f"{PAPER}. We take its batch to mean a microbatch")

setting = f"{CLUSTER} under 1F1B; bfloat16; no expert parallelism; 90% of the memory is for arrays"
rows = 32  # where to start: each size that is tried has the model traced twice
for zero in (1, 2, 3):
    rows, timeline = largest(
        lambda rows, zero=zero: simulate("9B", 8, 4, rows=rows * 16 * 4, zero=zero),
        0.9 * 80 * 2**30,
        rows,
    )
    results.add(LARGEST, "simulated", {f"9B, PP8 x DP4, ZeRO-{zero}": rows}, setting)
    results.timelines[f"simulated: ZeRO-{zero}"] = timeline

(graph, batch), budget = small("deep", 8), 200
plans = {
    zero: piper.compile(graph, piper.recipe(2, 2, zero=zero, microbatches=4, over="LAYER"))
    for zero in (1, 2, 3)
}
results.take_the_machine()
with piper.launch(plans[1], device_for(4)) as run:

    def recorded(rows):
        larger = {name: each.repeat(rows, 1) for name, each in batch.items()}
        return [run.step(larger, profile=True) for _ in range(2)][-1].timeline

    setting, rows = f"1F1B in {budget} MiB, {described('deep', 4)}", 4
    for zero, plan in plans.items():
        run.switch(plan)
        rows, timeline = largest(recorded, budget * 2**20, max(rows, 1))
        results.add(LARGEST, "measured", {f"small, PP2 x DP2, ZeRO-{zero}": rows}, setting)
        results.timelines[f"measured: ZeRO-{zero}"] = timeline
results.write()
