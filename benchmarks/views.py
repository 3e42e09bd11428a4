"""How long large traces and pictures take: python benchmarks/views.py"""

import json
import tempfile
import time
from pathlib import Path

import piper
from piper import recipe
from piper.costs import Cluster, Fixed, Roofline
from piper.timelines.timeline import data_of
from piper.util import printing

SIZES = {"saved_bytes": 2**20, "boundary_bytes": 2**20, "weight_bytes": 2**20}


def timed(what, make):
    start, made = time.perf_counter(), make()
    size = printing.size(made.stat().st_size) if isinstance(made, Path) else ""
    print(f"{what:64}{time.perf_counter() - start:6.1f} s  {size}", flush=True)
    return made


def plan_of(layers, **options):
    return piper.compile(piper.synthetic(layers, **SIZES), recipe(over="LAYER", **options))


def traces(folder):
    plan = plan_of(64, pp=16, dp=4, microbatches=512, schedule="zero_bubble")
    # No two replicas are alike, as in a recording.
    cluster = Cluster.h100(device_speeds={device: 1 - device / 100 for device in range(4)})
    both = piper.compare(*(piper.simulate(plan, Roofline(cluster)) for _ in "ab"))
    slices = sum(
        len(row.nodes) for each in (both.predicted, both.actual) for row in data_of(each).rows
    )
    timed(
        f"a comparison of {slices:,} events",
        lambda: piper.viz.to_perfetto(both, folder / "a.pftrace"),
    )
    timed("  its chart", lambda: piper.viz.chart(both).save(folder / "a.svg"))


def foreign(folder):
    kernels = [
        {"ph": "X", "cat": "kernel", "name": f"gemm {n % 99}", "ts": 3 * n, "dur": 2, "tid": 7}
        for n in range(10**6)
    ]
    (path := folder / "trace.json").write_text(json.dumps({"traceEvents": kernels}))
    del kernels
    read = timed("reading a trace of 1,000,000 kernels", lambda: piper.Timeline.from_trace(path))
    timed("  writing it", lambda: piper.viz.to_perfetto(read, folder / "b.pftrace"))


def pictures(folder):
    for layers, options in [
        (16, {"pp": 4, "microbatches": 16}),
        (16, {"pp": 8, "microbatches": 8, "schedule": "gpipe"}),
        (32, {"pp": 8, "dp": 2, "zero": 3, "microbatches": 32, "schedule": "interleaved"}),
        (64, {"pp": 16, "dp": 128, "zero": 3, "microbatches": 64, "schedule": "dualpipe_v"}),
        (128, {"pp": 128, "microbatches": 128, "schedule": "zero_bubble"}),
    ]:
        plan = plan_of(layers, **options)
        what = f"{len(plan.graph.nodes):,} nodes, {' '.join(map(str, options.values()))}"
        timed(what, lambda plan=plan: piper.viz.to_graphviz(plan.graph, folder / "dag.svg"))
    timeline = piper.simulate(plan, Fixed(1, 1, 1))
    timed("  in a notebook, its timeline", timeline._repr_html_)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        pictures(Path(scratch))
        traces(Path(scratch))
        foreign(Path(scratch))
