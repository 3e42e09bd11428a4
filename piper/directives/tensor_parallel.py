"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., arXiv 1909.08053).

The first matrix of a block is cut by its columns and the second by its rows, so that the devices need
only one all-reduce in each pass. Which work is shared, and where it is reduced, follows from the cuts.
"""

from collections.abc import Sequence

from piper import Axis, Graph, Selectable, Shard, directive


@directive
def shard_tensor(
    graph: Graph,
    sel: Selectable,
    ways: int,
    columns: str | Sequence[str] | None = None,
    rows: str | Sequence[str] | None = None,
    stream: str | None = None,
) -> Graph:
    """Tensor parallelism: `ways` neighbours in each list of devices share the same rows' matmuls.

        before:  F attention and MLP
        shard_tensor(where(), 2)
        after:   F norm -> F half the heads -> all_reduce -> F norm -> F half the MLP -> all_reduce

    Args:
        sel: The work whose weights may be cut. Every device of a group repeats all other work.
        ways: The size of a group. What remains of a list is replication, as `replicate` says.
        columns: Patterns of the matrices to cut by their outputs, or of their modules.
        rows: And of those to cut by their inputs, or for embeddings by their entries. With neither,
            Piper finds those of attention and MLP blocks, the embedding and the head.
        stream: For the all-reduces. By default "tensor".
    """
    seeds = {Shard("columns"): columns, Shard("rows"): rows}
    return graph.partition(sel, Axis("tp", ways, argument="ways"), seeds, stream)
