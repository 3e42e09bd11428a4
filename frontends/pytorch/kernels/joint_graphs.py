"""Keeps the latest joint graphs of the forward and backward pass, for the variants of a region's code."""

import threading
from collections.abc import Callable, Hashable

from cachetools import LRUCache
from torch import fx

MOST_NODES = 30_000
"""How many nodes all the kept graphs may have together. With its fake, a node takes some 3 kB."""


class JointGraphs:
    """A cache of joint graphs. A variant that takes its weights cast, or saves less, shares a trace."""

    def __init__(self) -> None:
        self._modules: LRUCache[Hashable, fx.GraphModule] = LRUCache(MOST_NODES, _size)
        self._lock = threading.Lock()

    def copy(
        self, key: Hashable, trace: Callable[[], fx.GraphModule]
    ) -> tuple[fx.Graph, fx.GraphModule]:
        """A graph of `trace` that may be rewritten, and the module that has its constants."""
        with self._lock:
            module = self._modules.get(key)
        if module is None:
            module = trace()
            with self._lock:
                self._modules[key] = module
        graph = fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        return graph, module


def _size(module: fx.GraphModule) -> int:
    return min(len(module.graph.nodes), MOST_NODES)
