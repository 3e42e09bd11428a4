"""What `profile=True` adds to a step of `dense`, as the caller sees it: with the timeline's making.

python benchmarks/recording.py [torch] [jax] [--rounds 100]
"""

import argparse
import functools
import os

from accuracy import CASES, captured
from rounds import race, ratio

import piper


def measure(framework, rounds):
    graph, batch = captured(framework, 16)
    for name in ("1F1B", "ZeRO-3"):
        with piper.launch(piper.compile(graph, CASES[name]), "cpu") as run:
            step = functools.partial(run.step, batch)
            times, _ = race({"plain": step, "recorded": lambda s=step: s(profile=True)}, rounds)
        print(f"{framework}, {name}: {ratio(times['recorded'], times['plain'], 3)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=["torch", "jax"])
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    for framework in arguments.frameworks:
        measure(framework, arguments.rounds)
