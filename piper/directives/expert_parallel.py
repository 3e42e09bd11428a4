"""Expert parallelism, as in GShard (Lepikhin et al., arXiv 2006.16668).

A layer of experts computes with only some of its weights on each device, and with the rows that have
chosen those. The all-to-alls before and after it follow from that.
"""

from piper import Axis, Graph, Routed, Selectable, Shard, directive, where
from piper.errors import SelectionError

REPLICAS = ("dp", "ep")
"""The axes of replicas, as for `replicate`."""
GROUP = ("cp", "tp")
"""The axes of the devices that share one replica's work."""


@directive
def shard(
    graph: Graph,
    sel: Selectable,
    ways: int | None = None,
    stream: str | None = None,
    *,
    capacity: float | None = None,
    drop: bool = False,
    along: str | tuple[str, ...] | None = None,
) -> Graph:
    """Expert parallelism: each device holds only some experts, and tokens travel to them.

    This is the scheme of GShard (Lepikhin et al., arXiv 2006.16668). See `docs/experts.md`.

        before:  F router -> F experts [0, 1] -> F rest
        shard(where("EP"))
        after:   F router -> all_to_all -> F experts [0 | 1] -> all_to_all -> F rest

    Args:
        sel: Work that includes layers of experts, which `piper.capture` tags EP. The rest of it stays
            as it is.
        ways: The degree: the experts are divided among this many neighbouring replicas, by default all.
            If it does not divide the replicas, or by default if there is only one, it counts
            neighbouring devices, those of `piper.shard_tensor` and `piper.shard_context` included (Liu
            et al., arXiv 2504.14960). The groups are replicas, as `piper.replicate` says.
        stream: The stream of the all-to-alls. By default "experts".
        capacity: Gives each expert room for this multiple of an even share of each microbatch. Shapes
            are then fixed, and the host does not wait for each layer's counts. By default every routed
            token travels.
        drop: With `capacity`, True lets a token that finds no room go without that expert. By default
            that is a `BatchError`.
        along: The axes of the mesh along which to divide the experts, such as "tp" or ("dp", "cp").

    Example:
        >>> import torch, piper
        >>> from piper import where
        >>> model = torch.nn.ParameterDict({"router": torch.ones(8, 4), "experts": torch.ones(4, 8, 8)})
        >>> def loss(model, x):
        ...     gates, chosen = (x @ model.router).softmax(-1).topk(2)
        ...     return piper.experts(lambda w, tokens: tokens @ w, model.experts, x, chosen, gates).mean()
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> graph = piper.capture(loss, model, torch.ones(16, 8), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2), piper.shard(where("EP")))
        >>> [node.kind for node in strategy(graph).select(where(PASS="F"))]
        ['compute', 'all_to_all', 'compute', 'all_to_all', 'compute']
    """
    if along is None:
        devices, beyond = Axis("ep", ways, of=REPLICAS, argument="ways"), GROUP
    else:
        devices, beyond = Axis("experts", ways, of=along, argument="ways"), None
    routed = Routed(capacity, drop)
    if not any(node.experts for node in graph.select(where(KIND="compute", PASS="F"))):
        raise SelectionError(
            "The model has no experts that Piper recognises.\nWrite each layer of them with "
            "piper.experts. The manual's page on experts lists the forms that need no edit."
        )
    graph.tag(sel)  # sets nothing, but explains a selector that matches no whole work
    experts = [node for node in graph.select(where(KIND="compute") & sel) if node.experts]
    if not experts:
        raise SelectionError(f"{sel!r} matches no experts.\nSelect them with where('EP').")

    graph = graph.lay_out(experts, "batch", used={REPLICAS: Shard(0)})
    graph = graph.lay_out(experts, "weights", used={devices: Shard(0)}, beyond=beyond)
    return graph.lay_out(
        experts, "activations", used={devices: routed}, stream=stream, beyond=beyond
    )
