"""ZeRO++'s quantised weights and gradients (Wang et al., arXiv 2306.10209), for any level of ZeRO."""

import torch

from piper import Comm, Graph, Selectable, directive, where
from piper.errors import StrategyError
from piper.strategies.all_reduce import collectives_of_zero

_EVERYTHING = where()


def quantise(rows: torch.Tensor, bits: int, block: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row as blocks of 8-bit or 4-bit integers, packed into bytes; and each block's scale."""
    if bits not in (4, 8) or type(block) is not int or block < 2 or block % 2:
        raise StrategyError(
            f"bits is 4 or 8, and block an even number; not {bits!r} and {block!r}."
        )
    blocks = torch.nn.functional.pad(rows, (0, -rows.shape[1] % block)).view(len(rows), -1, block)
    most = 2 ** (bits - 1) - 1
    scales = blocks.abs().amax(-1, keepdim=True).float() / most
    steps = (blocks / scales.clamp(min=torch.finfo(torch.float32).tiny)).round().clamp(-most, most)
    codes = (steps + most).to(torch.uint8)
    return (codes[..., ::2] << 4 | codes[..., 1::2] if bits == 4 else codes), scales


def dequantise(codes: torch.Tensor, scales: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """The rows again, in float32, each with its first `length` elements."""
    if bits == 4:
        codes = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(-2)
    most: int = 2 ** (bits - 1) - 1
    return ((codes.float() - most) * scales).flatten(1)[:, :length]


@directive
def quantised_gathers(
    graph: Graph, bits: int = 8, block: int = 256, sel: Selectable = _EVERYTHING
) -> Graph:
    """ZeRO++'s qwZ: gathers the weights' shards as small integers (Wang et al., arXiv 2306.10209).

    The passes see rounded weights, and the update sees the exact ones. It needs ZeRO, at any level.

        before:  all_gather -> F
        after:   quantise -> all_gather of integers and of scales -> dequantise -> F

    Args:
        bits: 8 or 4.
        block: How many neighbouring elements of a shard share a scale.
        sel: The all-gathers to replace. By default all those of weights.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2, zero=1), piper.strategies.quantised_gathers(bits=8))
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('all_gather', 4096), ('all_gather', 64)]
    """

    def gather_quantised(shard: torch.Tensor, comm: Comm) -> torch.Tensor:
        codes, scales = map(comm.all_gather, quantise(shard[None], bits, block))
        return dequantise(codes, scales, bits, len(shard)).flatten().to(shard.dtype)

    return graph.implement(collectives_of_zero(graph, "all_gather", sel), gather_quantised)


@directive
def quantised_gradients(
    graph: Graph,
    bits: int = 4,
    block: int = 256,
    within: int = 1,
    sel: Selectable = _EVERYTHING,
) -> Graph:
    """ZeRO++'s qgZ: sends gradients to their shards as small integers (Wang et al., arXiv 2306.10209).

    They travel by all-to-all, and are summed only once they are decoded. It needs ZeRO, at any level.

        before:  B -> reduce_scatter
        after:   B -> quantise -> all_to_all of integers and of scales -> dequantise and sum

    Args:
        bits: 8 or 4.
        block: How many neighbouring elements of a shard share a scale.
        within: How many neighbouring replicas share a node. They sum their terms first, so that only 1
            / `within` as much leaves it.
        sel: The reduce-scatters to replace. By default all those of gradients.

    Example:
        >>> import torch, piper
        >>> model = torch.nn.Linear(64, 64, bias=False)  # 16,384 bytes
        >>> optimizer = torch.optim.SGD(model.parameters())
        >>> def loss(model, x):
        ...     return model(x).mean()
        >>> graph = piper.capture(loss, model, torch.ones(8, 64), optimizer=optimizer)
        >>> strategy = piper.chain(piper.recipe(dp=2, zero=1), piper.strategies.quantised_gradients(bits=4))
        >>> [(node.kind, node.nbytes) for node in strategy(graph).nodes if node.rule and node.nbytes]
        [('all_to_all', 2048), ('all_to_all', 64)]
    """

    def summed(parts: torch.Tensor, comm: Comm) -> torch.Tensor:
        """The sum of the rows that the members have for this one. Each has a row for each."""
        if comm.size == 1:
            return parts[0]
        codes, scales = map(comm.all_to_all, quantise(parts, bits, block))
        return dequantise(codes, scales, bits, parts.shape[1]).to(parts.dtype).sum(0)

    def reduce_quantised(gradients: torch.Tensor, comm: Comm) -> torch.Tensor:
        near, far = comm.within(within), comm.across(within)
        by_neighbour = gradients.view(far.size, near.size, -1).transpose(0, 1).flatten(1)
        return summed(summed(by_neighbour, near).view(far.size, -1), far)

    return graph.implement(collectives_of_zero(graph, "reduce_scatter", sel), reduce_quantised)
