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
    """ZB-H1: 1F1B with the weights' gradients put off to fill the bubble (Qi et al., arXiv 2401.10241).

    Where F, BI and BW take equally long, it has a third of 1F1B's bubble, in the same peak memory.
    Below, I is BI and W is BW.

        stage 0:  F0 F1    I0 W0 F2 I1 W1 F3 I2 W2 I3 W3
        stage 1:     F0 I0 F1 I1 W0 F2 I2 W1 F3 I3 W2 W3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.zero_bubble(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        54.0 s, 8 MiB on device 0
    """
    return _deferring(graph, spacing=1)


@schedule(LINEAR)
def zero_bubble_h2(graph: Graph) -> Graph:
    """ZB-H2: a longer warm-up than ZB-H1's, which closes the last gaps (Qi et al., arXiv 2401.10241).

    Where F, BI and BW take equally long, no device is idle between its first pass and its last. Of p
    stages, the first holds the activations of 2p - 1 microbatches. Below, I is BI and W is BW.

        stage 0:  F0 F1 F2 I0 W0 F3 I1 W1 I2 W2 I3 W3
        stage 1:     F0 I0 F1 I1 F2 I2 W0 F3 I3 W1 W2 W3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.zero_bubble_h2(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        54.0 s, 14 MiB on device 0
    """
    return _deferring(graph, spacing=2)


@schedule(V_SHAPE)
def zero_bubble_v(graph: Graph) -> Graph:
    """ZB-V: two stages on each device in a V, in the memory of 1F1B (Qi et al., arXiv 2401.10241).

    Stages s and 2p - 1 - s lie on device s. Where F, BI and BW take equally long, no device is idle
    between its first pass and its last. Below, I is BI, W is BW, and a device's second stage is in
    lower case.

        device 0:  F0 F1 F2 f0 i0 w0 f1 i1 w1 I0 W0 f2 i2 w2 I1 W1 I2 W2
        device 1:     F0 f0 F1 f1 i0 w0 F2 I0 W0 f2 i1 w1 I1 i2 I2 W1 w2 W2

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.zero_bubble_v(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        51.0 s, 8 MiB on device 0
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
