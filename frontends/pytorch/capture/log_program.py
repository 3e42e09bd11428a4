"""Writes the program of a loss straight from the log of a fake run, with no `torch.export`.

The log has the very operators that an export records. What it lacks is what export knows besides: sizes
that depend on the data, transforms such as `vmap`, and autograd's own graph, as repeated calls were never
made. So a log is taken only if every tensor in it is accounted for, and if the edges that were measured on
the first of each call tell which parameters get a gradient. Any other goes to export, to take or refuse.
"""

import operator
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch.export.graph_signature import InputKind

from piper.frontends.pytorch.capture import autograd_internals
from piper.frontends.pytorch.capture.program import LossProgram, Source
from piper.frontends.pytorch.retracing import internals
from piper.frontends.pytorch.retracing.gradient_graph import GradientGraph
from piper.frontends.pytorch.retracing.matching import OtherPath, reshapes_in_place
from piper.frontends.pytorch.retracing.operator_log import (
    OperatorCall,
    OperatorLog,
    changed_by,
    map_tensors,
)
from piper.frontends.util import torch_internals

aten = torch.ops.aten
_VALUES = (torch.Tensor, torch.SymBool, torch.SymInt, torch.SymFloat)


def program_of(
    log: OperatorLog,
    state: Mapping[str, torch.Tensor],
    leaves: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    replaced: Collection[int],
) -> tuple[LossProgram, set[str]]:
    """The program of a run, and the paths of the parameters that autograd reaches from its results.

    `state` has the fakes of the parameters and buffers, and `replaced` the ids of the model's own.

    Raises:
        OtherPath: Only an export can tell.
    """
    builder = _Builder(log, replaced)
    for path, fake in state.items():
        kind = InputKind.PARAMETER if isinstance(fake, nn.Parameter) else InputKind.BUFFER
        builder.take(fake, Source(kind, path))
    for fake in leaves:
        builder.take(fake, Source(InputKind.USER_INPUT))
    gradients = GradientGraph()
    for call in log.calls:
        builder.add(call)
        gradients.add(call, with_gradient=call.context.modes.grad)
    parameters = {path: fake for path, fake in state.items() if isinstance(fake, nn.Parameter)}
    return builder.finish(results), gradients.reached(results, parameters)


class _Builder:
    """Adds a node for each call."""

    def __init__(self, log: OperatorLog, replaced: Collection[int]) -> None:
        self._log, self._replaced = log, replaced
        self._graph, self._sources = fx.Graph(), dict[fx.Node, Source]()
        self._nodes: dict[Hashable, fx.Node] = {}
        """By a value's identity: the node of the latest call that returned it."""
        self._constant_memory: set[int] = set()
        self._device: torch.device | None = None

    def take(self, fake: torch.Tensor, source: Source) -> fx.Node:
        with self._graph.inserting_after(next(reversed(self._sources), None)):
            node = self._graph.placeholder("given")
        self._sources[node] = source
        self._made(node, fake)
        return node

    def add(self, call: OperatorCall) -> None:
        if reshapes_in_place(call.op):
            raise OtherPath
        args, kwargs = map_tensors(self._node_of, (tuple(call.args), call.kwargs), _VALUES)
        for changed in changed_by(call.op, call.args, call.kwargs):
            fake = self._node_of(changed).meta["val"]
            if torch_internals.storage(fake) in self._constant_memory:
                raise OtherPath
        node = self._graph.create_node("call_function", call.op, args, kwargs, "call")
        internals.annotate_node(node, call.context.annotations, modes=self._modes(call))
        if isinstance(call.result, list | tuple):
            node.meta["val"] = call.result
            for position, each in enumerate(call.result):
                if each is not None:
                    self._made(self._graph.call_function(operator.getitem, (node, position)), each)
        elif call.result is not None:
            self._made(node, call.result)

    def finish(self, results: Sequence[torch.Tensor]) -> LossProgram:
        self._graph.output(tuple(map(self._node_of, results)))
        for node in reversed(self._graph.nodes):
            if not node.users and _is_dropped_by_export(node):
                self._graph.erase_node(node)
        return LossProgram(self._graph, self._sources)

    def _node_of(self, value: Any) -> fx.Node:
        """The node behind an operand. A real tensor that is none of the model's is a constant."""
        if node := self._nodes.get(internals.identity_of(value)):
            return node
        if type(value) is not torch.Tensor or id(value) in self._replaced:
            raise OtherPath
        if value.requires_grad or value.is_meta or internals.is_wrapped(value):
            raise OtherPath
        fake = self._log.fakes.as_operators_see(value)
        node = self.take(fake, Source(InputKind.CONSTANT_TENSOR, constant=value))
        self._nodes[id(value)] = node
        self._constant_memory.add(torch_internals.storage(fake))
        return node

    def _made(self, node: fx.Node, value: Any) -> None:
        if not isinstance(value, torch.SymBool):
            if not internals.has_fixed_form(value):
                raise OtherPath
            self._device = self._device or value.device
            history = autograd_internals.node_of(value)
            if value.device != self._device or autograd_internals.custom_function(history):
                raise OtherPath
        node.meta["val"], self._nodes[internals.identity_of(value)] = value, node

    def _modes(self, call: OperatorCall) -> tuple[bool, torch.dtype | None]:
        """Whether the call has a gradient, and the type of its autocast."""
        grad, on_cpu, on_cuda = call.context.modes
        is_cuda = self._device is not None and self._device.type == "cuda"
        autocast, on_other_device = (on_cuda, on_cpu) if is_cuda else (on_cpu, on_cuda)
        if on_other_device:
            raise OtherPath
        return grad, autocast


def _is_dropped_by_export(unused: fx.Node) -> bool:
    """Whether it is a `detach`, or one of the two operators with which `torch.tensor` makes a constant."""
    if unused.target is aten.detach_.default:
        return unused.all_input_nodes[0].target is aten.lift_fresh_copy.default
    return unused.target in (aten.detach.default, aten.lift_fresh_copy.default)
