"""Traces a kernel for a new shape by running it on fake tensors, and resizing an earlier trace."""

import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from cachetools import LRUCache
from torch import fx

from piper.frontends.pytorch.retracing import internals
from piper.frontends.pytorch.retracing.internals import TensorForm
from piper.frontends.pytorch.retracing.matching import OtherPath, resize
from piper.frontends.pytorch.retracing.operator_log import OperatorLog, is_factory, map_tensors
from piper.frontends.util import torch_internals

aten = torch.ops.aten

MOST_GRAPHS = 64
Operators = tuple[Any, ...]


class GraphCache:
    """Traces of `make_fx`, from which those of the same operators on other shapes are made.

    A trace is the same whether or not the cache had anything for it.
    """

    def __init__(self) -> None:
        self._graphs: LRUCache[tuple[Hashable, Operators], fx.Graph] = LRUCache(MOST_GRAPHS)
        self._lock = threading.Lock()

    def trace(
        self, kin: Hashable, function: Callable[..., Any], fakes: Sequence[torch.Tensor]
    ) -> fx.GraphModule:
        """`make_fx(function)(*fakes)`. `kin` is equal for functions that likely call the same operators."""
        kin = kin, *((fake.dtype, fake.requires_grad) for fake in fakes)
        with self._lock:
            earlier = {ops: graph for (of, ops), graph in self._graphs.items() if of == kin}
        if earlier:
            with suppress(Exception):  # `make_fx` then succeeds, or says what is wrong
                return _resized(earlier, function, fakes)
        module = torch_internals.make_graph(function, fakes)
        with self._lock:
            self._graphs[kin, _spelled_alike(_operators_of(module.graph))] = _copy(module.graph)
        return module


def _operators_of(graph: fx.Graph) -> list[Any]:
    return [n.target for n in graph.nodes if isinstance(n.target, torch_internals.OpOverload)]


def _spelled_alike(operators: Iterable[Any]) -> Operators:
    """Below autograd `detach` is `alias`, and some versions of `make_fx` record it so."""
    return tuple(aten.alias.default if op is aten.detach.default else op for op in operators)


def _copy(graph: fx.Graph) -> fx.Graph:
    copy = fx.Graph()
    copy.output(copy.graph_copy(graph, {}))
    return copy


def _resized(
    earlier: Mapping[Operators, fx.Graph],
    function: Callable[..., Any],
    fakes: Sequence[torch.Tensor],
) -> fx.GraphModule:
    mode = fakes[0].fake_mode  # type: ignore[attr-defined]
    internals.stop_caching(mode)
    log = OperatorLog(mode)

    def run(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.prim.device.default:
            return args[0].device
        if is_factory(op):
            return log.run(op, args, kwargs)
        identity = op, torch.get_default_dtype()
        return log.once(identity, (args, kwargs), lambda: log.run(op, args, kwargs))

    def without_history(fake: torch.Tensor) -> torch.Tensor:
        if not internals.is_plain_fake(fake):
            return fake.detach()
        form = TensorForm.of(fake)._replace(requires_grad=False)
        return log.fakes.make(form, fake.untyped_storage())

    with mode, torch_internals.intercepting_operators(run), internals.without_autocast_cache():
        results = function(*fakes)
    operators = _spelled_alike(call.op for call in log.calls)
    if operators not in earlier:
        raise OtherPath
    graph = _copy(earlier[operators])
    inputs = dict(zip(graph.find_nodes(op="placeholder"), fakes, strict=True))
    calls = [call._replace(op=op) for call, op in zip(log.calls, _operators_of(graph), strict=True)]
    constants = resize(graph, inputs, calls, results)
    for node in graph.nodes:
        if node in constants:
            node.meta["val"] = mode.from_tensor(constants[node])
        elif "val" in node.meta:
            node.meta["val"] = map_tensors(without_history, node.meta["val"])
    return fx.GraphModule({str(node.target): tensor for node, tensor in constants.items()}, graph)
