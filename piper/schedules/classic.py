"""The schedules with a fused backward pass."""

from piper import Graph, Selector, where
from piper.errors import StrategyError
from piper.schedules.pipeline import (
    Steps,
    microbatches_of,
    order_devices,
    order_each_device,
    order_each_stage,
    pipelines,
)
from piper.schedules.placement import INTERLEAVED, LINEAR, ROUND_ROBIN, schedule
from piper.util.arithmetic import even_split


@schedule(LINEAR)
def gpipe(graph: Graph) -> Graph:
    """GPipe: all forward passes, and then all backward passes (Huang et al., 2019).

    Every stage holds the activations of all microbatches at once.

        stage 0:  F0 F1 F2 F3          B0 B1 B2 B3
        stage 1:     F0 F1 F2 F3 B0 B1 B2 B3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.gpipe(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        66.0 s, 16 MiB on device 0
    """
    return order_each_stage(graph, lambda stage, p, m: [("F", 0)] * m + [("B", 0)] * m)


@schedule(LINEAR)
def one_f_one_b(graph: Graph) -> Graph:
    """1F1B: once the pipeline is full, forward and backward passes alternate (Narayanan et al., 2021).

    It is as fast as `piper.schedules.gpipe`, but of p stages, stage s holds the activations of at most
    p - s microbatches. It is the default of `piper.recipe`.

        stage 0:  F0 F1    B0 F2 B1 F3 B2    B3
        stage 1:     F0 B0 F1 B1 F2 B2 F3 B3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.one_f_one_b(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        66.0 s, 8 MiB on device 0
    """

    def steps(stage: int, p: int, m: int) -> Steps:
        yield from [("F", 0)] * (p - 1 - stage)  # warm-up
        yield from [("F", 0), ("B", 0)] * m

    return order_each_stage(graph, steps)


@schedule(LINEAR)
def seq1f1b(graph: Graph, over: str = "SEQ") -> Graph:
    """Seq1F1B: 1F1B over k runs of each microbatch's tokens (Sun et al., arXiv 2406.03488).

    It divides the bubble by k, and of p stages the first holds (p + k - 1) / k microbatches. Later runs
    attend to earlier ones, so their backward passes come first. Below, a and b are two runs.

        stage 0:  F0a F0b F1a         B0b F1b B0a ...
        stage 1:      F0a F0b B0b F1a B0a F1b B1b ...

    Args:
        over: The tag that `split(k, over, axis=1)` has given the runs.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        >>> graph = piper.capture(
        ...     lambda model, x: model(x).mean(), model, torch.ones(2, 16, 8),
        ...     optimizer=torch.optim.SGD(model.parameters()), tags={"PP": "*"},
        ... )
        >>> schedule = piper.schedules.seq1f1b()
        >>> plan = piper.compile(graph, piper.recipe(pp=2, sequence_splits=2, schedule=schedule))
        >>> events = piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events
        >>> [event.name for event in events if event.device == 0 and event.tags["KIND"] == "compute"]
        ['F 0.0', 'F 0.1', 'B 0.1', 'B 0.0']
    """
    runs = [where(**{over: run}) for run in graph.values(over)]
    if not runs:
        raise StrategyError(
            f"No node has the tag {over} yet.\nPut split(k, {over!r}, axis=1) before this directive."
        )
    graph, all_pipelines = pipelines(graph)
    devices = []
    for pipeline in all_pipelines:
        for stage, microbatches in enumerate(pipeline.stages):
            forwards = [microbatch & run for microbatch in microbatches for run in runs]
            backwards = [microbatch & run for microbatch in microbatches for run in runs[::-1]]
            warm_up = len(pipeline.stages) - stage + len(runs) - 2
            steps = [("F", 0)] * warm_up + [("F", 0), ("B", 1)] * len(forwards)
            devices.append(([forwards, backwards], steps))
    return order_devices(graph, devices)


@schedule(INTERLEAVED)
def interleaved(graph: Graph) -> Graph:
    """Interleaved 1F1B: v stages on each device, which divides the bubble by v (Narayanan et al., 2021).

    Stage s lies on device s mod p. Microbatches go round the p devices in groups of p, and a remainder
    is shared among the groups. Below, a device's second stage is in lower case.

        device 0:  F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 b2 b3 B2 B3
        device 1:     F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3

    Example:
        >>> import piper
        >>> schedule, costs = piper.schedules.interleaved(), piper.costs.Fixed(F=1, BI=1, BW=1)
        >>> strategy = piper.recipe(pp=4, microbatches=8, over="LAYER", schedule=schedule)
        >>> plan = piper.compile(piper.synthetic(8, saved_bytes=2**20), strategy, costs)
        >>> timeline = piper.simulate(plan, costs)
        >>> print(timeline.step_time, "s,", timeline.peak_memory[0] // 2**20, "MiB on device 0")
        57.0 s, 11 MiB on device 0
    """

    def steps(device: int, p: int, v: int, m: int) -> Steps:
        groups = even_split(m, max(1, m // p))
        chunks = [chunk for size in groups for chunk in range(v) for _ in range(size)]
        ahead = 2 * (p - 1 - device) + (v - 1) * groups[0]
        yield from (("F", chunk) for chunk in chunks[:ahead])  # warm-up
        for position, chunk in enumerate(chunks):
            if position + ahead < len(chunks):
                yield "F", chunks[position + ahead]
            yield "B", v - 1 - chunk

    return order_each_device(graph, INTERLEAVED, steps)


@schedule(ROUND_ROBIN)
def layer_major(graph: Graph, over: str | None = None) -> Graph:
    """Breadth first: every microbatch passes one layer before any starts the next (Lamy-Poirier, 2022).

    It holds all activations at once, but each layer's gradient is final early, so its reduction hides
    under the backward passes of the layers before it.

        F0 F1 of layer 0,  F0 F1 of layer 1,  B0 B1 of layer 1,  B0 B1 of layer 0

    Args:
        over: The tag of the layers. By default PP if there are several stages, and else LAYER.

    Example:
        >>> import piper
        >>> strategy = piper.chain(piper.split(2), piper.schedules.layer_major())
        >>> plan = piper.compile(piper.synthetic(2), strategy)
        >>> [event.name for event in piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events]
        ['F 0', 'F 1', 'F 0', 'F 1', 'B 0', 'B 1', 'B 0', 'B 1', 'update']
    """
    over = over or ("PP" if len(graph.values("PP")) > 1 else "LAYER")
    microbatches, layers = microbatches_of(graph), graph.values(over)
    if not layers:
        raise StrategyError(f"No node has the tag {over} yet.\nName it with over=.")
    devices: dict[tuple[int, ...], list[Selector]] = {}
    for pass_, in_order in (("F", layers), ("B", layers[::-1])):
        for layer in in_order:
            for microbatch in microbatches:
                step = where(**{over: layer}, MB=microbatch, PASS=pass_)
                devices.setdefault(graph.devices(step), []).append(step)
    devices.pop((), None)  # the backward pass of frozen layers
    for steps in devices.values():
        graph = graph.order(*steps)
    return graph
