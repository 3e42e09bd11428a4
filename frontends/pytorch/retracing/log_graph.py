"""A log of operators as a graph, for code that asks how a tensor was computed."""

from collections.abc import Hashable

import torch
from torch import fx

from piper.frontends.pytorch.retracing.internals import identity_of
from piper.frontends.pytorch.retracing.operator_log import (
    TRACED,
    OperatorLog,
    map_tensors,
    tensors_within,
)


class LogGraph:
    """The nodes of a log's calls. It catches up with the log whenever it is asked for one."""

    def __init__(self, log: OperatorLog) -> None:
        self._log, self._graph = log, fx.Graph()
        self._nodes: dict[Hashable, fx.Node] = {}
        self._added = 0

    def node_of(self, tensor: torch.Tensor) -> fx.Node:
        """That of the latest call that returned `tensor`, or else a placeholder."""
        for call in self._log.calls[self._added :]:
            args, kwargs = map_tensors(self._known, (tuple(call.args), call.kwargs), TRACED)
            node = self._graph.call_function(call.op, args, kwargs)
            node.meta["val"] = call.result
            self._nodes |= dict.fromkeys(
                map(identity_of, [call.result, *tensors_within(call.result)]), node
            )
        self._added = len(self._log.calls)
        return self._known(tensor)

    def _known(self, tensor: torch.Tensor) -> fx.Node:
        if (node := self._nodes.get(identity_of(tensor))) is None:
            node = self._nodes[identity_of(tensor)] = self._graph.placeholder("given")
            node.meta["val"] = tensor
        return node
