"""The paper's showcase: under DualPipeV, each pass of a pair computes while the other's tokens travel."""

from results import Results
from settings import PAPER, SIMULATED, Measurement, described, simulate

import piper

HIDDEN = "Share of the all-to-alls' time that lies under compute"
SCHEDULES = {"1F1B": "one_f_one_b", "DualPipeV": "dualpipe_v"}


def hidden(timeline):
    exposed, under = timeline.communication["all_to_all"]
    return under / (exposed + under)


results = Results("DualPipeV with expert parallelism", f"a diagram of the overlap. {PAPER}")
large = {
    f"1B, PP8 x DP/EP4, {name}": simulate("1B", 8, 4, ep=4, schedule=schedule)
    for name, schedule in SCHEDULES.items()
}
results.add(HIDDEN, "simulated", {name: hidden(each) for name, each in large.items()}, SIMULATED)

results.take_the_machine()
strategies = {
    f"small, PP2 x DP/EP2, {name}": piper.recipe(
        2, 2, 2, microbatches=4, over="LAYER", schedule=schedule
    )
    for name, schedule in SCHEDULES.items()
}
small = Measurement.of("moe", strategies, paired=False).timelines
results.add(HIDDEN, "measured", {n: hidden(each) for n, each in small.items()}, described("moe", 4))

results.timelines = {f"simulated: {name}": each for name, each in large.items()}
results.timelines |= {f"measured: {name}": each for name, each in small.items()}
results.write()
for source, timelines, devices in (("simulated", large, range(8)), ("measured", small, (0, 2))):
    paired = {f"{source}: {name}": each for name, each in timelines.items() if "Dual" in name}
    chart = piper.viz.chart(paired, devices=devices, memory=False, width=1600)
    print("Wrote", chart.save(f"{results.path}_{source}.png"))
