"""Strategies that keep activations or the optimizer's state outside a device's memory."""

import math

from piper import Graph, Selectable, directive, errors, where


@directive
def pipe_offload(graph: Graph, share: float = 0.5, prefetch: int = 1) -> Graph:
    """PipeOffload: the stages whose activations wait longest keep them on the host.

    In a pipeline, an early stage's activations wait for all later stages to go forward and back. So the
    earliest stages offload first, and a device that has several stages saves more than their share of
    its peak. A stage that offloads holds only what is in use or on the link, however deep the pipeline
    is.

    Wan et al., "PipeOffload: Improving Scalability of Pipeline Parallelism with Memory Optimization",
    arXiv 2503.01328.

        before:  F --saved activations--> B
        after:   F -> offload -> reload -> B, in the earliest stages

    Args:
        share: The share of the stages that offload, rounded up. As many as the link to the host can
            carry cost almost no time.
        prefetch: As for `piper.offload`.

    Example:
        >>> import piper
        >>> layers = piper.synthetic(8, saved_bytes=2**20)
        >>> graph = piper.recipe(pp=8, microbatches=16, over="LAYER")(layers)
        >>> for strategy in (None, piper.strategies.pipe_offload(share=0.5)):
        ...     timeline = piper.simulate(piper.compile(graph, strategy), piper.costs.Fixed(1, 1, 1))
        ...     print([peak // 2**20 for peak in timeline.peak_memory.values()])
        [8, 7, 6, 5, 4, 3, 2, 1]
        [3, 3, 3, 3, 4, 3, 2, 1]
    """
    if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
        raise errors.StrategyError(f"share is above 0 and at most 1, not {share!r}.")
    stages = graph.values("PP")
    if not stages:
        raise errors.StrategyError("PipeOffload needs a pipeline.\nPut it after stages.")
    earliest = stages[: math.ceil(share * len(stages))]
    return graph.offload(where(PP=earliest), prefetch=prefetch)


@directive
def bpipe(graph: Graph) -> Graph:
    """BPipe: under 1F1B, the first stages lend activations to the last, which have room.

    Of p stages, stage i holds p - i microbatches. One that would hold more than ⌈(p + 2) / 2⌉ sends
    some to stage p - 1 - i, and takes each back during the kernel before its backward pass. It sends
    every other one, so that no two are on their way at once. With under 4 stages none has to.

    Kim et al., "BPipe: Memory-Balanced Pipeline Parallelism for Training Large Language Models", ICML
    2023.

        before:  F --saved activations--> B
        after:   F -> offload to stage p - 1 - i -> reload -> B, for some microbatches

    Example:
        >>> import piper
        >>> layers = piper.synthetic(8, saved_bytes=2**20)
        >>> graph = piper.recipe(pp=8, microbatches=16, over="LAYER")(layers)
        >>> for strategy in (None, piper.strategies.bpipe()):
        ...     timeline = piper.simulate(piper.compile(graph, strategy), piper.costs.Fixed(1, 1, 1))
        ...     print([peak // 2**20 for peak in timeline.peak_memory.values()])
        [8, 7, 6, 5, 4, 3, 2, 1]
        [5, 5, 5, 5, 4, 5, 5, 5]
    """
    stages, microbatches = graph.values("PP"), graph.values("MB")
    if not stages or not microbatches:
        raise errors.StrategyError("BPipe needs a pipeline.\nPut it after stages and split.")
    homes = [graph.devices(where(PP=stage)) for stage in stages]
    if len({device for home in homes for device in home}) < sum(map(len, homes)):
        raise errors.StrategyError(
            "BPipe needs each stage on devices of its own.\nUse 1F1B, or pipe_offload()."
        )
    most = math.ceil((len(stages) + 2) / 2)
    for position, stage in enumerate(stages):
        held = min(len(stages) - position, len(microbatches))
        if held > most:
            places = range(1, 2 * (held - most + 1), 2)  # one more, for that which is on its way
            lent = [batch for at, batch in enumerate(microbatches) if at % held in places]
            partner = homes[-1 - position]
            graph = graph.offload(where(PP=stage, MB=lent), to=partner)
            if lent[-1] == microbatches[-1]:  # or it would still be leaving when another returns
                graph = graph.offload(where(PP=stage, MB=lent[-1]), to=partner, prefetch=0)
    return graph


@directive
def optimizer_on_host(graph: Graph, sel: Selectable | None = None) -> Graph:
    """ZeRO-Offload: the host keeps the optimizer's state, and does the update.

    Each bucket of gradients goes to the host once it is finished, and the new weights come back under
    the next forward pass. With one microbatch, a device keeps its weights and two buckets. Under ZeRO,
    each host updates only its device's shard, so the link carries only that.

    Ren et al., "ZeRO-Offload: Democratizing Billion-Scale Model Training", arXiv 2101.06840.

        before:  F -> B -> update
        after:   reload the weights -> F -> B -> offload the gradients -> update on the host

    Args:
        sel: The work whose weights the host updates. By default all.

    Example:
        >>> import piper
        >>> graph = piper.strategies.optimizer_on_host()(piper.synthetic(1, weight_bytes=1024))
        >>> [node.activity for node in graph.nodes]
        ['reload', 'F', 'B', 'offload', 'update']
    """
    return graph.offload(where() if sel is None else sel, what="optimizer")
