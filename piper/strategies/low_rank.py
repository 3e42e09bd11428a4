"""PowerSGD (Vogels et al., arXiv 1905.13727): gradients travel as two thin matrices."""

import torch

from piper import Comm, Graph, Selectable, directive, where
from piper.errors import StrategyError
from piper.strategies.all_reduce import gradient_all_reduces

_EVERYTHING = where()


@directive
def powersgd(
    graph: Graph, rank: int = 4, min_compression: float = 2, sel: Selectable = _EVERYTHING
) -> Graph:
    """PowerSGD: sums low-rank approximations of the gradients (Vogels et al., arXiv 1905.13727).

    As in torch's `powerSGD_hook`, one step of power iteration finds it, starting from the last step's
    basis. What the approximation misses is added to the next step's gradient. It needs whole matrices,
    and so refuses ZeRO.

        before:  all_reduce of i x j elements
        after:   all_reduce of rank x i -> orthogonalise -> all_reduce of rank x j

    Args:
        rank: The rank of the approximation.
        min_compression: A gradient that would not shrink by more than this factor is summed exactly.
        sel: The all-reduces to replace. By default all those of gradients.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2), piper.strategies.powersgd(rank=4))
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('all_reduce', 1024), ('all_reduce', 1024)]
    """
    if type(rank) is not int or rank < 1:
        raise StrategyError(f"rank is a whole number of at least 1, not {rank!r}.")
    nodes = gradient_all_reduces(graph, sel)
    gathers = graph.select(where(KIND="all_gather"))
    sharded = {name for node in gathers if not node.every for name in node.weights}
    if names := sharded.intersection(name for node in nodes for name in node.weights):
        raise StrategyError(
            f"PowerSGD needs whole matrices, but {min(names)} is sharded.\nUse zero=0."
        )

    def low_rank(gradient: torch.Tensor, comm: Comm) -> torch.Tensor:
        if gradient.ndim < 2:
            return comm.all_reduce(gradient)
        rows, columns = gradient.flatten(1).shape
        kept = min(rank, rows, columns)
        if min_compression * kept * (rows + columns) >= rows * columns:
            return comm.all_reduce(gradient)
        start = torch.randn(columns, kept, generator=torch.Generator().manual_seed(0))
        basis = comm.state("basis", start.T.to(gradient.dtype))  # wide products are faster
        error = comm.state("error", gradient.new_zeros(rows, columns))

        error += gradient.flatten(1)
        left = torch.linalg.qr(comm.all_reduce(basis @ error.T).T).Q
        basis.copy_(comm.all_reduce(left.T @ error))
        approximation: torch.Tensor = left @ basis
        error.sub_(approximation, alpha=1 / comm.size)
        return approximation.view_as(gradient)

    return graph.implement(nodes, low_rank)
