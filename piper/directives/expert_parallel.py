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

        before:  F router -> F experts [0, 1] -> F rest
        shard(where("EP"))
        after:   F router -> all_to_all -> F experts [0 | 1] -> all_to_all -> F rest

    Args:
        sel: Work that includes layers of experts. The rest of it stays as it is.
        ways: Divides the experts among this many neighbouring replicas; by default all. If it does
            not divide the replicas, or by default if there is only one, it counts neighbouring devices,
            those of `shard_tensor` and `shard_context` included (Liu et al., arXiv 2504.14960).
            What remains is replication, as `replicate` says.
        stream: For the all-to-alls. By default "experts".
        capacity: Gives each expert room for this multiple of an even share of each microbatch.
            Shapes are then fixed, and the host never reads a count. By default nothing is fixed.
        drop: Lets a token that finds no room go without that expert. By default it is an error.
        along: The axes of the mesh in which to find those devices, such as "tp" or ("dp", "cp").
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
