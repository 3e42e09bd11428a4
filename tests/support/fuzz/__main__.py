"""Judges the programs of a range of seeds. Prints each bad case and a tally, and fails if there is one."""

import argparse
import gc
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing

import torch

from support.fuzz import judge, programs, strategies
from support.pool import Pool


def parse():
    parser = argparse.ArgumentParser("python -m support.fuzz", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many seeds; each gives about six cases")
    parser.add_argument("--show", action="store_true", help="print the source, and good cases too")
    parser.add_argument("--case", type=int, help="run only the case of this number")
    parser.add_argument("--framework", choices=["torch", "jax"], help="skip the other's seeds")
    return parser.parse_args()


def main(options, pool):
    tally, start = Counter(), time.monotonic()
    for seed in range(options.first, options.first + options.count):
        program = programs.generate(seed)
        if options.framework not in (None, program.framework):
            continue
        if options.show:
            print(f"# seed {seed}, captured with {program.options}\n{program.source}")
        for case in judge.cases(program, pool, options.case):
            tally[case.verdict] += 1
            if options.show or case.verdict in judge.BAD:
                print(case, flush=True)
    counts = ", ".join(f"{tally[verdict]} {verdict.value}" for verdict in judge.Verdict)
    print(f"{tally.total()} cases in {time.monotonic() - start:.0f} s: {counts}")
    return 1 if any(tally[verdict] for verdict in judge.BAD) else 0


if __name__ == "__main__":
    # As in the tests: the models are tiny, so time goes into tracing and compiling them.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    os.environ.setdefault("XLA_FLAGS", flags)
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    torch.set_num_threads(1)
    gc.set_threshold(100_000, 50, 100)
    with tempfile.TemporaryDirectory() as cache, closing(Pool(strategies.DEVICES)) as workers:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)
        sys.exit(main(parse(), workers))
