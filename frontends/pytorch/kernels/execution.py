"""A region's kernels on a worker's device, run operator by operator or compiled by Inductor."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from piper.frontends.protocol import Arrays
from piper.frontends.pytorch.kernels.partition import TorchPasses
from piper.frontends.pytorch.kernels.peephole import tidy
from piper.frontends.pytorch.kernels.strides import StrideCheckedKernel
from piper.frontends.pytorch.ops.default_dtype import default_dtype
from piper.frontends.util import torch_internals
from piper.frontends.util.arrays import as_tensor

Kernel = Callable[..., Any]

_METHODS = {
    **dict.fromkeys(("t", "neg", "rsqrt", "clone"), 1),
    **dict.fromkeys(("view", "expand", "permute", "unsqueeze", "mm", "bmm", "pow"), 2),
    **dict.fromkeys(("add", "add_", "sub", "sub_", "mul", "mul_", "div", "div_"), 2),
    **dict.fromkeys(("transpose", "addmm", "addmm_", "addcmul", "addcmul_", "sum", "mean"), 3),
}
"""Tensors' methods that mean the same as these operators, given so many arguments by position."""


def eager(module: fx.GraphModule) -> Kernel:
    """A kernel that runs `module` operator by operator."""
    tidy(module.graph)
    return StrideCheckedKernel(_with_methods(module))


def _with_methods(module: fx.GraphModule) -> fx.GraphModule:
    """Calls tensors' methods in place of `torch.ops`, which takes a third of the time."""
    for node in module.graph.nodes:
        if (
            not isinstance(node.target, torch_internals.OpOverload)
            or node.target.namespace != "aten"
            or "out" in node.kwargs
        ):
            continue
        name = torch_internals.name(node.target).replace("_unsafe_view", "view")
        if name == "slice" and len(node.args) == 4 and node.args[2] is not None:
            source, axis, start, _ = node.args
            if 0 <= start <= source.meta["val"].shape[axis]:
                node.op, node.target = "call_method", "narrow"
                node.args = source, axis, start, node.meta["val"].shape[axis]
        elif _METHODS.get(name) == len(node.args) and isinstance(node.args[0], fx.Node):
            if name not in ("sum", "mean") or node.args[1]:
                node.op, node.target = "call_method", name
    module.recompile()
    return module


def compiled(module: fx.GraphModule) -> Kernel:
    """A kernel that Inductor compiles at its first call.

    The additions to the accumulators stay eager, and come last: Inductor would copy each twice.
    """
    graph, adding = module.graph, fx.Graph()
    accumulators = [n for n in graph.find_nodes(op="placeholder") if "val" not in n.meta]
    copies = {node: adding.node_copy(node) for node in accumulators}
    terms: dict[fx.Node, fx.Node] = {}

    def term(node: fx.Node) -> fx.Node:
        if node not in copies and node not in terms:
            with adding.inserting_after(list(adding.find_nodes(op="placeholder"))[-1]):
                terms[node] = adding.placeholder(node.name)
        return copies.get(node) or terms[node]

    for node in graph.nodes:
        if not copies.keys().isdisjoint(node.all_input_nodes):
            copies[node] = adding.node_copy(node, term)
    adding.output(None)
    [output] = graph.find_nodes(op="output")
    results, kept = output.args[0]
    given = [node for node in graph.find_nodes(op="placeholder") if node not in copies]
    # What is only passed on stays out of the compiled code, which would make a new view of it.
    made = list(dict.fromkeys(n for n in (*results, *kept, *terms) if n not in given))
    places = {node: at for at, node in enumerate((*given, *made))}
    picks = [[places[node] for node in nodes] for nodes in (results, kept, terms)]
    output.args = (tuple(made),)
    for node in reversed(copies):
        graph.erase_node(node)
    module.recompile()
    add, compute = _with_methods(fx.GraphModule(module, adding)).forward, None

    def kernel(*arguments: Any) -> Any:
        nonlocal compute
        operands = arguments[: len(given)]
        compute = compute or (
            torch_internals.inductor(module, operands) if made else module.forward
        )
        values = [*operands, *compute(*operands)]
        results, kept, added = ([values[at] for at in each] for each in picks)
        add(*arguments[len(given) :], *added)
        return results, kept

    return kernel


def _contiguous(array: Any) -> torch.Tensor:
    """Any framework's array as a contiguous tensor, which is what the kernels were traced for."""
    return as_tensor(array).contiguous()


class TorchKernels:
    """A region's `Kernels`. Each is made at its first call, as a plan needs either B or its halves."""

    def __init__(
        self,
        passes: TorchPasses,
        constants: list[torch.Tensor],
        random_on: torch.device | None,
        make: Callable[[fx.GraphModule], Kernel],
        default: torch.dtype,
    ) -> None:
        self._constants, self._default_dtype = constants, default
        self._generator = random_on and (
            torch.cuda.default_generators[random_on.index]
            if random_on.type == "cuda"
            else torch.default_generator
        )
        self._kernel = functools.cache(lambda name: make(passes.kernel(name)))

    def forward(self, inputs: Arrays, weights: Arrays, seed: int) -> tuple[Arrays, Any]:
        if self._generator:
            self._generator.manual_seed(seed)
        return self._run("F", *map(_contiguous, inputs), *weights, *self._constants)

    def backward(
        self, saved: Any, cotangents: Arrays, weights: Arrays, gradients: Arrays
    ) -> tuple[Arrays, Arrays]:
        given = (*saved, *map(_contiguous, cotangents), *weights, *self._constants)
        return self._run("B", *given, *gradients)[0], gradients

    def backward_inputs(
        self, saved: Any, cotangents: Arrays, weights: Arrays
    ) -> tuple[Arrays, Any]:
        return self._run("BI", *saved, *map(_contiguous, cotangents), *weights, *self._constants)

    def backward_weights(self, rest: Any, gradients: Arrays) -> Arrays:
        self._run("BW", *rest, *gradients)
        return gradients

    def _run(self, name: str, *arguments: Any) -> tuple[Arrays, Any]:
        if torch.get_default_dtype() is not self._default_dtype:
            with default_dtype(self._default_dtype):
                return self._run(name, *arguments)
        kernel = self._kernel(name)
        with torch.inference_mode():
            results, kept = kernel(*arguments)
        return results, kept
