"""DualPipe's table of idle time and memory."""

from results import Results
from settings import Measurement, described, room_for

import piper

STAGES, MICROBATCHES, F, B, W = 16, 40, 1, 2, 1
SCHEDULES = {
    "DualPipe": ("dualpipe", 1),
    "DualPipeV": ("dualpipe_v", 2),
    "1F1B": ("one_f_one_b", 1),
    "ZB-H1": ("zero_bubble", 1),
}
"""With the stages that each puts on a device for one direction."""
QUANTITIES = (
    "Idle time, in one stage's forward passes",
    "Weights on a device, in stages",
    "Activations on a device, in one stage's for one microbatch",
)
SOURCE = (
    f"the formulas of github.com/deepseek-ai/DualPipe, for F = {F}, B = {B}, W = {W} and a pair that "
    "takes F + B. They have a pair start and end together"
)
SETTING = f"the same times, and {MICROBATCHES} microbatches. The passes of a pair may start apart"


def published(name, pp):
    if name.startswith("DualPipe"):
        return (pp / 2 - 1) * ((F + B) + B - 3 * W), 2, pp + 1
    return (pp - 1) * (F + B - 2 * W * (name == "ZB-H1")), 1, pp


def most(timeline, category):
    return max(int(memory.categories[category].max()) for memory in timeline.memory.values())


def strategy(name, devices, microbatches):
    return piper.recipe(
        devices, microbatches=microbatches, over="LAYER", schedule=SCHEDULES[name][0]
    )


def add(name, pp, source, values, setting):
    for quantity, theirs, ours in zip(QUANTITIES, published(name, pp), values, strict=True):
        results.add(quantity, "published", {f"{name}, {pp} stages": theirs}, SOURCE)
        results.add(quantity, source, {f"{name}, {pp} stages": ours}, setting)


results, unit = Results("DualPipe's bubbles and memory"), 2**20
graph = piper.synthetic(STAGES, unit, unit, weight_bytes=unit)
costs = piper.costs.Fixed(F, B - W, W)
for name, (_, chunks) in SCHEDULES.items():
    plan = piper.compile(graph, strategy(name, STAGES // chunks, MICROBATCHES), costs)
    timeline = results.timelines[f"simulated: {name}"] = piper.simulate(plan, costs)
    held = (most(timeline, category) / unit for category in ("weights", "activations"))
    add(name, STAGES, "simulated", (timeline.bubble * timeline.step_time, *held), SETTING)

results.take_the_machine()
devices = 4 if room_for(4) else 2
strategies = {name: strategy(name, devices, 8) for name in SCHEDULES}
small = Measurement.of("dense", strategies, paired=False).timelines
setting = (
    f"the median of 5 recorded steps of 8 microbatches, {described('dense', devices)}. Idle time "
    "includes the update and DualPipe's sum of its two copies' gradients. The units of memory "
    "are such that 1F1B is as published"
)
for name, timeline in small.items():
    chunks = SCHEDULES[name][1]
    pp, forward = devices * chunks, (e for e in timeline.events if e.name.startswith("F"))
    measured = (
        timeline.bubble * timeline.step_time / (sum(e.duration for e in forward) / (pp * 8)),
        chunks * most(timeline, "weights") / most(small["1F1B"], "weights"),
        pp * most(timeline, "activations") / most(small["1F1B"], "activations"),
    )
    add(name, pp, "measured", measured, setting)
    results.timelines[f"measured: {name}"] = timeline
results.write()
