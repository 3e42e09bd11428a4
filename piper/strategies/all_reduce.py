"""Other ways to sum the replicas' gradients: in fewer bits, and in two levels."""

import torch

from piper import Comm, Graph, Node, Selectable, directive, where
from piper.errors import SelectionError

_EVERYTHING = where()


def gradient_all_reduces(graph: Graph, sel: Selectable = _EVERYTHING) -> list[Node]:
    """Finds the all-reduces of weights' gradients that no rule has replaced, for `piper.implement`.

    It leaves out those of activations and of the update's statistics, and raises `SelectionError` if
    there are none.

    Args:
        graph: A graph with replicas.
        sel: Narrows the search. By default everything.

    Example:
        >>> import piper
        >>> graph = piper.recipe(dp=2)(piper.synthetic(2, weight_bytes=2**24))
        >>> [node.weights for node in piper.strategies.gradient_all_reduces(graph)]
        [('layer1',), ('layer0',)]
    """
    nodes = graph.select(where(KIND="all_reduce") & sel)
    if gradients := [node for node in nodes if node.weights and not node.rule]:
        return gradients
    raise SelectionError(
        f"{sel!r} matches no all-reduce of gradients, or none that is still without a rule.\n"
        "Put replicate before this directive. Under ZeRO, gradients are reduce-scattered instead."
    )


def collectives_of_zero(graph: Graph, kind: str, sel: Selectable = _EVERYTHING) -> list[Node]:
    """The selected all-gathers of weights, or reduce-scatters of gradients, that no rule has replaced."""
    if nodes := [n for n in graph.select(where(KIND=kind) & sel) if n.weights and not n.rule]:
        return nodes
    raise SelectionError(
        f"{sel!r} matches no {kind} of ZeRO's, or none that is still without a rule.\n"
        "Put replicate(..., zero=) before this directive."
    )


@directive
def bfloat16_all_reduce(graph: Graph, sel: Selectable = _EVERYTHING) -> Graph:
    """Sums gradients in bfloat16, as torch's `bf16_compress_hook` does: half the bytes of float32.

        before:  B -> all_reduce -> update
        after:   B -> cast -> all_reduce in bfloat16 -> cast back -> update

    Args:
        sel: The all-reduces to replace. By default all those of gradients.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2), piper.strategies.bfloat16_all_reduce())
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('all_reduce', 8192)]
    """

    def in_bfloat16(gradient: torch.Tensor, comm: Comm) -> torch.Tensor:
        return comm.all_reduce(gradient.bfloat16()).to(gradient.dtype)

    return graph.implement(gradient_all_reduces(graph, sel), in_bfloat16)


@directive
def bfloat16_reduce_scatter(graph: Graph, sel: Selectable = _EVERYTHING) -> Graph:
    """Under ZeRO, sums gradients into their shards in bfloat16, as FSDP's `reduce_dtype` does.

    The shards still add up the microbatches' sums in float32.

        before:  B -> reduce_scatter -> update
        after:   B -> cast -> reduce_scatter in bfloat16 -> cast back -> update

    Args:
        sel: The reduce-scatters to replace. By default all those of gradients.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2, zero=2), piper.strategies.bfloat16_reduce_scatter())
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('reduce_scatter', 8192)]
    """

    def in_bfloat16(gradients: torch.Tensor, comm: Comm) -> torch.Tensor:
        return comm.reduce_scatter(gradients.bfloat16()).to(gradients.dtype)

    return graph.implement(collectives_of_zero(graph, "reduce_scatter", sel), in_bfloat16)


@directive
def two_level_all_reduce(
    graph: Graph, within: int, between: torch.dtype | None = None, sel: Selectable = _EVERYTHING
) -> Graph:
    """Sums gradients within each node first, so that each device sends only a share of them out of it.

        before:  all_reduce
        after:   reduce_scatter in the node -> all_reduce between nodes -> all_gather in the node

    Args:
        within: How many neighbouring replicas share a node. Each sends 1 / `within` of the gradients.
        between: The type in which sums cross between nodes, such as `torch.bfloat16`. By default the
            gradients' own, which is exact.
        sel: The all-reduces to replace. By default all those of gradients.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=8), piper.strategies.two_level_all_reduce(within=4))
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('reduce_scatter', 16384), ('all_reduce', 4096), ('all_gather', 16384)]
    """

    def in_two_levels(gradient: torch.Tensor, comm: Comm) -> torch.Tensor:
        padded = torch.nn.functional.pad(gradient.flatten(), (0, -gradient.numel() % within))
        piece = comm.within(within).reduce_scatter(padded)
        piece = comm.across(within).all_reduce(piece.to(between or piece.dtype)).to(piece.dtype)
        return comm.within(within).all_gather(piece)[: gradient.numel()].view_as(gradient)

    return graph.implement(gradient_all_reduces(graph, sel), in_two_levels)
