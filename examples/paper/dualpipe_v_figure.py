"""The paper's showcase: under DualPipeV, each pass of a pair computes while the other's tokens travel."""

from harness.scale import SHOWCASE, Scale
from harness.script import Script

import piper

HIDDEN = "Share of all-to-all time under compute"
SCHEDULES = {"1F1B": "one_f_one_b", "DualPipeV": "dualpipe_v"}


def hidden(timeline):
    exposed, under = timeline.communication["all_to_all"]
    return under / (exposed + under)


def draw(results, source, scale, timelines):
    """The schedules of the first pipeline, one above the other."""
    named = {f"{source}: {name}": timeline for name, timeline in timelines.items()}
    results.timelines |= named
    chart = piper.viz.chart(named, devices=range(scale.pp), memory=False, width=1400)
    chart.save(f"{results.path}_{source}.png")


def simulate(options, results):
    scale = options.scale(SHOWCASE)
    is_published = options.is_published(scale, SHOWCASE)
    for point, simulator, is_shown in options.grid(scale):
        timelines = {}
        for name, schedule in SCHEDULES.items():
            step = timelines[name] = simulator.simulate(point, ep=scale.dp, schedule=schedule)
            panel = results.over_rows(f"{scale.name(True)}: {name}", HIDDEN, scale, is_published)
            setting, fits = simulator.setting(scale), simulator.fits(step)
            panel.add("simulated", simulator.speed, hidden(step), setting, point.rows, fits)
        if is_shown:
            draw(results, "simulated", scale, timelines)


def measure(options, results, machine, scale):
    strategies = {name: scale.recipe(ep=scale.dp, schedule=s) for name, s in SCHEDULES.items()}
    race = machine.race_strategies(scale, strategies)
    title, setting = scale.name(True), machine.setting(scale)
    for name in SCHEDULES:
        results.panel(title, HIDDEN).add("measured", name, race.spread(name, hidden), setting)
        speed = results.panel(title, "Throughput, over 1F1B")
        speed.add("measured", name, race.speed(name, "1F1B"), setting)
    draw(results, "measured", scale, {name: race.typical(name) for name in SCHEDULES})


if __name__ == "__main__":
    script = Script(__doc__, shards_experts=True)
    script.simulates(SHOWCASE)
    script.measures(Scale("experts", pp=1, dp=2, microbatches=6), link=0.6, rounds=3)
    script.run(simulate, measure)
