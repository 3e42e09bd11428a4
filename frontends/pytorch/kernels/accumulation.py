"""How a backward kernel adds a weight's gradient to its accumulator, in as few passes as it can."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import fx

from piper.frontends.pytorch.kernels.weight_casts import is_cast
from piper.frontends.util.arrays import array_of

aten = torch.ops.aten


class Term(NamedTuple):
    """One microbatch's term of a weight's gradient."""

    gradient: fx.Node
    folded: tuple[fx.Node, ...]
    """The nodes that make it, from last to first, whose work the addition takes over."""

    def add_to(self, accumulator: fx.Node, copy: Callable[[fx.Node], fx.Node]) -> None:
        """Writes the addition to the accumulator's graph. `copy` gives a traced node's twin there."""
        graph = accumulator.graph
        if sum(node.target is aten.t.default for node in self.folded) % 2:
            accumulator = graph.call_function(aten.t.default, (accumulator,))
        if not self.folded:
            adding = graph.call_function(aten.add_.Tensor, (accumulator, copy(self.gradient)))
        elif (first := self.folded[-1]).target is not aten.mm.default:
            term = copy(first.all_input_nodes[0])
            adding = graph.call_function(aten.add_.Tensor, (accumulator, term))
        else:
            operands = (accumulator, *fx.node.map_arg(first.args, copy))
            if first.meta["val"].itemsize > 2:
                adding = graph.call_function(aten.addmm_.default, operands)
            else:
                into: dict[str, Any] = {"out": accumulator}
                adding = graph.call_function(aten.addmm.dtype_out, (*operands, torch.float32), into)
            adding.meta["product"] = first
        adding.meta["accumulator bytes"] = array_of(self.gradient.meta["val"]).accumulator.nbytes


def adds_mixed_types(device: torch.device) -> bool:
    """Whether it adds 16-bit terms and products to float32 as they are, as GPUs from Ampere on do."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def term_of(gradient: fx.Node, body: Container[fx.Node], mixes_types: bool) -> Term:
    """How a gradient is added. A product is added inside its matmul, if nothing else needs it."""
    results = next(iter(gradient.graph.find_nodes(op="output"))).args[0]
    if results.count(gradient) > 1:
        return Term(gradient, ())

    def is_private(node: fx.Node) -> bool:
        return len(node.users) == 1 and node in body

    chain, node = [], gradient
    while is_private(node) and (node.target is aten.t.default or (mixes_types and _widens(node))):
        chain.append(node)
        node = node.all_input_nodes[0]
    if node.target is aten.mm.default and is_private(node):
        if mixes_types or node.meta["val"].itemsize > 2:
            return Term(gradient, (*chain, node))
    return Term(gradient, tuple(chain) if any(map(_widens, chain)) else ())


def _widens(node: fx.Node) -> bool:
    """Whether it casts 16 bits to float32, which changes no value."""
    if not is_cast(node):
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return bool(before.itemsize == 2 and after.dtype == torch.float32)
