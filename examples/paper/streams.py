"""Three ways to run the gradients' all-reduce beside the experts' all-to-all, under DualPipeV."""

import statistics

from results import Results
from settings import PAPER, SIMULATED, Measurement, described, simulate

import piper
from piper import replicate, where

CHOICES = {
    "separate streams": replicate(where()),
    "one stream": replicate(where(), reduce_stream="experts"),
    "buckets of 1 MiB": replicate(where(), bucket_mb=1),
}
SPEED = "Throughput, over separate streams"
SLOWDOWN = "An all-to-all's time beside an all-reduce, over its time alone (1 if they never meet)"


def slowdown(timeline):
    """Of those that meet one on their own device, on average."""
    times = {True: [], False: []}
    for events in map(timeline.events_on, timeline.devices):
        reducing = [each for each in events if each.tags["KIND"] == "all_reduce"]
        for event in (each for each in events if each.tags["KIND"] == "all_to_all"):
            meets = any(each.start < event.end and event.start < each.end for each in reducing)
            times[meets].append(event.duration)
    return statistics.fmean(times[True] or times[False]) / statistics.fmean(times[False])


results, usual = Results("All-reduce beside all-to-all"), "separate streams"
results.add(SLOWDOWN, "published", {f"1B, {usual}": 1.46}, f"{PAPER}. Its model is not known")

large = {n: simulate("1B", 8, 4, each, ep=4, schedule="dualpipe_v") for n, each in CHOICES.items()}
setting = f"PP8 x DP/EP4. {SIMULATED}"
results.add(SLOWDOWN, "simulated", {f"1B, {n}": slowdown(t) for n, t in large.items()}, setting)
speeds = {f"1B, {name}": large[usual].step_time / each.step_time for name, each in large.items()}
results.add(SPEED, "simulated", speeds, setting)

results.take_the_machine()
placed = piper.recipe(2, 2, 2, microbatches=4, over="LAYER", schedule="dualpipe_v")
choices = CHOICES | {"buckets of 64 KiB": replicate(where(), bucket_mb=1 / 16)}
del choices["buckets of 1 MiB"]  # which would hold all of so small a stage
small = Measurement.of("moe", {name: piper.chain(placed, each) for name, each in choices.items()})
setting = f"PP2 x DP/EP2, {described('moe', 4)}"
slowed = {f"small, {name}": slowdown(each) for name, each in small.timelines.items()}
results.add(SLOWDOWN, "measured", slowed, setting)
results.add(SPEED, "measured", {f"small, {n}": small.speed(n, usual) for n in choices}, setting)

results.timelines = {f"simulated: {name}": each for name, each in large.items()}
results.timelines |= {f"measured: {name}": each for name, each in small.timelines.items()}
results.write()
