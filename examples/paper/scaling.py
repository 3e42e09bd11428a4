"""Throughput as the pipeline and the replicas grow, and the batch with them."""

from dataclasses import replace
from itertools import product

from harness.measured import batch_of
from harness.scale import SHOWCASE, Scale
from harness.script import Script
from harness.simulated import PAPER

import piper

SPEED = "Throughput of a GPU"


def simulate(options, results):
    base = options.scale(SHOWCASE)
    pps, dps = sorted(set(options.pp)), sorted(set(options.dp))
    smallest = replace(base, pp=pps[0], dp=dps[0])
    is_published = options.is_published(replace(base, pp=SHOWCASE.pp, dp=SHOWCASE.dp), SHOWCASE)
    for rows in sorted(set(options.rows)):
        rates = {}
        for dp, pp in product(dps, pps):
            title = f"{base.model}, DP{dp}, microbatches of {rows} rows"
            panel = results.panel(title, f"{SPEED}, over {smallest.degrees()}", "PP")
            if is_published and not panel.points:
                panel.add(
                    "published", "almost linear", 1, f"{PAPER}. They give no figure: 1 is linear"
                )
            for point, simulator, is_shown in options.grid(replace(base, pp=pp, dp=dp), [rows]):
                timeline = simulator.simulate(point)
                rate = timeline.tokens_per_second / (pp * dp)
                speed = rate / rates.setdefault(simulator.link, rate)
                setting = f"1F1B with no expert parallelism. {simulator.setting(base)}"
                panel.add(
                    "simulated", simulator.speed, speed, setting, pp, simulator.fits(timeline)
                )
                if is_shown:
                    results.timelines[f"simulated: {point.degrees()}"] = timeline


def measure(options, results, machine, scale):
    """Both degrees double up to those of `scale`, while each worker has a GPU or a core to itself."""
    pps, dps = ({2**n for n in range(most.bit_length())} | {most} for most in (scale.pp, scale.dp))
    scales = [replace(scale, pp=pp, dp=dp) for dp, pp in product(sorted(dps), sorted(pps))]
    scales = [each for each in scales if machine.has_room_for(each.pp * each.dp)]
    widest = max(scales, key=lambda each: each.pp * each.dp)
    graph = machine.graph(scale)
    race = machine.race(
        {each: (piper.compile(graph, each.recipe()), batch_of(each)) for each in scales}
    )
    panel = results.panel(scale.model, "Throughput of a worker, over one alone")
    for each in scales:
        work = each.tokens / (each.pp * each.dp) / scales[0].tokens
        speed = race.speed(each, scales[0]).times(work)
        panel.add("measured", each.degrees(), speed, machine.setting(widest))
        results.timelines[f"measured: {each.degrees()}"] = race.typical(each)


if __name__ == "__main__":
    script = Script(__doc__)
    script.simulates(SHOWCASE, pp=[2, 4, 8], dp=[2, 4], rows=[4, 32])
    script.measures(Scale("moe", pp=2, dp=2))
    script.run(simulate, measure)
