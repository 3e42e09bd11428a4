"""DualPipe (DeepSeek-AI, 2024): a forward and a backward pass share a device, so that each computes
while the other communicates."""

from piper import Graph
from piper.errors import StrategyError
from piper.schedules.pipeline import (
    Step,
    Steps,
    misplaced,
    order_devices,
    order_each_device,
    pipelines,
)
from piper.schedules.placement import BIDIRECTIONAL, V_SHAPE, schedule


def _phases(rank: int, ranks: int, m: int) -> Steps:
    """The eight phases, for the device that is `rank` from an end. Chunk 0 reaches it first."""
    m, inner, outer = max(m, 2 * ranks), ranks - 1 - rank, rank + 1
    pair: list[Step] = [("F", 0), ("B", 1)]
    other_pair: list[Step] = [("F", 1), ("B", 0)]

    yield from [("F", 0)] * (2 * inner)  # 1: fill
    yield from [("F", 0), ("F", 1)] * outer  # 2: both directions
    yield from [("BI", 1), ("BW", 1), ("F", 1)] * inner  # 3: first backward passes
    pairs = [pair, other_pair] * (m - 2 * ranks + outer)  # 4: overlapped pairs
    if not inner:
        yield from pairs.pop(0)  # at the turn, the first runs apart
    yield from pairs
    for _ in range(inner):  # 5: chunk 0 has no forward passes left
        yield "B", 1
        yield other_pair
    chunks = [1, 0] * outer  # 6: only backward passes, the later half split
    yield from (("B" if i < outer else "BI", chunk) for i, chunk in enumerate(chunks))
    deferred = chunks[outer:] + [0] * inner
    for chunk in deferred[:inner]:  # 7: weight gradients fill the gaps
        yield from [("BW", chunk), ("BI", 0)]
    yield from (("BW", chunk) for chunk in deferred[inner:])  # 8: the rest of them


@schedule(V_SHAPE)
def dualpipe_v(graph: Graph) -> Graph:
    """DualPipeV: DualPipe on two stages for each device in a V, with no second copy of the weights.

    As in DualPipe (DeepSeek-AI, 2024), a forward and a backward pass run `piper.together`, so that each
    computes while the other communicates. Stages s and 2p - 1 - s lie on device s. Below, a device's
    second stage is in lower case, and brackets mark passes that run together.

        device 0:  F0 F1 F2 f0 i0 w0 f1 [F3 b1] [f2 B0] b2 [f3 B1] b3 I2 W2 I3 W3
        device 1:     F0 f0 F1 f1 F2 b0 [f2 B0] [F3 b1] [f3 B1] b2 B2 i3 I3 w3 W3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.dualpipe_v(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        51.0 s, 9 MiB on device 0
    """
    return order_each_device(graph, V_SHAPE, lambda device, p, v, m: _phases(device, p, m))


@schedule(BIDIRECTIONAL)
def dualpipe(graph: Graph) -> Graph:
    """DualPipe: half of the microbatches enter the pipeline at each end (DeepSeek-AI, 2024).

    A forward pass of one direction runs `piper.together` with a backward pass of the other, so that
    each computes while the other communicates. Each device holds the weights of two stages. It needs an
    even number of stages, and at least one microbatch placed each way round, as `piper.recipe` does it.
    Below, microbatches 2 and 3 enter at device 1, and brackets mark passes that run together.

        device 0:  F0 F2 F1 B2 [F3 B0] B3 I1 W1
        device 1:  F2 F0 F3 B0 [F1 B2] B1 I3 W3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.dualpipe(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        50.0 s, 10 MiB on device 0
    """
    graph, [down, *others] = pipelines(graph)
    p = len(down.route)
    if p > 1 and down.microbatches == 1 and not others:
        raise StrategyError(
            "dualpipe feeds the pipeline from both ends.\nGive it at least two microbatches."
        )
    if p % 2 or len(set(down.route)) < p or [up.route for up in others] != [down.route[::-1]]:
        raise misplaced(down, BIDIRECTIONAL)
    [up] = others
    m = max(down.microbatches, up.microbatches)
    devices = []
    for device in range(p):
        chunks, rank = [down.stages[device], up.stages[p - 1 - device]], min(device, p - 1 - device)
        devices.append((chunks if rank == device else chunks[::-1], _phases(rank, p // 2, m)))
    return order_devices(graph, devices)
