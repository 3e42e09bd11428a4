"""Plans and timelines to look at."""

import numpy as np

import piper
from piper.costs import Fixed
from piper.timelines.data import Counter, Details, KernelEvent, TimelineData
from piper.timelines.timeline import Timeline, data_of
from piper.timelines.tracks import Span

ODD = '</title><script>alert("x")</script> \'a\\N&lt; $x$ 层 é\\'
SIZES = {"saved_bytes": 2**20, "boundary_bytes": 2048, "weight_bytes": 4096}


def plan_of(graph=None, **options):
    options = {"pp": 2, "dp": 2, "microbatches": 4, "schedule": "gpipe"} | options
    return piper.compile(
        graph or piper.synthetic(8, **SIZES), piper.recipe(over="LAYER", **options)
    )


def odd_plan():
    return plan_of(piper.synthetic(2, **SIZES).tag(piper.where(), **{ODD: ODD}))


def recorded(plan, costs=Fixed(2, 1, 1, 0.5)):  # noqa: B008
    """As workers report it: device by device, with kernels, waits and counters."""
    model, rows, details = piper.simulate(plan, costs), [], Details()
    for row in data_of(model).rows:
        for device, replica in zip(row.devices, row.replicas, strict=True):
            rows.append(([device], [replica], list(map(Span._make, row.spans))))
            power = Counter(np.array([-0.01, 1.0, 2.0]), np.array([90.0, 300.5 + device, 95.0]))
            details.counters[device] = {"power (W)": power}
    for event in model.events:
        if event.name == "F 0":
            details.kernels.append(
                KernelEvent("gemm", event.node, event.device, event.start, event.start + 1)
            )
            details.kernels.append(
                KernelEvent(ODD, event.node, event.device, event.end - 0.5, event.end + 9)
            )
        elif event.name == "recv F 0":
            details.waits[event.device, event.node] = 0.25
    return Timeline(TimelineData("actual", rows, data_of(model).origin, model.memory, details))


def with_untagged_ends():
    """A step of two stages whose first and last regions lack the tag PP, as embeddings and a loss may."""
    graph = piper.synthetic(4).tag(piper.where(LAYER=1), PP=0).tag(piper.where(LAYER=2), PP=1)
    graph = graph.place(piper.where(LAYER=[0, 1]), [0]).place(piper.where(LAYER=[2, 3]), [1])
    return piper.simulate(piper.compile(graph.split(2)), Fixed(1, 1, 1))
