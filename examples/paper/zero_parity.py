"""Plain ZeRO-1 on two replicas, where the paper's system only matches its peers."""

import statistics
from contextlib import closing

from results import Results
from settings import MICROBATCH, PAPER, ROUNDS, SIMULATED, described, device_for, simulate

# isort: split
from step_time import EACH, Arena, Piper, Torch

import piper

RATE = "1B, DP2: tokens a second"
PUBLISHED = {"Piper": 8641, "TorchTitan": 8637, "DeepSpeed": 9352, "Megatron": 9942}


def main():
    results = Results("ZeRO beside other trainers")
    published = {f"{name}, ZeRO-1": rate for name, rate in PUBLISHED.items()}
    results.add(RATE, "published", published, f"{PAPER}. Its Piper is the authors' own")
    for zero in range(4):
        timeline = results.timelines[f"simulated: ZeRO-{zero}"] = simulate("1B", 1, 2, zero=zero)
        rate = 2 * 2 * MICROBATCH * 512 / timeline.step_time
        results.add(RATE, "simulated", {f"Piper, ZeRO-{zero}": rate}, SIMULATED)

    results.take_the_machine()
    ours = {
        f"Piper, ZeRO-{zero}": Piper(piper.recipe(dp=2, zero=zero, microbatches=EACH))
        for zero in (1, 3)
    }
    theirs = {"torch, ZeRO-1": Torch("ZeRO-1"), "torch, FSDP2": Torch("FSDP2")}
    arena = Arena("dense", ROUNDS, device_for(2))
    with closing(arena.peers):
        times = arena.race(ours | theirs)
    tokens = arena.batch["tokens"].numel()
    rates = {name: tokens / statistics.median(own) for name, own in times.items()}
    results.add("small, DP2: tokens a second", "measured", rates, described("dense", 2))
    with arena.launch(ours["Piper, ZeRO-1"]) as run:
        steps = [run.step(arena.batch, profile=True) for _ in range(3)]
    results.timelines["measured: ZeRO-1"] = steps[-1].timeline
    results.write()


if __name__ == "__main__":  # the peers' processes import this file
    main()
