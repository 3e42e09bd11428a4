"""Plain ZeRO-1 on two replicas, where the paper's system only matches its peers."""

from contextlib import closing
from dataclasses import replace

from harness.results import ROWS, Spread
from harness.scale import Scale
from harness.script import Script
from harness.simulated import PAPER

# isort: split
import workloads
from step_time import EACH, Arena, Piper, Torch

RATE = "Tokens a second"
PUBLISHED_SCALE = Scale("moe-1b", pp=1, dp=2)
PUBLISHED = {"Piper": 8641, "TorchTitan": 8637, "DeepSpeed": 9352, "Megatron": 9942}
PEERS = {1: "ZeRO-1", 3: "FSDP2"}
RACE = Scale("dense", pp=1, dp=2, rows=workloads.ROWS // 2 // EACH, microbatches=EACH)
"""As benchmarks/step_time.py races its peers."""


def simulate(options, results):
    scale = options.scale(PUBLISHED_SCALE)
    panel = results.panel(f"{scale.name()}, ZeRO-1", RATE, ROWS, logarithmic=True)
    for point, simulator, is_shown in options.grid(scale):
        timeline = simulator.simulate(point, zero=1)
        rate, fits = timeline.tokens_per_second, simulator.fits(timeline)
        panel.add("simulated", simulator.speed, rate, simulator.setting(scale), point.rows, fits)
        if is_shown:
            results.timelines["simulated: ZeRO-1"] = timeline
    if options.is_published(scale, PUBLISHED_SCALE):
        for trainer, rate in PUBLISHED.items():
            panel.add("published", trainer, rate, f"{PAPER}. Its Piper is the authors' own")


def measure(options, results, machine, scale):
    if machine.device == "cuda" and not machine.has_room_for(2):
        print("torch's trainers need two GPUs, so this race is on the CPU.")
        machine = replace(machine, device="cpu")
    arena, times = Arena(scale.model, machine.rounds, machine.device), {}
    with closing(arena.peers):
        for zero, peer in PEERS.items():  # in pairs, so that only four workers live at a time
            ours = Piper(scale.recipe(zero=zero))
            times |= arena.race({f"Piper, ZeRO-{zero}": ours, f"torch, {peer}": Torch(peer)})
    setting = (
        f"{EACH} microbatches of {scale.rows} rows of {scale}, in float32; {machine.hardware(2)}. "
        f"The median and quartiles of {machine.rounds} rounds"
    )
    for name, seconds in times.items():
        rates = Spread.of([scale.tokens / each for each in seconds])
        results.panel(scale.name(), RATE).add("measured", name, rates, setting)
    with arena.launch(Piper(scale.recipe(zero=1))) as run:
        steps = [run.step(arena.batch, profile=True) for _ in range(3)]
    results.timelines["measured: ZeRO-1"] = steps[-1].timeline


if __name__ == "__main__":  # the peers' processes import this file
    script = Script(__doc__)
    script.simulates(PUBLISHED_SCALE)
    script.measures(RACE, names=["model"], models=workloads.SHAPES, rounds=10)
    script.run(simulate, measure)
