"""The casts of weights in an fx graph: which there are, and the graph that takes the weights cast."""

import operator
from collections.abc import Mapping

import torch
from torch import fx

from piper.frontends.util.arrays import array_of, dtype_of
from piper.ir.regions import Array

aten = torch.ops.aten
_BY_BYTES = (aten.view.dtype, aten.view_as_complex.default)
"""Views whose results depend on how many bytes an element has."""


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is operator.getitem


def keeps_elements(node: fx.Node) -> bool:
    """Whether it is a view that would be the same of a tensor of another type."""
    return is_view(node) and node.target not in _BY_BYTES and len(node.all_input_nodes) == 1


def is_cast(node: fx.Node) -> bool:
    """Whether it turns one floating-point type into another, on the same device."""
    if node.target is not aten._to_copy.default:
        return False
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta["val"]
    if before is None or not (before.is_floating_point() and after.is_floating_point()):
        return False
    return bool(before.dtype != after.dtype and before.device == after.device)


def narrows_to(node: fx.Node) -> Array | None:
    """If it casts float32 to 16 bits: one element of its result."""
    if not is_cast(node) or node.all_input_nodes[0].meta["val"].dtype != torch.float32:
        return None
    result = array_of(node.meta["val"])
    return Array((), result.dtype, result.itemsize) if result.itemsize == 2 else None


def take_cast(graph: fx.Graph, weights: Mapping[fx.Node, Array]) -> None:
    """Rewrites `graph` to take these placeholders in a narrower type, and drops their casts.

    The casts were found in a CPU's trace. Should this device's read a weight in float32 after all, it
    widens the weight there, which gives the values that the CPU computes with.
    """
    retyped = set(weights)
    for weight, element in weights.items():
        weight.meta["val"] = weight.meta["val"].detach().to(dtype_of(element))
    needless = []
    for node in list(graph.nodes):
        for source in (each for each in node.all_input_nodes if each in retyped):
            given = source.meta["val"]
            if keeps_elements(node):
                retyped.add(node)
                node.meta["val"] = node.target(given, *node.args[1:], **node.kwargs)
            elif node.target is not aten._to_copy.default:
                with graph.inserting_before(node):
                    wide = graph.call_function(
                        aten._to_copy.default, (source,), {"dtype": torch.float32}
                    )
                wide.meta["val"] = given.float()
                node.replace_input_with(source, wide)
            elif _alike(given, node.meta["val"]):
                needless.append(node)
    for cast in needless:
        cast.replace_all_uses_with(cast.all_input_nodes[0])
        graph.erase_node(cast)


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.dtype, first.stride()) == (second.dtype, second.stride())
