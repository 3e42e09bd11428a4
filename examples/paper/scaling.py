"""Throughput as the pipeline and the replicas grow, and the batch with them."""

from results import Results
from settings import PAPER, SIMULATED, Measurement, described, simulate, small

import piper

SPEED = "Throughput, over that of the fewest devices"

results = Results("Scaling")
degrees = [(pp, dp) for dp in (2, 4) for pp in (2, 4, 8)]
large = {(pp, dp): simulate("1B", pp, dp) for pp, dp in degrees}
rates = {f"1B, PP{pp} x DP{dp}": pp * dp / each.step_time for (pp, dp), each in large.items()}
first = next(iter(rates.values()))
speeds = {name: rate / first for name, rate in rates.items()}
results.add(SPEED, "simulated", speeds, f"1F1B, with no expert parallelism. {SIMULATED}")
linear = {f"1B, PP{pp} x DP{dp}": pp * dp / 4 for pp, dp in degrees}
results.add(SPEED, "published", linear, f"{PAPER}: almost linear. The bars show exactly linear")
results.timelines = {f"simulated: PP{pp} x DP{dp}": each for (pp, dp), each in large.items()}

plans, sizes = {}, {}
for pp, dp in ((1, 1), (2, 1), (1, 2), (2, 2)):
    graph, batch = small("moe", rows=4 * 2 * pp * dp)
    plan = piper.compile(graph, piper.recipe(pp, dp, microbatches=2 * pp, over="LAYER"))
    name = f"small, PP{pp} x DP{dp}"
    plans[name], sizes[name] = (plan, batch), pp * dp
measured = Measurement(plans)
speeds = {name: size * measured.speed(name, next(iter(plans))) for name, size in sizes.items()}
results.add(SPEED, "measured", speeds, f"{described('moe', 4)}. All but the last use fewer")
results.timelines |= {f"measured: {name}": each for name, each in measured.timelines.items()}
results.write()
