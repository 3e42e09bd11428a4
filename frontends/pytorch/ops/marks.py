"""Marks that tell the split into passes when to compute a traced tensor."""

import torch
from torch import fx

EARLY = "early"
"""The forward pass computes and saves it, although only the backward pass needs it."""
REPEATED = "repeated"
"""The backward pass computes it again."""


@torch.library.custom_op("piper::mark", mutates_args=())
def _mark(tensor: torch.Tensor, mark: str) -> None:
    """It only marks a place in a trace."""


_mark.register_fake(lambda tensor, mark: None)


def marked(tensor: torch.Tensor, mark: str) -> torch.Tensor:
    with torch.no_grad():
        _mark(tensor, mark)
    return tensor


def move_to_nodes(graph: fx.Graph) -> None:
    """Takes the marks out of a trace, and notes each on the node that it was for."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.piper.mark.default):
        node.all_input_nodes[0].meta["mark"] = node.args[1]
        graph.erase_node(node)


def mark_of(node: fx.Node) -> str | None:
    return node.meta.get("mark")
