"""Strategies that choose which device updates which weight."""

import math
from collections import Counter
from typing import Any

from piper import Graph, Selectable, directive


@directive
def greedy_owners(graph: Graph, /, sel: Selectable, zero: int = 1, **options: Any) -> Graph:
    """ZeRO with whole weights instead of flat shards, as in Megatron-Core's layer-wise optimizer.

    Each weight goes to the replica that owns the least so far. Its gradient is summed there, that
    replica alone keeps its optimizer state and updates it, and the others get the result. So Muon
    orthogonalises each matrix once (Liu et al., arXiv 2502.16982). Of N elements on n replicas, none
    owns more than N / n plus the largest weight.

        flat shards:  device 0 updates half of A and half of B, and device 1 the other halves
        owners:       device 0 updates A, and device 1 updates B

    Args:
        sel: The work.
        zero: The ZeRO level, from 1 to 3.
        **options: Any other arguments of `piper.replicate`.

    Example:
        >>> import piper
        >>> from piper import where
        >>> graph = piper.synthetic(2, weight_bytes=1024).place(where(), on=[0, 1])
        >>> graph = piper.strategies.greedy_owners(where(), zero=3)(graph)
        >>> {name: weight.layout["dp"].parts for name, weight in graph.types("weights").items()}
        {'layer0': ((0, range(0, 1024)),), 'layer1': ((1, range(0, 1024)),)}
    """
    loads: Counter[tuple[tuple[int, ...], int]] = Counter()

    def least_loaded(name: str, shape: tuple[int, ...], devices: tuple[int, ...]) -> int:
        # Piper asks once for each weight, the largest first.
        owner = min(devices, key=lambda device: loads[devices, device])
        loads[devices, owner] += math.prod(shape)
        return owner

    return graph.replicate(sel, zero, owners=least_loaded, **options)
