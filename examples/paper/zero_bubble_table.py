"""Table 5 of Zero Bubble Pipeline Parallelism, with `schedules.auto` in the place of ZB-2p."""

from results import Results
from settings import Measurement, described, device_for, small

# isort: split
from zero_bubble import TABLE, searched

import piper

SCHEDULES = {"1F1B": "one_f_one_b", "ZB-H1": "zero_bubble", "ZB-H2": "zero_bubble_h2"}
PUBLISHED = [
    (0.2431, 0.1585, 0.1083),
    (0.1240, 0.0674, 0.0444),
    (0.2347, 0.1323, 0.0698),
    (0.1091, 0.0554, 0.0294),
    (0.2552, 0.1397, 0.0672),
    (0.1251, 0.0576, 0.0266),
    (0.2646, 0.1421, 0.0641),
    (0.1352, 0.0594, 0.0257),
]
"""For those schedules, in each row of `TABLE`."""
SOURCE = "Qi et al., arXiv 2401.10241, Table 5. The authors work these out from profiled times"
SETTING = "the same times. A hop only delays, and the update takes no time"
SEARCHED = "ZB-2p, or auto in the same memory"

results = Results("Bubble rates of the Zero Bubble paper")
for (p, m, costs, width, heads, best), rates in zip(TABLE, PUBLISHED, strict=True):
    case, timelines = f"{p} stages, {m} microbatches, width {width}", {}
    for name, schedule in SCHEDULES.items():
        strategy = piper.recipe(p, microbatches=m, over="LAYER", schedule=schedule)
        timelines[name] = piper.simulate(piper.compile(piper.synthetic(p), strategy, costs), costs)
    timelines[SEARCHED] = searched(p, m, costs, width, heads)[0]
    for (name, timeline), rate in zip(timelines.items(), (*rates, best), strict=True):
        results.add(name, "published", {case: rate}, SOURCE)
        results.add(name, "simulated", {case: round(timeline.span_bubble, 4)}, SETTING)
    results.timelines = results.timelines or {f"simulated: {n}": t for n, t in timelines.items()}

(graph, batch), stages = small("dense"), {"pp": 2, "microbatches": 8, "over": "LAYER"}
plans = {n: piper.compile(graph, piper.recipe(**stages, schedule=s)) for n, s in SCHEDULES.items()}
results.take_the_machine()
with piper.launch(plans["ZB-H1"], device_for(2)) as run:
    costs = run.calibrate()
limit = max(piper.simulate(plans["ZB-H2"], costs).peak_memory.values())
auto = piper.schedules.auto(costs, limit, objective="span")
plans[SEARCHED] = piper.compile(graph, piper.recipe(**stages, schedule=auto), costs)
setting = f"the median of 5 recorded steps of {described('dense', 2)}. Auto has the memory of ZB-H2"
measured = Measurement({name: (plan, batch) for name, plan in plans.items()}, paired=False)
for name, timeline in measured.timelines.items():
    results.add(name, "measured", {"2 stages, 8 microbatches": timeline.span_bubble}, setting)
    results.timelines[f"measured: {name}"] = timeline
results.write()
