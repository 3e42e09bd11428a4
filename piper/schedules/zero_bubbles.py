"""Schedules that put off weight gradients to fill the bubble (Qi et al., arXiv 2401.10241)."""

from piper import Graph
from piper.schedules.pipeline import Steps, order_each_device, order_each_stage
from piper.schedules.placement import LINEAR, V_SHAPE, schedule


def _deferring(graph: Graph, spacing: int) -> Graph:
    """Each stage runs `spacing` more forward passes ahead than the next, and defers as many fewer BW."""

    def steps(stage: int, p: int, m: int) -> Steps:
        deferred = min(m, spacing * stage)
        yield from [("F", 0)] * (spacing * (p - 1 - stage))  # warm-up
        yield from [("F", 0), ("BI", 0)] * deferred
        yield from [("F", 0), ("BI", 0), ("BW", 0)] * (m - deferred)
        yield from [("BW", 0)] * deferred

    return order_each_stage(graph, steps)


@schedule(LINEAR)
def zero_bubble(graph: Graph) -> Graph:
    """ZB-H1: a third of 1F1B's bubble where F, BI and BW are equal, in the same peak memory.

    stage 0:  F0 F1    I0 W0 F2 I1 W1 I2 W2
    stage 1:     F0 I0 F1 I1 W0 F2 I2 W1 W2
    """
    return _deferring(graph, spacing=1)


@schedule(LINEAR)
def zero_bubble_h2(graph: Graph) -> Graph:
    """ZB-H2: no device is idle between its first and last task, for 2p - 1 microbatches of memory."""
    return _deferring(graph, spacing=2)


@schedule(V_SHAPE)
def zero_bubble_v(graph: Graph) -> Graph:
    """ZB-V: no bubble in 1F1B's memory, with two stages on each device in a V.

    Chunk 0 is on the way down and chunk 1 on the way back.
    """

    def steps(device: int, p: int, v: int, m: int) -> Steps:
        m, later = max(m, 2 * p - 1), p - device
        yield from [("F", 0)] * (2 * later - 1)  # until the first microbatch comes back
        yield from [("F", 1), ("F", 0)] * device
        yield from [("F", 1), ("BI", 1), ("BW", 1)] * later
        steady = [("F", 0), ("BI", 0), ("BW", 0), ("F", 1), ("BI", 1), ("BW", 1)]
        yield from steady * (m - p)
        yield from [("BI", 0), ("BI", 1)] * device  # cool-down
        yield from [("BI", 0), ("BW", 0)] * later
        yield from [("BW", 1)] * device + [("BW", 0)] * device

    return order_each_device(graph, V_SHAPE, steps)
