"""Tensor parallelism, as in Megatron-LM (Shoeybi et al., arXiv 1909.08053).

The first matrix of a block is cut by its columns and the second by its rows, so that the devices need
only one all-reduce in each pass. Which work is shared, and where it is reduced, follows from the cuts.
"""

from collections.abc import Sequence

from piper import Axis, Graph, Selectable, Shard, directive
from piper.errors import StrategyError


@directive
def shard_tensor(
    graph: Graph,
    sel: Selectable,
    ways: int,
    columns: str | Sequence[str] | None = None,
    rows: str | Sequence[str] | None = None,
    stream: str | None = None,
    *,
    sequence_parallel: bool = False,
) -> Graph:
    """Tensor parallelism: groups of devices shard the model's matrices, and work on the same samples.

    As in Megatron-LM (Shoeybi et al., arXiv 1909.08053), the first matrix of a block is sharded by its
    columns and the second by its rows, so that each pass needs one all-reduce. The model needs no edit.
    See `docs/tensor.md`.

        before:  F attention and MLP
        shard_tensor(where(), 2)
        after:   F norm -> F half the heads -> all_reduce -> F norm -> F half the MLP -> all_reduce

    Args:
        sel: The work whose weights may be sharded. Every device of a group repeats all other work.
        ways: The degree: how many neighbouring devices of a mesh form a group. The groups are replicas,
            as `piper.replicate` says. Work on other meshes may have another degree, or none.
        columns: Patterns of the matrices to shard by their outputs, or of their modules.
        rows: Patterns of those to shard by their inputs, or for embeddings by their entries. With
            neither `columns` nor `rows`, Piper finds the matrices of attention and MLP blocks, experts,
            the embedding and the head.
        stream: The stream of the collectives. By default "tensor".
        sequence_parallel: Between the sharded matrices, each device works on a share of the tokens
            (Korthikanti et al., arXiv 2205.05198). Each all-reduce becomes a reduce-scatter and a later
            all-gather, and the backward pass gathers again instead of saving.

    Example:
        >>> import torch, piper
        >>> from piper import where
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.ReLU(), torch.nn.Linear(32, 8))
        >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        >>> def loss(model, x):
        ...     return model(x).square().mean()
        >>> graph = piper.capture(loss, model, torch.ones(4, 8), optimizer=optimizer)
        >>> strategy = piper.chain(piper.place(where(), on=[0, 1]), piper.shard_tensor(where(), 2))
        >>> weights = strategy(graph).types("weights")
        >>> weights["0.weight"].layout, weights["2.weight"].layout
        ({'tp': Shard(0)}, {'tp': Shard(1)})
    """
    if sequence_parallel not in (False, True):
        raise StrategyError(f"sequence_parallel is False or True, not {sequence_parallel!r}.")
    seeds = {Shard("columns"): columns, Shard("rows"): rows}
    axis = Axis("tp", ways, argument="ways")
    return graph.partition(
        sel, axis, seeds, stream, sequence="between" if sequence_parallel else None
    )
