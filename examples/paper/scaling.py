"""Throughput as the pipeline and the replicas grow, and the batch with them."""

from results import Results
from settings import PAPER, SIMULATED, Measurement, described, room_for, simulate, small

import piper

SPEED = "Throughput of each device, over that with the fewest"

results = Results("Scaling", f"it scales almost linearly. {PAPER}")
degrees = [(pp, dp) for dp in (2, 4) for pp in (2, 4, 8)]
large = {(pp, dp): simulate("1B", pp, dp) for pp, dp in degrees}
speeds = {
    f"1B, PP{pp} x DP{dp}": large[2, 2].step_time / t.step_time for (pp, dp), t in large.items()
}
results.add(SPEED, "simulated", speeds, f"1F1B, with no expert parallelism. {SIMULATED}")
results.timelines = {f"simulated: PP{pp} x DP{dp}": each for (pp, dp), each in large.items()}

plans = {}
for pp, dp in [(1, 1), (2, 1), (1, 2)] + [(2, 2)] * room_for(4):
    graph, batch = small("moe", rows=4 * 2 * pp * dp)
    plan = piper.compile(graph, piper.recipe(pp, dp, microbatches=2 * pp, over="LAYER"))
    plans[f"small, PP{pp} x DP{dp}"] = plan, batch
results.take_the_machine()
measured = Measurement(plans)
speeds = {name: measured.speed(name, next(iter(plans))) for name in plans}
results.add(SPEED, "measured", speeds, described("moe", measured.workers))
results.timelines |= {f"measured: {name}": each for name, each in measured.timelines.items()}
results.write()
